"""Runs the user's code as it is, on the real batch, and writes down each torch function."""

import enum
import inspect
import math
import numbers
import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fused_ops import _torch
from fused_ops._torch import capturing
from fused_ops.ops.gin_aggregate import GinAggregate
from fused_ops.pyg.lazy import Lazy
from fused_ops.replay.guard.arguments import PLAIN
from fused_ops.replay.guard.watch import is_users
from fused_ops.replay.observe import names
from fused_ops.replay.observe.sizes import Ledger, plain, size_of, term
from fused_ops.replay.trace import (
    OUTSIDE,
    Call,
    Fact,
    Formula,
    Function,
    GraphBreak,
    Line,
    Modes,
    Trace,
    Value,
    map_leaves,
    tensors_in,
    values_in,
)

_LITERALS = *PLAIN, numbers.Number, enum.Enum, torch.layout, torch.memory_format, type(...)


def users_line() -> Line:
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and not is_users(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


def _is_sized_by_data(call: Call) -> bool:
    if call.name in ("getitem", "setitem"):
        is_masked = any(it.dtype in (torch.bool, torch.uint8) for it in values_in(call.args[1]))
        is_fill = call.name == "setitem" and isinstance(call.args[2], (int, float))
        is_fill &= isinstance(call.args[1], Value)
        return is_masked and not is_fill
    if call.name == "where":
        return len(call.args) + len(call.kwargs) == 1
    return call.name in names.SIZED_BY_DATA


class Observer(TorchFunctionMode):
    """It never gets in the code's way: after the first `obstacle` it only lets calls through."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.trace, self.is_paused = Trace(device), False
        self.obstacle: GraphBreak | None = None
        self._settings = capturing.settings(device)[2]
        self.ledger = Ledger(self._note_size)
        self._known: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        # How to compute a value again from the arguments alone, for those where that is cheap.
        self._recipes: dict[Value, object] = {}

    def refuse(self, cause: str, remedy: str) -> None:
        self.obstacle = self.obstacle or GraphBreak(cause, remedy, users_line())

    def alias(self, tensor: Tensor) -> Tensor:
        """Makes the next input."""
        with capturing.no_function_modes():
            alias = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()
            value = self._add(alias)
        self._recipes[value] = value
        self.trace.inputs.append(value)
        return alias

    def value_of(self, tensor: Tensor) -> Value:
        reference, value = self._known.get(id(tensor), (lambda: None, None))
        if value is not None and reference() is tensor:
            if value not in self.trace.state:  # a write to a part of it may have changed this
                value.requires_grad |= tensor.requires_grad
            return value
        if not _torch.is_ordinary(tensor) or tensor.layout is not torch.strided:
            kind = type(tensor).__name__ if tensor.layout is torch.strided else tensor.layout
            self.refuse(f"it uses a {kind}", "use plain dense tensors")
        value = self._add(tensor)
        self.trace.state[value] = tensor
        if tensor.is_leaf and tensor.grad is not None:
            self.trace.had_grad.add(value)
        return value

    def describe(self, leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return self.value_of(leaf)
        if not isinstance(leaf, _LITERALS):
            self.refuse(f"a {type(leaf).__name__} goes into torch or is returned", "use a tensor")
        return term(leaf)

    def __torch_function__(
        self,
        function: Function,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if Lazy in types and capturing.subclasses_take_functions():
            return NotImplemented  # it takes over, and we see whatever it computes
        name = names.name_of(function)
        if self.is_paused or self.obstacle or name in names.QUERIES:
            return function(*args, **kwargs)
        if name == "fused_ops::gin_aggregate":  # a composite, whose parts have the rules
            with self:
                return GinAggregate(*args, **kwargs).decompose()  # type: ignore[arg-type]
        tensors = tensors_in((args, kwargs))
        if name == "make_wrapper_subclass" or any(type(it) is Lazy for it in tensors):
            return function(*args, **kwargs)
        operands = [*map(self.value_of, tensors)]
        try:
            self.is_paused = True  # for those who follow Python: what runs in there is torch's
            result = function(*args, **kwargs)
        finally:
            self.is_paused = False
        if self.obstacle:
            return result
        if name in names.SIZES:
            return self._sized(name, operands[0], result, (*args[1:], *kwargs.values()))

        if (made := tensors_in(result)) or (tensors and result is None):
            given = map_leaves((tuple(args), dict(kwargs)), self.describe)
            writes = tuple(values_in(names.written(name, function, *given)))
            if writes or name not in names.CONVERSIONS or all(result is not it for it in tensors):
                results = tuple(self._add(it, tensors, operands) for it in made)
                self.append(
                    Call(name, function, *given, results, writes, self.modes(), users_line())
                )
        elif tensors:
            self._note_read(name, operands[0], result)
        return result

    def modes(self) -> Modes:
        grad, autocast, rest = capturing.settings(self.trace.device)
        if rest != self._settings:
            self.refuse("it changes one of torch's settings", OUTSIDE)
        return Modes(grad, autocast)

    def append(self, call: Call) -> None:
        self.trace.calls.append(call)
        if _is_sized_by_data(call):
            cause = f"`{call.name}` waits to learn how many entries it picks"
            self.refuse(cause, "use `torch.where(mask, a, b)`, or capture the model alone")
        if call.name.startswith("torch.distributed"):
            self.refuse("it talks to other processes", "capture the model instead")
        if call.writes:
            written = {it.memory for it in call.writes}
            self._recipes = {k: it for k, it in self._recipes.items() if k.memory not in written}
        elif call.name in names.CHEAP and not call.kwargs and len(call.results) == 1:
            operands = tuple(self._recipes.get(it) if type(it) is Value else it for it in call.args)
            if all(type(new) is int or new in self._recipes.values() for new in operands):
                self._recipes[call.results[0]] = Formula(call.function, operands)

    def _add(
        self, tensor: Tensor, sources: Sequence[Tensor] = (), operands: Sequence[Value] = ()
    ) -> Value:
        index, shape = len(self.trace.values), tuple(tensor.shape)
        pairs = zip(sources, operands, strict=True)
        memory = next(
            (it.memory for source, it in pairs if capturing.is_alias(tensor, source)), index
        )
        value = Value(index, shape, tensor.dtype, tensor.device, tensor.requires_grad, memory)
        self.trace.values.append(value)
        self.trace.shapes.append(shape)
        if tensor.layout is not torch.strided:
            self.refuse(f"it uses a {tensor.layout}", "use plain dense tensors")
        # State keeps its one value, whatever is written to it.
        if not any(
            it is tensor and known in self.trace.state
            for it, known in zip(sources, operands, strict=True)
        ):
            self._known[id(tensor)] = weakref.ref(tensor), value
        return value

    def _sized(self, name: str, value: Value, result: object, axis: tuple[object, ...]) -> object:
        if value in self.trace.state:
            return result
        shape = [
            self.ledger.size(size, Formula(size_of, (value, at)))
            for at, size in enumerate(self.trace.shapes[value.index])
        ]
        if name == "len":  # Python keeps nothing but the number
            return int(shape[0])
        if name in ("numel", "nelement"):
            return math.prod(shape)
        return torch.Size(shape) if isinstance(result, tuple) else shape[int(plain(axis[0]))]  # type: ignore[call-overload]

    def _note_size(self, formula: Formula, outcome: object) -> None:
        self.trace.size_facts.setdefault(repr(formula), Fact(formula, outcome, users_line()))

    def _note_read(self, name: str, value: Value, result: object) -> None:
        if name not in names.READS:
            self.refuse(f"`{name}` takes a tensor out of torch's sight", OUTSIDE)
        elif value not in self._recipes:
            self.refuse(f"`{name}` waits for a result", "return the tensor, and read it outside")
        else:
            formula = Formula(Tensor.item, (self._recipes[value],))
            self.trace.data_facts.setdefault(repr(formula), Fact(formula, result, users_line()))
