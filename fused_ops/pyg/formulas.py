"""Finds out whether a layer's `message` is a mere formula in its arguments, and need not be run.

That is so if its bytecode only adds, multiplies, reshapes and rectifies them, and branches on
nothing but their being None. It then cannot read `self`, leave anything behind, or act otherwise
on other tensors of the same kinds. So one run on tiny tensors tells what every call computes.
"""

import dis
import functools
import re
from collections.abc import Mapping
from operator import attrgetter
from types import CodeType, FunctionType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fused_ops import _torch
from fused_ops.graph import Graph
from fused_ops.ops.message import PLAIN, Message
from fused_ops.ops.terms import count_edges
from fused_ops.pyg.lazy import Step, Tape

_ATTRIBUTES = {"view", "reshape", "unsqueeze", "add", "mul", "multiply", "relu", "nn", "functional"}
_GLOBALS = torch, nn, functional, torch.relu, functional.relu
_CONSTANTS = {"None", "-2", "-1", "1"}
# With their names from Python 3.10 on.
_HARMLESS = re.compile(
    r"RESUME|NOP|NOT_TAKEN|PUSH_NULL|PRECALL|CALL(_FUNCTION|_METHOD)?|RETURN_VALUE|JUMP_FORWARD"
    r"|BINARY_(ADD|MULTIPLY)|POP_JUMP_(FORWARD_)?IF_(NOT_)?NONE|LOAD_GLOBAL"
)
_read_functions = attrgetter("add", "mul", "multiply", "relu", "nn.functional.relu")
_FUNCTIONS = _read_functions(torch)
_EDGES, _WIDTH = 5, 3  # of the tiny tensors


class PureFunction(NamedTuple):
    """A function that was found to be a formula, and what it was at that time."""

    function: FunctionType
    code: CodeType
    names: tuple[str, ...]  # of the globals that it reads
    values: list[object]

    def is_unchanged(self) -> bool:
        function, code, names, values = self
        return (
            function.__code__ is code
            and [*map(function.__globals__.get, names)] == values
            and _read_functions(torch) == _FUNCTIONS
        )

    def parameters(self) -> tuple[str, ...]:
        return self.code.co_varnames[1 : self.code.co_argcount + self.code.co_kwonlyargcount]


class Formula(NamedTuple):
    """A message whose operands are arguments of `propagate`, by their names."""

    message: Message[str]
    dtype: torch.dtype
    weight_columns: tuple[int, ...]  # the weight's shape after the edges: () or (1,)

    def bind(
        self, arguments: Mapping[str, object], x: Tensor, edges: Tensor | Graph
    ) -> Message | None:
        """Returns the message for one call's arguments, if their sizes fit."""
        weight_name, attr_name, relu = self.message
        if weight_name is None and attr_name is None:
            return PLAIN
        weight: Tensor | None = weight_name and arguments[weight_name]  # type: ignore[assignment]
        attr: Tensor | None = attr_name and arguments[attr_name]  # type: ignore[assignment]
        count = count_edges(edges)
        for operand, shape in (
            (weight, (count, *self.weight_columns)),
            (attr, (count, x.shape[1])),
        ):
            if operand is not None and (
                operand.shape != shape or (operand.is_inference() and torch.is_grad_enabled())
            ):
                return None
        if weight is not None and self.weight_columns:
            weight = weight.squeeze(1)
        return Message(weight, attr, relu)


@functools.lru_cache(256)
def as_pure_function(function: FunctionType) -> PureFunction | None:
    code = function.__code__
    steps = list(dis.get_instructions(code))
    if not code.co_argcount or not all(
        _is_allowed(step, before, code.co_varnames[0])
        for before, step in zip([steps[0], *steps], steps, strict=False)
    ):
        return None
    names = tuple(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    values = [*map(function.__globals__.get, names)]
    are_known = all(any(value is known for known in _GLOBALS) for value in values)
    return PureFunction(function, code, names, values) if are_known else None


def _is_allowed(step: dis.Instruction, before: dis.Instruction, own_name: str) -> bool:
    name, value = step.opname, step.argval
    if name.startswith(("LOAD_FAST", "STORE_FAST")):
        return own_name not in (value if isinstance(value, tuple) else (value,))
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return value in _ATTRIBUTES
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return repr(value) in _CONSTANTS
    if name == "BINARY_OP":
        return step.argrepr in ("+", "*")
    if name == "IS_OP":
        return before.opname == "LOAD_CONST" and before.argval is None
    if name in ("POP_JUMP_IF_FALSE", "POP_JUMP_IF_TRUE"):
        return before.opname == "IS_OP" and not step.is_jump_target
    return _HARMLESS.fullmatch(name) is not None


def read_formula(
    pure: PureFunction, gathered: str, x: Tensor, operands: Mapping[str, object]
) -> Formula | None:
    """Runs the function on tiny tensors like these. `gathered` names its argument `x_j`."""
    tiny: dict[str, Tensor] = {}
    for name, operand in operands.items():
        if operand is None:
            continue
        if not isinstance(operand, Tensor) or not _torch.is_ordinary(operand):
            return None
        if operand.layout is not torch.strided or operand.device != x.device or operand.dim() == 0:
            return None
        sizes = [1 if size == 1 else _WIDTH for size in operand.shape[1:]]
        tiny[name] = torch.zeros(_EDGES, *sizes, dtype=operand.dtype, device="cpu")
    features = torch.zeros(1, _WIDTH, dtype=x.dtype, device="cpu")
    tape = Tape(features, torch.zeros(_EDGES, dtype=torch.int64, device="cpu"))
    arguments = dict.fromkeys(operands) | tiny
    try:
        result = tape.play(lambda x_j: pure.function(None, **arguments, **{gathered: x_j}))
    except (AttributeError, IndexError, RuntimeError, TypeError):  # the real call may raise it
        return None
    if not isinstance(result, Step):
        return None

    weight, attr, relu = result.message
    names = {(tensor.data_ptr(), tensor.numel()): name for name, tensor in tiny.items()}
    weight_name = None if weight is None else names.get((weight.data_ptr(), _EDGES))
    attr_name = next((name for name, tensor in tiny.items() if tensor is attr), None)
    if (weight is None, attr is None) != (weight_name is None, attr_name is None):
        return None  # an operand is computed
    columns = () if weight_name is None else tuple(tiny[weight_name].shape[1:])
    if len(columns) > 1:
        return None
    return Formula(Message(weight_name, attr_name, relu), result.dtype, columns)
