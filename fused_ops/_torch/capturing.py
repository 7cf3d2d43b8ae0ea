"""The private interfaces that only `capture` needs."""

import contextlib
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fused_ops import _torch
from fused_ops._torch import dispatcher, tracers

PoolHandle = torch.cuda._POOL_HANDLE
TensorBase = torch._C.TensorBase
no_function_modes = torch._C.DisableTorchFunction  # a context
subclasses_take_functions = torch._C._is_torch_function_enabled
is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
copy_all, multiply_all = torch._foreach_copy_, torch._foreach_mul
_guards = torch._C._dynamo.guards
dict_version = _guards.dict_version  # a number that any write to a dict changes
# `as_strided` in half the time. The result shares the memory, but is no view to autograd.
reinterpret = _guards._reinterpret_tensor  # type: ignore[attr-defined]
version = operator.attrgetter("_version")
# Of the backward pass that runs now.
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
reaches_all_leaves = torch.autograd._is_checkpoint_valid
_tensor_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
# Whether `clamp` sends a gradient to an entry that equals a bound which is a number.
CLAMP_PASSES_TIES = _torch.RELEASE < (2, 14)

# A module's `__call__` calls its attribute of the first name if it has one, or else the second.
MODULE_CALL, UNWRAPPED_MODULE_CALL = "_compiled_call_impl", "_call_impl"
MODULE_CALL_CODE = nn.Module._wrapped_call_impl.__code__
# Python modules that only pass calls on, or read the settings that `settings` reads.
PURE_MODULES = """
    torch._ops torch._tensor torch._VF torch._compile torch._dynamo.eval_frame torch._jit_internal
    torch.jit._trace torch._library torch._functorch.utils torch._C torch.autograd.function
    torch.autograd.forward_ad torch.utils._contextlib torch.utils._foreach_utils
    torch.utils._pytree torch.utils._device torch.utils._python_dispatch
    torch._dynamo.mutation_guard torch._dynamo.utils
"""
# Attributes that only save time, of classes, tensors and PyG's objects.
CACHES = frozenset(("_abc_impl", "__slotnames__", "__warningregistry__", "_cached_attr"))
_PURE_NATIVE_MODULES = {f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft")}
_READ_SETTINGS = {
    *("is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled", "get_autocast_dtype"),
    *("get_default_dtype", "_get_tracing_state", "_is_tracing", "_get_deterministic_algorithms"),
    *("_has_torch_function", "_has_torch_function_unary", "_has_torch_function_variadic"),
    *("_disabled_torch_function_impl", "_get_deterministic_algorithms_warn_only"),
}
_PURE_NAMESPACES = "aten", "fused_ops", "pyg", "torch_scatter", "torch_sparse", "torch_cluster"


class Layouts:
    """The types, dtypes, devices, shapes, strides and `requires_grad` of some tensors.

    They also count as changed under another state of inference mode or autocast.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count = len(tensors)
        self._check = _guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check

    def match(self, tensors: Sequence[Tensor]) -> bool:
        return len(tensors) == self._count and self._check(*tensors)


def operator_name(function: object) -> str | None:
    """Returns a name such as "fused_ops::pool" for what lies under `torch.ops`."""
    packet = function.overloadpacket if isinstance(function, _torch.Overload) else function
    return packet._qualified_op_name if isinstance(packet, torch._ops.OpOverloadPacket) else None


def is_pure_operator(name: str) -> bool:
    """Tells whether an operator is known to do only what its schema says. One in Python may not."""
    return name.partition("::")[0] in _PURE_NAMESPACES


def is_pure_builtin(function: object) -> bool:
    """Tells whether it is a builtin of torch's that a mode sees, or that reads a setting."""
    if not isinstance(function, types.BuiltinFunctionType):
        return False
    return (
        function.__qualname__.startswith("_VariableFunctionsClass.")
        or function.__module__ in _PURE_NATIVE_MODULES
        or (function.__module__ in ("torch", "torch._C") and function.__name__ in _READ_SETTINGS)
    )


def enters_compiled_code(frame: types.FrameType) -> bool:
    """Tells whether the frame is that of a function which `torch.compile` has returned."""
    is_dynamos = frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
    return is_dynamos and frame.f_code.co_name == "compile_wrapper"


def enters_a_trace(frame: types.FrameType) -> bool:
    """Tells whether the frame starts `torch.jit.trace`, whose check compares Python's stacks."""
    return frame.f_code.co_name == "trace_module" and frame.f_globals is vars(torch.jit._trace)


def enters_nested_tensors(frame: types.FrameType) -> bool:
    """Tells whether the frame may take a fast path that a function mode would turn off.

    That path leaves zeros in padded rows, where the other does not.
    """
    if frame.f_code is nn.TransformerEncoderLayer.forward.__code__:
        return frame.f_locals["src"].is_nested
    if frame.f_code is not nn.TransformerEncoder.forward.__code__:
        return False
    encoder, mask = frame.f_locals["self"], frame.f_locals["src_key_padding_mask"]
    return mask is not None and not encoder.training and getattr(encoder, "use_nested_tensor", True)


def compiled_module(frame: types.FrameType) -> nn.Module | None:
    """Returns the module from `torch.compile` whose hooks and `forward` the frame is to call."""
    if frame.f_code is not nn.Module._call_impl.__code__:
        return None
    module, dynamo = frame.f_locals["self"], sys.modules.get("torch._dynamo.eval_frame")
    return module if dynamo and isinstance(module, dynamo.OptimizedModule) else None


def call_uncompiled(
    module: nn.Module, _: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Calls the module that was compiled, in place of the compiled `forward`."""
    return module._modules["_orig_mod"](*args, **kwargs)  # type: ignore[misc]


def written_arguments(
    op: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> list[object]:
    overload = op if isinstance(op, _torch.Overload) else getattr(op, op.overloads()[0])  # type: ignore[attr-defined]
    given = dict(zip(dispatcher.argument_names(overload), args, strict=False), **kwargs)
    return [given.get(each.name) for each in overload._schema.arguments if each.is_write]


def module_attributes(module: nn.Module, is_users: bool) -> list[str]:
    """Returns the attributes that torch, PyG or we may read without naming them.

    Those that serve only `state_dict` are over a third of all, and are left out.
    """
    unread = "state_dict_hooks", "_dict_pre_hooks", "_dict_post_hooks", "buffers_set"
    read = "_modules", "_parameters", "_buffers", "_hooks"
    names = (name for name in vars(module) if not name.endswith(unread))
    return [name for name in names if name.endswith(read) or not (is_users or name[0] == "_")]


def is_batched(tensor: Tensor) -> bool:
    """Tells whether it stands for many, as under `vmap` or `is_grads_batched`."""
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def has_freed_graph(tensor: Tensor) -> bool:
    """Tells whether a backward pass from it would fail, since another has freed what it needs."""
    pending, seen = [tensor.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            try:
                for name in dir(node):
                    if name.startswith(("_saved_", "saved_tensors")):
                        getattr(node, name)
            except RuntimeError:
                return True
            pending += (earlier for earlier, _ in node.next_functions)
    return False


def any_has_hooks(tensors: Iterable[Tensor]) -> bool:
    return any(map(any, map(_tensor_hooks, tensors)))


def leave_mode(mode: TorchFunctionMode) -> None:
    """Takes a function mode off the stack, wherever it lies there."""
    stack = torch.overrides._get_current_function_mode_stack()
    above = stack[stack.index(mode) :] if mode in stack else []
    for _ in above:
        torch.overrides._pop_mode()
    for other in above[1:]:
        torch.overrides._push_mode(other)


def is_in_a_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def watching_context() -> str | None:
    """Names something around the caller that must see each operator, or run it a second time."""
    if tracers.may_carry_tangent() or tracers.is_watched() or tracers.has_function_modes():
        return "a tracer, a transform or a mode of torch"
    if dispatcher.saved_tensors_hooks() is not None:
        return "a checkpoint or a hook on saved tensors"
    is_in_a_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    if is_in_a_function or is_in_a_backward_pass():
        return "a checkpoint, a custom autograd Function or a backward pass"
    return "anomaly detection" if torch.is_anomaly_enabled() else None


def settings(device: torch.device) -> tuple[bool, torch.dtype | None, Hashable]:
    """Returns grad mode, autocast, and the other settings that change what a function computes."""
    kind = device.type
    return (
        torch.is_grad_enabled(),
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
        (
            torch.get_default_dtype(),
            torch.utils._device.CURRENT_DEVICE,
            torch._C._get_deterministic_algorithms(),
            torch._C._get_deterministic_algorithms_warn_only(),
            torch._C._get_fp32_precision_getter("cuda", "matmul"),
            torch._C._get_fp32_precision_getter("cuda", "conv"),
            torch._C._get_fp32_precision_getter("cuda", "rnn"),
            torch._C._get_cublas_allow_bf16_reduced_precision_reduction(),
            torch._C._get_cublas_allow_fp16_reduced_precision_reduction(),
        ),
    )


def abandon_pool(device: int, pool: PoolHandle) -> None:
    """Ends allocation from the pool of a broken capture, which some releases go on with."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device, pool)
    torch._C._cuda_releasePool(device, pool)
