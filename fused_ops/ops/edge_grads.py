"""The gradients of edge features and of edge weights, for edges `cols[e] -> rows[e]`.

    attr_grad[e]   = gate(e) * weight[e] * grad[rows[e]]
    weight_grad[e] = (gate(e) * grad[rows[e]]) . (x[cols[e]] + attr[e])

`attr_grad` sums the last `summed_dims` leading dimensions away.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from fused_ops._checks import (
    TYPE_NAMES,
    Refusal,
    check_features,
    check_index,
    check_operand,
    parse_float_type,
    require,
)
from fused_ops._library import triton_module
from fused_ops._torch import Results
from fused_ops.ops.gate import GATE_DIMS, GATE_FEATURES, Gate
from fused_ops.ops.neighbours import edges_along, gated_sum, sum_to_weights, zero_features
from fused_ops.ops.operator import Derivatives, Operator, Sharding, accumulator
from fused_ops.ops.register import register


class _AlongEdges(Operator):
    grad: Tensor
    rows: Tensor
    cols: Tensor

    def gate(self) -> Gate:
        return Gate(*[getattr(self, f"gate_{name}") for name in Gate._fields])

    def check_edges(self, at_cols: Tensor | None) -> Refusal | None:
        """`at_cols` is an operand that has a row for each column, if any does."""
        grad, num_edges = self.grad, self.rows.numel()
        refusal = check_features("grad", grad) or check_index("rows", self.rows, grad, num_edges)
        refusal = refusal or check_index("cols", self.cols, grad, num_edges)
        if refusal is None and at_cols is not None:
            refusal = check_features("what cols index", at_cols)
        if refusal is not None:
            return refusal
        num_cols = 0 if at_cols is None else at_cols.shape[-2]
        return self.gate().check(grad, grad.shape[-2], num_cols, num_edges)


@register(torch.ops.fused_ops.attr_grad.default)
class AttrGrad(_AlongEdges):
    grad: Tensor
    rows: Tensor
    cols: Tensor
    weight: Tensor | None
    gate_x: Tensor | None
    gate_attr: Tensor | None
    gate_weight: Tensor | None
    gate_relu: bool
    gate_best: Tensor | None
    gate_by_row: bool
    summed_dims: int
    out_type: str

    def allocate(self) -> Tensor:
        grad, gate, num_edges = self.grad, self.gate(), self.rows.numel()
        dtype = parse_float_type(self.out_type)
        require(
            self.check_edges(gate.at_cols())
            or check_operand("weight", self.weight, grad, (num_edges,))
            or gate.check_precision(dtype, grad, self.weight)
        )
        if not 0 <= self.summed_dims <= grad.dim() - 2:
            raise ValueError("summed_dims must count leading dimensions of x")
        kept = grad.shape[: -2 - self.summed_dims]
        return grad.new_empty(size=(*kept, num_edges, grad.shape[-1]), dtype=dtype)

    def launch(self, out: Tensor) -> None:
        edges = self.rows, self.cols
        triton_module("edge_gate").edge_gate(self.grad, *edges, self.weight, self.gate(), out)

    def saved(self, wanted: set[str]) -> list[str]:
        return ["rows", "cols", "weight", *GATE_DIMS, *(["grad"] if "weight" in wanted else [])]

    def backward(self, wanted: set[str], outer: Tensor) -> Derivatives:
        *leading, num_rows, width = self.grad.shape
        gate, grads = self.gate().detach(), {}
        at_cols = gate.at_cols()
        cols, num_cols = (
            (self.rows, num_rows) if at_cols is None else (self.cols, at_cols.shape[-2])
        )
        if outer.dim() > 2:
            outer = outer.reshape(*outer.shape[:-2], *[1] * self.summed_dims, *outer.shape[-2:])
            outer = outer.expand(*leading, *outer.shape[-2:])
        zeros = zero_features(outer, (*leading, num_cols, width))
        if "grad" in wanted:
            edges = edges_along(cols, self.rows, num_cols, num_rows)
            grads["grad"] = gated_sum(zeros, edges, self.grad.dtype, self.weight, outer, gate)
        if "weight" in wanted and self.weight is not None:
            dots = WeightGrad(self.grad, self.rows, cols, zeros, outer, *gate).run()
            grads["weight"] = sum_to_weights(dots, self.weight)
        return grads

    def jvp(self, tangents: Derivatives) -> Tensor:
        grad = tangents["grad"] if "grad" in tangents else torch.zeros_like(self.grad)
        total = self.replace(grad=grad).run()
        if "weight" in tangents:
            total = total + self.replace(weight=tangents["weight"]).run()
        return total

    def batch(self, size: int, batched: Collection[str]) -> Results:
        dims = {"grad": 2, "weight": 1} | GATE_DIMS
        return self.batch_as_leading(size, batched, dims, "gate_attr")

    def shardings(self) -> list[Sharding]:
        return self.by_feature(self.grad.ndim - 1 - self.summed_dims, "grad", *GATE_FEATURES)


@register(torch.ops.fused_ops.weight_grad.default)
class WeightGrad(_AlongEdges):
    grad: Tensor
    rows: Tensor
    cols: Tensor
    x: Tensor
    attr: Tensor | None
    gate_x: Tensor | None
    gate_attr: Tensor | None
    gate_weight: Tensor | None
    gate_relu: bool
    gate_best: Tensor | None
    gate_by_row: bool

    def allocate(self) -> Tensor:
        grad, x, attr, gate = self.grad, self.x, self.attr, self.gate()
        require(self.check_edges(x))
        num_edges, width = self.rows.numel(), grad.shape[-1]
        require(
            check_operand("x", x, grad, (x.shape[-2], width))
            or check_operand("attr", attr, grad, (num_edges, width))
            or gate.check_precision(grad.dtype, x, attr)
        )
        dtypes = [it.dtype for it in (grad, x, attr) if it is not None]
        dtype = accumulator(*dtypes, *gate.dtypes())
        return grad.new_empty(size=(*grad.shape[:-2], num_edges), dtype=dtype)

    def launch(self, out: Tensor) -> None:
        pairs = self.grad, self.x, self.rows, self.cols
        triton_module("row_dot").row_dot(*pairs, out, self.attr, self.gate())

    def saved(self, wanted: set[str]) -> Collection[str]:
        return self.names

    def backward(self, wanted: set[str], outer: Tensor) -> Derivatives:
        grad, rows, cols, x, attr = self.grad, self.rows, self.cols, self.x, self.attr
        gate, grads = self.gate().detach(), {}
        if "grad" in wanted:
            edges = edges_along(cols, rows, x.shape[-2], grad.shape[-2])
            every = x.expand(*grad.shape[:-2], *x.shape[-2:])
            grads["grad"] = gated_sum(every, edges, grad.dtype, outer, attr, gate)
        if "x" in wanted:
            edges = edges_along(rows, cols, grad.shape[-2], x.shape[-2])
            grads["x"] = gated_sum(grad, edges, x.dtype, outer, None, gate.reversed())
        if "attr" in wanted and attr is not None:
            result = grad.dim() - attr.dim(), TYPE_NAMES[attr.dtype]
            grads["attr"] = AttrGrad(grad, rows, cols, outer, *gate, *result).run()
        return grads

    def jvp(self, tangents: Derivatives) -> Tensor:
        x = tangents["x"] if "x" in tangents else zero_features(self.x, self.x.shape)
        total = self.replace(x=x, attr=tangents.get("attr")).run()
        return total + self.replace(grad=tangents["grad"]).run() if "grad" in tangents else total

    def batch(self, size: int, batched: Collection[str]) -> Results:
        dims = {"grad": 2, "x": 2, "attr": 2} | GATE_DIMS
        return self.batch_as_leading(size, batched, dims, "attr", "gate_attr")

    def shardings(self) -> list[Sharding]:
        return self.by_feature("partial", "grad", "x", "attr", *GATE_FEATURES)
