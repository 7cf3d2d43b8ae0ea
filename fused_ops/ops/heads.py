"""Attention's two products along edges `e = (col -> row)`, each the derivative of the other.

    head_sums[row, h] = the sum over the row's edges of weights[e, h] * (x[col, h] + attr[e, h])
    head_dots[e, h]   = factor * own[row, h] . (other[col, h] + attr[e, h])

Features are `[N, H, C]`. What has one number for each edge and head is `[E, H]`, in the caller's
order of the edges.
"""

from collections.abc import Collection
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fused_ops._checks import TYPE_NAMES, parse_float_type
from fused_ops.graph import Graph, sorted_edges
from fused_ops.ops.edge_grads import AttrGrad
from fused_ops.ops.gate import NO_GATE
from fused_ops.ops.neighbours import zero_features
from fused_ops.ops.operator import Derivatives, Operator, Sharding, accumulator
from fused_ops.ops.register import register
from fused_ops.ops.sort_edges import SortEdges

_ops = torch.ops.fused_ops


class Edges(NamedTuple):
    """The arguments with which attention's schemas describe their edges."""

    edge_index: Tensor
    csr: Tensor
    csr_t: Tensor | None
    transposed: bool  # the rows are the sources

    @classmethod
    def of(cls, graph: Graph, source: Tensor | None = None) -> "Edges":
        """Returns the graph's edges, in both orders if the sources' features want a gradient."""
        both = source is not None and source.requires_grad and torch.is_grad_enabled()
        return cls(*sorted_edges(graph, both), False)

    def rows(self) -> Tensor:
        return self.edge_index[int(not self.transposed)]

    def cols(self) -> Tensor:
        return self.edge_index[int(self.transposed)]

    def reversed(self, num_rows: int, num_cols: int) -> "Edges":
        """Turns these edges round. The sizes are those that they have now."""
        edge_index, csr, csr_t, transposed = self
        if csr_t is None:
            csr_t = SortEdges(edge_index, num_cols, num_rows, not transposed, True, False).run()
        return Edges(edge_index, csr_t, csr, not transposed)


class OverHeads(Operator):
    """An operator that takes `Edges`, and treats each head by itself."""

    edge_index: Tensor
    csr: Tensor
    csr_t: Tensor | None
    transposed: bool

    caches = ("csr_t",)

    def edges(self) -> Edges:
        return Edges(self.edge_index, self.csr, self.csr_t, self.transposed)

    def saved(self, wanted: set[str]) -> Collection[str]:
        return self.names

    def by_head(self, *names: str) -> list[Sharding]:
        """Returns the `shardings` that split those arguments, and all results, by head."""
        given = {name: 1 for name in names if getattr(self, name) is not None}
        return [Sharding([1] * len(self.result_names), given)]


def exact_dtype(*operands: Tensor | None) -> torch.dtype:
    return accumulator(*[operand.dtype for operand in operands if operand is not None])


def gathered(x: Tensor, index: Tensor, attr: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns `x[index] + attr` by torch's own operators."""
    rows = x.to(dtype).index_select(0, index.long())
    return rows if attr is None else rows + attr


def summed(terms: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    """Adds `terms[e]` into row `rows[e]` by torch's own operators."""
    index = rows.long().view(-1, *[1] * (terms.dim() - 1)).expand_as(terms)
    return terms.new_zeros((num_rows, *terms.shape[1:])).scatter_add(0, index, terms)


def _spread(x: Tensor, weights: Tensor, edges: Edges, dtype: torch.dtype) -> Tensor:
    """Returns `weights[e, h] * x[row, h]` for each edge, which is the gradient of `attr`."""
    by_head = x.transpose(0, 1), edges.rows(), edges.cols(), weights.t()
    return cast("Tensor", AttrGrad.call(*by_head, *NO_GATE, 0, TYPE_NAMES[dtype])).transpose(0, 1)


@register(_ops.head_sums.default)
class HeadSums(OverHeads):
    x: Tensor
    weights: Tensor
    attr: Tensor | None
    edge_index: Tensor
    csr: Tensor
    csr_t: Tensor | None
    transposed: bool
    num_rows: int
    out_type: str

    def allocate(self) -> Tensor:
        shape = self.num_rows, *self.x.shape[1:]
        return self.x.new_empty(shape, dtype=parse_float_type(self.out_type))

    def decompose(self) -> Tensor:
        edges, exact = self.edges(), exact_dtype(self.x, self.weights, self.attr)
        messages = gathered(self.x, edges.cols(), self.attr, exact) * self.weights.unsqueeze(-1)
        return summed(messages, edges.rows(), self.num_rows).to(parse_float_type(self.out_type))

    def saved(self, wanted: set[str]) -> Collection[str]:
        return [*Edges._fields, "weights", *(("x", "attr") if "weights" in wanted else ())]

    def backward(self, wanted: set[str], grad: Tensor) -> Derivatives:
        x, attr, edges, grads = self.x, self.attr, self.edges(), {}
        if "x" in wanted:
            back = edges.reversed(self.num_rows, x.shape[0])
            result = x.shape[0], TYPE_NAMES[x.dtype]
            grads["x"] = HeadSums(grad, self.weights, None, *back, *result).run()
        if "weights" in wanted:  # autograd casts it
            grads["weights"] = HeadDots(grad, x, attr, *edges, 1.0).run()
        if "attr" in wanted and attr is not None:
            grads["attr"] = _spread(grad, self.weights, edges, attr.dtype)
        return grads

    def jvp(self, tangents: Derivatives) -> Tensor:
        dtype = parse_float_type(self.out_type)
        exact = self.replace(out_type=TYPE_NAMES[accumulator(dtype, self.x.dtype)])
        x = tangents["x"] if "x" in tangents else zero_features(self.x, self.x.shape)
        total = exact.replace(x=x, attr=tangents.get("attr")).run()
        if "weights" in tangents:
            total = total + exact.replace(weights=tangents["weights"]).run()
        return total.to(dtype)

    def shardings(self) -> list[Sharding]:
        return self.by_head("x", "weights", "attr")


@register(_ops.head_dots.default)
class HeadDots(OverHeads):
    own: Tensor
    other: Tensor
    attr: Tensor | None
    edge_index: Tensor
    csr: Tensor
    csr_t: Tensor | None
    transposed: bool
    factor: float

    def allocate(self) -> Tensor:
        shape = self.edge_index.shape[1], self.own.shape[1]
        return self.own.new_empty(shape, dtype=exact_dtype(self.own, self.other, self.attr))

    def decompose(self) -> Tensor:
        edges, exact = self.edges(), exact_dtype(self.own, self.other, self.attr)
        own = gathered(self.own, edges.rows(), None, exact)
        return (own * gathered(self.other, edges.cols(), self.attr, exact)).sum(-1) * self.factor

    def backward(self, wanted: set[str], grad: Tensor) -> Derivatives:
        own, other, attr, edges, grads = self.own, self.other, self.attr, self.edges(), {}
        weights = grad if self.factor == 1 else grad * self.factor
        if "own" in wanted:
            result = own.shape[0], TYPE_NAMES[own.dtype]
            grads["own"] = HeadSums(other, weights, attr, *edges, *result).run()
        if "other" in wanted:
            back = edges.reversed(own.shape[0], other.shape[0])
            result = other.shape[0], TYPE_NAMES[other.dtype]
            grads["other"] = HeadSums(own, weights, None, *back, *result).run()
        if "attr" in wanted and attr is not None:
            grads["attr"] = _spread(own, weights, edges, attr.dtype)
        return grads

    def jvp(self, tangents: Derivatives) -> Tensor:
        other = self.other
        moved = tangents["other"] if "other" in tangents else zero_features(other, other.shape)
        total = self.replace(other=moved, attr=tangents.get("attr")).run()
        return total + self.replace(own=tangents["own"]).run() if "own" in tangents else total

    def shardings(self) -> list[Sharding]:
        return self.by_head("own", "other", "attr")
