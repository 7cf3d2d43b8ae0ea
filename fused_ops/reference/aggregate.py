"""Neighbour reductions, and the layer around one."""

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops.graph import Graph
from fused_ops.ops.terms import Features, GraphSize, result_dtype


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
    messages = _weighted(_gather(x, graph), edge_weight)
    return _scatter(messages, x, graph, eps, out_dtype, reduce, size)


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
    messages = _gather(x, graph) + edge_attr.double()
    messages = _weighted(messages.relu() if relu else messages, edge_weight)
    return _scatter(messages, x, graph, eps, out_dtype, reduce, size)


def gin_layer(
    x: Features,
    graph: Tensor | Graph,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None,
    eps: float | Tensor = 0.0,
    out_dtype: torch.dtype | None = None,
    *,
    norm1: tuple[Tensor, Tensor] | None = None,
    norm2: tuple[Tensor, Tensor] | None = None,
    final_relu: bool = False,
    reduce: str = "sum",
    size: GraphSize = None,
) -> Tensor:
    out = gin_aggregate(x, graph, eps, out_dtype, reduce=reduce, size=size)
    dtype = out.dtype
    steps = (weight1, bias1, norm1, True), (weight2, bias2, norm2, final_relu)
    for weight, bias, norm, relu in steps:
        bias = None if bias is None else bias.to(dtype).double()
        out = functional.linear(out.double(), weight.to(dtype).double(), bias).to(dtype)
        if norm is not None:
            out = (out.double() * norm[0].double() + norm[1].double()).to(dtype)
        out = out.relu() if relu else out
    return out


def _pair(x: Features) -> tuple[Tensor, Tensor | None]:
    return (x, x) if isinstance(x, Tensor) else x


def _edge_index(graph: Tensor | Graph) -> Tensor:
    return graph.edge_index if isinstance(graph, Graph) else graph.long()


def _gather(x: Features, graph: Tensor | Graph) -> Tensor:
    return _pair(x)[0].double().index_select(-2, _edge_index(graph)[0])


def _weighted(messages: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return messages
    is_column = weight.dim() == 2 and weight.shape[1] == 1
    return messages * (weight if is_column else weight.unsqueeze(-1)).double()


def reduce_rows(terms: Tensor, targets: Tensor, size: int, reduce: str) -> Tensor:
    """Reduces `terms[..., e, :]` into row `targets[e]`. The gradient of a NaN result is torch's."""
    zeros = terms.new_zeros(*terms.shape[:-2], size, terms.shape[-1])
    counts = torch.bincount(targets, minlength=size).unsqueeze(-1)
    if reduce in ("max", "min"):
        index = targets.unsqueeze(-1).expand_as(terms)
        # Torch counts the value that it starts from among the ties, unless that is NaN.
        out = (zeros + torch.nan).scatter_reduce(-2, index, terms, f"a{reduce}", include_self=False)
        return out.masked_fill(counts == 0, 0)
    out = zeros.index_add(-2, targets, terms)
    return out / counts.clamp(min=1) if reduce == "mean" else out


def _scatter(
    messages: Tensor,
    x: Features,
    graph: Tensor | Graph,
    eps: float | Tensor,
    out_dtype: torch.dtype | None,
    reduce: str,
    size: GraphSize,
) -> Tensor:
    x_src, x_dst = _pair(x)
    size = graph.size if isinstance(graph, Graph) else size
    num_dst = size[1] if isinstance(size, (tuple, list)) else size
    if num_dst is None:
        num_dst = (x_src if x_dst is None else x_dst).shape[-2]
    out = reduce_rows(messages, _edge_index(graph)[1], num_dst, reduce)
    if x_dst is not None:
        eps = eps.double().reshape(()) if isinstance(eps, Tensor) else eps
        out = out + (1 + eps) * x_dst.double()
    return out.to(result_dtype(out_dtype, x))
