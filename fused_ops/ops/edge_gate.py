"""`edge_gate`: `attr_grad` with no weights and at most a ReLU's gate. Stored programs call it."""

import torch
from torch import Tensor

from fused_ops.ops.edge_grads import AttrGrad
from fused_ops.ops.gate import Gate
from fused_ops.ops.operator import Operator, Sharding
from fused_ops.ops.register import register


@register(torch.ops.fused_ops.edge_gate.default)
class EdgeGate(Operator):
    x: Tensor
    index: Tensor
    gate_x: Tensor | None
    gate_index: Tensor | None
    gate_attr: Tensor | None
    summed_dims: int
    out_type: str

    def allocate(self) -> Tensor:
        return self._general().allocate()

    def decompose(self) -> Tensor:
        return self._general().run()

    def shardings(self) -> list[Sharding]:
        return self.by_feature(self.x.ndim - 1 - self.summed_dims, "x", "gate_x", "gate_attr")

    def _general(self) -> AttrGrad:
        if len({self.gate_x is None, self.gate_index is None, self.gate_attr is None}) > 1:
            raise ValueError("gate_x, gate_index and gate_attr go together")
        cols = self.index if self.gate_index is None else self.gate_index
        gate = Gate(self.gate_x, self.gate_attr, relu=self.gate_x is not None)
        return AttrGrad(self.x, self.index, cols, None, *gate, self.summed_dims, self.out_type)
