"""Every private torch interface that the package uses. test/test_torch.py pins their behaviour."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch.autograd_function import VmapInfo
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

__all__ = ["VmapInfo", "pytree"]

Overload = torch._ops.OpOverload
Keys = torch._C.DispatchKeySet
Subclass = TypeVar("Subclass", bound=Tensor)
Results = Tensor | tuple[Tensor, ...]


class Function(torch.autograd.function._SingleLevelFunction):
    """Unlike autograd.Function it acts on one torch.func level at a time, as torch's own operators
    do, so it can be used inside the dispatcher."""

    apply: Callable[..., Results]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


class Context(torch.autograd.function.FunctionCtx):
    """What a Function's methods are given, for the type checker."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]


transforms_active = torch._C._are_functorch_transforms_active
_is_jit_tracing, _count_dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack
_RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
# From this release a C++ std::invalid_argument reaches Python as a RuntimeError.
LOSES_VALUE_ERRORS = _RELEASE >= (2, 15)
_ORDINARY = Tensor, nn.Parameter, FakeTensor, FunctionalTensor
_PLAIN_ARGUMENTS = {Tensor, nn.Parameter, type(None), bool, int, float, str, torch.dtype}
_Key = torch._C.DispatchKey
_AFTER_AUTOGRAD = torch._C._after_autograd_keyset - Keys(_Key.BackendSelect)


def argument_names(op: Overload) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


def tensor_arguments(op: Overload) -> list[tuple[int, str]]:
    """The places and names of those that are a tensor, or may be one."""
    arguments = enumerate(op._schema.arguments)
    return [(n, it.name) for n, it in arguments if str(it.type) in ("Tensor", "Optional[Tensor]")]


def ends_in_a_list(op: Overload) -> bool:
    return str(op._schema.arguments[-1].type) == "List[Tensor]"


class Route(NamedTuple):
    """Where a call goes after autograd."""

    keys: Keys
    is_intercepted: bool  # by a dispatch mode or a tensor subclass
    to_cpu: bool
    to_cuda: bool


_routes: dict[int, Route] = {}


def route_of(keys: Keys) -> Route:
    """Cached, since each question to a key set costs as much as all of this."""
    route = _routes.get(bits := keys.raw_repr())
    if route is None:
        keys = keys & _AFTER_AUTOGRAD
        first = keys.highestPriorityTypeId()
        route = _routes[bits] = Route(
            keys, keys.has(_Key.Python), first == _Key.CPU, first == _Key.CUDA
        )
    return route


def may_carry_tangent() -> bool:
    return forward_ad._current_level >= 0 or transforms_active()


def has_tangent(args: Sequence[object]) -> bool:
    return transforms_active() or any(
        isinstance(arg, Tensor)
        and (forward_ad._current_level >= 0 or type(arg) is FunctionalTensor)
        and forward_ad.unpack_dual(arg, level=0).tangent is not None
        for arg in args
    )


def records_gradient(args: Sequence[object]) -> bool:
    """Of tensors, and of lists of them."""
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args)


def skipping_idle_autograd() -> AbstractContextManager[object]:
    """Where it could record nothing, calls in this context skip our Python Autograd kernels."""
    idle = not (torch.is_grad_enabled() or may_carry_tangent() or is_watched())
    return without_autograd() if idle else nullcontext()


def call_plainly(op: Overload, args: Sequence[object]) -> Results:
    """`op(*args)`, which skips our Python Autograd kernel where that could only pass it on."""
    if (
        records_gradient(args)
        or may_carry_tangent()
        or not _PLAIN_ARGUMENTS.issuperset(map(type, args))
        or torch._C._is_torch_function_mode_enabled()
    ):
        return op(*args)
    with without_autograd():
        return op(*args)


def below_autograd(op: Overload, route: Route, args: Sequence[object]) -> Results:
    try:
        with without_autograd():
            return op.redispatch(route.keys, *args)
    except RuntimeError as error:
        # Short of memory, the C++ kernels fail only on a bad argument.
        if LOSES_VALUE_ERRORS and route.to_cpu and "memory" not in str(error):
            raise ValueError(str(error)) from None
        raise


def apply(function: type[Function], *args: object) -> Results:
    if not transforms_active():
        return function.apply(*args)
    with enable_single_level_autograd_function():
        return function.apply(*args)


def tangents_enabled() -> AbstractContextManager[object]:
    """A context that undoes Function's switching off of forward AD, which outer levels need."""
    return forward_ad._set_fwd_grad_enabled(True)


def primal(tensor: Tensor) -> Tensor:
    return forward_ad.unpack_dual(tensor, level=0).primal


def version(tensor: Tensor) -> int | None:
    """Changes with every write that autograd knows of. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


Stream = tuple[int, int, int]


def current_stream(tensor: Tensor) -> Stream | None:
    """Identifies the stream that work on `tensor` goes to, in a tenth of the public call's time."""
    return torch._C._cuda_getCurrentStream(tensor.get_device()) if tensor.is_cuda else None


def record_event(stream: Stream) -> torch.cuda.Event:
    fields = dict(zip(("stream_id", "device_index", "device_type"), stream, strict=True))
    return torch.cuda.Stream(**fields).record_event()


def allows_tf32() -> bool:
    """In CUDA's matrix products, whichever of torch's settings said so; the public form is slow."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def is_being_loaded(tensor: Tensor) -> bool:
    """torch.load fills the tensors of its oldest file format after it has unpickled them all."""
    return getattr(tensor.untyped_storage(), "_torch_load_uninitialized", False)


def is_watched() -> bool:
    """By a compiler, a tracer or a dispatch mode."""
    return torch.compiler.is_compiling() or _is_jit_tracing() or _count_dispatch_modes() > 0


def count_flops(op: Overload, formula: Callable[..., int]) -> None:
    """Teaches the active FlopCounterModes. Their module imports Triton, so it is not done ahead."""
    for mode in _python_dispatch._get_current_dispatch_mode_stack():
        if type(mode).__name__ == "_FlopCounterMode":
            vars(mode)["counter"].flop_registry.setdefault(op.overloadpacket, formula)


def cannot_hold_our_operators() -> bool:
    """ONNX cannot, and TorchScript's tracer would freeze the sizes that we pass as integers."""
    return (
        torch.onnx.is_in_onnx_export() if torch.compiler.is_compiling() else torch.jit.is_tracing()
    )


def is_exporting() -> bool:
    """In torch 2.11 the public function is also true under `torch.compile`; 2.16 has no flag."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def runs_plainly() -> bool:
    """Whether tensors made now are ordinary ones, which may be kept for a later call.

    They are not under a tracer, a torch.func transform or selective checkpointing.
    """
    if torch.compiler.is_compiling() or transforms_active():
        return False
    return not _count_dispatch_modes() or not any(
        type(mode).__module__.startswith("torch.") and "flop_counter" not in type(mode).__module__
        for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


def merge_traced_calls(op: Overload, library: torch.library.Library) -> None:
    """Makes a traced graph call `op(tensor, *scalars)` once for each distinct set of arguments.

    Inductor merges repeated calls only in training graphs. Under functionalization a write makes a
    new value, so the same value is proof of the same contents.
    """

    def dispatch(mode: Any, func: Overload, types: Any, args: Any, kwargs: Any) -> Tensor:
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
    inductor = sys.modules.get("torch._inductor.virtualized") if _RELEASE < (2, 12) else None
    return inductor is not None and inductor.V.aot_compilation


def is_ordinary(tensor: Tensor) -> bool:
    """False for subclasses that give operators their own meaning, such as quantised weights."""
    return type(tensor) in _ORDINARY


def tensor_without_data(
    kind: type[Subclass], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Subclass:
    tensor = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # or an extension would follow a null pointer
    return tensor


without_autograd = torch._C._AutoDispatchBelowAutograd  # a context
# A context in which `__torch_function__` is not called for subclasses.
plain_functions = torch._C.DisableTorchFunctionSubclass


def above_autograd() -> AbstractContextManager[object]:
    """A context in which autograd records again, inside `__torch_dispatch__`."""
    keys = torch._C._dispatch_tls_local_exclude_set()
    keys = keys.remove(_Key.AutogradFunctionality).remove(_Key.ADInplaceOrView)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), keys)


def saved_tensors_hooks() -> tuple[Callable[[Tensor], object], Callable[..., Tensor]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def has_function_modes() -> bool:
    """But for the one that sets the default device, and the one through which `capture` looks."""
    return torch._C._is_torch_function_mode_enabled() and any(
        type(mode).__name__ not in ("DeviceContext", "Observer")
        for mode in torch.overrides._get_current_function_mode_stack()
    )


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def class_of(module: object) -> type[Any]:
    """`type(module)`, seen through the stand-ins that non-strict export makes for submodules."""
    kind = type(module)
    return kind.__bases__[1] if kind.__bases__[0].__name__ == "AttrProxy" else kind


def children(module: nn.Module) -> list[Any]:
    """In order and with repeats, unlike `module.children()`, and several times faster."""
    return list(module._modules.values())


def part(module: nn.Module, name: str) -> Any:
    """`getattr` for a submodule, parameter or buffer, which torch finds only after a failure."""
    if not torch.compiler.is_compiling():
        for store in (module._parameters, module._modules, module._buffers):
            if name in store:
                return store[name]
    return getattr(module, name)


def is_from(method: object, owner: type) -> bool:
    """Whether it was written in the module of `owner`. `functools.wraps` cannot feign that."""
    return type(method) is FunctionType and method.__globals__.get("__name__") == owner.__module__


def has_own_hooks(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling a module of that class does anything but run the `forward` it came with."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or not is_from(kind.forward, kind)
    )


def has_global_hooks() -> bool:
    shared = nn.modules.module
    return bool(
        shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


def is_observed() -> bool:
    """By `capture`, which records the functions that run now, and fuses them further itself."""
    return torch._C._is_torch_function_mode_enabled() and any(
        type(mode).__name__ == "Observer"
        for mode in torch.overrides._get_current_function_mode_stack()
    )
