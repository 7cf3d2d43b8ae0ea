"""`col_sum`: the sum over the first dimension, in two passes."""

from collections.abc import Collection

import torch
from torch import Tensor

from fused_ops._checks import check_tensor, require
from fused_ops._torch import tracers
from fused_ops.ops.operator import Derivatives, Operator, Sharding, accumulator
from fused_ops.ops.register import library, register
from fused_ops.ops.traceable import traceable


@traceable
def col_sum(x: Tensor, ks: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Computes `x.sum(0, dtype=dtype)`, with the same bits on every run.

    Args:
        x: `[rows, ...]`, with any strides.
        ks: the rows in each chunk of the first pass; by default chosen from the shape and device.
            It is not a dimension: `col_sum(x, 1)` still sums over the first.
        dtype: what the elements are cast to and the result is; by default that of `x`, or int64.
    """
    require(check_tensor("x", x))
    return ColSum.call(x, ks, dtype)  # type: ignore[return-value]


@register(torch.ops.fused_ops.col_sum.default)
class ColSum(Operator):
    x: Tensor
    ks: int | None = None
    dtype: torch.dtype | None = None

    def allocate(self) -> Tensor:
        if self.dtype is not None and tracers.garbles_dtypes():
            raise ValueError(
                "AOTInductor cannot pass col_sum a dtype before torch 2.12; cast x instead"
            )
        return self.x.new_empty(self.x.shape[1:], dtype=self._result_dtype())

    def decompose(self) -> Tensor:
        dtype = self._result_dtype()
        exact = accumulator(dtype) if dtype.is_floating_point else torch.int64
        return self.x.to(dtype).sum(0, dtype=exact).to(dtype)

    def backward(self, wanted: set[str], grad: Tensor) -> Derivatives:
        return {"x": grad.to(self.x.dtype).expand(self.x.shape)}

    def jvp(self, tangents: Derivatives) -> Tensor | None:
        floating = self._result_dtype().is_floating_point
        return self.replace(x=tangents["x"]).run() if floating else None

    def batch(self, size: int, batched: Collection[str]) -> Tensor:
        if self.x.dim() < 2:
            raise ValueError("x must have at least one dimension")
        return self.replace(x=self.x.transpose(0, 1)).run()

    def shardings(self) -> list[Sharding]:
        ways = [Sharding([dim - 1], {"x": dim}) for dim in range(1, self.x.ndim)]
        if self.dtype is not torch.bool:
            ways.append(Sharding(["partial"], {"x": 0}))
        return [*ways, Sharding(["partial"], {"x": "partial"})] if self.dtype is None else ways

    def _result_dtype(self) -> torch.dtype:
        return self.dtype or (self.x.dtype if self.x.dtype.is_floating_point else torch.int64)


def _autocast(x: Tensor, ks: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Sums into float32 under CUDA's autocast, as `torch.sum` does."""
    with torch.autocast("cuda", enabled=False):
        half = x.dtype in (torch.bfloat16, torch.float16)
        return ColSum.op(x, ks, torch.float32 if half and dtype is None else dtype)


library.impl(ColSum.op, _autocast, "AutocastCUDA")
