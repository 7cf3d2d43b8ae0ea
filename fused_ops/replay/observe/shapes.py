"""Works out which sizes of a call's results vary.

Each dim has a probe: a large size that nothing else has. The call is made again on meta tensors of
those sizes, so no function needs a formula for its shapes here.
"""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops.replay.observe import names
from fused_ops.replay.observe.sizes import Sizes, value_of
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

Shape = tuple[int | Dim, ...]
# Far enough apart that no sum, product or small offset of some is another.
_FIRST_PROBE, _PROBE_STEP = 1_000_003, 1_009
_META = torch.device("meta")


class Shapes:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes, self._probes = sizes, dict[Dim, int]()
        self._derived: dict[Value, Sequence[int]] = {}  # the probe's shape, where no dims give it
        self._made: dict[object, Dim] = {}  # by mask, or by parts
        self._serial = itertools.count()

    def add_dim(self, dim: Dim, actual: int, probe: int | None = None) -> Dim:
        fresh = _FIRST_PROBE + _PROBE_STEP * next(self._serial) ** 3 + abs(actual)
        self._sizes.actual.setdefault(dim, actual)
        self._probes.setdefault(dim, probe or fresh)
        return dim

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
        if names.is_sized_by_data(call):
            call.results[0].shape = self._selection(call, tensors[0])
            return
        if call.name == "one_hot" and call.get(1, "num_classes", -1) == -1:
            raise call.graph_break("waits for the largest class", "pass num_classes")
        sizes = [size for value in call.operands() for size in value.shape]
        if not tensors or not any(dims_in((sizes, call.given()))):
            return
        if call.name in names.KEEP_THE_SHAPE:
            call.results[0].shape = call.operands()[0].shape
            return
        if call.name in names.CONCATENATIONS:
            self._join(call, tensors[0])
        probes = self._probe(call)
        if [each.dim() for each in probes] != [each.dim() for each in tensors]:
            raise call.graph_break("gives a number of tensors or of dimensions that varies")
        for value, tensor, probe in zip(call.results, tensors, probes, strict=True):
            pairs = zip(tensor.shape, probe.shape, strict=True)
            value.shape = tuple(a if a == b else self._dim_with(a, b) for a, b in pairs)
            if DERIVED in value.shape:
                self._derived[value] = probe.shape

    def _dim_with(self, actual: object, probe: object) -> Dim:
        known = ((dim, self._sizes.actual[dim], each) for dim, each in self._probes.items())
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

    def _selection(self, call: Call, result: Tensor) -> Shape:
        """Returns the shape of `x[mask]` or `x[:, mask]`."""
        if call.name == "getitem":
            x, key = call.tensor(), call.args[1]
            *before, mask = key if isinstance(key, tuple) else (key,)
            if isinstance(mask, Value) and all(each == slice(None) for each in before):
                axis, end = len(before), len(before) + len(mask.shape)
                if x.shape[axis:end] == mask.shape and len(mask.shape) == 1:
                    dim = self._made.setdefault(mask, Selected(self._next_index(), mask))
                    return *x.shape[:axis], self.add_dim(dim, result.shape[axis]), *x.shape[end:]
        raise call.graph_break("waits to learn how many entries it picks", "use `torch.where`")

    def _join(self, call: Call, result: Tensor) -> None:
        """Makes the dim of a concatenation along sizes that vary."""
        axis = call.get(1, "dim", call.kwargs.get("axis", 0))
        values = values_in(call.get(0, "tensors"))
        if type(axis) is not int or any(len(each.shape) != result.dim() for each in values):
            return
        parts = tuple(each.shape[axis] for each in values)
        if len(parts) > 1 and any(dims_in(parts)) and DERIVED not in parts:
            # The same parts in another order would have the same probe.
            key = tuple(sorted(parts, key=repr))
            dim = self._made.setdefault(key, Joined(self._next_index(), parts))
            probe = sum(self._probes[each] if isinstance(each, Dim) else each for each in parts)
            self.add_dim(dim, result.shape[axis], probe)

    def _next_index(self) -> int:
        return max((dim.index for dim in self._probes), default=-1) + 1
