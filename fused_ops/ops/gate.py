"""The gate: which elements of an edge its derivatives pass through.

It forms the message `weight[e] * relu(x[source] + attr[e])` again, so nothing is kept for each
edge. An element is closed where the ReLU cuts it, or where it does not tie with `best[target]`,
the result of a max or min. The gate's own derivative is zero.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops._torch import dispatcher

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

    @staticmethod
    def of(call: object) -> "Gate":
        """Returns the gate of an operator whose schema has all the `gate_` arguments."""
        return Gate(*[getattr(call, f"gate_{name}") for name in Gate._fields])

    def detach(self) -> "Gate":
        if not (
            torch.is_grad_enabled()
            or torch.compiler.is_dynamo_compiling()
            or dispatcher.is_intercepted()
        ):
            return self
        x, attr, weight, relu, best, by_row = self
        return Gate(_detach(x), _detach(attr), _detach(weight), relu, _detach(best), by_row)

    def reversed(self) -> "Gate":
        return self if self.x is None else Gate(*self[:-1], not self.by_row)

    def at_cols(self) -> Tensor | None:
        return self.best if self.by_row else self.x

    def dtypes(self) -> list[torch.dtype]:
        tensors = self.x, self.attr, self.weight, self.best
        return [tensor.dtype for tensor in tensors if tensor is not None]


def _detach(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


NO_GATE = Gate()
