"""`twinops.Guard` on models and batches in the forms that people give them."""

from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import twinops
from tests.parity.guard.toy_loop import rows

SOUND = torch.linspace(-1, 1, 32).view(4, 8)
SPOILT = SOUND.index_fill(0, torch.tensor(2), torch.nan)


def outcomes(model, folder, loss_of, batches, **options):
    def passes(batch):
        model.zero_grad()
        (loss := loss_of(batch)).backward()
        return loss

    guard = twinops.Guard(model, folder, **options)
    return [guard.run(lambda batch=batch: passes(batch)) for batch in batches]


@dataclass
class Batch:
    pixels: torch.Tensor
    whole: object = None

    def __post_init__(self):
        self.whole = self  # a batch may lead back to itself


class Unpacking(nn.Linear):
    def forward(self, batch):
        return super().forward(batch.pixels if isinstance(batch, Batch) else batch["pixels"])


class Classifier(nn.Linear):
    def forward(self, x, labels):
        return nn.functional.cross_entropy(super().forward(x), labels)


class Log(nn.Module):
    def forward(self, x):
        return (-x.abs()).log()


@pytest.mark.parametrize("packed", [Batch, dict, UserDict])
def test_a_batch_that_is_not_finite_is_found_in_its_container(tmp_path, packed):
    model = Unpacking(8, 1)
    found = outcomes(model, tmp_path, lambda x: model(packed(pixels=x)).mean(), [SOUND, SPOILT])
    assert [one.cause for one in found] == [None, "data"]
    assert rows(tmp_path)[0]["detail"].startswith("batch.pixels is not finite")


def test_a_batch_that_is_not_finite_is_found_when_the_loop_calls_the_models_parts(tmp_path):
    model = nn.ModuleDict({"body": nn.Linear(8, 8), "head": nn.Linear(8, 1)})
    found = outcomes(model, tmp_path, lambda x: model.head(model.body(x)).mean(), [SOUND, SPOILT, SOUND])
    assert [one.cause for one in found] == [None, "data", None]


def test_what_a_frozen_part_makes_is_not_taken_for_the_batch(tmp_path):
    model = nn.ModuleDict({"body": Log(), "head": nn.Linear(8, 1)})
    (bad,) = outcomes(model, tmp_path, lambda x: model.head(model.body(x)).mean(), [SOUND])
    assert (bad.cause, bad.layer) == ("maths", "body")


def test_a_weight_that_is_given_to_a_part_is_not_taken_for_the_batch(tmp_path):
    model = nn.ModuleDict({"head": nn.Linear(8, 1)})
    model.queries = nn.Parameter(SPOILT.clone())
    (bad,) = outcomes(model, tmp_path, lambda _: model.head(model.queries).mean(), [None])
    assert bad.cause == "maths"


def test_a_batch_whose_labels_are_all_ignored_is_blamed(tmp_path):
    model, some, none = Classifier(8, 3), torch.tensor([-100, -100, 1, -100]), torch.full((4,), -100)
    found = outcomes(model, tmp_path, lambda labels: model(SOUND, labels), [some, none])
    assert [one.cause for one in found] == [None, "data"] and "every label is -100" in rows(tmp_path)[0]["detail"]
    (bad,) = outcomes(model, tmp_path, lambda labels: model(SOUND, labels) * torch.nan, [some])
    assert bad.cause == "maths"


def test_lazy_layers_are_guarded(tmp_path):
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())
    found = outcomes(model, tmp_path, lambda x: model(x).square().mean(), [SOUND, SPOILT, SOUND])
    assert [one.cause for one in found] == [None, "data", None] and model[1].running_mean.isfinite().all()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 removed torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_does_not_blind_the_guard(tmp_path):
    model = nn.Sequential(torch.jit.script(nn.Linear(8, 8)), Log())
    (bad,) = outcomes(model, tmp_path, lambda x: model(x).mean(), [SOUND])
    assert (bad.cause, bad.layer) == ("maths", "1")


def test_a_folder_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    model = nn.Linear(8, 1)
    outcomes(model, "~/incidents", lambda x: model(x).mean(), [SPOILT])
    assert len(rows(tmp_path / "home" / "incidents")) == 1 and not (tmp_path / "~").exists()


@pytest.mark.parametrize(("audit_every", "lines"), [(1, 1), (0, 0), (None, 0)])
def test_who_asks_for_audits_is_told_if_there_is_nothing_to_audit(tmp_path, audit_every, lines):
    model, said = nn.Linear(8, 1), []
    assert all(
        outcomes(model, tmp_path, lambda x: model(x).mean(), [SOUND] * 3, audit_every=audit_every, log=said.append)
    )
    assert said == ["no step will be audited, since step 1 made no call that could be judged"] * lines
