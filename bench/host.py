"""The host's time for one eager call on a GPU, whose own work here takes less."""

from functools import partial

import torch
import workloads
from harness import Benchmark
from torch import Tensor

from fused_ops import Graph, col_sum, gin_aggregate


def plain_sum(x: Tensor) -> Tensor:
    return x.sum(0)


def plain_aggregate(x: Tensor, edges: Tensor) -> Tensor:
    return x.index_add(0, edges[1], x[edges[0]])


def main(bench: Benchmark) -> None:
    for name in bench.cases(["col_sum", "gin_aggregate"] if bench.device == "cuda" else []):
        if name == "col_sum":
            x = torch.randn(4096, 512, device=bench.device)
            exact, ours, stock = x.double().sum(0), partial(col_sum, x), partial(plain_sum, x)
        else:
            x, edges = workloads.uniform(3000, 6000, 64, bench.device)
            exact = workloads.exact_aggregate(x, edges)
            ours = partial(gin_aggregate, x, Graph(edges, len(x)))
            stock = partial(plain_aggregate, x, edges)
        overhead = partial(torch.compile(stock.func, mode="reduce-overhead"), *stock.args)
        calls = {"ours": ours, "stock": stock, "reduce-overhead": overhead}
        bench.compare("One eager call", {"call": name}, calls, exact, 1e-6)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
