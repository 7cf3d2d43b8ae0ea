"""Every private torch interface that the package uses. test/test_torch.py pins their behaviour."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

Operator = torch._ops.OpOverload
Keys = torch._C.DispatchKeySet


class Function(torch.autograd.function._SingleLevelFunction):
    """Unlike autograd.Function it acts on one torch.func level at a time, as torch's own operators
    do, so it can be used inside the dispatcher."""

    apply: Any
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


transforms_active = torch._C._are_functorch_transforms_active
_BEFORE_2_12 = torch.__version__.startswith("2.11")
_PYTHON = torch._C.DispatchKey.Python
# Names a stretch of code in a profile, and costs next to nothing when there is none.
profiled = torch._C._profiler._RecordFunctionFast


def _all_keys_but(*names: str) -> int:
    bits = 0
    for name in names:
        bits |= Keys(getattr(torch._C.DispatchKey, name)).raw_repr()
    return ~bits


_UNUSUAL_IN_TENSOR = _all_keys_but("CUDA", "ADInplaceOrView", "AutogradCUDA", "AutocastCUDA")


def may_carry_tangent(keys: Keys | None) -> bool:
    """A traced graph opens dual levels without telling Python."""
    return (
        forward_ad._current_level >= 0
        or transforms_active()
        or (keys is not None and keys.has(_PYTHON))
    )


def has_tangent(args: Sequence[Any]) -> bool:
    return transforms_active() or any(
        isinstance(arg, Tensor)
        and (forward_ad._current_level >= 0 or type(arg) is FunctionalTensor)
        and forward_ad.unpack_dual(arg, level=0).tangent is not None
        for arg in args
    )


def records_gradient(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args)


def below_autograd(op: Operator, keys: Keys | None, args: Sequence[Any]) -> Tensor:
    """Goes on from an Autograd kernel that was given `keys`, or starts a call that skips it."""
    with torch._C._AutoDispatchBelowAutograd():
        if keys is None:
            return op(*args)
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args)


def apply(function: Any, *args: Any) -> Tensor:
    if not transforms_active():
        return function.apply(*args)
    with enable_single_level_autograd_function():
        return function.apply(*args)


def tangents_enabled() -> Any:
    """A context that undoes Function's switching off of forward AD, which outer levels need."""
    return forward_ad._set_fwd_grad_enabled(True)


def primal(tensor: Tensor) -> Tensor:
    return forward_ad.unpack_dual(tensor, level=0).primal


def version(tensor: Tensor) -> int | None:
    """Changes with every write that autograd knows of. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


def current_stream(tensor: Tensor) -> tuple[int, int] | None:
    """Identifies the stream that work on `tensor` goes to, in a tenth of the public call's time."""
    device = tensor.get_device()
    return (device, torch._C._cuda_getCurrentRawStream(device)) if tensor.is_cuda else None


def runs_plainly() -> bool:
    """Whether tensors made now are ordinary ones, which may be kept for a later call.

    They are not under a tracer, a torch.func transform or selective checkpointing.
    """
    if torch.compiler.is_compiling() or transforms_active():
        return False
    return not torch._C._len_torch_dispatch_stack() or not any(
        type(mode).__module__.startswith("torch.") and "flop_counter" not in type(mode).__module__
        for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


def nothing_intercepts() -> bool:
    """Whether no compiler, mode, transform or forward derivative would act on an operator."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or transforms_active()
        or torch._C._is_torch_function_mode_enabled()
        or forward_ad._current_level >= 0
    )


def is_cuda(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def is_plain_cuda(tensor: Any) -> bool:
    """Whether it is dense CUDA memory and no more: no subclass, wrapper or lazy negation."""
    return type(tensor) in (Tensor, nn.Parameter) and not (
        torch._C._dispatch_keys(tensor).raw_repr() & _UNUSUAL_IN_TENSOR
    )


def merge_traced_calls(op: Operator, library: torch.library.Library) -> None:
    """Makes a traced graph call `op(tensor, *scalars)` once for each distinct set of arguments.

    Inductor merges repeated calls only in training graphs. Under functionalization a write makes a
    new value, so the same value is proof of the same contents.
    """

    def dispatch(mode: Any, func: Operator, types: Any, args: Any, kwargs: Any) -> Tensor:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

        tensor, *scalars = args
        tracer = get_proxy_mode()  # a subgraph has its own, and cannot use its parent's nodes
        if tracer is None or not isinstance(tensor, FunctionalTensor):
            return mode.__torch_dispatch__(func, types, args, kwargs)
        value = tensor.from_functional()
        calls = vars(mode).setdefault("fused_ops_calls", {})
        key = (func, tracer, id(value), *map(str, scalars))
        if key not in calls:
            calls[key] = value, mode.__torch_dispatch__(func, types, args, kwargs)
        return calls[key][1]

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, dispatch, lib=library)


def garbles_dtypes() -> bool:
    """Whether a call is being compiled by the AOTInductor that passes operators a wrong dtype."""
    inductor = sys.modules.get("torch._inductor.virtualized") if _BEFORE_2_12 else None
    return inductor is not None and inductor.V.aot_compilation


def is_ordinary(tensor: Tensor) -> bool:
    """False for subclasses that give operators their own meaning, such as quantised weights."""
    return type(tensor) in (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)


def class_of(module: object) -> type:
    """`type(module)`, seen through the stand-ins that non-strict export makes for submodules."""
    kind = type(module)
    return kind.__bases__[1] if kind.__bases__[0].__name__ == "AttrProxy" else kind


def children(module: nn.Module) -> list[Any]:
    """In order and with repeats, unlike `module.children()`, and several times faster."""
    return list(module._modules.values())


def has_own_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` does anything but run its class's `forward`."""
    shared = nn.modules.module
    return has_own_hooks(module) or bool(
        shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )
