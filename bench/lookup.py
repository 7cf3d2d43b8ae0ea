"""The atom and bond embeddings of 256 molecules, forward and backward, beside torch's ways."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from harness import Benchmark
from torch import Tensor
from torch.nn import functional

from fused_ops import lookup

# The rows of codes, and the sizes of OGB's tables.
CASES = {"atoms": (7680, (119, 5, 12, 12, 10, 6, 6, 2, 2)), "bonds": (16_600, (5, 6, 2))}
WIDTH = 300
Lookup = Callable[[Tensor, Sequence[Tensor]], Tensor]


def inputs(rows: int, sizes: Sequence[int], device: str) -> tuple[Tensor, list[Tensor], Tensor]:
    """Codes that favour each table's first rows, the tables, and the result's gradient."""
    codes = (torch.rand(rows, len(sizes)) ** 3 * torch.tensor(sizes)).long().to(device)
    tables = [torch.randn(size, WIDTH, device=device) for size in sizes]
    return codes, tables, torch.randn(rows, WIDTH, device=device)


def plain(codes: Tensor, tables: Sequence[Tensor]) -> Tensor:
    first, *rest = (functional.embedding(codes[:, c], table) for c, table in enumerate(tables))
    return sum(rest, first)


def product(starts: Tensor, codes: Tensor, tables: Sequence[Tensor]) -> Tensor:
    stacked = torch.cat(list(tables))
    return stacked.new_zeros(len(codes), len(stacked)).scatter_(1, codes + starts, 1.0) @ stacked


def bag(starts: Tensor, codes: Tensor, tables: Sequence[Tensor]) -> Tensor:
    return functional.embedding_bag(codes + starts, torch.cat(list(tables)), mode="sum")


def step(function: Lookup, codes: Tensor, tables: list[Tensor], grad: Tensor) -> list[Tensor]:
    out = function(codes, [table.requires_grad_() for table in tables])
    return [out.detach(), *torch.autograd.grad(out, tables, grad)]


def main(bench: Benchmark) -> None:
    for name in bench.cases(CASES):
        rows, sizes = CASES[name]
        codes, tables, grad = inputs(rows, sizes, bench.device)
        starts = codes.new_tensor([0, *itertools.accumulate(sizes[:-1])])
        exact = step(plain, codes, [table.double() for table in tables], grad.double())
        functions: dict[str, Lookup] = {
            "ours": lookup,
            "eager": plain,
            "compiled": torch.compile(plain, dynamic=False),
            "multi-hot product": partial(product, starts),
        }
        if codes.is_cpu:
            functions["bag"] = partial(bag, starts)
        bench.compare(
            "Table lookups",
            {"codes": f"{name}, {rows} × {len(sizes)}"},  # noqa: RUF001
            {
                name: partial(step, function, codes, tables, grad)
                for name, function in functions.items()
            },
            exact,
            tolerance=1e-6,
            replays=8,
        )


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
