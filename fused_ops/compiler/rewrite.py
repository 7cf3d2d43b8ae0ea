"""Replacing what patterns.py finds, where that is faster.

The graph is functional, so the replaced nodes may have other users: they then stay, for those.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, cast

import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import Argument

from fused_ops._checks import TYPE_NAMES
from fused_ops._library import check_gpu
from fused_ops._torch import Overload
from fused_ops._torch.inductor import (
    KeywordArg,
    call,
    insert_call,
    match,
    size_hint,
    uses_cuda_graphs,
)
from fused_ops.compiler.lookups import Lookup, find_lookups, joint_table
from fused_ops.compiler.nodes import CAST, Identities, aten, is_tensor, len_of, origin, value
from fused_ops.compiler.patterns import Index, NeighbourSum, find_neighbour_sum
from fused_ops.ops.aggregate import Aggregate
from fused_ops.ops.aggregate_lookup import AggregateLookup

_ops = torch.ops.fused_ops
_SUM = call(aten.sum.dim_IntList, KeywordArg("x"), KeywordArg("dims"))
# Below these a sort costs more than Inductor's scatter: (columns, edges times columns).
_WORTH_SORTING = {"cpu": (16, 1 << 16), "cuda": (32, 1 << 23)}
# Without CUDA graphs, a fused sum must also repay the host for launching it.
_LAUNCH_FACTOR = 2


class Decision(NamedTuple):
    node: str
    operator: str  # that it became
    reason: str = ""  # why it was left instead


def rewrite(graph: fx.Graph) -> list[Decision]:
    nodes = list(graph.nodes)
    sums = [found for node in nodes if (found := find_neighbour_sum(node))]
    decisions = list(_fuse_neighbour_sums(sums, nodes)) if sums else []
    decisions += [Decision(node.name, "col_sum") for node in nodes if _fuse_column_sum(node)]
    if decisions:
        graph.eliminate_dead_code()
    return decisions


def _why_no_kernel(device: torch.device) -> str | None:
    if device.type not in _WORTH_SORTING:
        return f"it is on {device.type}"
    refusal = check_gpu(device.index) if device.type == "cuda" else None
    return None if refusal is None else refusal.reason


def _fuse_column_sum(node: Node) -> bool:
    """Replaces a sum by `col_sum` where that pays.

    Inductor fuses other sums with their producers, and tunes static ones for their shape.
    """
    parts = match(_SUM, node)
    if parts is None or node.kwargs.get("keepdim") or origin(parts["x"]).op != "placeholder":
        return False
    x = value(parts["x"])
    if (
        x.dim() >= 2
        and list(cast("list[int] | None", parts["dims"]) or ()) in ([0], [-x.dim()])
        and not _why_no_kernel(x.device)
        and is_tensor(parts["x"], x.shape)
        and is_tensor(node, x.shape[1:])
        and not all(isinstance(size, int) for size in x.shape)
    ):
        fused = insert_call(node, _ops.col_sum.default, parts["x"], None, value(node).dtype)
        node.replace_all_uses_with(fused)
        return True
    return False


def _why_not(found: NeighbourSum, identities: Identities, training: bool) -> str | None:
    x, gate = value(found.messages.x), found.messages.gate
    if gate and not (
        identities[gate.src.vector] == identities[found.dst.vector]
        and is_tensor(gate.x, value(found.result).shape)
    ):
        return "its mask is not that of a ReLU's gradient"
    if reason := _why_no_kernel(x.device):
        return reason
    least_width, least_work = _WORTH_SORTING[x.device.type]
    if x.is_cuda and not uses_cuda_graphs():
        least_work *= _LAUNCH_FACTOR
    width, edges = size_hint(x.shape[1]), size_hint(value(found.dst.vector).shape[0])
    if edges is None:  # they were filtered, which leaves about one for each node or more
        edges = size_hint(x.shape[0])
    if width is None or edges is None or width < least_width or width * edges < least_work:
        return "it is too small to repay a sort"
    if _lookups(found, training):
        return None
    # Storing edge features pays only while malloc recycles their memory.
    costly = width * edges * x.element_size() > 32 << 20
    if x.is_cpu and costly and not training and _is_computed_in_place(found.messages.form.attr):
        return "its edge features would have to be written out"
    return None


def _lookups(found: NeighbourSum, training: bool) -> list[Lookup]:
    """Returns the lookups behind the edge features, if `aggregate_lookup` can take them in."""
    weight, attr, _ = found.messages.form
    return find_lookups(attr) if attr and value(attr).is_cpu and not (weight or training) else []


def _is_computed_in_place(attr: Node | None) -> bool:
    """Tells whether Inductor would compute these edge features in its scatter, unstored."""
    node = attr and origin(attr)
    if node is None or node.op != "call_function" or len(node.users) > 1:
        return False
    return node.target not in (aten.mm.default, aten.addmm.default)


def _fuse_neighbour_sums(sums: list[NeighbourSum], nodes: list[Node]) -> Iterator[Decision]:
    identities, place = Identities(nodes), {node: place for place, node in enumerate(nodes)}
    training = any(node.name.startswith("tangents") for node in nodes if node.op == "placeholder")
    by_graph: dict[Hashable, list[NeighbourSum]] = {}
    for found in sorted(sums, key=lambda found: place[found.result]):
        if reason := _why_not(found, identities, training):
            _add_in_float64(found.scatter)
            yield Decision(found.result.name, "", reason)
            continue
        sides = (found.messages.src, found.messages.x), (found.dst, found.result)
        key = tuple((identities[end.vector], end.wraps, str(len_of(rows))) for end, rows in sides)
        by_graph.setdefault(key, []).append(found)

    replacements: dict[Node, Node] = {}
    for group in by_graph.values():
        edges = _sort(group[0], any(found.messages.needs_ids() for found in group))
        for found in group:
            replacements[found.result], operator = _aggregate(found, edges, training)
            yield Decision(found.result.name, operator)
    for old, new in replacements.items():  # last, as one sum's result is the next one's operand
        old.replace_all_uses_with(new)


def _add_in_float64(scatter: Node) -> None:
    """Has a scatter that we leave to Inductor add in float64.

    Inductor adds one term at a time, which at a hub would drift, and in 16 bits stall.
    """
    dtype = value(scatter).dtype
    if dtype == torch.float64 or value(scatter).device.type not in _WORTH_SORTING:
        return
    insert = functools.partial(insert_call, scatter)

    def widened(node: Node) -> Node:
        return insert(CAST, node, torch.float64) if value(node).is_floating_point() else node

    wide = insert(cast("Overload", scatter.target), *fx.map_arg(scatter.args, widened))
    scatter.replace_all_uses_with(insert(CAST, wide, dtype))


def _sort(found: NeighbourSum, with_ids: bool) -> tuple[Node, Node]:
    """Adds the nodes that sort the edges, and returns edge_index and csr."""
    insert = functools.partial(insert_call, found.result)
    num_rows, size = found.num_rows, len_of(found.messages.x)
    num_cols = size if isinstance(size, int) else insert(aten.sym_size.int, found.messages.x, 0)
    rows = [_row(found.messages.src, num_cols, insert), _row(found.dst, num_rows, insert)]
    edges = insert(aten.cat.default, rows)
    return edges, insert(_ops.sort_edges.default, edges, num_rows, num_cols, False, with_ids, False)


def _aggregate(found: NeighbourSum, edges: tuple[Node, Node], training: bool) -> tuple[Node, str]:
    messages, insert = found.messages, functools.partial(insert_call, found.result)
    x = insert(CAST, messages.x, messages.cast) if messages.cast else messages.x
    weight, attr, relu = messages.form
    kind: type[Aggregate | AggregateLookup] = Aggregate
    operands: dict[str, Argument] = {"attr": attr, "relu": relu}
    if lookups := _lookups(found, training):
        kind, codes = AggregateLookup, [lookup.codes for lookup in lookups]
        operands = {"table": joint_table(lookups, insert), "codes": codes, "relu": relu}
    if weight:
        operands["weight"] = insert(aten.select.int, weight, 1, 0)
    if gate := messages.gate:
        operands |= {"gate_x": gate.x, "gate_attr": gate.form.attr, "gate_by_row": True}
    self_eps, eps, x_dst = found.self_term
    operands |= {"x_dst": None if x_dst is x else x_dst, "self_eps": self_eps, "eps": eps}
    given = [
        name for name, operand in operands.items() if operand is not None and operand is not False
    ]
    sorted_edges = (*edges, None) if kind is Aggregate else edges  # with no csr_t
    leading = x, *sorted_edges, found.num_rows, False, TYPE_NAMES[value(found.result).dtype]
    fused = insert(kind.op, *kind(*leading, **operands).values())  # type: ignore[arg-type]
    return fused, f"{'aggregate_lookup' if lookups else 'aggregate'}({', '.join(['x', *given])})"


def _row(index: Index, size: int | Node, insert: Callable[..., Node]) -> Node:
    """Returns the index as an int64 row of an edge_index."""
    vector = insert(CAST, index.vector, torch.int64)
    if index.wraps:
        wrapped = insert(aten.add.Tensor, vector, size)
        from_the_end = insert(aten.lt.Scalar, vector, 0), insert(aten.ge.Scalar, wrapped, 0)
        vector = insert(
            aten.where.self, insert(aten.logical_and.default, *from_the_end), wrapped, vector
        )
    return insert(aten.unsqueeze.default, vector, 0)
