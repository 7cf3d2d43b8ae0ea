"""Parses a layer's `nn` into a flat list of stages, and runs them.

A module is recognised only by its exact class, and only if it has no hooks. Any other might do more
than we know, so it is called as it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional

from fused_ops import _torch
from fused_ops._torch import nn_modules
from fused_ops.ops.batch_norm import BatchNorm, batch_norm
from fused_ops.ops.batch_norm_backward import check_batch
from fused_ops.ops.gin_layer import Linear, Mlp
from fused_ops.ops.operator import accumulator

Part = Callable[[Tensor], Tensor]
# A part's class, or None if it is not recognised, and the part.
Stage = tuple[type | None, Part]
Norms = list[nn.BatchNorm1d | None]
_LINEARS = (nn.Linear, pyg.Linear)
_NORM_TENSORS = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"
# Under these numbers of elements, the Python around our batch norm costs more than it saves.
_LEAST_ON_A_CPU, _LEAST_ON_A_GPU = 1 << 16, 1 << 24


def _plain_class(part: Part) -> type | None:
    """Returns the class of `part` if we know that class and the part has no hooks."""
    kind = nn_modules.class_of(module := cast("nn.Module", part))
    # The class comes first: a lazy module's hook removes itself, which would break Dynamo's guard.
    return None if kind not in _KNOWN or nn_modules.has_own_hooks(module, kind) else kind


def first_linear(module: Part) -> nn.Linear | None:
    """Returns the Linear that the input goes straight into."""
    kind = None if nn_modules.has_global_hooks() else _plain_class(module)
    if kind is nn.Sequential or kind is pyg.MLP:
        holder = cast("nn.Module", module)
        parts = nn_modules.children(
            holder if kind is nn.Sequential else nn_modules.part(holder, "lins")
        )
        return first_linear(parts[0]) if parts else None
    return cast("nn.Linear", module) if kind in _LINEARS else None


def read_mlp(stages: Sequence[Stage], x: Tensor) -> tuple[Mlp, Norms] | None:
    """Returns the two Linears and their batch norms, if the stages are an MLP for `gin_layer`.

    That is Linear, ReLU, Linear and an optional ReLU. A batch norm in eval mode may follow each
    Linear.
    """
    linears: list[Linear] = []
    norms: Norms = []
    rectified = False
    for kind, part in stages:
        if kind in _LINEARS and (rectified or not linears):
            linear = cast("nn.Module", part)
            linears.append(
                Linear(nn_modules.tensor(linear, "weight"), nn_modules.tensor(linear, "bias"))
            )
            norms.append(None)
            rectified = False
        elif kind is nn.ReLU and linears:
            rectified = True
        elif kind is nn.BatchNorm1d and linears and not rectified and norms[-1] is None:
            norms[-1] = norm = cast("nn.BatchNorm1d", part)
            mean, variance = (
                nn_modules.tensor(norm, "running_mean"),
                nn_modules.tensor(norm, "running_var"),
            )
            # On more dimensions a batch norm takes the nodes for its channels.
            if norm.training or mean is None or variance is None or x.dim() != 2:
                return None
        else:
            return None
    if len(linears) != 2 or nn.UninitializedParameter in (
        type(linears[0].weight),
        type(linears[1].weight),
    ):
        return None
    return Mlp(linears[0], linears[1], rectified), norms


def with_norms(mlp: Mlp, norms: Norms) -> Mlp:
    """Returns the MLP with each batch norm turned into a scale and a shift after its Linear."""
    return Mlp(_with_norm(mlp.first, norms[0]), _with_norm(mlp.second, norms[1]), mlp.final_relu)


def _with_norm(linear: Linear, norm: nn.BatchNorm1d | None) -> Linear:
    if norm is None:
        return linear
    weight, bias, mean, variance = (nn_modules.tensor(norm, name) for name in _NORM_TENSORS[:-1])
    scale = torch.rsqrt(variance.to(accumulator(variance.dtype)) + norm.eps)
    scale = scale if weight is None else scale * weight
    shift = -mean * scale if bias is None else torch.addcmul(bias, mean, scale, value=-1)
    return Linear(linear.weight, linear.bias, scale, shift)


def repays_reading(x: Tensor) -> bool:
    """Tells whether parsing a network may pay, since `x` may get large enough for our batch norm.

    It allows for a network that makes `x` 16 times as wide.
    """
    return x.numel() >= (_LEAST_ON_A_CPU if x.is_cpu else _LEAST_ON_A_GPU) // 16


def run_stages(stages: Sequence[Stage], x: Tensor) -> Tensor:
    """Applies the stages. A batch norm and a ReLU after it are one call, if that is faster."""
    fused_relu = False
    for place, (kind, part) in enumerate(stages):
        module = cast("nn.BatchNorm1d", part)
        if fused_relu:
            fused_relu = False
        elif kind in _LINEARS:
            x = functional.linear(x, *nn_modules.weight_and_bias(module))
        elif kind is nn.BatchNorm1d and _suits_our_batch_norm(module, x):
            fused_relu = place + 1 < len(stages) and stages[place + 1][0] is nn.ReLU
            x = _normalise(module, x, fused_relu)
        else:
            x = part(x) if kind is None else module.forward(x)
    return x


def _suits_our_batch_norm(norm: nn.BatchNorm1d, x: Tensor) -> bool:
    """Tells whether our batch norm takes these tensors, and is the faster one at this size."""
    if not _torch.is_ordinary(x) or x.dim() != 2:
        return False
    if x.numel() < (_LEAST_ON_A_CPU if x.is_cpu else _LEAST_ON_A_GPU):
        return False
    vectors = {name: nn_modules.tensor(norm, name) for name in _NORM_TENSORS[:-1]}
    ordinary = all(vector is None or _torch.is_ordinary(vector) for vector in vectors.values())
    return ordinary and check_batch(x, None, **vectors) is None


def _normalise(norm: nn.BatchNorm1d, x: Tensor, relu: bool) -> Tensor:
    """Runs our batch norm, and treats the running statistics as the module's `forward` does."""
    weight, bias, *running = (nn_modules.tensor(norm, name) for name in _NORM_TENSORS)
    mean, variance, count = running if norm.track_running_stats or not norm.training else [None] * 3
    if not norm.training and mean is not None:
        return batch_norm(x, mean, variance, weight, bias, eps=norm.eps, relu=relu)
    momentum = norm.momentum
    if momentum is None:  # a cumulative average
        momentum = 0.0 if count is None else 1 / (float(count) + 1)
    call = BatchNorm(x, weight, bias, None, mean, variance, count, momentum, norm.eps, relu)
    return call.dispatch()[0]


def read_stages(module: Part) -> list[Stage]:
    """Returns the stages that `module` applies, in order, and leaves out those that do nothing."""
    if nn_modules.has_global_hooks():
        return [(None, module)]
    stages, waiting = [], [module]
    while waiting:
        part = waiting.pop()
        kind = _plain_class(part)
        inner = _CONTAINERS[kind](part) if kind in _CONTAINERS else None
        if inner is None:
            stages.append((kind, part))
        else:
            waiting += inner[::-1]
    return stages


def _parts_of_mlp(mlp: pyg.MLP) -> list[Part] | None:
    linears = nn_modules.children(nn_modules.part(mlp, "lins"))
    parts: list[Part] = []
    norms, act = nn_modules.children(nn_modules.part(mlp, "norms")), nn_modules.part(mlp, "act")
    acts = [] if act is None else [act]
    if mlp.supports_norm_batch:
        return None
    for place, linear in enumerate(linears):
        parts.append(linear)
        if place < len(norms):
            parts += [*acts, norms[place]] if mlp.act_first else [norms[place], *acts]
        if mlp.training and mlp.dropout[place]:
            parts.append(functools.partial(functional.dropout, p=mlp.dropout[place]))
    return parts


# For each class, a function that returns a module's parts, or None if it must be called whole.
_CONTAINERS: dict[type | None, Callable[..., Sequence[Part] | None]] = {
    nn.Sequential: nn_modules.children,
    nn.Identity: lambda _: [],
    nn.Dropout: lambda step: None if step.training and step.p > 0 else [],
    pyg.BatchNorm: lambda step: (
        None if step.allow_single_element and step.training else [step.module]
    ),
    pyg.MLP: _parts_of_mlp,
}
_KNOWN = {*_CONTAINERS, *_LINEARS, nn.ReLU, nn.BatchNorm1d}
