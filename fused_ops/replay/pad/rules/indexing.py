"""The rules of gathers and scatters."""

import torch
from torch import Tensor

from fused_ops.replay.pad import indices
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules.operators import first_rows
from fused_ops.replay.pad.rules.table import axis_of, copy_into, dim_of, mixes_rows, rule
from fused_ops.replay.pad.sizes import SPARE, Size
from fused_ops.replay.trace import Call, Dim, Value, dims_in


def _append_gather(padder: Padder, call: Call, index: Value, size: Size) -> None:
    """Appends a gather.

    Padded indices into a fixed size read row 0, which must not get their gradient.
    """
    if index.padded_axes() and not isinstance(size, Dim):
        return padder.masking_gradients(call)
    return padder.append(call)


def _require_same_rows(call: Call, a: Value, b: Value, but: int | None = None) -> None:
    """Refuses an index that is shorter than what it indexes, which torch allows."""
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
    """Pads a lookup as a gather of rows."""
    if call.function is not torch.nn.functional.embedding or any(
        call.kwargs[name] for name in ("max_norm", "scale_grad_by_freq", "sparse")
    ):
        raise call.no_rule("leave out `max_norm`, `scale_grad_by_freq` and `sparse`")
    codes, rows = call.tensor(), call.tensor(1).shape[0]
    if isinstance(rows, Dim) and call.kwargs["padding_idx"] is not None:
        require_first_rows(padder, call, rows, call.kwargs["padding_idx"])
    _append_gather(padder, call.put(0, "input", indices.into(padder, codes, rows)), codes, rows)


def require_first_rows(padder: Padder, call: Call, size: Dim, item: object) -> None:
    """Requires that the rows at `item`, a number or a slice, are live."""
    if isinstance(item, int) and item >= 0:
        return padder.require(call, size, item + 1)
    if isinstance(item, slice) and item.stop is not None and min(item.start or 0, item.stop) >= 0:
        return padder.require(call, size, item.stop, eager_raises=False)
    raise call.graph_break("counts from the end of rows whose number varies")


@rule("bincount", takes_sizes=True)
def _bincount(padder: Padder, call: Call) -> None:
    """Pads `bincount`. The trace has made sure that `minlength` is the length of the result."""
    (result,), (codes, weights) = call.results, call.args
    assert isinstance(codes, Value)
    if weights is not None:
        raise call.no_rule("use `index_add`")
    (size,) = result.shape
    codes = padder.call(padder.like(codes, dtype=torch.int64), Tensor.long, codes)
    index = indices.into(padder, codes, size, extended=True)
    padder.append(call.becomes(_count_codes, index, size))


def _count_codes(codes: Tensor, length: int) -> Tensor:
    counts = codes.new_zeros(length + SPARE)
    return counts.index_add_(0, codes, torch.ones_like(codes))[:length]


@rule("scatter scatter_add scatter_reduce index_add index_copy index_fill")
def _scatter(padder: Padder, call: Call) -> None:
    """Sends the padding to padded rows, to spare ones, or as zeros to row 0."""
    out, index = call.tensor(), call.tensor(2, "index")
    source_name = "source" if call.name.startswith("index") else "src"
    source = call.get(3, source_name, call.kwargs.get("value"))
    axis = axis_of(call, out, dim_of(call))
    if call.name.startswith("scatter"):
        _require_same_rows(call, out, index, but=axis)
        _require_same_rows(call, source if isinstance(source, Value) else index, index)
    if call.name == "index_fill" and isinstance(source, Value):  # which the host would read
        raise call.no_rule("use `torch.where`")
    size, wraps = out.shape[axis], call.name == "index_fill"
    rows = index.shape[axis] if call.name.startswith("scatter") else (*index.shape, 1)[0]
    if isinstance(size, Dim) or not isinstance(rows, Dim):
        return padder.append(call.put(2, "index", indices.into(padder, index, size, wraps)))
    if call.name.endswith("add") and isinstance(source, Value):  # padding adds zero to row 0
        call = call.put(3, source_name, padder.filled(source, 0, [axis]))
        return padder.append(call.put(2, "index", indices.into(padder, index, size)))
    call = call.put(2, "index", indices.into(padder, index, size, wraps, extended=True))
    return append_with_spare_rows(padder, call, axis)


def append_with_spare_rows(padder: Padder, call: Call, axis: int) -> None:
    """Appends `call` on a longer copy of its first operand, whose new rows take the padding."""
    out = call.tensor()
    longer = indices.with_spare_rows(padder, out, axis)
    results = tuple(padder.like(result, longer.shape) for result in call.results)
    for result in results if call.writes else ():
        result.memory = longer.memory
    writes = (longer,) if call.writes else ()
    padder.append(call.put(0, "input", longer)._replace(results=results, writes=writes))
    live = (*results, longer)[0], axis, out.shape[axis]
    if call.writes:
        kept = padder.call(padder.like(live[0], out.shape), first_rows, *live)
        return padder.append(copy_into(call, out, kept))
    return padder.append(call.becomes(first_rows, *live))
