"""torch.compile with the fused_ops backend beside plain torch.compile, on unpatched models."""

import copy
from collections.abc import Callable

import torch
import torch_geometric.nn as pyg
import workloads
from harness import Benchmark
from model import compile_module, exact_step, timed
from torch import Tensor, nn


class HandWrittenGin(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.eps = nn.Parameter(torch.zeros(3))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
            for _ in range(3)
        )

    def messages(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return x[edge_index[0]]

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for layer, mlp in enumerate(self.mlps):
            sums = torch.zeros_like(x).index_add(0, edge_index[1], self.messages(x, edge_index))
            x = mlp((1 + self.eps[layer]) * x + sums).relu()
        return x


class HandWrittenGine(HandWrittenGin):
    """With a bond encoder, as in the Open Graph Benchmark's examples."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.bonds = nn.Embedding(5, width)

    def messages(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return (x[edge_index[0]] + self.bonds(edge_index.sum(0) % 5)).relu()


MODELS: dict[str, Callable[[int], nn.Module]] = {
    "GIN": HandWrittenGin,
    "GINE": HandWrittenGine,
    "GCN": lambda width: pyg.GCN(width, width, 3, add_self_loops=False),
    "SAGE": lambda width: pyg.GraphSAGE(width, width, 3),
}


def main(bench: Benchmark) -> None:
    large, small = ("torchbench", "molecules") if bench.device == "cpu" else ("mid", "torchbench")
    names = [f"{name} {large} inference" for name in MODELS]
    names += [f"GIN {large} training", f"GINE {large} training", f"GIN {small} inference"]
    for name in bench.cases(names):
        kind, graph, mode = name.split()
        training = mode == "training"
        x, edges = workloads.load(graph, bench.device, bench.options.graphs)
        model = MODELS[kind](x.shape[1]).to(bench.device).train(training)
        exact = exact_step(model, x, edges, training)
        compiled = {
            "ours": compile_module(copy.deepcopy(model), backend="fused_ops"),
            "Inductor": compile_module(copy.deepcopy(model)),
        }
        if x.is_cuda:
            for side, backend in (("", "inductor"), ("ours, ", "fused_ops")):
                replayed = compile_module(copy.deepcopy(model), "reduce-overhead", backend)
                compiled[f"{side}reduce-overhead"] = replayed
        steps = {side: timed(each, x, edges, x.dtype, training) for side, each in compiled.items()}
        case = {"model": kind, "graph": graph, "mode": mode}
        bench.compare("The compile backend", case, steps, exact, 2e-3 if training else 1e-5)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
