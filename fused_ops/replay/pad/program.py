"""A trace, fused and padded: calls that serve every batch up to a size, with no user's Python."""

import contextlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops.replay.fuse import constants
from fused_ops.replay.fuse.patterns import fuse
from fused_ops.replay.observe.names import DROPPABLE
from fused_ops.replay.pad import index_rules, rules
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.record import optimizers
from fused_ops.replay.trace import (
    Call,
    Dim,
    GraphBreak,
    Modes,
    Trace,
    Value,
    dims_in,
    evaluate,
    map_leaves,
    substitute,
    tensors_in,
    values_in,
)

Sizes = Mapping[Dim, int]
_LEAST = 2  # torch treats sizes of 0 and 1 apart: they broadcast, and batch norm refuses them


class Program:
    def __init__(self, trace: Trace) -> None:
        """Of a trace that has its dims. Raises `GraphBreak`."""
        self.trace, self.is_step = trace, trace.is_step()
        self.results = values_in(_torch.pytree.tree_leaves(trace.result))
        self.is_differentiable = not self.is_step and any(it.requires_grad for it in self.results)
        self._constants: dict[Value, Tensor] = {}
        calls = self._without_dead(fuse(trace))
        padder = self._pad([*constants.fold(calls, trace, self._constants)])
        self.calls, self.counts = self._without_dead(padder.calls), padder.counts
        self._check_effects()

        used = {*self.results, *(it for call in self.calls for it in call.operands())}
        self.inputs = [it for it in trace.inputs if it in used]
        self.state = {value: it for value, it in trace.state.items() if value in used}
        memories = {it.memory for call in self.calls for it in call.writes}
        self.written = [it for it in self.state if it.memory in memories]
        toggled = {it.args[0] for it in self.calls if it.name == "set_requires_grad"}
        # Those whose gradients it may find, or leave.
        self.parameters = {
            value: it
            for value, it in trace.state.items()
            if self.is_step
            and (
                value.requires_grad
                or value in trace.had_grad
                or value in toggled
                or isinstance(it, torch.nn.Parameter)
            )
        }
        self.steps = [
            it.function for it in self.calls if isinstance(it.function, optimizers.FusedStep)
        ]
        found = dims_in(
            [[*self.counts], [it.shape for it in used], [it.given() for it in self.calls]]
        )
        dims = sorted(set(found), key=lambda it: it.index)
        # The dims that are padded, each with the fewest live entries that it may have.
        self.dims = {it: max(_LEAST, padder.least.get(it, 0)) for it in dims}

    def _without_dead(self, calls: Sequence[Call]) -> list[Call]:
        """A call that writes is dead only if nothing reads that memory again."""
        needed, kept = set(self.results), []
        grads = (it for call in calls if call.name == "grad" for it in call.results)
        read = {it.memory for it in (*needed, *self.trace.state, *self.trace.inputs, *grads)}
        for call in reversed(calls):
            is_felt = needed.intersection(call.results) or any(
                it.memory in read for it in call.writes
            )
            if is_felt or call.name not in DROPPABLE:
                kept.append(call)
                needed.update(operands := call.operands())
                read.update(it.memory for it in operands)
        return kept[::-1]

    def _pad(self, calls: Sequence[Call]) -> Padder:
        padder, with_ids = Padder(self.trace), any(map(index_rules.needs_ids, calls))
        # What lies beyond the live entries of an input is left from earlier batches, NaN and all.
        used = {it for call in calls for it in call.operands()}
        floats = (it for it in self.trace.inputs if it.dtype.is_floating_point and it in used)
        cleaned = {it: padder.filled(it, 0) for it in floats}
        for call in (substitute(it, cleaned) for it in calls):
            padder.modes, padder.line = call.modes, call.line
            if call.name in index_rules.AGGREGATIONS:
                call = index_rules.share_sorts(padder, call, with_ids)
            elif call.name not in index_rules.SORTS:
                call = rules.apply(padder, call)
            padder.append(call)
        return padder

    def _check_effects(self) -> None:
        trace = self.trace
        inputs, state = ({it.memory for it in each} for each in (trace.inputs, trace.state))
        for call in self.calls:
            written = {it.memory for it in call.writes}
            if written & inputs:
                raise call.graph_break("writes to an argument", "write to a clone")
            if call.name == "set_data":
                raise call.graph_break("replaces a tensor's storage", "use `copy_`")
            # A backward pass may have to repeat the forward one, which must then find the same.
            if written & state and self.is_differentiable and "batch_norm" not in call.name:
                raise call.graph_break(
                    "writes to the model's state", "capture the whole step instead"
                )
            if call.name in index_rules.SORTS and any(map(Value.padded_axes, call.results)):
                raise call.graph_break("makes a Graph whose size varies", "make it before the call")
        if any(it.device != trace.device for it in self.results):
            raise GraphBreak("it returns a tensor on the host", "make that outside the call")
        if any(it.requires_grad != value.requires_grad for value, it in trace.state.items()):
            raise GraphBreak("it leaves a tensor's requires_grad changed", "change that outside")
        if self.is_step and self._returns_a_graph():
            cause = "it deals with gradients, and also returns a tensor that may need its own"
            raise GraphBreak(cause, "detach that tensor, or capture the model instead")
        reaches_out = any(it.requires_grad for it in trace.inputs) or not all(
            it.is_leaf for it in trace.state.values()
        )
        if self.is_step and reaches_out:
            cause = "its backward pass reaches an argument, or a tensor that was computed outside"
            raise GraphBreak(cause, "detach that tensor")

    def _returns_a_graph(self) -> bool:
        """A result that a backward pass has been through has none, so it may come detached."""
        spent: set[Value] = set()
        for call in reversed(self.calls):
            if call.name == "backward" and not any(
                map(call.kwargs.get, ("retain_graph", "create_graph"))
            ):
                spent.update(values_in(call.args[0]))
            elif spent.intersection(call.results):
                spent.update(call.operands())
        return any(it.requires_grad and it not in spent for it in self.results)

    def reads_grad_of(self, parameter: Value) -> bool:
        """Whether the gradient that it has before the call may matter."""
        for call in self.calls:
            if call.name in ("grad", "set_grad") and call.args[0] is parameter:
                return call.name == "grad"
            if call.name in ("backward", "optimizer"):
                break
        return True

    def run(self, given: dict[Value, Tensor], capacities: Sizes) -> list[Tensor]:
        """`given` holds the padded inputs, the counts and the state. Returns the padded results."""
        tensors = self._constants | given
        touched = [{*call.results, *call.operands()} for call in self.calls]
        last_uses = {it: at for at, values in enumerate(touched) for it in values}
        for at, call in enumerate(self.calls):
            self._run_call(call, tensors, capacities)
            for value in touched[at]:
                if last_uses[value] == at and value not in self.results:
                    del tensors[value]
        return [tensors[it] for it in self.results]

    def _run_call(self, call: Call, tensors: dict[Value, Tensor], capacities: Sizes) -> None:
        def look_up(term: Dim | Value) -> object:
            return capacities[term] if isinstance(term, Dim) else tensors[term]

        args, kwargs = map_leaves(call.given(), lambda it: evaluate(it, look_up))
        try:
            with _under(call.modes, self.trace.device):
                made = tensors_in(call.function(*args, **kwargs))
        except Exception as error:
            raise call.graph_break(f"could not be recorded ({first_line(error)})") from error
        if len(made) < len(call.results):
            raise call.graph_break("gives no tensor when it is recorded")
        for value, tensor in zip(call.results, made, strict=False):
            tensors[value], was_observed = tensor, value.index < len(self.trace.shapes)
            expected = value.dtype, value.device, padded_shape(value, capacities)
            if was_observed and (tensor.dtype, tensor.device, tensor.shape) != expected:
                raise call.graph_break("gives another kind of tensor when it is padded")


def padded_shape(value: Value, sizes: Sizes) -> tuple[int, ...]:
    return tuple(sizes[it] if isinstance(it, Dim) else it for it in value.shape)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _under(modes: Modes, device: torch.device) -> contextlib.ExitStack:
    """Autocast's cache would keep casts of weights that a replay goes on to change."""
    stack, casts = contextlib.ExitStack(), modes.autocast is not None
    stack.enter_context(torch.set_grad_enabled(modes.grad))
    stack.enter_context(torch.autocast(device.type, modes.autocast, casts, cache_enabled=False))
    return stack
