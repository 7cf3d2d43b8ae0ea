"""`capture`: replays a model or a training step as a CUDA graph, on batches of changing size.

Python is skipped only where it has been shown to be pure. That takes four steps:

1. `observe.observation` makes the call as written, and follows its lines. `guard.reach` takes a
   snapshot of all that they name. If that is unchanged afterwards, the call is pure.
2. `observe.dry_run` runs it again on stand-ins, and traces its torch functions and its sizes.
3. `fuse` and `pad` turn the trace into a program that serves every batch up to a size.
4. `record` records that at a few sizes. A later call is replayed if the guards of `variant` hold.

Typically the first call takes only step 1, since it takes two calls to see which sizes vary. The
second takes steps 1 to 3, and the third is recorded and replayed. `replayer` makes these choices.

Whatever stands in the way is a graph break. `replayer` then runs the call's own Python, and takes
the same four steps for each module that it calls. Those modules and its optimizers are its `parts`.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar, overload

from torch import nn

from fused_ops.pyg import Model
from fused_ops.replay import models
from fused_ops.replay.replayer import Replayer

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class CapturedFunction(Generic[Arguments, Result]):
    """What `capture` returns for a function. It hands each call to its `Replayer`."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self.replayer = Replayer(getattr(function, "__name__", "(function)"))

    def __call__(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.replayer(self.__wrapped__, args, kwargs)  # type: ignore[return-value]

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Result]:
        """Binds it, so that it can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        """Pickles by name if it is a decorated function, and else as the function that it wraps.

        Pickle cannot find a decorated function itself, since its name now leads to this object.
        """
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return capture, (self.__wrapped__,)


@overload
def capture(target: Model) -> Model: ...
@overload
def capture(target: Callable[Arguments, Result]) -> Callable[Arguments, Result]: ...
def capture(target: Callable[..., object]) -> Callable[..., object]:
    """Replays on a GPU as much of a model or a function as can be shown to give the same result.

    A model is changed in place, and patched. A function whose Python cannot be skipped still has
    its modules, their backward passes and its optimizer replayed. The numbers of nodes and edges
    may change at every call. `explain` tells what was replayed, and why the rest was not.
    """
    if isinstance(target, nn.Module):
        return models.capture(target)
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"capture takes a torch.nn.Module or a function, got {target!r}")
    return target if isinstance(target, CapturedFunction) else CapturedFunction(target)
