"""`row_dot`: `out[..., n] = a[..., n, :] . b[..., n, :]`, for the gradient of eps."""

from collections.abc import Collection

import torch
from torch import Tensor

from fused_ops._torch import Results
from fused_ops.ops.operator import Derivatives, Operator, Sharding, accumulator
from fused_ops.ops.register import register

_OTHER = {"a": "b", "b": "a"}


@register(torch.ops.fused_ops.row_dot.default)
class RowDot(Operator):
    a: Tensor
    b: Tensor

    def allocate(self) -> Tensor:
        return self.a.new_empty(self.a.shape[:-1], dtype=accumulator(self.a.dtype, self.b.dtype))

    def saved(self, wanted: set[str]) -> list[str]:
        return [_OTHER[name] for name in wanted]

    def backward(self, wanted: set[str], grad: Tensor) -> Derivatives:
        products = {
            name: grad.unsqueeze(-1) * getattr(self, _OTHER[name]) for name in sorted(wanted)
        }
        return {name: product.to(getattr(self, name).dtype) for name, product in products.items()}

    def jvp(self, tangents: Derivatives) -> Tensor:
        first, *rest = (self.replace(**{name: tangent}).run() for name, tangent in tangents.items())
        return sum(rest, first)

    def batch(self, size: int, batched: Collection[str]) -> Results:
        return self.batch_as_leading(size, batched, {"a": 2, "b": 2})

    def shardings(self) -> list[Sharding]:
        return self.by_feature("partial", "a", "b")
