"""Making batches of 128 molecules, checking them, and packing them first, beside PyG's loader."""

import copy
import ctypes
import gc
import resource
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import torch
from classifier import load_graphs, synthetic_molecules
from harness import Benchmark
from tables import Result
from torch import Tensor
from torch_geometric.data import Batch, Data, InMemoryDataset
from torch_geometric.loader import DataLoader as StockLoader
from torch_geometric.transforms import Constant

from fused_ops.pyg.loader import DataLoader

BATCH_SIZE, MANY, EPOCHS = 128, 400_000, 50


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


def moving_epoch(loader: StockLoader, device: str) -> list[Tensor]:
    """Returns an epoch in which the loop moves each batch, as in most scripts."""
    return contents(deque((batch.to(device) for batch in seeded(loader)), maxlen=1)[0])


def last_batch(graphs: list[Data], device: str) -> list[Tensor]:
    *_, chosen = seeded(shuffled(StockLoader, range(len(graphs))))
    batch = Batch.from_data_list([graphs[index] for index in chosen]).to(device)
    return [tensor.double() for tensor in contents(batch)]


def bytes_in_use(device: str) -> int:
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def time_batches(bench: Benchmark, name: str, graphs: list[Data], with_stock: bool) -> None:
    """Times whole epochs, so that shuffling and the check for changes count."""
    before = bytes_in_use(bench.device)
    loader = shuffled(DataLoader, graphs, device=bench.device)
    held = bytes_in_use(bench.device) - before
    size = sum(value.nbytes for graph in graphs for value in graph.to_dict().values())
    contenders = {"ours": partial(our_epoch, loader)}
    if with_stock:
        if bench.device == "cuda":
            contenders["ours, no device"] = partial(
                moving_epoch, shuffled(DataLoader, graphs), "cuda"
            )
        contenders["PyG"] = partial(moving_epoch, shuffled(StockLoader, graphs), bench.device)
    exact = last_batch(graphs, bench.device)
    case = {"data": name, "graphs": len(graphs)}
    row = bench.compare("A batch of 128", case, contenders, exact, 0, per=len(loader))
    row["notes"]["held / data"] = f"{held / size:.2f}"


def time_transforms(bench: Benchmark, name: str, graphs: list[Data]) -> None:
    """Times a transform of PyG's that we pack, and the same inside a function, which we cannot."""
    constant = Constant()
    exact = last_batch([*map(constant, graphs)], bench.device)
    for kind, transform in {"PyG's": constant, "the script's": partial(constant)}.items():
        dataset = in_memory(graphs)
        dataset.transform = transform
        stock = shuffled(StockLoader, copy.copy(dataset))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fused_ops.DataLoader cannot pack")
            loader = shuffled(DataLoader, dataset, device=bench.device)
        contenders = {
            "ours": partial(our_epoch, loader),
            "PyG": partial(moving_epoch, stock, bench.device),
        }
        case = {"data": name, "transform": kind}
        bench.compare(
            "A batch of 128, with a transform", case, contenders, exact, 0, per=len(loader)
        )


def time_host(bench: Benchmark, name: str, graphs: list[Data]) -> None:
    """Times the host in the two parts of an epoch. `time_batches` checks the same batches."""
    for holder, dataset in {"list": graphs, "InMemoryDataset": in_memory(graphs)}.items():
        loader = shuffled(DataLoader, dataset, device=bench.device)
        checks, batches = [], []
        for _ in range(EPOCHS):
            start = time.perf_counter()
            epoch = iter(loader)
            checks.append((checked := time.perf_counter()) - start)
            deque(epoch, maxlen=0)
            batches.append((time.perf_counter() - checked) / len(loader))
        times = {"ours, the check of an epoch": checks, "ours, a batch": batches}
        results = {part: Result(seconds=median(each)) for part, each in times.items()}
        case = {"data": name, "held in": holder}
        bench.add("The host's time in an epoch", case, results, "host")


def time_packing(bench: Benchmark, name: str, graphs: list[Data]) -> None:
    """Times a first epoch.

    Each of our loaders meets a data set that has cached nothing; PyG's has had an epoch.
    """
    exact = last_batch(graphs, bench.device)
    for holder, dataset in {"list": graphs, "InMemoryDataset": in_memory(graphs)}.items():
        stock = shuffled(StockLoader, copy.copy(dataset))
        contenders = {
            "ours": partial(first_epoch, dataset, bench.device),
            "PyG": partial(moving_epoch, stock, bench.device),
        }
        case = {"data": name, "held in": holder}
        bench.compare("Packing and an epoch, against an epoch", case, contenders, exact, 0)


def main(bench: Benchmark) -> None:
    real = bench.options.graphs and bench.options.graphs / "NCI1.npz"
    name = "NCI1" if real and real.exists() else "synthetic"
    graphs = load_graphs(str(real))[0] if name == "NCI1" else synthetic_molecules()
    for case in bench.cases(["batches", "many", "packing", "transforms", "host"]):
        if case == "batches":
            time_batches(bench, name, graphs, with_stock=True)
        elif case == "many":  # the pack holds each repeat apart, but the check reads it once
            many = [graphs[index % len(graphs)] for index in range(MANY)]
            time_batches(bench, name, many, with_stock=False)
        else:
            timers = {"packing": time_packing, "transforms": time_transforms, "host": time_host}
            timers[case](bench, name, graphs)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
