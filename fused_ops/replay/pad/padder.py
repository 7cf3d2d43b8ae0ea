"""Builds the padded form of a list of calls. The rules ask it for counts, masks and indices."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._checks import FLOATS
from fused_ops.replay.fuse import biases
from fused_ops.replay.observe.names import words
from fused_ops.replay.pad import masks
from fused_ops.replay.pad.sizes import (
    Size,
    is_host_dim,
    is_known_to_the_host,
    least_count,
    terms_of,
)
from fused_ops.replay.trace import (
    Call,
    Dim,
    Formula,
    Function,
    Guard,
    Joined,
    Line,
    Modes,
    Selected,
    Trace,
    Value,
)

Shape = tuple[Size, ...]
_RESHAPES = words("view reshape unsqueeze expand expand_as broadcast_to")


class Padder:
    """Collects the padded calls. Among their arguments, a `Dim` stands for its capacity."""

    def __init__(self, trace: Trace, constants: dict[Value, Tensor]) -> None:
        self.trace, self.calls, self.constants = trace, list[Call](), constants
        self.counts: dict[Dim, Value] = {}  # the live counts that the host sends
        self.selected_counts: dict[Dim, Value] = {}
        self.least: dict[Dim, int] = {}  # counts under which the calls would mean something else
        self.zeroed: set[Value] = set()  # whose padding is known to be zero
        self.modes, self.line = Modes(True, None), Line("", 0)  # of the call that is being padded
        # Edges whose indices an aggregation checks, with the number of nodes that it checks for.
        self.checked_edges: dict[Value, Size] = {}
        self.pure: set[str] = set()  # the names of the shared calls
        self._shared: dict[str, Call] = {}
        self._scalars: dict[tuple[str, torch.dtype], Value] = {}
        self._views: dict[Value, Call] = {}
        toggles = (call for call in trace.calls if call.name == "set_requires_grad")
        self._toggled = {call.tensor().memory for call in toggles}

    def append(self, call: Call) -> None:
        """Appends a call as it is, and keeps track of what is known about its results."""
        self.calls.append(call)
        is_zeroed = call.results and masks.gives_zero_padding(call, self.zeroed)
        changed = call.operands() if call.name == "set_requires_grad" else call.writes
        if stale := {value.memory for value in changed}:
            self._forget(stale)
        if is_zeroed:
            self.zeroed.add(call.results[0])
        if call.name in _RESHAPES or _takes_a_row(call):
            self._views |= dict.fromkeys(call.results, call)

    def _forget(self, stale: set[int]) -> None:
        """Drops what was known about these memories, which have been written."""

        def holds(call: Call) -> bool:
            return all(value.memory not in stale for value in (*call.operands(), *call.results))

        self.zeroed = {value for value in self.zeroed if value.memory not in stale}
        self._shared = {key: call for key, call in self._shared.items() if holds(call)}
        self._views = {key: call for key, call in self._views.items() if holds(call)}

    def like(
        self, value: Value, shape: Shape | None = None, dtype: torch.dtype | None = None
    ) -> Value:
        """Returns a new value with memory of its own, and otherwise like `value`."""
        shape = value.shape if shape is None else shape
        changed = dataclasses.replace(value, shape=shape, dtype=dtype or value.dtype)
        changed.requires_grad &= changed.dtype.is_floating_point
        return self.trace.new_value(changed)

    def integers(self, *shape: Size) -> Value:
        """Returns a new int64 value."""
        return self.trace.new_value(Value(-1, shape, torch.int64, self.trace.device, False, -1))

    def call(self, result: Value, function: Function, *args: object) -> Value:
        """Appends a call of our own that gives `result`, which is a new value."""
        self.append(self._own_call(function, args, result))
        return result

    def shared(self, result: Value, function: Function, *args: object) -> Value:
        """Appends a call of our own, or reuses an equal one. Nothing may write to the result."""
        call = self._own_call(function, args, result)
        key = repr((call._replace(results=()), result.dtype.is_floating_point and self.modes.grad))
        if key not in self._shared:
            self.append(call)
            self._shared[key] = call
            self.pure.add(call.name)
        return self._shared[key].results[0]

    def _own_call(self, function: Function, args: tuple[object, ...], result: Value) -> Call:
        name = function.__name__.strip("_")
        return Call(name, function, args, {}, (result,), (), self.modes, self.line)

    def scalar(self, number: float, dtype: torch.dtype) -> Value:
        """Returns a constant on the device, which is made now and not in the recording."""
        if (key := (repr(number), dtype)) not in self._scalars:
            self._scalars[key] = value = self.like(self.integers(), dtype=dtype)
            with torch.inference_mode(False):
                self.constants[value] = torch.full((), number, dtype=dtype, device=value.device)
        return self._scalars[key]

    def wants_gradient(self, value: object) -> bool:
        """Tells whether the call that is being padded may send `value` a gradient."""
        if not (isinstance(value, Value) and self.modes.grad):
            return False
        return value.requires_grad or value.memory in self._toggled

    def count(self, size: Size) -> Value | int:
        """Returns the number of live entries: a tensor, unless the size is fixed."""
        if isinstance(size, Selected):
            return self.selected_counts[size]
        if isinstance(size, Joined):
            if (found := terms_of(size)).keys() <= {None}:
                return found.get(None, 0)
            terms = [(self.count(dim or 1), copies) for dim, copies in found.items()]
            return self.shared(self.integers(), _total, terms)
        if isinstance(size, Dim) and size not in self.counts:
            self.counts[size] = self.integers()
        return self.counts[size] if isinstance(size, Dim) else size

    def require(self, call: Call, size: Size, least: int, eager_raises: bool = True) -> None:
        """Keeps `call` from being replayed with fewer than `least` live entries along `size`."""
        if not isinstance(size, Dim) or least <= least_count(size):
            return
        if is_host_dim(size):
            self.least[size] = max(self.least.get(size, 0), least)
        elif is_known_to_the_host(size):
            self.require_order(call, least, size)
        elif eager_raises:
            self.check(call, torch.ge, self.count(size), least, f"needs at least {least} rows")
        else:
            raise call.graph_break("depends on how many rows a mask selects")

    def require_order(self, call: Call, small: Size, large: Size) -> None:
        """Keeps `call` from being replayed if `small` exceeds `large`. The host knows both."""
        guard = Guard(Formula(operator.le, (small, large)), True, call.line)
        self.trace.size_guards.setdefault(f"{terms_of(large, less=small)} >= 0", guard)

    def check(self, call: Call, compare: Function, a: object, b: object, problem: str) -> None:
        """Asserts on the device, for what raises in an eager call."""
        holds = self.shared(self.like(self.integers(), dtype=torch.bool), compare, a, b)
        message = f"{call.line.file}:{call.line.number}: `{call.name}` {problem}"
        self.append(call.becomes(_torch.assert_on_device, holds, message)._replace(results=()))

    def positions(self, size: Size) -> Value:
        """Returns the numbers from 0 up to the capacity of `size`."""
        return self.shared(self.integers(size), _positions, size, self.trace.device)

    def is_padding(self, size: Size) -> Value:
        """Returns a boolean vector that is true for the padding along `size`."""
        result = self.like(self.integers(size), dtype=torch.bool)
        return self.shared(result, _is_padding, self.positions(size), self.count(size))

    def filled(self, value: Value, fill: float, axes: Iterable[int] | None = None) -> Value:
        """Returns `value` with `fill` for its padding along `axes`, by default along all."""
        axes = value.padded_axes() if axes is None else [*axes]
        if fill == 0 and value in self.zeroed:
            return value
        for axis in axes:
            scalars = self.scalar(fill, value.dtype), self.scalar(0, value.dtype)
            where = self.is_padding(value.shape[axis]), axis
            value = self.shared(self.like(value), masks.fill_padding, value, *where, *scalars)
        if fill == 0 and axes and axes == value.padded_axes():
            self.zeroed.add(value)
        return value

    def filled_with_the_first(self, value: Value, axis: int) -> Value:
        """Returns `value` with copies of its first entry for the padding along `axis`, if any."""
        if not isinstance(size := value.shape[axis], Dim):
            return value
        where, zero = (self.is_padding(size), axis % len(value.shape)), self.scalar(0, value.dtype)
        return self.shared(self.like(value), masks.fill_with_the_first, value, *where, zero)

    def masking_gradients(self, call: Call) -> None:
        """Appends `call`, whose backward pass then gets zeros for the padding of its gradients."""
        chains = [self._aliases_to_mask(result) for result in call.results]
        self.append(call._replace(results=tuple(values[0] for values in chains)))
        memories = {value.memory for value in call.operands()}
        for values in chains:
            for axis, x, result in zip(values[0].padded_axes(), values, values[1:], strict=False):
                where, zero = (self.is_padding(x.shape[axis]), axis), self.scalar(0, x.dtype)
                self.call(result, masks.mask_gradient, x, *where, zero, x.memory in memories)

    def _aliases_to_mask(self, result: Value) -> list[Value]:
        """Returns aliases of `result`, one to go into the mask of each padded axis, and itself."""
        aliases = [self.like(result) for _ in result.padded_axes() if self.wants_gradient(result)]
        for alias in aliases:
            alias.memory = result.memory
        return [*aliases, result]

    def broadcast(self, value: Value, shape: Shape) -> Value:
        """Expands `value` over the padded axes of `shape`, so that its gradient leaves them out."""
        own = (1,) * (len(shape) - len(value.shape)) + value.shape
        pairs = zip(own, shape, strict=False)
        wanted = tuple(size if isinstance(size, Dim) else mine for mine, size in pairs)
        if wanted == own or not self.wants_gradient(value):
            return value
        expanded = self.like(value, wanted)
        expanded.requires_grad, expanded.memory = True, value.memory
        is_a_bias = len(wanted) == 2 and value.shape == wanted[1:] and value.dtype in FLOATS
        expand = biases.expand if is_a_bias else Tensor.expand
        self.masking_gradients(self._own_call(expand, (value, wanted), expanded))
        return expanded

    def view_of(self, value: Value) -> Call | None:
        """Returns the view that made `value`, if it has the same padded axes as its operand."""
        call = self._views.get(value)
        if call is None or _dims(call.tensor().shape) != _dims(value.shape):
            return None
        return call if call.tensor().dtype is value.dtype else None


def _takes_a_row(call: Call) -> bool:
    """Tells whether the call takes the sources or the targets out of edges."""
    if call.name not in ("getitem", "unbind") or call.tensor().shape[:1] != (2,):
        return False
    return call.args[1] in ((0,), (1,)) if call.name == "getitem" else call.get(1, "dim", 0) == 0


def _dims(shape: Sequence[Size]) -> list[Dim]:
    return [size for size in shape if isinstance(size, Dim)]


def _total(terms: list[tuple[Tensor | int, int]]) -> Tensor | int:
    first, *others = (count if copies == 1 else count * copies for count, copies in terms)
    return sum(others, first)


def _positions(capacity: int, device: torch.device) -> Tensor:
    return torch.arange(capacity, device=device)


def _is_padding(positions: Tensor, count: Tensor) -> Tensor:
    return positions >= count
