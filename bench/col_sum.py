"""col_sum beside torch.sum, Inductor and a product with ones."""

import math
import random
import types
from collections.abc import Callable

import torch
from harness import DTYPES, Benchmark, rotating
from torch import Tensor

from fused_ops import col_sum

Shape = tuple[int, int, str]
TABLE: list[Shape] = [
    (4096, 512, "fp32"),
    (4096, 512, "bf16"),
    (65536, 1024, "fp32"),
    (65536, 1024, "bf16"),
    (2**20, 64, "bf16"),
    (2**24, 3, "fp32"),
    (2**22, 16, "bf16"),
    (32768, 768, "bf16"),
    (8192, 50257, "bf16"),
    (16384, 16384, "fp32"),
    (128, 2**20, "bf16"),
]
BIASES: list[Shape] = [(rows, cols, "fp32") for rows in (960, 3800) for cols in (32, 64, 300, 600)]
_ROTATED_BYTES = 150_000_000  # three times an H100's L2


def random_shapes(count: int = 30, seed: int = 2027) -> list[Shape]:
    """Returns shapes from 1 MB to 1 GB, with sizes and widths uniform in their logarithms."""
    generator, shapes = random.Random(seed), []
    for _ in range(count):
        dtype = generator.choice(list(DTYPES))
        elements = 2 ** generator.uniform(20, 30) / DTYPES[dtype].itemsize
        cols = int(2 ** generator.uniform(1, math.log2(elements) - 4))
        shapes.append((math.ceil(elements / cols), cols, dtype))
    return sorted(shapes, key=lambda shape: shape[0] * shape[1] * DTYPES[shape[2]].itemsize)


def plain(x: Tensor) -> Tensor:
    return x.sum(0)


def compiled(dynamic: bool) -> Callable[[Tensor], Tensor]:
    """Compiles a sum with a code object of its own, so that the two kinds share no cache."""
    return torch.compile(types.FunctionType(plain.__code__.replace(), globals()), dynamic=dynamic)


def gpu_peers(x: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
    dynamic, ones = compiled(dynamic=True), x.new_ones(len(x))
    dynamic(x.new_zeros(4096, 512))  # the shape that fixes its chunks and tiles
    return {
        "Inductor dynamic": dynamic,
        "Inductor static": compiled(False),
        "ones @ x": ones.matmul,
    }


def read(x: Tensor) -> Tensor:
    flat = x.view(-1)
    return flat[: len(flat) // 2 * 2].view(torch.float32).sum()


def compare(bench: Benchmark, title: str, shape: Shape) -> None:
    rows, cols, dtype = shape
    x = torch.randn(rows, cols, dtype=DTYPES[dtype], device=bench.device)
    exact = torch.stack([part.double().sum(0) for part in x.chunk(8)]).sum(0)
    copies = math.ceil(_ROTATED_BYTES / x.nbytes) if x.is_cuda else 1
    inputs = [x, *(x.clone() for _ in range(copies - 1))]
    for labels, _ in bench.dtypes([dtype]):
        functions: dict[str, Callable[[Tensor], Tensor]] = {"ours": col_sum, "torch.sum": plain}
        if not bench.options.no_peers:
            functions |= gpu_peers(x) if x.is_cuda else {"limit": read}
        row = bench.compare(
            title,
            {"shape": f"{rows} × {cols}"} | labels,  # noqa: RUF001
            {name: rotating(function, inputs) for name, function in functions.items()},
            exact,
            tolerance=1e-6 if dtype == "fp32" else 4e-3,
            replays=copies * math.ceil(4 / copies),
        )
        row["notes"]["GB/s"] = f"{x.nbytes / row['results']['ours']['seconds'] / 1e9:,.0f}"


def main(bench: Benchmark) -> None:
    tables = {"Column sums": TABLE, "Column sums for the gradients of biases": BIASES}
    tables["Column sums of random shapes"] = random_shapes()
    for title, shapes in tables.items():
        named = {" ".join(map(str, shape)): shape for shape in shapes}
        for name in bench.cases(named):
            compare(bench, title, named[name])


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
