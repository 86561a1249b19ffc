"""One test for each private name of torch and Triton, so that an upgrade which moves one says which."""

import ast
import inspect
import logging
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention import SDPBackend

from twinops import _compat

ROOT = Path(__file__).parents[1]
SOURCE = [path for top in ("reference", "fast", "parity", "models", "train") for path in (ROOT / top).rglob("*.py")]
SOURCE += [path for path in (ROOT / "twinops").rglob("*.py") if path.name != "_compat.py"]
PRIVATE_PATH = re.compile(r"(torch|triton|tl|dist|nn)(\.\w+)*\.(_[a-zA-Z]|experimental\.symbolic)")
PRIVATE_ATTRIBUTES = {"_parameters", "_buffers", "_modules", "_local_tensor", "_forward_hooks", "_backward_hooks"}


def takes(function, *names):
    return set(names) <= set(inspect.signature(function).parameters)


def in_place(function, *arguments):
    function([x := torch.ones(1)], *arguments)
    return x.item()


def attends(op):
    return [one.name for one in op._schema.arguments[:3]] == ["query", "key", "value"]


def refuses_a_false_condition(function):
    with pytest.raises(RuntimeError, match="the reason"):
        function(torch.tensor(False), "the reason")
    return True


def sees_a_global_hook(function):
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        seen = bool(function())
    return seen and not function()


def sees(function, context):
    with context():
        seen = function()
    return seen and not function()


def sees_a_retained_graph(function):
    seen, y = [], torch.ones(1, requires_grad=True).neg()
    y.register_hook(lambda _: seen.append(function()))
    y.backward(retain_graph=True)
    y.backward()
    return seen == [True, False]


THREE, HALVES = [torch.full((1,), 3.0)], torch.full((2,), 0.5)
STILL_HOLDS = {
    "dynamo_config": lambda x: x.recompile_limit and x.accumulated_recompile_limit and x.patch,
    "DynamoError": lambda x: issubclass(_compat.DynamoUnsupported, x),
    "DynamoUnsupported": lambda x: issubclass(x, Exception),
    "maybe_mark_dynamic": lambda x: x(torch.ones(3), 0) is None,
    "TracingContext": lambda x: callable(x.get),
    "guard_scalar": lambda x: x(3) == 3,
    "has_static_value": lambda x: x(0.5) is True,
    "checkpoint_tracing_log": lambda x: isinstance(x, logging.Logger),
    "inductor_compile": lambda x: takes(x, "gm", "example_inputs", "options"),
    "inductor_options": lambda x: {"emulate_precision_casts", "fallback_random"} <= set(x()),
    "compile_fx": callable,
    "set_allocator_settings": lambda x: x("expandable_segments:False") is None,
    "AsyncCompile": lambda x: callable(x.wakeup),
    "GraphLowering": lambda x: hasattr(x, "save_output_code"),
    "CustomOpDef": lambda x: inspect.isclass(x) and callable(x.register_autograd),
    "DispatchKey": lambda x: x.ADInplaceOrView is not None,
    "DispatchKeySet": lambda x: x(_compat.DispatchKey.CPU).raw_repr() > 0,
    "dispatch_keys": lambda x: x(HALVES).has(_compat.DispatchKey.CPU),
    "included_dispatch_keys": lambda x: sees(lambda: x().has(_compat.DispatchKey.Python), _compat.TorchDispatchMode),
    "BelowAutograd": lambda x: sees(lambda: not torch.ones(1, requires_grad=True).neg().requires_grad, x),
    "is_profiling": lambda x: sees(x, torch.profiler.profile),
    "dynamo_callback": lambda x: x() is None,
    "ExcludeDispatchKeyGuard": lambda x: hasattr(x, "__enter__"),
    "TorchDispatchMode": lambda x: callable(x.__torch_dispatch__),
    "scoped_library": lambda x: hasattr(x("aten", "IMPL"), "__enter__"),
    "tree_leaves": lambda x: x({"a": [1, (2,)]}) == [1, 2],
    "tree_map": lambda x: x(str, {"a": [1]}) == {"a": ["1"]},
    "retains_graph": sees_a_retained_graph,
    "has_any_global_hook": sees_a_global_hook,
    "addmm_activation": lambda x: -0.2 < x(-HALVES[:1], HALVES[None], 0 * HALVES[:, None], use_gelu=True) < -0.1,
    "assert_async": refuses_a_false_condition,
    "foreach_add_": lambda x: in_place(x, THREE) == 4,
    "foreach_copy_": lambda x: in_place(x, THREE) == 3,
    "foreach_lerp_": lambda x: in_place(x, THREE, 0.5) == 2,
    "foreach_mul_": lambda x: in_place(x, torch.tensor(5.0)) == 5,
    "foreach_norm": lambda x: x([torch.tensor([3.0, -4.0])], torch.inf)[0] == 4,
    "scaled_mm": lambda x: "Tensor scale_a, Tensor scale_b" in str(x._schema),
    "softmax_backward": lambda x: x(torch.tensor([4.0, 0.0]), HALVES, -1, torch.float32).tolist() == [1, -1],
    "fused_sdp_choice": lambda x: SDPBackend(x(*[torch.ones(1, 1, 4, 8)] * 3, None, is_causal=True)).name,
    "flash_forward": lambda x: attends(x) and "window_size_left" in str(x._schema),
    "flash_backward": lambda x: "Tensor rng_state, Tensor unused" in str(x._schema),
    "sdpa_cudnn": attends,
    "sdpa_flash": attends,
    "sdpa_efficient": attends,
    "sdpa_flash_cpu": attends,
    "functional_collectives": lambda x: (
        x.all_reduce and x.all_to_all_single and x.all_gather_into_tensor and x.wait_tensor
    ),
    "HashStore": lambda x: isinstance(x(), torch.distributed.Store),
    "AsyncCompileMode": lambda x: takes(x, "executor", "ignore_errors"),
    "FutureKernel": lambda x: callable(x.result),
    "triton_driver": lambda x: callable(x.set_active),
    "runtime_knobs": lambda x: x.launch_enter_hook.calls == x.launch_exit_hook.calls == [] and not x.debug,
    "nvidia_knobs": lambda x: Path(x.ptxas.path).is_file(),
}


@pytest.mark.parametrize("name", _compat.PRIVATE)
def test_a_private_name_is_what_it_was(name):
    assert STILL_HOLDS[name](getattr(_compat, name)), f"{_compat.PRIVATE[name]} has changed"


def test_a_name_that_moved_says_so(monkeypatch):
    monkeypatch.setitem(_compat.PRIVATE, "gone", "torch._dynamo:gone")
    with pytest.raises(ImportError, match=r"twinops needs torch\._dynamo\.gone, which is not in the installed version"):
        _ = _compat.gone


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_a_modules_hooks_are_found(kind):
    with getattr(layer := nn.Linear(1, 1), f"register_{kind}_hook")(lambda *_: None):
        assert _compat.has_hooks(layer)
    assert not _compat.has_hooks(layer)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_tensors_hooks_are_found(register):
    x = torch.ones(1, requires_grad=True)
    assert not _compat.has_gradient_hooks(x)
    getattr(x, register)(lambda _: None)
    assert _compat.has_gradient_hooks(x)


def test_a_node_names_its_autograd_function():
    double = type("Double", (torch.autograd.Function,), {"forward": staticmethod(lambda ctx, x: 2 * x)})
    y = double.apply(torch.ones(1, requires_grad=True))
    assert [_compat.function_of_node(x.grad_fn) for x in (y, -y)] == [double, None]


def test_a_modules_tensors_can_be_swapped():
    layer, other = nn.BatchNorm1d(1), torch.zeros(1)
    parameters, buffers = _compat.tensor_tables(layer)
    parameters["weight"] = buffers["running_var"] = other
    assert layer.weight is other and layer.running_var is other
    _compat.replace_parameters(layer, {"bias": other})
    assert layer.bias is other and "weight" in parameters


def test_a_modules_children_can_be_swapped():
    stack, other = nn.Sequential(*[nn.ReLU()] * 2), nn.Tanh()
    assert list(_compat.children_of(stack)) == ["0", "1"]
    _compat.replace_children(stack, {"0": other})
    assert list(stack) == [other]


def test_fsdp_keeps_unreduced_gradients_where_it_did(monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=_compat.HashStore(), rank=0, world_size=1)
    try:
        layer = fully_shard(nn.Linear(2, 1, bias=False), mesh=init_device_mesh("cpu", (1,)))
        layer.set_requires_gradient_sync(False)
        layer(torch.ones(2)).sum().backward()
        held = [getattr(owner, name) for owner, name in _compat.fsdp_gradient_slots(layer)]
        assert [x.tolist() for x in held if x is not None] == [[[1, 1]]]
        layer.reshard()
        assert _compat.local_tensor(layer.weight).equal(layer.weight.to_local())
    finally:
        dist.destroy_process_group()


def test_each_helper_has_a_test():
    """Those of Triton's launch are tested through `Kernel`, against Triton's own `run`, in fast/test_eager_calls.py."""
    helpers = {name for name, x in vars(_compat).items() if getattr(x, "__module__", "") == _compat.__name__}
    untested = helpers - set(re.findall(r"_compat\.(\w+)", Path(__file__).read_text()))
    assert untested == {"__getattr__", "specialize", "has_launch_hooks", "launch_compiled"}


def test_a_dtensor_keeps_its_shard_where_it_did():
    from torch.distributed.tensor import DTensor

    assert "_local_tensor" in DTensor.__slots__


def private_uses(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from filter(PRIVATE_PATH.match, (f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from filter(PRIVATE_PATH.match, (alias.name for alias in node.names))
        elif isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            if PRIVATE_PATH.match(text) or (node.attr in PRIVATE_ATTRIBUTES and not text.startswith("self.")):
                yield text


def test_a_private_use_is_found(tmp_path):
    (path := tmp_path / "uses.py").write_text("from torch._dynamo import config\ntorch._C\nlayer._modules")
    assert set(private_uses(path)) == {"torch._dynamo.config", "torch._C", "layer._modules"}


def test_no_other_module_uses_a_private_name():
    assert ROOT / "fast/op.py" in SOURCE
    assert {str(path): uses for path in SOURCE if (uses := list(private_uses(path)))} == {}
