"""Trains a small GIN, and times a patched model and col_sum, beside stock PyTorch."""

import argparse
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import workloads
from classifier import load_graphs, synthetic_molecules
from graph_files import read_graph
from harness import DTYPES, hardware, measure
from model import TOLERANCE, captured, contenders, exact_step
from tables import Result, figure
from tabulate import tabulate
from torch_geometric.nn import GIN
from tqdm import tqdm
from train_gin import Settings, compare, stratified_folds

import fused_ops

_NAMES = {
    "eager": "stock eager",
    "compiled": "stock torch.compile",
    "reduce-overhead": "stock reduce-overhead",
    "ours": "fused_ops",
    "ours, captured": "fused_ops, captured",
}


def load(path: Path | None) -> workloads.Workload:
    if path is None:
        return workloads.load("torchbench", "cpu")
    edge_index, nodes, x, _ = read_graph(path)
    return workloads.Workload(torch.randn(nodes, 64) if x is None else x, edge_index)


def jobs(device: str, graph: workloads.Workload) -> Iterator[tuple[str, dict[str, Result]]]:
    x, edges = (tensor.to(device) for tensor in graph)
    model = GIN(x.shape[1], 64, num_layers=3).to(device).eval()
    exact = exact_step(model, x, edges, training=False)
    for precision, dtype in DTYPES.items():
        steps = contenders(model, x, edges, dtype, training=False)
        steps |= captured(model, x, edges, dtype, training=False)
        job = f"GIN, {precision}" + (" autocast" if precision == "bf16" else "")
        yield job, measure(steps, exact, TOLERANCE[dtype], device, 2)
    for shape in ((65536, 1024), (2**24, 3)):
        x = torch.randn(shape, device=device)
        steps = {"ours": partial(fused_ops.col_sum, x), "eager": partial(x.sum, 0)}
        yield f"col_sum, {list(shape)}", measure(steps, x.double().sum(0), 1e-5, device, 1)


def train(dataset: Path | None, device: str) -> None:
    if dataset is not None and dataset.suffix != ".npz":
        raise SystemExit(f"{dataset} is not an .npz file")
    graphs, labelled = load_graphs(str(dataset)) if dataset else (synthetic_molecules(2000), True)
    if len(graphs) < 10:
        raise SystemExit(f"{dataset} has {len(graphs)} graphs, and training needs at least 10")
    settings = Settings(epochs=20 if device == "cuda" else 8, batch_size=64, device=device)
    table = compare(graphs, labelled, stratified_folds(graphs, 5)[:1], settings)
    print(f"\nA GIN trained on {len(graphs):,} graphs, less a fifth to test it, on {device}.")
    print("Ours has our loader and a captured step; the seconds include compiling its kernels.")
    print(f"\n{table}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", nargs="?", type=Path, help="an .npz file with edge_index")
    parser.add_argument("--dataset", type=Path, help="an .npz that also has batch and y")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each, but train on one")
    args = parser.parse_args()
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    graph, at_hand = load(args.graph), ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    devices = [args.device] if args.device else at_hand
    train(args.dataset, devices[-1])
    runs = ((device, *job) for device in devices for job in jobs(device, graph))
    rows = []
    for device, job, results in tqdm(runs, "compiling and timing", total=4 * len(devices)):
        for name, result in ((key, results[key]) for key in _NAMES if key in results):
            speedup = results["eager"]["seconds"] / result["seconds"]
            cells = figure(result["seconds"] * 1e3), f"{speedup:.1f}", f"{result['error']:.1e}"
            rows.append((device, job, _NAMES[name], *cells))
    print(f"\n{len(graph.x):,} nodes, {graph.edge_index.shape[1]:,} edges; the sort is included.")
    threads = torch.get_num_threads()
    print(*(hardware(device, threads)[1] for device in devices), sep="; ", end="\n\n")
    headers = "device", "job", "code", "ms", "speed-up", "error against float64"
    print(tabulate(rows, headers, disable_numparse=True, colalign=["left"] * 3 + ["right"] * 3))


if __name__ == "__main__":
    main()
