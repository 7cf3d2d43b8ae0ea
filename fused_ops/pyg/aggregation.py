"""The steps that all patched layers share: checking a call, sorting its edges, and aggregating.

A `check_` function returns None and a `read_` function returns what it has read. Either returns a
`Refusal` instead if the call cannot be fused, and the caller then runs the stock code.
"""

from typing import cast

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing, aggr

from fused_ops import _pyg, _torch
from fused_ops._checks import Refusal, check_features, require
from fused_ops._library import check_gpu
from fused_ops._torch import dispatcher, nn_modules, tracers
from fused_ops.graph import Graph, flipped
from fused_ops.graph.sharing import shared_graph
from fused_ops.ops.aggregate import reduce_neighbours
from fused_ops.ops.attention import weighted
from fused_ops.ops.message import Message
from fused_ops.ops.terms import (
    EXTREMES,
    Features,
    Nodes,
    check_batched_graphs,
    check_kinds,
    read_sizes,
)

SizePair = tuple[int | None, int | None] | None
_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}


def read_reduction(layer: MessagePassing) -> str | Refusal:
    """Returns how the layer reduces its messages, if nothing else sees or changes them."""
    if tracers.cannot_hold_our_operators():
        return Refusal("it is being traced for TorchScript or ONNX")
    module: aggr.Aggregation = nn_modules.part(layer, "aggr_module")
    kind, state = nn_modules.class_of(module), layer.__dict__
    if kind not in _REDUCTIONS:
        return Refusal(f"the aggregation is {kind.__name__}")
    if state[_pyg.EXPLAINS]:
        return Refusal("an Explainer's masks are set")
    if state[_pyg.DECOMPOSED_LAYERS] != 1:
        return Refusal("decomposed_layers is set")
    for hooks in _pyg.PROPAGATE_HOOKS:
        if state[hooks]:
            return Refusal("it has a propagate, message or aggregate hook")
    is_stock = nn_modules.is_from(kind.reduce, aggr.Aggregation)
    if not is_stock or nn_modules.has_own_hooks(module, kind):
        return Refusal("its aggregation module has a hook, or a method of it was replaced")
    own = type(layer)
    for name in ("aggregate", _pyg.GATHER):
        if name in state or not nn_modules.is_from(getattr(own, name), MessagePassing):
            return Refusal(f"its {name} is overridden")
    # Dynamo misreads our descriptor on the class, so look only where a subclass may differ.
    inherited = (own.stock_class if "stock_class" in own.__dict__ else own).propagate
    inherited = own.__dict__.get("propagate", inherited)
    # An Explainer leaves PyG's own bound on the instance.
    on_instance = state["propagate"] if "propagate" in state else inherited  # noqa: SIM401
    if not (_pyg.is_stock_method(inherited) and _pyg.is_stock_method(on_instance)):
        return Refusal("its propagate is overridden")
    return _REDUCTIONS[kind]


def check_inputs(
    layer: MessagePassing, x: Features, edges: Tensor | Graph, eps: float | Tensor = 0.0
) -> Refusal | None:
    """Checks a layer's inputs, except for their sizes, which `read_nodes` checks."""
    return check_kinds(x, edges, eps) or check_x(layer, x if isinstance(x, Tensor) else x[0])


def check_x(layer: MessagePassing, x: Tensor) -> Refusal | None:
    if refusal := check_features("x", x):
        return refusal
    if layer.node_dim != -2 and layer.node_dim != x.dim() - 2:
        return Refusal(f"x has {x.dim()} dimensions, and node_dim is {layer.node_dim}")
    return check_for_kernels(x)


def has_heads(layer: MessagePassing, x: object) -> bool:
    """Tells whether the layer takes `x` for [N, H, C], as attention does."""
    return isinstance(x, Tensor) and x.dim() == 3 and layer.node_dim in (0, -3)


def check_for_kernels(x: Tensor) -> Refusal | None:
    """Checks that `x` is an ordinary tensor and, if it is on a GPU, that we can use that GPU."""
    if not _torch.is_ordinary(x):
        return Refusal(f"x is a {type(x).__name__}")
    reason = _why_not_on_gpu(x.get_device()) if x.is_cuda else None
    return None if reason is None else Refusal(reason)


@torch.compiler.assume_constant_result
def _why_not_on_gpu(index: int) -> str | None:
    refusal = check_gpu(index)
    return None if refusal is None else refusal.reason


def read_nodes(
    layer: MessagePassing,
    x: Features,
    edges: Tensor | Graph,
    eps: float | Tensor | None,
    size: SizePair,
) -> Nodes | Refusal:
    """Checks the sizes, and returns the nodes. `size` counts the messages' sources and targets."""
    nodes = read_sizes(x, edges, eps, size)
    is_flipped_graph = layer.flow == "target_to_source" and isinstance(edges, Graph)
    if is_flipped_graph and isinstance(nodes, Nodes) and nodes.size[0] != nodes.size[1]:
        return Refusal("flow is target_to_source on a bipartite Graph")
    return nodes


def graph_of(
    layer: MessagePassing, edges: Tensor | Graph, size: tuple[int, int], with_ids: bool
) -> Graph:
    """Returns the edges as a Graph in the direction of the layer's flow. Layers share the sort."""
    flip = layer.flow == "target_to_source"
    if isinstance(edges, Graph):
        return flipped(edges) if flip else edges
    edge_index, sorted_axis = edges, None
    if type(edges) is not Tensor and isinstance(edges, EdgeIndex):
        edge_index = edges.as_tensor()
        sorted_axis = 0 if edges.is_sorted_by_row else 1 if edges.is_sorted_by_col else None
    if flip:
        edge_index, sorted_axis = (
            edge_index.flip(0),
            None if sorted_axis is None else 1 - sorted_axis,
        )
    return shared_graph(layer, edge_index, size, with_ids, sorted_axis, edges)


def reduce_messages(
    layer: MessagePassing,
    nodes: Nodes,
    edges: Tensor | Graph,
    message: Message,
    reduction: str,
    dtype: torch.dtype,
) -> Tensor:
    """Sorts the edges and runs the fused aggregation. The call must have passed every check."""
    graph = graph_of(layer, edges, nodes.size, message.needs_ids())
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        nodes = _safe_from_writes(nodes, message, reduction)
    return reduce_neighbours(nodes, graph, message, reduction, dtype)


def sum_heads(
    layer: MessagePassing,
    nodes: Nodes,
    edges: Tensor | Graph,
    message: Message,
    dtype: torch.dtype,
) -> Tensor:
    """Runs the fused sum of [N, H, C] features, whose message has [E, H] weights and no ReLU."""
    graph = graph_of(layer, edges, nodes.size, with_ids=True)
    x = _safe_from_writes(nodes, message, "sum").x if torch.is_grad_enabled() else nodes.x
    return weighted(x, graph, cast("Tensor", message.weight), message.attr, dtype)


def _safe_from_writes(nodes: Nodes, message: Message, reduction: str) -> Nodes:
    """Clones `x` and `eps` where only our backward pass would read them.

    Code that works with the stock layer may write to them before the backward pass: users add
    residuals to x in place or clamp eps, and DDP broadcasts into a buffer such as eps.
    """
    x, size, x_dst, eps = nodes
    if message.relu or reduction in EXTREMES:
        reads_x = dispatcher.any_requires_grad(x, *message)
    else:
        reads_x = message.weight is not None and message.weight.requires_grad
    if x_dst is not None and x_dst.requires_grad and isinstance(eps, Tensor):
        eps = eps.clone()
    elif not reads_x:
        return nodes
    kept = x.clone() if reads_x else x
    return Nodes(kept, size, kept if x_dst is x else x_dst, eps)


def stock_edges(edge_index: Tensor | Graph, size: SizePair) -> tuple[Tensor, SizePair]:
    """Returns the arguments for PyG's code, which does not know a Graph."""
    if not isinstance(edge_index, Graph):
        require(check_batched_graphs(edge_index))
        return edge_index, size
    stated = zip(size or (None, None), edge_index.size, strict=True)
    if size and any(given is not None and given != own for given, own in stated):
        raise ValueError(f"size is {tuple(size)}, but the graph's is {edge_index.size}")
    return edge_index.edge_index, edge_index.size
