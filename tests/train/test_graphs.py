from dataclasses import replace

import pytest
from torch.testing import assert_close

from twinops.train import LanguageModelRecipe, Trainer, resolve


def trainer_for(config, recipe=LanguageModelRecipe, **changes):
    config = replace(config, cuda_graphs=True, **changes)
    return Trainer(config, recipe(config))


def test_a_cpu_has_no_graph(config):
    trainer = trainer_for(config)
    assert trainer.graphs is None and "graph" not in trainer.execution.describe() and trainer.step().applied


@pytest.fixture
def on_gpu(tmp_path):
    """Runs of short and of long documents, so that batches have offsets of several lengths."""
    sizes = [4 if number % 400 < 390 else 400 for number in range(4000)]
    (text := tmp_path / "text.jsonl").write_text(
        "".join(f'{{"text": "{str(n)[-1] * size}"}}\n' for n, size in enumerate(sizes))
    )
    config = resolve("lm-tiny")
    data = replace(config.data, path=text, sequence_length=128)
    keeping = {"recompute_ops": True, "keep_scans": 0.7}  # one of the two scans; the middle block has none
    return replace(config, device="cuda", compile=True, batch_size=8, micro_batch_size=4, data=data, **keeping)


@pytest.mark.gpu
def test_replays_have_the_bits_of_plain_passes(on_gpu):
    """A resumed run takes its first step without a graph, so the two must not differ at all."""
    graphed, plain = trainer_for(on_gpu), trainer_for(on_gpu)
    plain.graphs.takes = lambda *arguments: False
    lengths = {len(batch.tensors["cu_seqlens"]) for step in range(1, 13) for batch in plain.batches(step)}
    for step in range(1, 13):
        assert graphed.step() == plain.step()
        if step == 6:
            assert graphed.validate() == plain.validate()
    assert_close(graphed.recipe.model.state_dict(), plain.recipe.model.state_dict(), rtol=0, atol=0)
    assert len(lengths) > 1 and graphed.graphs.replays >= 20 and plain.graphs.replays == 0

    calls = []
    with graphed.recipe.model.blocks[0].register_forward_hook(lambda *arguments: calls.append(1)):
        assert graphed.step() == plain.step() and len(calls) == 2


@pytest.mark.gpu
def test_a_recipe_of_ones_own_is_not_recorded(on_gpu):
    class Own(LanguageModelRecipe):
        pass

    trainer = trainer_for(on_gpu, Own)
    assert trainer.graphs is None and "graph" not in trainer.execution.describe()
