"""FP8 under FSDP and sequence parallelism takes the steps that fp32 takes, within its rounding."""

import pytest

from tests.train.parallel.ranks import on_ranks, succeed
from tests.train.test_fp8 import WAN
from tests.train.test_fp8_kernels import on_torchaos_casts
from tests.train.video.test_recipes import trainer_for


def stepping(ops):
    on_torchaos_casts(pytest.MonkeyPatch())
    layout = *WAN, "data.width=32", "parallel.shard=2", "parallel.sequence=2", f"ops={ops}"
    plain, trainer = (trainer_for("wan-tiny", *layout, f"precision={one}") for one in ("bf16", "fp8"))
    for _ in range(3):  # from the second on, weights that FSDP no longer filled would show
        found, expected = trainer.step().scalars, plain.step().scalars
        assert found == pytest.approx(expected, rel=0.02) and found != expected
    assert trainer.compile_check.entries
    assert any("with GELU" in one["signature"] for one in trainer.compile_check.entries) == (ops == "fast")


@pytest.mark.slow
@pytest.mark.parametrize("ops", ["reference", "fast"])
def test_sharded_blocks_train_in_fp8(ops):
    succeed(on_ranks(2, stepping, ops))
