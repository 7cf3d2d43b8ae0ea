"""Works out which sizes of a call's results vary.

Each dim has a probe: a large size that nothing else has. The call is made again on meta tensors of
those sizes, so no function needs a formula for its shapes here.
"""

import operator
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.replay.fuse.merge import Numbering
from fused_ops.replay.observe import names
from fused_ops.replay.observe.lines import users_line
from fused_ops.replay.observe.recipes import Recipes
from fused_ops.replay.observe.sizes import Sizes, value_of
from fused_ops.replay.pad.rules import PURE
from fused_ops.replay.pad.rules.table import mixes_rows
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
    first_line,
    map_given,
    tensors_in,
    values_in,
)

_PROBES = range(1 << 17, 1 << 19)  # drawn at random, so that no formula in some gives another
_LEAST_PROBE = 1 << 12  # a smaller one, as `n % 8` gives, could be met by chance
_MOST_COPIES = 4096  # of one dim in another
_META = torch.device("meta")


class Shapes:
    """The dims of one trace, each with its probe."""

    def __init__(self, sizes: Sizes, recipes: Recipes) -> None:
        self._sizes, self._trace, self._recipes = sizes, sizes.trace, recipes
        self._probes: dict[Dim, int] = {}
        self._derived: dict[Value, Sequence[int]] = {}  # the probe's shape, where no dims give it
        self._selections: dict[int, Dim] = {}  # by the number of the mask
        self._numbering, self._numbered = Numbering(PURE), 0
        self._random = random.Random(0)

    def add_dim(self, dim: Dim, actual: int, probe: int | None = None) -> Dim:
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
        return self.add_dim(dim, actual, probe)

    def size_after(self, last: object, actual: int, may_be_new: bool = True) -> Size:
        """Returns the size that is 1 more than the tensor with the recipe `last`.

        One that equals a dim is taken to be that dim, and one a little below it, as when the last
        nodes have no edges, to vary by itself. Any other, such as a number of graphs, is fixed.
        """
        formula = Formula(_successor, (last,))
        counts = {dim: count for dim, count in self._sizes.actual.items() if is_host_dim(dim)}
        same = (dim for dim, count in counts.items() if count == actual)
        size: Size = next((dim for dim in same if dim not in self._trace.measured), actual)
        is_fixed = any(actual in value.shape[:1] for value in self._trace.inputs)
        is_near = any(actual < count < 2 * actual for count in counts.values())
        if size == actual and may_be_new and is_near and not is_fixed:
            return self.measured(formula, actual)
        guard = Guard(Formula(operator.eq, (formula, size)), True, users_line())
        self._trace.data_guards.setdefault(repr(guard.formula), guard)
        return size

    def note_count(self, mask: Value, count: Dim) -> None:
        """Notes that `mask`, as it is now, always picks `count` entries."""
        self._selections[self._number(mask)] = count

    def simplified(self, call: Call) -> Call:
        """Puts a dim in place of each formula that may be a size. Arithmetic takes any formula."""

        def simplify(leaf: object) -> object:
            return self._as_size(call, leaf) if isinstance(leaf, Formula) else leaf

        if DERIVED in dims_in(call.given()):
            raise call.graph_break("takes a size that varies, and is not that of any argument")
        if call.name == "repeat_interleave":
            call = self._with_output_size(call)
        elif call.name == "bincount":
            call = self._with_length(call)
        return call if call.name in names.ARITHMETIC else map_given(call, simplify)

    def infer(self, call: Call, tensors: Sequence[Tensor]) -> None:
        """Puts dims into the shapes of the call's results, which are those tensors."""
        if (cause := names.why_it_waits(call)) is not None:
            raise call.graph_break(*cause)
        if not tensors:
            return
        if (mask := names.mask_of(call)) is not None:
            call = self._with_indices(call, mask)
        sizes = [size for value in call.operands() for size in value.shape]
        if not any(dims_in((sizes, call.given()))):
            return
        if call.name in names.KEEP_THE_SHAPE:
            call.results[0].shape = call.operands()[0].shape
        elif call.name == "autograd.grad":
            _shape_gradients(call)
        elif call.name == "bincount":
            call.results[0].shape = tuple(dims_in(call.kwargs)) or call.results[0].shape
        else:
            self._infer_by_probing(call, tensors)

    def _infer_by_probing(self, call: Call, tensors: Sequence[Tensor]) -> None:
        axis = names.axis_stepped_along(call)
        if isinstance(axis, int) and isinstance(call.operands()[0].shape[axis], Dim):
            raise mixes_rows(call)  # and its probe would take hours
        if call.name in names.CONCATENATIONS:
            self._join(call, tensors[0])
        probes = self._probe(call)
        if [probe.dim() for probe in probes] != [tensor.dim() for tensor in tensors]:
            raise call.graph_break("gives a number of tensors or of dimensions that varies")
        for value, tensor, probe in zip(call.results, tensors, probes, strict=True):
            value.shape = tuple(map(self._size_with, tensor.shape, probe.shape))
            if call.name in names.RESHAPES and value.shape.count(DERIVED) == 1:
                self._complete_reshape(call)
            if DERIVED in value.shape:
                self._derived[value] = probe.shape

    def _probe(self, call: Call) -> list[Tensor]:
        """Makes the call on meta tensors whose sizes are the probes."""

        def on_meta(leaf: object) -> object:
            if not isinstance(leaf, Value):
                return _META if isinstance(leaf, torch.device) else value_of(leaf, self._probes)
            shape = self._derived.get(leaf) or [*map(self._probe_of, leaf.shape)]
            # Autocast does not act on meta tensors.
            is_cast = call.modes.autocast is not None and leaf.dtype.is_floating_point
            return torch.empty(shape, dtype=torch.float32 if is_cast else leaf.dtype, device=_META)

        args, kwargs = map_given(call, on_meta).given()
        if "device" in kwargs or not call.operands():
            kwargs = {**kwargs, "device": _META}
        try:
            with torch.no_grad():
                return tensors_in(call.function(*args, **kwargs))
        except Exception as error:
            raise call.graph_break(f"works only at some sizes ({first_line(error)})") from error

    def _probe_of(self, size: Size) -> int:
        return self._probes[size] if isinstance(size, Dim) else size

    def _size_with(self, actual: int, probe: int) -> Size:
        """Returns the size that is `actual` in the traced call, and `probe` among the probes."""
        for selection in self._selections.values():  # its count shows first in its result
            is_probed = self._probes[selection] == probe
            if is_probed and self._sizes.actual.setdefault(selection, actual) == actual:
                return selection
        if actual == probe:
            return actual
        return self._known(actual, probe) or self._copies_of_a_dim(actual, probe) or DERIVED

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
                joined = self.add_dim(Joined(self._next_index(), parts), actual, probe)
                if offset < 0:
                    self._sizes.guard(Formula(operator.ge, (dim, -(offset // copies))), True)
                return joined
        return None

    def _as_size(self, call: Call, formula: Formula) -> object:
        """Returns the size that equals `formula`, unless that is negative or no integer."""
        actual, probe = (value_of(formula, dims) for dims in (self._sizes.actual, self._probes))
        if type(actual) is not int or type(probe) is not int or min(actual, probe) < 0:
            return formula
        if (size := self._size_with(actual, probe)) is DERIVED:
            if not all(map(self._sizes.bring_to_the_host, dims_in(formula))):
                raise call.graph_break("takes a size that is worked out from what a mask picks")
            return self.measured(formula, actual, probe if probe >= _LEAST_PROBE else None)
        if not _is_polynomial(formula):  # two that agree at random points are the same
            self._sizes.guard(Formula(operator.eq, (formula, size)), True)
        return size

    def _complete_reshape(self, call: Call) -> None:
        """Gives the axis that takes the remaining entries, such as a product of dims, a dim."""
        shape, entries = call.results[0].shape, _product(call.tensor().shape)
        if DERIVED not in call.tensor().shape:
            others = _product([size for size in shape if size is not DERIVED])
            rest = self._as_size(call, Formula(operator.floordiv, (entries, others)))
            assert isinstance(rest, (int, Dim))
            call.results[0].shape = shape = tuple(rest if n is DERIVED else n for n in shape)
            self._sizes.guard(Formula(operator.eq, (_product(shape), entries)), True)

    def _with_output_size(self, call: Call) -> Call:
        """Tells `repeat_interleave` the sum of its repeats, for which it would wait."""
        repeats = call.get(1, "repeats")
        is_for_each = isinstance(repeats, Value) and repeats.shape not in ((), (1,))
        recipe = self._recipes.of(repeats) if is_for_each and isinstance(repeats, Value) else None
        if recipe is None or call.kwargs.get("output_size") is not None:
            return call
        axis = call.get(2, "dim") or 0
        assert isinstance(axis, int)
        actual = self._trace.shapes[call.results[0].index][axis]
        size = self.size_after(Formula(_last_place, (recipe,)), actual)
        return call._replace(kwargs={**call.kwargs, "output_size": size})

    def _with_length(self, call: Call) -> Call:
        """Gives `bincount` the length of its result as `minlength`, for which it would wait."""
        codes, least = call.tensor(), call.get(2, "minlength", 0)
        if (largest := self._recipes.largest(codes)) is None or not isinstance(least, (int, Dim)):
            raise call.graph_break("waits for the largest entry", "count with `index_add`")
        (actual,) = self._trace.shapes[call.results[0].index]
        size = self.size_after(Formula(_at_least, (largest, least)), actual)
        return call._replace(args=(codes, call.get(1, "weights")), kwargs={"minlength": size})

    def _with_indices(self, call: Call, mask: Value) -> Call:
        """Returns a call with the same shapes, in which indices stand for what `mask` picks."""
        index = Value(-1, (self._selection(mask),), torch.int64, mask.device, False, -1)
        if call.name == "getitem":
            items = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
            spread = ([index] * len(mask.shape) if item is mask else [item] for item in items)
            return call.put(1, "", tuple(item for group in spread for item in group))
        if len(call.results[0].shape) == 2:
            return call.becomes(torch.stack, [index] * len(mask.shape), 1)
        return call.becomes(torch.broadcast_tensors, *[index] * len(call.results))

    def _selection(self, mask: Value) -> Dim:
        """Returns how many entries `mask` picks. Equal masks, as two of `y == y`, share a dim."""
        if (number := self._number(mask)) not in self._selections:
            self._selections[number] = count = Selected(self._next_index(), mask)
            self._probes[count] = self._random.choice(_PROBES)
            if (recipe := self._recipes.of(mask)) is not None:
                self._sizes.countable[count] = Formula(_true_entries, (recipe,))
        return self._selections[number]

    def _number(self, value: Value) -> int:
        for call in self._trace.calls[self._numbered :]:
            self._numbering.add(call)
        self._numbered = len(self._trace.calls)
        return self._numbering.number(value)

    def _join(self, call: Call, result: Tensor) -> None:
        """Makes the dim of a concatenation along sizes that vary."""
        axis = call.get(1, "dim", call.kwargs.get("axis", 0))
        values = values_in(call.get(0, "tensors"))
        if type(axis) is not int or any(len(value.shape) != result.dim() for value in values):
            return
        parts = tuple(value.shape[axis] for value in values)
        if len(parts) > 1 and any(dims_in(parts)) and DERIVED not in parts:
            actual, probe = result.shape[axis], sum(map(self._probe_of, parts))
            if self._known(actual, probe) is None:
                self.add_dim(Joined(self._next_index(), parts), actual, probe)

    def _next_index(self) -> int:
        return max((dim.index for dim in self._probes), default=-1) + 1


def _shape_gradients(call: Call) -> None:
    """Gives the results of `autograd.grad` the shapes of its inputs."""
    inputs = values_in(call.get(1, "inputs"))
    if len(inputs) != len(call.results) or call.kwargs.get("is_grads_batched"):
        raise call.no_rule("pass `materialize_grads=True`")
    for gradient, value in zip(call.results, inputs, strict=True):
        gradient.shape = value.shape


def _is_polynomial(term: object) -> bool:
    if not isinstance(term, Formula):
        return True
    is_simple = term.function in (operator.add, operator.sub, operator.mul)
    return is_simple and all(map(_is_polynomial, term.operands))


def _product(sizes: Sequence[Size]) -> object:
    product: object = 1
    for size in sizes:
        product = Formula(operator.mul, (product, size))
    return product


def _successor(last: Tensor) -> int:
    return int(last) + 1


def _last_place(repeats: Tensor) -> int:
    return int(repeats.sum()) - 1


def _at_least(largest: Tensor, length: int) -> int:
    return max(int(largest), length - 1)


def _true_entries(mask: Tensor) -> int:
    return int(mask.count_nonzero())
