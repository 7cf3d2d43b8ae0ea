"""The rules of our own operators. Batch norm and pools read the count, and need no masks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.ops.sort_edges import SortEdges
from fused_ops.replay.fuse.operators import fields, with_fields
from fused_ops.replay.pad import indices
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules.table import mixes_rows, rule
from fused_ops.replay.pad.sizes import SPARE, Size, least_count
from fused_ops.replay.trace import DERIVED, Call, Dim, Value, dims_in, values_in

AGGREGATIONS = "fused_ops::aggregate", "fused_ops::aggregate_extreme", "fused_ops::gin_layer"
SORTS = "fused_ops::sort_edges", "fused_ops::snapshot_edges"  # `aggregate` makes its own


@rule("lookup_columns fused_ops::lookup")
def _lookup(padder: Padder, call: Call) -> None:
    codes, *tables = call.operands()
    if codes.padded_axes() != [0] or any(table.padded_axes() for table in tables):
        raise mixes_rows(call)
    padder.masking_gradients(call.put(0, "codes", padder.filled(codes, 0)))


@rule("fused_ops::col_sum")
def _col_sum(padder: Padder, call: Call) -> None:
    x = call.tensor(0, "x")
    padder.append(call.put(0, "x", padder.filled(x, 0, {0} & {*x.padded_axes()})))


@rule("fused_ops::batch_norm fused_ops::batch_norm_eval", is_pure=False)
@rule("fused_ops::pool", takes_sizes=True)
def _with_live_rows(padder: Padder, call: Call) -> None:
    """Hands the operator the count of the rows."""
    given = fields(call)
    (x,), size = values_in(given["x"]), given.pop("size", None)
    if given.get("live_rows") is not None or isinstance(x.shape[-1], Dim) or any(dims_in(given)):
        raise mixes_rows(call)
    if isinstance(size, Dim):
        (graph_ids,) = values_in(given["graph_ids"])
        call = with_fields(call, graph_ids=indices.confined(padder, graph_ids, size))
    rows = x.shape[-2]
    if call.name == "fused_ops::batch_norm" and least_count(rows) < 2:
        padder.check(call, torch.ne, padder.count(rows), 1, "needs more than one row in training")
    padder.append(
        with_fields(call, live_rows=padder.count(rows) if isinstance(rows, Dim) else None)
    )


def checked_edges(calls: Sequence[Call]) -> dict[Value, Size]:
    """Returns the edges that an aggregation checks, each with the number of its nodes."""
    written = {value.memory for call in calls for value in call.writes}
    found = {}
    for call in (call for call in calls if call.name in AGGREGATIONS):
        x, edges = values_in([fields(call)[name] for name in ("x", "edge_index")])
        if x.shape[-2] == call.results[0].shape[-2] and edges.memory not in written:
            found[edges] = x.shape[-2]
    return found


def needs_ids(call: Call) -> bool:
    """Tells whether it is an aggregation that reads something for each edge."""
    return call.name in AGGREGATIONS and any(map(fields(call).get, ("weight", "attr")))


def aggregate(padder: Padder, call: Call, with_ids: bool) -> None:
    """Appends an aggregation. Its padded edges are self loops of padded nodes."""
    given = fields(call)
    x, edges = values_in([given["x"], given["edge_index"]])
    sources, targets = x.shape[-2], call.results[0].shape[-2]
    if given["transposed"] or isinstance(x.shape[-1], Dim) or given.get("gate_x") is not None:
        raise mixes_rows(call)
    if DERIVED in (sources, targets, *edges.shape):
        raise call.graph_break("takes a size that varies, and is not that of any argument")
    if any(dims_in([value for name, value in given.items() if name != "num_rows"])):
        raise call.graph_break("takes a size that varies as a number", "make the size a tensor")

    # The gradient of eps is a sum over rows, and those of the edges sum over any leading axes.
    shared = ("eps", "weight", "attr") if any(dims_in(x.shape[:-2])) else ("eps",)
    sums_rows = any(padder.wants_gradient(given.get(name)) for name in shared)
    features = {name: rows for name in ("x", "x_dst") for rows in values_in(given.get(name))}
    if sums_rows:
        features = {name: padder.filled(rows, 0) for name, rows in features.items()}
    # An infinite eps would make NaN of these zeros, as it leaves nothing finite in any live row.
    keeps_zeros = padder.zeroed.issuperset(features.values()) and given.get("attr") is None
    for weight in values_in(given.get("weight")):  # so that zeros stay zeros in both passes
        given["weight"] = padder.filled(weight, 0)
    if edges.padded_axes():
        features = {name: indices.with_spare_rows(padder, features[name], -2) for name in features}
        given["num_rows"] = with_spare(targets)
    given |= padded_graph(padder, call, x, sources, targets, with_ids)
    padded = with_fields(call, **given | features)

    if is_longer := bool(edges.padded_axes()) and not isinstance(targets, Dim):
        shapes = ((*out.shape[:-2], with_spare(targets), out.shape[-1]) for out in call.results)
        padded = padded._replace(results=tuple(map(padder.like, call.results, shapes)))
    if sums_rows:
        padder.masking_gradients(padded)
    else:
        padder.append(padded)
    for longer, result in zip(padded.results, call.results, strict=True) if is_longer else ():
        padder.call(result, first_rows, longer, -2, targets)
    if keeps_zeros and call.name != "fused_ops::gin_layer":
        padder.zeroed.add(call.results[0])


def padded_graph(
    padder: Padder, call: Call, x: Value | None, sources: Size, targets: Size, with_ids: bool
) -> dict[str, Value | None]:
    """Returns a call's edges and their sorts, which all along them share. It gathers from `x`."""
    given = fields(call)
    edges, csr = values_in([given["edge_index"], given["csr"]])
    padded = padded_edges(padder, edges, sources, targets)
    if edges.padded_axes():
        sources, targets = with_spare(sources), with_spare(targets)
    graph: dict[str, Value | None] = {"edge_index": padded}
    if padded is not edges or csr not in (*padder.trace.inputs, *padder.trace.state):
        graph["csr"] = sorted_edges(padder, padded, targets, sources, False, with_ids)
    if "csr_t" in given and (padded is not edges or given["csr_t"] is None):
        graph["csr_t"] = None
        if padder.wants_gradient(x):
            graph["csr_t"] = sorted_edges(padder, padded, sources, targets, True, with_ids)
    return graph


def with_spare(size: Size) -> Size:
    """Returns the size of an axis once it has rows for padded indices to lead to."""
    return size if isinstance(size, Dim) else size + SPARE


def first_rows(x: Tensor, axis: int, rows: int) -> Tensor:
    """Takes the spare rows off again."""
    return x.narrow(axis, 0, rows).contiguous()


def padded_edges(padder: Padder, edges: Value, sources: Size, targets: Size) -> Value:
    """Returns `edges` with its padding between spare nodes, which a fixed size must be given."""
    extended = bool(edges.padded_axes())
    if sources == targets or not (extended or any(dims_in((sources, targets)))):
        return indices.into(padder, edges, sources, extended=extended)
    ends = []
    for row, size in enumerate((sources, targets)):
        end = padder.shared(padder.like(edges, edges.shape[1:]), Tensor.select, edges, 0, row)
        ends.append(indices.into(padder, end, size, extended=extended))
    return padder.shared(padder.like(edges), torch.stack, ends)


def sorted_edges(
    padder: Padder, edges: Value, rows: Size, cols: Size, transposed: bool, with_ids: bool
) -> Value:
    """Returns the csr of padded edges."""
    return padder.shared(padder.integers(), _sort_edges, edges, rows, cols, transposed, with_ids)


def _sort_edges(edges: Tensor, rows: int, cols: int, transposed: bool, with_ids: bool) -> Tensor:
    return SortEdges(edges, rows, cols, transposed, with_ids, False).run()
