"""Small language models, each as twinops has it and as transformers loads it."""

import functools
import tempfile

import torch
from transformers import AutoModelForCausalLM

import twinops.integrations.transformers  # noqa: F401
from twinops import models
from twinops.train.language.data import open_tokenizer
from twinops.train.language.exporting import with_token_ids

VOCABULARY = 257
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "head_dim": 8}
KINDS = {
    "pure": {"num_hidden_layers": 2, "tie_word_embeddings": True},
    "hybrid": {
        "num_hidden_layers": 3,
        "attn": [{"layers": [0], "num_heads": 2, "window_size": 3}, {"layers": [2], "num_heads": 4, "num_kv_heads": 2}],
    },
}


def own_model(kind):
    """The weights are large, so that a token which leaks moves the logits."""
    torch.manual_seed(0)
    config = models.GatedDeltaNetConfig.from_dict(SIZES | KINDS[kind] | {"initializer_range": 0.3})
    model = models.GatedDeltaNet(with_token_ids(config, open_tokenizer()))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    return model.eval()


def write_export(kind, folder):
    models.save(own_model(kind), folder)
    open_tokenizer().save(folder)
    return folder


def wrapped_model(kind, **options):
    """By default in fp64 and on the references, where any difference from `own_model` is a fault."""
    with tempfile.TemporaryDirectory() as folder:
        models.save(own_model(kind), folder)
        return AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float64, "ops": "reference"} | options)


@functools.cache
def pair(kind):
    """Both models, for tests that change neither."""
    return own_model(kind).double(), wrapped_model(kind)


def documents(lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(VOCABULARY - 1, (length,), generator=generator) for length in lengths]


def padded(rows, side):
    """The padding holds a real token, which only the mask hides."""
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    return {"input_ids": pad(rows, padding_value=7), "attention_mask": pad([torch.ones_like(row) for row in rows])}


def summed_loss(own, rows):
    """Each row's cross-entropy by itself."""
    return sum(torch.nn.functional.cross_entropy(own(row[None])[0, :-1], row[1:], reduction="sum") for row in rows)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: x.grad.clone() for name, x in model.named_parameters()}
