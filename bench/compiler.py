"""torch.compile with the fused_ops backend beside plain torch.compile, on unpatched models."""

import copy
import time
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
    torch.compile(lambda x: x.sin())(torch.ones(9, device=bench.device))  # Inductor's own start
    for name in bench.cases(names):
        kind, graph, mode = name.split()
        training = mode == "training"
        x, edges = workloads.load(graph, bench.device, bench.options.graphs)
        model = MODELS[kind](x.shape[1]).to(bench.device).train(training)
        exact = exact_step(model, x, edges, training)
        for labels, dtype in bench.settings(["fp32"]):
            steps, compile_seconds = {}, []
            for contender, backend in (("ours", "fused_ops"), ("Inductor", "inductor")):
                compiled = compile_module(copy.deepcopy(model), backend=backend)
                steps[contender] = timed(compiled, x, edges, dtype, training)
                start = time.perf_counter()
                steps[contender]()
                compile_seconds.append(f"{time.perf_counter() - start:.1f}")
            if x.is_cuda:
                compiled = compile_module(copy.deepcopy(model), "reduce-overhead")
                steps["reduce-overhead"] = timed(compiled, x, edges, dtype, training)
            case = {"model": kind, "graph": graph, "mode": mode} | labels
            row = bench.compare(
                "The compile backend", case, steps, exact, 2e-3 if training else 1e-5
            )
            row["notes"]["compile s, ours / Inductor"] = " / ".join(compile_seconds)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark, torch._inductor.utils.fresh_cache():
        main(benchmark)
