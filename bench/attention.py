"""GAT, GATv2 and graph transformer layers in training, patched beside stock."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
import turns
import workloads
from graph_files import read_graph
from harness import Benchmark, Contender, rotating
from model import compile_module, stepper
from tables import Result
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GATConv, GATv2Conv, TransformerConv

import fused_ops

LAYERS = {kind.__name__: kind for kind in (GATConv, GATv2Conv, TransformerConv)}
HEADS, WIDTH, DEPTH = 4, 32, 3
SEEDS, EPOCHS = 3, 200


class Stack(nn.Module):
    def __init__(self, kind: Callable[..., nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(kind(HEADS * WIDTH, WIDTH, heads=HEADS) for _ in range(DEPTH))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = layer(x, edge_index).relu()
        return self.layers[-1](x, edge_index)


def step_of(model: nn.Module, x: Tensor, edges: Tensor) -> Contender:
    """Returns a forward and backward pass. Two orders of the edges in turn make each one sort."""
    step = stepper(model, x, x.dtype, training=True)

    def gradients(edge_index: Tensor) -> list[Tensor]:
        # That of the keys' bias is zero, so it has no relative error.
        return [grad for grad in cast("Sequence[Tensor]", step(edge_index)) if grad.dim() > 1]

    return rotating(gradients, [edges, edges.flip(1)])


def load(graph: str, bench: Benchmark) -> workloads.Workload:
    if graph == "mid":  # with one more node, as Inductor 2.11 fails on GATConv at its own number
        x, edges = workloads.load(graph, bench.device)
        return workloads.Workload(torch.cat([x, x[:1]]), edges)
    edges, nodes, *_ = read_graph(cast("Path", bench.options.graphs) / f"{graph}.npz")
    x = torch.randn(nodes, HEADS * WIDTH, device=bench.device)
    return workloads.Workload(x, edges.to(bench.device))


def compare_layers(bench: Benchmark, layer: str, graph: str) -> None:
    torch.manual_seed(0)
    (x, edges), model = load(graph, bench), Stack(LAYERS[layer]).to(bench.device)
    # Stock would need 30 GB in float64. It is checked against this result too.
    exact = step_of(fused_ops.patch(copy.deepcopy(model).double()), x.double(), edges)()
    steps = {"ours": step_of(fused_ops.patch(copy.deepcopy(model)), x, edges)}
    steps["eager"] = step_of(model, x, edges)
    crashes = (layer, graph) == ("GATConv", "GitHub") and torch.__version__.startswith("2.11")
    if x.is_cuda and graph != "Cora" and not crashes:  # in Inductor's own backward kernel
        steps["compiled"] = step_of(compile_module(copy.deepcopy(model)), x, edges)
    # In float32 a ReLU may fall on the other side of zero than in float64.
    case = {"layer": layer, "graph": graph}
    row = bench.compare("Attention in training", case, steps, exact, 5e-3)
    results = row["results"]
    if "eager" in results:
        ratio = results["eager"]["seconds"] / results["ours"]["seconds"]
        row["notes"]["over eager"] = f"{ratio:.2f}"
    peaks = {name: result["memory"] for name, result in results.items() if result["memory"]}
    row["notes"] |= {f"MB, {name}": f"{peak / 1e6:,.0f}" for name, peak in peaks.items()}


class CoraGat(nn.Module):
    """The two layers of the GAT paper (Veličković et al. 2018)."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first = GATConv(features, 8, heads=8, dropout=0.6)
        self.second = GATConv(64, classes, dropout=0.6)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = functional.elu(self.first(functional.dropout(x, 0.6, self.training), edge_index))
        return self.second(functional.dropout(x, 0.6, self.training), edge_index)


def train(cora: dict[str, Tensor], seed: int, patched: bool) -> tuple[list[float], float, float]:
    """Returns the seconds that each epoch took, the last loss, and the test accuracy."""
    torch.manual_seed(seed)
    x = functional.normalize(cora["x"].float(), p=1)
    edges, y = cora["edge_index"].long(), cora["y"].long()
    known, test = (cora[f"{part}_mask"].nonzero()[:, 0] for part in ("train", "test"))
    model = CoraGat(x.shape[1], int(y.max()) + 1).to(x.device)
    model = fused_ops.patch(model) if patched else model
    optimizer, seconds = torch.optim.Adam(model.parameters(), 0.005, weight_decay=5e-4), []
    for _ in range(EPOCHS):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x, edges)[known], y[known])
        loss.backward()
        optimizer.step()
        last_loss = loss.item()
        seconds.append(time.perf_counter() - start)
    is_right = model.eval()(x, edges).argmax(1)[test] == y[test]
    return seconds, last_loss, is_right.float().mean().item()


def compare_training(bench: Benchmark, path: Path) -> None:
    with np.load(path, allow_pickle=False) as arrays:
        cora = {name: torch.from_numpy(arrays[name]).to(bench.device) for name in arrays}
    for seed in range(SEEDS):
        results: dict[str, Result] = {}
        notes: dict[str, str] = {}
        for name in ("ours", "eager"):
            with turns.alone():
                seconds, loss, accuracy = train(cora, seed, patched=name == "ours")
            low, median, high = statistics.quantiles(seconds, n=4)
            results[name] = {"seconds": median, "spread": (high - low) / median}
            notes |= {
                f"last loss, {name}": f"{loss:.4f}",
                f"accuracy, {name}": f"{accuracy:.1%}",
            }
        row = bench.add("An epoch of a two-layer GAT on Cora", {"seed": seed}, results)
        row["notes"] |= dict(sorted(notes.items()))


def main(bench: Benchmark) -> None:
    folder = bench.options.graphs
    real = [name for name in ("GitHub", "Cora") if folder and (folder / f"{name}.npz").exists()]
    graphs = ["mid", *real] if bench.device == "cuda" else real
    if not graphs:
        print("Skipped: this needs --graphs with GitHub.npz or Cora.npz.")
    for name in bench.cases(f"{layer} {graph}" for layer in LAYERS for graph in graphs):
        compare_layers(bench, *name.split())
    if folder and "Cora" in real:
        for _ in bench.cases(["learning"]):
            compare_training(bench, folder / "Cora.npz")


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
