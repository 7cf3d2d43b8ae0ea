"""The gate: which elements of an edge its derivatives pass through.

It forms the message `weight[e] * relu(x[source] + attr[e])` again, so nothing is kept for each
edge. An element is closed where the ReLU cuts it, or where it does not tie with `best[target]`,
the result of a max or min. The gate's own derivative is zero.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops._checks import Refusal, check_operand
from fused_ops.ops.operator import accumulator

# The arguments that spell one in a schema, and the last dimensions of those that are tensors.
GATE_DIMS = {"gate_x": 2, "gate_attr": 2, "gate_weight": 1, "gate_best": 2}
GATE_FEATURES = "gate_x", "gate_attr", "gate_best"


class Gate(NamedTuple):
    x: Tensor | None = None
    attr: Tensor | None = None
    weight: Tensor | None = None
    relu: bool = False
    best: Tensor | None = None
    by_row: bool = False  # the edges are reversed: a row is the source, and a column the target

    def detach(self) -> "Gate":
        x, attr, weight, best = (
            None if it is None else it.detach()
            for it in (self.x, self.attr, self.weight, self.best)
        )
        return Gate(x, attr, weight, self.relu, best, self.by_row)

    def reversed(self) -> "Gate":
        return self if self.x is None else self._replace(by_row=not self.by_row)

    def at_cols(self) -> Tensor | None:
        return self.best if self.by_row else self.x

    def dtypes(self) -> list[torch.dtype]:
        return [it.dtype for it in (self.x, self.attr, self.weight, self.best) if it is not None]

    def check(self, like: Tensor, num_rows: int, num_cols: int, num_edges: int) -> Refusal | None:
        has_attr = self.attr is not None
        if self.best is None:
            whole = self.weight is None and (self.x is not None) == has_attr == self.relu
        else:
            whole = self.x is not None and (has_attr or not self.relu)
        if not whole:
            return Refusal(
                "a gate needs gate_x, and gate_best or gate_relu; gate_relu needs gate_attr"
            )
        sources, targets = (num_rows, num_cols) if self.by_row else (num_cols, num_rows)
        width = like.shape[-1]
        return (
            check_operand("gate_x", self.x, like, (sources, width))
            or check_operand("gate_attr", self.attr, like, (num_edges, width))
            or check_operand("gate_weight", self.weight, like, (num_edges,))
            or check_operand("gate_best", self.best, like, (targets, width))
        )

    def check_precision(self, dtype: torch.dtype, *operands: Tensor | None) -> Refusal | None:
        """Ties can be found again only in the type that they were counted in."""
        others = [it.dtype for it in operands if it is not None]
        if self.best is not None and self.best.dtype != accumulator(dtype, *others, *self.dtypes()):
            return Refusal("gate_best must be float64 if any operand is, and otherwise float32")
        return None


NO_GATE = Gate()
