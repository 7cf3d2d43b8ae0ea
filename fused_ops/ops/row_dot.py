"""`row_dot`: `out[..., e] = a[..., a_index[e], :] . b[..., b_index[e], :]`, in float32 or float64.

Without indices the rows pair up in order. It gives the gradients of edge weights and of eps.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops._checks import TYPE_NAMES, check_features, check_index, check_operand
from fused_ops._library import triton_module
from fused_ops.graph import Edges
from fused_ops.ops._register import (
    Derivatives,
    accumulator,
    register_batching,
    register_derivatives,
    register_kernels,
)
from fused_ops.ops.aggregate import Aggregate

_op = torch.ops.fused_ops.row_dot.default


class RowDot(NamedTuple):
    a: Tensor
    b: Tensor
    a_index: Tensor | None
    b_index: Tensor | None


def _allocate(args: RowDot) -> Tensor:
    a, b, a_index, b_index = args
    check_features("a", a)
    check_features("b", b)
    if (a_index is None) != (b_index is None):
        raise ValueError("a_index and b_index go together")
    pairs = b_rows = a.shape[-2]
    if a_index is not None and b_index is not None:
        pairs, b_rows = a_index.numel(), b.shape[-2]
        check_index("a_index", a_index, a, pairs)
        check_index("b_index", b_index, a, pairs)
    check_operand("b", b, a, (b_rows, a.shape[-1]))
    return a.new_empty((*a.shape[:-2], pairs), dtype=accumulator(a.dtype, b.dtype))


def _launch(args: RowDot, out: Tensor) -> None:
    triton_module("row_dot").row_dot(*args, out)


def _saved(args: RowDot, wanted: set[str]) -> list[str]:
    return ["a_index", "b_index", *("b" if name == "a" else "a" for name in sorted(wanted))]


def _backward(args: RowDot, wanted: set[str], grad: Tensor) -> Derivatives:
    a, b, a_index, b_index = args
    sides = {"a": (a, b, a_index, b_index), "b": (b, a, b_index, a_index)}
    grads = {}
    for name in sorted(wanted):
        own, other, own_index, other_index = sides[name]
        if own_index is None or other_index is None:
            grads[name] = (grad.unsqueeze(-1) * other).to(own.dtype)
            continue
        size = other.shape[-2], own.shape[-2]
        edges = Edges.sort(torch.stack((other_index, own_index)), size, with_ids=True)
        other = other.expand(*grad.shape[:-1], *other.shape[-2:])
        grads[name] = Aggregate(other, *edges, TYPE_NAMES[own.dtype], weight=grad).run()
    return grads


def _jvp(args: RowDot, tangents: Derivatives) -> Tensor:
    first, *rest = (_op(*args._replace(**{name: value})) for name, value in tangents.items())
    return sum(rest, first)


register_kernels(_op, RowDot, _allocate, _launch)
register_derivatives(_op, RowDot, _saved, _backward, _jvp)
register_batching(_op, RowDot, {"a": 2, "b": 2})
