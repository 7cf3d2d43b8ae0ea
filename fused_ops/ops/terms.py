"""The typed values that code above the operators passes, and reading them from a user's call."""

import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops._checks import (
    Refusal,
    check_edge_index,
    check_eps,
    check_features,
    check_float_dtype,
    is_count,
    require,
)
from fused_ops.graph import Graph, sort_for_one_call

Features = Tensor | tuple[Tensor, Tensor | None]
Size = int | tuple[int | None, int | None] | None
_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "mean", "max": "max", "min": "min"}
EXTREMES = "max", "min"


class SelfTerm(NamedTuple):
    """`(1 + eps) * x_dst`."""

    eps: float | Tensor
    x_dst: Tensor


class Nodes(NamedTuple):
    """Checked features, with the numbers of sources and of targets."""

    x: Tensor
    size: tuple[int, int]
    self_term: SelfTerm | None


class Message(NamedTuple):
    """`weight * relu(x_j + attr)`, where absent parts drop out."""

    weight: Tensor | None = None
    attr: Tensor | None = None
    relu: bool = False

    def needs_ids(self) -> bool:
        return self.weight is not None or self.attr is not None


PLAIN = Message()


def read_nodes(
    x: Features, graph: Tensor | Graph, eps: float | Tensor, size: Size
) -> Nodes | Refusal:
    if not isinstance(x, (tuple, list)):
        x = x, x
    elif len(x) != 2:
        return Refusal(
            f"x must be a tensor or a pair (x_src, x_dst), got {len(x)} items", TypeError
        )
    x_src, x_dst = x
    if refusal := check_features("x", x_src):
        return refusal
    device, num_src, num_dst = x_src.device, x_src.shape[-2], None
    if not (x_src.is_cuda or x_src.is_cpu or x_src.is_meta):
        return Refusal(f"x is on {device}; only the CPU and CUDA are supported")
    if x_dst is x_src:
        num_dst = num_src
    elif x_dst is not None:
        if refusal := _check_x_dst(x_dst, x_src):
            return refusal
        num_dst = x_dst.shape[-2]

    stated: list[tuple[str, tuple[int | None, int | None]]] = []
    if isinstance(graph, Graph):
        if graph.device != device:
            return Refusal(f"graph is on {graph.device}, but x is on {device}; use graph.to()")
        stated.append(("graph", graph.size))
    elif refusal := check_edge_index(graph, device):
        return check_batched_graphs(graph) or refusal
    if size is not None:
        pair = size if isinstance(size, (tuple, list)) else (size, size)
        if len(pair) != 2 or not all(n is None or is_count(n) for n in pair):
            return Refusal(
                f"size must be an integer or a pair (N_src, N_dst), got {size!r}", TypeError
            )
        stated.append(("size", pair))
    for name, (sources, targets) in stated:
        if sources is not None and sources != num_src:
            return Refusal(f"{name} has {sources} source nodes, but x has {num_src}")
        if num_dst is None:
            num_dst = targets
        elif targets is not None and targets != num_dst:
            return Refusal(f"{name} has {targets} target nodes, but x has {num_dst}")

    if isinstance(eps, Tensor):
        if refusal := check_eps(eps, device):
            return refusal
    elif not isinstance(eps, (float, int, torch.SymFloat, numbers.Real)):
        kind = type(eps).__name__
        return Refusal(f"eps must be a number or a one-element tensor, got {kind}", TypeError)
    self_term = None if x_dst is None else SelfTerm(eps, x_dst)
    return Nodes(x_src, (num_src, num_src if num_dst is None else num_dst), self_term)


def _check_x_dst(x_dst: Tensor, x_src: Tensor) -> Refusal | None:
    if refusal := check_features("x_dst", x_dst, x_src.device):
        return refusal
    if x_dst.shape[:-2] != x_src.shape[:-2] or x_dst.shape[-1] != x_src.shape[-1]:
        return Refusal(
            f"x_dst has shape {list(x_dst.shape)} and x_src {list(x_src.shape)}; "
            "they may differ only in the number of nodes"
        )
    return None


def check_batched_graphs(graph: object) -> Refusal | None:
    if isinstance(graph, list) and graph and isinstance(graph[0], Graph):
        return Refusal(
            "edge_index is a list of Graph, which is what a loader makes of a Graph stored in "
            "Data.edge_index. Keep a tensor in each Data, and make one Graph for the batch: "
            "Graph(batch.edge_index, batch.num_nodes)",
            TypeError,
        )
    return None


def require_nodes(x: Features, graph: Tensor | Graph, eps: float | Tensor, size: Size) -> Nodes:
    nodes = read_nodes(x, graph, eps, size)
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
    if isinstance(graph, Graph):
        return graph
    return sort_for_one_call(graph, nodes.size, message.needs_ids())


def autocast_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """What autocast would make of `dtype` on the device of `x`."""
    device = "cpu" if x.is_cpu else "cuda"
    if not torch.is_autocast_enabled(device) or dtype == torch.float64 or x.is_meta:
        return dtype
    return torch.get_autocast_dtype(device)


def result_dtype(out_dtype: torch.dtype | None, x: Features) -> torch.dtype:
    if out_dtype is not None:
        require(check_float_dtype("out_dtype", out_dtype))
        return out_dtype
    if isinstance(x, Tensor):
        return autocast_dtype(x, x.dtype)
    x_src, x_dst = x
    dtype = x_src.dtype if x_dst is None else torch.promote_types(x_src.dtype, x_dst.dtype)
    return autocast_dtype(x_src, dtype)
