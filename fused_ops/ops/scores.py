"""The scores of GAT and GATv2 for edges `e = (col -> row)`, and their gradients.

    z[e, h]            = own[row, h] + other[col, h] + attr[e, h]
    leaky_scores[e, h] = att[0, h] . leaky_relu(z[e, h])

Without `att` the operands are `[N, H]`, and the score is `leaky_relu(z)`. The backward pass forms z
again, once for each order of the edges.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops.ops.col_sum import col_sum
from fused_ops.ops.heads import Edges, OverHeads, exact_dtype, gathered, summed
from fused_ops.ops.operator import Derivatives, Sharding
from fused_ops.ops.register import register

_ops = torch.ops.fused_ops


def _before_leak(own: Tensor, other: Tensor, attr: Tensor | None, edges: Edges) -> Tensor:
    exact = exact_dtype(own, other, attr)
    z = gathered(own, edges.rows(), None, exact) + gathered(other, edges.cols(), None, exact)
    return z if attr is None else z + attr


@register(_ops.leaky_scores.default)
class LeakyScores(OverHeads):
    own: Tensor
    other: Tensor
    attr: Tensor | None
    att: Tensor | None
    edge_index: Tensor
    csr: Tensor
    csr_t: Tensor | None
    transposed: bool
    slope: float

    def allocate(self) -> Tensor:
        dtype = exact_dtype(self.own, self.other, self.attr, self.att)
        return self.own.new_empty((self.edge_index.shape[1], self.own.shape[1]), dtype=dtype)

    def decompose(self) -> Tensor:
        z = _before_leak(self.own, self.other, self.attr, self.edges())
        leaked = functional.leaky_relu(z, self.slope)
        return leaked if self.att is None else (leaked * self.att).sum(-1)

    def backward(self, wanted: set[str], grad: Tensor) -> Derivatives:
        own, other, edges, grads = self.own, self.other, self.edges(), {}
        shared = self.attr, self.att
        if wanted != {"other"}:
            more = "attr" in wanted, "att" in wanted
            grad_own, grad_attr, att_terms = LeakyScoresBackward.call(
                grad, own, other, *shared, *edges, self.slope, *more
            )
            found = {"own": grad_own, "attr": grad_attr}
            grads = {name: found[name] for name in wanted & found.keys()}
            if "att" in wanted:  # autograd casts it
                grads["att"] = col_sum(att_terms).unsqueeze(0)
        if "other" in wanted:
            back = edges.reversed(own.shape[0], other.shape[0])
            grads["other"], _, _ = LeakyScoresBackward.call(
                grad, other, own, *shared, *back, self.slope, False, False
            )
        return grads

    def jvp(self, tangents: Derivatives) -> Tensor:
        edges = self.edges()
        z = _before_leak(self.own, self.other, self.attr, edges)
        own, other = (
            tangents[name] if name in tangents else torch.zeros_like(getattr(self, name))
            for name in ("own", "other")
        )
        moved = _before_leak(own, other, tangents.get("attr"), edges).to(z.dtype)
        moved = torch.where(z > 0, moved, moved * self.slope)
        if self.att is None:
            return moved
        moved = moved * self.att
        if "att" in tangents:
            moved = moved + functional.leaky_relu(z, self.slope) * tangents["att"]
        return moved.sum(-1)

    def shardings(self) -> list[Sharding]:
        return self.by_head("own", "other", "attr", "att")


@register(_ops.leaky_scores_backward.default)
class LeakyScoresBackward(OverHeads):
    """The gradients of `own` and `attr`, and for each row its share of that of `att`.

    The last two have no rows unless they are asked for.
    """

    grad: Tensor
    own: Tensor
    other: Tensor
    attr: Tensor | None
    att: Tensor | None
    edge_index: Tensor
    csr: Tensor
    csr_t: Tensor | None
    transposed: bool
    slope: float
    with_attr: bool
    with_att: bool

    result_names = "grad_own", "grad_attr", "att_terms"

    def allocate(self) -> tuple[Tensor, Tensor, Tensor]:
        own, (num_rows, *row) = self.own, self.own.shape
        like_attr = own if self.attr is None else self.attr
        exact = exact_dtype(self.grad, own, self.other, self.attr, self.att)
        return (
            own.new_empty(own.shape),
            like_attr.new_empty((like_attr.shape[0] if self.with_attr else 0, *row)),
            own.new_empty((num_rows if self.with_att else 0, *row), dtype=exact),
        )

    def decompose(self) -> tuple[Tensor, Tensor, Tensor]:
        edges, own = self.edges(), self.own
        z = _before_leak(own, self.other, self.attr, edges)
        grad = self.grad if self.att is None else self.grad.unsqueeze(-1)
        terms = torch.where(z > 0, grad, grad * self.slope)
        of_edges = terms if self.att is None else terms * self.att
        grad_attr = of_edges if self.with_attr else of_edges[:0]
        return (
            summed(of_edges, edges.rows(), own.shape[0]).to(own.dtype),
            grad_attr.to((own if self.attr is None else self.attr).dtype),
            summed(terms * z, edges.rows(), own.shape[0]) if self.with_att else terms[:0],
        )

    def shardings(self) -> list[Sharding]:
        return self.by_head("grad", "own", "other", "attr", "att")
