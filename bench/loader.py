"""Making batches of 128 molecules, and packing them first, beside PyG's loader."""

import copy
import ctypes
import gc
import resource
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from classifier import load_graphs, synthetic_molecules
from harness import Benchmark
from torch import Tensor
from torch_geometric.data import Batch, Data, InMemoryDataset
from torch_geometric.loader import DataLoader as StockLoader

from fused_ops.pyg.loader import DataLoader

BATCH_SIZE, MANY = 128, 400_000


def in_memory(graphs: list[Data]) -> InMemoryDataset:
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(graphs)
    return dataset


def shuffled(
    make: Callable[..., StockLoader], dataset: Sequence[object], **options: str
) -> StockLoader:
    return make(dataset, BATCH_SIZE, shuffle=True, generator=torch.Generator(), **options)


def seeded(loader: StockLoader) -> Iterator[Batch]:
    loader.generator.manual_seed(0)
    return iter(loader)


def contents(batch: Batch) -> list[Tensor]:
    return [batch.x, batch.edge_index, batch.batch, batch.ptr]


def our_epoch(loader: DataLoader) -> list[Tensor]:
    return contents(deque(seeded(loader), maxlen=1)[0])


def first_epoch(dataset: Sequence[Data], device: str) -> list[Tensor]:
    return our_epoch(shuffled(DataLoader, dataset, device=device))


def stock_epoch(loader: StockLoader, device: str) -> list[Tensor]:
    return contents(deque((batch.to(device) for batch in seeded(loader)), maxlen=1)[0])


def last_batch(graphs: list[Data], device: str) -> list[Tensor]:
    *_, chosen = seeded(shuffled(StockLoader, range(len(graphs))))
    batch = Batch.from_data_list([graphs[it] for it in chosen]).to(device)
    return [it.double() for it in contents(batch)]


def bytes_in_use(device: str) -> int:
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def time_batches(bench: Benchmark, name: str, graphs: list[Data], with_stock: bool) -> None:
    """Whole epochs, so that shuffling counts."""
    before = bytes_in_use(bench.device)
    loader = shuffled(DataLoader, graphs, device=bench.device)
    held = bytes_in_use(bench.device) - before
    size = sum(value.nbytes for graph in graphs for value in graph.to_dict().values())
    contenders = {"ours": partial(our_epoch, loader)}
    if with_stock:
        contenders["PyG"] = partial(stock_epoch, shuffled(StockLoader, graphs), bench.device)
    exact = last_batch(graphs, bench.device)
    for labels, _ in bench.settings(["fp32"]):
        del labels["dtype"]
        case = {"data": name, "graphs": len(graphs)} | labels
        row = bench.compare("A batch of 128", case, contenders, exact, 0, per=len(loader))
        row["notes"]["held / data"] = f"{held / size:.2f}"


def time_packing(bench: Benchmark, name: str, graphs: list[Data]) -> None:
    """Each of our loaders meets a data set that has cached nothing; PyG's has had an epoch."""
    exact = last_batch(graphs, bench.device)
    for holder, dataset in {"list": graphs, "InMemoryDataset": in_memory(graphs)}.items():
        stock = shuffled(StockLoader, copy.copy(dataset))
        contenders = {
            "ours": partial(first_epoch, dataset, bench.device),
            "PyG": partial(stock_epoch, stock, bench.device),
        }
        for labels, _ in bench.settings(["fp32"]):
            del labels["dtype"]
            case = {"data": name, "held in": holder} | labels
            bench.compare("Packing and an epoch, against an epoch", case, contenders, exact, 0)


def main(bench: Benchmark) -> None:
    real = bench.options.graphs and bench.options.graphs / "NCI1.npz"
    name = "NCI1" if real and real.exists() else "synthetic"
    graphs = load_graphs(str(real))[0] if name == "NCI1" else synthetic_molecules()
    for case in bench.cases(["batches", "many", "packing"]):
        if case == "batches":
            time_batches(bench, name, graphs, with_stock=True)
        elif case == "many":  # the pack holds each repeat apart
            many = [graphs[it % len(graphs)] for it in range(MANY)]
            time_batches(bench, name, many, with_stock=False)
        else:
            time_packing(bench, name, graphs)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
