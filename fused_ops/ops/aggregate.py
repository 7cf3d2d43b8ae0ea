"""`aggregate`: the one loop behind GIN, GINE and all of their derivatives.

    out[i] = (1 + self_eps + eps) * x_dst[i]
             + sum or mean, over edges e = (j -> i), of weight[e] * gate(e) * relu(x[j] + attr[e])

Absent operands drop out. Without `self_eps` there is no self term; without `x_dst`, x is its own.
gate(e) is 0 where `gate_x[i if gate_by_row else j] + gate_attr[e] <= 0`: the ReLU's derivative.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops._checks import (
    TYPE_NAMES,
    Refusal,
    check_edge_index,
    check_eps,
    check_features,
    check_operand,
    parse_float_type,
    require,
)
from fused_ops._library import triton_module
from fused_ops._torch import Results
from fused_ops.graph import Graph, sorted_edges
from fused_ops.ops.operator import Derivatives, Operator, Sharding, accumulator
from fused_ops.ops.register import register
from fused_ops.ops.sort_edges import SortEdges, check_csr, degrees
from fused_ops.ops.terms import Message, Nodes

# These differentiate into each other, so this module reaches the others by their schemas.
_ops = torch.ops.fused_ops


def reduce_neighbours(
    nodes: Nodes, graph: Graph, message: Message, reduction: str, dtype: torch.dtype
) -> Tensor:
    """For terms that have been checked against each other."""
    return aggregation(nodes, graph, message, reduction, dtype).run()


def aggregation(
    nodes: Nodes, graph: Graph, message: Message, reduction: str, dtype: torch.dtype
) -> "Aggregate":
    x, size, self_term = nodes
    self_eps = eps = x_dst = None
    if self_term is not None:
        given, x_dst = self_term.eps, None if self_term.x_dst is x else self_term.x_dst
        self_eps, eps = (0.0, given) if isinstance(given, Tensor) else (float(given), None)
    edges = sorted_edges(graph, x.requires_grad and torch.is_grad_enabled())
    rows = size[1], False, TYPE_NAMES[dtype]
    return Aggregate(x, *edges, *rows, self_eps, eps, x_dst, reduction == "mean", *message)


class Gate(NamedTuple):
    gate_x: Tensor | None = None
    gate_attr: Tensor | None = None
    gate_by_row: bool = False


@register(_ops.aggregate.default)
class Aggregate(Operator):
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
    mean: bool = False
    weight: Tensor | None = None
    attr: Tensor | None = None
    relu: bool = False
    gate_x: Tensor | None = None
    gate_attr: Tensor | None = None
    gate_by_row: bool = False

    caches = ("csr_t",)

    def check(self) -> Refusal | None:
        x = self.x
        if refusal := check_features("x", x) or check_edge_index(self.edge_index, x.device):
            return refusal
        shape, num_edges = x.shape, self.edge_index.shape[1]
        num_rows, num_cols, width, with_ids = self.num_rows, shape[-2], shape[-1], self._needs_ids()
        return (
            check_csr(self.csr, x.device, num_rows, num_cols, num_edges, with_ids)
            or self._check_self_term(num_cols, width)
            or self._check_message(num_cols, num_edges, width)
        )

    def _check_self_term(self, num_cols: int, width: int) -> Refusal | None:
        if self.self_eps is None and (self.eps is not None or self.x_dst is not None):
            return Refusal("eps and x_dst need self_eps")
        if self.self_eps is not None and self.x_dst is None and self.num_rows != num_cols:
            return Refusal("x must have one row per target to be its own x_dst")
        refusal = None if self.eps is None else check_eps(self.eps, self.x.device)
        return refusal or check_operand("x_dst", self.x_dst, self.x, (self.num_rows, width))

    def _check_message(self, num_cols: int, num_edges: int, width: int) -> Refusal | None:
        if self.relu and (self.attr is None or self.gate_attr is not None):
            return Refusal("relu needs attr and no gate")
        if (self.gate_x is None) != (self.gate_attr is None):
            return Refusal("gate_x and gate_attr go together")
        if not self._needs_ids():
            return None
        if self.weight is not None and (self.attr is not None or self.gate_attr is not None):
            return Refusal("weight cannot be combined with edge features")
        x, gate_rows = self.x, self.num_rows if self.gate_by_row else num_cols
        return (
            check_operand("weight", self.weight, x, (num_edges,))
            or check_operand("attr", self.attr, x, (num_edges, width))
            or check_operand("gate_attr", self.gate_attr, x, (num_edges, width))
            or check_operand("gate_x", self.gate_x, x, (gate_rows, width))
        )

    def allocate(self) -> Tensor:
        require(self.check())
        *leading, _, width = self.x.shape
        # By keyword: torch first tries a positional tuple as an integer, which doubles the time.
        size, dtype = (*leading, self.num_rows, width), parse_float_type(self.out_type)
        return self.x.new_empty(size=size, dtype=dtype)

    def launch(self, out: Tensor) -> None:
        self_term = self.self_eps, self.eps, self.x_dst
        message = self.weight, self.attr, self.relu, self.gate_x, self.gate_attr, self.gate_by_row
        triton_module("aggregate").aggregate(
            self.x, self.csr, out, self.edge_index.shape[1], *self_term, self.mean, *message
        )

    def decompose(self) -> Tensor:
        dtype, (rows, cols) = parse_float_type(self.out_type), self._rows_and_cols()
        x, rows, cols = self.x.to(accumulator(dtype, self.x.dtype)), rows.long(), cols.long()
        messages = x.index_select(-2, cols)
        messages = messages if self.attr is None else messages + self.attr
        messages = messages.relu() if self.relu else messages
        if self.gate_x is not None and self.gate_attr is not None:
            gate = self.gate_x.index_select(-2, rows if self.gate_by_row else cols) + self.gate_attr
            messages = messages.masked_fill(gate <= 0, 0)
        messages = messages if self.weight is None else messages * self.weight.unsqueeze(-1)

        def summed(terms: Tensor) -> Tensor:
            zeros = terms.new_zeros((*terms.shape[:-2], self.num_rows, terms.shape[-1]))
            return zeros.scatter_add(-2, rows.unsqueeze(-1).expand_as(terms), terms)

        out = summed(messages)
        if self.mean:
            out = out / summed(torch.ones_like(messages[..., :1])).clamp(min=1)
        if self.self_eps is not None:
            out = out + self._self_scale(x) * self._self_features().to(x.dtype)
        return out.to(dtype)

    def saved(self, wanted: set[str]) -> list[str]:
        names = []
        if not wanted.isdisjoint(("x", "attr", "weight")):
            names += ["edge_index", "csr"] if self.mean else ["edge_index"]
        if "x" in wanted or "attr" in wanted:
            names += ["x", "attr"] if self.relu else ["gate_x", "gate_attr"]
        if "x" in wanted:
            names += ["csr_t", "weight"]
        if "x_dst" in wanted or ("x" in wanted and self.x_dst is None):
            names.append("eps")
        if "weight" in wanted or ("eps" in wanted and self.x_dst is None):
            names.append("x")
        if "eps" in wanted:
            names.append("x_dst")
        return names

    def backward(self, wanted: set[str], grad: Tensor) -> Derivatives:
        grads = {}
        exact = accumulator(grad.dtype, self.x.dtype)
        if "eps" in wanted and self.eps is not None:
            dots = _ops.row_dot.default(grad, self._self_features(), None, None)
            # Autograd casts it to the dtype of eps.
            grads["eps"] = _ops.col_sum.default(dots.view(dots.numel(), *self.eps.shape))
        if "x_dst" in wanted and self.x_dst is not None:
            wide = grad.to(exact)
            grads["x_dst"] = (wide * self._self_scale(wide)).to(self.x_dst.dtype)
        if wanted.isdisjoint(("x", "attr", "weight")):
            return grads

        shared = grad  # what each edge into a row receives
        if self.mean:
            shared = grad / degrees(self.csr, self.num_rows).clamp(min=1).to(exact).unsqueeze(-1)
        if "x" in wanted:
            grads["x"] = self._reversed(shared, grad).run()
        if "weight" in wanted and self.weight is not None:
            dots = _ops.row_dot.default(shared, self.x, *self._rows_and_cols())
            if dots.dim() > len(self.weight.shape):
                dots = _ops.col_sum(dots.reshape(math.prod(dots.shape[:-1]), dots.shape[-1]))
            grads["weight"] = dots.to(self.weight.dtype)
        if "attr" in wanted and self.attr is not None:
            (rows, cols), (gate_x, gate_attr, by_row) = self._rows_and_cols(), self._gate()
            gate = gate_x, None if gate_x is None else rows if by_row else cols, gate_attr
            summed_dims, out_type = grad.dim() - len(self.attr.shape), TYPE_NAMES[self.attr.dtype]
            grads["attr"] = _ops.edge_gate.default(shared, rows, *gate, summed_dims, out_type)
        return grads

    def jvp(self, tangents: Derivatives) -> Tensor:
        no_self_term = {"self_eps": None, "eps": None, "x_dst": None}
        dtype = parse_float_type(self.out_type)
        exact = self.replace(out_type=TYPE_NAMES[accumulator(dtype, self.x.dtype)])
        linear = exact.replace(
            x=tangents["x"] if "x" in tangents else zero_features(self.x, self.x.shape),
            x_dst=tangents.get("x_dst"),
            attr=tangents.get("attr"),
            relu=False,
            **self._gate()._asdict(),
        )
        if self.x_dst is not None and "x_dst" not in tangents:
            linear = linear.replace(**no_self_term)
        total = linear.run()
        if "weight" in tangents:
            total = total + exact.replace(weight=tangents["weight"], **no_self_term).run()
        if "eps" in tangents:
            scale = tangents["eps"].reshape(()).to(total.dtype)
            total = total + scale * self._self_features().to(total.dtype)
        return total.to(dtype)

    def batch(self, size: int, batched: Collection[str]) -> Results:
        trailing = {"x": 2, "x_dst": 2, "weight": 1, "attr": 2, "gate_x": 2, "gate_attr": 2}
        return self.batch_as_leading(size, batched, trailing, "attr", "gate_attr")

    def shardings(self) -> list[Sharding]:
        return self.by_feature(self.x.ndim - 1, "x", "x_dst", "attr", "gate_x", "gate_attr")

    def _needs_ids(self) -> bool:
        return self.weight is not None or self.attr is not None or self.gate_attr is not None

    def _rows_and_cols(self) -> tuple[Tensor, Tensor]:
        return self.edge_index[int(not self.transposed)], self.edge_index[int(self.transposed)]

    def _self_features(self) -> Tensor:
        return self.x if self.x_dst is None else self.x_dst

    def _self_scale(self, like: Tensor) -> Tensor:
        scale = like.new_ones(()) + (self.self_eps or 0.0)
        return scale if self.eps is None else scale + self.eps.reshape(()).to(like.dtype)

    def _gate(self) -> Gate:
        """The gate that derivatives pass through. Its own derivative is zero."""
        x, attr = (self.x, self.attr) if self.relu else (self.gate_x, self.gate_attr)
        if x is None or attr is None:
            return Gate()
        return Gate(x.detach(), attr.detach(), self.gate_by_row and not self.relu)

    def _reversed(self, shared: Tensor, grad: Tensor) -> "Aggregate":
        """The gradient of x is the same sum along the reversed edges, self term and all."""
        rows, csr = (self.x.shape[-2], not self.transposed, TYPE_NAMES[self.x.dtype]), self.csr_t
        if csr is None:
            how = self.num_rows, not self.transposed, self._needs_ids(), False
            csr = SortEdges(self.edge_index, rows[0], *how).run()
        back = Aggregate(shared, self.edge_index, csr, None, *rows, weight=self.weight)
        if self.self_eps is not None and self.x_dst is None:
            back.self_eps, back.eps, back.x_dst = (
                self.self_eps,
                self.eps,
                grad if self.mean else None,
            )
        back.gate_x, back.gate_attr, by_row = self._gate()
        back.gate_by_row = back.gate_x is not None and not by_row
        return back


def sum_along(
    x: Tensor, cols: Tensor, rows: Tensor, num_rows: int, dtype: torch.dtype
) -> Aggregate:
    """The sum along the edges `cols -> rows`, ready to be given a message."""
    edge_index = torch.stack((cols, rows))
    csr = SortEdges(edge_index, num_rows, x.shape[-2], False, True, False).run()
    return Aggregate(x, edge_index, csr, None, num_rows, False, TYPE_NAMES[dtype])


def zero_features(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Node features for an aggregation of edge features alone: one row of zeros, broadcast."""
    return like.new_zeros(shape[-1]).expand(shape)
