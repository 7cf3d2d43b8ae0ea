"""Writes down each torch function of a dry run, which works on copies of all tensors."""

import enum
import inspect
import math
import numbers
import operator
import types
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._torch import capturing
from fused_ops.ops.gin_aggregate import GinAggregate
from fused_ops.pyg.lazy import Lazy
from fused_ops.replay.guard.arguments import Unreadable
from fused_ops.replay.guard.reach import Reach
from fused_ops.replay.guard.trusted import TENSOR_TYPE
from fused_ops.replay.observe import names
from fused_ops.replay.observe.lines import module_of, users_line
from fused_ops.replay.observe.modes import Keywords, Mode
from fused_ops.replay.observe.recipes import Recipes
from fused_ops.replay.observe.shapes import Shapes
from fused_ops.replay.observe.sizes import SymbolicSizes, is_symbolic, plain, stop, term_of
from fused_ops.replay.observe.stop import Stop
from fused_ops.replay.trace import (
    OUTSIDE,
    Call,
    Dim,
    Formula,
    Function,
    GraphBreak,
    Guard,
    Modes,
    Trace,
    Value,
    first_line,
    map_leaves,
    tensors_in,
    values_in,
)

LITERALS = (
    *(type(None), type(...), str, range, numbers.Number, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, TENSOR_TYPE),
)


class Tracer(Mode):
    """The torch function mode that builds a `Trace`. It is `LineTracer` that follows the Python."""

    is_tracing = True

    def __init__(self, device: torch.device, reach: Reach) -> None:
        super().__init__()
        self.trace, self._reach = Trace(device), reach
        self.sizes, self.recipes = SymbolicSizes(self.trace), Recipes()
        self.shapes = Shapes(self.sizes, self.recipes)
        self.views: dict[Value, Call] = {}  # each view, with the call that made it
        # The arguments on entry to a function of PyG's that rebinds them.
        self.entered_with: Keywords = {}
        # The key of the guard that the last read of a number added, or None if it existed already.
        self.last_read: str | None = None
        self._settings = capturing.settings(device)[2]
        self._known: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._copies: dict[Value, Tensor] = {}  # of inputs and state
        self._memories: dict[int, int] = {}  # of state, by address

    def add_input(self, tensor: Tensor, shape: Sequence[int | Dim]) -> Tensor:
        """Returns the copy that stands for an argument."""
        copy = _copy_of(tensor)
        vars(copy).update({name: Unreadable(name, held) for name, held in vars(tensor).items()})
        value = self._add(copy)
        value.shape, self._copies[value] = tuple(shape), copy
        self.recipes.add_given(value)
        self.trace.inputs.append(value)
        return copy

    def forget(self) -> None:
        """Drops the weak references to the user's tensors, which `swap_tensors` would refuse."""
        self._known.clear()

    def copy_of(self, value: Value) -> Tensor:
        return self._copies[value]

    def value_of(self, tensor: Tensor) -> Value:
        """Returns the tensor's value in the trace. A tensor not seen before joins the state."""
        reference, value = self._known.get(id(tensor), (lambda: None, None))
        if value is None or reference() is not tensor:
            return self._add_state(tensor)
        if value not in self.trace.state:  # a write to a part of it may have changed this
            value.requires_grad |= tensor.requires_grad
        return value

    def describe(self, leaf: object) -> object:
        """Returns what stands for an argument of a torch function in the trace."""
        if type(leaf) is Unreadable:
            Unreadable.stop(leaf)
        if isinstance(leaf, Tensor):
            return self.value_of(leaf)
        if not isinstance(leaf, LITERALS):
            stop(f"a {type(leaf).__name__} goes into torch or is returned", "use a tensor")
        return term_of(leaf)

    def modes(self) -> Modes:
        grad, autocast, rest = capturing.settings(self.trace.device)
        if rest != self._settings:
            stop("it changes one of torch's settings", OUTSIDE)
        return Modes(grad, autocast)

    def call(
        self, function: Function, kinds: Sequence[type], args: Sequence[object], kwargs: Keywords
    ) -> object:
        if Lazy in kinds and capturing.subclasses_take_functions():
            return NotImplemented  # it takes over, and we see whatever it computes
        name = names.name_of(function)
        if name == "fused_ops::gin_aggregate":  # a composite, whose parts have the rules
            with self:
                return GinAggregate(*args, **kwargs).decompose()  # type: ignore[arg-type]
        if name.startswith("profiler::"):
            return function(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        if (
            function is _torch.tensor_without_data
            or name == "make_wrapper_subclass"
            or any(type(each) is Lazy for each in tensors)
        ):
            return self._call_lazy(name, function, args, kwargs)
        if name in names.QUERIES or (name in names.OUR_QUERIES and _is_asked_by_us()):
            return self._run(function, args, kwargs)
        if name in names.SIZES:
            shape = self.value_of(tensors[0]).shape
            return self._query_size(name, shape, tensors[0], [*args[1:], *kwargs.values()])
        if "." in name.removeprefix("autograd.") or (
            "::" in name and not capturing.is_pure_operator(name)
        ):
            stop(f"it calls `{name}`, which may do anything", OUTSIDE)
        try:
            return self._trace(name, function, args, kwargs)
        except GraphBreak as graph_break:
            raise Stop(graph_break) from None

    def _trace(
        self, name: str, function: Function, args: Sequence[object], kwargs: Keywords
    ) -> object:
        """Runs a torch function on the copies, and appends it to the trace."""
        given = map_leaves((tuple(args), dict(kwargs)), self.describe)
        call = Call(name, function, *given, (), (), self.modes(), users_line())
        if name in names.OUR_QUERIES:
            stop(f"it reads a tensor's `{name}`", OUTSIDE)
        operands, tensors = call.operands(), [*map(self._concrete, tensors_in((args, kwargs)))]
        versions = [*map(_torch.version, tensors)]  # type: ignore[arg-type]
        try:
            result = self._run(function, args, kwargs)
        except Exception as error:  # the user's code must catch it, since the real call returned
            stop(f"`{name}` raises an error ({first_line(error)})", "test for that with `if`")
        made = tensors_in(result)
        if not made and not (tensors and result is None):
            return self._read(name, operands[0], result) if tensors else result

        writes = values_in(names.written(name, function, *given))
        known = {value.memory for value in writes}
        for value, tensor, version in zip(operands, tensors, versions, strict=True):
            if _torch.version(tensor) != version and value.memory not in known:  # type: ignore[arg-type]
                writes.append(value)
        if not writes and name in names.CONVERSIONS and any(result is each for each in tensors):
            return self._original(result)
        results = tuple(self._add(each, tensors, operands) for each in made)
        call = self.shapes.simplified(call._replace(results=results, writes=tuple(writes)), made)
        self.shapes.infer(call, made)
        self.shapes.append(call)
        if not writes:
            self.views.update({each: call for each in results if each.memory != each.index})
        return self._original(result) if len(made) == 1 and result is made[0] else result

    def _run(self, function: Function, args: Sequence[object], kwargs: Keywords) -> object:
        args, kwargs = map_leaves((tuple(args), dict(kwargs)), self._concrete)
        return function(*args, **kwargs)

    def _concrete(self, leaf: object) -> object:
        """Returns our copy for a tensor that has one, and a plain number for a symbolic size."""
        if isinstance(leaf, Tensor) and type(leaf) is not Lazy:
            return self._copies.get(self.value_of(leaf), leaf)
        return plain(leaf)

    def _original(self, result: object) -> object:
        """Returns the user's tensor in the place of our copy of it.

        `self.total += x` stores what `+=` returns, so that must not be our copy.
        """
        state = self.trace.state.items()
        return next((tensor for value, tensor in state if self._copies[value] is result), result)

    def _call_lazy(
        self, name: str, function: Function, args: Sequence[object], kwargs: Keywords
    ) -> object:
        """Makes a call on a lazy message, which has no values but only a shape."""
        if name in names.SIZES and "traced_shape" in vars(args[0]):
            shape = vars(args[0])["traced_shape"]
            return self._query_size(name, shape, args[0], [*args[1:], *kwargs.values()])  # type: ignore[arg-type]
        result = function(*map_leaves(tuple(args), plain), **kwargs)
        if function is _torch.tensor_without_data:
            vars(result)["traced_shape"] = tuple(map(term_of, args[1]))  # type: ignore[call-overload]
        return result

    def _add_state(self, tensor: Tensor) -> Value:
        if not _torch.is_ordinary(tensor) or tensor.layout is not torch.strided or tensor.is_nested:
            kind = type(tensor).__name__ if tensor.layout is torch.strided else tensor.layout
            stop(f"it uses a {kind}", "use plain dense tensors")
        if id(tensor) not in self._reach.objects:
            stop(
                "it uses a tensor that was not made by torch's functions", "pass it as an argument"
            )
        value = self._add(copy := _copy_of(tensor))
        self._known[id(tensor)] = weakref.ref(tensor), value
        self.trace.state[value], self._copies[value] = tensor, copy
        address = tensor.untyped_storage().data_ptr()
        value.memory = self._memories.setdefault(address, value.index) if address else value.index
        if not any(
            each.memory == value.memory for call in self.trace.calls for each in call.writes
        ):
            self.recipes.add_given(value)
        if tensor.is_leaf and tensor.grad is not None and tensor.grad.layout is not torch.strided:
            stop("a gradient is sparse", "pass `sparse=False`")
        if id(tensor) in self._reach.had_grad:  # the next call is likelier to start as this one did
            copy.grad = torch.zeros_like(copy) if tensor.grad is None else _copy_of(tensor.grad)
            self.trace.had_grad.add(value)
        return value

    def _add(
        self, tensor: Tensor, sources: Sequence[object] = (), operands: Sequence[Value] = ()
    ) -> Value:
        if tensor.layout is not torch.strided or not _torch.is_ordinary(tensor):
            stop(f"it makes a {tensor.layout} {type(tensor).__name__}", "use plain dense tensors")
        index, shape = len(self.trace.values), tuple(tensor.shape)
        pairs = [*zip(sources, operands, strict=True)]
        aliased = (value.memory for source, value in pairs if capturing.is_alias(tensor, source))
        memory = next(aliased, index)
        value = Value(index, shape, tensor.dtype, tensor.device, tensor.requires_grad, memory)
        self.trace.values.append(value)
        self.trace.shapes.append(shape)
        if not tensor.is_contiguous():
            axes = sorted(range(len(shape)), key=tensor.stride().__getitem__, reverse=True)
            self.trace.dim_orders[value] = tuple(axes)
        # An input or a tensor of the state keeps its one value, whatever is written to it.
        if not any(source is tensor and known in self._copies for source, known in pairs):
            self._known[id(tensor)] = weakref.ref(tensor), value
        return value

    def _query_size(
        self, name: str, terms: Sequence[object], tensor: Tensor, axis: Sequence[object]
    ) -> object:
        """Answers `shape`, `size`, `numel` or `len`, with symbolic sizes where it can."""
        shape = [*map(self.sizes.symbolic, terms, tensor.shape)]
        if name in ("numel", "nelement"):
            return math.prod(shape)
        if name == "len":
            return int(shape[0]) if shape and is_symbolic(shape[0]) else len(tensor)
        return shape[axis[0]] if axis and axis[0] is not None else torch.Size(shape)  # type: ignore[call-overload, arg-type]

    def _read(self, name: str, value: Value, result: object) -> object:
        """Guards a number that is read from a tensor, and returns what stands for it."""
        recipe = self.recipes.of(value) if name in names.READS else None
        module = module_of(frame := _asking_frame())
        if recipe is None and module.startswith("torch_geometric."):
            where = f"`{frame.f_code.co_name}` in {module}"
            stop(f"{where} waits for a result", "use another layer or function in its place")
        if name not in names.READS:
            stop(f"`{name}` takes a tensor out of torch's sight", OUTSIDE)
        if recipe is None and name == "bool":
            stop("it branches on a result", "decide with `torch.where`")
        if recipe is None:
            stop(f"`{name}` waits for a result", "return the tensor, and read it outside")
        if name == "item" and type(result) is int:  # often the last index along a dim
            size = self.shapes.dims.size_after(recipe, result + 1, may_be_new=False)
            last = Formula(operator.sub, (size, 1)) if isinstance(size, Dim) else None
            return self.sizes.symbolic(last, result)
        formula = Formula(getattr(Tensor, "item" if name == "item" else f"__{name}__"), (recipe,))
        self.last_read = self.trace.add_data_guard(Guard(formula, result, users_line()))
        return result


def _copy_of(tensor: Tensor) -> Tensor:
    """Returns a leaf with the same strides, even those of an expanded tensor."""
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    with torch.inference_mode(False), torch.no_grad():
        flat = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,)).clone()
        return flat.as_strided(shape, strides).detach().requires_grad_(tensor.requires_grad)


def _is_asked_by_us() -> bool:
    return module_of(_asking_frame()).startswith(("fused_ops", "torch.optim", "torch.nn"))


def _asking_frame() -> types.FrameType:
    """Returns the frame that has called the torch function."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and module_of(frame).startswith("fused_ops.replay"):
        frame = frame.f_back
    return frame
