"""A softmax of `[E, H]` scores over the edges that share a target, and its gradient."""

from collections.abc import Collection

import torch
from torch import Tensor

from fused_ops.ops.heads import exact_dtype, summed
from fused_ops.ops.operator import Derivatives, Operator, Sharding
from fused_ops.ops.register import register
from fused_ops.ops.scatter import scatter

_ops = torch.ops.fused_ops


@register(_ops.row_softmax.default)
class RowSoftmax(Operator):
    scores: Tensor
    edge_index: Tensor
    csr: Tensor
    num_rows: int
    num_cols: int

    def allocate(self) -> Tensor:
        return self.scores.new_empty(self.scores.shape, dtype=exact_dtype(self.scores))

    def decompose(self) -> Tensor:
        scores, rows = self.scores.to(exact_dtype(self.scores)), self.edge_index[1].long()
        terms = (scores - scatter(scores.detach(), rows, self.num_rows, "max")[rows]).exp()
        return terms / summed(terms, rows, self.num_rows)[rows]

    def saved(self, wanted: set[str]) -> Collection[str]:
        return "out", "edge_index", "csr"

    def backward(self, wanted: set[str], grad: Tensor) -> Derivatives:
        return {"scores": self.jvp({"scores": grad})}  # the Jacobian is symmetric

    def jvp(self, tangents: Derivatives) -> Tensor:
        edges = self.edge_index, self.csr, self.num_rows, self.num_cols
        return RowSoftmaxBackward(tangents["scores"], self.results["out"], *edges).run()

    def shardings(self) -> list[Sharding]:
        return self.by_feature(1, "scores")


@register(_ops.row_softmax_backward.default)
class RowSoftmaxBackward(Operator):
    """`weights * (grad - the sum of weights * grad over the edges that share the target)`."""

    grad: Tensor
    weights: Tensor
    edge_index: Tensor
    csr: Tensor
    num_rows: int
    num_cols: int

    def allocate(self) -> Tensor:
        return self.grad.new_empty(self.grad.shape, dtype=exact_dtype(self.grad, self.weights))

    def decompose(self) -> Tensor:
        rows, weights = self.edge_index[1].long(), self.weights
        grad = self.grad.to(exact_dtype(self.grad, weights))
        return weights * (grad - summed(weights * grad, rows, self.num_rows)[rows])

    def shardings(self) -> list[Sharding]:
        return self.by_feature(1, "grad", "weights")
