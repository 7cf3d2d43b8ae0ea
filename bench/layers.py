"""GraphSAGE and GCN on one large graph, forward and backward, patched beside stock."""

from collections.abc import Callable
from functools import partial

import workloads
from harness import Benchmark
from model import contenders, exact_step
from torch import nn
from torch_geometric.nn import GCN, GraphSAGE

MODELS: dict[str, Callable[..., nn.Module]] = {
    "SAGE mean": GraphSAGE,
    "SAGE max": partial(GraphSAGE, aggr="max"),
    "GCN": GCN,
}


def main(bench: Benchmark) -> None:
    graph, width, depth = ("mid", 128, 3) if bench.device == "cuda" else ("GitHub", 64, 2)
    if graph not in workloads.names(bench.device, bench.options.graphs):
        print("Skipped: this needs --graphs with GitHub.npz.")
        return
    x, edges = workloads.load(graph, bench.device, bench.options.graphs)
    x = x[:, :width].contiguous()
    for name in bench.cases(MODELS):
        model = MODELS[name](width, width, depth).to(bench.device)
        exact = exact_step(model, x, edges, training=True)
        steps = contenders(model, x, edges, x.dtype, training=True)
        case = {"model": name, "graph": graph, "layers": depth}
        # In float32 a maximum may fall on another neighbour than in float64.
        row = bench.compare("Other layers in training", case, steps, exact, 5e-3)
        peaks = {
            name: result["memory"] for name, result in row["results"].items() if result["memory"]
        }
        row["notes"] |= {f"MB, {name}": f"{peak / 1e6:,.0f}" for name, peak in peaks.items()}


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
