"""The insides of an `nn.Module`: its parts, its hooks, and whose methods it has."""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter, itemgetter
from types import FunctionType
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

Object = TypeVar("Object")
_read_hooks = itemgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
_read_members = itemgetter("_modules", "_parameters", "_buffers")
_read_weight_and_bias = itemgetter("weight", "bias")
_read_class = attrgetter("__class__", "__class__.forward")
_dict_version = torch._C._dynamo.guards.dict_version  # a new number after each write


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def class_of(module: Object) -> type[Object]:
    """Returns `type(module)`, also through the stand-ins that non-strict export makes."""
    kind: type = type(module)
    return kind.__bases__[1] if kind.__bases__[0].__name__ == "AttrProxy" else kind


def children(module: nn.Module) -> list[nn.Module]:
    """Returns the submodules with repeats, unlike `module.children()`, and several times faster."""
    return list(module._modules.values())  # type: ignore[arg-type]


def _member(module: nn.Module, name: str) -> object:
    """Gets a submodule, parameter or buffer, which `getattr` finds only after a failure."""
    if not torch.compiler.is_compiling():
        for store in (module._parameters, module._modules, module._buffers):
            if name in store:
                return store[name]
    return getattr(module, name)


part = cast("Callable[[nn.Module, str], nn.Module]", _member)
tensor = cast("Callable[[nn.Module, str], Tensor]", _member)  # or None, as for an absent bias


def weight_and_bias(linear: nn.Module) -> tuple[Tensor, Tensor | None]:
    try:
        return _read_weight_and_bias(linear._parameters)
    except KeyError:  # they were made buffers or plain attributes, as in a DataParallel replica
        return linear.weight, linear.bias  # type: ignore[return-value]


def is_from(method: object, owner: type) -> bool:
    """Tells whether `method` was written in the module of `owner`.

    `functools.wraps` cannot feign that.
    """
    return type(method) is FunctionType and method.__globals__.get("__name__") == owner.__module__


def has_own_hooks(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Tells whether calling the module does anything but run the `forward` of `kind`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or not is_from(kind.forward, kind)
    )


def has_hooks(module: nn.Module) -> bool:
    return any(_read_hooks(module.__dict__))


def has_global_hooks() -> bool:
    shared = nn.modules.module
    return bool(
        shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


def unhooked_child(state: dict[str, dict[str, nn.Module]], name: str) -> nn.Module | None:
    """Returns a child, given its parent's `__dict__`, unless it has a hook or its own `forward`."""
    child = state["_modules"].get(name)
    if child is None or "forward" in child.__dict__ or any(_read_hooks(child.__dict__)):
        return None
    return child


def _are_numbers(value: object) -> bool:
    return type(value) is list and all(isinstance(item, (int, float)) for item in value)


class ModuleGuard:
    """Tells quickly whether a module without hooks, and all inside it, is still as it was.

    That covers classes and their `forward`, attributes, hooks, and which tensors are members, but
    not what those tensors hold. It does not keep the module itself alive.
    """

    def __init__(self, module: nn.Module) -> None:
        self._class, (_, *self._inner) = _read_class(module), module.modules()
        self._inner_classes = [*map(_read_class, self._inner)]
        states = [*map(vars, (module, *self._inner))]
        self._hooks = [*chain.from_iterable(map(_read_hooks, states))]
        self._dicts = [*states, *chain.from_iterable(map(_read_members, states))]
        # PyG's `MLP` keeps its rates of dropout in a list, which can change without its owner.
        self._lists = [value for state in states for value in state.values() if _are_numbers(value)]
        self._listed = [*map(list, self._lists)]
        self._versions = [*map(_dict_version, self._dicts)]

    def holds(self, module: nn.Module) -> bool:
        return (
            module.__dict__ is self._dicts[0]
            and [*map(_dict_version, self._dicts)] == self._versions
            and not any(self._hooks)
            and self._lists == self._listed
            and _read_class(module) == self._class
            and [*map(_read_class, self._inner)] == self._inner_classes
        )
