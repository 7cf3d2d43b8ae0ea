"""The rules of gathers, scatters and subscripts."""

import torch
from torch import Tensor

from fused_ops.replay.pad import indices
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules.selection import append_selection, selected_positions
from fused_ops.replay.pad.rules.table import axis_of, copy_into, dim_of, mixes_rows, rule
from fused_ops.replay.pad.sizes import Size
from fused_ops.replay.trace import Call, Dim, Value, dims_in, values_in


def _append_gather(padder: Padder, call: Call, index: Value, size: Size) -> None:
    """Padded indices into a fixed size read row 0, which must not get their gradient."""
    if index.padded_axes() and not isinstance(size, Dim):
        return padder.masking_gradients(call)
    return padder.append(call)


def _require_same_rows(call: Call, a: Value, b: Value, but: int | None = None) -> None:
    """Torch lets a gather's or a scatter's index be shorter than what it indexes."""
    for axis, pair in enumerate(zip(a.shape, b.shape, strict=True)):
        if axis != but and pair[0] != pair[1] and any(dims_in(pair)):
            raise mixes_rows(call)


@rule("index_select gather")
def _gather(padder: Padder, call: Call) -> None:
    x, index = call.tensor(), call.tensor(2, "index")
    axis = axis_of(call, x, dim_of(call))
    if call.name == "gather":
        _require_same_rows(call, x, index, but=axis)
    call = call.put(2, "index", indices.into(padder, index, x.shape[axis]))
    _append_gather(padder, call, index, x.shape[axis])


@rule("embedding")
def _embedding(padder: Padder, call: Call) -> None:
    if call.function is not torch.nn.functional.embedding or any(
        call.kwargs[name] for name in ("max_norm", "scale_grad_by_freq", "sparse")
    ):
        raise call.no_rule("leave them out")
    codes, rows = call.tensor(), call.tensor(1).shape[0]
    if isinstance(rows, Dim) and call.kwargs["padding_idx"] is not None:
        _require_first_rows(padder, call, rows, call.kwargs["padding_idx"])
    _append_gather(padder, call.put(0, "input", indices.into(padder, codes, rows)), codes, rows)


@rule("repeat_interleave", takes_sizes=True)
def _repeat_interleave(padder: Padder, call: Call) -> None:
    x, repeats = call.tensor(), call.get(1, "repeats")
    axis = axis_of(call, x, 0 if len(x.shape) == 1 else dim_of(call, 2))
    before, after = x.shape[axis], call.results[0].shape[axis]
    if not any(dims_in((before, after))):
        return padder.append(call)
    if isinstance(repeats, int) and isinstance(before, Dim):  # the live entries still come first
        return padder.append(call.becomes(Tensor.repeat_interleave, x, repeats, axis))
    if not isinstance(repeats, Value) or repeats.shape != (before,):
        raise call.no_rule()
    ends = padder.call(padder.like(repeats), torch.cumsum, padder.filled(repeats, 0), 0)
    total = padder.call(padder.integers(), Tensor.select, ends, 0, -1)
    padder.check(call, torch.eq, total, padder.count(after), "is given the wrong output_size")
    call = call.becomes(_repeat_rows, x, axis, ends, padder.positions(after))
    return padder.masking_gradients(call)


def _repeat_rows(x: Tensor, axis: int, ends: Tensor, positions: Tensor) -> Tensor:
    return x.index_select(axis, torch.searchsorted(ends[:-1], positions, right=True))


@rule("scatter scatter_add scatter_reduce index_add index_copy index_fill")
def _scatter(padder: Padder, call: Call) -> None:
    out, index = call.tensor(), call.tensor(2, "index")
    source_name = "source" if call.name.startswith("index") else "src"
    source = call.get(3, source_name, call.kwargs.get("value"))
    axis = axis_of(call, out, dim_of(call))
    if call.name.startswith("scatter"):
        _require_same_rows(call, out, index, but=axis)
        _require_same_rows(call, source if isinstance(source, Value) else index, index)
    if call.name == "index_fill" and padder.wants_gradient(source):
        raise call.no_rule("detach the value")
    size, wraps = out.shape[axis], call.name == "index_fill"
    rows = index.shape[axis] if call.name.startswith("scatter") else (*index.shape, 1)[0]
    if isinstance(size, Dim) or not isinstance(rows, Dim):
        return padder.append(call.put(2, "index", indices.into(padder, index, size, wraps)))
    if call.name.endswith("add") and isinstance(source, Value):  # padding adds zero to row 0
        call = call.put(3, source_name, padder.filled(source, 0, [axis]))
        return padder.append(call.put(2, "index", indices.into(padder, index, size)))
    call = call.put(2, "index", indices.into(padder, index, size, wraps, extended=True))
    return _append_with_spare_rows(padder, call, axis)


def _append_with_spare_rows(padder: Padder, call: Call, axis: int) -> None:
    """Appends `call` on a longer copy of its first operand, whose new rows take the padding."""
    out = call.tensor()
    longer = indices.with_spare_rows(padder, out, axis)
    results = tuple(padder.like(result, longer.shape) for result in call.results)
    for result in results if call.writes else ():
        result.memory = longer.memory
    writes = (longer,) if call.writes else ()
    padder.append(call.put(0, "input", longer)._replace(results=results, writes=writes))
    live = (*results, longer)[0], axis, 0, out.shape[axis]
    if call.writes:
        kept = padder.call(padder.like(live[0], out.shape), Tensor.narrow, *live)
        return padder.append(copy_into(call, out, kept))
    return padder.append(call.becomes(torch.narrow_copy, *live))


@rule("getitem setitem", takes_sizes=True)
def _subscript(padder: Padder, call: Call) -> None:
    x, key = call.tensor(), call.args[1]
    items = list(key) if isinstance(key, tuple) else [key]
    if any(dims_in(call.args[2:])) or any(isinstance(item, (list, bool)) for item in items):
        raise call.no_rule()
    axes = _axes_of_items(x, items)
    used = [place for place, item in enumerate(items) if not _takes_all(x, axes[place], item)]
    if any(index.dtype in (torch.bool, torch.uint8) for index in values_in(items)):
        return _at_a_mask(padder, call, items, axes, used)

    tensors = [place for place in used if isinstance(items[place], Value)]
    for place in used:
        item, size = items[place], x.shape[axes[place]]
        if any(dims_in(item)):
            raise call.graph_break("takes a size that varies as an index", "use a pool or a gather")
        if place in tensors or not isinstance(size, Dim):
            continue
        if isinstance(item, int) and item < 0 and call.name == "getitem" and len(items) == 1:
            padder.require(call, size, -item)
            return padder.append(call.becomes(_row_from_the_end, x, padder.count(size), item))
        _require_first_rows(padder, call, size, item)

    given = values_in(items)
    sizes = [x.shape[axes[place]] for place in tensors]
    # A padded index reaches padding if it indexes a padded axis. One is enough for the whole entry.
    padded = {size for index in given for size in index.shape if isinstance(size, Dim)}
    leaks = bool(padded) and not any(
        isinstance(size, Dim) and len(index.padded_axes()) == len(padded) == 1
        for index, size in zip(given, sizes, strict=True)
    )
    extends = leaks and call.name == "setitem"
    if extends and (len(given[0].padded_axes()) != 1 or len(padded) != 1):
        raise call.no_rule("use index_add or scatter")
    for place, index, size in zip(tensors, given, sizes, strict=True):
        is_extended = extends and place == tensors[0]
        items[place] = indices.into(padder, index, size, wraps=True, extended=is_extended)
    call = call.put(1, "", tuple(items))
    if call.name == "getitem":
        return padder.masking_gradients(call) if leaks else padder.append(call)

    kept = [size for axis, size in enumerate(x.shape) if axis not in {axes[at] for at in used}]
    call = _with_assigned_value(padder, call, sum(map(_is_dim, kept)) + len(padded), bool(given))
    return (
        _append_with_spare_rows(padder, call, axes[tensors[0]]) if extends else padder.append(call)
    )


def _at_a_mask(
    padder: Padder, call: Call, items: list[object], axes: list[int], used: list[int]
) -> None:
    """Pads `x[mask, 0]` as `x[:, 0][mask]`."""
    x, (mask, *others) = call.tensor(), values_in(items)
    place = items.index(mask)
    beside = [x.shape[axes[other]] for other in used if other != place]
    if others or None in items or any(dims_in((beside, [items[other] for other in used]))):
        raise call.graph_break("takes a mask beside other indices", "index in two steps")
    axis = axes[place] - sum(isinstance(item, int) for item in items[:place])
    if beside:
        key = (*items[:place], *[slice(None)] * len(mask.shape), *items[place + 1 :])
        sizes = [1 if isinstance(size, Dim) else size for size in x.shape]
        picked = {axes[at] for at, item in enumerate(items) if isinstance(item, int)}
        before = [size for at, size in enumerate(x.shape) if at not in picked]
        after = torch.empty(sizes, device="meta")[key].shape  # type: ignore[index]
        shape = tuple(a if isinstance(a, Dim) else b for a, b in zip(before, after, strict=True))
        view = padder.like(x, shape)
        view.memory = x.memory
        call = call.put(0, "", padder.call(view, Tensor.__getitem__, x, key))
    if call.name == "getitem":
        return append_selection(padder, call, call.tensor(), mask, axis)
    return _assign_at_mask(padder, call, mask, axis)


def _is_dim(size: Size) -> bool:
    return isinstance(size, Dim)


def _axes_of_items(x: Value, items: list[object]) -> list[int]:
    """Returns the axis at which each item of a subscript starts."""

    def width(item: object) -> int:
        is_mask = isinstance(item, Value) and item.dtype in (torch.bool, torch.uint8)
        return len(item.shape) if isinstance(item, Value) and is_mask else item not in (None, ...)

    axes, rest = [0], len(x.shape) - sum(map(width, items))
    for item in items:
        axes.append(axes[-1] + (rest if item is ... else width(item)))
    return axes


def _takes_all(x: Value, axis: int, item: object) -> bool:
    if not isinstance(item, slice):
        return item in (None, ...)
    return item.start in (None, 0) and item.stop in (None, x.shape[axis]) and item.step in (None, 1)


def _require_first_rows(padder: Padder, call: Call, size: Dim, item: object) -> None:
    """The first rows are live if there are enough of them."""
    if isinstance(item, int) and item >= 0:
        return padder.require(call, size, item + 1)
    if isinstance(item, slice) and item.stop is not None and min(item.start or 0, item.stop) >= 0:
        return padder.require(call, size, item.stop, eager_raises=False)
    raise call.graph_break("counts from the end of rows whose number varies")


def _row_from_the_end(x: Tensor, count: Tensor, offset: int) -> Tensor:
    return x.index_select(0, (count + offset).view(1)).squeeze(0)


def _with_assigned_value(padder: Padder, call: Call, padded_axes: int, has_indices: bool) -> Call:
    """Checks the value of a `setitem`, whose target has so many padded axes."""
    x, value = call.tensor(), call.args[2]
    if isinstance(value, (int, float)) and has_indices:  # torch would copy it from the host
        return call.put(2, "", padder.scalar(value, x.dtype))
    is_repeated = isinstance(value, Value) and len(value.padded_axes()) != padded_axes
    if is_repeated and padder.wants_gradient(value):
        raise call.graph_break("repeats a value over rows whose number varies", "expand it first")
    return call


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
    elif len(mask.shape) == 1 and len(value.shape) == len(x.shape):
        positions = selected_positions(padder, call, mask, rows)
        ranks = padder.call(
            padder.integers(*mask.shape), _ranks, positions, padder.positions(x.shape[axis])
        )
        shape = (*value.shape[:axis], *mask.shape, *value.shape[axis + 1 :])
        value = padder.call(padder.like(value, shape), Tensor.index_select, value, axis, ranks)
        value, mask = padder.broadcast(value, x.shape), padder.filled(mask, False)
    else:
        raise call.no_rule("use torch.where")
    copying = call.becomes(_copy_at_mask, x, mask, after, value)
    return padder.append(copying._replace(writes=call.writes))


def _ranks(selected: Tensor, positions: Tensor) -> Tensor:
    """Inverts a selection. What the mask leaves out gets some rank too, which is never used."""
    return torch.searchsorted(selected[:-1], positions)


def _fill_at_mask(x: Tensor, mask: Tensor, after: int, value: float) -> None:
    x.masked_fill_(mask.view(*mask.shape, *[1] * after), value)


def _copy_at_mask(x: Tensor, mask: Tensor, after: int, value: Tensor) -> None:
    x.copy_(torch.where(mask.view(*mask.shape, *[1] * after), value, x))
