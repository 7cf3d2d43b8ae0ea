"""Reads a user's arguments into terms: the checked values, such as `Nodes`, of an aggregation.

A `check_` or `read_` function returns a `Refusal` for a bad argument, so that a patched layer can
fall back to the stock code. A `require_` function raises the error instead.
"""

import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops._checks import (
    Refusal,
    check_edge_shape,
    check_features,
    check_float_dtype,
    check_floats,
    check_indices,
    is_count,
    require,
)
from fused_ops.graph import Graph, sort_for_one_call
from fused_ops.ops.message import Message

Features = Tensor | tuple[Tensor, Tensor | None]
GraphSize = int | tuple[int | None, int | None] | None
_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "mean", "max": "max", "min": "min"}
EXTREMES = "max", "min"


class Nodes(NamedTuple):
    """Checked features, the counts of sources and targets, and the self term."""

    x: Tensor
    size: tuple[int, int]
    x_dst: Tensor | None  # for the self term `(1 + eps) * x_dst`; None if there is none
    eps: float | Tensor


def check_kinds(x: Features, graph: Tensor | Graph, eps: float | Tensor) -> Refusal | None:
    """Checks types, dtypes, devices and numbers of dimensions, and leaves sizes to `read_sizes`."""
    if isinstance(x, Tensor) or not isinstance(x, (tuple, list)):
        x_src = x_dst = x
    elif len(x) == 2:
        x_src, x_dst = x[0], x[0] if x[1] is None else x[1]
    else:
        reason = f"x must be a tensor or a pair (x_src, x_dst), got {len(x)} items"
        return Refusal(reason, TypeError)
    if refusal := check_features("x", x_src):
        return refusal
    device = x_src.device
    if not (x_src.is_cuda or x_src.is_cpu or x_src.is_meta):
        return Refusal(f"x is on {device}; only the CPU and CUDA are supported")
    if x_dst is not x_src and (refusal := check_features("x_dst", x_dst, device)):
        return refusal

    if isinstance(graph, Graph):
        if graph.device != device:
            return Refusal(f"graph is on {graph.device}, but x is on {device}; use graph.to()")
    elif refusal := check_indices("edge_index", graph, device):
        return check_batched_graphs(graph) or refusal

    if isinstance(eps, (float, int)):
        return None
    if isinstance(eps, Tensor):
        return check_floats("eps", eps, device)
    if isinstance(eps, (torch.SymFloat, numbers.Real)):
        return None
    kind = type(eps).__name__
    return Refusal(f"eps must be a number or a one-element tensor, got {kind}", TypeError)


def read_sizes(
    x: Features, graph: Tensor | Graph, eps: float | Tensor | None, size: GraphSize
) -> Nodes | Refusal:
    """Returns the nodes, if `x`, `graph` and `size` agree on the numbers of sources and targets.

    The arguments must have passed `check_kinds`. Without `eps` there is no self term.
    """
    x_src, x_dst = (x, x) if isinstance(x, Tensor) else x
    shape = x_src.shape
    num_src = shape[-2]
    num_dst = num_src if x_dst is x_src else None
    if x_dst is not x_src and x_dst is not None:
        if eps is not None and (x_dst.shape[:-2] != shape[:-2] or x_dst.shape[-1] != shape[-1]):
            return Refusal(
                f"x_dst has shape {list(x_dst.shape)} and x_src {list(shape)}; "
                "they may differ only in the number of nodes"
            )
        num_dst = x_dst.shape[-2]

    stated: list[tuple[str, tuple[int | None, int | None]]] = []
    if isinstance(graph, Graph):
        stated.append(("graph", graph.size))
    elif refusal := check_edge_shape(graph.shape):
        return refusal
    if size is not None:
        pair = size if isinstance(size, (tuple, list)) else (size, size)
        if len(pair) != 2 or not all(count is None or is_count(count) for count in pair):
            reason = f"size must be an integer or a pair (N_src, N_dst), got {size!r}"
            return Refusal(reason, TypeError)
        stated.append(("size", pair))
    for name, (sources, targets) in stated:
        if sources is not None and sources != num_src:
            return Refusal(f"{name} has {sources} source nodes, but x has {num_src}")
        if num_dst is None:
            num_dst = targets
        elif targets is not None and targets != num_dst:
            return Refusal(f"{name} has {targets} target nodes, but x has {num_dst}")

    counts = num_src, num_src if num_dst is None else num_dst
    if eps is None:
        return Nodes(x_src, counts, None, 0.0)
    if type(eps) is not float and isinstance(eps, Tensor) and eps.numel() != 1:
        return Refusal(f"eps must have one element, got shape {list(eps.shape)}")
    return Nodes(x_src, counts, x_dst, eps)


def check_batched_graphs(graph: object) -> Refusal | None:
    """Refuses a list of Graphs, with advice on how to avoid it."""
    if isinstance(graph, list) and graph and isinstance(graph[0], Graph):
        return Refusal(
            "edge_index is a list of Graph, which is what a loader makes of a Graph stored in "
            "Data.edge_index. Keep a tensor in each Data, and make one Graph for the batch: "
            "Graph(batch.edge_index, batch.num_nodes)",
            TypeError,
        )
    return None


def require_nodes(
    x: Features, graph: Tensor | Graph, eps: float | Tensor, size: GraphSize
) -> Nodes:
    nodes = check_kinds(x, graph, eps) or read_sizes(x, graph, eps, size)
    if isinstance(nodes, Refusal):
        raise nodes.error(nodes.reason)
    return nodes


def require_reduction(reduce: str) -> str:
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be 'sum', 'mean', 'max' or 'min', got {reduce!r}")
    return _REDUCTIONS[reduce]


def count_edges(graph: Tensor | Graph) -> int:
    return graph.num_edges if isinstance(graph, Graph) else graph.shape[1]


def as_graph(graph: Tensor | Graph, nodes: Nodes, message: Message) -> Graph:
    """Returns a Graph as it is, and sorts an `edge_index` for this call alone."""
    if isinstance(graph, Graph):
        return graph
    return sort_for_one_call(graph, nodes.size, message.needs_ids())


def autocast_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Returns what autocast would make of `dtype` on the device of `x`."""
    device = "cpu" if x.is_cpu else "cuda"
    if not torch.is_autocast_enabled(device) or dtype == torch.float64 or x.is_meta:
        return dtype
    return torch.get_autocast_dtype(device)


def result_dtype(out_dtype: torch.dtype | None, x: Features) -> torch.dtype:
    """Returns `out_dtype` if it is given, and else the features' dtype after any autocast."""
    if out_dtype is not None:
        require(check_float_dtype("out_dtype", out_dtype))
        return out_dtype
    if isinstance(x, Tensor):
        return autocast_dtype(x, x.dtype)
    x_src, x_dst = x
    dtype = x_src.dtype if x_dst is None else torch.promote_types(x_src.dtype, x_dst.dtype)
    return autocast_dtype(x_src, dtype)
