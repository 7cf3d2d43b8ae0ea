"""Reading a layer's `nn`. Types must match exactly and have no hooks, or it might do more."""

import functools
from collections.abc import Callable
from typing import TypeGuard, TypeVar

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional

from fused_ops import _torch
from fused_ops.ops.batch_norm import BatchNorm, batch_norm
from fused_ops.ops.gin_layer import Linear, Mlp
from fused_ops.ops.operator import accumulator

Step = Callable[[Tensor], Tensor]
Module = TypeVar("Module", bound=nn.Module)
_LINEARS = (nn.Linear, pyg.Linear)
_NORM_PARTS = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"
# Under these numbers of elements, the Python around our batch norm costs more than it saves.
_LEAST_ON_A_CPU, _LEAST_ON_A_GPU = 1 << 15, 1 << 24


def _is_plain(step: object, *kinds: type[Module]) -> TypeGuard[Module]:
    # The type comes first: a lazy module's hook removes itself, which would break Dynamo's guard.
    return _torch.class_of(step) in kinds and not _torch.has_hooks(step)  # type: ignore[arg-type]


def first_linear(module: Step) -> nn.Linear | None:
    """The Linear that the input goes straight into."""
    if _is_plain(module, *_LINEARS):
        return module
    if not _is_plain(module, nn.Sequential, pyg.MLP):
        return None
    parts = _torch.children(module if isinstance(module, nn.Sequential) else module.lins)
    return first_linear(parts[0]) if parts else None


def read_mlp(module: Step, x: Tensor) -> Mlp | None:
    """The two Linears and whether a ReLU comes last, if `module` is that and no more on `x`."""
    linears: list[Linear] = []
    rectified = False
    for step in _steps(module):
        if _is_plain(step, *_LINEARS) and (rectified or not linears):
            linears.append(Linear(_torch.part(step, "weight"), _torch.part(step, "bias")))
            rectified = False
        elif _is_plain(step, nn.ReLU) and linears:
            rectified = True
        elif _is_plain(step, nn.BatchNorm1d) and linears and not rectified:
            # On more dimensions a batch norm takes the nodes for its channels.
            mean, variance = step.running_mean, step.running_var
            if step.training or mean is None or variance is None or x.dim() != 2:
                return None
            if linears[-1].scale is not None:
                return None
            scale = torch.rsqrt(variance.to(accumulator(variance.dtype)) + step.eps)
            scale = scale if step.weight is None else scale * step.weight
            shift = -mean * scale if step.bias is None else step.bias - mean * scale
            linears[-1] = Linear(linears[-1].weight, linears[-1].bias, scale, shift)
        else:
            return None
    if len(linears) != 2 or any(type(it.weight) is nn.UninitializedParameter for it in linears):
        return None
    return Mlp(linears[0], linears[1], rectified)


def run_with_our_norms(module: Step, x: Tensor) -> Tensor:
    """`module(x)`, where a batch norm and a ReLU after it are one call, if that is faster."""
    least = _LEAST_ON_A_CPU if x.is_cpu else _LEAST_ON_A_GPU
    if torch.compiler.is_compiling() or x.dim() != 2 or _torch.has_function_modes():
        return module(x)
    if x.numel() < least // 16:  # few networks widen by more, and looking costs time too
        return module(x)
    steps = _steps(module)[::-1]
    while steps:
        step = steps.pop()
        if _is_plain(step, nn.BatchNorm1d) and _fits(step, x, least):
            relu = bool(steps) and _is_plain(steps[-1], nn.ReLU) and bool(steps.pop())
            x = _normalise(step, x, relu)
        else:
            x = step(x)
    return x


def _fits(norm: nn.BatchNorm1d, x: Tensor, least: int) -> bool:
    vectors = [it for it in (norm.weight, norm.bias, norm.running_mean) if it is not None]
    return (
        isinstance(x, Tensor)
        and all(_torch.is_ordinary(it) and it.device == x.device for it in (x, *vectors))
        and x.is_floating_point()
        and x.dim() == 2
        and x.numel() >= least
    )


def _normalise(norm: nn.BatchNorm1d, x: Tensor, relu: bool) -> Tensor:
    """What the module does around `F.batch_norm`."""
    weight, bias, *running = (_torch.part(norm, name) for name in _NORM_PARTS)
    mean, variance, count = running if norm.track_running_stats or not norm.training else [None] * 3
    if not norm.training and mean is not None:
        return batch_norm(x, mean, variance, weight, bias, eps=norm.eps, relu=relu)
    momentum = norm.momentum
    if momentum is None:  # a plain average
        momentum = 0.0 if count is None else 1 / (float(count) + 1)
    call = BatchNorm(x, weight, bias, None, mean, variance, count, momentum, norm.eps, relu)
    return call.dispatch()[0]


def _steps(module: Step) -> list[Step]:
    """What `module` applies, in order, less what does nothing."""
    kind = _torch.class_of(module)
    if kind not in _CONTAINERS or _torch.has_hooks(module):  # type: ignore[arg-type]
        return [module]
    return [
        step
        for part in _CONTAINERS[kind](module)
        for step in ([part] if part is module else _steps(part))
    ]


def _parts_of_mlp(mlp: pyg.MLP) -> list[Step]:
    linears, parts = _torch.children(mlp.lins), []
    norms, acts = _torch.children(mlp.norms), [] if mlp.act is None else [mlp.act]
    if mlp.supports_norm_batch:
        return [mlp]
    for place, linear in enumerate(linears):
        parts.append(linear)
        if place < len(norms):
            parts += [*acts, norms[place]] if mlp.act_first else [norms[place], *acts]
        if mlp.training and mlp.dropout[place]:
            parts.append(functools.partial(functional.dropout, p=mlp.dropout[place]))
    return parts


_CONTAINERS: dict[type, Callable[..., list[Step]]] = {
    nn.Sequential: _torch.children,
    nn.Identity: lambda _: [],
    nn.Dropout: lambda it: [it] if it.training and it.p > 0 else [],
    pyg.BatchNorm: lambda it: [it] if it.allow_single_element and it.training else [it.module],
    pyg.MLP: _parts_of_mlp,
}
