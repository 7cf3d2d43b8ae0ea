"""The wall time of one small eager call, which is mostly the host's."""

from functools import partial

import torch
import workloads
from harness import Benchmark, Contender
from torch import Tensor

from fused_ops import Graph, col_sum, gin_aggregate

ops = torch.ops.fused_ops


def plain_aggregate(x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return x.index_add(0, targets, x.index_select(0, sources))


def main(bench: Benchmark) -> None:
    if bench.device != "cuda":
        return
    matrix = torch.randn(4096, 512, device=bench.device)
    x, edges = workloads.uniform(1000, 4000, 64, bench.device)
    graph = Graph(edges, len(x))
    summing = partial(matrix.sum, 0), matrix.double().sum(0)
    aggregating = partial(plain_aggregate, x, *edges), workloads.exact_aggregate(x, edges)
    calls: dict[str, tuple[Contender, Contender, Tensor]] = {
        "col_sum": (partial(col_sum, matrix), *summing),
        "col_sum through torch.ops": (partial(ops.col_sum, matrix), *summing),
        "gin_aggregate with a Graph": (partial(gin_aggregate, x, graph), *aggregating),
        "gin_aggregate from edge_index": (partial(gin_aggregate, x, edges), *aggregating),
        "gin_aggregate through torch.ops": (partial(ops.gin_aggregate, x, edges), *aggregating),
    }
    for name in bench.cases(calls):
        ours, stock, exact = calls[name]
        bench.compare("One eager call", {"call": name}, {"ours": ours, "stock": stock}, exact, 1e-6)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
