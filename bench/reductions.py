"""Mean pooling and max aggregation, forward and backward, beside PyG's and torch's own."""

from collections.abc import Callable
from functools import partial

import torch
import workloads
from harness import Benchmark
from torch import Tensor
from torch_geometric.nn import global_mean_pool
from torch_geometric.utils import scatter

from fused_ops import Graph, gin_aggregate, reference
from fused_ops.ops.pool import pool
from fused_ops.reference.pool import pool as reference_pool

MOLECULES, ATOMS, WIDTH = 256, 7_680, 300
Function = Callable[[Tensor], Tensor]


def step(function: Function, x: Tensor, grad: Tensor) -> list[Tensor]:
    out = function(x)
    return [out.detach(), *torch.autograd.grad(out, x, grad)]


def compare(
    bench: Benchmark, case: str, x: Tensor, exact: Function, functions: dict[str, Function]
) -> None:
    """Times `functions` against each other. Their "eager" one is also compiled."""
    grad = torch.randn_like(exact(x))
    wanted = step(exact, x.double().requires_grad_(), grad.double())
    x = x.detach().requires_grad_()
    every = functions | {"compiled": torch.compile(functions["eager"])}
    contenders = {name: partial(step, function, x, grad) for name, function in every.items()}
    bench.compare("Pooling and max aggregation", {"case": case}, contenders, wanted, 1e-6, 10)


def mean_pool(bench: Benchmark) -> None:
    batch = torch.randint(MOLECULES, (ATOMS,), device=bench.device).sort().values
    lengths = batch.bincount(minlength=MOLECULES)
    functions: dict[str, Function] = {
        "ours": lambda x: pool(x, batch, MOLECULES, "mean"),
        "eager": lambda x: global_mean_pool(x, batch, MOLECULES),
        "segment_reduce": lambda x: torch.segment_reduce(x, "mean", lengths=lengths, unsafe=True),
    }
    x = torch.randn(ATOMS, WIDTH, device=bench.device)
    compare(bench, "mean pool", x, lambda x: reference_pool(x, batch, MOLECULES, "mean"), functions)


def max_aggregation(bench: Benchmark) -> None:
    x, edges = workloads.load("torchbench", bench.device)
    graph = Graph(edges, len(x))

    def exact(x: Tensor) -> Tensor:
        return reference.gin_aggregate((x, None), edges, reduce="max")

    functions: dict[str, Function] = {
        "ours": lambda x: gin_aggregate((x, None), edges, reduce="max"),
        "ours with a Graph": lambda x: gin_aggregate((x, None), graph, reduce="max"),
        "eager": lambda x: scatter(x.index_select(0, edges[0]), edges[1], 0, len(x), "max"),
    }
    compare(bench, "max aggregation", x, exact, functions)


def main(bench: Benchmark) -> None:
    cases = {"mean pool": mean_pool, "max aggregation": max_aggregation}
    for name in bench.cases(cases):
        cases[name](bench)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
