"""Real processes over gloo on loopback. They are forked from a server that has done the slow imports once."""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from twinops.cli import main
from twinops.train.parallel.spawning import environments

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "twinops.train",
        "twinops.train.parallel.saving",
        "torch.distributed.tensor.parallel",
        "torch.distributed.fsdp",
        "torch._dynamo",
        "diffusers.models.autoencoders",
        "diffusers.schedulers.scheduling_unipc_multistep",
        "peft",
        "pytest",
    ]
)
_SECONDS = 240


def _start(environment, folder, logs, function, arguments):
    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{logs}/{environment['RANK']}.{name}", os.O_WRONLY | os.O_CREAT), number)
    function(*arguments)


def on_ranks(count, function, *arguments, changes=None):
    """Run `function` on ranks, and return each one's status, out and err. `changes` sets single ranks' variables."""
    with tempfile.TemporaryDirectory() as logs:
        ranks = [
            _CONTEXT.Process(
                target=_start, args=(one | (changes or {}).get(rank, {}), os.getcwd(), logs, function, arguments)
            )
            for rank, one in enumerate(environments(count))
        ]
        deadline = time.monotonic() + _SECONDS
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


def command(count, *words, plant=None, changes=None):
    """Run `twinops` on `count` ranks. `plant` is called first on each."""
    return on_ranks(count, _command, list(map(str, words)), plant, changes=changes)


def succeed(ends):
    """Return rank 0's output, after checking that all ranks succeeded and that no other printed."""
    assert [one.status for one in ends] == [0] * len(ends), "\n".join(one.out + one.err for one in ends)
    assert [one.out + one.err for one in ends[1:]] == [""] * (len(ends) - 1)
    return ends[0].out
