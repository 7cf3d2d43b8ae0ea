"""`lookup` and `lookup_backward`, which are each other's derivatives.

The second gives the gradients of all the tables in one tensor, one below another.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops._checks import (
    INDICES,
    Refusal,
    check_floats,
    check_limit,
    check_shape,
    check_tensor,
    require,
)
from fused_ops._library import triton_module
from fused_ops._torch import Results
from fused_ops.ops.gate import NO_GATE
from fused_ops.ops.neighbours import edges_along, gated_sum
from fused_ops.ops.operator import Derivatives, Operator, accumulator
from fused_ops.ops.register import register
from fused_ops.ops.traceable import traceable

_CAST_FIRST = (torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


@traceable
def lookup(codes: Tensor, tables: Iterable[Tensor]) -> Tensor:
    """`sum(tables[c][codes[:, c]] for c in range(C))`, rounded once, with repeatable gradients.

    Args:
        codes: `[N, C]` integers.
        tables: `C` tensors `[K_c, F]` of one floating dtype.
    """
    require(check_tensor("codes", codes))
    return Lookup(codes.long() if codes.dtype in _CAST_FIRST else codes, list(tables)).run()


def _check_codes(codes: Tensor, sizes: Sequence[int]) -> Refusal | None:
    if codes.dtype not in INDICES:
        return Refusal(f"codes must be int64 or int32, got {codes.dtype}")
    if not sizes:
        return Refusal("tables must hold at least one table")
    if codes.dim() != 2 or codes.shape[1] != len(sizes):
        given = f"{list(codes.shape)} for {len(sizes)}"
        return Refusal(f"codes must have shape [N, C], with a column for each table, got {given}")
    refusal = check_limit(codes.shape[0], "rows of codes")
    for size in sizes:
        refusal = refusal or check_limit(size, "rows of a table")
    return refusal


def _check_matrix(name: str, value: Tensor, codes: Tensor) -> Refusal | None:
    if refusal := check_floats(name, value):
        return refusal
    if value.device != codes.device:
        return Refusal(f"{name} is on {value.device}, but codes is on {codes.device}")
    return (
        None if value.dim() == 2 else Refusal(f"{name} must be a matrix, got {list(value.shape)}")
    )


@register(torch.ops.fused_ops.lookup.default)
class Lookup(Operator):
    codes: Tensor
    tables: list[Tensor]

    def allocate(self) -> Tensor:
        codes, tables = self.codes, self.tables
        for c, table in enumerate(tables):
            require(_check_matrix(f"tables[{c}]", table, codes))
            if table.shape[1] != tables[0].shape[1]:
                raise ValueError(f"tables[{c}] must have the width of tables[0]")
            if table.dtype is not tables[0].dtype:
                raise ValueError(f"tables[{c}] must have the dtype of tables[0]")
        require(_check_codes(codes, [table.shape[0] for table in tables]))
        return tables[0].new_empty(size=(codes.shape[0], tables[0].shape[1]))

    def launch(self, out: Tensor) -> None:
        triton_module("lookup").lookup(self.codes, self.tables, out)

    def decompose(self) -> Tensor:
        rows = [functional.embedding(self.codes[:, c], it) for c, it in enumerate(self.tables)]
        first, *rest = (it.to(accumulator(it.dtype)) for it in rows)
        return sum(rest, first).to(rows[0].dtype)

    def saved(self, wanted: set[str]) -> Collection[str]:
        return ("codes",)

    def backward(self, wanted: set[str], grad: Tensor) -> Derivatives:
        sizes = [table.shape[0] for table in self.tables]
        grads = LookupBackward(grad, self.codes, sizes).run().split_with_sizes(sizes)
        return cast("Derivatives", {"tables": grads})

    def jvp(self, tangents: Derivatives) -> Tensor:
        pairs = zip(tangents["tables"], self.tables, strict=True)
        return Lookup(self.codes, [torch.zeros_like(b) if a is None else a for a, b in pairs]).run()

    def batch(self, size: int, batched: Collection[str]) -> Results:
        """A batch of codes is more rows, and a batch of tables more columns."""
        if "tables" not in batched:
            out = Lookup(self.codes.flatten(0, 1), self.tables).run()
            return out.unflatten(0, self.codes.shape[:2])
        if "codes" in batched or any(table.dim() != 3 for table in self.tables):
            return super().batch(size, batched)
        out = Lookup(self.codes, [it.transpose(0, 1).flatten(1) for it in self.tables]).run()
        return out.unflatten(1, (size, self.tables[0].shape[2])).transpose(0, 1)


@register(torch.ops.fused_ops.lookup_backward.default)
class LookupBackward(Operator):
    grad: Tensor
    codes: Tensor
    sizes: list[int]

    def allocate(self) -> Tensor:
        grad, codes = self.grad, self.codes
        require(_check_codes(codes, self.sizes) or _check_matrix("grad", grad, codes))
        require(check_shape("grad", grad.shape, grad, (codes.shape[0], grad.shape[1])))
        return grad.new_empty(size=(sum(self.sizes), grad.shape[1]))

    def launch(self, out: Tensor) -> None:
        grad, codes, sizes = self.grad, self.codes, self.sizes
        kernels, count = triton_module("lookup"), len(sizes)
        if not out.numel() or not grad.numel():
            out.zero_()
        elif count <= kernels.MAX_TABLES and out.shape[0] <= count * kernels.MAX_MEAN_SIZE:
            kernels.sum_by_code(grad, codes, sizes, out)
        elif count == 1:  # a neighbour sum, along edges from each row to its code
            rows = torch.arange(len(codes), dtype=codes.dtype, device=codes.device)
            edges = edges_along(rows, codes[:, 0], len(grad), len(out))
            out.copy_(gated_sum(grad, edges, out.dtype, None, None, NO_GATE))
        else:
            half = count // 2
            top = sum(sizes[:half])
            LookupBackward(grad, codes[:, :half], sizes[:half]).launch(out[:top])
            LookupBackward(grad, codes[:, half:], sizes[half:]).launch(out[top:])

    def saved(self, wanted: set[str]) -> Collection[str]:
        return ("codes",)

    def backward(self, wanted: set[str], grad: Tensor) -> Derivatives:
        return {"grad": Lookup(self.codes, list(grad.split_with_sizes(self.sizes))).run()}

    def jvp(self, tangents: Derivatives) -> Tensor:
        return self.replace(grad=tangents["grad"]).run()
