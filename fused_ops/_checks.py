"""Argument checks. Each returns a `Refusal` or None: callers raise it, or run stock code."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# The inner operators take a dtype by name: AOTInductor in torch 2.11 garbles a ScalarType.
TYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in FLOATS}
_NAMED_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
INDICES = (torch.int64, torch.int32)
_LIMIT = 2**31 - 1


class Refusal(NamedTuple):
    """Why a call cannot be served, and the error that says so to a direct caller."""

    reason: str
    error: type[Exception] = ValueError


def require(refusal: Refusal | None) -> None:
    if refusal is not None:
        raise refusal.error(refusal.reason)


def check_tensor(name: str, value: object, device: torch.device | None = None) -> Refusal | None:
    if not isinstance(value, Tensor):
        return Refusal(f"{name} must be a tensor, got {type(value).__name__}", TypeError)
    if value.layout is not torch.strided:
        return Refusal(f"{name} must be a dense tensor, got layout {value.layout}")
    if device is not None and value.device != device:
        return Refusal(f"{name} is on {value.device}, but x is on {device}")
    return None


def check_float_dtype(name: str, dtype: object) -> Refusal | None:
    if dtype not in FLOATS:
        return Refusal(f"{name} must be float64, float32, bfloat16 or float16, got {dtype}")
    return None


def parse_float_type(name: str) -> torch.dtype:
    if name not in _NAMED_TYPES:
        require(check_float_dtype("out_type", name))
    return _NAMED_TYPES[name]


def check_floats(name: str, value: Tensor, device: torch.device | None = None) -> Refusal | None:
    refusal = check_tensor(name, value, device)
    return refusal if refusal or value.dtype in FLOATS else check_float_dtype(name, value.dtype)


def check_features(name: str, value: Tensor, device: torch.device | None = None) -> Refusal | None:
    refusal = check_tensor(name, value, device)
    if refusal is not None or value.dtype not in FLOATS:
        return refusal or check_float_dtype(name, value.dtype)
    if value.ndim < 2:
        return Refusal(f"{name} must have shape [N, F] or [..., N, F], got {list(value.shape)}")
    return None


def check_operand(
    name: str, value: Tensor | None, x: Tensor, shape: Sequence[int]
) -> Refusal | None:
    """Checks that `value` is None, or floats of `shape`, perhaps with the leading dims of `x`."""
    if value is None:
        return None
    return check_floats(name, value, x.device) or check_shape(name, value.shape, x, shape)


def check_shape(name: str, given: Sequence[int], x: Tensor, shape: Sequence[int]) -> Refusal | None:
    expected = tuple(shape) if len(given) <= len(shape) else (*x.shape[:-2], *shape)
    if len(given) != len(expected) or differ(given, expected):
        return Refusal(f"{name} must have shape {list(shape)}, got {list(given)}")
    return None


def differ(shape: Sequence[int], expected: Sequence[int]) -> bool:
    if not torch.compiler.is_compiling():
        return shape != expected
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    # Sizes that depend on data are left to the kernel's own check.
    return any(guard_or_false(a != b) for a, b in zip(shape, expected, strict=True))


def check_indices(name: str, index: Tensor, device: torch.device | None = None) -> Refusal | None:
    refusal = check_tensor(name, index, device)
    if refusal is None and index.dtype not in INDICES:
        return Refusal(f"{name} must be int64 or int32, got {index.dtype}")
    return refusal


def check_edge_index(edge_index: Tensor, device: torch.device | None = None) -> Refusal | None:
    return check_indices("edge_index", edge_index, device) or check_edge_shape(edge_index.shape)


def check_edge_shape(shape: Sequence[int]) -> Refusal | None:
    if len(shape) != 2 or shape[0] != 2:
        mend = "; pass `edge_index.t()`" if len(shape) == 2 and shape[1] == 2 else ""
        return Refusal(f"edge_index must have shape [2, E], got {list(shape)}{mend}")
    return check_limit(shape[1], "edges")


def is_count(value: object) -> bool:
    if isinstance(value, (int, torch.SymInt)):
        return True
    return hasattr(value, "__index__") and not (isinstance(value, Tensor) and value.dim())


def check_live_rows(live_rows: Tensor | None, device: torch.device) -> Refusal | None:
    if live_rows is None:
        return None
    refusal = check_tensor("live_rows", live_rows, device)
    if refusal is None and (live_rows.dtype not in INDICES or live_rows.numel() != 1):
        return Refusal("live_rows must be one int64 or int32")
    return refusal


def check_limit(count: int | torch.SymInt, what: str) -> Refusal | None:
    # A guard on a symbolic count would cap an exported dimension; the kernel checks it instead.
    if (
        isinstance(count, int)
        and not torch.compiler.is_dynamo_compiling()
        and not 0 <= count <= _LIMIT
    ):
        return Refusal(f"the number of {what} must be in [0, 2^31 - 1], got {count}")
    return None
