"""Sorting the edges by target, beside torch.sort and a gather of the sources."""

from functools import partial

import torch
import workloads
from harness import Benchmark
from torch import Tensor


def ours(edge_index: Tensor, nodes: int) -> Tensor:
    csr = torch.ops.fused_ops.sort_edges(edge_index, nodes, nodes, False, False, False)
    return csr[-edge_index.shape[1] :]


def with_torch(edge_index: Tensor) -> Tensor:
    return edge_index[0].index_select(0, edge_index[1].int().sort(stable=True).indices)


def main(bench: Benchmark) -> None:
    for name in bench.cases(workloads.names(bench.device, bench.options.graphs)):
        x, edges = workloads.load(name, bench.device, bench.options.graphs)
        contenders = {
            "ours": partial(ours, edges, len(x)),
            "torch.sort": partial(with_torch, edges),
        }
        exact = with_torch(edges).double()
        for labels, _ in bench.settings(["fp32"]):
            del labels["dtype"]
            bench.compare(
                "The edge sort", {"graph": name} | labels, contenders, exact, 0, replays=4
            )


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
