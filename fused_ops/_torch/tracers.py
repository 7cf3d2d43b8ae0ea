"""What is following the call that runs now: a compiler, a tracer, a transform or a mode."""

import sys
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext

from fused_ops._torch import RELEASE, Overload

transforms_active = torch._C._are_functorch_transforms_active
_is_jit_tracing, _count_dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack


def may_carry_tangent() -> bool:
    return forward_ad._current_level >= 0 or transforms_active()


def is_watched() -> bool:
    """Tells whether a compiler, a tracer or a dispatch mode sees the calls that are made now."""
    return torch.compiler.is_compiling() or _is_jit_tracing() or _count_dispatch_modes() > 0


def runs_plainly() -> bool:
    """Tells whether tensors made now are ordinary ones, which may be kept for a later call.

    They are not under a tracer, a torch.func transform or selective checkpointing.
    """
    if torch.compiler.is_compiling() or transforms_active():
        return False
    return not _count_dispatch_modes() or not any(
        type(mode).__module__.startswith("torch.") and "flop_counter" not in type(mode).__module__
        for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


def is_exporting() -> bool:
    """Tells whether `torch.export` is tracing.

    In torch 2.11 the public function is also true under `torch.compile`; 2.16 has no flag.
    """
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def cannot_hold_our_operators() -> bool:
    """Tells whether the graph that is being traced must do without our operators.

    ONNX cannot, and TorchScript's tracer would freeze the sizes that we pass as integers.
    """
    return (
        torch.onnx.is_in_onnx_export() if torch.compiler.is_compiling() else torch.jit.is_tracing()
    )


class CaptureMode(TorchFunctionMode):
    """A mode of `capture`'s own, which does not mind which functions our layers call."""

    is_tracing: ClassVar[bool] = False


def function_modes() -> list[TorchFunctionMode]:
    """Returns the active modes, the innermost last."""
    if not torch._C._is_torch_function_mode_enabled():
        return []
    return torch.overrides._get_current_function_mode_stack()


def has_function_modes() -> bool:
    """Tells whether there are modes besides ours and the one that sets the default device."""
    return not all(isinstance(mode, (DeviceContext, CaptureMode)) for mode in function_modes())


def is_traced_by_capture() -> bool:
    """Tells whether `capture` traces the functions that run now, to fuse them further itself."""
    return torch._C._is_torch_function_mode_enabled() and any(
        isinstance(mode, CaptureMode) and mode.is_tracing for mode in function_modes()
    )


def count_flops(op: Overload, formula: Callable[..., int]) -> None:
    """Teaches the active FlopCounterModes. Their module imports Triton, so it is not done ahead."""
    for mode in _python_dispatch._get_current_dispatch_mode_stack():
        if type(mode).__name__ == "_FlopCounterMode":
            vars(mode)["counter"].flop_registry.setdefault(op.overloadpacket, formula)


def merge_traced_calls(op: Overload, library: torch.library.Library) -> None:
    """Makes a traced graph call `op(tensor, *scalars)` once for each distinct set of arguments.

    Inductor merges repeated calls only in training graphs. Under functionalization a write makes a
    new value, so the same value is proof of the same contents.
    """

    def dispatch(
        mode: FunctionalTensorMode,
        func: Overload,
        types: Sequence[type],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> Tensor:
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


def decompose_when_traced(
    op: Overload, decompose: Callable[..., object], library: torch.library.Library
) -> None:
    """Makes compilers and export take a composite apart, though it has a kernel of its own."""

    def dispatch(
        mode: FunctionalTensorMode,
        func: Overload,
        types: Sequence[type],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        with mode:
            return decompose(*args, **kwargs)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, dispatch, lib=library)


def garbles_dtypes() -> bool:
    """Tells whether an AOTInductor that passes operators a wrong dtype is compiling this call."""
    inductor = sys.modules.get("torch._inductor.virtualized") if RELEASE < (2, 12) else None
    return inductor is not None and inductor.V.aot_compilation
