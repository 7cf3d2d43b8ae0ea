"""The fused `forward` of `GATConv`, `GATv2Conv` and `TransformerConv`.

Each takes the stock arguments, and returns the stock result or why the stock code must run. None
calls a submodule until nothing can refuse.
"""

import functools
import math

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional

from fused_ops._checks import Refusal
from fused_ops._torch import nn_modules
from fused_ops.graph import Graph
from fused_ops.ops.attention import normalized, weighted
from fused_ops.ops.head_terms import HeadTerms
from fused_ops.ops.heads import Edges, HeadDots
from fused_ops.ops.message import Message
from fused_ops.ops.scores import LeakyScores
from fused_ops.ops.terms import Features
from fused_ops.pyg import edge_features
from fused_ops.pyg.aggregation import SizePair
from fused_ops.pyg.attention_inputs import Inputs, prepare_edges, read_inputs
from fused_ops.pyg.report import record

Result = Tensor | tuple[Tensor, tuple[Tensor, Tensor]]
part, tensor = nn_modules.part, nn_modules.tensor


def run_gat(
    layer: pyg.GATConv,
    x: Features,
    edge_index: Tensor | Graph,
    edge_attr: Tensor | None = None,
    size: SizePair = None,
    return_attention_weights: bool | None = None,
) -> Result | Refusal:
    inputs = read_inputs(
        layer, pyg.GATConv, x, edge_index, edge_attr, size, return_attention_weights
    )
    if isinstance(inputs, Refusal):
        return inputs
    residual, shared = _residual(layer, inputs), part(layer, "lin")
    lin_src, lin_dst = (layer.lin_src, layer.lin_dst) if shared is None else (shared, shared)
    x_src, att_src, att_dst = _project(layer, lin_src, inputs.x_src), *_vectors(layer)
    if shared is not None and isinstance(x, Tensor):
        sources, targets = HeadTerms.call(x_src, att_src, att_dst)
    else:
        sources = HeadTerms.call(x_src, att_src, att_dst)[0]
        if inputs.x_dst is None:
            targets = sources.new_zeros(()).expand(inputs.size[1], layer.heads)
        else:
            targets = HeadTerms.call(_project(layer, lin_dst, inputs.x_dst), att_src, att_dst)[1]

    graph, edges, attr = prepare_edges(layer, inputs)
    if attr is not None:
        attr = edge_features.gat_terms(attr, layer.lin_edge, layer.att_edge)
    slope = float(layer.negative_slope)
    scores = LeakyScores(targets, sources, attr, None, *Edges.of(graph, sources), slope).run()
    return _finish_gat(layer, scores, x_src, att_src, graph, edges, residual)


def run_gatv2(
    layer: pyg.GATv2Conv,
    x: Features,
    edge_index: Tensor | Graph,
    edge_attr: Tensor | None = None,
    return_attention_weights: bool | None = None,
) -> Result | Refusal:
    wish = return_attention_weights
    inputs = read_inputs(layer, pyg.GATv2Conv, x, edge_index, edge_attr, None, wish)
    if isinstance(inputs, Refusal):
        return inputs
    residual = _residual(layer, inputs)
    x_src = x_dst = _project(layer, part(layer, "lin_l"), inputs.x_src)
    if not (layer.share_weights and isinstance(x, Tensor)):
        x_dst = _project(layer, part(layer, "lin_r"), inputs.x_dst)

    graph, edges, attr = prepare_edges(layer, inputs)
    att, slope = tensor(layer, "att"), float(layer.negative_slope)
    if attr is None:
        scores = LeakyScores(x_dst, x_src, None, att, *Edges.of(graph, x_src), slope).run()
    else:
        scores = edge_features.gatv2_scores(x_src, x_dst, graph, att, attr, layer.lin_edge, slope)
    return _finish_gat(layer, scores, x_src, att, graph, edges, residual)


def _finish_gat(
    layer: pyg.MessagePassing,
    scores: Tensor,
    x: Tensor,
    att: Tensor,
    graph: Graph,
    edges: Tensor | None,
    residual: Tensor | None,
) -> Result:
    """Returns the weights too, after dropout, if it is given the `edges` that go with them."""
    dtype = _dtype_of_weights(x, att)
    weights = _dropped(layer, normalized(scores, graph), dtype)
    record(layer, "fused attention", "", "sum", Message(weights))
    out = _joined(layer, weighted(x, graph, weights, None, torch.promote_types(x.dtype, dtype)))
    for term in (residual, tensor(layer, "bias")):
        out = out if term is None else out + term
    return out if edges is None else (out, (edges, weights.to(dtype)))


def run_transformer(
    layer: pyg.TransformerConv,
    x: Features,
    edge_index: Tensor | Graph,
    edge_attr: Tensor | None = None,
    return_attention_weights: bool | None = None,
) -> Result | Refusal:
    wish = return_attention_weights
    inputs = read_inputs(layer, pyg.TransformerConv, x, edge_index, edge_attr, None, wish)
    if isinstance(inputs, Refusal):
        return inputs
    query = _project(layer, part(layer, "lin_query"), inputs.x_dst)
    key = _project(layer, part(layer, "lin_key"), inputs.x_src)
    value = _project(layer, part(layer, "lin_value"), inputs.x_src)

    graph, edges, attr = prepare_edges(layer, inputs)
    folded = None if attr is None else edge_features.fold(attr, layer.lin_edge, key)
    attr = None if attr is None or folded else _project(layer, layer.lin_edge, attr)
    factor = 1 / math.sqrt(layer.out_channels)
    scores = HeadDots(query, key, attr, *Edges.of(graph, key), factor).run()
    if folded:
        scores = scores + folded.scores(query, graph, factor)
    weights, dtype = normalized(scores, graph), _dtype_of_weights(key, query)
    kept = _dropped(layer, weights, dtype)
    record(layer, "fused attention", "", "sum", Message(weights, inputs.attr))
    out = weighted(value, graph, kept, attr, torch.promote_types(value.dtype, dtype))
    out = _joined(layer, out + folded.sums(kept, graph) if folded else out)

    if layer.root_weight:
        skip, lin_beta = part(layer, "lin_skip")(inputs.x_dst), part(layer, "lin_beta")
        if lin_beta is None:
            out = out + skip
        else:
            gate = lin_beta(torch.cat([out, skip, out - skip], dim=-1)).sigmoid()
            out = gate * skip + (1 - gate) * out
    return out if edges is None else (out, (edges, weights.to(dtype, copy=True)))


def _project(layer: pyg.MessagePassing, lin: nn.Module, x: Tensor | None) -> Tensor:
    return lin(x).view(-1, layer.heads, layer.out_channels)


def _vectors(layer: pyg.GATConv) -> tuple[Tensor, Tensor]:
    return tensor(layer, "att_src"), tensor(layer, "att_dst")


def _residual(layer: pyg.MessagePassing, inputs: Inputs) -> Tensor | None:
    has_one = inputs.x_dst is not None and layer.__dict__.get("residual")  # since PyG 2.6
    return layer.res(inputs.x_dst) if has_one else None


def _joined(layer: pyg.MessagePassing, heads: Tensor) -> Tensor:
    return heads.view(-1, layer.heads * layer.out_channels) if layer.concat else heads.mean(dim=1)


def _dtype_of_weights(*operands: Tensor) -> torch.dtype:
    """Returns the dtype that the weights have in stock."""
    dtypes = [operand.dtype for operand in operands]
    if operands[0].is_cuda and torch.is_autocast_enabled("cuda"):  # whose exp gives float32
        dtypes.append(torch.float32)
    return dtypes[0] if len(set(dtypes)) == 1 else functools.reduce(torch.promote_types, dtypes)


def _dropped(layer: pyg.MessagePassing, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Applies dropout in stock's dtype, on which a GPU's mask depends."""
    if layer.dropout == 0 or not layer.training:
        return weights
    return functional.dropout(weights.to(dtype), p=layer.dropout, training=True)
