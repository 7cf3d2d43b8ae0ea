"""A trace, fused and padded: calls that serve every batch up to a size, with no user's Python."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops._torch import capturing
from fused_ops.replay.fuse import constants
from fused_ops.replay.fuse.biases import gather_centred_biases
from fused_ops.replay.fuse.merge import merge, selections, without_dead
from fused_ops.replay.fuse.patterns import fuse
from fused_ops.replay.pad import rules
from fused_ops.replay.pad.masks import drop_needless_masks
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules import operators
from fused_ops.replay.pad.sizes import LEAST, Counts, capacity, host_dims, padded_shape
from fused_ops.replay.trace import (
    Call,
    Dim,
    Modes,
    Trace,
    Value,
    dims_in,
    evaluate,
    first_line,
    map_leaves,
    tensors_in,
)

_DROPPABLE = rules.PURE | {"grad"}
_PREPARED = rules.PURE | {"positions"}


class Program:
    """The calls that a recording makes, with the inputs, counts and state that they read."""

    def __init__(self, trace: Trace) -> None:
        """Fuses and pads `trace`. Raises `GraphBreak`."""
        self.trace, self.is_step, self.results = trace, trace.is_step(), trace.result
        self.is_differentiable = not self.is_step and any(x.requires_grad for x in self.results)
        self._constants: dict[Value, Tensor] = {}
        self._num_traced_values = len(trace.values)  # the values after these are our own
        calls = [*constants.fold(self._without_dead(fuse(trace)), trace, self._constants)]
        padder, calls = self._pad(self._without_dead([*merge(calls, rules.PURE)]))
        calls = drop_needless_masks(gather_centred_biases(calls, trace), self.results)
        # The preparations depend on the capacities alone, so they run once, before the recording.
        self._preparations, self.calls = constants.split(calls, self._constants, _PREPARED)

        used = {*self.results, *(value for call in calls for value in call.operands())}
        self.inputs = [value for value in trace.inputs if value in used]
        self.counts = {dim: value for dim, value in padder.counts.items() if value in used}
        self.state = {value: tensor for value, tensor in trace.state.items() if value in used}
        memories = {value.memory for call in calls for value in call.writes}
        self.written = [value for value in self.state if value.memory in memories]
        sizes = dims_in([[value.shape for value in used], [call.given() for call in calls]])
        dims = sorted({dim for size in sizes for dim in host_dims(size)}, key=lambda dim: dim.index)
        # The dims that the host chooses capacities for, each with the least count that it may have.
        self.dims = {dim: max(LEAST, padder.least.get(dim, 0)) for dim in dims}

    def prepare(self, capacities: Counts) -> dict[Value, Tensor]:
        """Returns the tensors that are the same in every run at these capacities."""
        tensors = dict(self._constants)
        for call in self._preparations:
            self._run_call(call, tensors, capacities)
        return tensors

    def run(self, given: dict[Value, Tensor], capacities: Counts) -> list[Tensor]:
        """Returns the padded results.

        `given` holds the padded inputs, the counts, the state, and what `prepare` has returned.
        """
        tensors = dict(given)
        touched = [{*call.results, *call.operands()} for call in self.calls]
        last_uses = {value: at for at, values in enumerate(touched) for value in values}
        last_writes = {x.memory: at for at, call in enumerate(self.calls) for x in call.writes}
        for at, call in enumerate(self.calls):
            self._run_call(call, tensors, capacities)
            if any(last_writes.get(value.memory, -1) > at for value in touched[at]):
                self._keep_aliasing(call, tensors)
            for value in touched[at]:
                if last_uses[value] == at and value not in self.results:
                    del tensors[value]
        return [tensors[value] for value in self.results]

    def _without_dead(self, calls: Sequence[Call]) -> list[Call]:
        """Drops dead calls before padding. Selections stay, since their counts may be needed."""
        return without_dead(calls, self.trace, [*self.results, *selections(calls)], _DROPPABLE)

    def _pad(self, calls: Sequence[Call]) -> tuple[Padder, list[Call]]:
        """Applies the rules, and returns the padder with those of its calls that are needed."""
        padder = Padder(self.trace, self._constants)
        padder.checked_edges = operators.checked_edges(calls)
        with_ids = any(map(operators.needs_ids, calls))
        for call in calls:
            padder.modes, padder.line = call.modes, call.line
            if call.name in operators.AGGREGATIONS:
                operators.aggregate(padder, call, with_ids)
            elif call.name in operators.SORTS:  # dead once each aggregation has its padded sort
                padder.append(call)
            else:
                rules.apply(padder, call)
        calls = without_dead(padder.calls, self.trace, self.results, _DROPPABLE | padder.pure)
        for call in calls:
            if call.name in operators.SORTS and any(map(Value.padded_axes, call.results)):
                raise call.graph_break("makes a Graph whose size varies")
        return padder, calls

    def _run_call(self, call: Call, tensors: dict[Value, Tensor], capacities: Counts) -> None:
        """Makes a call, checks its results against the trace, and adds them to `tensors`."""

        def look_up(term: Dim | Value) -> object:
            return capacity(term, capacities) if isinstance(term, Dim) else tensors[term]

        args, kwargs = map_leaves(call.given(), lambda term: evaluate(term, look_up))
        try:
            with _under(call.modes, self.trace.device):
                made = tensors_in(call.function(*args, **kwargs))
        except Exception as error:
            raise call.graph_break(f"could not be recorded ({first_line(error)})") from error
        if len(made) < len(call.results):
            raise call.graph_break("gives no tensor when it is recorded")
        for value, tensor in zip(call.results, made, strict=False):
            tensors[value], found = tensor, (tensor.dtype, tensor.device, tensor.shape)
            is_traced = value.index < self._num_traced_values
            if is_traced and found != (value.dtype, value.device, padded_shape(value, capacities)):
                raise call.graph_break("gives another kind of tensor when it is padded")

    def _keep_aliasing(self, call: Call, tensors: dict[Value, Tensor]) -> None:
        """Makes each result share memory with just the operands that it did when it was traced.

        Whether `contiguous` or `reshape` copies depends on strides, and a recording's may differ.
        """
        operands = call.operands()
        for result in call.results:
            was_view = any(value.memory == result.memory for value in operands)
            is_view = any(capturing.is_alias(tensors[result], tensors[x]) for x in operands)
            if is_view and not was_view:
                with _under(call.modes, self.trace.device):
                    tensors[result] = tensors[result].clone()
            elif was_view and not is_view:
                raise call.graph_break("gives a view that is written, but a copy when it is padded")


def _under(modes: Modes, device: torch.device) -> contextlib.ExitStack:
    """Enters `modes`. Autocast's cache would keep casts of weights that a replay changes."""
    stack, casts = contextlib.ExitStack(), modes.autocast is not None
    stack.enter_context(torch.set_grad_enabled(modes.grad))
    stack.enter_context(torch.autocast(device.type, modes.autocast, casts, cache_enabled=False))
    return stack
