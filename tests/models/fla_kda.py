"""Our KDA model beside fla's, which loads our files: `python -m tests.models.fla_kda [plain] [bounded]`.

It is a program, since the tests hide fla from transformers. Without a GPU, it needs TRITON_INTERPRET=1.
"""

import sys
from tempfile import TemporaryDirectory

import torch

from benchmarks.guard_fla import fit_to_the_interpreter, skip_tuning
from tests.api.fla_models import DEVICE, assert_near
from tests.models.test_kda import BOUNDED, build
from twinops import models
from twinops.bench.peers import import_fla

SIZES = {"num_hidden_layers": 1, "num_heads": 1, "num_v_heads": 2, "head_dim": 32, "expand_v": 2, "attn": None}


def compare(changes):
    from fla.models import KDAForCausalLM

    ours = build("fast" if DEVICE == "cuda" else "reference", **SIZES | changes)
    with TemporaryDirectory() as folder:
        models.save(ours, folder)
        theirs, report = KDAForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    ids = torch.randint(50, (1, 70), device=DEVICE)
    logits = ours.to(DEVICE)(ids), theirs.to(DEVICE).train()(ids).logits
    assert_near("logits", *logits)
    torch.autograd.backward(logits, [torch.randn_like(logits[0])] * 2)
    for name, parameter in ours.named_parameters():
        assert_near(name, parameter.grad, theirs.get_parameter(name).grad)


if __name__ == "__main__":
    import_fla()
    skip_tuning()
    if DEVICE == "cpu":
        fit_to_the_interpreter()
    for name in sys.argv[1:]:
        compare({"plain": {}, "bounded": BOUNDED}[name])
        print(name, "is the same", flush=True)
