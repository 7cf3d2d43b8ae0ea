"""The rules of attention's operators.

Padded edges join padded nodes only, so no live score, weight or sum reads padding, in either pass.
"""

from fused_ops.replay.fuse.operators import fields, with_fields
from fused_ops.replay.pad import indices
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules.operators import first_rows, padded_graph, with_spare
from fused_ops.replay.pad.rules.table import mixes_rows, rule
from fused_ops.replay.pad.sizes import Size
from fused_ops.replay.trace import DERIVED, Call, Dim, Value, dims_in, values_in


def _with_padded_graph(
    padder: Padder, call: Call, sources: Size, targets: Size, nodes: dict[str, Value]
) -> Call:
    """Returns the call on padded edges. `nodes` are its features, the gathered ones first."""
    given = fields(call)
    (edges,) = values_in(given["edge_index"])
    numbers = [value for name, value in given.items() if name not in ("num_rows", "num_cols")]
    rows = [x.shape[1:] for x in call.operands() if x.dtype.is_floating_point]
    if given.get("transposed") or any(dims_in((numbers, rows))):
        raise mixes_rows(call)
    if DERIVED in (sources, targets, *edges.shape):
        raise call.graph_break("takes a size that varies, and is not that of any argument")
    gathered = next(iter(nodes.values()), None)
    changes: dict[str, object] = {**padded_graph(padder, call, gathered, sources, targets, True)}
    if edges.padded_axes():
        nodes = {name: indices.with_spare_rows(padder, x, 0) for name, x in nodes.items()}
        counts = {"num_rows": with_spare(targets), "num_cols": with_spare(sources)}
        changes |= {name: count for name, count in counts.items() if name in given}
    return with_fields(call, **changes, **nodes)


@rule("fused_ops::head_dots fused_ops::leaky_scores", shares_sorts=True)
def _scores(padder: Padder, call: Call) -> None:
    given = fields(call)
    other, own = values_in([given["other"], given["own"]])
    sizes = other.shape[0], own.shape[0]
    if not padder.wants_gradient(given.get("att")):
        return padder.append(_with_padded_graph(padder, call, *sizes, {"other": other, "own": own}))
    # The gradient of `att` is a sum over all edges.
    nodes = {"other": padder.filled(other, 0), "own": padder.filled(own, 0)}
    attr = padder.filled(given["attr"], 0) if isinstance(given["attr"], Value) else None
    padded = _with_padded_graph(padder, call, *sizes, nodes)
    return padder.masking_gradients(with_fields(padded, attr=attr))


@rule("fused_ops::head_terms")
def _terms(padder: Padder, call: Call) -> None:
    x, *vectors = values_in([fields(call)[name] for name in ("x", "att_src", "att_dst")])
    if any(dims_in(x.shape[1:])):
        raise mixes_rows(call)
    if not any(map(padder.wants_gradient, vectors)):  # which are sums over the rows
        return padder.append(call)
    return padder.masking_gradients(with_fields(call, x=padder.filled(x, 0)))


@rule("fused_ops::row_softmax", shares_sorts=True)
def _softmax(padder: Padder, call: Call) -> None:
    sizes = fields(call)["num_cols"], fields(call)["num_rows"]
    sources, targets = (size if isinstance(size, int | Dim) else DERIVED for size in sizes)
    padder.append(_with_padded_graph(padder, call, sources, targets, {}))


@rule("fused_ops::head_sums", shares_sorts=True)
def _sums(padder: Padder, call: Call) -> None:
    (x, edges), (out,) = values_in([fields(call)["x"], fields(call)["edge_index"]]), call.results
    targets = out.shape[0]
    padded = _with_padded_graph(padder, call, x.shape[0], targets, {"x": x})
    if isinstance(targets, Dim) or not edges.padded_axes():
        return padder.append(padded)
    longer = padder.like(out, (with_spare(targets), *out.shape[1:]))
    padder.append(padded._replace(results=(longer,)))
    padder.call(out, first_rows, longer, 0, targets)
    return None
