"""Patches PyTorch Geometric models. PyG is imported only when a function here needs it.

`patch` gives each layer a subclass from `layers`. A call of a `GINConv` or a `GINEConv` then goes
to `gin`, a call of an attention layer to `attention`, and any other to `propagate`. "Stock" means
PyG's own code, which runs wherever ours cannot.
"""

import contextlib
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from torch import nn

from fused_ops._library import require_pyg
from fused_ops.graph import sharing
from fused_ops.pyg.report import Report

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model) -> Model:
    """Makes every message-passing layer in `model` use the fused operators, in place.

    Each call of a layer decides for itself, and runs the stock code where ours would differ.
    """
    _require_module_and_pyg(model)
    from fused_ops.pyg.layers import Patched

    patch_layers(model.modules())
    if not any(isinstance(module, Patched) for module in model.modules()):
        warnings.warn(
            f"fused_ops.patch found no MessagePassing layer in {type(model).__name__}. For sums "
            "that are written in plain torch, try torch.compile(backend='fused_ops').",
            stacklevel=2,
        )
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, in place."""
    _require_module_and_pyg(model)
    from fused_ops.pyg.layers import Patched, stock_class

    for module in model.modules():
        if isinstance(module, Patched):
            module.__class__ = stock_class(type(module))
            sharing.forget(module)
    return model


def explain(model: nn.Module, *inputs: object, **keywords: object) -> Report:
    """Runs `model`, and reports for each message-passing layer which code ran, and why.

    The model's buffers and attributes, and the random streams, are left as they were.
    """
    _require_module_and_pyg(model)
    from fused_ops.pyg import dry_run

    return dry_run.explain(model, lambda: model(*inputs, **keywords))


def is_imported() -> bool:
    """Tells whether PyG is imported. If it is not, no model has its layers."""
    return "torch_geometric" in sys.modules


def class_when_patched(kind: type[Model]) -> type[Model]:
    """Returns the class that `patch` gives to such a module, which is `kind` if it is no layer."""
    if not is_imported():
        return kind
    from fused_ops.pyg.layers import patched_class

    return patched_class(kind)


def patch_layers(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if (kind := class_when_patched(type(module))) is not type(module):
            module.__class__ = kind


@contextlib.contextmanager
def patched_meanwhile(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Patches the layers among `modules` inside the context, and restores their classes after."""
    before = [type(module) for module in modules]
    try:
        patch_layers(modules)
        yield
    finally:
        for module, kind in zip(modules, before, strict=True):
            if type(module) is not kind:
                module.__class__ = kind


def _require_module_and_pyg(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    require_pyg("to patch a model")
