"""Neighbour reductions, and the layer around one."""

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops.graph import Graph
from fused_ops.ops.terms import Features, Size, result_dtype


def gin_aggregate(
    x: Features,
    graph: Tensor | Graph,
    eps: float | Tensor = 0.0,
    out_dtype: torch.dtype | None = None,
    *,
    edge_weight: Tensor | None = None,
    reduce: str = "sum",
    size: Size = None,
) -> Tensor:
    messages = _gather(x, graph)
    if edge_weight is not None:
        messages = messages * edge_weight.double().unsqueeze(-1)
    return _scatter(messages, x, graph, eps, out_dtype, reduce, size)


def gine_aggregate(
    x: Features,
    graph: Tensor | Graph,
    edge_attr: Tensor,
    eps: float | Tensor = 0.0,
    out_dtype: torch.dtype | None = None,
    *,
    relu: bool = True,
    size: Size = None,
) -> Tensor:
    messages = _gather(x, graph) + edge_attr.double()
    return _scatter(messages.relu() if relu else messages, x, graph, eps, out_dtype, "sum", size)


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
    size: Size = None,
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


def _scatter(
    messages: Tensor,
    x: Features,
    graph: Tensor | Graph,
    eps: float | Tensor,
    out_dtype: torch.dtype | None,
    reduce: str,
    size: Size,
) -> Tensor:
    x_src, x_dst = _pair(x)
    size = graph.size if isinstance(graph, Graph) else size
    num_dst = size[1] if isinstance(size, (tuple, list)) else size
    if num_dst is None:
        num_dst = (x_src if x_dst is None else x_dst).shape[-2]
    targets = _edge_index(graph)[1]
    zeros = messages.new_zeros(*messages.shape[:-2], num_dst, messages.shape[-1])
    out = zeros.index_add(-2, targets, messages)
    if reduce == "mean":
        out = out / torch.bincount(targets, minlength=num_dst).clamp(min=1).unsqueeze(-1)
    if x_dst is not None:
        eps = eps.double().reshape(()) if isinstance(eps, Tensor) else eps
        out = out + (1 + eps) * x_dst.double()
    return out.to(result_dtype(out_dtype, x))
