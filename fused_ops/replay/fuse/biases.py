"""Finds the gradients of biases with less work than torch does.

Torch's sum over rows takes longer than a small product, and `col_sum` does not. Where a batch norm
takes the mean away, the gradient is zero and needs no sum at all.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops._torch import capturing, dispatcher
from fused_ops.ops.col_sum import col_sum
from fused_ops.ops.operator import accumulator
from fused_ops.replay.trace import Call, Trace, Value


def biased_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Applies a Linear to a matrix."""
    return _Bias.apply(functional.linear(x, weight, bias.detach()), bias, False)


def centred_linear(x: Tensor, weight: Tensor, bias: Tensor, gate: Tensor | None = None) -> Tensor:
    """Applies a Linear before a batch norm. `gate` is what `zero_gradients` made of the bias."""
    gate = zero_gradients(bias)[0] if gate is None else gate
    return _Bias.apply(functional.linear(x, weight, bias.detach()), gate, True)


def zero_gradients(*biases: Tensor) -> tuple[Tensor, ...]:
    """Returns aliases whose gradients are all multiplied by zero, in one kernel."""
    aliases: tuple[Tensor, ...] = _TimesZero.apply(*biases)
    return aliases


def expand(bias: Tensor, shape: tuple[int, int]) -> Tensor:
    """Repeats a vector as the rows of a matrix."""
    return _Rows.apply(bias, shape)


def gather_centred_biases(calls: Sequence[Call], trace: Trace) -> list[Call]:
    """Has the parameters that are biases of `centred_linear` share one `zero_gradients`."""
    if any(call.name == "set_requires_grad" for call in calls):
        return [*calls]
    gates: dict[Value, Value] = {}
    gathered = []
    for call in calls:
        if call.function is centred_linear and (bias := call.tensor(2)) in trace.state:
            gate = gates.setdefault(bias, trace.new_value(bias))
            gate.memory, call = bias.memory, call._replace(args=(*call.args, gate))
        gathered.append(call)
    first = next((call for call in calls if call.function is centred_linear), None)
    if first is None or not gates:
        return gathered
    return [first.becomes(zero_gradients, *gates)._replace(results=(*gates.values(),)), *gathered]


class _Context(dispatcher.Context):
    is_centred: bool


class _Bias(torch.autograd.Function):
    """Gives a bias that has been added already its gradient."""

    @staticmethod
    def forward(ctx: _Context, out: Tensor, bias: Tensor, is_centred: bool) -> Tensor:
        ctx.mark_dirty(out)  # or it would count as a view, which may not be written
        ctx.is_centred = is_centred
        return out

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        # A batch norm spreads a NaN to every row, so the first row tells of it.
        return grad, grad[0] if ctx.is_centred and len(grad) else _sum_of_rows(grad), None


class _TimesZero(torch.autograd.Function):
    """Returns its operands, and turns their gradients into zeros or NaN."""

    @staticmethod
    def forward(ctx: dispatcher.Context, *biases: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(bias.detach() for bias in biases)

    @staticmethod
    def backward(ctx: dispatcher.Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [grad for grad in grads if grad is not None]
        zeros = iter(capturing.multiply_all(present, 0) if present else ())
        return tuple(None if grad is None else next(zeros) for grad in grads)


class _Rows(torch.autograd.Function):
    """Expands a vector, and sums its gradient with `col_sum`."""

    @staticmethod
    def forward(ctx: dispatcher.Context, bias: Tensor, shape: tuple[int, int]) -> Tensor:
        return bias.expand(shape)

    @staticmethod
    def backward(ctx: dispatcher.Context, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_of_rows(grad), None


def _sum_of_rows(grad: Tensor) -> Tensor:
    return col_sum(grad, dtype=accumulator(grad.dtype))
