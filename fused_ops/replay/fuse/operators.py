"""Calls of our own operators in a program, and the two functions that only programs call."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops._torch import dispatcher
from fused_ops.ops.col_sum import col_sum
from fused_ops.ops.lookup import Lookup
from fused_ops.ops.operator import OPERATORS, Operator, accumulator
from fused_ops.replay.observe.names import name_of
from fused_ops.replay.trace import Call

_KINDS = {name_of(kind.op): kind for kind in OPERATORS}


def fields(call: Call) -> dict[str, object]:
    """Returns the arguments by name. Those that were left at their defaults are absent."""
    return dict(zip(_KINDS[call.name].names, call.args, strict=False), **call.kwargs)


def calling(call: Call, kind: type[Operator], given: Mapping[str, object]) -> Call:
    return call._replace(name=name_of(kind.op), function=kind.op, args=(), kwargs=given)


def with_fields(call: Call, **changes: object) -> Call:
    return calling(call, _KINDS[call.name], fields(call) | changes)


def lookup_columns(codes: Tensor, first: int, tables: Sequence[Tensor]) -> Tensor:
    columns = codes.unsqueeze(1) if codes.dim() == 1 else codes.narrow(1, first, len(tables))
    return Lookup(columns, list(tables)).run()


def biased_linear(x: Tensor, weight: Tensor, bias: Tensor, is_centred: bool = False) -> Tensor:
    """Applies a Linear. Torch's sum for the bias's gradient takes longer than small products.

    If a batch norm then takes the mean away, that gradient is zero, and needs no sum at all.
    """
    return _Bias.apply(functional.linear(x, weight, bias.detach()), bias, is_centred)


class _Context(dispatcher.Context):
    bias: tuple[torch.dtype, bool]


class _Bias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, out: Tensor, bias: Tensor, is_centred: bool) -> Tensor:
        ctx.mark_dirty(out)  # or it would count as a view, which may not be written
        ctx.bias = bias.dtype, is_centred
        return out

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        dtype, is_centred = ctx.bias
        if is_centred and len(grad):
            # A batch norm spreads a NaN to every row, so the first row tells of it.
            return grad, (grad[0] * 0).to(dtype), None
        return grad, col_sum(grad, dtype=accumulator(grad.dtype)), None
