"""Recognising a layer's `nn`. Types must match exactly and have no hooks, or it might do more."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from fused_ops import _torch
from fused_ops.ops.gin_layer import Linear, Mlp
from fused_ops.ops.operator import accumulator

_LINEARS = (nn.Linear, pyg.Linear)


def first_linear(module: Any) -> Any:
    """The Linear that the input goes straight into, or None."""
    kind = _torch.class_of(module)
    if kind not in (nn.Sequential, pyg.MLP, *_LINEARS) or _torch.has_hooks(module):
        return None
    if kind in _LINEARS:
        return module
    parts = _torch.children(module if kind is nn.Sequential else module.lins)
    return first_linear(parts[0]) if parts else None


def read_mlp(module: Any, x: Tensor) -> Mlp | None:
    """The two Linears and whether a ReLU comes last, if `module` is that and no more on `x`."""
    linears: list[Linear] = []
    rectified = False
    for step in _steps(module):
        kind = _torch.class_of(step)
        if kind in _LINEARS and (rectified or not linears):
            linears.append(Linear(_torch.part(step, "weight"), _torch.part(step, "bias")))
            rectified = False
        elif kind is nn.ReLU and linears:
            rectified = True
        elif kind is nn.BatchNorm1d and linears and not rectified and linears[-1].scale is None:
            # On more dimensions a batch norm takes the nodes for its channels.
            if step.training or step.running_mean is None or x.dim() != 2:
                return None
            linears[-1] = Linear(linears[-1].weight, linears[-1].bias, *_scale_and_shift(step))
        else:
            return None
    if len(linears) != 2 or any(type(it.weight) is nn.UninitializedParameter for it in linears):
        return None
    return Mlp(linears[0], linears[1], rectified)


def _steps(module: Any) -> list[Any]:
    """What `module` applies, in order, less what does nothing. None stands for the unknown."""
    kind = _torch.class_of(module)
    # A lazy module's hook removes itself, which would break a guard of Dynamo's on it.
    lazy = issubclass(kind, nn.modules.lazy.LazyModuleMixin)
    if lazy or not issubclass(kind, nn.Module) or _torch.has_hooks(module):
        return [None]
    if kind is nn.Identity or (kind is nn.Dropout and not (module.training and module.p > 0)):
        return []
    if kind is nn.Sequential:
        parts = _torch.children(module)
    elif kind is pyg.BatchNorm:
        parts = [module.module]
    elif kind is pyg.MLP and not module.act_first and not (module.training and any(module.dropout)):
        parts = []
        linears, act = _torch.children(module.lins), module.act
        for linear, norm in zip(linears, _torch.children(module.norms), strict=False):
            parts += [linear, norm, act]
        if module.plain_last:
            parts.append(linears[-1])
    else:
        return [module]
    return [step for part in parts for step in _steps(part)]


def _scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    exact = accumulator(norm.running_var.dtype)
    scale = torch.rsqrt(norm.running_var.to(exact) + norm.eps)
    if norm.weight is not None:
        scale = scale * norm.weight
    shift = -norm.running_mean * scale
    return scale, shift if norm.bias is None else shift + norm.bias
