"""`lookup` and `lookup_backward`, which are each other's derivatives.

The second gives the gradients of all the tables in one tensor, one below another.
"""

from collections.abc import Collection, Iterable
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops._checks import (
    check_tensor,
    require,
)
from fused_ops._torch import Results
from fused_ops.ops.operator import Derivatives, Operator, accumulator
from fused_ops.ops.register import register
from fused_ops.ops.traceable import traceable

_CAST_FIRST = (torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


@traceable
def lookup(codes: Tensor, tables: Iterable[Tensor]) -> Tensor:
    """Computes `sum(tables[c][codes[:, c]] for c in range(C))`, rounded once and repeatably.

    Args:
        codes: `[N, C]` integers.
        tables: `C` tensors `[K_c, F]` of one floating dtype.
    """
    require(check_tensor("codes", codes))
    return Lookup(codes.long() if codes.dtype in _CAST_FIRST else codes, list(tables)).run()


@register(torch.ops.fused_ops.lookup.default)
class Lookup(Operator):
    codes: Tensor
    tables: list[Tensor]

    def allocate(self) -> Tensor:
        return self.tables[0].new_empty((self.codes.shape[0], self.tables[0].shape[1]))

    def decompose(self) -> Tensor:
        rows = [
            functional.embedding(self.codes[:, c], table) for c, table in enumerate(self.tables)
        ]
        first, *rest = (part.to(accumulator(part.dtype)) for part in rows)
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
        """Treats a batch of codes as more rows, and a batch of tables as more columns."""
        if "tables" not in batched:
            out = Lookup(self.codes.flatten(0, 1), self.tables).run()
            return out.unflatten(0, self.codes.shape[:2])
        if "codes" in batched or any(table.dim() != 3 for table in self.tables):
            return super().batch(size, batched)
        out = Lookup(self.codes, [table.transpose(0, 1).flatten(1) for table in self.tables]).run()
        return out.unflatten(1, (size, self.tables[0].shape[2])).transpose(0, 1)


@register(torch.ops.fused_ops.lookup_backward.default)
class LookupBackward(Operator):
    grad: Tensor
    codes: Tensor
    sizes: list[int]

    def allocate(self) -> Tensor:
        return self.grad.new_empty((sum(self.sizes), self.grad.shape[1]))

    def saved(self, wanted: set[str]) -> Collection[str]:
        return ("codes",)

    def backward(self, wanted: set[str], grad: Tensor) -> Derivatives:
        return {"grad": Lookup(self.codes, list(grad.split_with_sizes(self.sizes))).run()}

    def jvp(self, tangents: Derivatives) -> Tensor:
        return self.replace(grad=tangents["grad"]).run()
