"""What the tests change inside each rank before its command runs."""

import ctypes
import os
import pkgutil
import signal
import time
from dataclasses import replace

import torch

from twinops import fast, launcher
from twinops.fast import backends
from twinops.models.groups import Group
from twinops.models.video import attention, wan
from twinops.train import execution
from twinops.train.parallel import owners, reducing
from twinops.train.parallel.owners import Gathering
from twinops.train.recipes.video import VideoRecipe


def in_bf16():
    """The precision that a GPU has."""
    execution.compute_dtype = lambda device_type: torch.bfloat16


def uncompiled():
    backends._has_cpp_compiler = lambda: False


def tiny_buckets():
    """So that a small model has many of them, as a large one does."""
    uncompiled()
    owners.BUCKET_ELEMENTS, reducing.BUCKET_BYTES = 500, 2000


def dirty_gather_buffer():
    """As in Megatron-LM: the gradient's memory receives the weights, and is not zeroed before the backward pass."""
    copy_out = Gathering._copy_out

    def leaving_it_dirty(self, bucket, received):
        copy_out(self, bucket, received)
        for name in (name for held in bucket for name in held):
            self._matrices[name].grad = self._matrices[name].detach().clone()

    Gathering._copy_out = leaving_it_dirty


def gradient_scaled_by_the_group():
    """The gather's backward sums over ranks that all have the whole loss."""
    joined = Group.joined

    def summing(self, x, *rest):
        return self.shared(joined(self, x, *rest))

    Group.joined = summing


def noise_by_rank():
    generator = VideoRecipe.generator

    def own(self, step, sample, purpose):
        return generator(self, step, sample, purpose + "+" * self._mesh.ranks.rank * (purpose == "noise"))

    VideoRecipe.generator = own


def grid_of_the_shard():
    """Tiles are laid over a rank's own frames."""

    def local(ops, settings, layout, *tensors):
        frames, *plane = layout.grid
        own = replace(layout, grid=(frames // layout.sequence.size, *plane), sequence=Group())
        return attention.attend(ops, settings, own, *tensors)

    wan.attend = local


def lost_update():
    """One rank never takes in the other owners' weights."""
    if launcher.rank() == 1:
        Gathering._copy_out = lambda *_: None


def wrong_norm_on_rank_1():
    uncompiled()
    if launcher.rank() == 1:
        sound = fast.gated_rms_norm
        fast.gated_rms_norm = lambda *args, **options: 1.1 * sound(*args, **options)


def before(target, call, rank, deed):
    """On one rank, `deed` is done just before the n-th call of a function."""
    if launcher.rank() != rank:
        return
    owner, name = pkgutil.resolve_name(target.rpartition(".")[0]), target.rpartition(".")[2]
    original, calls = getattr(owner, name), []

    def interrupted(*args, **options):
        calls.append(None)
        if len(calls) == call:
            deed()
        return original(*args, **options)

    setattr(owner, name, interrupted)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def fail():
    raise ZeroDivisionError("a bug of its own")


def fill_the_disk():
    raise OSError(28, "No space left on device")


def hang():
    time.sleep(600)


def freeze():
    """No thread runs, as on a node that has lost its power. It ends later, so that the test can."""
    ctypes.PyDLL(None).sleep(14)
    die()
