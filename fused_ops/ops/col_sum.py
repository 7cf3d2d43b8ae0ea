"""`col_sum`: the sum over the first dimension, in two passes."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._checks import FLOATS, check_tensor
from fused_ops._library import triton_module
from fused_ops.ops._register import (
    Derivatives,
    library,
    register_derivatives,
    register_kernels,
)

_op = torch.ops.fused_ops.col_sum.default
_DTYPES = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_CAST_FIRST = (torch.uint16, torch.uint32, torch.uint64)


def col_sum(x: Tensor, ks: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """`x.sum(0, dtype=dtype)`, with the same bits on every run.

    Args:
        x: `[rows, ...]`, with any strides.
        ks: the rows in each chunk of the first pass; by default chosen from the shape and device.
        dtype: what the elements are cast to and the result is; by default that of `x`, or int64.
    """
    check_tensor("x", x)
    return _call(x, ks, dtype)


class ColSum(NamedTuple):
    x: Tensor
    ks: int | None = None
    dtype: torch.dtype | None = None

    @property
    def result_dtype(self) -> torch.dtype:
        return self.dtype or (self.x.dtype if self.x.dtype.is_floating_point else torch.int64)


def _allocate(args: ColSum) -> Tensor:
    x, ks, _ = args
    if x.dim() < 1:
        raise ValueError("x must have at least one dimension")
    if isinstance(ks, int) and ks < 1:
        raise ValueError(f"ks must be at least 1, got {ks}")
    if args.dtype is not None and _torch.garbles_dtypes():
        raise ValueError(
            "AOTInductor cannot pass col_sum a dtype before torch 2.12; cast x instead"
        )
    dtype = args.result_dtype
    if x.dtype not in _DTYPES and x.dtype not in _CAST_FIRST:
        raise ValueError("x must be float64, float32, bfloat16, float16, an integer or bool")
    if dtype not in _DTYPES:
        raise ValueError(
            "dtype must be float64, float32, bfloat16, float16, a signed integer, uint8 or bool"
        )
    return x.new_empty(size=x.shape[1:], dtype=dtype)


def _launch(args: ColSum, out: Tensor) -> None:
    x, dtype = args.x, out.dtype
    if x.shape[0] == 0:
        out.zero_()
        return
    floating = dtype.is_floating_point
    # torch.sum casts each element to `dtype` first. Where that is exact the loads do it.
    if x.dtype is not dtype:
        widens = dtype.itemsize > x.dtype.itemsize and (floating or dtype is torch.int64)
        if not widens or floating != x.dtype.is_floating_point or x.dtype in _CAST_FIRST:
            x = x.to(dtype)
    if x.dtype is torch.bool:
        x = x.view(torch.uint8)
    sums = out if floating or dtype is torch.int64 else torch.empty_like(out, dtype=torch.int64)
    triton_module("col_sum").col_sum(x, args.ks, sums)
    if sums is not out:
        out.copy_(sums)


def _backward(args: ColSum, wanted: set[str], grad: Tensor) -> Derivatives:
    return {"x": grad.to(args.x.dtype).expand(args.x.shape)}


def _jvp(args: ColSum, tangents: Derivatives) -> Tensor | None:
    return _op(tangents["x"], args.ks, args.dtype) if args.result_dtype.is_floating_point else None


def _batch(_: object, dims: tuple[int, ...], x: Tensor, *rest: object) -> tuple[Tensor, int]:
    if x.dim() < 2:
        raise ValueError("x must have at least one dimension")
    return _op(x.movedim(dims[0], 1), *rest), 0


def _autocast(x: Tensor, ks: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """CUDA autocast gives `torch.sum` a float32 result."""
    with torch.autocast("cuda", enabled=False):
        half = x.dtype in (torch.bfloat16, torch.float16)
        return _op(x, ks, torch.float32 if half and dtype is None else dtype)


register_kernels(_op, ColSum, _allocate, _launch)
_call = register_derivatives(_op, ColSum, lambda *_: (), _backward, _jvp)
torch.library.register_vmap(_op, _batch, lib=library)
library.impl(_op, _autocast, "AutocastCUDA")
