"""`batch_norm` and `batch_norm_eval`: batch norm of `[N, F]`, with an optional ReLU.

Evaluation is an operator of its own so that tracers see that it writes nothing. Both also return
the `statistics` [2, F] that they used: the mean, and 1 / sqrt(variance + eps). Rows from
`live_rows` on are padding: they count for nothing, and give 0.
"""

from collections.abc import Collection
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops._checks import check_tensor, require
from fused_ops._torch import Results
from fused_ops.ops.batch_norm_backward import BatchNormBackward, Jacobian
from fused_ops.ops.operator import Derivatives, Operator, Sharding, accumulator
from fused_ops.ops.register import register
from fused_ops.ops.traceable import traceable


@traceable
def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    relu: bool = False,
) -> Tensor:
    """Applies `F.batch_norm`, and then a ReLU if `relu`, with the same bits on every run.

    Args:
        x: `[N, F]`, with any strides.
        running_mean, running_var: `[F]`. Training updates them in place, and may do without.
        weight, bias: `[F]`. Like the running statistics, float32 or of the dtype of `x`.
        training: whether to normalise by the batch's own statistics.
        momentum: the batch's share of the new running statistics.
    """
    require(check_tensor("x", x))
    if training:
        if momentum is None:
            raise TypeError("momentum must be a number; for a plain average pass 1 / batches seen")
        running = running_mean, running_var, None
        return BatchNorm(x, weight, bias, None, *running, momentum, eps, relu).dispatch()[0]
    if running_mean is None or running_var is None:
        raise ValueError("running_mean and running_var are needed unless training")
    return BatchNormEval(x, weight, bias, None, running_mean, running_var, eps, relu).dispatch()[0]


class _Normalization(Operator):
    """What training and evaluation share."""

    result_names, constant_results = ("out", "statistics"), ("statistics",)
    training: ClassVar[bool]
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    live_rows: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    eps: float
    relu: bool

    def allocate(self) -> tuple[Tensor, Tensor]:
        x = self.x
        return x.new_empty(x.shape), x.new_empty((2, x.shape[1]), dtype=accumulator(x.dtype))

    def decompose(self) -> Results:
        if self.live_rows is not None:
            return super().decompose()
        x, mean, var = self.x, self.running_mean, self.running_var
        training, momentum = self.training, getattr(self, "momentum", 0.0)
        out = functional.batch_norm(
            x, mean, var, self.weight, self.bias, training, momentum, self.eps
        )
        if isinstance(self, BatchNorm) and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        if training or mean is None or var is None:
            var, mean = torch.var_mean(x.detach(), 0, correction=0)
        statistics = torch.stack((mean, (var + self.eps).rsqrt())).to(accumulator(x.dtype))
        return out.relu() if self.relu else out, statistics

    def saved(self, wanted: set[str]) -> Collection[str]:
        _refuse_running(wanted)
        return "x", "weight", "bias", "live_rows", "statistics"

    def _backward(self, grad: Tensor) -> BatchNormBackward:
        inputs = self.x, self.weight, self.bias, self.live_rows
        return BatchNormBackward(
            grad, *inputs, self.results["statistics"], self.training, self.relu
        )

    def backward(self, wanted: set[str], grad: Tensor, _: None) -> Derivatives:
        x, weight, bias = self._backward(grad).dispatch()
        return {
            n: grad for n, grad in (("x", x), ("weight", weight), ("bias", bias)) if n in wanted
        }

    def jvp(self, tangents: Derivatives) -> tuple[Tensor, None]:
        _refuse_running(tangents)
        changes = map(tangents.get, ("x", "weight", "bias"))
        return Jacobian(self._backward(self.results["out"])).times(*changes).to(self.x.dtype), None


def _refuse_running(names: Collection[str]) -> None:
    if "running_mean" in names or "running_var" in names:
        raise ValueError("batch_norm has no derivative for running_mean or running_var")


@register(torch.ops.fused_ops.batch_norm.default)
class BatchNorm(_Normalization):
    training = True
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    live_rows: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    momentum: float
    eps: float
    relu: bool

    def batch(self, size: int, batched: Collection[str]) -> Results:
        for name in ("running_mean", "running_var", "num_batches_tracked"):
            if getattr(self, name) is not None and name not in batched:
                raise ValueError(f"under vmap each sample updates {name}, so it must be batched")
        return super().batch(size, batched)

    def shardings(self) -> list[Sharding]:
        for running in (self.running_mean, self.running_var):  # else a gathered copy is updated
            if not all(
                placement.is_replicate() for placement in getattr(running, "placements", ())
            ):
                raise ValueError("running_mean and running_var must be replicated in training")
        return []


@register(torch.ops.fused_ops.batch_norm_eval.default)
class BatchNormEval(_Normalization):
    training = False
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    live_rows: Tensor | None
    running_mean: Tensor
    running_var: Tensor
    eps: float
    relu: bool
