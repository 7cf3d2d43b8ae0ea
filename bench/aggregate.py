"""gin_aggregate beside the other ways to compute (x + neighbour sums) in bfloat16."""

from collections.abc import Callable
from functools import partial

import torch
import workloads
from harness import Benchmark, Contender
from torch import Tensor
from torch.nn.functional import embedding_bag

from fused_ops import Graph, gin_aggregate

OUT, TOLERANCE = torch.bfloat16, 2e-3


def eager(x: Tensor, edge_index: Tensor) -> Tensor:
    messages = x.index_select(0, edge_index[0])
    sums = torch.zeros_like(x).scatter_add_(0, edge_index[1, :, None].expand_as(messages), messages)
    return sums.add_(x).to(OUT)


def peers_with_a_csr(x: Tensor, edge_index: Tensor) -> dict[str, Contender]:
    matrix = workloads.adjacency(edge_index, len(x), x.dtype, torch.int32)
    rowptr, columns = matrix.crow_indices(), matrix.col_indices()

    def finish(sums: Callable[[], Tensor]) -> Contender:
        return lambda: sums().add_(x).to(OUT)

    peers = {
        "bag": finish(
            lambda: embedding_bag(columns, x, rowptr, mode="sum", include_last_offset=True)
        )
    }
    if x.is_cuda or x.dtype == torch.float32:  # MKL has no sparse product in bfloat16
        peers["sparse"] = lambda: torch.addmm(x, matrix, x).to(OUT)
    if x.is_cpu:
        peers["sparse.mm"] = finish(lambda: torch.sparse.mm(matrix, x, "sum"))
    return peers


def with_a_graph(
    bench: Benchmark, title: str, case: dict, x: Tensor, edges: Tensor, exact: Tensor
) -> None:
    compulsory = x.new_ones(
        (x.nbytes + 2 * x.numel() + 4 * edges.shape[1]) // 4, dtype=torch.float32
    )
    contenders: dict[str, Contender] = {
        "ours": partial(gin_aggregate, x, Graph(edges, len(x)), 0.0, OUT),
        **peers_with_a_csr(x, edges),
        "limit": compulsory.sum,
    }
    row = bench.compare(title, case, contenders, exact, TOLERANCE, replays(edges))
    gathered = edges.shape[1] * x[0].nbytes
    row["notes"]["gathered GB/s"] = f"{gathered / row['results']['ours']['seconds'] / 1e9:,.0f}"


def from_raw_edges(bench: Benchmark, case: dict, x: Tensor, edges: Tensor, exact: Tensor) -> None:
    contenders = {
        "ours": partial(gin_aggregate, x, edges, 0.0, OUT),
        "eager": partial(eager, x, edges),
        "compiled": partial(torch.compile(eager, dynamic=False), x, edges),
    }
    row = bench.compare(
        "Aggregation from a raw edge_index", case, contenders, exact, TOLERANCE, replays(edges)
    )
    if (memory := row["results"]["ours"]["memory"]) is not None:
        extra = max(memory - 2 * x.numel(), 0) / (len(x) + edges.shape[1])
        row["notes"]["bytes per edge and node"] = f"{extra:.1f}"


def replays(edge_index: Tensor) -> int:
    return max(min(4_000_000 // edge_index.shape[1], 10), 1)


def main(bench: Benchmark) -> None:
    for name in bench.cases(workloads.names(bench.device, bench.options.graphs)):
        features, edges = workloads.load(name, bench.device, bench.options.graphs)
        for labels, dtype in bench.dtypes():
            case, x = {"graph": name} | labels, features.to(dtype)
            exact = workloads.exact_aggregate(x, edges)
            with_a_graph(bench, "Aggregation with a Graph", case, x, edges, exact)
            if x.is_cuda or name in ("torchbench", "molecules", "mid"):
                from_raw_edges(bench, case, x, edges, exact)
    for name in bench.cases(f"width {width}" for width in (1, 3, 7, 84, 100, 300, 1433)):
        width = int(name.split()[1])
        x, edges = workloads.uniform(*workloads.SYNTHETIC["torchbench"][:2], width, bench.device)
        for labels, dtype in bench.dtypes():
            case, cast = {"features": width} | labels, x.to(dtype)
            expected = workloads.exact_aggregate(cast, edges)
            with_a_graph(bench, "Other widths", case, cast, edges, expected)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
