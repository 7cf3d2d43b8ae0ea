"""Runs a GIN layer's `nn`, or network: in the same kernel as the aggregation, or stage by stage.

Parsing `nn` into stages takes longer than a small call's kernels, so the stages are cached until
`nn` changes. They then run with less Python than `nn` itself would spend.
"""

import weakref
from collections.abc import Hashable
from operator import attrgetter
from types import FunctionType, MethodType

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fused_ops._checks import Refusal
from fused_ops._torch import dispatcher, nn_modules, tracers
from fused_ops.ops.gin_layer import (
    IN_TRAINING,
    TORCH_IS_FASTER,
    WIDEST_ON_A_GPU,
    Mlp,
    check_mlp,
    loses_on_the_cpu,
    why_not_one_pass,
)
from fused_ops.ops.terms import Nodes, autocast_dtype
from fused_ops.pyg.mlp import (
    Norms,
    first_linear,
    read_mlp,
    read_stages,
    repays_reading,
    run_stages,
    with_norms,
)

_IN_TRAINING, _TORCH_IS_FASTER = Refusal(IN_TRAINING), Refusal(TORCH_IS_FASTER)
_read_parameter = attrgetter("__class__", "dtype", "device", "shape", "requires_grad")


class _ParsedNetwork:
    """A network's stages, with a guard that tells whether they are still valid."""

    def __init__(self, network: nn.Module) -> None:
        self.guard, self.stages = nn_modules.ModuleGuard(network), read_stages(network)
        # The operands of `gin_layer` that last passed the checks, with their `_describe_tensors`.
        self.checked_mlp: tuple[Mlp, Norms, Hashable] | None = None


# None marks a network that holds the user's own modules or functions. They may refer back to the
# network, so caching them would keep it alive.
_cache: weakref.WeakKeyDictionary[nn.Module, _ParsedNetwork | None] = weakref.WeakKeyDictionary()


def _parse_cached(network: nn.Module) -> _ParsedNetwork | None:
    """Returns the parsed network from the cache, which it fills, or None if it is not cacheable."""
    if is_dynamo_compiling() or dispatcher.is_intercepted() or nn_modules.has_global_hooks():
        return None
    if not isinstance(network, nn.Module):
        return None
    parsed = _cache.get(network)
    if parsed.guard.holds(network) if parsed else network in _cache:
        return parsed
    _cache.pop(network, None)
    modules = list(network.modules())
    if not all(map(_is_from_a_library, modules)):
        _cache[network] = None
    elif not any(map(nn_modules.has_hooks, modules)):
        _cache[network] = _ParsedNetwork(network)
    return _cache.get(network)


def _is_from_a_library(module: nn.Module) -> bool:
    is_unmodified = not nn_modules.is_compiled(module) and not any(
        isinstance(value, (FunctionType, MethodType)) for value in vars(module).values()
    )
    return is_unmodified and type(module).__module__.startswith(("torch.", "torch_geometric."))


def run_network(network: nn.Module, x: Tensor) -> Tensor:
    """Returns `network(x)`, by the cheapest way that is sure to do the same."""
    if (parsed := _parse_cached(network)) is not None:
        return run_stages(parsed.stages, x)
    # The compiler and `capture` fuse the network for themselves.
    is_traced = torch.compiler.is_compiling() or tracers.is_traced_by_capture()
    if is_traced or not repays_reading(x) or tracers.has_function_modes():
        return network(x)
    return run_stages(read_stages(network), x)


def fusable_mlp(network: nn.Module, nodes: Nodes, dtype: torch.dtype) -> Mlp | Refusal:
    """Returns the operands of `gin_layer`, or why it does not apply."""
    x, _, x_dst, eps = nodes
    if torch.is_grad_enabled() and _is_trained(network, x, None if x_dst is None else eps):
        return _IN_TRAINING
    if x.is_cuda and x.shape[-1] > WIDEST_ON_A_GPU:  # a quick exit before the slower checks
        return _TORCH_IS_FASTER
    parsed = _parse_cached(network)
    checked = parsed and parsed.checked_mlp
    if checked and checked[2] == _describe_tensors(nodes, checked[0], dtype):
        mlp, norms, _ = checked
    elif not torch.compiler.is_compiling() and tracers.has_function_modes():
        return Refusal("a function mode is active")
    elif (found := read_mlp(parsed.stages if parsed else read_stages(network), x)) is None:
        return Refusal("it is more than Linear, ReLU, Linear in inference")
    else:
        mlp, norms = found
        if refusal := _check_dtypes(x, mlp, dtype) or _check_operands(nodes, mlp, dtype):
            return refusal
        if parsed:
            parsed.checked_mlp = mlp, norms, _describe_tensors(nodes, mlp, dtype)
    if loses_on_the_cpu(nodes, mlp, dtype):
        return _TORCH_IS_FASTER
    if norms[0] is None and norms[1] is None:
        return mlp
    mlp = with_norms(mlp, norms)  # only now, since this launches kernels
    return _check_operands(nodes, mlp, dtype) or mlp


def _is_trained(network: nn.Module, x: Tensor, eps: Tensor | float | None) -> bool:
    """Tells quickly whether a gradient is needed for a usual reason. Later checks find the rest."""
    if x.requires_grad or (isinstance(eps, Tensor) and eps.requires_grad):
        return True
    linear = first_linear(network)
    return linear is not None and nn_modules.tensor(linear, "weight").requires_grad


def _describe_tensors(nodes: Nodes, mlp: Mlp, dtype: torch.dtype) -> Hashable:
    """Returns a key of all that `_check_dtypes` and `_check_operands` read of the tensors."""
    x, x_dst, first, second = nodes.x, nodes.x_dst, mlp.first, mlp.second
    parameters = first.weight, first.bias, second.weight, second.bias
    return (
        (x.dtype, x.device, x.ndim, x.shape[-1], dtype, autocast_dtype(x, first.weight.dtype)),
        x_dst is None or x_dst is x or (type(x_dst), x_dst.dtype, x_dst.requires_grad),
        torch.is_grad_enabled(),
        *[None if parameter is None else _read_parameter(parameter) for parameter in parameters],
    )


def _check_dtypes(x: Tensor, mlp: Mlp, dtype: torch.dtype) -> Refusal | None:
    parameters = *mlp.first[:2], *mlp.second[:2]
    for kept in {parameter.dtype for parameter in parameters if parameter is not None}:
        if autocast_dtype(x, kept) != dtype:
            return Refusal("its dtype is not that of the features")
    return None


def _check_operands(nodes: Nodes, mlp: Mlp, dtype: torch.dtype) -> Refusal | None:
    if check_mlp(nodes.x, mlp):
        return Refusal("it does not fit the features")
    reason = why_not_one_pass(nodes, mlp, dtype)
    return None if reason is None else Refusal(reason)
