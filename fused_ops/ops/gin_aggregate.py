"""`gin_aggregate` and `gine_aggregate`: check the arguments, sort if need be, and reduce."""

import torch
from torch import Tensor

from fused_ops._checks import check_floats, check_operand, require
from fused_ops.graph import Graph
from fused_ops.ops.aggregate import reduce_neighbours
from fused_ops.ops.message import PLAIN, Message
from fused_ops.ops.operator import Operator, Sharding
from fused_ops.ops.register import register
from fused_ops.ops.terms import (
    Features,
    GraphSize,
    Nodes,
    as_graph,
    count_edges,
    require_nodes,
    require_reduction,
    result_dtype,
)
from fused_ops.ops.traceable import traceable


@traceable
def gin_aggregate(
    x: Features,
    graph: Tensor | Graph,
    eps: float | Tensor = 0.0,
    out_dtype: torch.dtype | None = None,
    *,
    edge_weight: Tensor | None = None,
    reduce: str = "sum",
    size: GraphSize = None,
) -> Tensor:
    """Computes `out[i] = (1 + eps) * x[i] + sum(x[j] for each edge j -> i)`, rounded once.

    Args:
        x: `[..., N, F]`, or `(x_src, x_dst)` for a bipartite graph; `(x_src, None)` leaves the
            self term out.
        graph: a `[2, E]` edge_index (sources, then targets), which is sorted at each call, or a
            `Graph`.
        eps: a number or a one-element tensor.
        out_dtype: by default that of `x`, or autocast's.
        edge_weight: `[E]` or `[E, 1]` factors for the messages.
        reduce: "sum" (or "add"), "mean", "max" or "min" of the messages; 0 if there are none.
        size: `(N_src, N_dst)`, for when the features do not give both numbers.
    """
    nodes, reduction = require_nodes(x, graph, eps, size), require_reduction(reduce)
    message = PLAIN if edge_weight is None else Message(_require_weights(edge_weight, nodes, graph))
    dtype = result_dtype(out_dtype, x)
    return reduce_neighbours(nodes, as_graph(graph, nodes, message), message, reduction, dtype)


@traceable
def gine_aggregate(
    x: Features,
    graph: Tensor | Graph,
    edge_attr: Tensor,
    eps: float | Tensor = 0.0,
    out_dtype: torch.dtype | None = None,
    *,
    relu: bool = True,
    edge_weight: Tensor | None = None,
    reduce: str = "sum",
    size: GraphSize = None,
) -> Tensor:
    """Computes `out[i] = (1 + eps) * x[i] + sum(relu(x[j] + edge_attr[e]) for e = j -> i)`.

    `edge_attr` is `[E, F]`, in the order of the edges. `edge_weight` multiplies a message after
    its ReLU. The rest is as in `gin_aggregate`.
    """
    nodes, reduction = require_nodes(x, graph, eps, size), require_reduction(reduce)
    shape = count_edges(graph), nodes.x.shape[-1]
    require(
        check_floats("edge_attr", edge_attr)
        or check_operand("edge_attr", edge_attr, nodes.x, shape)
    )
    message = Message(_require_weights(edge_weight, nodes, graph), edge_attr, relu)
    dtype = result_dtype(out_dtype, x)
    return reduce_neighbours(nodes, as_graph(graph, nodes, message), message, reduction, dtype)


def _require_weights(weight: Tensor | None, nodes: Nodes, graph: Tensor | Graph) -> Tensor | None:
    if weight is None:
        return None
    if isinstance(weight, Tensor) and weight.dim() == 2 and weight.shape[1] == 1:
        weight = weight.squeeze(1)
    require(check_operand("edge_weight", weight, nodes.x, (count_edges(graph),)))
    return weight


@register(torch.ops.fused_ops.gin_aggregate.default)
class GinAggregate(Operator):
    """`torch.ops.fused_ops.gin_aggregate`, a composite that decomposes into the function above."""

    x: Tensor
    edge_index: Tensor
    eps: Tensor | float | None = None
    out_dtype: torch.dtype | None = None

    def decompose(self) -> Tensor:
        eps = 0.0 if self.eps is None else self.eps
        return gin_aggregate(self.x, self.edge_index, eps, self.out_dtype)

    def shardings(self) -> list[Sharding]:
        """Returns the ways to shard it in inference mode, which skips the decomposition."""
        return self.by_feature(self.x.ndim - 1, "x")


@register(torch.ops.fused_ops.gin_aggregate.float)
class GinAggregateWithNumber(GinAggregate):
    """The overload whose `eps` is a number."""
