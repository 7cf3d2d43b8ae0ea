"""Builds the padded form of a list of calls, in which padding never shows.

Along a `Dim`, the first `count` entries are live and the rest are padding. Two things stay true:
no live entry depends on padding, so padding's gradient is zero; and padding is finite wherever the
first live entry is, so that this zero spoils no sum. Most functions keep both by themselves. Before
the others, `rules` resets the padding to what that function ignores.
"""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from fused_ops.ops.sort_edges import SortEdges
from fused_ops.replay.trace import (
    Call,
    Dim,
    Formula,
    Function,
    Line,
    Modes,
    Trace,
    Value,
    values_in,
)

SPARE = 2  # entries of padding that every dim has, for padded edges to join


class Padder:
    """In the calls that it makes, a `Dim` as a number stands for the padded size."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.calls = trace, list[Call]()
        self.counts: dict[Dim, Value] = {}  # on the device
        self.least: dict[Dim, int] = {}  # counts under which the calls would mean something else
        self.modes, self.line = Modes(True, None), Line("", 0)
        self._made: dict[str, Call] = {}

    def append(self, call: Call) -> None:
        self.calls.append(call)
        if written := {it.memory for it in call.writes}:
            self._made = {
                key: it
                for key, it in self._made.items()
                if written.isdisjoint(value.memory for value in it.operands())
            }

    def emit(self, like: Value, function: Function, *args: object) -> Value:
        """A call of our own, made once however often it is asked for."""
        call = Call(function.__name__.strip("_"), function, args, {}, (), (), self.modes, self.line)
        key, is_shared = repr(call), not any(it.dtype.is_floating_point for it in values_in(args))
        if not (is_shared and key in self._made):
            self._made[key] = call = call._replace(results=(self.trace.new_value(like),))
            self.calls.append(call)
        return self._made[key].results[0]

    def count(self, size: object) -> object:
        """The number of live entries, or a formula in such numbers: a tensor unless it is fixed."""
        scalar = Value(-1, (), torch.int64, self.trace.device, False, -1)
        if isinstance(size, Formula):
            return self.emit(scalar, size.function, *map(self.count, size.operands))
        if isinstance(size, Dim) and size not in self.counts:
            self.counts[size] = self.trace.new_value(scalar)
        return self.counts[size] if isinstance(size, Dim) else size

    def require(self, size: Dim, least: int) -> None:
        self.least[size] = max(self.least.get(size, 0), least)

    def is_padding(self, value: Value, axis: int) -> Value:
        like, size = dataclasses.replace(value, dtype=torch.bool), value.shape[axis]
        return self.emit(like, _is_padding, self.count(size), size)

    def filled(self, value: Value, fill: object, axes: Iterable[int] | None = None) -> Value:
        for axis in value.padded_axes() if axes is None else axes:
            value = self.emit(value, _filled, value, self.is_padding(value, axis), axis, fill)
        return value

    def like_first(self, value: Value) -> Value:
        """Padding repeats the first entry, for functions that may not be finite everywhere."""
        for axis in value.padded_axes():
            value = self.emit(value, _like_first, value, self.is_padding(value, axis), axis)
        return value

    def confined(self, index: Value, size: int | Dim, wraps: bool = False) -> Value:
        """For entries of a dimension of `size`, whose padding a bad index must not reach."""
        if not isinstance(size, Dim):
            return index
        return self.emit(index, _confined, index, self.count(size), size, wraps)

    def gathering(self, index: Value, size: int | Dim, wraps: bool = False) -> Value:
        return self.like_first(self.confined(index, size, wraps))

    def edges(self, edge_index: Value, sources: int | Dim, targets: int | Dim) -> Value:
        """If the edges are padded, both kinds of node must be."""
        if not (isinstance(sources, Dim) or isinstance(targets, Dim)):
            return edge_index
        padding = self.is_padding(edge_index, 1) if edge_index.padded_axes() else None
        ends = (self.count(sources), sources), (self.count(targets), targets)
        return self.emit(edge_index, _padded_edges, edge_index, padding, *ends)

    def sort(
        self, edge_index: Value, rows: object, cols: object, transposed: bool, ids: bool
    ) -> Value:
        return self.emit(edge_index, _sort_edges, edge_index, rows, cols, transposed, ids)


def _is_padding(count: Tensor, size: int) -> Tensor:
    return torch.arange(size, device=count.device) >= count


def _along(mask: Tensor, like: Tensor, axis: int) -> Tensor:
    return mask.view(-1, *[1] * (like.dim() - axis - 1))


def _unexpanded(index: Tensor) -> Tensor:
    """A gather's or a scatter's index is mostly one column, repeated by strides."""
    if index.is_floating_point():
        return index
    return index[tuple(slice(None if stride else 1) for stride in index.stride())]


def _filled(x: Tensor, padding: Tensor, axis: int, fill: float) -> Tensor:
    return _unexpanded(x).masked_fill(_along(padding, x, axis), fill).expand(x.shape)


def _like_first(x: Tensor, padding: Tensor, axis: int) -> Tensor:
    given = _unexpanded(x)
    first = given.detach().narrow(axis, 0, 1)
    return torch.where(_along(padding, x, axis), first, given).expand(x.shape)


def _confined(index: Tensor, count: Tensor | int, size: int, wraps: bool = False) -> Tensor:
    """An index past the live entries is sent past the padding too, for the kernel to report."""
    given = _unexpanded(index)
    given = torch.where(given < 0, given + count, given) if wraps else given
    is_bad = (given >= count) | (given < 0) if wraps else given >= count
    return given.masked_fill(is_bad, size).expand(index.shape)


def _padded_edges(
    edge_index: Tensor,
    padding: Tensor | None,
    sources: tuple[Tensor, int],
    targets: tuple[Tensor, int],
) -> Tensor:
    """They lead from one half of the padded nodes to the other: no hubs, and no sums of sums."""
    (count, size), (targets_count, targets_size) = sources, targets
    if count is targets_count:
        edges = _confined(edge_index, count, size)
    else:
        edges = torch.stack(
            [_confined(it, *end) for it, end in zip(edge_index, (sources, targets), strict=True)]
        )
    if padding is None:
        return edges
    turn = torch.arange(len(padding), device=padding.device, dtype=edges.dtype)
    first = turn % ((size - count) // 2)
    last = first if count is targets_count else turn % ((targets_size - targets_count) // 2)
    return torch.where(padding, torch.stack((count + first, targets_size - 1 - last)), edges)


def _sort_edges(edge_index: Tensor, rows: int, cols: int, transposed: bool, ids: bool) -> Tensor:
    return SortEdges(edge_index, rows, cols, transposed, ids, False).run()
