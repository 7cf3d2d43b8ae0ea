"""`pool` reduces the rows of each graph, and `unpool`, its derivative, hands results back to them.

In both, rows from `live_rows` on are padding.
"""

import operator
from collections.abc import Collection

import torch
from torch import Tensor

from fused_ops._checks import (
    INDICES,
    check_tensor,
    is_count,
    require,
)
from fused_ops._torch import Results
from fused_ops.ops.operator import Derivatives, Operator, Sharding, accumulator
from fused_ops.ops.register import register
from fused_ops.ops.scatter import count_ties, scatter
from fused_ops.ops.terms import EXTREMES, require_reduction
from fused_ops.ops.traceable import traceable


@traceable
def pool(x: Tensor, batch: Tensor, size: int | None = None, reduce: str = "sum") -> Tensor:
    """Computes `out[g] = sum(x[i] for each row i with batch[i] == g)`, rounded once.

    Args:
        x: `[N, F]`, `[..., N, F]` or `[N]`.
        batch: `[N]`, the graph of each row, in any order.
        size: the number of graphs; by default `batch.max() + 1`, which waits for a GPU.
        reduce: "sum", "mean", "max" or "min". A graph with no rows gives 0.
    """
    require(check_tensor("x", x) or check_tensor("batch", batch))
    if x.dim() == 1:
        return pool(x.unsqueeze(-1), batch, size, reduce).squeeze(-1)
    if size is None:
        size = _count_graphs(batch)
    elif not is_count(size):
        raise TypeError(f"size must be an integer, got {size!r}")
    elif not isinstance(size, (int, torch.SymInt)) and not torch.jit.is_tracing():
        size = operator.index(size)
    return Pool(x, batch, size, require_reduction(reduce)).dispatch()[0]


def _count_graphs(batch: Tensor) -> int:
    if batch.numel() == 0 or batch.dtype not in INDICES:  # which the operator refuses
        return 0
    highest = batch.max()
    # TorchScript's tracer follows a size only while it is a tensor.
    return highest + 1 if torch.jit.is_tracing() else torch.sym_max(highest.item() + 1, 1)  # type: ignore[return-value]


@register(torch.ops.fused_ops.pool.default)
class Pool(Operator):
    """Also returns among how many rows each result's gradient is shared, at least 1.

    That has one column for a mean, F for a max or min, and none for a sum.
    """

    x: Tensor
    graph_ids: Tensor
    size: int
    reduce: str
    live_rows: Tensor | None = None

    result_names = "out", "counts"
    constant_results = ("counts",)

    def allocate(self) -> tuple[Tensor, Tensor]:
        x = self.x
        *leading, _, width = x.shape
        columns = width if self.reduce in EXTREMES else int(self.reduce == "mean")
        counts = x.new_empty(size=(*leading, self.size, columns), dtype=accumulator(x.dtype))
        return x.new_empty(size=(*leading, self.size, width)), counts

    def decompose(self) -> tuple[Tensor, Tensor]:
        x, rows, size = self.x.to(accumulator(self.x.dtype)), self.graph_ids, self.size
        if self.live_rows is not None:  # padding goes to a graph of its own
            padding = torch.arange(rows.shape[0], device=x.device) >= self.live_rows.reshape(())
            rows, size = rows.masked_fill(padding, size), size + 1
        out = scatter(x, rows, size, self.reduce)
        if self.reduce in EXTREMES:
            counts = count_ties(x, rows, out)
        else:
            ones = torch.ones_like(x[..., : int(self.reduce == "mean")])
            counts = scatter(ones, rows, size, "sum").clamp(min=1)
        if self.live_rows is not None:
            out, counts = out[..., :-1, :], counts[..., :-1, :]
        return out.to(self.x.dtype), counts

    def saved(self, wanted: set[str]) -> Collection[str]:
        gate = ("x", "out") if self.reduce in EXTREMES else ()
        return "graph_ids", "live_rows", "counts", *gate

    def backward(self, wanted: set[str], grad: Tensor, _: Tensor | None) -> Derivatives:
        return {"x": self._unpool(grad).run()}

    def jvp(self, tangents: Derivatives) -> tuple[Tensor, None]:
        return self._unpool(self.results["out"]).adjoint(tangents["x"]), None

    def batch(self, size: int, batched: Collection[str]) -> Results:
        return self.batch_as_leading(size, batched, {"x": 2})

    def shardings(self) -> list[Sharding]:
        last = self.x.ndim - 1
        return [Sharding([last, last if self.reduce in EXTREMES else None], {"x": last})]

    def _unpool(self, grad: Tensor) -> "Unpool":
        counts = None if self.reduce == "sum" else self.results["counts"]
        gate_x = gate_best = None
        if self.reduce in EXTREMES:
            gate_x, gate_best = self.x.detach(), self.results["out"].detach()
        return Unpool(grad, self.graph_ids, counts, gate_x, gate_best, self.live_rows)


@register(torch.ops.fused_ops.unpool.default)
class Unpool(Operator):
    """`out[i] = (grad / counts)[g]` for row i of graph g; 0 unless gate_x[i] ties gate_best[g]."""

    grad: Tensor
    graph_ids: Tensor
    counts: Tensor | None
    gate_x: Tensor | None
    gate_best: Tensor | None
    live_rows: Tensor | None

    def allocate(self) -> Tensor:
        *leading, _, width = self.grad.shape
        return self.grad.new_empty((*leading, self.graph_ids.shape[0], width))

    def adjoint(self, terms: Tensor) -> Tensor:
        """Sums what the gate lets through of [..., N, F] `terms`, and divides by the counts."""
        size, wide = self.grad.shape[-2], terms.to(accumulator(terms.dtype))
        if self.gate_best is not None:
            ones = torch.ones_like(self.gate_best)
            wide = wide.where(self.replace(grad=ones, counts=None).run().detach() != 0, 0)
        sums, _ = Pool(wide, self.graph_ids, size, "sum", self.live_rows).dispatch()
        return (sums if self.counts is None else sums / self.counts).to(terms.dtype)

    def saved(self, wanted: set[str]) -> Collection[str]:
        return self.names[1:]

    def backward(self, wanted: set[str], outer: Tensor) -> Derivatives:
        return {"grad": self.adjoint(outer)}

    def jvp(self, tangents: Derivatives) -> Tensor:
        grad = tangents["grad"] if "grad" in tangents else torch.zeros_like(self.grad)
        return self.replace(grad=grad).run()

    def batch(self, size: int, batched: Collection[str]) -> Results:
        dims = {"grad": 2, "counts": 2, "gate_x": 2, "gate_best": 2}
        return self.batch_as_leading(size, batched, dims)

    def shardings(self) -> list[Sharding]:
        counts = [] if self.counts is None or self.counts.shape[-1] == 1 else ["counts"]
        return self.by_feature(self.grad.ndim - 1, "grad", "gate_x", "gate_best", *counts)
