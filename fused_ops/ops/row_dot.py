"""`row_dot`: `out[..., e] = a[..., a_index[e], :] . b[..., b_index[e], :]`, in float32 or float64.

Without indices the rows pair up in order. It gives the gradient of eps.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from fused_ops._checks import check_features, check_index, check_operand, require
from fused_ops._library import triton_module
from fused_ops._torch import Results
from fused_ops.ops.gate import NO_GATE
from fused_ops.ops.neighbours import edges_along, gated_sum
from fused_ops.ops.operator import Derivatives, Operator, Sharding, accumulator
from fused_ops.ops.register import register


@register(torch.ops.fused_ops.row_dot.default)
class RowDot(Operator):
    a: Tensor
    b: Tensor
    a_index: Tensor | None
    b_index: Tensor | None

    def allocate(self) -> Tensor:
        a, b, a_index, b_index = self.a, self.b, self.a_index, self.b_index
        require(check_features("a", a) or check_features("b", b))
        if (a_index is None) != (b_index is None):
            raise ValueError("a_index and b_index go together")
        pairs = b_rows = a.shape[-2]
        if a_index is not None and b_index is not None:
            pairs, b_rows = a_index.numel(), b.shape[-2]
            require(check_index("a_index", a_index, a, pairs))
            require(check_index("b_index", b_index, a, pairs))
        require(check_operand("b", b, a, (b_rows, a.shape[-1])))
        return a.new_empty(size=(*a.shape[:-2], pairs), dtype=accumulator(a.dtype, b.dtype))

    def launch(self, out: Tensor) -> None:
        triton_module("row_dot").row_dot(self.a, self.b, self.a_index, self.b_index, out)

    def saved(self, wanted: set[str]) -> list[str]:
        return ["a_index", "b_index", *("b" if name == "a" else "a" for name in wanted)]

    def backward(self, wanted: set[str], grad: Tensor) -> Derivatives:
        sides = {"a": (self.a, self.a_index), "b": (self.b, self.b_index)}
        grads = {}
        for name in sorted(wanted):
            (own, rows), (other, cols) = sides[name], sides["b" if name == "a" else "a"]
            if rows is None or cols is None:
                grads[name] = (grad.unsqueeze(-1) * other).to(own.dtype)
                continue
            other = other.expand(*grad.shape[:-1], *other.shape[-2:])
            edges = edges_along(cols, rows, other.shape[-2], own.shape[-2])
            grads[name] = gated_sum(other, edges, own.dtype, grad, None, NO_GATE)
        return grads

    def jvp(self, tangents: Derivatives) -> Tensor:
        first, *rest = (self.replace(**{name: it}).run() for name, it in tangents.items())
        return sum(rest, first)

    def batch(self, size: int, batched: Collection[str]) -> Results:
        return self.batch_as_leading(size, batched, {"a": 2, "b": 2})

    def shardings(self) -> list[Sharding]:
        return self.by_feature("partial", "a", "b")
