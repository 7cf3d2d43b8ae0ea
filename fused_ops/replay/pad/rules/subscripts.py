"""The rule of `x[key]` and `x[key] = value`."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops.replay.observe.names import is_mask
from fused_ops.replay.pad import indices
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules.indexing import append_with_spare_rows, require_first_rows
from fused_ops.replay.pad.rules.reshapes import append_window
from fused_ops.replay.pad.rules.selection import append_selection, ranks_in
from fused_ops.replay.pad.rules.table import mixes_rows, rule
from fused_ops.replay.pad.sizes import Size, terms_of
from fused_ops.replay.trace import Call, Dim, Joined, Selected, Value, dims_in, values_in


class _Item(NamedTuple):
    """An item of a subscript that takes less than the whole of its axis."""

    key: object
    place: int  # in the subscript
    axis: int
    size: Size


@rule("getitem setitem", takes_sizes=True)
def _subscript(padder: Padder, call: Call) -> None:
    """Takes windows first, one at a time, and then a mask or the indices."""
    x, key = call.tensor(), call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    known = int, slice, Value, Dim, Joined, Selected, type(None), type(...)
    if any(dims_in(call.args[2:])) or any(type(item) not in known for item in key):
        raise call.no_rule()
    items = _items_of(x, key)
    if window := next(filter(_is_window, items), None):
        if call.name == "setitem":
            raise call.graph_break("writes to rows whose place varies", "use `torch.cat`")
        rows = _window(padder, call, window)
        rest = *key[: window.place], slice(None), *key[window.place + 1 :]
        return _subscript(padder, call._replace(args=(rows, rest)))
    if any(dims_in([item.key for item in items])):
        raise call.graph_break("takes a size that varies as an index", "use `index_select`")
    if any(map(is_mask, key)):
        return _at_a_mask(padder, call, key, items)
    for item in items:
        if isinstance(item.key, Value) or not isinstance(item.size, Dim):
            continue
        if isinstance(item.key, int) and item.key < 0 and (call.name, len(key)) == ("getitem", 1):
            padder.require(call, item.size, -item.key)
            return padder.append(call.becomes(_from_the_end, x, padder.count(item.size), item.key))
        if not _is_tail(item.key):
            require_first_rows(padder, call, item.size, item.key)
    return _at_indices(padder, call, key, items)


def _items_of(x: Value, key: tuple[object, ...]) -> list[_Item]:
    """Returns the items of a subscript that pick from their axes."""

    def width(item: object) -> int:
        return len(values_in(item)[0].shape) if is_mask(item) else int(item not in (None, ...))

    items, axis = [], 0
    for place, item in enumerate(key):
        if width(item) and not _takes_all(item, x.shape[axis]):
            items.append(_Item(item, place, axis, x.shape[axis]))
        axis += len(x.shape) - sum(map(width, key)) if item is ... else width(item)
    return items


def _takes_all(item: object, size: Size) -> bool:
    if not isinstance(item, slice):
        return False
    return item.start in (None, 0) and item.stop in (None, size) and item.step in (None, 1)


def _is_tail(key: object) -> bool:
    """Tells whether it is like `1:`, whose padding is that of the whole axis."""
    if not isinstance(key, slice) or key.stop is not None or key.step not in (None, 1):
        return False
    return isinstance(key.start, int) and key.start >= 0


def _is_window(item: _Item) -> bool:
    """Tells whether it is a slice with an end whose place varies, such as `:-1` or `n:`."""
    if not isinstance(item.key, slice) or not isinstance(item.size, Dim):
        return False
    ends = item.key.start or 0, item.key.stop or 0
    return any(isinstance(end, Dim) or (isinstance(end, int) and end < 0) for end in ends)


def _window(padder: Padder, call: Call, item: _Item) -> Value:
    """Returns the rows that a slice takes, with all the other axes whole."""

    def place(end: object) -> Size:
        if not isinstance(end, (int, Dim)):
            raise call.no_rule()
        if isinstance(end, Dim) or end >= 0:
            return end
        padder.require(call, item.size, -end, eager_raises=False)
        return Joined(-1, (item.size, end))

    x, key = call.tensor(), item.key
    assert isinstance(key, slice)
    start, stop = place(key.start or 0), place(item.size if key.stop is None else key.stop)
    terms = terms_of(stop, less=start)
    length = next((size for size in call.results[0].shape if terms_of(size) == terms), None)
    if length is None or key.step not in (None, 1):
        raise call.no_rule("use a mask")
    rows = padder.like(x, (*x.shape[: item.axis], length, *x.shape[item.axis + 1 :]))
    rows.memory = x.memory
    append_window(padder, call._replace(results=(rows,)), x, item.axis, start)
    return rows


def _from_the_end(x: Tensor, count: Tensor, offset: int) -> Tensor:
    return x.index_select(0, (count + offset).view(1)).squeeze(0)


def _at_indices(padder: Padder, call: Call, key: tuple[object, ...], items: list[_Item]) -> None:
    """Pads a subscript of numbers, slices and tensors of indices."""
    x, new_key = call.tensor(), [*key]
    tensors = [(item, index) for item in items if isinstance(index := item.key, Value)]
    # Indices broadcast, so their padded axes are counted from the end.
    own = [{axis - len(index.shape) for axis in index.padded_axes()} for _, index in tensors]
    padded = set[int]().union(*own)
    # One index that leads to padding takes the whole entry there.
    reaches_live_rows = bool(padded) and not any(
        axes == padded and isinstance(item.size, Dim)
        for axes, (item, _) in zip(own, tensors, strict=True)
    )
    extends = reaches_live_rows and call.name == "setitem"
    if extends and own[0] != padded:
        raise call.no_rule("use `index_add`")
    for item, index in tensors:
        extended = extends and item is tensors[0][0]
        new_key[item.place] = indices.into(padder, index, item.size, wraps=True, extended=extended)
    call = call.put(1, "", tuple(new_key))
    if call.name == "getitem":
        return padder.masking_gradients(call) if reaches_live_rows else padder.append(call)

    value, whole = call.args[2], {*x.padded_axes()} - {item.axis for item in items}
    if isinstance(value, (int, float)):  # torch would copy it from the host
        call = call.put(2, "", padder.scalar(value, x.dtype))
    is_repeated = isinstance(value, Value) and len(value.padded_axes()) < len(whole) + len(padded)
    if is_repeated and padder.wants_gradient(value):
        raise call.graph_break("repeats a value over rows whose number varies", "expand it first")
    if extends:
        return append_with_spare_rows(padder, call, tensors[0][0].axis)
    return padder.append(call)


def _at_a_mask(padder: Padder, call: Call, key: tuple[object, ...], items: list[_Item]) -> None:
    """Pads a subscript with one mask. `x[mask, 0]` is taken as `x[:, 0][mask]`."""
    x, (mask, *more) = call.tensor(), values_in(key)
    own = next(item for item in items if item.key is mask)
    others = [item for item in items if item is not own]
    if more or None in key or any(isinstance(item.size, Dim) for item in others):
        raise call.graph_break("takes a mask beside other indices", "index in two steps")
    picked = [item.axis for item in others if isinstance(item.key, int)]
    if others:
        key = (*key[: own.place], *[slice(None)] * len(mask.shape), *key[own.place + 1 :])
        sizes = [*x.shape]
        for item in others:
            if isinstance(item.key, slice) and isinstance(item.size, int):
                sizes[item.axis] = len(range(item.size)[item.key])
        view = padder.like(x, tuple(size for at, size in enumerate(sizes) if at not in picked))
        view.memory = x.memory
        call = call.put(0, "", padder.call(view, Tensor.__getitem__, x, key))
    axis = own.axis - sum(at < own.axis for at in picked)
    if call.name == "getitem":
        return append_selection(padder, call, call.tensor(), mask, axis)
    return _assign_at_mask(padder, call, mask, axis)


def _assign_at_mask(padder: Padder, call: Call, mask: Value, axis: int) -> None:
    """Appends `x[:, ..., mask] = value`, with the mask from `axis` on."""
    x, value = call.tensor(), call.args[2]
    after = len(x.shape) - axis - len(mask.shape)
    if x.shape[axis:][: len(mask.shape)] != mask.shape:
        raise mixes_rows(call)
    if isinstance(value, (int, float)):
        filling = call.becomes(_fill_at_mask, x, mask, after, value)
        return padder.append(filling._replace(writes=call.writes))
    if not isinstance(value, Value):
        raise call.no_rule()
    rows = value.shape[-after - 1] if len(value.shape) > after else 1
    if rows == 1 and len(value.shape) <= after + 1:  # the same value for all
        value = padder.broadcast(value, x.shape)
    elif isinstance(rows, Dim) and len(value.shape) == axis + 1 + after:
        ranks = ranks_in(padder, call, mask, rows)
        shape = (*value.shape[:axis], *mask.shape, *value.shape[axis + 1 :])
        value = padder.call(padder.like(value, shape), _spread_rows, value, axis, ranks)
        value, mask = padder.broadcast(value, x.shape), padder.filled(mask, False)
    else:
        raise call.no_rule("use `torch.where`")
    copying = call.becomes(_copy_at_mask, x, mask, after, value)
    return padder.append(copying._replace(writes=call.writes))


def _spread_rows(rows: Tensor, axis: int, ranks: Tensor) -> Tensor:
    return rows.index_select(axis, ranks.flatten()).unflatten(axis, ranks.shape)


def _fill_at_mask(x: Tensor, mask: Tensor, after: int, value: float) -> None:
    x.masked_fill_(mask.view(*mask.shape, *[1] * after), value)


def _copy_at_mask(x: Tensor, mask: Tensor, after: int, value: Tensor) -> None:
    x.copy_(torch.where(mask.view(*mask.shape, *[1] * after), value, x))
