"""GINE aggregation, forward and backward with both sorts, beside PyG's layer."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import workloads
from harness import Benchmark
from torch import Tensor, nn
from torch_geometric.nn import GINEConv

from fused_ops import gine_aggregate


def step(
    function: Callable[..., Tensor], x: Tensor, edges: Tensor, attr: Tensor, grad: Tensor
) -> list[Tensor]:
    out = function(x, edges, attr)
    return [out, *torch.autograd.grad(out, (x, attr), grad)]


def main(bench: Benchmark) -> None:
    for name in bench.cases(["molecules", "torchbench", "mid"]):
        features, edges = workloads.load(name, bench.device, bench.options.graphs)
        attributes = features.new_empty(edges.shape[1], features.shape[1]).normal_()
        for labels, dtype in bench.dtypes(
            ["fp32"] if name == "mid" and edges.is_cpu else ["fp32", "bf16"]
        ):
            layer = GINEConv(nn.Identity()).to(bench.device, dtype)
            x, attr, grad = (tensor.to(dtype) for tensor in (features, attributes, features.cos()))
            wide = [leaf.double().requires_grad_() for leaf in (x, attr)]
            exact = step(copy.deepcopy(layer).double(), wide[0], edges, wide[1], grad.double())
            del wide
            inputs = x.detach().requires_grad_(), edges, attr.detach().requires_grad_(), grad
            contenders = {
                "ours": partial(step, gine_aggregate, *inputs),
                "eager": partial(step, layer, *inputs),
                "compiled": partial(step, torch.compile(layer, dynamic=False), *inputs),
            }
            tolerance = 1e-6 if dtype == torch.float32 else 2e-3
            bench.compare(
                "GINE",
                {"graph": name} | labels,
                contenders,
                [tensor.detach() for tensor in exact],
                tolerance,
                2,
            )


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
