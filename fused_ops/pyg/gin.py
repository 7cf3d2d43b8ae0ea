"""The `forward` of a patched `GINConv` or `GINEConv`.

It fuses the self term, `(1 + eps) * x`, into the aggregation. In inference the layer's `nn` may run
in the same kernel too.
"""

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric import EdgeIndex

from fused_ops import _pyg
from fused_ops._checks import Refusal, check_floats, check_operand, check_shape
from fused_ops._torch import dispatcher, nn_modules, tracers
from fused_ops.graph import Graph
from fused_ops.graph.sharing import shared_graph
from fused_ops.ops.gin_layer import Mlp, one_pass
from fused_ops.ops.message import PLAIN, Message
from fused_ops.ops.terms import Features, Nodes, autocast_dtype, count_edges
from fused_ops.pyg.aggregation import (
    SizePair,
    check_inputs,
    graph_of,
    read_nodes,
    read_reduction,
    reduce_messages,
)
from fused_ops.pyg.decisions import Decisions, describe
from fused_ops.pyg.mlp import first_linear
from fused_ops.pyg.network import fusable_mlp, run_network
from fused_ops.pyg.report import record

_reductions = Decisions[str]()


def run_gin(
    layer: pyg.GINConv, x: Features, edges: Tensor | Graph, size: SizePair
) -> Tensor | Refusal:
    """Returns the layer's result, or why its stock `forward` must run."""
    if isinstance(edges, Tensor) and edges.layout is not torch.strided:
        return _run_sparse(layer, x, edges)
    checked = _check_call(layer, pyg.GINConv, x, edges, size)
    return checked if isinstance(checked, Refusal) else _run_fused(layer, *checked, edges, PLAIN)


def run_gine(
    layer: pyg.GINEConv, x: Features, edges: Tensor | Graph, edge_attr: Tensor, size: SizePair
) -> Tensor | Refusal:
    """Returns the layer's result, or why its stock `forward` must run."""
    checked = _check_call(layer, pyg.GINEConv, x, edges, size)
    if isinstance(checked, Refusal):
        return checked
    features, lin = checked[1].x, nn_modules.part(layer, "lin")
    if refusal := check_floats("edge_attr", edge_attr, features.device):
        return refusal
    # `lin` must not run until nothing can refuse, or the stock code would run it again.
    if lin is not None and first_linear(lin) is not lin:
        return Refusal("lin is not a plain Linear")
    shape = edge_attr.shape
    if lin is not None:
        shape = torch.Size((*shape[:-1], nn_modules.tensor(lin, "weight").shape[0]))
    wanted = count_edges(edges), features.shape[-1]
    if refusal := check_shape("edge_attr", shape, features, wanted):
        return refusal
    if lin is None and not torch.compiler.is_compiling() and _is_unsavable(edge_attr, features):
        return Refusal("edge_attr was made in inference mode")
    message = Message(None, edge_attr if lin is None else lin(edge_attr), True)
    return _run_fused(layer, *checked, edges, message)


def _is_unsavable(edge_attr: Tensor, x: Tensor) -> bool:
    """Tells whether autograd would have to save an inference tensor, which it refuses to do."""
    return edge_attr.is_inference() and dispatcher.records_gradient((x,))


def _check_call(
    layer: pyg.MessagePassing,
    stock: type[nn.Module],
    x: Features,
    edges: Tensor | Graph,
    size: SizePair,
) -> tuple[str, Nodes] | Refusal:
    """Checks that the call can be fused, and returns its reduction and its nodes."""
    eps = nn_modules.tensor(layer, "eps")
    description = describe(layer, x, edges, eps)
    reduction = None if description is None else _reductions.get(description)
    if reduction is None:
        decision = _decide(layer, stock, x, edges, eps)
        if isinstance(decision, Refusal):
            return decision
        reduction = decision if description is None else _reductions.keep(description, decision)

    if size is not None and not isinstance(size, (tuple, list)):
        return Refusal("size is not a pair")
    if type(edges) is not Tensor and isinstance(edges, EdgeIndex):
        size = _pyg.stated_size(layer, edges, size)
    if layer.flow == "target_to_source":
        # PyG's generated propagate and its generic one then take the messages from different sides.
        if isinstance(x, (tuple, list)) and x[0] is not x[1]:
            return Refusal("flow is target_to_source on a bipartite graph")
        size = size and size[::-1]
    nodes = read_nodes(layer, x, edges, eps, size)
    return nodes if isinstance(nodes, Refusal) else (reduction, nodes)


def _decide(
    layer: pyg.MessagePassing,
    stock: type[nn.Module],
    x: Features,
    edges: Tensor | Graph,
    eps: Tensor,
) -> str | Refusal:
    """Checks all but the sizes, and returns the reduction.

    The result is cached under the key from `describe`, so it must depend on nothing else.
    """
    reduction, kind, state = read_reduction(layer), type(layer), layer.__dict__
    if isinstance(reduction, Refusal):
        return reduction
    if not nn_modules.is_from(stock.forward, stock):
        return Refusal("its forward was replaced")
    for name, owner in (("message", stock), ("update", pyg.MessagePassing)):
        if name in state or not nn_modules.is_from(getattr(kind, name), owner):
            return Refusal(f"its {name} is overridden")
    if isinstance(eps, Tensor) and eps.dim() > 2:
        return Refusal("eps has more than two dimensions")
    return check_inputs(layer, x, edges, eps) or reduction


def _run_sparse(layer: pyg.GINConv, x: Features, adj_t: Tensor) -> Tensor | Refusal:
    """Runs the layer on a sparse matrix. PyG multiplies by it, so its values are weights."""
    multiplies = type(layer).message_and_aggregate
    if "message_and_aggregate" in layer.__dict__ or not nn_modules.is_from(multiplies, pyg.GINConv):
        return Refusal("its message_and_aggregate is overridden")
    if not layer.fuse or layer.flow != "source_to_target":
        return Refusal("this layer does not take a sparse adj_t as a matrix product")
    if tracers.is_exporting():
        return Refusal("export cannot see the entries of a sparse adj_t")
    if adj_t.dim() != 2 or adj_t.layout not in (torch.sparse_csr, torch.sparse_coo):
        return Refusal("adj_t is not a two-dimensional CSR or COO matrix")
    if adj_t.layout == torch.sparse_coo:
        adj_t = adj_t.coalesce()
        rows, cols = adj_t.indices()
    else:
        cols = adj_t.col_indices()
        rows = torch.repeat_interleave(adj_t.crow_indices().diff(), output_size=cols.numel())
    weight = adj_t.values().clone()  # Dynamo fails on a view of a sparse tensor
    edge_index = torch.stack((cols, rows))
    checked = _check_call(layer, pyg.GINConv, x, edge_index, (adj_t.shape[1], adj_t.shape[0]))
    if isinstance(checked, Refusal):
        return checked
    reduction, nodes = checked
    if layer.aggr not in {"sum": ("add", "sum"), "mean": ("mean",)}.get(reduction, ()):
        return Refusal("aggr, which PyG reads for a sparse adj_t, is not its aggregation module")
    if nodes.x.dim() != 2 or weight.dtype != nodes.x.dtype:
        return Refusal("adj_t needs two-dimensional features of its own dtype")
    if refusal := check_operand("adj_t's values", weight, nodes.x, weight.shape[:1]):
        return refusal
    graph = shared_graph(layer, edge_index, nodes.size, True, 1, cols)
    return _run_fused(layer, reduction, nodes, graph, Message(weight))


def _run_fused(
    layer: pyg.MessagePassing, reduction: str, nodes: Nodes, edges: Tensor | Graph, message: Message
) -> Tensor:
    """Runs the whole layer as one kernel if it can, and else the aggregation and then `nn`."""
    network = nn_modules.part(layer, "nn")
    dtype = _aggregation_dtype(network, nodes, message)
    if message.needs_ids() or reduction not in ("sum", "mean"):
        mlp: Mlp | Refusal = Refusal("as usual with this message or reduction")
    else:
        mlp = fusable_mlp(network, nodes, dtype)
    if isinstance(mlp, Refusal):
        record(layer, "fused aggregation", f"nn runs after it: {mlp.reason}", reduction, message)
        sums = reduce_messages(layer, nodes, edges, message, reduction, dtype)
        return run_network(network, sums)
    record(layer, "fused layer", "", reduction, message)
    return one_pass(nodes, graph_of(layer, edges, nodes.size, False), reduction, dtype, mlp)


def _aggregation_dtype(network: nn.Module, nodes: Nodes, message: Message) -> torch.dtype:
    """Returns the dtype that PyG's layer would pass to its `nn`.

    If `nn` starts with a Linear, autocast would cast that input at once, so its dtype is returned.
    """
    x, _, x_dst, eps = nodes
    dtype = x.dtype
    for other in (message.attr,) if x_dst is None else (message.attr, eps, x_dst):
        if isinstance(other, Tensor) and other.dtype != dtype and other.dim() > 0:
            dtype = torch.promote_types(dtype, other.dtype)
    lowered = autocast_dtype(x, dtype)
    return lowered if lowered != dtype and first_linear(network) is not None else dtype
