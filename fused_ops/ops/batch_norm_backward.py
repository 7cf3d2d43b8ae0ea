"""`batch_norm_backward`: the gradients of x, weight and bias; and all the rarer derivatives."""

from collections.abc import Collection

import torch
from torch import Tensor

from fused_ops._checks import (
    Refusal,
    check_floats,
    check_live_rows,
    check_shape,
    check_tensor,
)
from fused_ops.ops.col_sum import col_sum
from fused_ops.ops.operator import Derivatives, Operator
from fused_ops.ops.register import register


def check_batch(x: Tensor, live_rows: Tensor | None, **vectors: Tensor | None) -> Refusal | None:
    if refusal := check_floats("x", x):
        return refusal
    if x.dim() != 2:
        return Refusal(f"x must have shape [N, F], got {list(x.shape)}")
    device, dtypes, shape = x.device, (torch.float32, x.dtype), x.shape[1:]
    for name, vector in vectors.items():
        if vector is None:
            continue
        if refusal := check_tensor(name, vector, device) or check_shape(
            name, vector.shape, x, shape
        ):
            return refusal
        if vector.dtype not in dtypes:
            return Refusal(f"{name} must be float32 or have the dtype of x, got {vector.dtype}")
    return check_live_rows(live_rows, device)


class Jacobian:
    """Batch norm's derivatives at one point, in operators that can be differentiated further."""

    def __init__(self, call: "BatchNormBackward") -> None:
        """Linearises the batch norm at the inputs of `call`, whose `grad` is not read."""
        x, weight, bias, live_rows = call.x, call.weight, call.bias, call.live_rows
        mean, inverse_std = call.statistics.detach()
        self._dtype, self._training = mean.dtype, call.training
        row = torch.arange(x.shape[0], device=x.device).unsqueeze(1)
        self._live = row < (x.shape[0] if live_rows is None else live_rows.reshape(()))
        self._count = self._live.sum().clamp(min=1)
        self.weight = torch.ones_like(mean) if weight is None else weight.to(self._dtype)

        centred = self._kept(x - mean)
        self._open = self._live
        if call.relu:  # in the kernels' own arithmetic
            before = centred * (self.weight * inverse_std)
            self._open = self._live & ~((before if bias is None else before + bias) <= 0)
        if call.training:  # the same values, but as functions of x
            centred = self._kept(centred - self._mean(centred))
            variance = self._mean(centred.square())
            inverse_std = (
                inverse_std * (1 + inverse_std**2 * (variance - variance.detach())).rsqrt()
            )
        self._inverse_std, self._normal = inverse_std, centred * inverse_std

    def _kept(self, rows: Tensor) -> Tensor:
        return torch.where(self._live, rows.to(self._dtype), 0)

    def _mean(self, rows: Tensor) -> Tensor:
        return col_sum(rows) / self._count

    def masked(self, rows: Tensor) -> Tensor:
        return torch.where(self._open, rows.to(self._dtype), 0)

    def _projected(self, rows: Tensor) -> Tensor:
        """Returns the change in the normalised x for this change in x. It is a symmetric map."""
        if self._training:
            rows = self._kept(
                rows - self._mean(rows) - self._normal * self._mean(rows * self._normal)
            )
        return rows * self._inverse_std

    def times(self, x: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Returns the change in the result for these changes."""
        change = torch.zeros_like(self._normal)
        if x is not None:
            change = change + self.weight * self._projected(self._kept(x))
        if weight is not None:
            change = change + weight * self._normal
        return self.masked(change if bias is None else change + bias)

    def curvature(self, grad: Tensor, x: Tensor | None, weight: Tensor | None) -> list[Tensor]:
        """Returns the changes in the gradients of x and weight for these. It is symmetric too."""
        grad, normal = self.masked(grad), self._normal
        pulled = self._projected(grad)
        of_x = torch.zeros_like(pulled) if weight is None else weight * pulled
        if x is None:
            return [of_x, torch.zeros_like(self.weight)]
        x = self._kept(x)
        pushed = self._projected(x)
        of_weight = col_sum(grad * pushed)
        if self._training:
            bend = normal * (of_weight / self._count)
            bend = bend + pulled * self._mean(x * normal) + pushed * self._mean(grad * normal)
            of_x = of_x - self.weight * self._inverse_std * bend
        return [of_x, of_weight]


@register(torch.ops.fused_ops.batch_norm_backward.default)
class BatchNormBackward(Operator):
    result_names = "x_grad", "weight_grad", "bias_grad"
    grad: Tensor
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    live_rows: Tensor | None
    statistics: Tensor
    training: bool
    relu: bool

    def _dtypes(self) -> list[torch.dtype]:
        vectors = (
            self.statistics if vector is None else vector for vector in (self.weight, self.bias)
        )
        return [self.x.dtype, *(vector.dtype for vector in vectors)]

    def allocate(self) -> tuple[Tensor, ...]:
        x = self.x
        vectors = (x.new_empty(x.shape[1], dtype=dtype) for dtype in self._dtypes()[1:])
        return x.new_empty(x.shape), *vectors

    def saved(self, wanted: set[str]) -> Collection[str]:
        return "grad", "x", "weight", "bias", "live_rows", "statistics"

    def backward(self, wanted: set[str], *grads: Tensor | None) -> Derivatives:
        jacobian, found = Jacobian(self), {}
        if "grad" in wanted:
            found["grad"] = jacobian.times(*grads)
        if wanted & {"x", "weight"}:
            found["x"], found["weight"] = jacobian.curvature(self.grad, *grads[:2])
        return {n: grad.to(getattr(self, n).dtype) for n, grad in found.items() if n in wanted}

    def jvp(self, tangents: Derivatives) -> tuple[Tensor, ...]:
        jacobian = Jacobian(self)
        changes = jacobian.curvature(self.grad, tangents.get("x"), tangents.get("weight"))
        changes.append(torch.zeros_like(changes[1]))
        if "grad" in tangents:
            linear = self.replace(grad=tangents["grad"]).dispatch()
            changes = [a + b for a, b in zip(changes, linear, strict=True)]
        return tuple(
            change.to(dtype) for change, dtype in zip(changes, self._dtypes(), strict=True)
        )
