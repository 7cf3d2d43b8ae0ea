"""The graphs and models that the benchmarks share."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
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


def read_arrays(path: Path, *required: str) -> dict[str, Tensor]:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: torch.as_tensor(file[name]) for name in file}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise SystemExit(f"cannot read {path} as an .npz file of numbers: {error}") from error
    if missing := [name for name in ("edge_index", "num_nodes", *required) if name not in arrays]:
        raise SystemExit(f"{path} has no array named {', '.join(missing)}")
    if arrays["edge_index"].dtype == torch.int32:
        arrays["edge_index"] = arrays["edge_index"].long()
    return arrays


def uniform(nodes: int, edges: int, width: int, device: str) -> Workload:
    return Workload(
        torch.randn(nodes, width, device=device), torch.randint(nodes, (2, edges), device=device)
    )


def load(name: str, device: str, graphs: Path | None = None) -> Workload:
    """With real graphs at hand, "molecules" is a batch of 128 of NCI1's."""
    torch.manual_seed(0)
    if graphs and name in REAL:
        arrays = read_arrays(graphs / f"{name}.npz")
        nodes, edge_index, width = int(arrays["num_nodes"]), arrays["edge_index"], 128
    elif graphs and name == "molecules" and (graphs / "NCI1.npz").exists():
        arrays = read_arrays(graphs / "NCI1.npz", "batch")
        nodes, width = int((arrays["batch"] < 128).sum()), SYNTHETIC[name][2]
        edge_index = arrays["edge_index"][:, arrays["edge_index"][0] < nodes].contiguous()
    elif name == "skewed":
        nodes, edges, width = SYNTHETIC[name]
        edge_index = torch.randperm(nodes)[(nodes * torch.rand(2, edges).double() ** 2.5).long()]
    else:
        return uniform(*SYNTHETIC[name], device)
    return Workload(torch.randn(nodes, width, device=device), edge_index.to(device))


def adjacency(edge_index: Tensor, nodes: int, dtype: torch.dtype, index: torch.dtype) -> Tensor:
    """The CSR matrix that sums each node's neighbours; an edge that repeats has several entries."""
    targets, order = edge_index[1].sort(stable=True)
    rowptr = torch.searchsorted(targets, torch.arange(nodes + 1, device=targets.device))
    ones = torch.ones(len(order), dtype=dtype, device=targets.device)
    columns = edge_index[0, order].to(index)
    return torch.sparse_csr_tensor(
        rowptr.to(index), columns, ones, (nodes, nodes), check_invariants=False
    )


def exact_aggregate(x: Tensor, edge_index: Tensor) -> Tensor:
    """In float64, a part of the edges at a time."""
    wide = x.double()
    out = wide.clone()
    for part in edge_index.split(max((1 << 27 if x.is_cuda else 1 << 20) // x.shape[1], 1), 1):
        out.index_add_(0, part[1], wide[part[0]])
    return out
