"""Real processes on loopback: over gloo on CPUs, or over NCCL with all ranks on one GPU.

They are forked from a server that has done the slow imports once.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from twinops.cli import main
from twinops.train.parallel.ranks import environments

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# Importing diffusers would otherwise start CUDA's driver, which a forked process then cannot use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# These import torchao if it is installed, and that starts the driver anyway.
_VIDEO_LIBRARIES = "diffusers.models.autoencoders", "diffusers.schedulers.scheduling_unipc_multistep", "peft"
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "twinops.train",
        "torch.distributed.tensor.parallel",
        "torch.distributed.fsdp",
        "torch._dynamo",
        "pytest",
        *([] if torch.cuda.is_available() and find_spec("torchao") else _VIDEO_LIBRARIES),
    ]
)
_SECONDS = {"cpu": 240, "cuda": 900}


def _sharing_a_gpu(rank):
    """NCCL refuses two ranks on one card unless it takes them for two hosts. Then it uses sockets, on real streams."""
    return {"LOCAL_RANK": "0", "NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def _compute_as_a_cpu_does():
    """Use true fp32 and sums that repeat, so that a GPU is held to the bounds of a CPU."""
    os.environ.update(NVIDIA_TF32_OVERRIDE="0", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    torch.use_deterministic_algorithms(True)
    for module in ("twinops.train.step.execution", "twinops.train.video.encoders"):
        import_module(module).compute_dtype = lambda device_type: torch.float32


def _start(environment, folder, logs, function, arguments, exact):
    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{logs}/{environment['RANK']}.{name}", os.O_WRONLY | os.O_CREAT), number)
    if exact:
        _compute_as_a_cpu_does()
    function(*arguments)


def on_ranks(count, function, *arguments, changes=None, device="cpu", exact=True):
    """Run `function` on ranks, and return each one's status, out and err. `changes` sets single ranks' variables.

    With the `device` "cuda" the ranks share the first GPU, and if `exact` they compute in fp32.
    """
    on_gpu = device == "cuda"
    assert not on_gpu or torch.distributed.is_nccl_available(), "without NCCL, gloo would carry the GPU's tensors"
    with tempfile.TemporaryDirectory() as logs:
        ranks = []
        for rank, environment in enumerate(environments(count)):
            environment |= (_sharing_a_gpu(rank) if on_gpu else {}) | (changes or {}).get(rank, {})
            given = (environment, os.getcwd(), logs, function, arguments, on_gpu and exact)
            ranks.append(_CONTEXT.Process(target=_start, args=given))
        deadline = time.monotonic() + _SECONDS[device]
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(max(0, deadline - time.monotonic()))
            statuses = [rank.exitcode for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        ends = [
            SimpleNamespace(status=status, **{name: Path(logs, f"{n}.{name}").read_text() for name in ("out", "err")})
            for n, status in enumerate(statuses)
        ]
    assert None not in statuses, ends
    return ends


def _command(words, plant):
    if plant is not None:
        plant()
    sys.argv = ["twinops", *words]
    main()


def command(count, *words, plant=None, device="cpu", **options):
    """Run `twinops` on `count` ranks. `plant` is called first on each, and `options` are those of `on_ranks`."""
    words = [*map(str, words), *["--device", device] * (device != "cpu")]
    return on_ranks(count, _command, words, plant, device=device, **options)


def succeed(ends):
    """Return rank 0's output, after checking that all ranks succeeded and that no other printed."""
    assert [one.status for one in ends] == [0] * len(ends), "\n".join(one.out + one.err for one in ends)
    assert [one.out + one.err for one in ends[1:]] == [""] * (len(ends) - 1)
    return ends[0].out
