"""A patched layer in inference, beside the fused aggregation with torch's own MLP.

On a GPU, `limit` is the aggregation alone.
"""

from functools import partial

import torch
import workloads
from harness import Benchmark, Contender
from torch import Tensor, nn
from torch_geometric.nn import GINConv

import fused_ops


def unfused(mlp: nn.Module, x: Tensor, graph: fused_ops.Graph) -> Tensor:
    return mlp(fused_ops.gin_aggregate(x, graph))


def compare(bench: Benchmark, case: dict[str, object], x: Tensor, edges: Tensor) -> None:
    hidden = x.shape[1]
    mlp = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, hidden))
    layer, graph = fused_ops.patch(GINConv(mlp)).to(x.device), fused_ops.Graph(edges, len(x))
    exact = mlp.double()(workloads.exact_aggregate(x, edges))
    mlp.float()
    for labels, dtype in bench.dtypes():
        given = x.to(dtype) if x.is_cuda else x
        contenders: dict[str, Contender] = {
            "ours": partial(layer, given, graph),
            "aggregation + nn": partial(unfused, mlp, given, graph),
        }
        if x.is_cuda:
            contenders["limit"] = partial(fused_ops.gin_aggregate, given, graph)
        with torch.autocast(bench.device, torch.bfloat16, enabled=dtype == torch.bfloat16):
            tolerance = 1e-5 if dtype == torch.float32 else 1e-2
            row = bench.compare("The whole layer", case | labels, contenders, exact, tolerance, 10)
            row["notes"]["path"] = fused_ops.explain(layer, given, graph)[0].path


@torch.no_grad()
def main(bench: Benchmark) -> None:
    nodes, num_edges, _ = workloads.SYNTHETIC["torchbench"]
    if bench.device == "cpu":
        for hidden in map(int, bench.cases(["16", "32", "64", "128", "256", "512"])):
            compare(bench, {"hidden": hidden}, *workloads.uniform(nodes, num_edges, hidden, "cpu"))
        return
    graphs = ["torchbench", "molecules", "mid", "skewed"]
    for name in bench.cases(f"{graph} {hidden}" for graph in graphs for hidden in (32, 64, 128)):
        graph, hidden = name.split()[0], int(name.split()[1])
        x, edges = workloads.load(graph, bench.device, bench.options.graphs)
        compare(
            bench, {"graph": graph, "hidden": hidden}, x.new_empty(len(x), hidden).normal_(), edges
        )


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
