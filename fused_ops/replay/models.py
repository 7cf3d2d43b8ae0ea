"""The class that `capture` gives to a model: a subclass of the same name, with other ways in.

Pickled models refer to `capture` and `new_captured` here, so these must not move.
"""

import copy
import functools
import inspect
import sys
import types
import weakref
from typing import TYPE_CHECKING, ClassVar, SupportsIndex

import torch
from torch import nn
from torch.nn.utils import parametrize

from fused_ops import pyg
from fused_ops._subclasses import SkipsInitSubclass, subclass_like
from fused_ops.pyg import Model
from fused_ops.replay.guard import trusted
from fused_ops.replay.replayer import Replayer
from fused_ops.replay.trace import Function

_REPLAYER = "_fused_ops_replayer"
_classes = weakref.WeakValueDictionary[type, type]()  # so that a copy has its original's


class Captured(SkipsInitSubclass):
    # TorchScript reads the annotations of the first base that has any, which must be the model's.
    if TYPE_CHECKING:
        uncaptured_class: ClassVar[type[nn.Module]]

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        call = super().__call__  # type: ignore[misc]
        if not _may_replay(self):
            return call(*args, **kwargs)
        return replayer_of(self)(call, args, kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """Pickles by the stock class, since pickle cannot find one that is made at run time."""
        kind, plain = self.uncaptured_class, _uncaptured(self)
        if kind.__reduce__ is not object.__reduce__:  # it has a way of its own, as `to_hetero`'s do
            return capture, (plain,)
        return new_captured, (vars(kind).get("stock_class", kind),), *plain.__reduce_ex__(2)[2:]


class _Method:
    """Replays a method such as `encode` or `training_step`, for callers other than torch itself.

    Torch calls `forward` inside `__call__`, and its compilers need the method as it was written.
    """

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name = kind, name
        # Kept, so that `model.encode == model.encode`.
        self._replaying = functools.lru_cache(maxsize=1)(self._wrap)

    def __get__(self, model: nn.Module | None, _: type | None = None) -> object:
        function = getattr(self._kind, self._name)
        if model is None:
            return function
        if torch.compiler.is_dynamo_compiling():  # which cannot bind a method in torch 2.11
            return functools.partial(function, model)
        if not _may_replay(model) or _is_torchs(sys._getframe(1)):
            return function.__get__(model)
        return types.MethodType(self._replaying(function), model)

    def _wrap(self, function: Function) -> Function:
        name = self._name

        @functools.wraps(function)
        def method(model: nn.Module, /, *args: object, **kwargs: object) -> object:
            methods = replayer_of(model).methods
            replayer = methods.get(name) or methods.setdefault(
                name, Replayer(f"{type(model).__name__}.{name}", is_part=True)
            )
            return replayer(types.MethodType(function, model), args, kwargs)

        return method


def replayer_of(model: object) -> Replayer:
    return vars(model).get(_REPLAYER) or vars(model).setdefault(
        _REPLAYER, Replayer(type(model).__name__)
    )


def capture(model: Model) -> Model:
    pyg.patch_layers(model.modules())
    if not isinstance(model, Captured):
        _set_class(model, _captured_class(type(model)))
    return model


def release(model: nn.Module) -> bool:
    """Undoes `capture`, and returns whether any part of the model was captured."""
    captured = [module for module in model.modules() if isinstance(module, Captured)]
    for module in captured:
        _set_class(module, _without_capture(type(module)))
        vars(module).pop(_REPLAYER, None)
    return bool(captured)


def new_captured(kind: type[nn.Module]) -> object:
    return object.__new__(_captured_class(pyg.class_when_patched(kind)))


def _set_class(model: nn.Module, kind: type) -> None:
    """Goes round the model's `__setattr__`, which may pass it on, as a traced module's does."""
    object.__setattr__(model, "__class__", kind)


def _may_replay(model: object) -> bool:
    """Tells whether this call of the model may be replayed.

    DataParallel's replicas have new parameters at each call.
    """
    return not (torch.compiler.is_compiling() or vars(model).get("_is_replica"))


def _is_torchs(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("torch.", "inspect"))


def _uncaptured(model: Captured) -> nn.Module:
    """Returns the same parts and attributes, in the class that it had."""
    plain = object.__new__(model.uncaptured_class)
    vars(plain).update((name, value) for name, value in vars(model).items() if name != _REPLAYER)
    return plain


def _captured_class(kind: type[Model]) -> type[Model]:
    return _classes.get(kind) or _classes.setdefault(kind, _new_captured_class(kind))


def _new_captured_class(kind: type[Model]) -> type[Model]:
    if kind.__module__ == parametrize.__name__:  # it must stay outermost, to be taken off again
        return type(kind.__name__, (_captured_class(kind.__bases__[0]),), dict(vars(kind)))
    namespace: dict[str, object] = {"uncaptured_class": kind}
    namespace["__annotations__"] = inspect.get_annotations(kind)  # TorchScript finds `Final` there
    namespace |= {name: _Method(kind, name) for name in _entry_points(kind)}
    if hasattr(kind, "__deepcopy__"):
        namespace["__deepcopy__"] = lambda self, memo: capture(
            copy.deepcopy(_uncaptured(self), memo)
        )
    if issubclass(kind, torch.fx.GraphModule):
        namespace["recompile"] = _recompile
    if (materialized := getattr(kind, "cls_to_become", None)) is not None:  # of a lazy module
        namespace["cls_to_become"] = _captured_class(materialized)
    return subclass_like(kind, (Captured, kind), namespace)


def _recompile(model: torch.fx.GraphModule) -> object:
    """Recompiles under the model's own class, into which torch writes the new code."""
    captured = type(model)
    model.__class__ = _without_capture(captured)
    try:
        return model.recompile()
    finally:
        model.__class__ = captured


def _entry_points(kind: type) -> list[str]:
    """Returns the public methods that the user or PyG's models have written."""
    if hasattr(kind, "propagate"):  # a layer's other methods are PyG's to call
        return []
    found = []
    for name in (
        name for name in dir(kind) if not name.startswith("_") and name not in _OF_EVERY_MODULE
    ):
        method = inspect.getattr_static(kind, name)
        if isinstance(method, types.FunctionType) and not inspect.isgeneratorfunction(method):
            home = str(method.__module__)
            # Lightning's own methods look at their caller's frame.
            is_users = trusted.is_users(home) and not trusted.is_trainers(home)
            if is_users or home.startswith(
                ("torch_geometric.nn.models", "torch_geometric.graphgym")
            ):
                found.append(name)
    return found


_OF_EVERY_MODULE = {*dir(nn.Module), "reset_parameters"} - {"forward"}


def _without_capture(kind: type) -> type:
    """Returns the class that the model had before it was captured.

    `fully_shard` and parametrisations may have put a class of their own around ours.
    """
    if "uncaptured_class" in vars(kind) or not issubclass(kind, Captured):
        return vars(kind).get("uncaptured_class", kind)
    return type(kind.__name__, tuple(map(_without_capture, kind.__bases__)), dict(vars(kind)))
