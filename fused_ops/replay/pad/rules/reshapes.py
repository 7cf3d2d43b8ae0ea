"""The rules of functions that move rows: reshapes, repeats and windows.

They need nothing where the live entries still come first. Elsewhere a gather puts them there. Its
padding may read live rows, so the padding of its gradient is masked.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.replay.pad.padder import Padder, Shape
from fused_ops.replay.pad.rules.table import axis_of, dim_of, mixes_rows, padded_among, rule
from fused_ops.replay.pad.sizes import Size, is_known_to_the_host, least_count, terms_of
from fused_ops.replay.trace import Call, Dim, Joined, Value, dims_in


@rule("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze", takes_sizes=True)
def _reshape(padder: Padder, call: Call) -> None:
    """Reshapes the padded tensor, or gathers if that would put padding between live entries."""
    x, (result,) = call.tensor(), call.results
    if call.name == "squeeze" and any(
        least_count(x.shape[axis]) < 2 for axis in padded_among(call, x, dim_of(call))
    ):
        raise call.graph_break("would drop the rows if a mask selects one", "pass `dim`")
    if _blocks(x) == _blocks(result):
        return padder.append(call)
    if (
        x.dtype is not result.dtype
        or 0 in x.shape
        or not (x.padded_axes() and result.padded_axes())
    ):
        raise mixes_rows(call)
    return _append_regrouped(padder, call, x, x.shape)


def _blocks(value: Value) -> list[object]:
    """Lists the dims with the number of entries between them, which a plain reshape must keep.

    Rows may take in the axes after them, since the live entries then still come first.
    """
    blocks: list[object] = []
    entries = 1
    for size in value.shape:
        if isinstance(size, Dim):
            terms = terms_of(size)
            copies = math.gcd(*terms.values())
            blocks += entries, {term: times // copies for term, times in terms.items()}
            entries = copies
        else:
            entries *= size
    return [*blocks, entries]


def _append_regrouped(padder: Padder, call: Call, x: Value, shape: Shape) -> None:
    """Appends a reshape of the live entries of `x`, which lie as in a tensor of `shape`."""
    (result,) = call.results
    width = math.gcd(_row_width(shape), _row_width(result.shape))
    layouts = [_layout(padder, sizes, width) for sizes in (shape, result.shape)]
    positions = padder.shared(padder.integers(), _regrouped_positions, *layouts, x.device)
    padder.masking_gradients(call.becomes(_regroup, x, width, positions, result.shape))


def _row_width(shape: Shape) -> int:
    """Returns the number of entries after the last dim."""
    width = 1
    for size in shape:
        width = 1 if isinstance(size, Dim) else width * size
    return width


def _layout(padder: Padder, shape: Shape, width: int) -> list[tuple[Value | int, Size]]:
    """Returns the count and the capacity of each axis, when `width` entries are taken as one."""
    last = max(axis for axis, size in enumerate(shape) if isinstance(size, Dim))
    sizes = *shape[: last + 1], _row_width(shape) // width
    return [(padder.count(size), size) for size in sizes if size != 1]


def _regrouped_positions(
    source: Sequence[tuple[Tensor | int, int]],
    result: Sequence[tuple[Tensor | int, int]],
    device: torch.device,
) -> Tensor:
    """Finds each entry's rank among the live ones, and the entry of that rank in the source."""
    ranks = torch.arange(result[0][1], device=device)
    for count, capacity in result[1:]:
        ranks = ranks.unsqueeze(-1) * count + torch.arange(capacity, device=device)
    positions, stride = list[Tensor](), 1
    for count, capacity in source[:0:-1]:
        divisor = count.clamp(min=1) if isinstance(count, Tensor) else count
        positions.append(ranks % divisor * stride)
        ranks, stride = ranks // divisor, stride * capacity
    return sum(positions, ranks.clamp(max=source[0][1] - 1) * stride).flatten()


def _regroup(x: Tensor, width: int, positions: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.reshape(-1, width).index_select(0, positions).view(shape)


@rule("expand expand_as broadcast_to repeat tile", takes_sizes=True)
def _expand(padder: Padder, call: Call) -> None:
    """Repeats the padded tensor, and closes the gaps between the copies of a padded axis."""
    x, (result,) = call.tensor(), call.results
    own = (1,) * (len(result.shape) - len(x.shape)) + x.shape
    changed = [pair for pair in zip(own, result.shape, strict=True) if pair[0] != pair[1]]
    if not any(dims_in(changed)):
        return padder.append(call)
    if not any(isinstance(old, Dim) for old, _ in changed):
        return padder.masking_gradients(call)
    grouped: list[Size] = []
    for old, new in zip(own, result.shape, strict=True):
        grouped += (_copies(call, old, new), old) if isinstance(old, Dim) else (new,)
    with_gaps = padder.like(result)
    padder.append(call._replace(results=(with_gaps,)))
    return _append_regrouped(padder, call, with_gaps, tuple(grouped))


def _copies(call: Call, part: Dim, whole: Size) -> int:
    """Returns how many times `part` makes `whole`."""
    parts, wholes = terms_of(part), terms_of(whole)
    first = next(iter(parts))
    copies = wholes.get(first, 0) // parts[first]
    if wholes != {term: times * copies for term, times in parts.items()}:
        raise mixes_rows(call)
    return copies


@rule("repeat_interleave", takes_sizes=True)
def _repeat_interleave(padder: Padder, call: Call) -> None:
    """Gathers each row as often as it is repeated."""
    x, repeats = call.tensor(), call.get(1, "repeats")
    axis = axis_of(call, x, 0 if len(x.shape) == 1 else dim_of(call, 2))
    before, after = x.shape[axis], call.results[0].shape[axis]
    if not any(dims_in((before, after))):
        return padder.append(call)
    if isinstance(repeats, int) and isinstance(before, Dim):  # the live entries still come first
        return padder.append(call.becomes(Tensor.repeat_interleave, x, repeats, axis))
    if isinstance(repeats, Dim):
        how = padder.count(repeats), padder.positions(after)
        return padder.masking_gradients(call.becomes(_repeat_evenly, x, axis, *how))
    if not isinstance(repeats, Value) or repeats.shape != (before,):
        raise call.no_rule()
    ends = padder.call(padder.like(repeats), torch.cumsum, padder.filled(repeats, 0), 0)
    total = padder.call(padder.integers(), Tensor.select, ends, 0, -1)
    padder.check(call, torch.eq, total, padder.count(after), "is given the wrong output_size")
    call = call.becomes(_repeat_rows, x, axis, ends, padder.positions(after))
    return padder.masking_gradients(call)


def _repeat_evenly(x: Tensor, axis: int, repeats: Tensor, positions: Tensor) -> Tensor:
    return x.index_select(axis, (positions // repeats.clamp(min=1)).clamp(max=x.shape[axis] - 1))


def _repeat_rows(x: Tensor, axis: int, ends: Tensor, positions: Tensor) -> Tensor:
    return x.index_select(axis, torch.searchsorted(ends[:-1], positions, right=True))


@rule("narrow", takes_sizes=True)
def _narrow(padder: Padder, call: Call) -> None:
    """Keeps the view if its padding is that of `x`, and otherwise gathers a window."""
    x, start = call.tensor(), call.get(2, "start")
    axis = axis_of(call, x, dim_of(call))
    size, length = x.shape[axis], call.results[0].shape[axis]
    if not any(dims_in((size, start, length))):
        return padder.append(call)
    if not isinstance(start, (int, Dim)) or (isinstance(start, int) and start < 0):
        raise call.no_rule()
    if isinstance(start, int) and isinstance(length, int):
        padder.require(call, size, start + length)
        return padder.append(call)
    if isinstance(start, int) and not terms_of(start, length, less=size):
        return padder.append(call)  # it reaches to the end, and its padding is that of `x`
    return append_window(padder, call, x, axis, start)


@rule("chunk split split_with_sizes", takes_sizes=True)
def _split(padder: Padder, call: Call) -> None:
    """Gathers each part of a padded axis as a window."""
    x = call.tensor()
    axis = axis_of(call, x, dim_of(call, 2, 0))
    if not isinstance(x.shape[axis], Dim) and not any(dims_in(call.given())):
        return padder.append(call)
    lengths = tuple(part.shape[axis] for part in call.results)
    if terms_of(*lengths, less=x.shape[axis]):
        raise mixes_rows(call)
    for at, part in enumerate(call.results):
        append_window(padder, call._replace(results=(part,)), x, axis, Joined(-1, lengths[:at]))
    return None


@rule("diff")
def _differences(padder: Padder, call: Call) -> None:
    """Pads `diff`, whose first row of padding is computed from the last live one."""
    if not padded_among(call, call.tensor(), dim_of(call, 2, -1)):
        return padder.append(call)
    if len(call.operands()) > 1:
        raise call.no_rule("use `torch.cat` first")
    return padder.masking_gradients(call)


def append_window(padder: Padder, call: Call, x: Value, axis: int, start: Size) -> None:
    """Appends the rows of `x` from `start` on, as many as the result of `call` has."""
    length = call.results[0].shape[axis]
    end, size = Joined(-1, (start, length)), x.shape[axis]
    if any(copies < 0 for copies in terms_of(size, less=end).values()):
        if not (is_known_to_the_host(end) and is_known_to_the_host(size)):
            raise call.graph_break("may reach past the rows that a mask picks", "use a mask")
        padder.require_order(call, end, size)
    how = padder.positions(length), padder.count(start), size
    positions = padder.shared(padder.integers(length), _window_positions, *how)
    padder.masking_gradients(call.becomes(Tensor.index_select, x, axis, positions))


def _window_positions(ranks: Tensor, start: Tensor | int, capacity: int) -> Tensor:
    return (ranks + start).clamp(max=capacity - 1)
