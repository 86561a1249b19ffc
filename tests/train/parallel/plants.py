"""What the tests change inside each rank before its command runs."""

import ctypes
import itertools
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
from twinops.train.compare import differences
from twinops.train.optim import muon
from twinops.train.optim.muon import Gathering
from twinops.train.optim.optimizer import Optimizer
from twinops.train.parallel import reducing
from twinops.train.parallel.shards import local
from twinops.train.step import execution
from twinops.train.trainer import Trainer
from twinops.train.video.recipes.base import VideoRecipe


def in_bf16():
    """The precision that a GPU has."""
    execution.compute_dtype = lambda device_type: torch.bfloat16


def uncompiled():
    backends._has_cpp_compiler = lambda: False


def tiny_buckets():
    """So that a small model has many of them, as a large one does."""
    uncompiled()
    muon.BUCKET_ELEMENTS, reducing.BUCKET_BYTES = 500, 2000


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
    joined = Group.all_gather

    def summing(self, x, *rest):
        return self.all_reduce_gradient(joined(self, x, *rest))

    Group.all_gather = summing


def noise_by_rank():
    generator = VideoRecipe.generator

    def own(self, step, sample, purpose):
        return generator(self, step, sample, purpose + "+" * self._mesh.ranks.rank * (purpose == "noise"))

    VideoRecipe.generator = own


def grid_of_the_shard():
    """Tiles are laid over a rank's own frames."""

    def on_own_frames(ops, settings, layout, *tensors):
        frames, *plane = layout.grid
        own = replace(layout, grid=(frames // layout.sequence.size, *plane), sequence=Group())
        return attention.attend(ops, settings, own, *tensors)

    wan.attend = on_own_frames


def lost_update():
    """One rank never takes in the other owners' weights."""
    if launcher.rank() == 1:
        Gathering._copy_out = lambda *_: None


def in_bf16_with(fault, ending="", rank=None):
    """`fault` changes the layout's summed gradients whose names end so, on one rank or all, and only under autocast."""
    in_bf16()
    accumulate = Trainer.accumulate_gradients

    def faulty(self):
        losses = accumulate(self)
        with self.execution.autocast():
            is_narrow = torch.is_autocast_enabled(self.device.type)
        if is_narrow and self.ranks.size > 1 and rank in (None, self.ranks.rank):
            named = self.optimizers[0].objective.module.named_parameters()
            gradients = [local(x.grad) for name, x in named if name.endswith(ending) and x.grad is not None]
            assert gradients, f"no gradient's name ends in {ending}"
            for gradient in gradients:
                fault(gradient)
        return losses

    Trainer.accumulate_gradients = faulty


def scaled(gradient):
    gradient *= 1.02


def turned(gradient, seed=0):
    """By 2% of its norm, at a right angle to it, which leaves the norm all but unchanged."""
    error = torch.randn(gradient.shape, generator=torch.Generator().manual_seed(seed)).to(gradient.device)
    error -= gradient * (error * gradient).sum() / gradient.square().sum()
    gradient += error * (0.02 * gradient.norm() / error.norm())


_calls = itertools.count()


def turned_anew(gradient):
    """As by a race: another way on each pass."""
    turned(gradient, next(_calls))


def turned_once(gradient):
    """As by a stale buffer: on the real pass, and on none of its repeats."""
    if not next(_calls):
        turned(gradient)


def turned_like_rounding(gradient):
    """As by a sum in too few bits: the same for the same gradient, and new for any other."""
    turned(gradient, int(gradient.view(torch.int32).sum()) % 2**31)


def one_share_scaled_in_bf16():
    """Before the sum over the ranks, so with two the whole is off by about 1%."""
    in_bf16()
    passes = Trainer._passes

    def heavier(*args):
        return passes(*args[:-1], args[-1] / 1.02)  # the last is what the loss is divided by

    if launcher.rank() == 1:
        Trainer._passes = heavier


def norm_scaled_in_bf16():
    in_bf16()
    gradient_norm = Optimizer.gradient_norm
    Optimizer.gradient_norm = lambda self: gradient_norm(self) * (1.02 if self._mesh.ranks.size > 1 else 1)


def no_bound_tight_enough():
    differences.FAULT = 1e-9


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
