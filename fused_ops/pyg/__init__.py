"""Patching PyTorch Geometric models. PyG is imported when the first of these is called."""

import warnings
from types import ModuleType
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from fused_ops._library import require_package
from fused_ops.pyg.report import Report, recording

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model) -> Model:
    """Makes every `GINConv` and `GINEConv` in `model` use the fused operators, in place.

    Each call of a layer decides for itself, and runs PyG's code where ours would differ.
    """
    fused = _layers(model).FUSED
    found = False
    for module in model.modules():
        if type(module) in fused:
            module.__class__ = fused[type(module)]
        found |= type(module) in fused.values()
    if not found:
        warnings.warn(
            f"fused_ops.patch found no GINConv or GINEConv in {type(model).__name__}. Subclasses "
            "and hand-written layers are left alone; try torch.compile(backend='fused_ops').",
            stacklevel=2,
        )
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, in place."""
    layers = _layers(model)
    stock = {ours: theirs for theirs, ours in layers.FUSED.items()}
    for module in model.modules():
        if type(module) in stock:
            module.__class__ = stock[type(module)]
        elif parametrize.is_parametrized(module) and type(module).__base__ in stock:
            type(module).__bases__ = (stock[type(module).__base__],)  # a class made for this layer
        layers.forget(module)
    return model


def explain(model: nn.Module, *inputs: Any, **keywords: Any) -> Report:
    """Runs `model` once, and reports for each message-passing layer which code ran, and why."""
    layers = _layers(model)
    with recording() as calls:
        model(*inputs, **keywords)
    return Report(
        row
        for name, module in model.named_modules()
        for row in layers.describe(name or "(model)", module, calls.get(module, []))
    )


def _layers(model: nn.Module) -> ModuleType:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    require_package("torch_geometric", "to patch a model", "torch_geometric>=2.8")
    from fused_ops.pyg import layers

    return layers
