"""Whether a layer's propagation is one that we compute, and in which terms.

Each reader returns its value or a `Refusal`, on which the stock code runs.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing, aggr

from fused_ops import _torch
from fused_ops._checks import Refusal, check_features, require
from fused_ops._library import check_gpu
from fused_ops._torch import dispatcher, nn_modules, tracers
from fused_ops.graph import Graph, flipped
from fused_ops.graph.sharing import shared_graph
from fused_ops.ops.aggregate import reduce_neighbours
from fused_ops.ops.terms import Features, Message, Nodes, SelfTerm, check_batched_graphs, read_nodes

Size = tuple[int | None, int | None] | None
_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
_HOOKS = [
    f"_{stage}_forward_{when}"
    for stage in ("propagate", "message", "aggregate", "message_and_aggregate")
    for when in ("pre_hooks", "hooks")
]


class Plan(NamedTuple):
    nodes: Nodes
    reduction: str
    edges: Tensor | Graph
    flip: bool  # messages go from row 1 of the edges to row 0
    sorted_axis: int | None  # the row that is ascending already
    given: Tensor | Graph  # before it was unwrapped

    def graph(self, layer: MessagePassing, message: Message) -> Graph:
        edges, axis = self.edges, self.sorted_axis
        if isinstance(edges, Graph):
            return flipped(edges) if self.flip else edges
        assert isinstance(self.given, Tensor)
        if self.flip:
            edges, axis = edges.flip(0), None if axis is None else 1 - axis
        return shared_graph(layer, edges, self.nodes.size, message.needs_ids(), axis, self.given)

    def reduce(self, layer: MessagePassing, message: Message, dtype: torch.dtype) -> Tensor:
        nodes, graph = self.nodes, self.graph(layer, message)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            nodes = self._safe_from_writes(message)
        return reduce_neighbours(nodes, graph, message, self.reduction, dtype)

    def _safe_from_writes(self, message: Message) -> Nodes:
        """Copies what our backward pass reads and the stock one does not.

        Users add residuals to x in place, and DDP broadcasts into a buffer such as eps.
        """
        x, size, self_term = self.nodes
        if message.relu or self.reduction in ("max", "min"):
            reads_x = dispatcher.records_gradient((x, *message))
        else:
            reads_x = message.weight is not None and message.weight.requires_grad
        eps, x_dst = self_term or (0.0, x)
        reads_buffer = x_dst.requires_grad and isinstance(eps, Tensor) and not eps.requires_grad
        if not (reads_x or reads_buffer):
            return self.nodes
        kept, eps = (
            x.clone() if reads_x else x,
            cast("Tensor", eps).clone() if reads_buffer else eps,
        )
        return Nodes(kept, size, self_term and SelfTerm(eps, kept if x_dst is x else x_dst))


def read_reduction(layer: MessagePassing) -> str | Refusal:
    """How the layer reduces its messages, if nothing else sees or changes them."""
    if tracers.cannot_hold_our_operators():
        return Refusal("it is being traced for TorchScript or ONNX")
    module: aggr.Aggregation = nn_modules.part(layer, "aggr_module")
    state = layer.__dict__
    kind = nn_modules.class_of(module)
    if kind not in _REDUCTIONS:
        return Refusal(f"the aggregation is {kind.__name__}")
    if state["_explain"]:
        return Refusal("an Explainer's masks are set")
    if state["_decomposed_layers"] != 1:
        return Refusal("decomposed_layers is set")
    for hooks in _HOOKS:
        if state[hooks]:
            return Refusal("it has a propagate, message or aggregate hook")
    if nn_modules.has_own_hooks(module, kind) or not nn_modules.is_from(
        kind.reduce, aggr.Aggregation
    ):
        return Refusal("its aggregation module has a hook, or a method of it was replaced")
    own = type(layer)
    for name in ("aggregate", "_index_select"):
        if name in state or not nn_modules.is_from(getattr(own, name), MessagePassing):
            return Refusal(f"its {name} is overridden")
    # Dynamo misreads our descriptor on the class, so look only where a subclass may differ.
    inherited = (own.stock_class if "stock_class" in own.__dict__ else own).propagate
    inherited = own.__dict__.get("propagate", inherited)
    # An Explainer leaves PyG's own bound on the instance.
    if not _is_pygs(inherited) or ("propagate" in state and not _is_pygs(state["propagate"])):
        return Refusal("its propagate is overridden")
    return _REDUCTIONS[kind]


def read_plan(
    layer: MessagePassing,
    reduction: str,
    x: Features,
    given: Tensor | Graph,
    size: Size,
    eps: float | Tensor = 0.0,
) -> Plan | Refusal:
    """`size` counts the sources and the targets of the messages."""
    edges, axis = given, None
    if isinstance(given, EdgeIndex):
        edges = given.as_tensor()
        axis = 0 if given.is_sorted_by_row else 1 if given.is_sorted_by_col else None
    nodes = read_nodes(x, edges, eps, size)
    if isinstance(nodes, Refusal):
        return nodes
    flip = layer.flow == "target_to_source"
    if flip and isinstance(edges, Graph) and nodes.size[0] != nodes.size[1]:
        return Refusal("flow is target_to_source on a bipartite Graph")
    return _check_placement(layer, nodes.x) or Plan(nodes, reduction, edges, flip, axis, given)


def check_x(layer: MessagePassing, x: Tensor) -> Refusal | None:
    return check_features("x", x) or _check_placement(layer, x)


def _check_placement(layer: MessagePassing, x: Tensor) -> Refusal | None:
    if not _torch.is_ordinary(x):
        return Refusal(f"x is a {type(x).__name__}")
    if layer.node_dim != -2 and layer.node_dim != x.dim() - 2:
        return Refusal(f"x has {x.dim()} dimensions, and node_dim is {layer.node_dim}")
    reason = _why_not_on_gpu(x.get_device()) if x.is_cuda else None
    return None if reason is None else Refusal(reason)


@torch.compiler.assume_constant_result
def _why_not_on_gpu(index: int) -> str | None:
    refusal = check_gpu(index)
    return None if refusal is None else refusal.reason


def _is_pygs(propagate: object) -> bool:
    """Whether it is PyG's generic `propagate`, or one that PyG generated."""
    home = getattr(propagate, "__globals__", {}).get("__name__", "")
    return home == MessagePassing.__module__ or home.endswith("_propagate")


def stock_edges(edge_index: Tensor | Graph, size: Size) -> tuple[Tensor, Size]:
    """The arguments for PyG's code, which does not know a Graph."""
    if not isinstance(edge_index, Graph):
        require(check_batched_graphs(edge_index))
        return edge_index, size
    stated = zip(size or (None, None), edge_index.size, strict=True)
    if size and any(given is not None and given != own for given, own in stated):
        raise ValueError(f"size is {tuple(size)}, but the graph's is {edge_index.size}")
    return edge_index.edge_index, edge_index.size
