"""The rules of the functions that take indices, torch's and ours. A bad index stays an error."""

import math
import operator

import torch
from torch import Tensor

from fused_ops.replay.fuse.operators import fields, with_fields
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules import mixes_rows, rule
from fused_ops.replay.trace import DERIVED, Call, Dim, Formula, Value, dims_in, values_in

AGGREGATIONS = "fused_ops::aggregate", "fused_ops::aggregate_extreme", "fused_ops::gin_layer"
SORTS = "fused_ops::sort_edges", "fused_ops::snapshot_edges"  # `share_sorts` takes their place


def _axis(call: Call, x: Value) -> int:
    if type(dim := call.get(1, "dim")) is not int or not x.shape:
        raise call.no_rule()
    return dim % len(x.shape)


def _same_rows(call: Call, a: Value, b: Value, but: int | None = None) -> None:
    """Torch lets a gather's or a scatter's index be shorter than what it indexes."""
    for axis, pair in enumerate(zip(a.shape, b.shape, strict=True)):
        if axis != but and pair[0] != pair[1] and any(dims_in(pair)):
            raise mixes_rows(call)


@rule("index_select gather")
def _gather(padder: Padder, call: Call) -> Call:
    x, index = call.tensor(), call.tensor(2, "index")
    if call.name == "gather":
        _same_rows(call, x, index, but=_axis(call, x))
    return call.put(2, "index", padder.gathering(index, x.shape[_axis(call, x)]))


@rule("embedding")
def _embedding(padder: Padder, call: Call) -> Call:
    options = call.kwargs
    if call.function is not torch.nn.functional.embedding or any(
        options[it] for it in ("max_norm", "scale_grad_by_freq", "sparse")
    ):
        raise call.no_rule("leave them out")
    rows = call.tensor(1).shape[0]
    if isinstance(rows, Dim) and options["padding_idx"] is not None:
        padder.require(rows, _rows_needed(call, options["padding_idx"]))
    return call.put(0, "input", padder.gathering(call.tensor(), rows))


@rule("scatter_add scatter_reduce index_add")
def _scatter(padder: Padder, call: Call) -> Call:
    out, index = call.tensor(), call.tensor(2, "index")
    source_name = "source" if call.name == "index_add" else "src"
    source, axis = call.tensor(3, source_name), _axis(call, out)
    if call.name != "index_add":
        _same_rows(call, out, index, but=axis)
        _same_rows(call, source, index)
    size, is_padded = out.shape[axis], isinstance(source.shape[axis], Dim)
    if is_padded and not isinstance(size, Dim) and call.name == "scatter_reduce":
        raise call.graph_break(
            "has no spare row for padding", "use PyG's global pools or fused_ops.pool"
        )
    spare = Formula(operator.sub, (size, 1)) if is_padded and isinstance(size, Dim) else 0
    call = call.put(2, "index", padder.filled(padder.confined(index, size), spare))
    if call.name == "scatter_reduce":  # it may start from infinities, which only live rows lose
        start = padder.filled(out, 0)
        if call.writes and start is not out:
            padder.append(
                call.becomes(Tensor.copy_, out, start)._replace(results=(), writes=(out,))
            )
        call = call if call.writes else call.put(0, "input", start)
    return call.put(3, source_name, padder.filled(source, 0, [axis] if is_padded else []))


@rule("getitem setitem", takes_sizes=True)
def _subscript(padder: Padder, call: Call) -> Call:
    x, key = call.tensor(), call.args[1]
    items = list(key) if isinstance(key, tuple) else [key]
    if any(dims_in(call.args[2:])) or any(isinstance(it, (list, bool)) for it in items):
        raise call.no_rule()
    if isinstance(key, Value) and key.dtype is torch.bool:  # a number goes where a mask says
        if not math.isfinite(call.args[2]):  # type: ignore[arg-type]
            raise call.no_rule("use masked_fill")
        return call
    axis = 0
    for place, item in enumerate(items):
        if item is None or item is ...:
            named = sum(it is not None and it is not ... for it in items)
            axis += 0 if item is None else len(x.shape) - named
            continue
        size, axis = x.shape[axis], axis + 1
        if isinstance(item, Value):
            if call.name == "setitem":
                raise call.graph_break(
                    "writes at a mask or at indices", "use masked_fill or index_add"
                )
            items[place] = padder.gathering(item, size, wraps=True)
        elif item in (slice(None), slice(size), slice(0, size)):
            continue
        elif any(dims_in(item)):
            raise call.graph_break("takes a size that varies as an index", "use a pool or a gather")
        elif isinstance(size, Dim):  # the first rows are live if there are enough of them
            padder.require(size, _rows_needed(call, item))
    return call.put(1, "", tuple(items))


def _rows_needed(call: Call, item: object) -> int:
    if isinstance(item, int) and item >= 0:
        return item + 1
    if isinstance(item, slice) and item.stop is not None and min(item.start or 0, item.stop) >= 0:
        return item.stop
    raise call.graph_break("counts from the end of rows whose number varies")


@rule("lookup_columns fused_ops::lookup")
def _lookup(padder: Padder, call: Call) -> Call:
    codes, *tables = call.operands()
    if codes.padded_axes() != [0] or any(map(Value.padded_axes, tables)):
        raise mixes_rows(call)
    return call.put(0, "codes", padder.like_first(codes))


@rule("fused_ops::col_sum")
def _col_sum(padder: Padder, call: Call) -> Call:
    x = call.tensor(0, "x")
    return call.put(0, "x", padder.filled(x, 0, {0} & {*x.padded_axes()}))


@rule("fused_ops::batch_norm fused_ops::batch_norm_eval fused_ops::pool", takes_sizes=True)
def _with_live_rows(padder: Padder, call: Call) -> Call:
    given = fields(call)
    (x,), size = values_in(given["x"]), given.pop("size", None)
    if given.get("live_rows") is not None or isinstance(x.shape[-1], Dim) or any(dims_in(given)):
        raise mixes_rows(call)
    if isinstance(size, Dim):
        call = with_fields(call, graph_ids=padder.confined(values_in(given["graph_ids"])[0], size))
    rows = x.shape[-2]
    return with_fields(call, live_rows=padder.count(rows) if isinstance(rows, Dim) else None)


def needs_ids(call: Call) -> bool:
    return call.name in AGGREGATIONS and any(map(fields(call).get, ("weight", "attr")))


def share_sorts(padder: Padder, call: Call, with_ids: bool) -> Call:
    """Every aggregation along the same edges takes one sort of them, and one of their reverse."""
    given = fields(call)
    x, edges, csr = values_in([given[name] for name in ("x", "edge_index", "csr")])
    sources, targets = x.shape[-2], call.results[0].shape[-2]
    if given["transposed"] or isinstance(x.shape[-1], Dim) or given.get("gate_x") is not None:
        raise mixes_rows(call)
    if DERIVED in (sources, targets, *edges.shape):
        raise call.graph_break("takes a size that varies, and is not that of any argument")
    if edges.padded_axes() and not (isinstance(sources, Dim) and isinstance(targets, Dim)):
        cause = "has no spare nodes for edges whose number varies"
        raise call.graph_break(cause, "weight the edges instead")
    padded = given["edge_index"] = padder.edges(edges, sources, targets)
    if padded is not edges or csr not in (*padder.trace.inputs, *padder.trace.state):
        given["csr"] = padder.sort(padded, targets, sources, False, with_ids)
    if "csr_t" in given and (padded is not edges or given["csr_t"] is None):
        is_needed = x.requires_grad and call.modes.grad
        given["csr_t"] = (
            padder.sort(padded, sources, targets, True, with_ids) if is_needed else None
        )
    return with_fields(call, **given)
