"""`gin_aggregate` and `gine_aggregate`: check the arguments, sort if need be, call `aggregate`."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops._checks import (
    TYPE_NAMES,
    check_edge_index,
    check_eps,
    check_features,
    check_float_dtype,
    check_floats,
    check_operand,
    is_count,
)
from fused_ops.graph import Edges, Graph
from fused_ops.ops._register import library, prepare_sharded
from fused_ops.ops.aggregate import Aggregate

Features = Tensor | tuple[Tensor, Tensor | None]
Size = int | tuple[int | None, int | None] | None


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
    """`out[i] = (1 + eps) * x[i] + sum(x[j] for each edge j -> i)`, rounded once.

    Args:
        x: `[..., N, F]`, or `(x_src, x_dst)` for a bipartite graph; `(x_src, None)` leaves the
            self term out.
        graph: a `[2, E]` edge_index (sources, then targets), which is sorted at each call, or a
            `Graph`.
        eps: a number or a one-element tensor.
        out_dtype: by default that of `x`, or autocast's.
        edge_weight: `[E]` factors for the messages.
        reduce: "sum" or "mean" of the messages; the mean of none is 0.
        size: `(N_src, N_dst)`, where the features do not tell it.
    """
    nodes = check_nodes(x, graph, eps, size)
    mean = is_mean(reduce)
    check_operand("edge_weight", edge_weight, nodes.x, (count_edges(graph),))
    dtype = result_dtype(out_dtype, nodes.x, nodes.x_dst)
    edges = sorted_edges(graph, nodes, with_ids=edge_weight is not None)
    return nodes.aggregation(edges, dtype, mean, weight=edge_weight).run()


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
    """`out[i] = (1 + eps) * x[i] + sum(relu(x[j] + edge_attr[e]) for each edge e = j -> i)`.

    `edge_attr` is `[E, F]`, in the order of the edges. The rest is as in `gin_aggregate`.
    """
    nodes = check_nodes(x, graph, eps, size)
    check_edge_attr(edge_attr, nodes, graph)
    dtype = result_dtype(out_dtype, nodes.x, nodes.x_dst)
    edges = sorted_edges(graph, nodes, with_ids=True)
    return nodes.aggregation(edges, dtype, False, attr=edge_attr, relu=relu).run()


class Nodes(NamedTuple):
    """Checked node features and their self term, in the terms of `aggregate`."""

    x: Tensor
    size: tuple[int, int]
    self_eps: float | None
    eps: Tensor | None
    x_dst: Tensor | None

    def aggregation(
        self, edges: Edges, dtype: torch.dtype, mean: bool, **message: Any
    ) -> Aggregate:
        return Aggregate(
            self.x, *edges, TYPE_NAMES[dtype], self.self_eps, self.eps, self.x_dst, mean, **message
        )

    def needs_transpose(self) -> bool:
        return self.x.requires_grad and torch.is_grad_enabled()


def check_nodes(x: Any, graph: Any, eps: Any, size: Any) -> Nodes:
    if not isinstance(x, (tuple, list)):
        x_src = x_dst = x
    elif len(x) == 2:
        x_src, x_dst = x
    else:
        raise TypeError(f"x must be a tensor or a pair (x_src, x_dst), got {len(x)} items")
    check_features("x", x_src)
    if not (x_src.is_cpu or x_src.is_cuda or x_src.is_meta):
        raise ValueError(f"x is on {x_src.device}; only the CPU and CUDA are supported")
    num_src, num_dst = x_src.shape[-2], None
    if x_dst is not None:
        if x_dst is not x_src:
            _check_x_dst(x_dst, x_src)
        num_dst = x_dst.shape[-2]

    if not isinstance(graph, Graph):
        check_edge_index(graph, x_src.device)
    elif graph.device != x_src.device:
        raise ValueError(f"graph is on {graph.device}, but x is on {x_src.device}; use graph.to()")
    else:
        num_dst = _agree("graph", graph.size, num_src, num_dst)
    if size is not None:
        pair = size if isinstance(size, (tuple, list)) else (size, size)
        if len(pair) != 2 or not all(n is None or is_count(n) for n in pair):
            raise TypeError(f"size must be an integer or a pair (N_src, N_dst), got {size!r}")
        num_dst = _agree("size", pair, num_src, num_dst)
    size = num_src, num_src if num_dst is None else num_dst

    if isinstance(eps, Tensor):
        check_eps(eps, x_src)
    elif not isinstance(eps, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"eps must be a number or a one-element tensor, got {type(eps).__name__}")
    if x_dst is None:
        return Nodes(x_src, size, None, None, None)
    own = None if x_dst is x_src else x_dst
    if isinstance(eps, Tensor):
        return Nodes(x_src, size, 0.0, eps, own)
    return Nodes(x_src, size, float(eps), None, own)


def _check_x_dst(x_dst: Any, x_src: Tensor) -> None:
    check_features("x_dst", x_dst, x_src.device)
    if x_dst.shape[:-2] != x_src.shape[:-2] or x_dst.shape[-1] != x_src.shape[-1]:
        raise ValueError(
            f"x_dst has shape {list(x_dst.shape)} and x_src {list(x_src.shape)}; "
            "they may differ only in the number of nodes"
        )


def _agree(name: str, size: Any, num_src: int, num_dst: int | None) -> int | None:
    """The number of targets, once `size` has been held against what is known."""
    for stated, known, role in ((size[0], num_src, "source"), (size[1], num_dst, "target")):
        if stated is not None and known is not None and stated != known:
            raise ValueError(f"{name} has {stated} {role} nodes, but x has {known}")
    return size[1] if num_dst is None else num_dst


def check_edge_attr(edge_attr: Any, nodes: Nodes, graph: Tensor | Graph) -> None:
    check_floats("edge_attr", edge_attr)
    check_operand("edge_attr", edge_attr, nodes.x, (count_edges(graph), nodes.x.shape[-1]))


def count_edges(graph: Tensor | Graph) -> int:
    return graph.num_edges if isinstance(graph, Graph) else graph.shape[1]


def is_mean(reduce: str) -> bool:
    if reduce not in ("sum", "mean"):
        raise ValueError(f"reduce must be 'sum' or 'mean', got {reduce!r}")
    return reduce == "mean"


def autocast_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """What autocast would make of `dtype` on the device of `x`."""
    device = "cpu" if x.is_cpu else "cuda"
    if not torch.is_autocast_enabled(device) or dtype == torch.float64 or x.is_meta:
        return dtype
    return torch.get_autocast_dtype(device)


def result_dtype(out_dtype: torch.dtype | None, x: Tensor, x_dst: Tensor | None) -> torch.dtype:
    if out_dtype is not None:
        check_float_dtype("out_dtype", out_dtype)
        return out_dtype
    return autocast_dtype(
        x, x.dtype if x_dst is None else torch.promote_types(x.dtype, x_dst.dtype)
    )


def sorted_edges(graph: Tensor | Graph, nodes: Nodes, with_ids: bool) -> Edges:
    if isinstance(graph, Graph):
        return graph._edges(False, nodes.needs_transpose())
    if type(graph) is not Tensor and not torch.compiler.is_compiling():
        prepare_sharded((graph,))
    return Edges.sort(graph, nodes.size, with_ids=with_ids)


def _composite(
    x: Tensor, edge_index: Tensor, eps: Any = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    return gin_aggregate(x, edge_index, 0.0 if eps is None else eps, out_dtype)


for _name in ("gin_aggregate", "gin_aggregate.float"):
    library.impl(_name, _composite, "CompositeImplicitAutograd")
    library.impl(_name, _composite, "FuncTorchBatchedDecomposition")
