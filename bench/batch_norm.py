"""Batch norm and ReLU in training, forward and backward, beside eager and compiled torch."""

from collections.abc import Callable
from functools import partial

import torch
from harness import Benchmark
from torch import Tensor
from torch.nn import functional

from fused_ops import batch_norm

# 128 small molecules, the hidden layer of 256 of them, and the nodes of ogbn-arxiv.
SHAPES = {"molecules": (3840, 64), "wide": (7680, 600), "arxiv": (169_343, 128)}


def ours(*operands: Tensor) -> Tensor:
    x, mean, var, weight, bias = operands
    return batch_norm(x, mean, var, weight, bias, training=True, relu=True)


def plain(*operands: Tensor) -> Tensor:
    x, mean, var, weight, bias = operands
    return functional.batch_norm(x, mean, var, weight, bias, training=True).relu()


def inputs(rows: int, width: int, device: str) -> list[Tensor]:
    """Returns x, the running mean and variance, weight, bias, and the result's gradient."""
    x, grad = torch.randn(2, rows, width, device=device)
    mean, var, weight, bias = torch.rand(4, width, device=device)
    return [tensor.clone() for tensor in (x, mean, var, weight + 0.5, bias, grad)]


def step(function: Callable[..., Tensor], *operands: Tensor) -> list[Tensor]:
    x, mean, var, weight, bias, grad = operands
    leaves = [leaf.requires_grad_() for leaf in (x, weight, bias)]
    out = function(x, mean, var, weight, bias)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def main(bench: Benchmark) -> None:
    for name in bench.cases(SHAPES):
        rows, width = SHAPES[name]
        operands = inputs(rows, width, bench.device)
        # Where the ReLU's input is nearly 0, rounding decides its mask: keep gradients from there.
        operands[-1] *= plain(*operands[:-1]) > 1e-3
        exact = step(plain, *(operand.double() for operand in operands))
        functions = {
            "ours": ours,
            "eager": plain,
            "compiled": torch.compile(plain, dynamic=False),
        }
        bench.compare(
            "Batch norm and ReLU",
            {"shape": f"{rows} × {width}"},  # noqa: RUF001
            {name: partial(step, function, *operands) for name, function in functions.items()},
            exact,
            tolerance=1e-6,
            replays=8,
        )


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
