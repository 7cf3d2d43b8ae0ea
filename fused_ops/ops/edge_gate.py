"""`edge_gate`: `out[e] = x[index[e]]`, or 0 where `gate_x[gate_index[e]] + gate_attr[e] <= 0`.

The last `summed_dims` leading dimensions are summed away. It gives the gradient of edge features.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from fused_ops._checks import check_features, check_index, check_operand, parse_float_type, require
from fused_ops._library import triton_module
from fused_ops._torch import Results
from fused_ops.ops.aggregate import sum_along, zero_features
from fused_ops.ops.operator import Derivatives, Operator, Sharding
from fused_ops.ops.register import register


@register(torch.ops.fused_ops.edge_gate.default)
class EdgeGate(Operator):
    x: Tensor
    index: Tensor
    gate_x: Tensor | None
    gate_index: Tensor | None
    gate_attr: Tensor | None
    summed_dims: int
    out_type: str

    def allocate(self) -> Tensor:
        x, gate_x, num_edges = self.x, self.gate_x, self.index.numel()
        require(check_features("x", x) or check_index("index", self.index, x, num_edges))
        dtype, width = parse_float_type(self.out_type), x.shape[-1]
        if len({gate_x is None, self.gate_index is None, self.gate_attr is None}) > 1:
            raise ValueError("gate_x, gate_index and gate_attr go together")
        if not 0 <= self.summed_dims <= x.dim() - 2:
            raise ValueError("summed_dims must count leading dimensions of x")
        if gate_x is not None and self.gate_index is not None:
            require(
                check_features("gate_x", gate_x)
                or check_index("gate_index", self.gate_index, x, num_edges)
                or check_operand("gate_x", gate_x, x, (gate_x.shape[-2], width))
                or check_operand("gate_attr", self.gate_attr, x, (num_edges, width))
            )
        return x.new_empty(size=(*x.shape[: -2 - self.summed_dims], num_edges, width), dtype=dtype)

    def launch(self, out: Tensor) -> None:
        gate = self.gate_x, self.gate_index, self.gate_attr
        triton_module("edge_gate").edge_gate(self.x, self.index, *gate, out)

    def saved(self, wanted: set[str]) -> list[str]:
        return ["index", "gate_x", "gate_index", "gate_attr"] if "x" in wanted else []

    def backward(self, wanted: set[str], grad: Tensor) -> Derivatives:
        if "x" not in wanted:
            return {}
        *leading, num_rows, width = self.x.shape
        num_cols = num_rows if self.gate_x is None else self.gate_x.shape[-2]
        if grad.dim() > 2:
            grad = grad.reshape(*grad.shape[:-2], *[1] * self.summed_dims, *grad.shape[-2:])
            grad = grad.expand(*leading, *grad.shape[-2:])
        zeros = zero_features(grad, (*leading, num_cols, width))
        cols = self.index if self.gate_index is None else self.gate_index
        plain = sum_along(zeros, cols, self.index, num_rows, self.x.dtype)
        return {"x": plain.replace(attr=grad, gate_x=self.gate_x, gate_attr=self.gate_attr).run()}

    def jvp(self, tangents: Derivatives) -> Tensor:
        return self.replace(x=tangents["x"] if "x" in tangents else torch.zeros_like(self.x)).run()

    def batch(self, size: int, batched: Collection[str]) -> Results:
        trailing = {"x": 2, "gate_x": 2, "gate_attr": 2}
        return self.batch_as_leading(size, batched, trailing, "gate_attr")

    def shardings(self) -> list[Sharding]:
        return self.by_feature(self.x.ndim - 1 - self.summed_dims, "x", "gate_x", "gate_attr")
