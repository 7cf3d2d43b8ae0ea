"""One call of a patched layer: decide whether ours gives what PyG's would, and if so run it."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GINConv, GINEConv, MessagePassing, aggr

from fused_ops import _torch
from fused_ops._checks import INDICES, check_operand
from fused_ops.graph import Graph, can_keep
from fused_ops.ops import shortcut
from fused_ops.ops.aggregate import Aggregate
from fused_ops.ops.gin_aggregate import Nodes, autocast_dtype, check_edge_attr, check_nodes
from fused_ops.ops.gin_layer import ONLY_ON_THE_CPU, check_linears, one_pass, why_not_one_pass
from fused_ops.ops.sort_edges import check_csr
from fused_ops.pyg import recent
from fused_ops.pyg.adjacency import Adjacency, read_adjacency
from fused_ops.pyg.mlp import first_linear, read_mlp
from fused_ops.pyg.report import record

_HOOKS = [
    f"_{stage}_forward_{when}"
    for stage in ("propagate", "message", "aggregate", "message_and_aggregate")
    for when in ("pre_hooks", "hooks")
]
_STOCK_METHODS = {
    gine: {
        name: getattr(kind, name)
        for name in ("message", "aggregate", "message_and_aggregate", "update")
    }
    for gine, kind in ((False, GINConv), (True, GINEConv))
}


def fused_forward(
    layer: MessagePassing, x: Any, edge_index: Any, size: Any, gine: bool, edge_attr: Any = None
) -> Tensor | None:
    """The layer's output, or None if the stock code must run."""
    try:
        mean = _check_layer(layer, gine)
    except ValueError as error:
        return _left_to_stock(layer, error)
    if _torch.is_cuda(x) and not (gine or mean) and size is None and _torch.nothing_intercepts():
        out = _usual_gpu_call(layer, x, edge_index)
        if out is not None:
            return out
    try:
        adjacency = read_adjacency(layer, edge_index, size, mean)
        nodes = _read_nodes(layer, x, adjacency)
        if gine:
            nodes, edge_attr = _read_gine(layer, nodes, edge_attr, adjacency)
    except (TypeError, ValueError) as error:
        return _left_to_stock(layer, error)

    network = layer.nn
    dtype = _dtype_for(network, nodes.x, _stock_dtype(nodes, edge_attr))
    edges = adjacency.edges(layer, nodes, with_ids=gine or adjacency.weight is not None)
    aggregation = nodes.aggregation(
        edges, dtype, mean, weight=adjacency.weight, attr=edge_attr, relu=gine
    )
    whole = _whole_layer(network, aggregation)
    if isinstance(whole, Tensor):
        record(layer, "fused layer")
        return whole
    record(layer, "fused aggregation", whole)
    return network(aggregation.run())


def _left_to_stock(layer: MessagePassing, error: Exception) -> Any:
    if not torch.compiler.is_compiling():
        record(layer, "stock", str(error))


def _usual_gpu_call(layer: MessagePassing, x: Any, graph: Any) -> Tensor | None:
    """A sum of [N, F] features by the shortcut, or None for any other call, bad ones included."""
    eps = layer.eps
    if not shortcut.fits(x, eps) or layer.flow != "source_to_target" or layer.node_dim != -2:
        return None
    size, for_backward = (x.shape[0],) * 2, x.requires_grad and torch.is_grad_enabled()
    if type(graph) is Graph:
        csr = graph._by_target
        fits = _torch.is_plain_cuda(csr) and (graph.size, csr.device) == (size, x.device)
        if not fits or (for_backward and not can_keep(csr)):
            return None
        check_csr(csr, *size, graph.num_edges, needs_ids=False)
        edges = graph._edges(False, for_backward)
    elif _is_edge_index(graph, x) and recent.can_remember(graph):
        following = recent.recall(layer, graph, graph, None, size, False, False, None)
        edges = following.edges(for_backward)
    else:
        return None
    network = layer.nn
    dtype = _dtype_for(network, x, torch.promote_types(x.dtype, eps.dtype))
    record(layer, "fused aggregation", ONLY_ON_THE_CPU)
    return network(shortcut.aggregate(x, eps, edges, dtype))


def _is_edge_index(graph: Any, x: Tensor) -> bool:
    return (
        type(graph) is Tensor
        and graph.dtype in INDICES
        and (graph.shape[:-1], graph.get_device()) == ((2,), x.get_device())
    )


def _dtype_for(network: Any, x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Autocast's dtype in place of `dtype`, if `network` would cast its input at once."""
    lowered = autocast_dtype(x, dtype)
    return lowered if lowered != dtype and first_linear(network) is not None else dtype


def _check_layer(layer: MessagePassing, gine: bool) -> bool:
    """Returns whether it takes the mean."""
    if torch.jit.is_tracing() or (torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export()):
        raise ValueError("it is being traced for TorchScript or ONNX")
    reduction = layer.aggr_module
    kind = _torch.class_of(reduction)
    if kind not in (aggr.SumAggregation, aggr.MeanAggregation):
        raise ValueError(f"the aggregation is {kind.__name__}")
    if layer.explain:
        raise ValueError("an Explainer's masks are set")
    if layer.decomposed_layers != 1:
        raise ValueError("decomposed_layers is set")
    state = layer.__dict__
    for hooks in _HOOKS:
        if state[hooks]:
            raise ValueError("it has a propagate, message or aggregate hook")
    if _torch.has_own_hooks(reduction):
        raise ValueError("its aggregation module has a hook")
    for method, stock in _STOCK_METHODS[gine].items():
        if method in state or getattr(type(layer), method) is not stock:
            raise ValueError(f"its {method} is overridden")
    # An Explainer leaves PyG's own propagate bound on the instance.
    if (
        "propagate" in state
        and getattr(state["propagate"], "__func__", None) is not type(layer).propagate
    ):
        raise ValueError("its propagate is overridden")
    return kind is aggr.MeanAggregation


def _read_nodes(layer: MessagePassing, x: Any, adjacency: Adjacency) -> Nodes:
    graph = adjacency.graph
    # PyG's generated propagate and its generic one then take the messages from different sides.
    if layer.flow == "target_to_source" and isinstance(x, (tuple, list)) and x[0] is not x[-1]:
        raise ValueError("flow is target_to_source on a bipartite graph")
    nodes = check_nodes(x, graph, layer.eps, adjacency.size)
    if not _torch.is_ordinary(nodes.x):
        raise ValueError(f"x is a {type(nodes.x).__name__}")
    if layer.node_dim not in (-2, nodes.x.dim() - 2):
        raise ValueError(f"node_dim is {layer.node_dim}")
    if nodes.eps is not None and nodes.eps.dim() > 2:
        raise ValueError("eps has more than two dimensions")
    if adjacency.weight is not None:
        check_operand("adj_t's values", adjacency.weight, nodes.x, adjacency.weight.shape[:1])
        if nodes.x.dim() != 2 or adjacency.weight.dtype != nodes.x.dtype:
            raise ValueError("adj_t needs two-dimensional features of its own dtype")
    return nodes


def _read_gine(
    layer: MessagePassing, nodes: Nodes, edge_attr: Any, adjacency: Adjacency
) -> tuple[Nodes, Tensor]:
    """The backward pass rebuilds the ReLU's mask from x and edge_attr; PyG's needs neither."""
    if not isinstance(edge_attr, Tensor):
        raise TypeError("edge_attr is not a tensor")
    if layer.lin is not None:
        edge_attr = layer.lin(edge_attr)
    check_edge_attr(edge_attr, nodes, adjacency.graph)
    if torch.compiler.is_compiling() or not _torch.records_gradient((nodes.x, edge_attr)):
        return nodes, edge_attr
    if edge_attr.is_inference():
        raise ValueError("edge_attr was made in inference mode")
    return nodes._replace(x=nodes.x.clone()), edge_attr  # a residual may be added to x in place


def _stock_dtype(nodes: Nodes, edge_attr: Tensor | None) -> torch.dtype:
    """The dtype that PyG's layer hands to its `nn`."""
    dtype = nodes.x.dtype
    for other in (edge_attr, nodes.x_dst, nodes.eps):
        if other is not None and other.dtype != dtype and other.dim() > 0:
            dtype = torch.promote_types(dtype, other.dtype)
    return dtype


def _whole_layer(network: Any, aggregation: Aggregate) -> Tensor | str:
    """The result of `gin_layer`, or why it does not apply."""
    x = aggregation.x
    if not x.is_cpu:
        return ONLY_ON_THE_CPU
    if aggregation.attr is not None or aggregation.weight is not None:
        return "the messages have edge features or weights"
    if torch.is_grad_enabled():  # the usual cases, before the slower look at everything
        linear = None if x.requires_grad else first_linear(network)
        if x.requires_grad or (linear is not None and linear.weight.requires_grad):
            return "a derivative is needed"
    mlp = read_mlp(network, x)
    if mlp is None:
        return "nn is not a plain two-layer MLP with ReLU in inference"
    first, second, _ = mlp
    parameters = first.weight, first.bias, second.weight, second.bias
    for dtype in {parameter.dtype for parameter in parameters if parameter is not None}:
        if autocast_dtype(x, dtype) != aggregation.out_dtype:
            return "nn has another dtype than the features"
    try:
        if torch.compiler.is_compiling():  # in eager code the operator's own checks are quicker
            check_linears(x, first, second)
        return why_not_one_pass(aggregation, first, second) or one_pass(aggregation, *mlp)
    except (ValueError, NotImplementedError):  # the second for sparse weights
        return "nn does not fit the features"


def stock_edges(edge_index: Any, size: Any) -> tuple[Any, Any]:
    """The arguments for PyG's code, which does not know a Graph."""
    if not isinstance(edge_index, Graph):
        return edge_index, size
    stated = zip(size or (None, None), edge_index.size, strict=True)
    if any(given is not None and given != own for given, own in stated):
        raise ValueError(f"size is {tuple(size)}, but the graph's is {edge_index.size}")
    return edge_index.edge_index, edge_index.size
