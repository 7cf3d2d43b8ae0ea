"""Recognising a neighbour sum, in the spellings that reach Inductor after its decompositions."""

import functools
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch.fx import Node

from fused_ops._checks import FLOATS, INDICES
from fused_ops._torch.inductor import Ignored, KeywordArg, Pattern, call, match
from fused_ops.compiler.nodes import (
    CAST,
    Shape,
    aten,
    broadcast_index,
    is_row_major,
    is_tensor,
    origin,
    value,
)
from fused_ops.ops.message import Function, Message, SelfTerm, extend, read_self_terms

_A, _B, _INDEX, _DIM = (KeywordArg(name) for name in ("a", "b", "index", "dim"))
# Each spelling comes with whether its index is a vector, and whether it may be negative.
_GATHERS = [
    (call(aten.index.Tensor, _A, [_INDEX]), True, True),
    (call(aten.index_select.default, _A, _DIM, _INDEX), True, False),
    (call(aten.gather.default, _A, _DIM, _INDEX), False, False),
]
_SCATTERS = [
    (call(aten.index_put.default, _A, [_INDEX], _B, True), True, True),
    (call(aten.index_add.default, _A, _DIM, _INDEX, _B), True, False),
    (call(aten.scatter_add.default, _A, _DIM, _INDEX, _B), False, False),
    (call(aten.scatter_reduce.two, _A, _DIM, _INDEX, _B, "sum"), False, False),
]
_ZEROS = call(aten.full.default, KeywordArg("size"), 0)
_FUNCTIONS: dict[Function, Pattern] = {
    "mul": call(aten.mul.Tensor, _A, _B),
    "add": call(aten.add.Tensor, _A, _B),
    "relu": call(aten.relu.default, _A),
}
_DEEPEST_MESSAGE = 3  # functions after the gather
_CAST = call(CAST, _A, Ignored())
_CLOSED = call(aten.le.Scalar, _A, 0)
_WHERE = call(aten.where.self, KeywordArg("closed"), _A, _B)
_ZERO = [call(aten.scalar_tensor.default, 0), _ZEROS]


class Index(NamedTuple):
    vector: Node
    wraps: bool  # negative entries count from the end


class Messages(NamedTuple):
    """A tensor of [E, F] messages, in the terms of `aggregate`."""

    x: Node
    src: Index
    cast: torch.dtype | None = None  # that x is given first
    form: Message[Node] = Message()  # its weight is [E, 1]
    gate: "Messages | None" = None  # zero where these are: the ReLU's derivative

    def needs_ids(self) -> bool:
        return self.form.needs_ids() or self.gate is not None


class NeighbourSum(NamedTuple):
    messages: Messages
    dst: Index
    num_rows: int | Node
    scatter: Node
    result: Node  # the last node that the operator replaces
    self_term: SelfTerm[Node] = SelfTerm()


def find_neighbour_sum(node: Node) -> NeighbourSum | None:
    scatter = _indexing(_SCATTERS, node)
    if scatter is None:
        return None
    parts, dst = scatter
    shape = value(dst.vector).shape[0], value(node).shape[1]
    num_rows, messages = _rows_of_zeros(parts["a"]), _messages(parts["b"], shape)
    if num_rows is None or messages is None or not is_row_major(node):
        return None
    # A pointwise operator takes scalars from the CPU, which ours does not.
    operands = messages.x, messages.src.vector, dst.vector, *messages.form[:2]
    if any(value(operand).device != value(node).device for operand in operands if operand):
        return None
    found = _with_self_term(NeighbourSum(messages, dst, num_rows, node, node))
    last = _only_user(found.result)
    if last is not None and last.target is CAST and value(last).dtype in FLOATS:
        return found._replace(result=last)
    return found


def _rows_of_zeros(node: Node) -> int | Node | None:
    node = origin(node)
    if node.target in (CAST, torch.ops.prims.device_put.default):
        return _rows_of_zeros(node.all_input_nodes[0])
    zeros = match(_ZEROS, node)
    return None if zeros is None else cast("list[int | Node]", zeros["size"])[0]


def _indexing(
    spellings: list[tuple[Pattern, bool, bool]], node: Node
) -> tuple[dict[str, Node], Index] | None:
    """Returns the parts of a gather or scatter of whole rows of a floating matrix."""
    for pattern, is_vector, wraps in spellings:
        parts = match(pattern, node)
        if parts is None or parts.get("dim", 0) not in (0, -2) or _is_scaled(node):
            continue
        if not is_tensor(node, (None, None)) or not is_tensor(
            parts["a"], (None, value(node).shape[1])
        ):
            continue
        index: Node | None = parts["index"]
        if not is_vector:
            index = broadcast_index(parts["index"], (value(index).shape[0], value(node).shape[1]))
        if is_tensor(index, (None,), INDICES):
            return parts, Index(index, wraps)
    return None


def _is_scaled(node: Node) -> bool:
    return bool(node.kwargs.get("alpha", 1) != 1)


def operands_of(function: Function, node: Node) -> Iterator[tuple[Node, Node]]:
    """Yields the operands in both orders, if that function made the node. A ReLU's comes twice."""
    parts = match(_FUNCTIONS[function], node)
    if parts is not None and not _is_scaled(node):
        a, b = origin(parts["a"]), origin(parts.get("b", parts["a"]))
        yield from ((a, b), (b, a)) if "b" in parts else [(a, a)]


def _rows(node: Node) -> Messages | None:
    """Reads x[src], perhaps cast."""
    converted = match(_CAST, node)
    gather = _indexing(_GATHERS, origin(converted["a"]) if converted else node)
    if gather is None:
        return None
    return Messages(origin(gather[0]["a"]), gather[1], value(node).dtype if converted else None)


def _messages(node: Node, shape: Shape, depth: int = _DEEPEST_MESSAGE) -> Messages | None:
    node = origin(node)
    if not is_tensor(node, shape):
        return None
    is_weight, is_attr = (functools.partial(is_tensor, shape=s) for s in ((shape[0], 1), shape))
    for function in _FUNCTIONS if depth else ():
        for inner, operand in operands_of(function, node):
            if function == "mul" and getattr(operand, "target", None) is aten.expand.default:
                operand = operand.all_input_nodes[0]
            before = _messages(inner, shape, depth - 1)
            if before is None or before.gate:
                continue
            if form := extend(before.form, function, operand, is_weight, is_attr):
                return before._replace(form=form)
    return (_gated(node, shape) if depth else None) or _rows(node)


def _gated(node: Node, shape: Shape) -> Messages | None:
    """Reads what autograd makes of `w * relu(x_j + e)`: where(that <= 0, 0, w * grad[dst])."""
    where = match(_WHERE, node)
    closed = where and match(_CLOSED, origin(where["closed"]))
    if not where or not closed or all(match(zero, where["a"]) is None for zero in _ZERO):
        return None
    passed, gate = _messages(where["b"], shape, 1), _messages(closed["a"], shape, 2)
    if passed is None or passed.form.attr or passed.gate or gate is None:
        return None
    is_relus = gate.form.attr and not (gate.form.weight or gate.cast or gate.gate)
    return passed._replace(gate=gate) if is_relus else None


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _with_self_term(found: NeighbourSum) -> NeighbourSum:
    """Takes in a following `+ scale * x`, where x is in memory anyway."""
    total, shape = _only_user(found.result), value(found.result).shape
    if total is None or not is_tensor(total, shape) or not is_row_major(total):
        return found
    for summed, term in operands_of("add", total):
        for self_term in read_self_terms(term, operands_of) if summed is found.result else ():
            _, eps, x_dst = self_term
            stored = x_dst is found.messages.x or getattr(x_dst, "op", None) == "placeholder"
            if stored and is_tensor(x_dst, shape) and (eps is None or _is_eps(eps, total)):
                return found._replace(result=total, self_term=self_term)
    return found


def _is_eps(eps: Node, total: Node) -> bool:
    one_element = any(is_tensor(eps, [1] * dims) for dims in range(3))
    return one_element and value(eps).device == value(total).device
