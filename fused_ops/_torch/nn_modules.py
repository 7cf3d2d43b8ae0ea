"""The insides of an `nn.Module`: its parts, its hooks, and whose methods it has."""

from collections.abc import Callable
from types import FunctionType
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

Object = TypeVar("Object")


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def class_of(module: Object) -> type[Object]:
    """`type(module)`, seen through the stand-ins that non-strict export makes for submodules."""
    kind: type = type(module)
    return kind.__bases__[1] if kind.__bases__[0].__name__ == "AttrProxy" else kind


def children(module: nn.Module) -> list[nn.Module]:
    """In order and with repeats, unlike `module.children()`, and several times faster."""
    return list(module._modules.values())  # type: ignore[arg-type]


def _member(module: nn.Module, name: str) -> object:
    """`getattr` for a submodule, parameter or buffer, which torch finds only after a failure."""
    if not torch.compiler.is_compiling():
        for store in (module._parameters, module._modules, module._buffers):
            if name in store:
                return store[name]
    return getattr(module, name)


part = cast("Callable[[nn.Module, str], nn.Module]", _member)
tensor = cast("Callable[[nn.Module, str], Tensor]", _member)  # or None, as for an absent bias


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
