"""The gradients of edge features and of edge weights, for edges `cols[e] -> rows[e]`.

    attr_grad[e]   = gate(e) * weight[e] * grad[rows[e]]
    weight_grad[e] = (gate(e) * grad[rows[e]]) . (x[cols[e]] + attr[e])

`attr_grad` sums the last `summed_dims` leading dimensions away.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from fused_ops._checks import TYPE_NAMES, parse_float_type
from fused_ops._torch import Results
from fused_ops.ops.gate import GATE_DIMS, GATE_FEATURES, Gate
from fused_ops.ops.message import Message
from fused_ops.ops.neighbours import edges_along, gated_sum, sum_to_weights, zero_features
from fused_ops.ops.operator import Derivatives, Operator, Sharding, accumulator
from fused_ops.ops.register import register


@register(torch.ops.fused_ops.attr_grad.default)
class AttrGrad(Operator):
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
        grad = self.grad
        shape = *grad.shape[: -2 - self.summed_dims], self.rows.numel(), grad.shape[-1]
        return grad.new_empty(shape, dtype=parse_float_type(self.out_type))

    def saved(self, wanted: set[str]) -> list[str]:
        return ["rows", "cols", "weight", *GATE_DIMS, *(["grad"] if "weight" in wanted else [])]

    def backward(self, wanted: set[str], outer: Tensor) -> Derivatives:
        *leading, num_rows, width = self.grad.shape
        gate, grads = Gate.of(self).detach(), {}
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
            grads["grad"] = gated_sum(
                zeros, edges, self.grad.dtype, Message(self.weight, outer), gate
            )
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
class WeightGrad(Operator):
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
        dtypes = [each.dtype for each in (self.grad, self.x, self.attr) if each is not None]
        dtype = accumulator(*dtypes, *Gate.of(self).dtypes())
        return self.grad.new_empty((*self.grad.shape[:-2], self.rows.numel()), dtype=dtype)

    def saved(self, wanted: set[str]) -> Collection[str]:
        return self.names

    def backward(self, wanted: set[str], outer: Tensor) -> Derivatives:
        grad, rows, cols, x, attr = self.grad, self.rows, self.cols, self.x, self.attr
        gate, grads = Gate.of(self).detach(), {}
        if "grad" in wanted:
            edges = edges_along(cols, rows, x.shape[-2], grad.shape[-2])
            every = x.expand(*grad.shape[:-2], *x.shape[-2:])
            grads["grad"] = gated_sum(every, edges, grad.dtype, Message(outer, attr), gate)
        if "x" in wanted:
            edges = edges_along(rows, cols, grad.shape[-2], x.shape[-2])
            grads["x"] = gated_sum(grad, edges, x.dtype, Message(outer), gate.reversed())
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
