"""`head_terms`: `(x * att_src).sum(-1)` and `(x * att_dst).sum(-1)`, which GAT's scores add up.

`x` is `[N, H, C]` and the vectors are `[1, H, C]`. Each pass reads `x` once, where torch makes four
tensors of its size.
"""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops.ops.col_sum import ColSum
from fused_ops.ops.heads import exact_dtype
from fused_ops.ops.operator import Derivatives, Operator
from fused_ops.ops.register import register

_ops = torch.ops.fused_ops
_CHUNK = 64  # as in csrc/attention.h


@register(_ops.head_terms.default)
class HeadTerms(Operator):
    x: Tensor
    att_src: Tensor
    att_dst: Tensor

    result_names = "src", "dst"

    def allocate(self) -> tuple[Tensor, Tensor]:
        x, dtype = self.x, exact_dtype(self.x, self.att_src, self.att_dst)
        return x.new_empty(x.shape[:2], dtype=dtype), x.new_empty(x.shape[:2], dtype=dtype)

    def decompose(self) -> tuple[Tensor, Tensor]:
        x = self.x.to(exact_dtype(self.x, self.att_src, self.att_dst))
        return (x * self.att_src).sum(-1), (x * self.att_dst).sum(-1)

    def saved(self, wanted: set[str]) -> Collection[str]:
        return self.names

    def backward(self, wanted: set[str], src: Tensor | None, dst: Tensor | None) -> Derivatives:
        grads = [
            self.x.new_zeros(self.x.shape[:2]) if grad is None else grad for grad in (src, dst)
        ]
        grad_x, shares = HeadTermsBackward.call(*grads, self.x, self.att_src, self.att_dst)
        sums = ColSum(shares).run()  # autograd casts them
        found = {"x": grad_x, "att_src": sums[:1], "att_dst": sums[1:]}
        return {name: found[name] for name in wanted}

    def jvp(self, tangents: Derivatives) -> tuple[Tensor, Tensor]:
        moved = {
            name: tangents[name] if name in tangents else torch.zeros_like(getattr(self, name))
            for name in self.names
        }
        by_x = self.replace(x=moved.pop("x")).dispatch()
        by_vectors = self.replace(**moved).dispatch()
        return by_x[0] + by_vectors[0], by_x[1] + by_vectors[1]


@register(_ops.head_terms_backward.default)
class HeadTermsBackward(Operator):
    """The gradient of `x`, and for each chunk of rows its share of those of the two vectors."""

    grad_src: Tensor
    grad_dst: Tensor
    x: Tensor
    att_src: Tensor
    att_dst: Tensor

    result_names = "grad_x", "shares"

    def allocate(self) -> tuple[Tensor, Tensor]:
        x, dtype = self.x, exact_dtype(*[getattr(self, name) for name in self.names])
        chunks = (x.shape[0] + _CHUNK - 1) // _CHUNK
        return x.new_empty(x.shape), x.new_empty((chunks, 2, *x.shape[1:]), dtype=dtype)

    def decompose(self) -> tuple[Tensor, Tensor]:
        x, src, dst = self.x, self.grad_src.unsqueeze(-1), self.grad_dst.unsqueeze(-1)
        shares = torch.stack([src * x, dst * x], 1)
        shares = functional.pad(shares, (0, 0) * 3 + (0, -x.shape[0] % _CHUNK))
        chunks = shares.reshape(shares.shape[0] // _CHUNK, _CHUNK, *shares.shape[1:])
        return (src * self.att_src + dst * self.att_dst).to(x.dtype), chunks.sum(1)
