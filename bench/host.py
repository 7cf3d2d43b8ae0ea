"""The host's time for one eager call on a GPU, whose own work here takes less."""

from functools import partial

import torch
import workloads
from harness import Benchmark, Contender

from fused_ops import Graph, col_sum, gin_aggregate


def main(bench: Benchmark) -> None:
    for name in bench.cases(["col_sum", "gin_aggregate"] if bench.device == "cuda" else []):
        if name == "col_sum":
            x = torch.randn(4096, 512, device=bench.device)
            exact = x.double().sum(0)
            calls: dict[str, Contender] = {"ours": partial(col_sum, x), "stock": partial(x.sum, 0)}
        else:
            x, edges = workloads.uniform(3000, 6000, 64, bench.device)
            exact = workloads.exact_aggregate(x, edges)
            calls = {
                "ours": partial(gin_aggregate, x, Graph(edges, len(x))),
                "stock": partial(lambda x, e: x.index_add(0, e[1], x[e[0]]), x, edges),
            }
        bench.compare("One eager call", {"call": name}, calls, exact, 1e-6)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
