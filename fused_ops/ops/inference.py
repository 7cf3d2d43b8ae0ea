"""What the operators share that take more work into a neighbour sum, in inference alone."""

import dataclasses

from torch import Tensor

from fused_ops.ops.aggregate import Aggregate
from fused_ops.ops.operator import Operator


@dataclasses.dataclass(eq=False, repr=False)
class InferenceSum(Operator):
    """Has no `backward`, so a call that wants a derivative runs `decompose` instead."""

    x: Tensor
    edge_index: Tensor
    csr: Tensor
    num_rows: int
    transposed: bool
    out_type: str
    self_eps: float | None
    eps: Tensor | None
    x_dst: Tensor | None

    def as_aggregate(
        self, mean: bool = False, attr: Tensor | None = None, relu: bool = False
    ) -> Aggregate:
        """Returns the call of `aggregate` on the same nodes and edges."""
        edges = self.edge_index, self.csr, None, self.num_rows, self.transposed
        self_term = self.self_eps, self.eps, self.x_dst
        return Aggregate(self.x, *edges, self.out_type, *self_term, mean, None, attr, relu)
