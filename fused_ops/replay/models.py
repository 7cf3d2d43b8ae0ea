"""The class that `capture` gives to a model: a subclass of the same name, with another `__call__`.

Pickled models refer to `capture` and `new_captured` here, so these must not move.
"""

import copy
import inspect
from typing import ClassVar, SupportsIndex

import torch
from torch import nn

from fused_ops import pyg
from fused_ops.pyg import Model
from fused_ops.replay.replayer import Replayer

_REPLAYER = "_fused_ops_replayer"


class Captured:
    uncaptured_class: ClassVar[type[nn.Module]]

    def __call__(self, *args: object, **kwargs: object) -> object:
        call = super().__call__  # type: ignore[misc]
        # DataParallel's replicas have new parameters at each call.
        if torch.compiler.is_compiling() or vars(self).get("_is_replica"):
            return call(*args, **kwargs)
        return replayer_of(self)(call, args, kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """This class is made at run time, so pickle could not find it by name."""
        kind, plain = self.uncaptured_class, _uncaptured(self)
        if kind.__reduce__ is not object.__reduce__:  # it has a way of its own, as `to_hetero`'s do
            return capture, (plain,)
        return new_captured, (vars(kind).get("stock_class", kind),), *plain.__reduce_ex__(2)[2:]


def replayer_of(model: object) -> Replayer:
    return vars(model).get(_REPLAYER) or vars(model).setdefault(_REPLAYER, Replayer())


def capture(model: Model) -> Model:
    pyg.patch_layers(model)
    if not isinstance(model, Captured):
        model.__class__ = _captured_class(type(model))
    return model


def release(model: nn.Module) -> bool:
    """Whether any part of it was captured."""
    captured = [it for it in model.modules() if isinstance(it, Captured)]
    for module in captured:
        module.__class__ = _without_capture(type(module))
        vars(module).pop(_REPLAYER, None)
    return bool(captured)


def new_captured(kind: type[nn.Module]) -> object:
    return object.__new__(_captured_class(pyg.class_when_patched(kind)))


def _uncaptured(model: Captured) -> nn.Module:
    """The same parts and attributes, in the class that it had."""
    plain = object.__new__(model.uncaptured_class)
    vars(plain).update((name, it) for name, it in vars(model).items() if name != _REPLAYER)
    return plain


def _captured_class(kind: type[Model]) -> type[Model]:
    namespace = {"uncaptured_class": kind, "__module__": __name__, "__doc__": kind.__doc__}
    namespace["__annotations__"] = inspect.get_annotations(kind)  # TorchScript finds `Final` there
    if hasattr(kind, "__deepcopy__"):
        namespace["__deepcopy__"] = lambda it, memo: capture(copy.deepcopy(_uncaptured(it), memo))
    return type(kind.__name__, (Captured, kind), namespace)


def _without_capture(kind: type) -> type:
    """`fully_shard` and parametrisations may have put a class of their own around ours."""
    if "uncaptured_class" in vars(kind) or not issubclass(kind, Captured):
        return vars(kind).get("uncaptured_class", kind)
    return type(kind.__name__, tuple(map(_without_capture, kind.__bases__)), dict(vars(kind)))
