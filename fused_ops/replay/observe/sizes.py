"""A tensor's size as the observed code sees it: an int that notes what is decided by it."""

import math
import operator
from collections.abc import Callable
from typing import SupportsIndex

from fused_ops.replay.observe.names import words
from fused_ops.replay.trace import Formula, Function, Value

Note = Callable[[Formula, object], None]


def size_of(value: Value, axis: int) -> object:
    return value.shape[axis]


class Ledger:
    """Takes the notes of one observed call. Sizes that outlive the call are plain numbers again."""

    def __init__(self, note: Note) -> None:
        self.note, self.is_open = note, True

    def close(self) -> None:
        self.is_open = False

    def size(self, number: int, formula: Formula) -> "Size":
        size = Size(number)
        size.formula, size.ledger = formula, self
        return size


class Size(int):
    formula: Formula
    ledger: Ledger

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type[int], tuple[int]]:
        return int, (self.real,)


def term(number: object) -> object:
    if isinstance(number, Size):
        return number.formula if number.ledger.is_open else number.real
    return number


def plain(number: object) -> object:
    return number.real if isinstance(number, Size) else number


def _apply(size: Size, function: Function, *operands: object) -> object:
    if not all(isinstance(it, (int, float)) for it in operands):
        return NotImplemented  # a tensor takes its turn, and is observed
    result = function(*map(plain, operands))
    if size.ledger.is_open:
        formula = Formula(function, tuple(map(term, operands)))
        if type(result) is int and function is not int:
            return size.ledger.size(result, formula)
        size.ledger.note(formula, result)
    return result


def _overload(function: Function, name: str = "", reflected: bool = False) -> None:
    def method(size: Size, *others: object) -> object:
        return _apply(size, function, *((*others, size) if reflected else (size, *others)))

    setattr(Size, name or f"__{'r' * reflected}{function.__name__.strip('_')}__", method)


_ARITHMETIC = words("add sub mul floordiv mod truediv and_ or_ xor lshift rshift")
for _function in (*(getattr(operator, it) for it in _ARITHMETIC), divmod, pow):
    _overload(_function)
    _overload(_function, reflected=True)
for _name in words("eq ne lt le gt ge neg pos abs invert"):
    _overload(getattr(operator, _name))
for _function in (bool, int, float, round, math.ceil, math.floor, math.trunc):
    _overload(_function)
for _function in (int.bit_length, int.bit_count):
    _overload(_function, _function.__name__)
