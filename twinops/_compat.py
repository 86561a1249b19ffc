"""Every private name of torch and Triton that twinops uses. `tests/test_compat.py` says when one moves or changes.

Names are imported on first use, since some take seconds. Each is the library's own object, which Dynamo can trace.
"""

import sys
from collections.abc import Hashable, Iterable, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

PRIVATE = {
    # Dynamo
    "dynamo_config": "torch._dynamo:config",
    "DynamoError": "torch._dynamo.exc:TorchDynamoException",
    "DynamoUnsupported": "torch._dynamo.exc:Unsupported",
    "maybe_mark_dynamic": "torch._dynamo:maybe_mark_dynamic",
    "dynamo_callback": "torch._C:_dynamo.eval_frame.get_eval_frame_callback",
    "TracingContext": "torch._guards:TracingContext",
    "guard_scalar": "torch.fx.experimental.symbolic_shapes:guard_scalar",
    "has_static_value": "torch.fx.experimental.symbolic_shapes:has_static_value",
    "checkpoint_tracing_log": "torch._higher_order_ops.wrap:log",
    # Inductor
    "inductor_compile": "torch._inductor:compile",
    "inductor_options": "torch._inductor:list_options",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "AsyncCompile": "torch._inductor.async_compile:AsyncCompile",
    "GraphLowering": "torch._inductor.graph:GraphLowering",
    # The dispatcher
    "CustomOpDef": "torch._library.custom_ops:CustomOpDef",
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "dispatch_keys": "torch._C:_dispatch_keys",
    "included_dispatch_keys": "torch._C:_dispatch_tls_local_include_set",
    "BelowAutograd": "torch._C:_AutoDispatchBelowADInplaceOrView",
    "is_profiling": "torch.autograd:_profiler_enabled",
    "ExcludeDispatchKeyGuard": "torch._C:_SetExcludeDispatchKeyGuard",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "scoped_library": "torch.library:_scoped_library",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map": "torch.utils._pytree:tree_map",
    "has_any_global_hook": "torch.nn.modules.module:_has_any_global_hook",
    # Autograd
    "retains_graph": "torch._C:_autograd._get_current_graph_task_keep_graph",
    # The allocator
    "set_allocator_settings": "torch._C:_accelerator_setAllocatorSettings",
    # Ops
    "addmm_activation": "torch:_addmm_activation",
    "assert_async": "torch:_assert_async",
    "foreach_add_": "torch:_foreach_add_",
    "foreach_copy_": "torch:_foreach_copy_",
    "foreach_lerp_": "torch:_foreach_lerp_",
    "foreach_mul_": "torch:_foreach_mul_",
    "foreach_norm": "torch:_foreach_norm",
    "scaled_mm": "torch:ops.aten._scaled_mm.default",
    "softmax_backward": "torch:_softmax_backward_data",
    "fused_sdp_choice": "torch:_fused_sdp_choice",
    "flash_forward": "torch:ops.aten._flash_attention_forward.default",
    "flash_backward": "torch:ops.aten._flash_attention_backward.default",
    "sdpa_cudnn": "torch:ops.aten._scaled_dot_product_cudnn_attention.default",
    "sdpa_flash": "torch:ops.aten._scaled_dot_product_flash_attention.default",
    "sdpa_efficient": "torch:ops.aten._scaled_dot_product_efficient_attention.default",
    "sdpa_flash_cpu": "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu.default",
    # torch.distributed
    "functional_collectives": "torch:ops._c10d_functional",
    "HashStore": "torch._C._distributed_c10d:HashStore",
    # Triton. These have no underscore, but change between releases.
    "AsyncCompileMode": "triton:AsyncCompileMode",
    "FutureKernel": "triton:FutureKernel",
    "triton_driver": "triton.runtime:driver",
    "runtime_knobs": "triton:knobs.runtime",
    "nvidia_knobs": "triton:knobs.nvidia",
}
_this: Any = sys.modules[__name__]  # for the names above, since a bare one would not be imported


def __getattr__(name: str) -> Any:
    if name not in PRIVATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        globals()[name] = resolve_name(PRIVATE[name])
    except (ImportError, AttributeError) as error:
        path = PRIVATE[name].replace(":", ".")
        raise ImportError(f"twinops needs {path}, which is not in the installed version: {error}") from error
    return globals()[name]


def has_hooks(module: "nn.Module") -> bool:
    """Return whether a forward or backward hook is registered on this very module."""
    return any((module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks))


def has_gradient_hooks(x: "Tensor") -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def function_of_node(node: object) -> type | None:
    """Return the `autograd.Function` whose context this is, if it is one."""
    return getattr(node, "_forward_cls", None)


def tensor_tables(module: "nn.Module") -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dictionaries that hold a module's own parameters and buffers. Writing to them skips its checks."""
    return module._parameters, module._buffers


def replace_parameters(module: "nn.Module", parameters: dict[str, Any]) -> None:
    """Give a shallow copy of a module parameters of its own."""
    module._parameters = parameters


def replace_children(module: "nn.Module", children: dict[str, Any]) -> None:
    """Give a shallow copy of a module submodules of its own."""
    module._modules = children


def children_of(module: "nn.Module") -> dict[str, Any]:
    """Return the submodules by name. `named_children` leaves out a second name of one."""
    return module._modules


def local_tensor(distributed: Any) -> "Tensor":
    """Return a DTensor's shard. `to_local` would add an autograd node for each call."""
    return distributed._local_tensor


def fsdp_gradient_slots(module: Any) -> list[tuple[Any, str]]:
    """Return, as (object, attribute), each place where a module of `fully_shard` may keep a gradient between passes."""
    state, slots = module._get_fsdp_state(), []
    for group in state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]:
        for one in group.fsdp_params if group is not None else ():
            slots += [(one.sharded_param, "grad")]
            # In torch 2.16 this is a property that reads the next slot.
            slots += [(one, "unsharded_accumulated_grad")] if "unsharded_accumulated_grad" in vars(one) else []
            slots += [(one._unsharded_param, "grad")] if hasattr(one, "_unsharded_param") else []
        slots += [(group, "_partial_reduce_output")] if group is not None else []
    return slots


def specialize(
    function: Any, arguments: Iterable[Any], options: Mapping[str, Any]
) -> tuple[int, Hashable, Iterable[Any]]:
    """Return a Triton launch's device, all that selects its build, and the values of the kernel's parameters."""
    device = _this.triton_driver.active.get_current_device()
    values, specialization, others = function.device_caches[device][-1](*arguments, **options)
    return device, (device, _this.runtime_knobs.debug, *specialization, *others.items()), values.values()


def has_launch_hooks() -> bool:
    """Return whether a tool such as Proton watches Triton's launches. A hook is a chain of calls, or one function."""
    enter, leave = _this.runtime_knobs.launch_enter_hook, _this.runtime_knobs.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def launch_compiled(compiled: Any, grid: tuple[int, ...], device: int, values: Iterable[Any]) -> None:
    """Launch a loaded Triton build on the current stream, as `JITFunction.run` does at its end, but with no hooks."""
    stream = _this.triton_driver.active.get_current_stream(device)
    compiled.run(*(*grid, 1, 1)[:3], stream, compiled.function, compiled.packed_metadata, None, None, None, *values)
