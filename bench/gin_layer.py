"""A patched layer in inference on the CPU, beside the fused aggregation with torch's own MLP."""

from functools import partial

import torch
import workloads
from harness import Benchmark
from torch import Tensor, nn
from torch_geometric.nn import GINConv

import fused_ops


def unfused(mlp: nn.Module, x: Tensor, graph: fused_ops.Graph) -> Tensor:
    return mlp(fused_ops.gin_aggregate(x, graph))


@torch.no_grad()
def main(bench: Benchmark) -> None:
    sizes = ["16", "32", "64", "128", "256", "512"] if bench.device == "cpu" else []
    for hidden in map(int, bench.cases(sizes)):
        x, edges = workloads.uniform(*workloads.SYNTHETIC["torchbench"][:2], hidden, "cpu")
        mlp = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, hidden))
        layer, graph = fused_ops.patch(GINConv(mlp)), fused_ops.Graph(edges, len(x))
        exact = mlp.double()(workloads.exact_aggregate(x, edges))
        mlp.float()
        contenders = {
            "ours": partial(layer, x, graph),
            "aggregation + nn": partial(unfused, mlp, x, graph),
        }
        for labels, dtype in bench.settings():
            with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
                tolerance = 1e-5 if dtype == torch.float32 else 1e-2
                row = bench.compare(
                    "The whole layer", {"hidden": hidden} | labels, contenders, exact, tolerance
                )
                row["notes"]["path"] = fused_ops.explain(layer, x, graph)[0].path


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
