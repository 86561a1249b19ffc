"""What the tests change inside each rank before its command runs."""

import ctypes
import itertools
import os
import pkgutil
import signal
import time
import warnings
from dataclasses import replace

import torch

from twinops import fast, launcher
from twinops.fast import backends
from twinops.models.groups import Group
from twinops.models.video import attention, wan
from twinops.train.compare import differences
from twinops.train.optim import muon
from twinops.train.optim.muon import OwnerAllGather
from twinops.train.optim.optimizer import Optimizer
from twinops.train.parallel import reducing
from twinops.train.parallel.shards import local
from twinops.train.step import execution
from twinops.train.trainer import Trainer
from twinops.train.video.recipes.base import VideoRecipe


def in_bf16():
    """Compute in bf16, as a GPU does."""
    execution.compute_dtype = lambda device_type: torch.bfloat16


def uncompiled():
    backends._has_cpp_compiler = lambda: False
    warnings.filterwarnings("ignore", r"no C\+\+ compiler")


def tiny_buckets():
    """Shrink the buckets, so that a small model has many, as a large one does."""
    uncompiled()
    muon.BUCKET_ELEMENTS, reducing.BUCKET_BYTES = 500, 2000


def dirty_gather_buffer():
    """Leave the all-gathered weights in the gradient's memory, unzeroed, as a Megatron-LM bug did."""
    copy_out = OwnerAllGather._copy_out

    def leaving_it_dirty(self, bucket, received):
        copy_out(self, bucket, received)
        for name in (name for held in bucket for name in held):
            self._matrices[name].grad = self._matrices[name].detach().clone()

    OwnerAllGather._copy_out = leaving_it_dirty


def gradient_scaled_by_the_group():
    """Make the all-gather's backward sum over ranks that all have the whole loss."""
    all_gather = Group.all_gather

    def summing(self, x, *rest):
        return self.all_reduce_gradient(all_gather(self, x, *rest))

    Group.all_gather = summing


def noise_by_rank():
    generator = VideoRecipe.generator

    def own(self, step, sample, purpose):
        return generator(self, step, sample, purpose + "+" * self._mesh.ranks.rank * (purpose == "noise"))

    VideoRecipe.generator = own


def grid_of_the_shard():
    """Lay the tiles over a rank's own frames."""

    def on_own_frames(ops, settings, layout, *tensors):
        frames, *plane = layout.grid
        own = replace(layout, grid=(frames // layout.sequence.size, *plane), sequence=Group())
        return attention.attend(ops, settings, own, *tensors)

    wan.attend = on_own_frames


def lost_update():
    """Make one rank ignore the other owners' weights."""
    if launcher.rank() == 1:
        OwnerAllGather._copy_out = lambda *_: None


def in_bf16_with(fault, ending="", rank=None):
    """Apply `fault` to the layout's summed gradients whose names end so, on one rank or all, under autocast only."""
    in_bf16()
    accumulate = Trainer.accumulate_gradients

    def faulty(self):
        losses = accumulate(self)
        with self.execution.autocast():
            under_autocast = torch.is_autocast_enabled(self.device.type)
        if under_autocast and self.ranks.size > 1 and rank in (None, self.ranks.rank):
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
    """Add an orthogonal error of 2% of the norm, which leaves the norm all but unchanged."""
    error = torch.randn(gradient.shape, generator=torch.Generator().manual_seed(seed)).to(gradient.device)
    error -= gradient * (error * gradient).sum() / gradient.square().sum()
    gradient += error * (0.02 * gradient.norm() / error.norm())


_calls = itertools.count()


def turned_anew(gradient):
    """Add a different error on each pass, as a race would."""
    turned(gradient, next(_calls))


def turned_once(gradient):
    """Add an error on the real pass and on none of its repeats, as a stale buffer would."""
    if not next(_calls):
        turned(gradient)


def turned_like_rounding(gradient):
    """Add an error that depends only on the gradient's bits, as a sum in too few bits would."""
    turned(gradient, int(gradient.view(torch.int32).sum()) % 2**31)


def one_share_scaled_in_bf16():
    """Scale one rank's gradient before the all-reduce, so that with two ranks the sum is off by about 1%."""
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
    """On one rank, call `deed` just before the n-th call of a function."""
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
    """Stop every thread, as on a node that has lost its power. The process ends later, so that the test can."""
    ctypes.PyDLL(None).sleep(14)
    die()
