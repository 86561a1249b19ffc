"""Start ranks on this machine, over loopback, for a command that torchrun did not start."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack


def environments(count: int) -> list[dict[str, str]]:
    """Return the environment of each of `count` local ranks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(count)}
    threads = str(max(1, (os.cpu_count() or 1) // count))
    defaults = {"OMP_NUM_THREADS": threads} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    return [defaults | os.environ | rendezvous | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def run_on_ranks(words: Sequence[str], count: int) -> int:
    """Run `twinops` with these arguments on `count` ranks, and return rank 0's exit status."""
    with ExitStack() as running:
        ranks = []
        for environment in environments(count):
            ranks.append(
                running.enter_context(subprocess.Popen([sys.executable, "-m", "twinops", *words], env=environment))
            )
            running.callback(ranks[-1].kill)
        status = ranks[0].wait()
    return status if status >= 0 else 128 - status
