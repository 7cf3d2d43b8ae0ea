"""`aggregate_lookup`: `aggregate`'s sum on the CPU, with edge features that are never stored.

Those of edge e are `table[codes[0][e], codes[1][e], ...]`, and a negative code is an error.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops.ops.inference import InferenceSum
from fused_ops.ops.register import register


@register(torch.ops.fused_ops.aggregate_lookup.default)
class AggregateLookup(InferenceSum):
    relu: bool
    table: Tensor  # [K_1, ..., K_C, F]
    codes: list[Tensor]  # C of [E]

    def allocate(self) -> Tensor:
        return self.as_aggregate().allocate()

    def decompose(self) -> Tensor:
        # Indexing would let a negative code wrap, where `embedding` refuses it.
        checked = [
            functional.embedding(code, torch.arange(size, device=code.device)[:, None])[:, 0]
            for code, size in zip(self.codes, self.table.shape[:-1], strict=True)
        ]
        return self.as_aggregate(attr=self.table[tuple(checked)], relu=self.relu).run()
