"""Works out on the device the numbers that the user's Python worked out from sizes."""

import math
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.sizes import least_count
from fused_ops.replay.trace import Call, Dim, Formula, Function, Value, dims_in

_DIVISIONS = operator.truediv, operator.floordiv, operator.mod
# Tensors give these the meaning that numbers do.
_OPERATORS = operator.add, operator.sub, operator.mul, operator.neg, abs, *_DIVISIONS
_ROUNDINGS: dict[Function, Callable[[Tensor], Tensor]] = {
    math.trunc: torch.trunc,
    math.floor: torch.floor,
    math.ceil: torch.ceil,
    round: torch.round,
}


def on_device(padder: Padder, call: Call, term: object) -> Value:
    """Returns `term` as an int64 or a float64 tensor with no dimensions."""
    if isinstance(term, Dim) and isinstance(count := padder.count(term), Value):
        return count
    if isinstance(term, (int, float)):
        return padder.scalar(term, torch.int64 if isinstance(term, int) else torch.float64)
    if not isinstance(term, Formula):
        raise call.no_rule()
    function = term.function
    operands = [on_device(padder, call, operand) for operand in term.operands]
    is_real = any(operand.dtype.is_floating_point for operand in operands)
    if function in _DIVISIONS and any(least_count(dim) == 0 for dim in dims_in(term.operands[1])):
        padder.check(call, torch.ne, operands[1], 0, "takes a number that was divided by zero")
    if function in _ROUNDINGS and len(operands) == 1:
        return padder.shared(padder.integers(), _rounded, _ROUNDINGS[function], *operands)
    if function is pow and isinstance(term.operands[-1], (int, float)):
        is_real |= term.operands[-1] < 0
    elif function not in _OPERATORS:
        cause = f"takes a number that `{function.__name__}` made from a size that varies"
        raise call.graph_break(cause, "work that number out with tensors")
    if is_real or function is operator.truediv:
        real = padder.like(padder.integers(), dtype=torch.float64)
        return padder.shared(real, _in_float64, function, *operands)
    return padder.shared(padder.integers(), function, *operands)


def _rounded(rounding: Callable[[Tensor], Tensor], number: Tensor) -> Tensor:
    return rounding(number).long()


def _in_float64(function: Function, *numbers: Tensor) -> object:
    return function(*[number.double() for number in numbers])
