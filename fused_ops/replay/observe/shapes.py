"""Works out which sizes of a call's results vary.

The call is made again on meta tensors whose sizes are the dims' probes, so no function needs a
formula for its shapes here.
"""

import operator
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from fused_ops.replay.observe import names
from fused_ops.replay.observe.dims import Dims
from fused_ops.replay.observe.recipes import Recipes
from fused_ops.replay.observe.sizes import SymbolicSizes
from fused_ops.replay.pad.rules.table import dim_of, mixes_rows
from fused_ops.replay.pad.sizes import Size, is_known_to_the_host, least_count
from fused_ops.replay.trace import (
    DERIVED,
    Call,
    Dim,
    Formula,
    Value,
    dims_in,
    first_line,
    map_given,
    substitute,
    tensors_in,
    values_in,
)

_META = torch.device("meta")
_ALL_AT_ONCE = "index or reduce all the rows at once"


class Shapes:
    """Gives the values of one trace their shapes."""

    def __init__(self, sizes: SymbolicSizes, recipes: Recipes) -> None:
        self.dims = Dims(sizes, recipes)
        self._sizes, self._trace, self._recipes = sizes, sizes.trace, recipes
        self._derived: dict[Value, Sequence[int]] = {}  # the probe's shape, where no dims give it

    def simplified(self, call: Call, tensors: Sequence[Tensor]) -> Call:
        """Puts a dim in place of each formula that may be a size. Arithmetic takes any formula."""

        def simplify(leaf: object) -> object:
            return self.dims.as_size(call, leaf) if isinstance(leaf, Formula) else leaf

        if DERIVED in dims_in(call.given()):
            raise call.graph_break("takes a size that varies, and is not that of any argument")
        if call.name == "repeat_interleave":
            call = self._with_output_size(call)
        elif call.name == "bincount":
            call = self._with_length(call)
        elif call.name == "squeeze" and not call.writes:
            call = self._with_axes(call)
        elif call.name in ("unique", "unique_consecutive"):
            call = self._as_a_range(call, tensors)
        elif call.name in names.SAME_ROWS and not call.writes:
            call = self._with_fixed_rows(call)
        return call if call.name in names.ARITHMETIC else map_given(call, simplify)

    def append(self, call: Call) -> None:
        """Adds a call, whose results have their shapes, to the trace and the recipes."""
        self._trace.calls.append(call)
        self._recipes.add(call)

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
        """Compares the sizes of the results with those that the probes give."""
        axis = names.axis_stepped_along(call)
        if isinstance(axis, int) and isinstance(call.operands()[0].shape[axis], Dim):
            # Its probe would take hours.
            if call.name == "unbind":
                raise call.graph_break("loops over rows whose number varies", _ALL_AT_ONCE)
            raise mixes_rows(call)
        if call.name in names.CONCATENATIONS:
            self._join(call, tensors[0])
        probes = self._probe(call)
        if [probe.dim() for probe in probes] != [tensor.dim() for tensor in tensors]:
            raise call.graph_break("gives a number of tensors or of dimensions that varies")
        for value, tensor, probe in zip(call.results, tensors, probes, strict=True):
            value.shape = tuple(map(self.dims.size_with, tensor.shape, probe.shape))
            if call.name in names.RESHAPES and value.shape.count(DERIVED) == 1:
                self._complete_reshape(call)
            if DERIVED in value.shape:
                self._derived[value] = probe.shape

    def _probe(self, call: Call) -> list[Tensor]:
        """Makes the call on meta tensors whose sizes are the probes."""

        def on_meta(leaf: object) -> object:
            if not isinstance(leaf, Value):
                return _META if isinstance(leaf, torch.device) else self.dims.probed(leaf)
            shape = self._derived.get(leaf) or cast(
                "list[int]", [*map(self.dims.probed, leaf.shape)]
            )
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

    def _complete_reshape(self, call: Call) -> None:
        """Gives the axis that takes the remaining entries, such as a product of dims, a dim."""
        shape, entries = call.results[0].shape, _product(call.tensor().shape)
        if DERIVED not in call.tensor().shape:
            others = _product([size for size in shape if size is not DERIVED])
            rest = self.dims.as_size(call, Formula(operator.floordiv, (entries, others)))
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
        size = self.dims.size_after(Formula(_last_place, (recipe,)), actual)
        return call._replace(kwargs={**call.kwargs, "output_size": size})

    def _with_length(self, call: Call) -> Call:
        """Gives `bincount` the length of its result as `minlength`, for which it would wait."""
        codes, least = call.tensor(), call.get(2, "minlength", 0)
        if (largest := self._recipes.largest(codes)) is None or not isinstance(least, (int, Dim)):
            raise call.graph_break("waits for the largest entry", "count with `index_add`")
        (actual,) = self._trace.shapes[call.results[0].index]
        size = self.dims.size_after(Formula(_at_least, (largest, least)), actual)
        return call._replace(args=(codes, call.get(1, "weights")), kwargs={"minlength": size})

    def _with_axes(self, call: Call) -> Call:
        """Tells `squeeze` its axes, where the host can show that a mask picks several rows."""
        x, (result,) = call.tensor(), call.results
        axes = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
        if len(call.args) + len(call.kwargs) > 1 or len(result.shape) + len(axes) != len(x.shape):
            return call
        doubtful = [size for size in dims_in(x.shape) if least_count(size) < 2]
        if not (doubtful and all(map(self.dims.require_several, doubtful))):
            return call
        return call.becomes(Tensor.squeeze, x, axes)

    def _as_a_range(self, call: Call, tensors: Sequence[Tensor]) -> Call:
        """Turns `batch.unique()` into a range, if it is one, and its counts into `bincount`."""
        x, found = call.tensor(), tensors[0]
        recipe = self._recipes.entries(x) if call.name == "unique" else self._recipes.of(x)
        if recipe is None or call.kwargs.get("return_inverse") or len(x.shape) != 1:
            return call
        if x.dtype is not torch.int64 or _last_of_a_range(found) < 0:
            return call
        last = Formula(_last_of_a_range, (Formula(getattr(torch, call.name), (recipe,)),))
        size = self.dims.size_after(last, len(found), may_be_new=False)
        numbers, *counts = call.results
        ranging = call.becomes(torch.arange, size)._replace(kwargs={"device": x.device})
        if not counts:
            return ranging
        numbers.shape = (size,)
        self.append(ranging._replace(results=(numbers,)))
        counting = call.becomes(torch.bincount, x, None)
        return counting._replace(kwargs={"minlength": size}, results=tuple(counts))

    def _with_fixed_rows(self, call: Call) -> Call:
        """Fixes the number of rows that a mask picks, if they meet a fixed number of others.

        So it is with each graph's first node, when it is found from where `batch` changes.
        """
        ranks = {len(x.shape) for x in call.operands()}
        is_joined = call.name in names.CONCATENATIONS
        if len(ranks) > 1 or 0 in ranks or (is_joined and dim_of(call, 1, 0) in (0, -max(ranks))):
            return call
        fixed = [x.shape[0] for x in call.operands() if type(x.shape[0]) is int and x.shape[0] > 1]
        cut: dict[Value, object] = {}
        for x in call.operands() if fixed else ():
            rows, actual = x.shape[0], self._trace.shapes[x.index]
            if actual[0] != fixed[0] or is_known_to_the_host(rows) or rows is DERIVED:
                continue
            if isinstance(rows, Dim) and self._sizes.bring_to_the_host(rows):
                self._sizes.guard(Formula(operator.eq, (rows, actual[0])), True)
                cut[x] = live = self._trace.new_value(x)
                live.shape, live.memory = (actual[0], *x.shape[1:]), x.memory
                self._trace.shapes.append(actual)
                narrowing = call.becomes(Tensor.narrow, x, 0, 0, actual[0])
                self.append(narrowing._replace(results=(live,)))
        return substitute(call, cut)

    def _with_indices(self, call: Call, mask: Value) -> Call:
        """Returns a call with the same shapes, in which indices stand for what `mask` picks."""
        index = Value(-1, (self.dims.selection(mask),), torch.int64, mask.device, False, -1)
        if call.name == "getitem":
            items = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
            spread = ([index] * len(mask.shape) if item is mask else [item] for item in items)
            return call.put(1, "", tuple(item for group in spread for item in group))
        if len(call.results[0].shape) == 2:
            return call.becomes(torch.stack, [index] * len(mask.shape), 1)
        return call.becomes(torch.broadcast_tensors, *[index] * len(call.results))

    def _join(self, call: Call, result: Tensor) -> None:
        """Makes the dim of a concatenation along sizes that vary."""
        axis = call.get(1, "dim", call.kwargs.get("axis", 0))
        values = values_in(call.get(0, "tensors"))
        if type(axis) is not int or any(len(value.shape) != result.dim() for value in values):
            return
        parts = tuple(value.shape[axis] for value in values)
        if len(parts) > 1 and any(dims_in(parts)) and DERIVED not in parts:
            self.dims.joined(parts)


def _shape_gradients(call: Call) -> None:
    """Gives the results of `autograd.grad` the shapes of its inputs."""
    inputs = values_in(call.get(1, "inputs"))
    if len(inputs) != len(call.results) or call.kwargs.get("is_grads_batched"):
        raise call.no_rule("pass `materialize_grads=True`")
    for gradient, value in zip(call.results, inputs, strict=True):
        gradient.shape = value.shape


def _product(sizes: Sequence[Size]) -> object:
    product: object = 1
    for size in sizes:
        product = Formula(operator.mul, (product, size))
    return product


def _last_of_a_range(entries: Tensor) -> int:
    """Returns the last entry if they count up from 0, and otherwise -1."""
    is_a_range = torch.equal(entries, torch.arange(len(entries), device=entries.device))
    return len(entries) - 1 if is_a_range else -1


def _last_place(repeats: Tensor) -> int:
    return int(repeats.sum()) - 1


def _at_least(largest: Tensor, length: int) -> int:
    return max(int(largest), length - 1)
