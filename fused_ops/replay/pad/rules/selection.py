"""The rules that make sizes on the device: selecting by a mask, and concatenating rows.

Both are a gather that brings the live entries to the front, in their order.
"""

import itertools

import torch
from torch import Tensor

from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules.pointwise import append_pointwise
from fused_ops.replay.pad.rules.table import axis_of, dim_of, mixes_rows, rule
from fused_ops.replay.pad.sizes import Size, terms_of
from fused_ops.replay.trace import Call, Dim, Selected, Value, values_in


def selected_positions(padder: Padder, call: Call, mask: Value, size: Size) -> Value:
    """Returns where the flattened `mask` is true, and then its last position for the padding."""
    if not isinstance(size, Dim) or 0 in mask.shape:
        raise call.no_rule()
    totals = padder.shared(padder.integers(), _running_totals, padder.filled(mask, False))
    if isinstance(size, Selected):
        padder.selected_counts.setdefault(size, padder.shared(padder.integers(), _last, totals))
    return padder.shared(padder.integers(size), _true_positions, totals, padder.positions(size))


def ranks_in(padder: Padder, call: Call, mask: Value, rows: Size) -> Value:
    """Returns the rank of each true entry of `mask`, which must have `rows` of them.

    A false entry gets some rank that is less than the capacity of `rows`.
    """
    totals = padder.shared(padder.integers(), _running_totals, padder.filled(mask, False))
    count = padder.shared(padder.integers(), _last, totals)
    if count is not padder.count(rows):
        padder.check(call, torch.eq, count, padder.count(rows), "needs a row for each true entry")
    return padder.shared(padder.integers(*mask.shape), _ranks, totals, mask.shape, rows)


def _ranks(totals: Tensor, shape: tuple[int, ...], capacity: int) -> Tensor:
    return (totals - 1).clamp(0, capacity - 1).view(shape)


def _running_totals(mask: Tensor) -> Tensor:
    return (mask if mask.dtype is torch.bool else mask != 0).flatten().cumsum(0)


def _last(totals: Tensor) -> Tensor:
    return totals[-1]


def _true_positions(totals: Tensor, ranks: Tensor) -> Tensor:
    return torch.searchsorted(totals[:-1], ranks, right=True)


def append_selection(padder: Padder, call: Call, x: Value, mask: Value, axis: int) -> None:
    """Appends `x[:, ..., mask]`, with the mask from `axis` on, as the result of `call`."""
    if x.shape[axis:][: len(mask.shape)] != mask.shape or not mask.shape:
        raise mixes_rows(call)
    positions = selected_positions(padder, call, mask, call.results[0].shape[axis])
    call = call.becomes(_select, x, axis, len(mask.shape), positions)
    # The last position is padding, unless the mask has none.
    return padder.append(call) if mask.padded_axes() else padder.masking_gradients(call)


def _select(x: Tensor, axis: int, axes: int, positions: Tensor) -> Tensor:
    return x.flatten(axis, axis + axes - 1).index_select(axis, positions)


@rule("masked_select")
def _masked_select(padder: Padder, call: Call) -> None:
    x, mask = call.tensor(), call.tensor(1, "mask")
    if x.shape != mask.shape:
        raise call.no_rule()
    append_selection(padder, call, x, mask, 0)


@rule("nonzero argwhere where", takes_sizes=True)
def _nonzero(padder: Padder, call: Call) -> None:
    if call.name == "where" and len(call.args) + len(call.kwargs) > 1:
        return append_pointwise(padder, call)
    mask, first = call.operands()[0], call.results[0]
    positions = selected_positions(padder, call, mask, first.shape[0])
    return padder.append(call.becomes(_unravel, positions, mask.shape, len(first.shape) == 1))


def _unravel(positions: Tensor, shape: tuple[int, ...], as_tuple: bool) -> object:
    columns = []
    for size in shape[:0:-1]:
        columns.append(positions % size)
        positions = positions // size
    indices = torch.stack([positions, *columns[::-1]], 1)
    return indices.unbind(1) if as_tuple else indices


@rule("cat concat concatenate")
def _concatenate(padder: Padder, call: Call) -> None:
    """Joins the padded parts, and then closes the gaps between their live entries."""
    parts, (result,) = values_in(call.get(0, "tensors")), call.results
    axis = axis_of(call, result, dim_of(call, 1, 0))
    sizes = [part.shape[axis] for part in parts if len(part.shape) == len(result.shape)]
    sizes = [size for size in sizes if size != 0]
    if not any(isinstance(size, Dim) for size in sizes[:-1]):
        return padder.append(call)  # the live entries come first as it is
    if terms_of(*sizes, less=(joined := result.shape[axis])):
        raise mixes_rows(call)
    with_gaps = padder.like(result)
    padder.append(call._replace(results=(with_gaps,)))
    counts = [padder.count(size) for size in sizes]
    how = padder.positions(joined), counts[:-1], sizes
    positions = padder.shared(padder.integers(joined), _joined_positions, *how)
    call = call.becomes(Tensor.index_select, with_gaps, axis, positions)
    # The last position is padding, unless the last part has none.
    return padder.append(call) if isinstance(sizes[-1], Dim) else padder.masking_gradients(call)


def _joined_positions(ranks: Tensor, counts: list[Tensor | int], capacities: list[int]) -> Tensor:
    """Skips the padding after each part but the last."""
    positions = ranks
    for end, count, capacity in zip(itertools.accumulate(counts), counts, capacities, strict=False):
        if isinstance(count, Tensor):
            positions = positions.addcmul(ranks >= end, capacity - count)
    return positions.clamp(max=len(ranks) - 1)
