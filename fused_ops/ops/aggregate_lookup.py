"""`aggregate_lookup`: `aggregate`'s sum on the CPU, with edge features that are never stored.

Those of edge e are `table[codes[0][e], codes[1][e], ...]`, and a negative code is an error.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops.ops.aggregate import Aggregate
from fused_ops.ops.operator import Operator
from fused_ops.ops.register import register


@register(torch.ops.fused_ops.aggregate_lookup.default)
class AggregateLookup(Operator):
    """Serves inference. A call that wants a derivative runs `decompose` instead."""

    x: Tensor
    edge_index: Tensor
    csr: Tensor
    num_rows: int
    transposed: bool
    out_type: str
    self_eps: float | None
    eps: Tensor | None
    x_dst: Tensor | None
    relu: bool
    table: Tensor  # [K_1, ..., K_C, F]
    codes: list[Tensor]  # C of [E]

    def allocate(self) -> Tensor:
        return self._with_features(None).allocate()

    def decompose(self) -> Tensor:
        # Indexing would let a negative code wrap, where `embedding` refuses it.
        checked = [
            functional.embedding(code, torch.arange(size, device=code.device)[:, None])[:, 0]
            for code, size in zip(self.codes, self.table.shape[:-1], strict=True)
        ]
        return self._with_features(self.table[tuple(checked)]).run()

    def _with_features(self, attr: Tensor | None) -> Aggregate:
        shared = {name: getattr(self, name) for name in self.names if name in Aggregate.names}
        return Aggregate(**shared, csr_t=None, attr=attr)
