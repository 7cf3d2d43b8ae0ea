"""The messages and self terms that the kernels compute, and how to recognise them in other code.

A patched layer, the compile backend and `capture` each see code in a form of their own: as calls
on tensors, as an FX graph, or as a trace. They take it apart, and the rules here say what it is.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, Literal

from torch import Tensor
from typing_extensions import NamedTuple, TypeVar

# A tensor, or what stands for one in a graph or a trace.
Operand = TypeVar("Operand", default=Tensor)
Function = Literal["add", "mul", "relu"]


class Message(NamedTuple, Generic[Operand]):
    """`weight * relu(x_j + attr)`, where absent parts drop out.

    `weight` is [E] and `attr` is [E, F]. Either may also have the leading dimensions of `x`, such
    as attention's heads.
    """

    weight: Operand | None = None
    attr: Operand | None = None
    relu: bool = False

    def needs_ids(self) -> bool:
        """Tells whether the sort must keep each edge's id, which is its column in `edge_index`."""
        return self.weight is not None or self.attr is not None


PLAIN: Message = Message()  # just `x_j`


def extend(
    message: Message[Operand],
    function: Function,
    operand: Operand | None,
    is_weight: Callable[[Operand], bool],
    is_attr: Callable[[Operand], bool],
) -> Message[Operand] | None:
    """Returns `function(message, operand)`, if that is still a message that the kernels compute.

    The last two arguments tell whether an operand has one value, or one row, for each edge.
    """
    weight, attr, relu = message
    if weight is not None:
        return None
    if function == "relu":
        return None if attr is None else Message(None, attr, True)
    if operand is None:
        return None
    if function == "add":
        return Message(None, operand) if attr is None and is_attr(operand) else None
    return Message(operand, attr, relu) if is_weight(operand) else None


class SelfTerm(NamedTuple, Generic[Operand]):
    """`(1 + self_eps + eps) * x_dst`, in the order of the schemas' arguments."""

    self_eps: float | None = None  # None leaves the whole term out
    eps: Operand | None = None
    x_dst: Operand | None = None  # None stands for x itself


def read_self_terms(
    term: Operand, operands_of: Callable[[Function, Operand], Iterable[tuple[Operand, Operand]]]
) -> Iterator[SelfTerm[Operand]]:
    """Yields each way to read `term` as a self term, starting with the one that fuses the most.

    `operands_of(function, value)` yields the operands in both orders, if that function made the
    value. The caller checks their shapes.
    """
    for x_dst, scale in operands_of("mul", term):
        if isinstance(scale, (int, float)):
            if 0.5 <= scale <= 2**24:  # where 1 + (scale - 1) gives it back in float32
                yield SelfTerm(scale - 1.0, None, x_dst)
            continue
        for eps, one in operands_of("add", scale):
            if isinstance(one, (int, float)) and one == 1:
                yield SelfTerm(0.0, eps, x_dst)
        yield SelfTerm(-1.0, scale, x_dst)
    yield SelfTerm(0.0, None, term)
