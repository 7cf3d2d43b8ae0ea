"""Attention in three steps: a score for each edge and head, a softmax, and a weighted sum.

These functions check their arguments, sort the edges if need be, and call the operators.
"""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops._checks import (
    TYPE_NAMES,
    Refusal,
    check_edge_index,
    check_floats,
    differ,
    is_count,
    require,
)
from fused_ops.graph import Graph, sort_for_one_call
from fused_ops.ops.heads import Edges, HeadDots, HeadSums
from fused_ops.ops.operator import Operator
from fused_ops.ops.register import register
from fused_ops.ops.scores import LeakyScores
from fused_ops.ops.softmax import RowSoftmax
from fused_ops.ops.terms import check_batched_graphs, count_edges, result_dtype
from fused_ops.ops.traceable import traceable

_ops = torch.ops.fused_ops
Pair = Tensor | tuple[Tensor, Tensor]


@traceable
def gat_scores(
    x: Pair, graph: Tensor | Graph, edge_attr: Tensor | None = None, negative_slope: float = 0.2
) -> Tensor:
    """Scores each edge `e = j -> i` as GAT does: `leaky_relu(x_src[j] + x_dst[i] + edge_attr[e])`.

    Args:
        x: `(x_src, x_dst)`, each `[N, H]`: the features times their attention vectors. One tensor
            serves as both.
        graph: a `[2, E]` edge_index, which is sorted at each call, or a `Graph`.
        edge_attr: `[E, H]`.
        negative_slope: of the leaky ReLU.

    Returns:
        `[E, H]` in the order of the edges; float32, or float64 if any operand is.
    """
    return _leaky_scores(x, graph, None, edge_attr, negative_slope)


@traceable
def gatv2_scores(
    x: Pair,
    graph: Tensor | Graph,
    att: Tensor,
    edge_attr: Tensor | None = None,
    negative_slope: float = 0.2,
) -> Tensor:
    """Scores each edge as GATv2 does: `att . leaky_relu(x_src[j] + x_dst[i] + edge_attr[e])`.

    The features are `[N, H, C]`, `att` is `[1, H, C]` or `[H, C]`, and `edge_attr` is `[E, H, C]`.
    The rest is as in `gat_scores`.
    """
    require(check_floats("att", att))
    return _leaky_scores(x, graph, att[None] if att.dim() == 2 else att, edge_attr, negative_slope)


def _leaky_scores(
    x: Pair, graph: Tensor | Graph, att: Tensor | None, attr: Tensor | None, slope: float
) -> Tensor:
    pair = x if isinstance(x, (tuple, list)) else (x, x)
    if len(pair) != 2:
        raise TypeError(f"x must be a tensor or a pair (x_src, x_dst), got {len(pair)} items")
    x_src, x_dst = pair
    require(
        _check_nodes(("x_src", x_src), ("x_dst", x_dst), "N, H" if att is None else "N, H, C")
        or _check_graph(graph, x_src, x_src.shape[0], x_dst.shape[0])
        or _check_like("att", att, x_src, (1, *x_src.shape[1:]))
        or _check_like("edge_attr", attr, x_src, (count_edges(graph), *x_src.shape[1:]))
        or _check_number("negative_slope", slope)
    )
    edges = Edges.of(_sorted(graph, x_src.shape[0], x_dst.shape[0]), x_src)
    return LeakyScores(x_dst, x_src, attr, att, *edges, float(slope)).run()


@traceable
def dot_scores(
    query: Tensor,
    key: Tensor,
    graph: Tensor | Graph,
    edge_attr: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Scores each edge `e = j -> i` by `scale * query[i] . (key[j] + edge_attr[e])`.

    The features are `[N, H, C]`, `edge_attr` is `[E, H, C]`, and `scale` is by default
    `1 / sqrt(C)`. The rest is as in `gat_scores`.
    """
    require(
        _check_nodes(("key", key), ("query", query), "N, H, C")
        or _check_graph(graph, key, key.shape[0], query.shape[0])
        or _check_like("edge_attr", edge_attr, key, (count_edges(graph), *key.shape[1:]))
        or _check_number("scale", 1 if scale is None else scale)
    )
    factor = 1 / math.sqrt(max(key.shape[2], 1)) if scale is None else float(scale)
    edges = Edges.of(_sorted(graph, key.shape[0], query.shape[0]), key)
    return HeadDots(query, key, edge_attr, *edges, factor).run()


@traceable
def edge_softmax(scores: Tensor, graph: Tensor | Graph, num_nodes: int | None = None) -> Tensor:
    """Takes the softmax of `scores` over the edges that share a target, for each head.

    Args:
        scores: `[E, H]` or `[E]`, in the order of the edges.
        graph: a `[2, E]` edge_index, which is sorted at each call, or a `Graph`.
        num_nodes: the number of targets, which only a `Graph` knows by itself.

    Returns:
        The weights, shaped like `scores`; float32, or float64 for float64.
    """
    require(check_floats("scores", scores) or _check_graph(graph, scores, None, num_nodes))
    if scores.dim() not in (1, 2) or differ(scores.shape[:1], (count_edges(graph),)):
        wanted = f"[{count_edges(graph)}, H] or [{count_edges(graph)}]"
        raise ValueError(f"scores must have shape {wanted}, got {list(scores.shape)}")
    if scores.dim() == 1:
        return edge_softmax(scores.unsqueeze(1), graph, num_nodes).squeeze(1)
    if not isinstance(graph, Graph):
        if num_nodes is None:
            raise TypeError("edge_softmax needs num_nodes, or a Graph in place of edge_index")
        # The sources play no part, and their number is not known.
        graph = _sorted(graph[1].expand(2, -1), num_nodes, num_nodes)
    return normalized(scores, graph)


def normalized(scores: Tensor, graph: Graph) -> Tensor:
    """Runs `edge_softmax` on arguments that have been checked."""
    return RowSoftmax(scores, *Edges.of(graph)[:2], *graph.size[::-1]).run()


@traceable
def aggregate_heads(
    x: Tensor,
    graph: Tensor | Graph,
    weights: Tensor,
    edge_attr: Tensor | None = None,
    num_nodes: int | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Sums `weights[e, h] * (x[j, h] + edge_attr[e, h])` over each node's edges `e = j -> i`.

    Args:
        x: `[N_src, H, C]`.
        graph: a `[2, E]` edge_index, which is sorted at each call, or a `Graph`.
        weights: `[E, H]`, in the order of the edges.
        edge_attr: `[E, H, C]`.
        num_nodes: the number of targets; by default the Graph's, or that of the sources.
        out_dtype: by default that of `x`, or autocast's.

    Returns:
        `[N_dst, H, C]`, rounded once. A node with no incoming edge gets zeros.
    """
    require(
        _check_nodes(("x", x), ("x", x), "N, H, C")
        or _check_graph(graph, x, x.shape[0], num_nodes)
        or check_floats("weights", weights)
        or _check_like("weights", weights, x, (count_edges(graph), x.shape[1]))
        or _check_like("edge_attr", edge_attr, x, (count_edges(graph), *x.shape[1:]))
    )
    dtype = result_dtype(out_dtype, x)
    graph = _sorted(graph, x.shape[0], x.shape[0] if num_nodes is None else num_nodes)
    return weighted(x, graph, weights, edge_attr, dtype)


def weighted(
    x: Tensor, graph: Graph, weights: Tensor, attr: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Runs `aggregate_heads` on arguments that have been checked."""
    return HeadSums(x, weights, attr, *Edges.of(graph, x), graph.size[1], TYPE_NAMES[dtype]).run()


def _sorted(graph: Tensor | Graph, num_src: int, num_dst: int) -> Graph:
    if isinstance(graph, Graph):
        return graph
    return sort_for_one_call(graph, (num_src, num_dst), with_ids=True)


def _check_nodes(
    sources: tuple[str, Tensor], targets: tuple[str, Tensor], dims: str
) -> Refusal | None:
    """Checks node features, each given with its name. `dims` spells their dimensions."""
    for name, x in (sources, targets):
        if refusal := check_floats(name, x):
            return refusal
        if x.dim() != len(dims.split()):
            return Refusal(f"{name} must have shape [{dims}], got {list(x.shape)}")
    x_src, (name, x_dst) = sources[1], targets
    return _check_like(name, x_dst, x_src, (x_dst.shape[0], *x_src.shape[1:]))


def _check_like(name: str, value: Tensor | None, x: Tensor, shape: Sequence[int]) -> Refusal | None:
    """Checks that `value` is None, or floats of `shape` on the device of `x`."""
    if value is None:
        return None
    refusal = check_floats(name, value) or _check_device(name, value.device, x)
    if refusal is None and (value.dim() != len(shape) or differ(value.shape, shape)):
        return Refusal(f"{name} must have shape {list(shape)}, got {list(value.shape)}")
    return refusal


def _check_device(name: str, device: torch.device, x: Tensor) -> Refusal | None:
    if device != x.device:
        return Refusal(f"{name} is on {device}, but the other operands are on {x.device}")
    return None


def _check_graph(
    graph: Tensor | Graph, x: Tensor, num_src: int | None, num_dst: int | None
) -> Refusal | None:
    if num_dst is not None and not is_count(num_dst):
        return Refusal(f"num_nodes must be an integer, got {num_dst!r}", TypeError)
    if not isinstance(graph, Graph):
        refusal = check_batched_graphs(graph) or check_edge_index(graph)
        return refusal or _check_device("edge_index", graph.device, x)
    for side, own, given in zip(("source", "target"), graph.size, (num_src, num_dst), strict=True):
        if given is not None and given != own:
            return Refusal(f"graph has {own} {side} nodes, but the other arguments have {given}")
    return _check_device("graph", graph.device, x)


def _check_number(name: str, value: object) -> Refusal | None:
    """Checks for a plain number, since a tensor would lose its gradient."""
    if not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        return Refusal(f"{name} must be a number, got {type(value).__name__}", TypeError)
    return None


@register(_ops.gat_scores.default)
class GatScores(Operator):
    x_src: Tensor
    x_dst: Tensor
    edge_index: Tensor
    edge_attr: Tensor | None = None
    negative_slope: float = 0.2

    def decompose(self) -> Tensor:
        x = self.x_src, self.x_dst
        return gat_scores(x, self.edge_index, self.edge_attr, self.negative_slope)


@register(_ops.gatv2_scores.default)
class Gatv2Scores(Operator):
    x_src: Tensor
    x_dst: Tensor
    edge_index: Tensor
    att: Tensor
    edge_attr: Tensor | None = None
    negative_slope: float = 0.2

    def decompose(self) -> Tensor:
        x = self.x_src, self.x_dst
        return gatv2_scores(x, self.edge_index, self.att, self.edge_attr, self.negative_slope)


@register(_ops.dot_scores.default)
class DotScores(Operator):
    query: Tensor
    key: Tensor
    edge_index: Tensor
    edge_attr: Tensor | None = None
    scale: float | None = None

    def decompose(self) -> Tensor:
        return dot_scores(self.query, self.key, self.edge_index, self.edge_attr, self.scale)


@register(_ops.edge_softmax.default)
class EdgeSoftmax(Operator):
    scores: Tensor
    edge_index: Tensor
    num_nodes: int

    def decompose(self) -> Tensor:
        return edge_softmax(self.scores, self.edge_index, self.num_nodes)


@register(_ops.aggregate_heads.default)
class AggregateHeads(Operator):
    x: Tensor
    edge_index: Tensor
    weights: Tensor
    edge_attr: Tensor | None = None
    num_nodes: int | None = None

    def decompose(self) -> Tensor:
        arguments = self.x, self.edge_index, self.weights, self.edge_attr, self.num_nodes
        return aggregate_heads(*arguments)
