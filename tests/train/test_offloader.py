"""The offloader on a stack of small layers: the same bits, in the right order, with little in transit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from twinops.train.step import offloading
from twinops.train.step.budget import GIB, LiveBytes, offloads_for
from twinops.train.step.offloading import FrozenWeights, Offloader, room_for_weights, to_fp8
from twinops.train.step.recomputing import keeping_all, keeping_inputs

CPU = torch.device("cpu")


class Layer(nn.Module):
    def __init__(self, log):
        super().__init__()
        self.frozen, self.scale, self.log = nn.Linear(8, 8).requires_grad_(False), nn.Parameter(torch.rand(8)), log

    def forward(self, x, shared):
        self.log(self)
        return self.frozen(x * self.scale).tanh() + shared


def stack(count, log=lambda layer: None, forward=keeping_inputs, device=CPU):
    torch.manual_seed(0)
    layers = [Layer(log).to(device) for _ in range(count)]
    for layer in layers:
        layer.forward = forward.__get__(layer)
    return layers


def passes(layers, repeats=1, rows=300):
    """Return the gradients of a loss that calls the layers `repeats` times before its backward pass."""
    x = shared = torch.linspace(-1, 1, rows * 8, device=layers[0].scale.device).view(-1, 8)
    for layer in layers * repeats:
        x = layer(x, shared)
    return torch.autograd.grad(x.square().sum(), [layer.scale for layer in layers])


def offloaded(layers, streamed, inputs):
    device = layers[0].scale.device
    offloader = Offloader(layers, device, FrozenWeights(layers, device))
    offloader.weights.stream(streamed)
    offloader.offloaded = inputs
    return offloader


def allocated(weights):
    return [number for number, own in enumerate(weights._of_block) if own[0]._working.untyped_storage().nbytes()]


@given(st.data(), st.integers(1, 6), st.integers(1, 2), st.sampled_from([keeping_inputs, keeping_all]))
def test_any_choice_of_blocks_gives_the_same_gradients_with_two_in_transit(host, data, count, repeats, forward):
    def log(layer):
        assert len(allocated(offloader.weights)) <= 2 and len(offloader._on_device) <= 2

    layers = stack(count, log, forward)
    offloader = offloaded(layers, data.draw(st.integers(0, count)), data.draw(st.sets(st.integers(0, count))))
    for rows in (300, 7):
        with offloader.resting_afterwards():
            found = passes(layers, repeats, rows)
        assert all(map(torch.equal, found, passes(stack(count, forward=forward), repeats, rows)))
        assert not allocated(offloader.weights) and not host.in_flight


def test_each_copy_starts_before_the_block_ahead_of_it_runs(host):
    layers = stack(4, lambda layer: host.log.append(("run", layer.frozen.bias.data_ptr())))
    offloader = offloaded(layers, 4, ())
    number = {x.data_ptr(): n for n, layer in enumerate(layers) for x in layer.frozen.parameters()}
    with offloader.resting_afterwards():
        passes(layers)
    forward = "start0 end0 start1 run0 end1 start2 run1 end2 start3 run2 end3 run3"
    backward = "start2 run3 end2 start1 run2 end1 start0 run1 end0 run0"
    assert [f"{what}{number[key]}" for what, key in host.log] == f"{forward} {backward}".split()


def test_sampling_fetches_the_first_block_during_the_last(host):
    layers = stack(4)
    offloader = offloaded(layers, 2, ())
    with offloader.resting_afterwards(), torch.no_grad():
        for layer in layers:
            layer(torch.ones(8), 0)
        assert allocated(offloader.weights) == [1, 3]


def test_offloaded_inputs_leave_the_device_and_their_pinned_memory_is_used_again(host):
    def held_after_forward(inputs):
        offloader = offloaded(layers := stack(6), 0, inputs)
        x = shared = torch.ones(1024, 8)
        with offloader.resting_afterwards(), LiveBytes(CPU) as live:
            for layer in layers:
                x = layer(x, shared)
            offloader._hold([])
            held = live.now // shared.nbytes
            x.sum().backward()
        spare = {id(chunk) for chunk in offloader._spare}
        with offloader.resting_afterwards():
            passes(layers, rows=1024)
        assert {id(chunk) for chunk in offloader._spare} == spare and len(spare) == 8 * len(inputs)
        return held

    assert [held_after_forward(inputs) for inputs in ((), (1, 3), range(1, 6))] == [6, 4, 1]


def test_a_weight_that_is_written_between_passes_is_not_read_stale(host):
    layers, plain = stack(3), stack(3)
    offloader = offloaded(layers, 3, ())
    for streamed in (3, 1, 0, 2):
        for layer in (*layers, *plain):
            layer.frozen.weight.mul_(1.5)
        offloader.weights.stream(streamed)
        with offloader.resting_afterwards():
            assert all(map(torch.equal, passes(layers), passes(plain)))


@given(st.integers(0, 50), st.integers(0, 50))
def test_each_offload_moves_one_thing_less(weights, inputs):
    assert list(map(sum, offloads_for(weights, inputs))) == list(range(weights + inputs, 0, -1))


@pytest.mark.parametrize(("size", "budget", "room"), [(26, 68, None), (2.6, 18, None), (26, 22, 0), (52, 68, 36)])
def test_weights_that_crowd_the_card_leave_room_for_the_checks(size, budget, room):
    assert room_for_weights(size * GIB, budget * GIB) == (float("inf") if room is None else room * GIB)


@given(st.integers(-30, 30), st.integers(0, 9))
def test_fp8_keeps_three_bits_in_rows_of_any_size_and_is_exact_in_bf16(power, seed):
    weight = torch.randn(4, 64, generator=torch.Generator().manual_seed(seed)) * 2.0**power
    weight *= torch.tensor([[0], [1e-6], [1], [448]])
    codes, scale = to_fp8(weight)
    rounded = codes.bfloat16() * scale.bfloat16()
    assert rounded.float().equal(codes.float() * scale)
    assert ((rounded - weight).abs() <= weight.abs() / 16 + weight.abs().amax(1, keepdim=True) * 2.0**-17).all()


@pytest.mark.gpu
@pytest.mark.parametrize("busy", ["compute", "copies"])
def test_real_streams_wait_for_each_other(busy, monkeypatch):
    device, start = torch.device("cuda", 0), offloading.Lane.start

    def late(lane, targets, sources):
        with torch.cuda.stream(lane._stream):
            torch.cuda._sleep(4_000_000)
        return start(lane, targets, sources)

    if busy == "copies":
        monkeypatch.setattr(offloading.Lane, "start", late)
    layers = stack(6, lambda _: torch.cuda._sleep(4_000_000 * (busy == "compute")), device=device)
    offloader, expected = offloaded(layers, 6, range(6)), passes(stack(6, device=device), 2, 2**21)
    assert all(layer.frozen.weight.is_pinned() for layer in layers)
    for _ in range(3):
        with offloader.resting_afterwards():
            assert all(map(torch.equal, passes(layers, 2, 2**21), expected))
