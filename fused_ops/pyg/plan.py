"""Whether a layer's propagation is one that we compute, and in which terms.

Each reader returns its value or a `Refusal`, on which the stock code runs.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing, aggr

from fused_ops import _torch
from fused_ops._checks import Refusal
from fused_ops.graph import Graph, flipped
from fused_ops.graph.sharing import shared_graph
from fused_ops.ops.terms import Features, Message, Nodes, read_nodes

Size = tuple[int | None, int | None] | None
_REDUCTIONS = {aggr.SumAggregation: "sum", aggr.MeanAggregation: "mean"}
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
    origin: Tensor | Graph  # what the caller gave

    def graph(self, layer: MessagePassing, message: Message) -> Graph:
        edges, axis, origin = self.edges, self.sorted_axis, self.origin
        if isinstance(edges, Graph) or isinstance(origin, Graph):
            assert isinstance(edges, Graph)
            return flipped(edges) if self.flip else edges
        if self.flip:
            edges, axis = edges.flip(0), None if axis is None else 1 - axis
        return shared_graph(layer, edges, self.nodes.size, message.needs_ids(), axis, origin)


def read_reduction(layer: MessagePassing) -> str | Refusal:
    """How the layer reduces its messages, if nothing else sees or changes them."""
    if torch.jit.is_tracing() or (torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export()):
        return Refusal("it is being traced for TorchScript or ONNX")
    module, state = _torch.part(layer, "aggr_module"), layer.__dict__
    kind = _torch.class_of(module)
    if kind not in _REDUCTIONS:
        return Refusal(f"the aggregation is {kind.__name__}")
    if state["_explain"]:
        return Refusal("an Explainer's masks are set")
    if state["_decomposed_layers"] != 1:
        return Refusal("decomposed_layers is set")
    for hooks in _HOOKS:
        if state[hooks]:
            return Refusal("it has a propagate, message or aggregate hook")
    if _torch.has_own_hooks(module) or not _torch.is_from(kind.reduce, aggr.Aggregation):
        return Refusal("its aggregation module has a hook, or a method of it was replaced")
    if "aggregate" in state or not _torch.is_from(type(layer).aggregate, MessagePassing):
        return Refusal("its aggregate is overridden")
    return _REDUCTIONS[kind]


def read_plan(
    layer: MessagePassing,
    reduction: str,
    x: Features,
    given: Tensor | Graph,
    size: Size,
    eps: float | Tensor = 0.0,
) -> Plan | Refusal:
    edges, axis, flip = given, None, layer.flow == "target_to_source"
    if isinstance(given, EdgeIndex):
        edges, size = given.as_tensor(), given.sparse_size()
        axis = 0 if given.is_sorted_by_row else 1 if given.is_sorted_by_col else None
    if size is not None and not isinstance(size, (tuple, list)):
        return Refusal("size is not a pair")
    if flip:
        # PyG's generated propagate and its generic one then take the messages from different sides.
        if isinstance(x, (tuple, list)) and x and x[0] is not x[-1]:
            return Refusal("flow is target_to_source on a bipartite graph")
        size = size and size[::-1]
    nodes = read_nodes(x, edges, eps, size)
    if isinstance(nodes, Refusal):
        return nodes
    if not _torch.is_ordinary(nodes.x):
        return Refusal(f"x is a {type(nodes.x).__name__}")
    if layer.node_dim != -2 and layer.node_dim != nodes.x.dim() - 2:
        return Refusal(f"node_dim is {layer.node_dim}")
    return Plan(nodes, reduction, edges, flip, axis, given)


def stock_edges(edge_index: Tensor | Graph, size: Size) -> tuple[Tensor, Size]:
    """The arguments for PyG's code, which does not know a Graph."""
    if not isinstance(edge_index, Graph):
        return edge_index, size
    stated = zip(size or (None, None), edge_index.size, strict=True)
    if size and any(given is not None and given != own for given, own in stated):
        raise ValueError(f"size is {tuple(size)}, but the graph's is {edge_index.size}")
    return edge_index.edge_index, edge_index.size
