"""Recipes for tensors that the host can compute before a replay, from its arguments and its state.

A number that the traced code reads from such a tensor is worked out again for each call. It is
then either compared with what it was, or used as a size.
"""

from torch import Tensor

from fused_ops.replay.observe import names
from fused_ops.replay.pad.rules import PURE
from fused_ops.replay.pad.sizes import is_known_to_the_host
from fused_ops.replay.trace import (
    Call,
    Dim,
    Formula,
    Value,
    dims_in,
    leaves,
    map_leaves,
    tensors_in,
)

_MOST_STEPS = 48  # they run eagerly, so more would cost what the replay saves
_REPEATABLE = PURE | {"tensor"}
_TERMS = Value, Dim, Formula


class Recipes:
    """A recipe is a formula in the trace's inputs, state and dims."""

    def __init__(self) -> None:
        self._recipes: dict[Value, object] = {}
        self._same_entries: dict[Value, object] = {}  # recipes, up to order and repeats
        self._covered: dict[Value, Value] = {}  # by indices that reach each of its distinct entries

    def of(self, value: Value) -> object | None:
        """Returns the recipe for what `value` holds now, if there is one."""
        return self._recipes.get(value)

    def entries(self, value: Value) -> object | None:
        """Returns a recipe for a tensor that has the same distinct entries as `value`."""
        return self._recipes.get(value, self._same_entries.get(value))

    def largest(self, value: Value) -> Formula | None:
        """Returns a recipe for `value.max()`, even where the other entries have none."""
        return None if (same := self.entries(value)) is None else Formula(Tensor.max, (same,))

    def entries_along(self, size: Dim) -> object | None:
        """Returns a recipe for a tensor that has no more distinct entries than `size`."""
        return next((same for x, same in self._same_entries.items() if x.shape == (size,)), None)

    def add_given(self, value: Value, recipe: Formula | None = None) -> None:
        """Adds a value with that recipe, or else an input, or state that has not been written."""
        self._recipes[value] = recipe or value

    def add_same_entries(self, value: Value, other: Value) -> None:
        """Notes that `value` always has the same distinct entries as `other`."""
        if (same := self.entries(other)) is not None:
            self._same_entries[value] = same

    def add_cover(self, index: Value, value: Value) -> None:
        """Notes that `value[index]` always has each distinct entry of the vector `value`."""
        self._covered[index] = value

    def add(self, call: Call) -> None:
        """Follows the next call of the trace."""
        made = self._made_by(call)
        if written := {value.memory for value in call.writes}:
            self._forget(written)
        self._recipes |= made
        index = call.args[1] if call.name == "getitem" else None
        if isinstance(index, Value) and self._covered.get(index) is call.tensor():
            self.add_same_entries(call.results[0], call.tensor())

    def _forget(self, written: set[int]) -> None:
        """Drops what was known about these memories."""
        for known in (self._recipes, self._same_entries):
            for value in [value for value in known if value.memory in written]:
                del known[value]
        for index, value in [*self._covered.items()]:
            if written & {index.memory, value.memory}:
                del self._covered[index]

    def _made_by(self, call: Call) -> dict[Value, Formula]:
        if call.name == "max" and len(call.args) + len(call.kwargs) == 1:
            largest = self.largest(call.tensor())
            return {} if largest is None else {call.results[0]: largest}
        # Floats are computed again only where that is cheap, or they are all plain numbers.
        is_exact = not any(result.dtype.is_floating_point for result in call.results)
        is_exact |= not any(map(_reads_a_tensor, map(self._recipes.get, call.operands())))
        if not (call.name in names.CHEAP or (call.name in _REPEATABLE and is_exact)):
            return {}
        if call.writes not in ((), call.args[:1]) or not self._recipes.keys() >= {*call.operands()}:
            return {}
        if not all(map(is_known_to_the_host, dims_in(call.given()))):
            return {}
        terms = [leaf for leaf in leaves(call.given()) if isinstance(leaf, _TERMS)]
        operands = tuple(self._recipes[term] if type(term) is Value else term for term in terms)
        if sum(map(_steps, operands)) >= _MOST_STEPS:
            return {}
        return {x: Formula(_Step(call, at), operands) for at, x in enumerate(call.results)}


class _Step:
    """Makes a call again on other tensors and sizes, and returns the result at `place`.

    Its name tells recipes apart.
    """

    def __init__(self, call: Call, place: int) -> None:
        self._call, self._place = call, place
        literals = map_leaves(call.given(), lambda leaf: "_" if isinstance(leaf, _TERMS) else leaf)
        self.__name__ = f"{call.name}.{call.function.__name__}{literals}[{place}]"

    def __call__(self, *operands: object) -> Tensor:
        call, given = self._call, iter(operands)
        args, kwargs = map_leaves(
            call.given(), lambda leaf: next(given) if isinstance(leaf, _TERMS) else leaf
        )
        if call.writes:
            args = tensors_in(args)[0].clone(), *args[1:]
        return tensors_in(call.function(*args, **kwargs))[self._place]


def _steps(recipe: object) -> int:
    return 1 + sum(map(_steps, recipe.operands)) if isinstance(recipe, Formula) else 0


def _reads_a_tensor(recipe: object) -> bool:
    if isinstance(recipe, Formula):
        return any(map(_reads_a_tensor, recipe.operands))
    return isinstance(recipe, Value)
