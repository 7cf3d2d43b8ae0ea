"""The sizes of a trace that vary, and how each comes about.

Each dim has a probe: a large size that nothing else has. A size is known by what it is in the
traced call together with what it is among the probes.
"""

import operator
import random

from torch import Tensor

from fused_ops.replay.fuse.merge import Numbering
from fused_ops.replay.observe.lines import users_line
from fused_ops.replay.observe.recipes import Recipes
from fused_ops.replay.observe.sizes import SymbolicSizes, value_of
from fused_ops.replay.pad.rules import PURE
from fused_ops.replay.pad.sizes import Size, is_host_dim
from fused_ops.replay.trace import (
    DERIVED,
    Call,
    Dim,
    Formula,
    Guard,
    Joined,
    Selected,
    Value,
    dims_in,
)

_PROBES = range(1 << 17, 1 << 19)  # drawn at random, so that no formula in some gives another
_LEAST_PROBE = 1 << 12  # a smaller one, as `n % 8` gives, could be met by chance
_MOST_COPIES = 4096  # of one dim in another


class Dims:
    """Finds the dim that a size is, or makes one."""

    def __init__(self, sizes: SymbolicSizes, recipes: Recipes) -> None:
        self._sizes, self._trace, self._recipes = sizes, sizes.trace, recipes
        self._probes: dict[Dim, int] = {}
        self._selections: dict[int, Dim] = {}  # by the number of the mask
        self._numbering, self._numbered = Numbering(PURE), 0
        self._random = random.Random(0)

    def add(self, dim: Dim, actual: int, probe: int | None = None) -> Dim:
        """Adds a dim that has the size `actual` in the traced call, and returns it."""
        self._sizes.actual.setdefault(dim, actual)
        fresh = abs(actual) + self._random.choice(_PROBES)
        self._probes.setdefault(dim, fresh if probe is None else probe)
        return dim

    def measured(self, formula: Formula, actual: int, probe: int | None = None) -> Dim:
        """Returns a dim whose count the host works out by `formula` before each replay."""
        for dim, known in self._trace.measured.items():
            if repr(known) == repr(formula):
                return dim
        self._trace.measured[dim := Dim(self._next_index())] = formula
        return self.add(dim, actual, probe)

    def size_after(self, last: object, actual: int, may_be_new: bool = True) -> Size:
        """Returns the size that is 1 more than the tensor with the recipe `last`.

        One that equals an argument's dim is taken to be that dim, and one a little below it, as
        when the last nodes have no edges, to vary by itself. Any other, such as a number of graphs,
        is fixed.
        """
        formula = Formula(_successor, (last,))
        given = (dim for dim in self._sizes.actual if dim not in self._trace.measured)
        counts = {dim: self._sizes.actual[dim] for dim in given if is_host_dim(dim)}
        size: Size = next((dim for dim, count in counts.items() if count == actual), actual)
        is_fixed = any(actual in value.shape[:1] for value in self._trace.inputs)
        is_near = any(actual < count < 2 * actual for count in counts.values())
        if size == actual and may_be_new and is_near and not is_fixed:
            return self.measured(formula, actual)
        guard = Guard(Formula(operator.eq, (formula, size)), True, users_line())
        self._trace.add_data_guard(guard)
        return size

    def note_count(self, mask: Value, count: Dim) -> None:
        """Notes that `mask`, as it is now, always picks `count` entries."""
        self._selections[self._number(mask)] = count

    def selection(self, mask: Value) -> Dim:
        """Returns how many entries `mask` picks. Equal masks, as two of `y == y`, share a dim."""
        if (number := self._number(mask)) not in self._selections:
            self._selections[number] = count = Selected(self._next_index(), mask)
            self._probes[count] = self._random.choice(_PROBES)
            if (recipe := self._recipes.of(mask)) is not None:
                self._sizes.countable[count] = Formula(_true_entries, (recipe,))
        return self._selections[number]

    def require_several(self, size: Dim) -> bool:
        """Has the host check that a pooled batch has several nodes, and returns whether it can."""
        if (batch := self._recipes.entries_along(size)) is None:
            return False
        guard = Guard(Formula(_has_several_graphs, (batch,)), True, users_line())
        self._trace.add_data_guard(guard)
        return True

    def joined(self, parts: tuple[Size, ...]) -> None:
        """Makes sure that the sum of `parts` is a dim."""
        actual, probe = (
            sum(sizes[part] if isinstance(part, Dim) else part for part in parts)
            for sizes in (self._sizes.actual, self._probes)
        )
        if self._known(actual, probe) is None:
            self.add(Joined(self._next_index(), parts), actual, probe)

    def probed(self, term: object) -> object:
        """Returns the value of a size or a formula when each dim is its probe."""
        return value_of(term, self._probes)

    def size_with(self, actual: int, probe: int) -> Size:
        """Returns the size that is `actual` in the traced call, and `probe` among the probes."""
        for selection in self._selections.values():  # its count shows first in its result
            is_probed = self._probes[selection] == probe
            if is_probed and self._sizes.actual.setdefault(selection, actual) == actual:
                return selection
        if actual == probe:
            return actual
        return self._known(actual, probe) or self._copies_of_a_dim(actual, probe) or DERIVED

    def as_size(self, call: Call, formula: Formula) -> object:
        """Returns the size that equals `formula`, unless that is negative or no integer."""
        actual, probe = (value_of(formula, dims) for dims in (self._sizes.actual, self._probes))
        if type(actual) is not int or type(probe) is not int or min(actual, probe) < 0:
            return formula
        if (size := self.size_with(actual, probe)) is DERIVED:
            if not all(map(self._sizes.bring_to_the_host, dims_in(formula))):
                raise call.graph_break("takes a size that is worked out from what a mask picks")
            return self.measured(formula, actual, probe if probe >= _LEAST_PROBE else None)
        if not _is_polynomial(formula):  # two that agree at random points are the same
            self._sizes.guard(Formula(operator.eq, (formula, size)), True)
        return size

    def _known(self, actual: int, probe: int) -> Dim | None:
        counts = self._sizes.actual.items()
        return next((dim for dim, n in counts if (n, self._probes[dim]) == (actual, probe)), None)

    def _copies_of_a_dim(self, actual: int, probe: int) -> Dim | None:
        """Returns a new dim such as `2 * n` or `n - 1`, if one fits."""
        for dim, count in self._sizes.actual.items():
            copies, rest = divmod(probe - actual, self._probes[dim] - count or 1)
            if not rest and 0 < copies <= _MOST_COPIES:
                offset = actual - copies * count
                parts: tuple[Size, ...] = (dim,) * copies + ((offset,) if offset else ())
                joined = self.add(Joined(self._next_index(), parts), actual, probe)
                if offset < 0:
                    self._sizes.guard(Formula(operator.ge, (dim, -(offset // copies))), True)
                return joined
        return None

    def _number(self, value: Value) -> int:
        for call in self._trace.calls[self._numbered :]:
            self._numbering.add(call)
        self._numbered = len(self._trace.calls)
        return self._numbering.number(value)

    def _next_index(self) -> int:
        return max((dim.index for dim in self._probes), default=-1) + 1


def _is_polynomial(term: object) -> bool:
    if not isinstance(term, Formula):
        return True
    is_simple = term.function in (operator.add, operator.sub, operator.mul)
    return is_simple and all(map(_is_polynomial, term.operands))


def _successor(last: Tensor) -> int:
    return int(last) + 1


def _has_several_graphs(batch: Tensor) -> bool:
    return bool(batch[0] != batch[-1])


def _true_entries(mask: Tensor) -> int:
    return int(mask.count_nonzero())
