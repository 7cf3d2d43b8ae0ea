"""Schemas, and a call's way through the dispatcher and autograd."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch._functorch.autograd_function import VmapInfo
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from fused_ops._torch import RELEASE, Overload, Results
from fused_ops._torch.tracers import transforms_active

__all__ = ["VmapInfo"]

Keys = torch._C.DispatchKeySet
without_autograd = torch._C._AutoDispatchBelowAutograd  # a context
# From this release a C++ std::invalid_argument reaches Python as a RuntimeError.
LOSES_VALUE_ERRORS = RELEASE >= (2, 15)
any_requires_grad = torch._C._any_requires_grad
_count_dispatch_modes, _is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_call_boxed = torch._C._dispatch_call_boxed
_has_function_mode = torch._C._is_torch_function_mode_enabled
_Key = torch._C.DispatchKey
_AFTER_AUTOGRAD = torch._C._after_autograd_keyset - Keys(_Key.BackendSelect)


class Function(torch.autograd.function._SingleLevelFunction):
    """Unlike autograd.Function it acts on one torch.func level at a time, as torch's own operators
    do, so it can be used inside the dispatcher."""

    apply: Callable[..., Results]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


class Context(torch.autograd.function.FunctionCtx):
    """What a Function's methods are given, for the type checker."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]


def argument_names(op: Overload) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


def tensor_arguments(op: Overload) -> list[tuple[int, str]]:
    """Returns the places and names of the arguments that are a tensor, or may be one."""
    arguments = enumerate(op._schema.arguments)
    kinds = "Tensor", "Optional[Tensor]"
    return [(place, argument.name) for place, argument in arguments if str(argument.type) in kinds]


def places_with_tensors(op: Overload) -> tuple[int, ...]:
    """Returns the places of the arguments that may be a tensor or a list of them."""
    arguments = enumerate(op._schema.arguments)
    return tuple(place for place, argument in arguments if "Tensor" in str(argument.type))


def has_cpp_entry(op: Overload) -> bool:
    return op.has_kernel_for_dispatch_key(_Key.CPU)


def ends_in_a_list(op: Overload) -> bool:
    return str(op._schema.arguments[-1].type) == "List[Tensor]"


class Route(NamedTuple):
    """Where a call goes after autograd."""

    keys: Keys
    is_intercepted: bool  # by a dispatch mode or a tensor subclass
    is_direct: bool  # the C++ entry comes next


_routes: dict[int, Route] = {}


def route_of(keys: Keys) -> Route:
    """Returns where the dispatcher sends a call.

    It is cached, since each question to a key set costs as much as all of this.
    """
    route = _routes.get(bits := keys.raw_repr())
    if route is None:
        keys = keys & _AFTER_AUTOGRAD
        first = keys.highestPriorityTypeId()
        route = _routes[bits] = Route(keys, keys.has(_Key.Python), first in (_Key.CPU, _Key.CUDA))
    return route


def has_tangent(args: Sequence[object]) -> bool:
    return transforms_active() or any(
        isinstance(arg, Tensor)
        and (forward_ad._current_level >= 0 or type(arg) is FunctionalTensor)
        and forward_ad.unpack_dual(arg, level=0).tangent is not None
        for arg in args
    )


def records_gradient(args: Sequence[object]) -> bool:
    """Tells whether autograd records a call on these tensors and lists of tensors."""
    return torch.is_grad_enabled() and any_requires_grad(*args)


def is_intercepted() -> bool:
    """Tells whether a mode, a tracer or a transform sees the operators that run now."""
    return (
        _has_function_mode()
        or _count_dispatch_modes() > 0
        or forward_ad._current_level >= 0
        or transforms_active()
        or _is_jit_tracing()
    )


def call_kernel(op: Overload, args: Sequence[object]) -> Results:
    """Runs a call on plain tensors, and skips `__torch_function__` and our Autograd kernel."""
    try:
        with without_autograd():
            return _call_boxed(op._handle, *args)
    except RuntimeError as error:
        raise _as_thrown(error) from None


def redispatch(op: Overload, route: Route, args: Sequence[object]) -> Results:
    """Goes on from our Autograd kernel."""
    if not route.is_direct:
        with without_autograd():
            return op.redispatch(route.keys, *args)
    try:
        return op._handle.redispatch_boxed(route.keys, *args)
    except RuntimeError as error:
        raise _as_thrown(error) from None


def _as_thrown(error: RuntimeError) -> Exception:
    """Restores the class that an error of a C++ entry has lost on its way."""
    text = str(error)
    if text.startswith("CUDA out of memory"):
        return torch.OutOfMemoryError(text)
    is_failure = "memory" in text or text.startswith(("CUDA", "fused_ops"))
    return ValueError(text) if LOSES_VALUE_ERRORS and not is_failure else error


def single_level_functions() -> AbstractContextManager[object]:
    """Returns a context in which a `Function` may be applied under a torch.func transform."""
    return enable_single_level_autograd_function() if transforms_active() else nullcontext()


def tangents_enabled() -> AbstractContextManager[object]:
    """Returns a context that turns forward AD on again inside a Function, for outer levels."""
    return forward_ad._set_fwd_grad_enabled(True)


def primal(tensor: Tensor) -> Tensor:
    return forward_ad.unpack_dual(tensor, level=0).primal


def above_autograd() -> AbstractContextManager[object]:
    """Returns a context in which autograd records again, inside `__torch_dispatch__`."""
    keys = torch._C._dispatch_tls_local_exclude_set()
    keys = keys.remove(_Key.AutogradFunctionality).remove(_Key.ADInplaceOrView)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), keys)


def saved_tensors_hooks() -> tuple[Callable[[Tensor], object], Callable[..., Tensor]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)
