"""The graphs and models that the benchmarks share."""

from pathlib import Path
from typing import NamedTuple

import torch
from graph_files import read_graph, read_set
from torch import Tensor

# Nodes, edges and features.
SYNTHETIC = {
    "torchbench": (10_000, 200_000, 64),
    "molecules": (3_840, 8_192, 300),
    "mid": (169_343, 2_315_598, 128),
    "skewed": (169_343, 2_315_598, 128),
    "large": (2_000_000, 40_000_000, 128),
}
REAL = ["GitHub", "Squirrel", "REDDIT-BINARY"]


class Workload(NamedTuple):
    x: Tensor
    edge_index: Tensor


def names(device: str, graphs: Path | None) -> list[str]:
    real = [name for name in REAL if graphs and (graphs / f"{name}.npz").exists()]
    return [name for name in SYNTHETIC if device == "cuda" or name != "large"] + real


def uniform(nodes: int, edges: int, width: int, device: str) -> Workload:
    return Workload(
        torch.randn(nodes, width, device=device), torch.randint(nodes, (2, edges), device=device)
    )


def load(name: str, device: str, graphs: Path | None = None) -> Workload:
    """Returns a workload. With real graphs at hand, "molecules" is a batch of 128 of NCI1's."""
    torch.manual_seed(0)
    if graphs and name in REAL:
        (edge_index, nodes, *_), width = read_graph(graphs / f"{name}.npz"), 128
    elif graphs and name == "molecules" and (graphs / "NCI1.npz").exists():
        edge_index, batch, *_ = read_set(graphs / "NCI1.npz")
        nodes, width = int((batch < 128).sum()), SYNTHETIC[name][2]
        edge_index = edge_index[:, edge_index[0] < nodes].contiguous()
    elif name == "skewed":
        nodes, edges, width = SYNTHETIC[name]
        edge_index = torch.randperm(nodes)[(nodes * torch.rand(2, edges).double() ** 2.5).long()]
    else:
        return uniform(*SYNTHETIC[name], device)
    return Workload(torch.randn(nodes, width, device=device), edge_index.to(device))


def adjacency(edge_index: Tensor, nodes: int, dtype: torch.dtype, index: torch.dtype) -> Tensor:
    """Returns the CSR matrix that sums neighbours. A repeated edge has several entries."""
    targets, order = edge_index[1].sort(stable=True)
    rowptr = torch.searchsorted(targets, torch.arange(nodes + 1, device=targets.device))
    ones = torch.ones(len(order), dtype=dtype, device=targets.device)
    columns = edge_index[0, order].to(index)
    return torch.sparse_csr_tensor(
        rowptr.to(index), columns, ones, (nodes, nodes), check_invariants=False
    )


def exact_aggregate(x: Tensor, edge_index: Tensor) -> Tensor:
    """Aggregates in float64, a part of the edges at a time."""
    wide = x.double()
    out = wide.clone()
    for part in edge_index.split(max((1 << 27 if x.is_cuda else 1 << 20) // x.shape[1], 1), 1):
        out.index_add_(0, part[1], wide[part[0]])
    return out
