"""`capture`: replays a model or a training step as a CUDA graph, on batches of changing size.

The first calls run eagerly, and are observed. Laid side by side they show which sizes vary. Their
list of torch functions is then fused, given the masks that keep padding from showing, and recorded
at a few padded sizes. Each later call is checked against all that the observed ones rested on.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar, overload

from torch import nn

from fused_ops import pyg
from fused_ops.pyg import Model
from fused_ops.pyg.report import Report, Row
from fused_ops.replay import models
from fused_ops.replay.replayer import Replayer, bypassed

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class CapturedFunction(Generic[Arguments, Result]):
    def __init__(self, function: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self.replayer = function, Replayer()

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.replayer(self.__wrapped__, args, kwargs)  # type: ignore[return-value]

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Result]:
        """So that it can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        """A decorator has taken its function's name, by which pickle would look for that."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return capture, (self.__wrapped__,)


@overload
def capture(target: Model) -> Model: ...
@overload
def capture(target: Callable[Arguments, Result]) -> Callable[Arguments, Result]: ...
def capture(target: Callable[..., object]) -> Callable[..., object]:
    """Replays on a GPU all that a model or a function does there, without running its Python.

    A model is changed in place, and patched. Its forward and backward passes are replayed, and the
    loop around it stays as it is. A function may also step an optimizer. The numbers of nodes and
    edges may change at every call. What cannot be shown to be safe runs eagerly, with a warning.
    """
    if isinstance(target, nn.Module):
        return models.capture(target)
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"capture takes a torch.nn.Module or a function, got {target!r}")
    return target if isinstance(target, CapturedFunction) else CapturedFunction(target)


def unpatch(model: Model) -> Model:
    """Undoes `patch` and `capture`, in place."""
    was_captured = isinstance(model, nn.Module) and models.release(model)
    return model if was_captured and not pyg.is_imported() else pyg.unpatch(model)


def explain(model: Callable[..., object], *inputs: object, **keywords: object) -> Report:
    """Runs `model`, and reports for each message-passing layer which code ran, and why.

    The model's buffers and attributes, and the random streams, are left as they were. For what is
    captured it also reports how the calls so far have gone. A captured function is not run.
    """
    function = getattr(model, "__func__", model)
    if isinstance(function, CapturedFunction):
        return Report(_rows(getattr(function, "__name__", "(function)"), function.replayer))
    rows = []
    for name, part in model.named_modules() if isinstance(model, nn.Module) else ():
        if isinstance(part, models.Captured):
            rows += _rows(name or "(model)", models.replayer_of(part))
    if rows and not pyg.is_imported():
        return Report(rows)
    token = bypassed.set(True)
    try:
        return Report([*pyg.explain(model, *inputs, **keywords), *rows])  # type: ignore[arg-type]
    finally:
        bypassed.reset(token)


def _rows(name: str, replayer: Replayer) -> list[Row]:
    outcomes = [("eager", reason, count) for reason, count in replayer.eager_calls.items()]
    if replayer.replays:
        buckets = (it for _, variant in replayer.variants for it in variant.recordings)
        sizes = ", ".join(" x ".join(map(str, it)) for it in buckets if it)
        outcomes.insert(0, ("replayed", sizes and f"padded to {sizes}", replayer.replays))
    rows = []
    for path, reason, count in outcomes or [("not called", "", 0)]:
        rows.append(row := Row(name, "capture", path, reason))
        row.qualified_layer, row.calls = "fused_ops.capture", count
        row.message = f"{count} call{'s' * (count != 1)}"
    return rows
