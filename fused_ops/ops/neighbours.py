"""What every reduction over a node's neighbours has in common: its result and its derivatives.

    out[i] = (1 + self_eps + eps) * x_dst[i]
             + the reduction, over edges e = (j -> i), of gate(e) * weight[e] * relu(x[j] + attr[e])

Absent operands drop out. Without `self_eps` there is no self term; without `x_dst`, x is its own.
To its derivatives each reduction is a sum through a gate, divided by a count.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops._checks import TYPE_NAMES, parse_float_type
from fused_ops._torch import Results
from fused_ops.ops.gate import GATE_DIMS, GATE_FEATURES, NO_GATE, Gate
from fused_ops.ops.message import PLAIN, Message, SelfTerm
from fused_ops.ops.operator import BY_NAME, Derivatives, Operator, Sharding, accumulator
from fused_ops.ops.sort_edges import SortEdges

_NO_SELF_TERM: SelfTerm = SelfTerm()
_DIMS = {"x": 2, "x_dst": 2, "weight": 1, "attr": 2} | GATE_DIMS


class Edges(NamedTuple):
    """Sorted edges, in the order of the schemas' arguments."""

    edge_index: Tensor
    csr: Tensor
    csr_t: Tensor | None  # of the reversed edges, if they are sorted already
    num_rows: int
    transposed: bool  # the rows are the sources


@dataclasses.dataclass(eq=False, repr=False)
class Neighbours(Operator):
    x: Tensor
    edge_index: Tensor
    csr: Tensor
    csr_t: Tensor | None
    num_rows: int
    transposed: bool
    out_type: str
    self_eps: float | None = None
    eps: Tensor | None = None
    x_dst: Tensor | None = None

    caches = ("csr_t",)

    def message(self) -> Message:
        raise NotImplementedError

    def gate(self) -> Gate:
        """Returns the gate that the call itself is given."""
        return NO_GATE

    def linearised(self) -> tuple[Gate, Tensor | None]:
        """Returns the derivatives' gate, and the counts by which the gradient is divided."""
        raise NotImplementedError

    def saved_to_linearise(self, wanted: set[str]) -> Collection[str]:
        raise NotImplementedError

    def allocate_out(self) -> Tensor:
        shape = *self.x.shape[:-2], self.num_rows, self.x.shape[-1]
        return self.x.new_empty(shape, dtype=parse_float_type(self.out_type))

    def plain_messages(self) -> Tensor:
        """Returns the messages before any gate, as [..., E, F], for `decompose`."""
        dtype, (weight, attr, relu) = parse_float_type(self.out_type), self.message()
        x = self.x.to(accumulator(dtype, self.x.dtype))
        messages = x.index_select(-2, self.rows_and_cols()[1].long())
        messages = messages if attr is None else messages + attr
        messages = messages.relu() if relu else messages
        return messages if weight is None else messages * weight.unsqueeze(-1)

    def plain_result(self, reduced: Tensor) -> Tensor:
        """Adds the self term and rounds, for `decompose`."""
        if self.self_eps is not None:
            reduced = reduced + self._self_scale(reduced) * self._self_features().to(reduced.dtype)
        return reduced.to(parse_float_type(self.out_type))

    def saved(self, wanted: set[str]) -> list[str]:
        names = []
        if not wanted.isdisjoint(("x", "attr", "weight")):
            names += ["edge_index", *self.saved_to_linearise(wanted)]
        if "x" in wanted:
            names.append("csr_t")
        if "x" in wanted or "attr" in wanted:
            names.append("weight")
        if "weight" in wanted:
            names += ["x", "attr"]
        if "x_dst" in wanted or ("x" in wanted and self.x_dst is None):
            names.append("eps")
        if "eps" in wanted:
            names.append("x" if self.x_dst is None else "x_dst")
        return names

    def backward(self, wanted: set[str], grad: Tensor, *_: Tensor | None) -> Derivatives:
        grads = {}
        if "eps" in wanted and self.eps is not None:
            dots = _call("RowDot", grad, self._self_features())
            # Autograd casts it to the dtype of eps.
            grads["eps"] = _call("ColSum", dots.view(dots.numel(), *self.eps.shape), None, None)
        if "x_dst" in wanted and self.x_dst is not None:
            wide = grad.to(accumulator(grad.dtype, self.x.dtype))
            grads["x_dst"] = (wide * self._self_scale(wide)).to(self.x_dst.dtype)
        if wanted.isdisjoint(("x", "attr", "weight")):
            return grads

        (weight, attr, _relu), (gate, counts) = self.message(), self.linearised()
        shared = grad if counts is None else grad / counts  # what an open edge receives
        # Unless it is shared by batches, an edge's gradient is also its term in that of x.
        keeps_messages = attr is not None and "attr" in wanted and len(attr.shape) == grad.dim()
        if "x" in wanted:  # the same sum along the reversed edges, self term and all
            self_term = _NO_SELF_TERM
            if self.self_eps is not None and self.x_dst is None:
                self_term = SelfTerm(self.self_eps, self.eps, None if counts is None else grad)
            with_ids = weight is not None or gate.attr is not None or gate.weight is not None
            edges, back = self._reversed_edges(with_ids or keeps_messages), gate.reversed()
            if attr is not None and keeps_messages:
                leading = shared, *edges, TYPE_NAMES[self.x.dtype], *self_term
                values = *leading, weight, *back, TYPE_NAMES[attr.dtype]
                grads["x"], grads["attr"] = _call("AggregateWithMessages", *values)
            else:
                message = PLAIN if weight is None else Message(weight)
                grads["x"] = gated_sum(shared, edges, self.x.dtype, message, back, self_term)
        if "weight" in wanted and weight is not None:
            dots = _call("WeightGrad", shared, *self.rows_and_cols(), self.x, attr, *gate)
            grads["weight"] = sum_to_weights(dots, weight)
        if "attr" in wanted and attr is not None and "attr" not in grads:
            result = grad.dim() - len(attr.shape), TYPE_NAMES[attr.dtype]
            ends = self.rows_and_cols()
            grads["attr"] = _call("AttrGrad", shared, *ends, weight, *gate, *result)
        return grads

    def out_tangent(self, tangents: Derivatives) -> Tensor:
        dtype, (weight, attr, _) = parse_float_type(self.out_type), self.message()
        exact, (gate, counts) = accumulator(dtype, self.x.dtype), self.linearised()
        edges = self.edges()
        x = tangents["x"] if "x" in tangents else zero_features(self.x, self.x.shape)
        total = gated_sum(x, edges, exact, Message(weight, tangents.get("attr")), gate)
        if "weight" in tangents:
            total = total + gated_sum(self.x, edges, exact, Message(tangents["weight"], attr), gate)
        total = total if counts is None else total / counts
        moved = tangents.get("x" if self.x_dst is None else "x_dst")
        if self.self_eps is not None and moved is not None:
            total = total + self._self_scale(total) * moved.to(total.dtype)
        if "eps" in tangents:
            scale = tangents["eps"].reshape(()).to(total.dtype)
            total = total + scale * self._self_features().to(total.dtype)
        return total.to(dtype)

    def batch(self, size: int, batched: Collection[str]) -> Results:
        dims = {name: count for name, count in _DIMS.items() if name in self.names}
        return self.batch_as_leading(size, batched, dims, "attr", "gate_attr")

    def shardings(self) -> list[Sharding]:
        features = [name for name in ("x", "x_dst", "attr", *GATE_FEATURES) if name in self.names]
        ((results, arguments),) = self.by_feature(self.x.ndim - 1, *features)
        return [Sharding([*results] * len(self.result_names), arguments)]

    def edges(self) -> Edges:
        return Edges(self.edge_index, self.csr, self.csr_t, self.num_rows, self.transposed)

    def rows_and_cols(self) -> tuple[Tensor, Tensor]:
        sources, targets = self.edge_index.unbind()
        return (sources, targets) if self.transposed else (targets, sources)

    def _self_features(self) -> Tensor:
        return self.x if self.x_dst is None else self.x_dst

    def _self_scale(self, like: Tensor) -> Tensor:
        scale = like.new_ones(()) + (self.self_eps or 0.0)
        return scale if self.eps is None else scale + self.eps.reshape(()).to(like.dtype)

    def _reversed_edges(self, with_ids: bool) -> Edges:
        num_cols, transposed, csr = self.x.shape[-2], not self.transposed, self.csr_t
        if csr is None:
            how = transposed, with_ids, False
            csr = SortEdges(self.edge_index, num_cols, self.num_rows, *how).run()
        return Edges(self.edge_index, csr, None, num_cols, transposed)


def _call(operator: str, *values: object) -> Tensor:
    return BY_NAME[operator].call(*values)  # type: ignore[return-value]


def gated_sum(
    x: Tensor,
    edges: Edges,
    dtype: torch.dtype,
    message: Message,
    gate: Gate,
    self_term: SelfTerm = _NO_SELF_TERM,
) -> Tensor:
    """Sums `gate(e) * weight[e] * (x[j] + attr[e])` over each row's edges."""
    leading, (weight, attr, _) = (x, *edges, TYPE_NAMES[dtype], *self_term), message
    if gate.best is not None:
        return _call("AggregateWinners", *leading, weight, attr, *gate)
    relu_gate = gate.x, gate.attr, gate.by_row
    return _call("Aggregate", *leading, False, weight, attr, False, *relu_gate)


def edges_along(cols: Tensor, rows: Tensor, num_cols: int, num_rows: int) -> Edges:
    """Sorts the edges `cols -> rows`."""
    edge_index = torch.stack((cols, rows))
    csr = SortEdges(edge_index, num_rows, num_cols, False, True, False).run()
    return Edges(edge_index, csr, None, num_rows, False)


def sum_to_weights(dots: Tensor, weight: Tensor) -> Tensor:
    """Returns the gradient of weights that the leading dimensions of `dots` may share."""
    if dots.dim() > len(weight.shape):
        dots = _call("ColSum", dots.reshape(math.prod(dots.shape[:-1]), dots.shape[-1]), None, None)
    return dots.to(weight.dtype)


def zero_features(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Returns one row of zeros, broadcast, for an aggregation of edge features alone."""
    return like.new_zeros(shape[-1]).expand(shape)
