"""Eager training at ordinary sizes, patched beside stock: what `patch` alone gains or costs."""

import copy
import itertools

import workloads
from captured import CASES, exact_losses, job, over, stepper
from classifier import load_graphs
from harness import Benchmark
from model import exact_step, timed
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN, GIN, GraphSAGE

import fused_ops

TITLE = "Patched training, eager"
MODELS = {"GIN": GIN, "GraphSAGE": GraphSAGE, "GCN": GCN}
_BATCHES = 8  # in each timed round, all different


def time_one_graph(bench: Benchmark, name: str) -> None:
    x, edges = workloads.load("torchbench", bench.device)
    model = MODELS[name](64, 64, 3).to(bench.device)
    exact = exact_step(model, x, edges, training=True)
    models = {"ours": fused_ops.patch(copy.deepcopy(model)), "eager": model}
    steps = {side: timed(each, x, edges, x.dtype, True) for side, each in models.items()}
    bench.compare(TITLE, {"model": name, "data": "torchbench"}, steps, exact, 5e-3)


def time_molecules(bench: Benchmark, name: str, source: str) -> None:
    model, graphs, size = job(name, load_graphs(source)[0], bench.device)
    loader = itertools.islice(DataLoader(graphs, size, shuffle=True), _BATCHES)
    batches = [batch.to(bench.device) for batch in loader]
    steps = {"ours": stepper(model, fused_ops.patch), "eager": stepper(model)}
    rounds = {side: over(step, batches.__iter__) for side, step in steps.items()}
    case = {"model": name.split()[0], "data": f"{size} molecules"}
    bench.compare(TITLE, case, rounds, exact_losses(model, batches), 1e-4, per=_BATCHES)


def main(bench: Benchmark) -> None:
    for name in bench.cases(MODELS):
        time_one_graph(bench, name)
    folder = bench.options.graphs
    if folder is None or not (folder / "NCI1.npz").exists():
        print("Skipped the molecules: they need --graphs with NCI1.npz.")
        return
    for name in bench.cases(CASES):
        time_molecules(bench, name, str(folder / "NCI1.npz"))


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
