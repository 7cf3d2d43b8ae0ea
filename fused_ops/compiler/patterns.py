"""Recognising a neighbour sum, in the spellings that reach Inductor after its decompositions."""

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
_ADD, _MUL = call(aten.add.Tensor, _A, _B), call(aten.mul.Tensor, _A, _B)
_RELU, _CAST = call(aten.relu.default, _A), call(CAST, _A, Ignored())
_CLOSED = call(aten.le.Scalar, _A, 0)
_WHERE = call(aten.where.self, KeywordArg("closed"), _A, _B)
_ZERO = [call(aten.scalar_tensor.default, 0), _ZEROS]


class Index(NamedTuple):
    vector: Node
    wraps: bool  # negative entries count from the end


class Message(NamedTuple):
    """In the terms of `aggregate`, with x first cast to `cast` if that is given."""

    x: Node
    src: Index
    cast: torch.dtype | None = None
    weight: Node | None = None  # [E, 1]
    attr: Node | None = None
    relu: bool = False
    gate: "Message | None" = None  # zero where this message is: the ReLU's derivative

    def needs_ids(self) -> bool:
        return bool(self.weight or self.attr or self.gate)


class NeighbourSum(NamedTuple):
    message: Message
    dst: Index
    num_rows: int | Node
    scatter: Node
    result: Node  # the last node that the operator replaces
    own: Node | None = None
    scale: float | Node = 1.0


def find_neighbour_sum(node: Node) -> NeighbourSum | None:
    scatter = _indexing(_SCATTERS, node)
    if scatter is None:
        return None
    parts, dst = scatter
    shape = value(dst.vector).shape[0], value(node).shape[1]
    num_rows, message = _rows_of_zeros(parts["a"]), _message(parts["b"], shape)
    if num_rows is None or message is None or not is_row_major(node):
        return None
    # A pointwise operator takes scalars from the CPU, which ours does not.
    operands = (message.x, message.src.vector, dst.vector, message.weight, message.attr)
    if any(it is not None and value(it).device != value(node).device for it in operands):
        return None
    found = _with_self_term(NeighbourSum(message, dst, num_rows, node, node))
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
    """The parts of a gather or scatter of whole rows of a floating matrix."""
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


def _operands(pattern: Pattern, node: Node) -> Iterator[tuple[Node, Node]]:
    """Both orders of the operands of a sum or product."""
    parts = match(pattern, node)
    if parts is not None and not _is_scaled(node):
        a, b = origin(parts["a"]), origin(parts["b"])
        yield from ((a, b), (b, a))


def _rows(node: Node, shape: Shape) -> Message | None:
    """x[src], perhaps cast."""
    node = origin(node)
    if not is_tensor(node, shape):
        return None
    converted = match(_CAST, node)
    gather = _indexing(_GATHERS, origin(converted["a"]) if converted else node)
    if gather is None:
        return None
    return Message(origin(gather[0]["a"]), gather[1], value(node).dtype if converted else None)


def _message(node: Node, shape: Shape) -> Message | None:
    node = origin(node)
    if not is_tensor(node, shape):
        return None
    for left, right in _operands(_MUL, node):
        if getattr(right, "target", None) is aten.expand.default:
            right = right.all_input_nodes[0]
        if (rows := _rows(left, shape)) and is_tensor(right, (shape[0], 1)):
            return rows._replace(weight=right)
    relu = match(_RELU, node)
    for left, right in _operands(_ADD, origin(relu["a"]) if relu else node):
        if (rows := _rows(left, shape)) and is_tensor(right, shape):
            return rows._replace(attr=right, relu=relu is not None)
    return _gated(node, shape) or _rows(node, shape)


def _gated(node: Node, shape: Shape) -> Message | None:
    """What autograd makes of `relu(x_j + e)`: where(that <= 0, 0, grad[dst])."""
    where = match(_WHERE, node)
    closed = where and match(_CLOSED, origin(where["closed"]))
    if not where or not closed or all(match(zero, where["a"]) is None for zero in _ZERO):
        return None
    rows, gate = _rows(where["b"], shape), _message(closed["a"], shape)
    return rows._replace(gate=gate) if rows and gate and gate.attr and not gate.cast else None


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _with_self_term(found: NeighbourSum) -> NeighbourSum:
    """Takes in a following `+ scale * x`, where x is in memory anyway."""
    total, shape = _only_user(found.result), value(found.result).shape
    if total is None or not is_tensor(total, shape) or not is_row_major(total):
        return found
    for summed, term in _operands(_ADD, total):
        if summed is not found.result:
            continue
        readings: list[tuple[Node, float | Node]] = [(term, 1.0), *_operands(_MUL, term)]
        for own, scale in readings:
            stored = own is found.message.x or getattr(own, "op", None) == "placeholder"
            if stored and is_tensor(own, shape) and _is_scale(scale, total):
                return found._replace(result=total, own=own, scale=scale)
    return found


def _is_scale(scale: float | Node, total: Node) -> bool:
    if isinstance(scale, (int, float)):
        return 0.5 <= scale <= 2**24  # where 1 + (scale - 1) gives it back in float32
    one_element = any(is_tensor(scale, [1] * dims) for dims in range(3))
    return one_element and value(scale).device == value(total).device
