"""Whether a `GINConv`'s `nn` can run in the same kernel as its aggregation.

Reading `nn` takes longer than that kernel, so the last reading is kept while `nn` stays as it is.
"""

import weakref
from collections.abc import Hashable
from operator import attrgetter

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
from fused_ops.pyg.mlp import Norms, first_linear, read_mlp, with_norms

_IN_TRAINING, _TORCH_IS_FASTER = Refusal(IN_TRAINING), Refusal(TORCH_IS_FASTER)
_read_parameter = attrgetter("__class__", "dtype", "device", "shape", "requires_grad")


class _Reading:
    """A network that was fused whole, and the kinds of tensors with which it last was."""

    def __init__(self, network: nn.Module, mlp: Mlp, norms: Norms, kinds: Hashable) -> None:
        self.snapshot = nn_modules.Snapshot(network)
        self.mlp, self.norms, self.kinds = mlp, norms, kinds


_readings: weakref.WeakKeyDictionary[nn.Module, _Reading] = weakref.WeakKeyDictionary()


def fusable_mlp(network: nn.Module, nodes: Nodes, dtype: torch.dtype) -> Mlp | Refusal:
    """Returns the operands of `gin_layer`, or why it does not apply."""
    x, _, x_dst, eps = nodes
    if torch.is_grad_enabled() and _is_trained(network, x, None if x_dst is None else eps):
        return _IN_TRAINING
    is_plain = not (is_dynamo_compiling() or dispatcher.is_intercepted())
    if not (is_plain or torch.compiler.is_compiling()) and tracers.has_function_modes():
        return Refusal("a function mode is active")
    if x.is_cuda and x.shape[-1] > WIDEST_ON_A_GPU:  # before the slower look
        return _TORCH_IS_FASTER

    last = _readings.get(network) if is_plain and isinstance(network, nn.Module) else None
    if last is not None and _holds(last, network, nodes, dtype):
        mlp, norms = last.mlp, last.norms
    elif (found := read_mlp(network, x)) is None:
        return Refusal("it is more than Linear, ReLU, Linear in inference")
    else:
        mlp, norms = found
        if refusal := _check_dtypes(x, mlp, dtype) or _check_operands(nodes, mlp, dtype):
            return refusal
        if is_plain and not _has_dropout_list(network):
            _readings[network] = _Reading(network, mlp, norms, _kinds(nodes, mlp, dtype))
    if loses_on_the_cpu(nodes, mlp, dtype):
        return _TORCH_IS_FASTER
    if norms[0] is None and norms[1] is None:
        return mlp
    mlp = with_norms(mlp, norms)  # only now, since this launches kernels
    return _check_operands(nodes, mlp, dtype) or mlp


def _is_trained(network: nn.Module, x: Tensor, eps: Tensor | float | None) -> bool:
    """Finds the usual reasons for a gradient, before the slower look at everything."""
    if x.requires_grad or (isinstance(eps, Tensor) and eps.requires_grad):
        return True
    linear = first_linear(network)
    return linear is not None and nn_modules.tensor(linear, "weight").requires_grad


def _holds(last: _Reading, network: nn.Module, nodes: Nodes, dtype: torch.dtype) -> bool:
    return (
        last.snapshot.holds(network)
        and not nn_modules.has_global_hooks()
        and _kinds(nodes, last.mlp, dtype) == last.kinds
    )


def _kinds(nodes: Nodes, mlp: Mlp, dtype: torch.dtype) -> Hashable:
    """Returns all that the checks read of the tensors."""
    x, x_dst, first, second = nodes.x, nodes.x_dst, mlp.first, mlp.second
    parameters = first.weight, first.bias, second.weight, second.bias
    return (
        (x.dtype, x.device, x.ndim, x.shape[-1], dtype, autocast_dtype(x, first.weight.dtype)),
        x_dst is None or x_dst is x or (type(x_dst), x_dst.dtype, x_dst.requires_grad),
        torch.is_grad_enabled(),
        *[None if parameter is None else _read_parameter(parameter) for parameter in parameters],
    )


def _has_dropout_list(network: nn.Module) -> bool:
    """Tells whether PyG's `MLP` would apply its list of rates, whose edits no snapshot sees."""
    return any(module.training and hasattr(module, "lins") for module in network.modules())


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
