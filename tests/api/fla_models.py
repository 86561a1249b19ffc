"""fla's own models, patched and unpatched: `python -m tests.api.fla_models NAME ...`.

It is a program, since the tests hide fla from transformers. Without a GPU, it needs TRITON_INTERPRET=1.
"""

import copy
import sys
from functools import partial
from unittest.mock import patch

import torch
import transformers

import twinops
from benchmarks.guard_fla import fit_to_the_interpreter, skip_tuning
from tests.api.language_models import IDS, shaken
from twinops.bench.peers import import_fla
from twinops.integrations import fla as drop_in

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_heads": 1, "num_v_heads": 2, "head_dim": 32, "expand_v": 2}
SIZES |= {"num_hidden_layers": 1, "intermediate_size": 32, "allow_neg_eigval": True, "pad_token_id": 0}
SIZES |= {"fuse_cross_entropy": DEVICE == "cuda"}
MODELS = {
    "gated_deltanet": ("gated_deltanet", "gated_delta_rule", {}),
    "kda": ("kda", "kimi_delta_attention", {}),
    "bounded_kda": ("kda", "kimi_delta_attention", {"safe_gate": True, "lower_bound": -5.0}),
}


def assert_near(what, ours, theirs):
    """On a GPU, fla multiplies fp32 in TF32."""
    error = float((ours - theirs).detach().norm() / theirs.detach().norm())
    assert error < (2e-2 if DEVICE == "cuda" else 1e-3), f"{what} differs by {error:.1e}"


def trained(model, ids, **call):
    model.train().zero_grad()
    (loss := model(ids, labels=ids.masked_fill(ids % 4 == 0, -100), num_items_in_batch=31, **call).loss).backward()
    return {"loss": loss} | {name: x.grad for name, x in model.named_parameters()}


@torch.no_grad()
def decoded(model, ids, mask):
    """Return the logits of a prompt, of three more tokens at once, and of two that come one by one."""
    cache, logits = None, []
    for start, end in ((0, 6), (6, 9), (9, 10), (10, 11)):
        given = None if mask is None else mask[:, :end]
        out = model.eval()(ids[:, start:end], attention_mask=given, past_key_values=cache, use_cache=True)
        cache, logits = out.past_key_values, [*logits, out.logits]
    return torch.cat(logits, 1)[:, 3:]


def compare(kind, scan, changes, ops):
    torch.manual_seed(0)
    config, ids = transformers.AutoConfig.for_model(kind, **SIZES | changes), IDS.to(DEVICE)
    own = shaken(transformers.AutoModelForCausalLM.from_config(config)).to(DEVICE)
    done = twinops.patch(patched := copy.deepcopy(own), ops=ops, log=None)
    wanted = {scan, "causal_conv1d", "rms_norm", "gated_rms_norm", "linear_cross_entropy"}
    assert done.replaced.keys() >= wanted and not done.left, str(done)

    theirs = trained(own, ids)
    for name, x in trained(patched, ids).items():
        assert_near(name, x, theirs[name])
    layer = sys.modules[type(own.model.layers[0].attn).__module__]
    with patch.dict(vars(layer), {name: partial(getattr(drop_in, name), ops=ops) for name in drop_in.__all__}):
        for name, x in trained(own, ids).items():
            assert_near(f"with our import, {name}", x, theirs[name])

    with torch.no_grad():
        whole, mask = own.eval()(ids).logits, (torch.arange(11) >= torch.tensor([[0], [3]])).long().to(DEVICE)
        assert_near("decoding", decoded(patched, ids, None), whole[:, 3:])
        assert_near("decoding with padding", decoded(patched, ids, mask), decoded(own, ids, mask))
        options = {"attention_mask": mask, "max_new_tokens": 2, "min_new_tokens": 2}
        assert patched.generate(ids, **options).equal(own.generate(ids, **options))
        shifted = ids.flip(1)
        loss = torch.nn.functional.cross_entropy(whole.flatten(0, 1), shifted.flatten())
        assert_near("the loss on shift_labels", patched(ids, labels=ids, shift_labels=shifted).loss, loss)
        assert_near("logits beside labels", patched(ids, labels=ids).logits, whole)
        apart = torch.cat([own(part).logits for part in ids[:1].split([4, 7], 1)], 1)
        offsets, positions = ids.new_tensor([0, 4, 11]), ids.new_tensor([[*range(4), *range(7)]])
        for name, mark in (("cu_seqlens", offsets), ("cu_seq_lens_q", offsets), ("position_ids", positions)):
            assert_near(f"packing by {name}", patched(ids[:1], **{name: mark}).logits, apart)


if __name__ == "__main__":
    import_fla()
    skip_tuning()
    if DEVICE == "cpu":
        fit_to_the_interpreter()
    for name in sys.argv[1:]:
        compare(*MODELS[name], ops="fast" if DEVICE == "cuda" else "reference")
        print(name, "is the same", flush=True)
