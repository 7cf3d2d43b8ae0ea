"""The trace of one call of the user's code: the torch functions that it ran, and its guards."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

Function = Callable[..., object]
Tree = TypeVar("Tree")
OUTSIDE = "do that outside the captured call"  # the usual remedy


class Line(NamedTuple):
    file: str
    number: int


class GraphBreak(Exception):
    """Says why a call is not replayed. The user sees it only in `explain` and in a warning."""

    def __init__(self, cause: str, remedy: str, line: Line | None = None) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy, self.line = cause, remedy, line

    def __str__(self) -> str:
        return "; ".join(filter(None, self.args))

    def at(self, line: Line | None) -> "GraphBreak":
        """Returns a copy with that line, unless it has one, and no traceback to hold tensors."""
        return GraphBreak(self.cause, self.remedy, self.line or line)


@dataclasses.dataclass(frozen=True, eq=False)
class Dim:
    """A size that changes from call to call, and so is padded."""

    index: int

    def __repr__(self) -> str:
        return f"n{self.index}"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Selected(Dim):
    """The number of true entries in `mask`, which only the device knows."""

    mask: "Value"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Joined(Dim):
    """The sum of `parts`, such as the length of a concatenation. At least one of them varies."""

    parts: tuple[int | Dim, ...]


DERIVED = Dim(-1)  # varies in a way that we do not follow, as the length of a sort's result does


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor. One that is written in place becomes a new value with the same `memory`."""

    index: int
    shape: tuple[int | Dim, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    memory: int

    def __repr__(self) -> str:
        return f"v{self.index}"

    def padded_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if isinstance(size, Dim)]


@dataclasses.dataclass(frozen=True)
class Formula:
    """A number that the user's Python worked out from sizes, or read from its arguments."""

    function: Function
    operands: tuple[object, ...]

    def __repr__(self) -> str:
        return f"{self.function.__name__}{self.operands}"


def evaluate(term: object, look_up: Callable[[Dim | Value], object]) -> object:
    """Computes a formula, with `look_up` for its dims and values. A constant stays as it is."""
    if isinstance(term, Formula):
        return term.function(*[evaluate(operand, look_up) for operand in term.operands])
    return look_up(term) if isinstance(term, (Dim, Value)) else term


class Modes(NamedTuple):
    """The grad mode and the autocast dtype under which a torch function ran."""

    grad: bool
    autocast: torch.dtype | None


class Call(NamedTuple):
    """One call of a torch function, with a `Value` in the place of each tensor."""

    name: str  # one for all spellings: "add" stands for `+`, `+=` and `torch.add`
    function: Function
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    results: tuple[Value, ...]
    writes: tuple[Value, ...]
    modes: Modes
    line: Line

    def __repr__(self) -> str:
        given = [
            *map(repr, self.args),
            *(f"{name}={value!r}" for name, value in self.kwargs.items()),
        ]
        results = ", ".join(map(repr, self.results))
        return (
            f"{results and results + ' = '}{self.name}{'_' * bool(self.writes)}({', '.join(given)})"
        )

    def given(self) -> tuple[tuple[object, ...], Mapping[str, object]]:
        """Returns the positional and the keyword arguments."""
        return self.args, self.kwargs

    def operands(self) -> list[Value]:
        return values_in(self.given())

    def becomes(self, function: Function, *args: object) -> "Call":
        """Returns another call that gives the same results."""
        name = function.__name__.strip("_")
        return self._replace(name=name, function=function, args=args, kwargs={}, writes=())

    def get(self, place: int, name: str, default: object = None) -> object:
        """Returns an argument, whether it was passed at that position or by that name."""
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def tensor(self, place: int = 0, name: str = "input") -> Value:
        if not isinstance(value := self.get(place, name), Value):
            raise self.no_rule()
        return value

    def put(self, place: int, name: str, value: object) -> "Call":
        if place < len(self.args):
            return self._replace(args=(*self.args[:place], value, *self.args[place + 1 :]))
        return self._replace(kwargs={**self.kwargs, name: value})

    def graph_break(self, cause: str, remedy: str = OUTSIDE) -> GraphBreak:
        return GraphBreak(f"`{self.name}` {cause}", remedy, self.line)

    def no_rule(self, remedy: str = OUTSIDE) -> GraphBreak:
        return self.graph_break("has no rule for padding with these arguments", remedy)


class Guard(NamedTuple):
    """A condition for a replay: `formula` must have the `outcome` that the traced Python saw."""

    formula: object
    outcome: object
    line: Line


@dataclasses.dataclass(eq=False)
class Trace:
    device: torch.device
    values: list[Value] = dataclasses.field(default_factory=list)
    # The shape that each value really had in the dry run.
    shapes: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    # The order in memory of the axes of each value that was not contiguous.
    dim_orders: dict[Value, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    inputs: list[Value] = dataclasses.field(default_factory=list)
    # Tensors that existed before the call and are not arguments, such as parameters.
    state: dict[Value, Tensor] = dataclasses.field(default_factory=dict)
    had_grad: set[Value] = dataclasses.field(default_factory=set)
    calls: list[Call] = dataclasses.field(default_factory=list)
    size_guards: dict[str, Guard] = dataclasses.field(default_factory=dict)
    # Guards on numbers that are read from tensors. Checking one waits for the device.
    data_guards: dict[str, Guard] = dataclasses.field(default_factory=dict)
    # Dims that are in no argument's shape, with the formula that computes each before a replay.
    measured: dict[Dim, Formula] = dataclasses.field(default_factory=dict)
    result: list[Value] = dataclasses.field(default_factory=list)  # what a replay must compute

    def is_step(self) -> bool:
        """Tells whether it runs a backward pass or an optimizer, or uses `.grad`."""
        return any(
            call.name in ("backward", "optimizer", "grad", "set_grad") for call in self.calls
        )

    def add_data_guard(self, guard: Guard) -> str | None:
        """Adds a guard and returns its key, or None if its formula is guarded already."""
        key = repr(guard.formula)
        return key if self.data_guards.setdefault(key, guard) is guard else None

    def new_value(self, like: Value) -> Value:
        value = dataclasses.replace(like, index=len(self.values), memory=len(self.values))
        self.values.append(value)
        return value


def map_leaves(tree: Tree, function: Callable[[object], object]) -> Tree:
    """Applies a function to each leaf of nested tuples, lists, dicts and slices."""
    return cast("Tree", map_aggregate(tree, function))  # type: ignore[type-var, arg-type]


def leaves(tree: object) -> list[object]:
    found: list[object] = []
    map_leaves(tree, found.append)
    return found


def values_in(tree: object) -> list[Value]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Value)]


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def substitute(call: Call, changes: Mapping[Value, object]) -> Call:
    def change(leaf: object) -> object:
        return changes.get(leaf, leaf) if isinstance(leaf, Value) else leaf

    return map_given(call, change)


def map_given(call: Call, function: Callable[[object], object]) -> Call:
    args, kwargs = map_leaves(call.given(), function)
    return call._replace(args=args, kwargs=kwargs)


def dims_in(tree: object) -> Iterator[Dim]:
    """Yields the dims that stand as numbers, and not those in shapes."""
    for leaf in leaves(tree):
        if isinstance(leaf, Formula):
            yield from dims_in(leaf.operands)
        elif isinstance(leaf, Dim):
            yield leaf


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
