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
from fused_ops.replay.observe.sizes import Sizes, value_of
from fused_ops.replay.pad.rules import PURE
from fused_ops.replay.trace import (
    DERIVED,
    Call,
    Dim,
    Formula,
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
_META = torch.device("meta")


class Shapes:
    """The dims of one trace, each with its probe."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes, self._probes = sizes, dict[Dim, int]()
        self._derived: dict[Value, Sequence[int]] = {}  # the probe's shape, where no dims give it
        self._selections: dict[int, Selected] = {}  # by the number of the mask
        self._numbering, self._numbered = Numbering(PURE), 0
        self._random = random.Random(0)

    def add_dim(self, dim: Dim, actual: int) -> None:
        """Adds a dim that has the size `actual` in the traced call."""
        self._sizes.actual.setdefault(dim, actual)
        self._probes.setdefault(dim, abs(actual) + self._random.choice(_PROBES))

    def simplified(self, call: Call) -> Call:
        """Puts a dim in place of each formula that equals one. Only arithmetic takes others."""

        def simplify(leaf: object) -> object:
            if not isinstance(leaf, Formula) or call.name in names.ARITHMETIC:
                return leaf
            actual, probe = (value_of(leaf, each) for each in (self._sizes.actual, self._probes))
            if (dim := self._dim_with(actual, probe)) is DERIVED:
                raise call.graph_break("takes a size that varies, and is not that of any tensor")
            self._sizes.guard(Formula(operator.eq, (leaf, dim)), True)
            return dim

        if DERIVED in dims_in(call.given()):
            raise call.graph_break("takes a size that varies, and is not that of any argument")
        return map_given(call, simplify)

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
            return
        if call.name == "autograd.grad":
            return _shape_gradients(call)
        if call.name in names.CONCATENATIONS:
            self._join(call, tensors[0])
        probes = self._probe(call)
        if [probe.dim() for probe in probes] != [tensor.dim() for tensor in tensors]:
            raise call.graph_break("gives a number of tensors or of dimensions that varies")
        for value, tensor, probe in zip(call.results, tensors, probes, strict=True):
            pairs = zip(tensor.shape, probe.shape, strict=True)
            value.shape = tuple(self._size_with(*pair) for pair in pairs)
            if DERIVED in value.shape:
                self._derived[value] = probe.shape

    def _size_with(self, actual: int, probe: int) -> int | Dim:
        for selection in self._selections.values():  # its count shows first in its result
            is_probed = self._probes[selection] == probe
            if is_probed and self._sizes.actual.setdefault(selection, actual) == actual:
                return selection
        return actual if actual == probe else self._dim_with(actual, probe)

    def _dim_with(self, actual: object, probe: object) -> Dim:
        known = ((dim, self._sizes.actual.get(dim), size) for dim, size in self._probes.items())
        return next((dim for dim, *sizes in known if sizes == [actual, probe]), DERIVED)

    def _probe(self, call: Call) -> list[Tensor]:
        def on_meta(leaf: object) -> object:
            if not isinstance(leaf, Value):
                return _META if isinstance(leaf, torch.device) else value_of(leaf, self._probes)
            sizes = (self._probes[each] if isinstance(each, Dim) else each for each in leaf.shape)
            shape = self._derived.get(leaf) or [*sizes]
            # Autocast does not act on meta tensors.
            is_cast = call.modes.autocast is not None and leaf.dtype.is_floating_point
            return torch.empty(shape, dtype=torch.float32 if is_cast else leaf.dtype, device=_META)

        args, kwargs = map_given(call, on_meta).given()
        kwargs = (
            {**kwargs, "device": _META} if "device" in kwargs or not call.operands() else kwargs
        )
        try:
            with torch.no_grad():
                return tensors_in(call.function(*args, **kwargs))
        except Exception as error:
            raise call.graph_break(f"works only at some sizes ({first_line(error)})") from error

    def _with_indices(self, call: Call, mask: Value) -> Call:
        """Returns a call with the same shapes, in which indices stand for what `mask` picks."""
        for earlier in self._sizes.trace.calls[self._numbered :]:
            self._numbering.add(earlier)
        self._numbered = len(self._sizes.trace.calls)
        # Equal masks pick equally many, as in `out[y == y]` and `y[y == y]`.
        count = Selected(self._next_index(), mask)
        count = self._selections.setdefault(self._numbering.number(mask), count)
        self._probes.setdefault(count, self._random.choice(_PROBES))
        index = Value(-1, (count,), torch.int64, mask.device, False, -1)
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
        if type(axis) is not int or any(len(each.shape) != result.dim() for each in values):
            return
        parts = tuple(each.shape[axis] for each in values)
        if len(parts) > 1 and any(dims_in(parts)) and DERIVED not in parts:
            probe = sum(self._probes[part] if isinstance(part, Dim) else part for part in parts)
            if self._dim_with(result.shape[axis], probe) is DERIVED:
                self._probes[dim := Joined(self._next_index(), parts)] = probe
                self.add_dim(dim, result.shape[axis])

    def _next_index(self) -> int:
        return max((dim.index for dim in self._probes), default=-1) + 1


def _shape_gradients(call: Call) -> None:
    """Gives the results of `autograd.grad` the shapes of its inputs."""
    inputs = values_in(call.get(1, "inputs"))
    if len(inputs) != len(call.results) or call.kwargs.get("is_grads_batched"):
        raise call.no_rule("pass `materialize_grads=True`")
    for gradient, value in zip(call.results, inputs, strict=True):
        gradient.shape = value.shape
