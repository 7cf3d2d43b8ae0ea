"""A size that varies, as the code of a dry run sees it. Every use of it is followed or guarded."""

import math
import operator
from collections.abc import Mapping
from typing import NoReturn, TypeGuard

import numpy as np
import torch

from fused_ops.replay.guard.trusted import words
from fused_ops.replay.observe.lines import users_line
from fused_ops.replay.observe.stop import Stop
from fused_ops.replay.trace import (
    DERIVED,
    Dim,
    Formula,
    Function,
    GraphBreak,
    Guard,
    Joined,
    Selected,
    Trace,
    dims_in,
    evaluate,
)

_PLAIN_SIZES = "work with `x.size(0)` by + - * / // % and comparisons, or with tensors"


class SymbolicSizes:
    """The dims of one trace, with the value that each has in the traced call."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.actual = trace, dict[Dim, int]()
        self.countable: dict[Dim, Formula] = {}  # selections that the host could count by itself

    def bring_to_the_host(self, dim: Dim) -> bool:
        """Has the host know `dim` before each replay, and returns whether it can."""
        if isinstance(dim, Joined):
            return all(map(self.bring_to_the_host, dims_in(dim.parts)))
        if dim in self.countable:
            self.trace.measured[dim] = self.countable[dim]
        return dim in self.countable or not (dim == DERIVED or isinstance(dim, Selected))

    def symbolic(self, term: object, value: int) -> "int | Symbolic":
        return _Int(self, term, value) if isinstance(term, (Dim, Formula)) else value

    def guard(self, formula: Formula, outcome: bool) -> None:
        """Has each replay check that the formula, which is a comparison, comes out the same."""
        dims = {*dims_in(_on_host(formula))}
        if DERIVED in dims:
            stop("it uses a size that varies, and is not that of any argument", _PLAIN_SIZES)
        if not any(isinstance(dim, Selected) for dim in dims):
            candidates = [Guard(_on_host(formula), outcome, users_line())]
        elif not all(map(_is_never_negative, formula.operands)):
            candidates = []
        else:
            candidates = [Guard(each, True, users_line()) for each in _implying(formula, outcome)]
        for guard in candidates:
            if value_of(guard.formula, self.actual) == guard.outcome:
                self.trace.size_guards.setdefault(repr(guard.formula), guard)
                return
        if not all(map(self.bring_to_the_host, dims)):
            stop("it branches on how many entries a mask picks", "decide with `torch.where`")
        guard = Guard(_on_host(formula), outcome, users_line())
        self.trace.size_guards.setdefault(repr(guard.formula), guard)


class Symbolic:
    """A number that only pretends to be an `int` or a `float`.

    So C code cannot read its value without calling one of its methods.
    """

    __array_priority__ = 1  # or NumPy's scalars would turn themselves into Python's

    def __init__(self, sizes: SymbolicSizes, term: object, value: float) -> None:
        self.sizes, self.term, self.value = sizes, term, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __bool__(self) -> bool:
        return bool(_apply(self, operator.ne, self, 0))

    def __copy__(self) -> "Symbolic":
        return self

    def __deepcopy__(self, memo: object) -> "Symbolic":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(self.value, name) or name == "node":
            _becomes_a_number()
        raise AttributeError(name)


# Torch's parsers let their own symbolic numbers through to a mode.
class _Int(Symbolic, torch.SymInt):
    pass


class _Float(Symbolic, torch.SymFloat):
    pass


def is_symbolic(number: object) -> TypeGuard[Symbolic]:
    return type(number) in (_Int, _Float)


def stop(cause: str, remedy: str) -> NoReturn:
    raise Stop(GraphBreak(cause, remedy, users_line()))


def term_of(number: object) -> object:
    return number.term if is_symbolic(number) else number


def plain(number: object) -> object:
    return number.value if is_symbolic(number) else number


def value_of(term: object, dims: Mapping[Dim, int]) -> object:
    return evaluate(term, dims.__getitem__)  # type: ignore[arg-type]


def _becomes_a_number(*_: object) -> NoReturn:
    stop("a size that varies becomes a plain number, as in `int(n)` or `range(n)`", _PLAIN_SIZES)


def _apply(size: Symbolic, function: Function, *operands: object) -> object:
    if not all(isinstance(each, (int, float)) for each in operands):
        if any(isinstance(each, torch.Tensor) for each in operands) or function in _EQUALITIES:
            return NotImplemented  # a tensor takes its turn, and is traced
        _becomes_a_number()
    result, terms = function(*map(plain, operands)), tuple(map(term_of, operands))
    if type(result) is bool:
        if terms[0] != terms[1]:
            size.sizes.guard(Formula(function, terms), result)
        return result
    if type(result) not in (int, float, np.float64):
        _becomes_a_number()
    neutral = {operator.add: 0, operator.mul: 1}.get(function)
    if neutral is not None and any(type(each) is int and each == neutral for each in terms):
        return size
    return (_Int if type(result) is int else _Float)(size.sizes, Formula(function, terms), result)  # type: ignore[arg-type]


def _on_host(term: object) -> object:
    """Writes the length of each concatenation as a sum."""
    if isinstance(term, Joined):
        return Formula(_total, tuple(map(_on_host, term.parts)))
    if isinstance(term, Formula):
        return Formula(term.function, tuple(map(_on_host, term.operands)))
    return term


def _total(*parts: int) -> int:
    return sum(parts)


def _bound(term: object, is_upper: bool) -> object:
    """Bounds a term by one that the host knows. A mask picks from none to all of its entries."""
    if isinstance(term := _on_host(term), Selected):
        return _bound(Formula(_product, term.mask.shape), is_upper) if is_upper else 0
    if not isinstance(term, Formula) or not any(type(dim) is Selected for dim in dims_in(term)):
        return term
    return Formula(term.function, tuple(_bound(each, is_upper) for each in term.operands))


def _product(*factors: int) -> int:
    return math.prod(factors)


def _is_never_negative(term: object) -> bool:
    if isinstance(term := _on_host(term), Formula):
        is_rising = term.function in (operator.add, operator.mul, _total, _product)
        return is_rising and all(map(_is_never_negative, term.operands))
    return isinstance(term, Dim) or (isinstance(term, int) and term >= 0)


def _implying(comparison: Formula, outcome: bool) -> list[Formula]:
    """Returns comparisons that the host can make, each of which implies that outcome."""
    function = comparison.function if outcome else _OPPOSITE[comparison.function]
    left, right = comparison.operands

    def holds(compare: Function, small: object, large: object) -> Formula:
        return Formula(compare, (_bound(small, True), _bound(large, False)))

    return {
        operator.lt: [holds(operator.lt, left, right)],
        operator.le: [holds(operator.le, left, right)],
        operator.gt: [holds(operator.lt, right, left)],
        operator.ge: [holds(operator.le, right, left)],
        operator.ne: [holds(operator.lt, left, right), holds(operator.lt, right, left)],
    }.get(function, [])


def _overload(function: Function, reflected: bool = False) -> None:
    def method(size: Symbolic, *others: object) -> object:
        return _apply(size, function, *((*others, size) if reflected else (size, *others)))

    setattr(Symbolic, f"__{'r' * reflected}{function.__name__.strip('_')}__", method)


_EQUALITIES = operator.eq, operator.ne
_PAIRS = _EQUALITIES, (operator.lt, operator.ge), (operator.gt, operator.le)
_OPPOSITE: dict[Function, Function] = dict(each for pair in _PAIRS for each in (pair, pair[::-1]))
_ARITHMETIC: list[Function] = [
    *(getattr(operator, name) for name in words("add sub mul truediv floordiv mod and_ or_ xor")),
    *(operator.lshift, operator.rshift, pow),
]
_UNARY: list[Function] = [
    *(operator.neg, operator.pos, operator.invert, abs, round, math.ceil, math.floor, math.trunc)
]
for _name in words("index int float complex hash repr str format reduce_ex divmod rdivmod"):
    setattr(Symbolic, f"__{_name}__", _becomes_a_number)
for _name in words("bit_length conjugate as_integer_ratio is_integer hex"):  # torch has its own
    setattr(Symbolic, _name, _becomes_a_number)
for _function in _ARITHMETIC:
    _overload(_function)
    _overload(_function, reflected=True)
for _function in (*_OPPOSITE, *_UNARY):
    _overload(_function)
