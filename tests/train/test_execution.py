"""How a run executes on cards that the kernels do not fit, on mocks of them."""

from dataclasses import replace

import pytest

from tests.fast.test_platforms import card, fresh_caches  # noqa: F401
from twinops.errors import UsageError
from twinops.train import resolve
from twinops.train.step.execution import Execution


@pytest.mark.parametrize(
    ("facts", "described"),
    [
        ({"capability": (9, 0)}, "A card, bf16 on fp32 weights, compiled blocks, a CUDA graph"),
        ({"capability": (9, 0), "hip": "7.0"}, "A card, bf16 on fp32 weights, compiled blocks"),
        ({"capability": (8, 9), "triton": False}, "A card, bf16 on fp32 weights"),
        ({"capability": (7, 5)}, "A card, fp32, since the card has no bf16"),
    ],
)
def test_a_card_gets_what_it_can_run(card, facts, described):  # noqa: F811
    card(**facts)
    assert Execution.plan(resolve("gdn-370m")).describe() == described


def test_compiling_is_refused_with_the_reason(card):  # noqa: F811
    card((7, 5))
    with pytest.raises(UsageError, match=r"this card is sm_75.*add --no-compile"):
        Execution.plan(replace(resolve("gdn-370m"), compile=True))
