"""Attention's scores, softmax and weighted sum."""

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops.graph import Graph

Pair = Tensor | tuple[Tensor, Tensor]


def gat_scores(
    x: Pair, graph: Tensor | Graph, edge_attr: Tensor | None = None, negative_slope: float = 0.2
) -> Tensor:
    x_src, x_dst = (x, x) if isinstance(x, Tensor) else x
    leaked = _leaked(x_src, x_dst, graph, edge_attr, negative_slope)
    return _as_scores(leaked, x_src, x_dst, edge_attr)


def gatv2_scores(
    x: Pair,
    graph: Tensor | Graph,
    att: Tensor,
    edge_attr: Tensor | None = None,
    negative_slope: float = 0.2,
) -> Tensor:
    x_src, x_dst = (x, x) if isinstance(x, Tensor) else x
    leaked = _leaked(x_src, x_dst, graph, edge_attr, negative_slope)
    return _as_scores((leaked * att.double()).sum(-1), x_src, x_dst, att, edge_attr)


def dot_scores(
    query: Tensor,
    key: Tensor,
    graph: Tensor | Graph,
    edge_attr: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    sources, targets = _ends(graph)
    dots = (query.double()[targets] * _messages(key, sources, edge_attr)).sum(-1)
    scale = max(key.shape[-1], 1) ** -0.5 if scale is None else scale
    return _as_scores(dots * scale, query, key, edge_attr)


def edge_softmax(scores: Tensor, graph: Tensor | Graph, num_nodes: int | None = None) -> Tensor:
    wide, targets = scores.double(), _ends(graph)[1]
    zeros = wide.new_zeros(_count_targets(graph, num_nodes, 0), *wide.shape[1:])
    index = targets.view(-1, *[1] * (wide.dim() - 1)).expand_as(wide)
    tops = zeros.scatter_reduce(0, index, wide.detach(), "amax", include_self=False)
    terms = (wide - tops[targets]).exp()
    return _as_scores(terms / zeros.index_add(0, targets, terms)[targets], scores)


def aggregate_heads(
    x: Tensor,
    graph: Tensor | Graph,
    weights: Tensor,
    edge_attr: Tensor | None = None,
    num_nodes: int | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    sources, targets = _ends(graph)
    messages = _messages(x, sources, edge_attr) * weights.double().unsqueeze(-1)
    zeros = messages.new_zeros(_count_targets(graph, num_nodes, len(x)), *x.shape[1:])
    return zeros.index_add(0, targets, messages).to(out_dtype or x.dtype)


def _ends(graph: Tensor | Graph) -> tuple[Tensor, ...]:
    return (graph.edge_index if isinstance(graph, Graph) else graph.long()).unbind()


def _count_targets(graph: Tensor | Graph, num_nodes: int | None, default: int) -> int:
    if isinstance(graph, Graph):
        return graph.size[1]
    return default if num_nodes is None else num_nodes


def _messages(x: Tensor, sources: Tensor, attr: Tensor | None) -> Tensor:
    return x.double()[sources] if attr is None else x.double()[sources] + attr.double()


def _leaked(
    x_src: Tensor, x_dst: Tensor, graph: Tensor | Graph, attr: Tensor | None, slope: float
) -> Tensor:
    sources, targets = _ends(graph)
    return functional.leaky_relu(x_dst.double()[targets] + _messages(x_src, sources, attr), slope)


def _as_scores(exact: Tensor, *operands: Tensor | None) -> Tensor:
    is_wide = any(x is not None and x.dtype == torch.float64 for x in operands)
    return exact if is_wide else exact.float()
