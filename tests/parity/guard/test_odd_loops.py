"""`twinops.Guard` in loops that are unusual, or that use it wrongly."""

import itertools
from copy import deepcopy
from functools import partial

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import twinops
from tests.parity.guard.toy_loop import (
    FAULTS,
    KERNEL,
    RARE,
    SOUND,
    WATCH,
    batch_of,
    build,
    no_faults,  # noqa: F401
    passes,
    rows,
    train,
)
from twinops.errors import UsageError
from twinops.parity.guard.capture import Capture

pytestmark = pytest.mark.usefixtures("uncompiled")


def test_a_closure_that_takes_another_batch_each_time_blames_no_hardware(tmp_path):
    model, numbers = build(), itertools.count()
    bad = twinops.Guard(model, tmp_path).run(
        lambda: passes(model, batch_of(n := next(numbers), 0.5 if n else torch.nan))
    )
    assert bad.cause == "unknown" and "must repeat its data" in rows(tmp_path)[0]["detail"]


@pytest.mark.parametrize(("batches", "words"), [(9, "step 1 gave a loss of"), (1, "raised StopIteration")])
def test_a_closure_that_takes_its_own_batch_is_told_on_the_first_step(tmp_path, batches, words):
    model, loader, said = build(), map(batch_of, range(batches)), []
    assert twinops.Guard(model, tmp_path, log=said.append).run(lambda: passes(model, next(loader))).ok
    assert len(said) == 1 and words in said[0] and "take the batch" in said[0]


def test_a_watched_function_that_the_model_never_calls_is_named(tmp_path):
    model, said = build(), []
    watch = WATCH | {"rms_norm": "twinops.reference:rms_norm"}
    assert all(train(model, twinops.Guard(model, tmp_path, watch=watch, log=said.append), SOUND[:2]))
    assert said == ["watch: step 1 made no call of twinops.reference:rms_norm that could be judged"]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("problem", ["an audit failed", "its loss is not finite"])
def test_bad_gradients_that_look_sound_spoil_their_accumulation_too(tmp_path, problem, set_to_none):
    model = build()
    guard = twinops.Guard(model, tmp_path, watch=WATCH, audit_every=1)
    if problem == "an audit failed":
        FAULTS["backward"] = lambda dx, rare: dx * 1.03
    outcomes = [guard.run(lambda: passes(model, batch_of(0), lambda loss: loss + (0 if FAULTS else torch.inf)))]
    FAULTS.clear()
    outcomes += [guard.run(lambda number=number: passes(model, batch_of(number))) for number in (1, 2)]
    assert [one.problem for one in outcomes] == [problem] * 3 and len(rows(tmp_path)) == 1
    assert guard.run(lambda: model.zero_grad(set_to_none) or passes(model, batch_of(3))).ok


def test_micro_batches_that_share_a_number_share_an_audit(tmp_path):
    model, said = build(), []
    guard = twinops.Guard(model, tmp_path, watch=WATCH, audit_every=2, log=said.append)
    for step in (1, 1, 2, 2, 2, 3, 4, 4):
        guard.run(lambda: passes(model, batch_of(0)), step=step)
    assert [line.partition(",")[0] for line in said] == ["step 2 audited", "step 4 audited"]


def test_a_restart_keeps_the_captures_that_earlier_rows_name(tmp_path):
    def start(weight):
        (model := build())[0].gain.data.fill_(weight)
        return train(model, twinops.Guard(model, tmp_path, watch=WATCH, captures=3), [RARE])[0].capture

    FAULTS["forward"] = lambda y, rare: y.masked_fill(rare, torch.nan)
    first = start(1.0)
    first.with_stem(f"{first.stem}-shrunk").touch()  # as a replay leaves it, which does not count
    captures = [first, *map(start, (2.0, 1.0, 3.0))]
    assert [Capture.load(path).arguments["weight"][0] for path in captures] == [1, 2, 1, 3] and captures[2] == first
    assert [tmp_path / row["capture"] for row in rows(tmp_path)] == captures and start(4.0) is None


def test_a_loss_that_goes_wrong_outside_the_model_blames_no_part_of_it(tmp_path):
    model = build()
    for spoil in (lambda loss: loss * torch.nan, lambda loss: (-loss.abs()).sqrt()):
        model.zero_grad()
        assert twinops.Guard(model, tmp_path).run(partial(passes, model, batch_of(0), spoil)).layer is None
    assert [row["detail"].endswith("not finite is the loss") for row in rows(tmp_path)] == [True, True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_reruns_add_nothing_to_weights_that_are_outside_the_model(tmp_path, reentrant):
    def accumulate(guarded):
        model, head, temperature = build(), nn.Linear(8, 8), nn.Parameter(torch.ones(()))
        run = twinops.Guard(model, tmp_path, watch=WATCH, audit_every=1).run if guarded else lambda closure: closure()

        def closure():
            y = checkpoint(head, model(batch_of(0)), use_reentrant=reentrant)
            (loss := (y * temperature).tanh().sum()).backward()
            return loss

        assert run(closure) and run(closure)
        return [x.grad for x in (*model.parameters(), *head.parameters(), temperature)]

    assert_close(accumulate(True), accumulate(False), atol=0, rtol=0)


def test_several_models_are_guarded_as_one_dict(tmp_path):
    both = nn.ModuleDict({"body": build(), "head": nn.Linear(8, 8)})
    both.head.weight.data[0, 0] = torch.nan
    outcome = twinops.Guard(both, tmp_path).run(lambda: passes(both.head, both.body(batch_of(0))))
    assert (outcome.cause, outcome.layer) == ("maths", "head")


def test_a_loop_that_keeps_bad_gradients_is_told_once(tmp_path):
    model, said = build(), []
    guard = twinops.Guard(model, tmp_path, log=said.append)
    assert not any(guard.run(partial(passes, model, batch_of(0, first))) for first in (torch.nan, 0.5, 0.5, 0.5))
    assert len(said) == 3 and "call zero_grad() after a bad step too" in said[2]


def test_a_forward_pass_outside_the_closure_is_told(tmp_path):
    model, said = build(), []
    loss = model(batch_of(0)).tanh().sum()
    assert twinops.Guard(model, tmp_path, log=said.append).run(lambda: loss.backward() or loss).ok
    assert len(said) == 1 and said[0].endswith("run the whole forward pass in it")


@pytest.mark.parametrize("step", [numpy.int64(7), torch.tensor(7)])
def test_a_step_of_any_integer_type_gets_its_row(tmp_path, step):
    model = build()
    twinops.Guard(model, tmp_path).run(partial(passes, model, batch_of(0, torch.nan)), step=step)
    assert [row["step"] for row in rows(tmp_path)] == [7]


def test_misuse_is_refused(tmp_path):
    model = build()
    before, optimizer = deepcopy(model[0].state_dict()), torch.optim.SGD(model.parameters(), lr=1)
    (tmp_path / "file").touch()
    for call, words in [
        (lambda: twinops.Guard("model", tmp_path), "torch.nn.Module"),
        (lambda: twinops.Guard(model, tmp_path / "file"), "cannot make the folder"),
        (lambda: twinops.Guard(model, None), "path of a folder"),
        (lambda: twinops.Guard(model, tmp_path, log=True), "log must be a function"),
        (lambda: twinops.Guard(model, tmp_path).run(lambda: 0.0, step="3"), "step must be a whole number"),
        (lambda: twinops.Guard(model, tmp_path, audit_every=-1), "audit_every"),
        (lambda: twinops.Guard(model, tmp_path, spike_factor=0.5), "spike_factor"),
        (lambda: twinops.Guard(model, tmp_path, watch={"rms_nrom": KERNEL}), "rms_norm"),
        (lambda: twinops.Guard(model, tmp_path).run(torch.ones(())), "a function"),
        (lambda: twinops.Guard(model, tmp_path).run(lambda: None), "return the loss"),
        (lambda: twinops.Guard(model, tmp_path).run(lambda: model(batch_of(0)).sum()), "must call backward"),
        (lambda: twinops.Guard(model, tmp_path).run(lambda: passes(build(), batch_of(0))), "of that model"),
        (
            lambda: twinops.Guard(model, tmp_path).run(lambda: (passes(model, batch_of(0)), optimizer.step())),
            "must not",
        ),
    ]:
        with pytest.raises(UsageError, match=words):
            call()
    assert_close(model[0].state_dict(), before, atol=0, rtol=0)
