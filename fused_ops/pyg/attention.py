"""What `GATConv`, `GATv2Conv` and `TransformerConv` fuse: all that they do along edges.

Their stock `forward` runs, with every option of it. The two GAT layers find their weights in
`edge_updater` and sum in `propagate`; `TransformerConv` does both in `propagate`. We stand in for
those two methods wherever `edge_update` and `message` are PyG's own, so subclasses are served too.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import cast

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import functional
from torch_geometric import EdgeIndex

from fused_ops import _pyg, _torch
from fused_ops._checks import Refusal, check_floats
from fused_ops._torch import nn_modules
from fused_ops.graph import Graph
from fused_ops.ops.attention import normalized, weighted
from fused_ops.ops.heads import Edges, HeadDots
from fused_ops.ops.message import Message
from fused_ops.ops.scores import LeakyScores
from fused_ops.ops.terms import check_kinds, count_edges
from fused_ops.pyg import edge_features
from fused_ops.pyg import propagate as any_message
from fused_ops.pyg.aggregation import check_for_kernels, graph_of, read_reduction, stock_edges
from fused_ops.pyg.decisions import Decisions, describe
from fused_ops.pyg.report import record

LAYERS = pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv
Method = Callable[..., Tensor]
Arguments = dict[str, object]
Pair = tuple[Tensor, Tensor | None]
_kinds = Decisions[type]()


def with_edge_index(
    layer: object, graph: Graph, args: tuple[object, ...], kwargs: Arguments
) -> tuple[tuple[object, ...], Arguments]:
    """Returns a call's arguments with the graph's edge_index, and its size, in place of `graph`."""
    if isinstance(layer, pyg.GATConv) and graph.size[0] != graph.size[1] and len(args) < 4:
        kwargs = kwargs | {"size": kwargs.get("size") or graph.size}
    if len(args) > 1:
        return (args[0], graph.edge_index, *args[2:]), kwargs
    return args, kwargs | {"edge_index": graph.edge_index}


def edge_updater(
    layer: pyg.MessagePassing,
    stock: Method,
    edges: Tensor | Graph,
    args: tuple[object, ...],
    kwargs: Arguments,
) -> Tensor:
    """Returns a GAT layer's attention weights. `stock` is the method that it has unpatched."""
    is_v2 = isinstance(layer, pyg.GATv2Conv)
    x = cast("Pair", kwargs.get("x" if is_v2 else "alpha"))
    attr, lin = cast("Tensor | None", kwargs.get("edge_attr")), nn_modules.part(layer, "lin_edge")
    attr = attr if is_v2 or lin is not None else None  # GATConv ignores what it cannot project
    size = _read_call(layer, edges, args, kwargs, x, 3 if is_v2 else 2)
    if isinstance(size, Refusal):
        return _run_stock(layer, stock, size, edges, args, kwargs)
    if refusal := _check_edge_attr(attr, lin, x[0], edges):
        return _run_stock(layer, stock, refusal, edges, args, kwargs)

    graph, (x_src, x_dst) = graph_of(layer, edges, size, with_ids=True), x
    x_dst = x_src.new_zeros(()).expand(size[1], *x_src.shape[1:]) if x_dst is None else x_dst
    x_src, x_dst = _safe_from_writes(layer, x_src, x_dst)
    attr = attr.unsqueeze(1) if attr is not None and attr.dim() == 1 else attr
    if attr is not None and layer.add_self_loops and _has_stock_forward(layer):
        attr = edge_features.with_repeatable_loops(attr, graph, layer.fill_value)
    att = nn_modules.tensor(layer, "att") if is_v2 else None
    slope = float(layer.negative_slope)
    if attr is not None and att is not None:
        scores = edge_features.gatv2_scores(x_src, x_dst, graph, att, attr, lin, slope)
    else:
        terms = None if attr is None else edge_features.gat_terms(attr, lin, layer.att_edge)
        scores = LeakyScores(x_dst, x_src, terms, att, *Edges.of(graph, x_src), slope).run()
    weights = _as_in_stock(normalized(scores, graph), x_src, att)
    record(layer, "fused attention", "", "sum", Message(weights))
    return _dropped(layer, weights)


def propagate(
    layer: pyg.MessagePassing,
    stock: Method,
    edges: Tensor | Graph,
    args: tuple[object, ...],
    kwargs: Arguments,
) -> Tensor:
    """Passes an attention layer's messages. `stock` is the method that it has unpatched."""
    if isinstance(layer, pyg.TransformerConv):
        out = _transform(layer, edges, args, kwargs)
        return (
            out if isinstance(out, Tensor) else _run_stock(layer, stock, out, edges, args, kwargs)
        )
    x, weights = cast("Pair", kwargs.get("x")), kwargs.get("alpha")
    size = _read_call(layer, edges, args, kwargs, x, 3)
    if isinstance(size, Refusal) or not _is_per_edge(weights, x[0], edges):
        return any_message.propagate(layer, stock, edges, args, kwargs)
    weights, (x_src,) = cast("Tensor", weights), _safe_from_writes(layer, x[0])
    record(layer, "fused attention", "", "sum", Message(weights))
    dtype = torch.promote_types(x_src.dtype, weights.dtype)
    return weighted(x_src, graph_of(layer, edges, size, with_ids=True), weights, None, dtype)


def _transform(
    layer: pyg.TransformerConv, edges: Tensor | Graph, args: tuple[object, ...], kwargs: Arguments
) -> Tensor | Refusal:
    query, key, value = (cast("Tensor", kwargs.get(name)) for name in ("query", "key", "value"))
    attr, lin = cast("Tensor | None", kwargs.get("edge_attr")), nn_modules.part(layer, "lin_edge")
    size = _read_call(layer, edges, args, kwargs, (key, query), 3)
    if isinstance(size, Refusal):
        return size
    if refusal := check_floats("query", query) or check_floats("value", value, key.device):
        return refusal
    if value.shape != key.shape or not _torch.is_ordinary(value):
        return Refusal("its values are not like its keys")
    if lin is not None and (attr is None or attr.dim() != 2):
        return Refusal("it has an edge_dim, and edge_attr is not [E, edge_dim]")
    if refusal := _check_edge_attr(attr, lin, key, edges):
        return refusal

    graph, factor = graph_of(layer, edges, size, with_ids=True), 1 / math.sqrt(layer.out_channels)
    query, key, value = _safe_from_writes(layer, query, key, value)
    folded = None if attr is None else edge_features.fold(attr, lin, key)
    attr = None if attr is None or folded else lin(attr).view(-1, *key.shape[1:])
    scores = HeadDots(query, key, attr, *Edges.of(graph, key), factor).run()
    if folded:
        scores = scores + folded.scores(query, graph, factor)
    weights = _as_in_stock(normalized(scores, graph), key, None)
    _pyg.keep_weights(layer, weights)
    record(layer, "fused attention", "", "sum", Message(weights, folded.attr if folded else attr))
    weights, dtype = _dropped(layer, weights), torch.promote_types(value.dtype, weights.dtype)
    out = weighted(value, graph, weights, attr, dtype)
    return out + folded.sums(weights, graph) if folded else out


def _run_stock(
    layer: pyg.MessagePassing,
    stock: Method,
    refusal: Refusal,
    edges: Tensor | Graph,
    args: tuple[object, ...],
    kwargs: Arguments,
) -> Tensor:
    record(layer, "stock", refusal.reason)
    if isinstance(edges, (Graph, list)) and not getattr(layer, "add_self_loops", False):
        edges, kwargs["size"] = stock_edges(edges, kwargs.get("size"))  # type: ignore[arg-type]
    return stock(edges, *args, **kwargs)


def _read_call(
    layer: pyg.MessagePassing,
    edges: Tensor | Graph,
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    x: Pair,
    dims: int,
) -> tuple[int, int] | Refusal:
    """Returns the numbers of sources and of targets. The features in `x` have `dims` dimensions."""
    description, state = describe(layer, x, edges), layer.__dict__
    kind = None if description is None else _kinds.get((description, dims))
    if kind is None:
        decision = _decide(layer, x, edges, dims)
        if isinstance(decision, Refusal):
            return decision
        kind = decision if description is None else _kinds.keep((description, dims), decision)
    if kind is not pyg.TransformerConv:
        if state[_pyg.EDGE_UPDATE_HOOKS[0]] or state[_pyg.EDGE_UPDATE_HOOKS[1]]:
            return Refusal("it has an edge_update hook")
        if "edge_update" in state or not nn_modules.is_from(type(layer).edge_update, kind):
            return Refusal("its edge_update is overridden")
        if not _pyg.is_stock_method(state.get("edge_updater", layer.stock_class.edge_updater)):
            return Refusal("its edge_updater is overridden")
        if isinstance(edges, Graph) and layer.add_self_loops:
            return Refusal("its forward cannot add self loops to a Graph")
    return (
        Refusal("it passes arguments by position") if args else _read_size(layer, edges, kwargs, x)
    )


def _decide(layer: pyg.MessagePassing, x: Pair, edges: Tensor | Graph, dims: int) -> type | Refusal:
    """Returns which of the three layers it is. It reads nothing that `describe` leaves out."""
    kind, reduction = (
        next(kind for kind in LAYERS if isinstance(layer, kind)),
        read_reduction(layer),
    )
    if isinstance(reduction, Refusal):
        return reduction
    if reduction != "sum":
        return Refusal(f"the aggregation is a {reduction}")
    if layer.flow != "source_to_target":
        return Refusal("flow is target_to_source")
    for name, owner in (("message", kind), ("update", pyg.MessagePassing)):
        if name in layer.__dict__ or not nn_modules.is_from(getattr(type(layer), name), owner):
            return Refusal(f"its {name} is overridden")
    if not isinstance(x, tuple):
        return Refusal("its features are not a pair")
    if refusal := check_kinds(x, edges, 0.0):
        return refusal
    if x[0].dim() != dims or (x[1] is not None and x[1].dim() != dims):
        return Refusal(f"its features do not have {dims} dimensions")
    if layer.node_dim != 0:
        return Refusal(f"node_dim is {layer.node_dim}")
    return check_for_kernels(x[0]) or kind


def _read_size(
    layer: pyg.MessagePassing, edges: Tensor | Graph, kwargs: Mapping[str, object], x: Pair
) -> tuple[int, int] | Refusal:
    (x_src, x_dst), stated = x, [kwargs.get("size")]
    if isinstance(edges, Graph):
        stated.append(edges.size)
    elif edges.dim() != 2 or edges.shape[0] != 2:
        return Refusal("edge_index is not [2, E]")
    elif type(edges) is not Tensor and isinstance(edges, EdgeIndex):
        stated = [_pyg.stated_size(layer, edges, stated[0])]
    if x_dst is not None and x_dst.shape[1:] != x_src.shape[1:]:
        return Refusal("its sources and targets differ in their heads")
    num_src, num_dst = x_src.shape[0], None if x_dst is None else x_dst.shape[0]
    for size in stated:
        if size is None:
            continue
        if not isinstance(size, (tuple, list)) or len(size) != 2:
            return Refusal("size is not a pair")
        num_dst = size[1] if num_dst is None else num_dst
        if any(n is not None and n != own for n, own in zip(size, (num_src, num_dst), strict=True)):
            return Refusal("size is not that of the features")
    return num_src, num_src if num_dst is None else num_dst


def _check_edge_attr(
    attr: Tensor | None, lin: object, x: Tensor, edges: Tensor | Graph
) -> Refusal | None:
    if attr is None:
        return None
    if lin is None:
        return Refusal("it is given edge_attr, and has no edge_dim")
    if refusal := check_floats("edge_attr", attr, x.device):
        return refusal
    if attr.dim() not in (1, 2) or attr.shape[0] != count_edges(edges):
        return Refusal("edge_attr does not have one row for each edge")
    return None


def _is_per_edge(weights: object, x: Tensor, edges: Tensor | Graph) -> bool:
    return (
        isinstance(weights, Tensor)
        and not check_floats("alpha", weights, x.device)
        and weights.shape == (count_edges(edges), x.shape[1])
    )


def _has_stock_forward(layer: pyg.MessagePassing) -> bool:
    forward = layer.stock_class.forward
    return "forward" not in layer.__dict__ and any(
        nn_modules.is_from(forward, kind) for kind in LAYERS
    )


def _safe_from_writes(layer: pyg.MessagePassing, *features: Tensor) -> tuple[Tensor, ...]:
    """Copies what only our backward pass reads, if a `forward` of the user's could write to it."""
    if not torch.is_grad_enabled() or _has_stock_forward(layer):
        return features
    return tuple(x.clone() for x in features)


def _as_in_stock(weights: Tensor, *operands: Tensor | None) -> Tensor:
    """Casts to the dtype that stock returns them in, on which dropout's mask may depend too."""
    if weights.is_cuda and torch.is_autocast_enabled("cuda"):  # whose exp gives float32
        return weights
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in operands if x is not None])
    return weights if dtype == weights.dtype else weights.to(dtype)


def _dropped(layer: pyg.MessagePassing, weights: Tensor) -> Tensor:
    if layer.dropout == 0:
        return weights
    return functional.dropout(weights, p=layer.dropout, training=layer.training)
