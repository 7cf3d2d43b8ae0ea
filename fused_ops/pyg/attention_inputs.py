"""Whether a call of an attention layer may be fused, and its edges as the kernels take them."""

from typing import NamedTuple

import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import add_self_loops, remove_self_loops

from fused_ops import _pyg
from fused_ops._checks import Refusal, check_floats
from fused_ops._torch import nn_modules
from fused_ops.graph import Graph, can_keep, sort_for_one_call, sort_to_keep
from fused_ops.graph.sharing import derived_graph
from fused_ops.ops.heads import Edges
from fused_ops.ops.terms import Features, check_kinds, count_edges
from fused_ops.pyg import edge_features
from fused_ops.pyg.aggregation import SizePair, check_for_kernels, graph_of, read_reduction
from fused_ops.pyg.decisions import Decisions, describe

# From so many weights on, they and their gradients outgrow a GPU's cache. The edges are then
# renumbered in sorted order, unless something shows their order, so that kernels read them in turn.
LEAST_TO_RENUMBER = 1 << 22
_fusable = Decisions[bool]()


class Inputs(NamedTuple):
    x_src: Tensor
    x_dst: Tensor | None
    edges: Tensor | Graph
    attr: Tensor | None  # [E, D], if the layer uses it
    size: tuple[int, int]
    wants_weights: bool


def read_inputs(
    layer: pyg.MessagePassing,
    stock: type[pyg.MessagePassing],
    x: Features,
    edges: Tensor | Graph,
    attr: Tensor | None,
    size: SizePair,
    return_attention_weights: bool | None,
) -> Inputs | Refusal:
    """Checks the arguments of `forward`. `stock` is the one of PyG's three classes that it is."""
    description = describe(layer, x, edges)
    if description is None or description not in _fusable:
        if refusal := _check_kinds(layer, stock, x, edges):
            return refusal
        if description is not None:
            _fusable.keep(description, True)
    if stock is not pyg.TransformerConv and (refusal := _check_edge_update(layer, stock)):
        return refusal
    x_src, x_dst = (x, x) if isinstance(x, Tensor) else x
    resolved = _read_size(layer, x_src, x_dst, edges, size)
    if isinstance(resolved, Refusal):
        return resolved

    if nn_modules.part(layer, "lin_edge") is None:
        if attr is not None and stock is not pyg.GATConv:  # which ignores it
            return Refusal("it is given edge_attr, and has no edge_dim")
        attr = None
    elif attr is not None or stock is pyg.TransformerConv:
        if refusal := _check_attr(attr, x_src, edges, stock):
            return refusal
        attr = attr if attr is None or attr.dim() == 2 else attr.unsqueeze(1)
    wish = return_attention_weights
    if wish is not None and wish is not True and wish is not False:
        return Refusal("return_attention_weights is not a bool")
    wants_weights = wish or (wish is False and _pyg.returns_weights_for_false(stock))
    return Inputs(x_src, x_dst, edges, attr, resolved, wants_weights)


def _check_kinds(
    layer: pyg.MessagePassing, stock: type[pyg.MessagePassing], x: Features, edges: Tensor | Graph
) -> Refusal | None:
    """Reads nothing that `describe` leaves out."""
    if not nn_modules.is_from(stock.forward, stock):
        return Refusal("its forward was replaced")
    reduction = read_reduction(layer)
    if isinstance(reduction, Refusal):
        return reduction
    if reduction != "sum":
        return Refusal(f"the aggregation is a {reduction}")
    if layer.flow != "source_to_target" or layer.node_dim != 0:
        return Refusal("its flow or its node_dim is not the usual one")
    for name, owner in (("message", stock), ("update", pyg.MessagePassing)):
        if name in layer.__dict__ or not nn_modules.is_from(getattr(type(layer), name), owner):
            return Refusal(f"its {name} is overridden")
    if refusal := check_kinds(x, edges, 0.0):
        return refusal
    sides = [x] if isinstance(x, Tensor) else [side for side in x if side is not None]
    if not isinstance(x, Tensor) and x[1] is None and stock is not pyg.GATConv:
        return Refusal("its targets have no features")
    if any(side.dim() != 2 for side in sides):
        return Refusal("x is not [N, F]")
    return check_for_kernels(sides[0]) or check_for_kernels(sides[-1])


def _check_edge_update(layer: pyg.MessagePassing, stock: type) -> Refusal | None:
    state, kind = layer.__dict__, type(layer)
    if state[_pyg.EDGE_UPDATE_HOOKS[0]] or state[_pyg.EDGE_UPDATE_HOOKS[1]]:
        return Refusal("it has an edge_update hook")
    if "edge_update" in state or not nn_modules.is_from(kind.edge_update, stock):
        return Refusal("its edge_update is overridden")
    if not _pyg.is_stock_method(state.get("edge_updater", kind.edge_updater)):
        return Refusal("its edge_updater is overridden")
    return None


def _read_size(
    layer: pyg.MessagePassing,
    x_src: Tensor,
    x_dst: Tensor | None,
    edges: Tensor | Graph,
    size: SizePair,
) -> tuple[int, int] | Refusal:
    """Returns the numbers of sources and of targets."""
    num_src, num_dst = x_src.shape[0], None if x_dst is None else x_dst.shape[0]
    if size is not None and (not isinstance(size, (tuple, list)) or len(size) != 2):
        return Refusal("size is not a pair")
    stated = [] if size is None else [size]
    if isinstance(edges, Graph):
        stated.append(edges.size)
    elif edges.dim() != 2 or edges.shape[0] != 2:
        return Refusal("edge_index is not [2, E]")
    elif type(edges) is not Tensor and isinstance(edges, EdgeIndex):
        if num_dst is None and size is None:  # stock would then add a loop for each source
            return Refusal("only the EdgeIndex tells the number of targets")
        stated.append(_pyg.stated_size(layer, edges, size))
    for sources, targets in stated:
        num_dst = targets if num_dst is None else num_dst
        if (sources is not None and sources != num_src) or (
            targets is not None and targets != num_dst
        ):
            return Refusal("size is not that of the features")
    return num_src, num_src if num_dst is None else num_dst


def _check_attr(
    attr: Tensor | None, x: Tensor, edges: Tensor | Graph, stock: type
) -> Refusal | None:
    if attr is None:
        return Refusal("it has an edge_dim, and is given no edge_attr")
    if refusal := check_floats("edge_attr", attr, x.device) or check_for_kernels(attr):
        return refusal
    is_matrix = attr.dim() == 2 or (attr.dim() == 1 and stock is not pyg.TransformerConv)
    if not is_matrix or attr.shape[0] != count_edges(edges):
        return Refusal("edge_attr does not have one row for each edge")
    return None


def prepare_edges(
    layer: pyg.MessagePassing, inputs: Inputs
) -> tuple[Graph, Tensor | None, Tensor | None]:
    """Returns the edges with any self loops: sorted, as stock returns them, and their features.

    The second is None unless the weights are wanted.
    """
    _, _, edges, attr, size, wants_weights = inputs
    has_loops = bool(layer.__dict__.get("add_self_loops"))
    source = Edges.of(edges).edge_index if isinstance(edges, Graph) else edges
    if attr is None and not wants_weights and can_keep(source) and not source.is_meta:
        shows_order = layer.training and layer.dropout != 0
        renumbers = not shows_order and source.shape[1] * layer.heads >= LEAST_TO_RENUMBER
        if has_loops or renumbers:
            source = source.as_tensor() if isinstance(source, EdgeIndex) else source
            return derived_graph(layer, source, _derive, size, has_loops, renumbers), None, None

    if isinstance(edges, Graph) and (has_loops or wants_weights):
        source = edges.edge_index
    if not has_loops:
        return graph_of(layer, edges, size, True), source if wants_weights else None, attr
    fill_value = layer.fill_value
    is_summed = (
        attr is not None and isinstance(fill_value, str) and fill_value in edge_features.SUMS
    )
    looped, attr = _with_loops(source, attr, 0.0 if is_summed else fill_value, size)
    graph = graph_of(layer, looped, size, True)
    if attr is not None and is_summed:
        attr = edge_features.with_summed_loops(attr, graph, fill_value == "mean")
    return graph, looped if wants_weights else None, attr


def _with_loops(
    edges: Tensor, attr: Tensor | None, fill_value: object, size: tuple[int, int]
) -> tuple[Tensor, Tensor | None]:
    edges, attr = remove_self_loops(edges, attr)
    return add_self_loops(edges, attr, fill_value=fill_value, num_nodes=min(size))


def _derive(edges: Tensor, size: tuple[int, int], has_loops: bool, renumbers: bool) -> Graph:
    edges = _with_loops(edges, None, None, size)[0] if has_loops else edges
    if renumbers:
        csr = Edges.of(sort_for_one_call(edges, size, with_ids=True)).csr
        edges = edges.index_select(1, csr[len(csr) - edges.shape[1] :])  # by the ids, which end it
    return sort_to_keep(edges, size, True, 1 if renumbers else None)
