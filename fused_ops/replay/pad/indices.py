"""Prepares indices: padded ones lead to padded rows, and a bad live one stays an error."""

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops.replay.pad.masks import along
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.sizes import SPARE, Size
from fused_ops.replay.trace import Call, Dim, Value


def into(
    padder: Padder, index: Value, size: Size, wraps: bool = False, extended: bool = False
) -> Value:
    """Returns `index` for an axis of `size`. If that has no padding, padded indices lead to row 0.

    `wraps` says that negative indices count from the end, and `extended` that the axis has been
    through `with_spare_rows`.
    """
    if not (index.padded_axes() or isinstance(size, Dim)):
        return index
    if (view := padder.view_of(index)) is not None:
        return _as_a_view(padder, view, index, size, wraps, extended)
    wraps &= padder.checked_edges.get(index) != size  # a negative one is an error anyway
    has_spare_rows = extended or isinstance(size, Dim)
    capacity = size if isinstance(size, Dim) else size + SPARE
    if has_spare_rows:
        limits = padder.count(size), capacity
        index = padder.shared(padder.like(index), _confine, index, *limits, wraps)
    for axis in index.padded_axes():
        length, rows = index.shape[axis], padder.scalar(0, torch.int64)
        if has_spare_rows:
            rows = padder.shared(padder.integers(length), _spare, padder.positions(length), *limits)
        padding = padder.is_padding(length)
        index = padder.shared(padder.like(index), _redirect, index, padding, axis, rows)
    return index


def _as_a_view(
    padder: Padder, view: Call, index: Value, size: Size, wraps: bool, extended: bool
) -> Value:
    """Prepares the indices of which `index` is a view, so that all their views share the work."""
    source, like = into(padder, view.tensor(), size, wraps, extended), padder.like(index)
    if view.name in ("getitem", "unbind"):
        row = int(view.args[1] == (1,)) if view.name == "getitem" else view.results.index(index)
        return padder.shared(like, Tensor.select, source, 0, row)
    method = Tensor.reshape if view.name in ("view", "reshape", "unsqueeze") else Tensor.expand
    return padder.shared(like, method, source, index.shape)


def confined(padder: Padder, index: Value, size: Size) -> Value:
    """Does as `into`, for an operator that never reads the padding of `index`."""
    if not isinstance(size, Dim):
        return index
    return padder.shared(padder.like(index), _confine, index, padder.count(size), size, False)


def with_spare_rows(padder: Padder, x: Value, axis: int) -> Value:
    """Returns `x` with rows of zeros after those that it has along `axis`, unless it is padded."""
    if isinstance(size := x.shape[axis], Dim):
        return x
    shape = [*x.shape]
    shape[axis] = size + SPARE
    return padder.call(padder.like(x, tuple(shape)), _add_spare_rows, x, axis % len(shape))


def _confine(index: Tensor, count: Tensor | int, capacity: int, wraps: bool) -> Tensor:
    """Moves an index that is past the live rows past the padding too, for the kernel to report."""
    moved = index.add(index >= count, alpha=capacity)
    return moved + (index < 0) * (count - capacity) if wraps else moved


def _spare(positions: Tensor, count: Tensor | int, capacity: int) -> Tensor:
    """Takes the padded rows in turn, so that none becomes a hub."""
    return count + positions % (capacity - count)


def _redirect(index: Tensor, padding: Tensor, axis: int, rows: Tensor) -> Tensor:
    return torch.where(along(padding, index, axis), along(rows, index, axis), index)


def _add_spare_rows(x: Tensor, axis: int) -> Tensor:
    return functional.pad(x, (0, 0) * (x.dim() - axis - 1) + (0, SPARE))
