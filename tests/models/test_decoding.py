"""Decoding against the model's own forward pass. The tests marked `gpu` run the kernels in a CUDA graph."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

from twinops import fast, reference
from twinops.errors import RunError, UsageError
from twinops.fast.builds import report_build
from twinops.fast.decoding import torch as torch_backend
from twinops.models import KDA, Completion, Decoder, GatedDeltaNet, GatedDeltaNetConfig, KDAConfig, generate
from twinops.models.language import decoding
from twinops.models.language.decoding import TextStream
from twinops.models.language.gated_deltanet import GatedDeltaNetMixer
from twinops.models.language.mixers import LayerCache
from twinops.models.language.stepping import Stepper, TokenSampler
from twinops.ops import Ops, states_written_to
from twinops.parity import SPECS, Gate, ParityFailure, judge

WINDOW = {"layers": [0], "num_heads": 2, "window_size": 4, "rotary_dim": 8, "qkv_bias": True, "o_bias": True}
VARIANTS = {
    "hybrid": {},
    "bare": {"attn": None, "use_gate": False, "use_short_conv": False, "tie_word_embeddings": True},
    "windows": {
        "attn": [WINDOW, {"layers": [2], "num_heads": 4, "window_size": 1}],
        "allow_neg_eigval": True,
        "output_gate_activation": "sigmoid",
    },
}
PROMPTS = [[3], [1, 2, 3, 4, 5, 6, 7, 8, 9], [7, 7], [40, 2, 11, 5, 19]]
GREEDY = {"max_new_tokens": 6, "temperature": 0}


@torch.no_grad()
def uncached(model, prompt, count=6):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    return ids[len(prompt) :]


def ids_of(completions):
    return [one.ids for one in completions]


def as_on_a_gpu(decoder, monkeypatch):
    """Queue several steps at once, and feed the short prompts through them."""
    monkeypatch.setattr(decoding, "_LONGEST_FED", 5)
    monkeypatch.setattr(decoding, "_STEPS_AT_ONCE", 4)
    decoder._on_gpu = True
    return decoder


def letters(ids):
    return "".join(chr(ord("A") + token) for token in ids)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.filterwarnings("ignore:no C\\+\\+ compiler")
@pytest.mark.parametrize("ops", ["reference", "fast"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_batch_gives_what_the_forward_pass_gives_each_prompt(build, variant, ops, monkeypatch):
    plain, model = (build(one, **VARIANTS[variant]).double() for one in ("reference", ops))
    for one in (plain, model):
        for name, parameter in one.named_parameters():
            if name.endswith("proj.bias"):
                parameter.data.copy_(torch.linspace(-1, 1, len(parameter)))
    expected = [uncached(plain, prompt) for prompt in PROMPTS]
    assert ids_of(Decoder(model).generate(PROMPTS, **GREEDY)) == expected
    decoder = as_on_a_gpu(Decoder(model, batch_size=3), monkeypatch)
    assert ids_of(decoder.generate(PROMPTS, **GREEDY)) == expected
    assert ids_of(decoder.generate(PROMPTS[::-1], **GREEDY)) == expected[::-1]  # on the rows that the first call left


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.filterwarnings("ignore:no C\\+\\+ compiler")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_kda_gives_in_a_batch_what_its_forward_pass_gives_each_prompt(lower_bound, device, monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_heads": 1, "num_v_heads": 2, "head_dim": 32, "num_hidden_layers": 2}
    config = KDAConfig(**sizes, lower_bound=lower_bound, allow_neg_eigval=True, initializer_range=0.3, vocab_size=50)
    plain, model = KDA(config), KDA(config, Ops.parse("fast")).to(device)
    model.load_state_dict(plain.state_dict())
    decoder = as_on_a_gpu(Decoder(model, batch_size=3), monkeypatch)
    assert ids_of(decoder.generate(PROMPTS, **GREEDY)) == [uncached(plain, prompt) for prompt in PROMPTS]
    assert len(decoder._idle[0]._graphs) == 2 * (device == "cuda")


@settings(max_examples=8)
@given(
    prompts=st.lists(st.lists(st.integers(0, 49), min_size=1, max_size=8), min_size=2, max_size=4),
    batch_size=st.integers(1, 3),
    eos_id=st.integers(0, 7),
)
def test_a_sample_depends_on_its_prompt_and_seed_alone(build, prompts, batch_size, eos_id):
    model, options = build().double(), {"max_new_tokens": 5, "top_p": 0.9, "eos_id": eos_id, "vocab_size": 8}
    with pytest.MonkeyPatch.context() as patch:
        together = as_on_a_gpu(Decoder(model, batch_size=batch_size), patch).generate(prompts, seed=5, **options)
    assert ids_of(together) == [generate(model, one, seed=5 + n, **options) for n, one in enumerate(prompts)]
    assert all(one.finish == ("length" if len(one.ids) == 5 else "eos") for one in together)


def test_the_rings_grow_and_keep_their_keys(build, monkeypatch):
    model, sizes = build(attn=[WINDOW, {"layers": [1], "num_heads": 2}]).double(), []

    def barely(self, needed, most):
        sizes.append([layer.reserve(needed) for layer in self._layers])

    monkeypatch.setattr(Stepper, "reserve", barely)
    assert generate(model, [1, 2], max_new_tokens=7, temperature=0) == uncached(model, [1, 2], 7)
    assert [sum(moved) for moved in zip(*sizes, strict=True)] == [3, 7, 0]


def test_a_huge_limit_allocates_nothing_for_it(build):
    model = build().double()
    *before, end = uncached(model, [1, 2], 2)
    assert generate(model, [1, 2], max_new_tokens=2**24, temperature=0, eos_id=end) == before


def test_a_mixer_that_knows_nothing_of_steps_decodes(build, monkeypatch):
    class Ordinary(LayerCache):
        """Hides that a cache is static."""

        def __init__(self, cache):
            self.tensors, self.cache = cache.tensors, cache

        def __setitem__(self, name, tensor):
            self.cache[name] = tensor

    def forward(self, x, layout, cache=None, forward=GatedDeltaNetMixer.forward):
        return forward(self, x, layout, cache and Ordinary(cache))

    monkeypatch.setattr(GatedDeltaNetMixer, "forward", forward)
    model = build().double()
    found = as_on_a_gpu(Decoder(model), monkeypatch).generate(PROMPTS, **GREEDY)
    assert ids_of(found) == [uncached(model, prompt) for prompt in PROMPTS]


def test_hooks_and_adapters_take_part_and_the_model_stays_as_it_was(build):
    model = build().double()
    without, names = uncached(model, [1, 2]), list(model.state_dict())
    model.blocks[0].attn.v_proj.register_forward_hook(lambda layer, args, y: -3 * y)
    model.blocks[1].mlp.up_proj.register_forward_hook(lambda layer, args, y: y + 1)
    assert generate(model, [1, 2], **GREEDY) == uncached(model, [1, 2]) != without
    assert list(model.state_dict()) == names


def test_a_step_makes_four_matmuls_a_layer_on_weights_cast_once_and_copies_no_state(build, uncompiled, monkeypatch):
    weights, states, linear, delta_rule = [], [], torch_backend.linear, torch_backend.delta_rule
    monkeypatch.setattr(torch_backend, "linear", lambda *args: weights.append(args[1]) or linear(*args))
    monkeypatch.setattr(
        torch_backend,
        "delta_rule",
        lambda *args: states.append((args[7].data_ptr(), args[-2].data_ptr())) or delta_rule(*args),
    )
    with torch.autocast("cpu", torch.bfloat16):
        generate(build("fast", attn=None, num_hidden_layers=1), [1], max_new_tokens=3)
    assert {weight.dtype for weight in weights} == {torch.bfloat16}
    assert list(Counter(weight.data_ptr() for weight in weights).values()) == [4] * 5  # the first step only allocates
    assert states[1] == states[2][::-1] == states[3] and states[1][0] != states[1][1]


def test_a_destination_that_is_an_input_or_does_not_fit_is_refused():
    q, gate, state = torch.ones(1, 2, 4), torch.ones(1, 2), torch.ones(1, 2, 4, 4)
    for destination, message in ((state, "share no memory"), (state.mT.clone(), "contiguous"), (q.clone(), "1, 2, 4")):
        with states_written_to(destination, None), pytest.raises(ValueError, match=message):
            fast.uncompiled.decode_delta_rule(q, q, q, gate, gate, gate[0], gate[0], state)
    assert state.eq(1).all()


def test_the_gate_stops_a_wrong_step(build, uncompiled, monkeypatch):
    def forgetful(*args, delta_rule=torch_backend.delta_rule):
        delta_rule(*args)
        args[-2].mul_(0.99)

    monkeypatch.setattr(torch_backend, "delta_rule", forgetful)
    gate = Gate("reference,decode_delta_rule=fast", "cpu")
    model = GatedDeltaNet(build().config, gate.ops)
    with pytest.raises(ParityFailure, match="has no certificate"):
        generate(model, [1], max_new_tokens=1)
    with gate.admitting(ranges=True), pytest.raises(ParityFailure, match=r"decode_delta_rule .* new_state"):
        generate(model, [1], max_new_tokens=1)


def test_the_judge_finds_a_kernel_whose_last_bit_follows_the_batch():
    def kernel(x, weight):
        report_build("_decode_linear of a test")
        return fast.uncompiled.decode_linear(x, weight) * (1 + 2**-23 * (len(x) == 1))

    spec = SPECS["decode_linear"]
    (case,) = (case for case in spec.families(torch.float32)["no options"] if case.name == "a row alone")
    assert judge(spec, case, kernel, torch.device("cpu")).reason.startswith("with the last row alone, y ")


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [10, 40, 20, 30]),
        ({"top_p": 0.65}, [0, 40, 0, 30]),
        ({"top_p": 0.75}, [0, 40, 20, 30]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 40, 20, 30]),
        ({"top_k": 3, "top_p": 0.75}, [0, 40, 0, 30]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"vocab_size": 3}, [10, 40, 20, 0]),
    ],
)
def test_even_draws_give_the_distribution(options, shares):
    sampler = TokenSampler(**{"temperature": 1.0, "top_k": None, "top_p": 1.0, "vocab_size": None} | options)
    draws = torch.linspace(0, 1 - 2**-53, 1000, dtype=torch.float64)
    tokens = sampler.pick(torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(1000, 4), draws)
    counts, shares = tokens.bincount(minlength=4), torch.tensor(shares) / sum(shares)
    assert (counts - 1000 * shares).abs().max() < 2 and counts[shares == 0].sum() == 0


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 5}, {"top_p": 0.5}, {}])
def test_logits_that_are_not_finite_are_an_error(build, options):
    model = build()
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        generate(model, [1], max_new_tokens=2, **options)


def test_a_stream_stops_at_a_string_and_adds_up_to_the_whole(build, monkeypatch):
    decoder = as_on_a_gpu(Decoder(build().double()), monkeypatch)
    options = {"max_new_tokens": 12, "decode": letters}
    whole = decoder.generate(PROMPTS[:2], **options)
    stop = whole[0].text[6:9]
    assert [one.text for one in whole] == [letters(one.ids) for one in whole] and stop not in whole[1].text
    first, second = (decoder.stream(PROMPTS[:2], stop=one, **options) for one in (stop, ()))
    parts, others = [next(first)], [next(second)]  # read in turn
    parts, others = parts + list(first), others + list(second)
    assert "".join(one.text for one in others if one.prompt == 0) == whole[0].text
    assert [one.finish for one in parts if one.prompt == 0] == [None, None, "stop"]
    assert decoder.generate(PROMPTS[:2], stop=["none", stop], **options) == [
        Completion(0, whole[0].ids[:9], whole[0].text[:6], "stop"),
        whole[1],
    ]


@given(st.text("aé😀 \n", max_size=12), st.lists(st.text("aé😀 \n", min_size=1, max_size=3), max_size=2))
@settings(max_examples=200)
def test_streamed_text_is_whole_characters_up_to_the_first_stop(text, stops):
    stream, data, shown = TextStream(lambda ids: bytes(ids).decode(errors="replace"), b"a", stops), text.encode(), ""
    for at, byte in enumerate(data):
        shown += "" if stream.has_stopped else stream.add([byte], is_last=at == len(data) - 1)
    complete = next((text[:n] for n in range(len(text) + 1) if any(stop in text[:n] for stop in stops)), text)
    assert shown == complete[: min((complete.find(stop) for stop in stops if stop in complete), default=None)]


def test_streamed_text_keeps_the_spaces_of_a_sentencepiece_tokenizer():
    vocabulary = ["▁a", "▁", "b", "<0xC3>", "<0xA9>", "<s>"]
    tokenizer = Tokenizer(BPE({token: n for n, token in enumerate(vocabulary)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    stream, ids = TextStream(tokenizer.decode, [5, 0], []), [0, 5, 0, 1, 3, 4, 3, 4, 1, 1, 2, 3]
    parts = [stream.add([token], is_last=at == len(ids) - 1) for at, token in enumerate(ids)]
    assert parts == [" a", "", " a", " ", "", "é", "", "é", " ", " ", "b", "\ufffd"]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, r"prompts\[1\] is empty"),
        ([1, 2], {}, r"prompts\[0\] must be a list of token ids"),
        (["text"], {}, "the prompt must be a list of token ids"),
        ([[50]], {}, "token id 50"),
        ([[1]], {"top_p": 0}, "top_p must be above 0"),
        ([[1]], {"top_p": float("nan")}, "top_p must be above 0"),
        ([[1]], {"stop": "a"}, "need `decode`"),
        ([[1]], {"stop": ["a", ""], "decode": letters}, "must be some text"),
    ],
)
def test_bad_input_is_named_before_anything_runs(build, prompts, options, message):
    with pytest.raises(UsageError, match=message):
        Decoder(build()).stream(prompts, max_new_tokens=1, **options)


def test_no_prompts_no_tokens_and_a_dtype_that_autocast_lacks(build):
    decoder = Decoder(build())
    assert decoder.generate([], max_new_tokens=3) == []
    assert decoder.generate(torch.tensor([[1]]), max_new_tokens=0) == [Completion(0, [], "", "length")]
    with pytest.raises(UsageError, match="first convert the model"):
        Decoder(build().bfloat16(), dtype=torch.float32)


@pytest.mark.parametrize("by_channel", [False, True])
def test_the_reference_step_is_the_convolution_and_the_scan(by_channel):
    torch.manual_seed(0)
    qkv, taps, state = (torch.randn(shape).double() for shape in ((2, 4, 32), (32, 4), (2, 4, 3, 5)))
    a, b, rates, bias = (torch.randn(shape).double() for shape in ((2, 4, *[3] * by_channel), (2, 4), (4,), (4,)))
    bias = bias[:, None].expand(4, 3) if by_channel else bias

    def heads(x):
        return [one.unflatten(-1, (-1, n)) for one, n in zip(x.split([6, 6, 20], -1), (3, 3, 5), strict=True)]

    past = qkv.roll(1, 1).mT
    o, new, window = reference.decode_delta_rule(*heads(qkv[:, -1]), a, b, rates, bias, state, past, taps, max_beta=2)
    decay = (-rates.exp()[:, None] * (a + bias).exp().log1p().view(2, 4, -1)).exp()
    expected = reference.gated_delta_rule(
        *heads(reference.causal_conv1d(qkv, taps, activation="silu")[:, -1:]), 0 * b[:, None], 2 * b.sigmoid()[:, None],
        initial_state=decay[..., None] * state, output_final_state=True, use_qk_l2norm_in_kernel=True,
    )  # fmt: skip
    torch.testing.assert_close((o[:, None], new, window), (*expected, qkv.mT))


@pytest.mark.gpu
@pytest.mark.parametrize("attn", [None, [WINDOW | {"window_size": 20}, {"layers": [2], "num_heads": 4}]], ids=bool)
def test_on_a_gpu_a_prompt_gives_the_same_tokens_in_any_batch_and_without_a_graph(attn):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "num_heads": 2, "head_dim": 128, "expand_v": 1, "num_hidden_layers": 3}
    gate, config = Gate("fast", "cuda"), GatedDeltaNetConfig(**sizes, initializer_range=0.1, attn=attn, vocab_size=999)
    model, plain = GatedDeltaNet(config, gate.ops).cuda(), GatedDeltaNet(config).cuda()
    plain.load_state_dict(model.state_dict())
    prompts, greedy = [torch.randint(999, (1 + 2 * n,)).tolist() for n in range(21)], GREEDY | {"max_new_tokens": 40}
    graphed, alone, eager = (
        Decoder(model, dtype=torch.bfloat16, **options) for options in ({}, {"batch_size": 1}, {"cuda_graph": False})
    )
    with gate.admitting(ranges=True):
        together = ids_of(graphed.generate(prompts, **greedy))
        assert len(graphed._idle[0]._graphs) == 2
        assert ids_of(alone.generate(prompts, **greedy)) == together == ids_of(eager.generate(prompts, **greedy))
        for options in ({"top_k": 40}, {"top_p": 0.9}, {}):
            first, second = (one.generate(prompts, max_new_tokens=5, **options) for one in (graphed, eager))
            assert first == second and ids_of(first) != [ids[:5] for ids in together]
        # A random model has near-ties, which bf16 may decide otherwise.
        logits = plain(torch.tensor([prompts[-1] + together[-1]], device="cuda"))[0, len(prompts[-1]) - 1 : -1]
    assert (logits.amax(1) - logits[range(40), together[-1]]).max() < 0.3 * logits.std()
    assert {"decode_linear", "decode_delta_rule"} <= set(gate.certified_ops)


@pytest.mark.gpu
def test_on_a_gpu_a_long_prompt_is_read_at_once_and_the_rings_grow_between_graphs():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "num_heads": 2, "head_dim": 128, "expand_v": 1, "num_hidden_layers": 2}
    config = GatedDeltaNetConfig(**sizes, initializer_range=0.1, attn={"layers": [1], "num_heads": 2}, vocab_size=999)
    model, plain = GatedDeltaNet(config, Ops.parse("fast")).cuda(), GatedDeltaNet(config).cuda()
    plain.load_state_dict(model.state_dict())
    prompts, decoder = [[5], torch.randint(999, (300,)).tolist()], Decoder(model, dtype=torch.bfloat16)
    short, long = ids_of(decoder.generate(prompts, max_new_tokens=1100, temperature=0))
    assert [short, long] == [decoder.generate([one], max_new_tokens=1100, temperature=0)[0].ids for one in prompts]
    with torch.no_grad():
        logits = plain(torch.tensor([prompts[1] + long], device="cuda"))[0, 299:-1]
    assert (logits.amax(1) - logits[range(1100), long]).max() < 0.3 * logits.std()
