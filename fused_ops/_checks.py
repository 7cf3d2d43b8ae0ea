"""Argument checks shared by the public functions and by the fake and GPU kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# The inner operators take a dtype by name: AOTInductor in torch 2.11 garbles a ScalarType.
TYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in FLOATS}
_NAMED_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
INDICES = (torch.int64, torch.int32)
_LIMIT = 2**31 - 1


def check_tensor(name: str, value: Any, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided:
        raise ValueError(f"{name} must be a dense tensor, got layout {value.layout}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but x is on {device}")


def check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise ValueError(f"{name} must be float64, float32, bfloat16 or float16, got {dtype}")


def parse_float_type(name: str) -> torch.dtype:
    if name not in _NAMED_TYPES:
        raise ValueError(f"out_type must be float64, float32, bfloat16 or float16, got {name}")
    return _NAMED_TYPES[name]


def check_floats(name: str, value: Any, device: torch.device | None = None) -> None:
    check_tensor(name, value, device)
    check_float_dtype(name, value.dtype)


def check_features(name: str, value: Any, device: torch.device | None = None) -> None:
    check_floats(name, value, device)
    if value.dim() < 2:
        raise ValueError(f"{name} must have shape [N, F] or [..., N, F], got {list(value.shape)}")


def check_operand(name: str, value: Any, x: Tensor, shape: Sequence[int]) -> None:
    """`value` is absent, or floats of `shape`, with or without the leading dimensions of `x`."""
    if value is None:
        return
    check_floats(name, value, x.device)
    expected = tuple(shape) if value.dim() <= len(shape) else (*x.shape[:-2], *shape)
    if value.dim() != len(expected) or _differ(value.shape, expected):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")


def _differ(shape: Sequence[int], expected: Sequence[int]) -> bool:
    if not torch.compiler.is_compiling():
        return shape != expected
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    # Sizes that depend on data are left to the kernel's own check.
    return any(guard_or_false(a != b) for a, b in zip(shape, expected, strict=True))


def check_eps(eps: Any, x: Tensor) -> None:
    check_floats("eps", eps, x.device)
    if eps.numel() != 1:
        raise ValueError(f"eps must have one element, got shape {list(eps.shape)}")


def check_index(name: str, index: Tensor, x: Tensor, count: int) -> None:
    check_tensor(name, index, x.device)
    if index.dtype not in INDICES:
        raise ValueError(f"{name} must be int64 or int32")
    if index.dim() != 1 or index.shape[0] != count:
        raise ValueError(f"{name} must have one entry per edge")


def check_edge_index(edge_index: Any, device: torch.device | None = None) -> None:
    check_tensor("edge_index", edge_index, device)
    if edge_index.dtype not in INDICES:
        raise ValueError(f"edge_index must be int64 or int32, got {edge_index.dtype}")
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        pairs = edge_index.dim() == 2 and edge_index.shape[1] == 2
        mend = "; pass `edge_index.t()`" if pairs else ""
        raise ValueError(f"edge_index must have shape [2, E], got {list(edge_index.shape)}{mend}")


def is_count(value: Any) -> bool:
    if isinstance(value, (int, torch.SymInt)):
        return True
    return hasattr(value, "__index__") and not (isinstance(value, Tensor) and value.dim())


def check_limit(count: int | torch.SymInt, what: str) -> None:
    # A guard on a symbolic count would cap an exported dimension; the kernel checks it instead.
    if isinstance(count, int) and not 0 <= count <= _LIMIT:
        raise ValueError(f"the number of {what} must be in [0, 2^31 - 1], got {count}")
