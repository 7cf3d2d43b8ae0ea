"""How patched attention uses `lin_edge(edge_attr)` without holding it, as it is edges x features.

Where the attention is linear in it, the Linear moves to the nodes' side. In GATv2 it is not, and
the edges are taken a chunk at a time. A `lin_edge` that is more than a Linear runs as in stock.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fused_ops._torch import nn_modules, tracers
from fused_ops.graph import Graph, sort_for_one_call
from fused_ops.ops.aggregate import reduce_neighbours
from fused_ops.ops.attention import weighted
from fused_ops.ops.heads import Edges, HeadDots, exact_dtype
from fused_ops.ops.message import Message
from fused_ops.ops.neighbours import zero_features
from fused_ops.ops.scores import LeakyScores
from fused_ops.ops.terms import Nodes
from fused_ops.pyg.mlp import first_linear

# A chunk of projected features may always have this many elements, and else twice the nodes'.
LEAST_CHUNK = 1 << 23
SUMS = "mean", "sum", "add"  # among the values of `fill_value`


def _plain_weight(lin: nn.Module, like: Tensor) -> Tensor | None:
    """Returns the weight as [H, C, D], if `lin` only multiplies by it. `like` is [..., H, C]."""
    if first_linear(lin) is not lin or nn_modules.tensor(lin, "bias") is not None:
        return None
    return nn_modules.tensor(lin, "weight").view(*like.shape[-2:], -1)


def with_summed_loops(attr: Tensor, graph: Graph, is_mean: bool) -> Tensor:
    """Gives each self loop the sum or the mean of its node's other edges, without atomics."""
    edge_index = Edges.of(graph).edge_index
    is_loop = (edge_index[0] == edge_index[1]).unsqueeze(1)
    terms = functional.pad(attr, (0, 1), value=1).masked_fill(is_loop, 0)  # the last one counts
    nodes = Nodes(zero_features(attr, (graph.size[0], terms.shape[1])), graph.size, None, 0.0)
    sums = reduce_neighbours(nodes, graph, Message(attr=terms), "sum", exact_dtype(attr))
    fills = sums[:, :-1] / sums[:, -1:].clamp(min=1) if is_mean else sums[:, :-1]
    # Each node has one loop, so the atomics of this gather's gradient add only zeros to it.
    return torch.where(is_loop, fills.to(attr.dtype).index_select(0, edge_index[1]), attr)


def gat_terms(attr: Tensor, lin: nn.Module, att_edge: Tensor) -> Tensor:
    """Returns `(lin(attr) * att_edge).sum(-1)`, which is [E, H]."""
    weight = _plain_weight(lin, att_edge)
    if weight is None:
        return (lin(attr).view(-1, *att_edge.shape[1:]) * att_edge).sum(-1)
    return functional.linear(attr, (weight * att_edge[0].unsqueeze(-1)).sum(1))


def gatv2_scores(
    x_src: Tensor,
    x_dst: Tensor,
    graph: Graph,
    att: Tensor,
    attr: Tensor,
    lin: nn.Module,
    slope: float,
) -> Tensor:
    """Returns the scores with `lin(attr)`. The backward pass projects each chunk again."""
    row = x_src.shape[1:]
    is_plain = tracers.runs_plainly() and not tracers.function_modes()
    weight = _plain_weight(lin, x_src) if is_plain else None
    if weight is not None and attr.shape[1] < row.numel():
        chunk = max(LEAST_CHUNK // row.numel(), sum(graph.size))
        if attr.shape[0] > chunk:
            # The chunks' gradients are added up in the dtype of these.
            x_src, x_dst = x_src.to(exact_dtype(x_src)), x_dst.to(exact_dtype(x_dst))
            operands = x_src, x_dst, att, weight.flatten(0, 1), slope
            chunks = Edges.of(graph).edge_index.split(chunk, 1), attr.split(chunk)
            score = partial(checkpoint, _score, use_reentrant=False, preserve_rng_state=False)
            return torch.cat([score(*part, *operands) for part in zip(*chunks, strict=True)])
    projected = lin(attr).view(-1, *row)
    return LeakyScores(x_dst, x_src, projected, att, *Edges.of(graph, x_src), slope).run()


def _score(
    edge_index: Tensor,
    attr: Tensor,
    x_src: Tensor,
    x_dst: Tensor,
    att: Tensor,
    weight: Tensor,
    slope: float,
) -> Tensor:
    edges = Edges.of(sort_for_one_call(edge_index, (len(x_src), len(x_dst)), with_ids=True))
    projected = functional.linear(attr, weight).view(-1, *x_src.shape[1:])
    return LeakyScores(x_dst, x_src, projected, att, *edges, slope).run()


class Folded(NamedTuple):
    """`TransformerConv`'s edge features before their Linear, which every head reads."""

    attr: Tensor  # [E, H, D], broadcast
    weight: Tensor  # [H, C, D]
    zeros: Tensor  # in place of the sources' features

    def scores(self, query: Tensor, graph: Graph, factor: float) -> Tensor:
        """Returns `factor * query[i] . lin(attr[e])` for each edge and head."""
        folded = torch.einsum("nhc,hcd->nhd", query, self.weight)
        return HeadDots(folded, self.zeros, self.attr, *Edges.of(graph), factor).run()

    def sums(self, weights: Tensor, graph: Graph) -> Tensor:
        """Returns each node's sum of `weights[e] * lin(attr[e])`."""
        sums = weighted(self.zeros, graph, weights, self.attr, self.attr.dtype)
        return torch.einsum("nhd,hcd->nhc", sums, self.weight)


def fold(attr: Tensor, lin: nn.Module, key: Tensor) -> Folded | None:
    """Returns the folded features, unless they or their gradient would be the larger."""
    weight = _plain_weight(lin, key)
    num_src, heads, width = key.shape
    wants_gradient = attr.requires_grad and torch.is_grad_enabled()
    if weight is None or attr.shape[1] >= (width if wants_gradient else heads * width):
        return None
    zeros = zero_features(attr, (num_src, heads, attr.shape[1]))
    return Folded(attr.unsqueeze(1).expand(-1, heads, -1), weight, zeros)
