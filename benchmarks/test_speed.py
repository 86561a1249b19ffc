"""`pytest benchmarks --benchmark-json=FILE`. The table is wall time; kernel time and memory go to `extra_info`."""

import pytest
import torch

from twinops.bench.peers import Unsupported
from twinops.bench.workloads import WORKLOADS, contenders, time_workload


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(("workload", "contender"), [(name, one) for name in WORKLOADS for one in contenders(name)])
def test_speed(benchmark, workload, contender):
    try:
        run, figures = time_workload(workload, contender)
    except (ImportError, Unsupported) as error:
        pytest.skip(f"{contender} cannot run: {error}")
    benchmark.group = workload
    benchmark.extra_info.update(figures)
    holder = [run]

    def call():
        holder[0]()
        torch.cuda.synchronize()

    benchmark.pedantic(call, rounds=WORKLOADS[workload].calls)
    holder.clear()  # the fixture outlives the test, and would keep a model on the GPU
