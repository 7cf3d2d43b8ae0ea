"""What `GINConv` and `GINEConv` fuse beyond their messages: the self term, and the whole layer."""

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric import EdgeIndex

from fused_ops._checks import Refusal, check_floats, check_operand, check_shape
from fused_ops._torch import dispatcher, nn_modules, tracers
from fused_ops.graph import Graph
from fused_ops.ops.gin_layer import (
    IN_TRAINING,
    TORCH_IS_FASTER,
    WIDEST_ON_A_GPU,
    Mlp,
    check_mlp,
    one_pass,
    why_not_one_pass,
)
from fused_ops.ops.terms import PLAIN, Features, Message, Nodes, autocast_dtype, count_edges
from fused_ops.pyg.mlp import first_linear, read_mlp, run_with_our_norms, with_norms
from fused_ops.pyg.plan import Plan, Size, read_plan, read_reduction
from fused_ops.pyg.report import record

Planned = tuple[Plan, Message] | Refusal


def plan_gin(layer: pyg.GINConv, x: Features, given: Tensor | Graph, size: Size) -> Planned:
    if isinstance(given, Tensor) and given.layout is not torch.strided:
        return _plan_sparse(layer, x, given)
    plan = _plan(layer, pyg.GINConv, x, given, size)
    return plan if isinstance(plan, Refusal) else (plan, PLAIN)


def plan_gine(
    layer: pyg.GINEConv, x: Features, given: Tensor | Graph, edge_attr: Tensor, size: Size
) -> Planned:
    plan = _plan(layer, pyg.GINEConv, x, given, size)
    if isinstance(plan, Refusal):
        return plan
    features, lin = plan.nodes.x, layer.lin
    if refusal := check_floats("edge_attr", edge_attr, features.device):
        return refusal
    # `lin` must not run until nothing can refuse, or the stock code would run it again.
    if lin is not None and first_linear(lin) is not lin:
        return Refusal("lin is not a plain Linear")
    shape = edge_attr.shape if lin is None else (*edge_attr.shape[:-1], lin.weight.shape[0])
    wanted = count_edges(plan.edges), features.shape[-1]
    if refusal := check_shape("edge_attr", shape, features, wanted):
        return refusal
    if lin is None and not torch.compiler.is_compiling() and _is_unsavable(edge_attr, features):
        return Refusal("edge_attr was made in inference mode")
    return plan, Message(None, edge_attr if lin is None else lin(edge_attr), True)


def _is_unsavable(edge_attr: Tensor, x: Tensor) -> bool:
    return edge_attr.is_inference() and dispatcher.records_gradient((x,))


def _plan(
    layer: pyg.MessagePassing,
    stock: type[nn.Module],
    x: Features,
    given: Tensor | Graph,
    size: Size,
) -> Plan | Refusal:
    reduction, kind, state = read_reduction(layer), type(layer), layer.__dict__
    if isinstance(reduction, Refusal):
        return reduction
    if not nn_modules.is_from(stock.forward, stock):
        return Refusal("its forward was replaced")
    for name, owner in (("message", stock), ("update", pyg.MessagePassing)):
        if name in state or not nn_modules.is_from(getattr(kind, name), owner):
            return Refusal(f"its {name} is overridden")
    eps = nn_modules.tensor(layer, "eps")
    if isinstance(eps, Tensor) and eps.dim() > 2:
        return Refusal("eps has more than two dimensions")
    if size is not None and not isinstance(size, (tuple, list)):
        return Refusal("size is not a pair")
    if isinstance(given, EdgeIndex):  # whose own size counts instead, since PyG 2.6
        size = tuple(layer._check_input(given, size))
    if layer.flow == "target_to_source":
        # PyG's generated propagate and its generic one then take the messages from different sides.
        if isinstance(x, (tuple, list)) and x and x[0] is not x[-1]:
            return Refusal("flow is target_to_source on a bipartite graph")
        size = size and size[::-1]
    return read_plan(layer, reduction, x, given, size, eps)


def _plan_sparse(layer: pyg.GINConv, x: Features, adj_t: Tensor) -> Planned:
    """A sparse matrix is multiplied, so its values are weights."""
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
    plan = _plan(layer, pyg.GINConv, x, torch.stack((cols, rows)), (adj_t.shape[1], adj_t.shape[0]))
    if isinstance(plan, Refusal):
        return plan
    if layer.aggr not in {"sum": ("add", "sum"), "mean": ("mean",)}.get(plan.reduction, ()):
        return Refusal("aggr, which PyG reads for a sparse adj_t, is not its aggregation module")
    features = plan.nodes.x
    if features.dim() != 2 or weight.dtype != features.dtype:
        return Refusal("adj_t needs two-dimensional features of its own dtype")
    refusal = check_operand("adj_t's values", weight, features, weight.shape[:1])
    return refusal or (plan._replace(sorted_axis=1, given=cols), Message(weight))


def run(layer: pyg.MessagePassing, plan: Plan, message: Message) -> Tensor:
    nodes, network = plan.nodes, nn_modules.part(layer, "nn")
    dtype = _dtype_for(network, nodes, message)
    mlp = _whole_network(network, plan, message, dtype)
    if isinstance(mlp, str):
        record(layer, "fused aggregation", f"nn runs after it: {mlp}", plan.reduction, message)
        return run_with_our_norms(network, plan.reduce(layer, message, dtype))
    record(layer, "fused layer", "", plan.reduction, message)
    return one_pass(nodes, plan.graph(layer, message), plan.reduction, dtype, mlp)


def _dtype_for(network: nn.Module, nodes: Nodes, message: Message) -> torch.dtype:
    """What PyG's layer hands to its `nn`, or autocast's dtype if that would cast it at once."""
    dtype = nodes.x.dtype
    for other in (message.attr, *(nodes.self_term or ())):
        if isinstance(other, Tensor) and other.dtype != dtype and other.dim() > 0:
            dtype = torch.promote_types(dtype, other.dtype)
    lowered = autocast_dtype(nodes.x, dtype)
    return lowered if lowered != dtype and first_linear(network) is not None else dtype


def _whole_network(
    network: nn.Module, plan: Plan, message: Message, dtype: torch.dtype
) -> Mlp | str:
    """The operands of `gin_layer`, or why it does not apply."""
    x = plan.nodes.x
    if message.needs_ids() or plan.reduction not in ("sum", "mean"):
        return "as usual with this message or reduction"
    if torch.is_grad_enabled():  # the usual cases, before the slower look at everything
        eps = plan.nodes.self_term and plan.nodes.self_term.eps
        if x.requires_grad or (isinstance(eps, Tensor) and eps.requires_grad):
            return IN_TRAINING
        if (linear := first_linear(network)) is not None and nn_modules.tensor(
            linear, "weight"
        ).requires_grad:
            return IN_TRAINING
    if not torch.compiler.is_compiling() and tracers.has_function_modes():
        return "a function mode is active"
    if x.is_cuda and x.shape[-1] > WIDEST_ON_A_GPU:  # before the slower look
        return TORCH_IS_FASTER
    found = read_mlp(network, x)
    if found is None:
        return "it is more than Linear, ReLU, Linear in inference"
    mlp, norms = found
    parameters = *mlp.first[:2], *mlp.second[:2]
    for kept in {parameter.dtype for parameter in parameters if parameter is not None}:
        if autocast_dtype(x, kept) != dtype:
            return "its dtype is not that of the features"
    reason = _why_not_whole(plan.nodes, mlp, dtype)
    if reason is None and (norms[0] is not None or norms[1] is not None):
        mlp = with_norms(mlp, norms)  # only now, since this launches kernels
        reason = _why_not_whole(plan.nodes, mlp, dtype)
    return reason or mlp


def _why_not_whole(nodes: Nodes, mlp: Mlp, dtype: torch.dtype) -> str | None:
    if check_mlp(nodes.x, mlp):
        return "it does not fit the features"
    return why_not_one_pass(nodes, mlp, dtype)
