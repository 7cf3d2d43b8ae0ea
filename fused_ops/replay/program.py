"""A trace, fused and padded: calls that serve every batch up to a size, without the user's Python."""

import contextlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops.replay import index_rules, names, optimizers, rules
from fused_ops.replay.fusion import fields, fuse, without_dead_calls
from fused_ops.replay.padding import Padder
from fused_ops.replay.trace import (
    Call,
    Dim,
    Modes,
    Trace,
    Unreplayable,
    Value,
    dims_in,
    evaluate,
    leaves,
    map_leaves,
    values_in,
)
from fused_ops.replay.varying import DERIVED, with_dims

Sizes = Mapping[Dim, int]
_LEAST = 2  # torch treats sizes of 0 and 1 apart: they broadcast, and batch norm refuses them
_FROM_THE_HOST = names.words("tensor as_tensor new_tensor")


class Program:
    def __init__(self, traces: Sequence[Trace]) -> None:
        """Raises `Unreplayable`."""
        self.trace = trace = with_dims(traces)
        self.constants: dict[Value, Tensor] = {}
        calls = without_dead_calls(fuse(trace), trace)
        padder = self._pad([self._off_the_host(it) for it in calls])
        self.calls, self.counts = without_dead_calls(padder.calls, trace), padder.counts

        self.results = values_in(_torch.pytree.tree_leaves(trace.result))
        used = {*self.results, *(it for call in self.calls for it in call.operands())}
        self.inputs = [(place, it) for place, it in enumerate(trace.inputs) if it in used]
        self.state = {value: it for value, it in trace.state.items() if value in used}
        shapes = [it.shape for it in used if it.index < len(trace.shapes)]
        found = {*self.counts, *dims_in([shapes, [(it.args, it.kwargs) for it in self.calls]])}
        self.dims = sorted(found, key=lambda it: it.index)
        self.least = {it: max(_LEAST, padder.least.get(it, 0)) for it in self.dims}
        self.steps = [it.function for it in self.calls if isinstance(it.function, optimizers.Step)]
        self.is_step = trace.is_step()
        self.is_differentiable = not self.is_step and any(it.requires_grad for it in self.results)
        memories = {it.memory for call in self.calls for it in call.writes}
        self.written = [it for it in self.state if it.memory in memories]
        self._check_effects(memories)

    def _off_the_host(self, call: Call) -> Call:
        """What the host makes from plain numbers is made now, once."""
        device, operands = self.trace.device, call.operands()
        on_host = [it for it in (*operands, *call.results) if it.device != device]
        if not on_host and (
            call.name not in _FROM_THE_HOST or (call.name == "as_tensor" and operands)
        ):
            return call
        if any(it.device != device and it not in self.constants for it in operands):
            raise call.refusal(
                f"takes a tensor that is not on {device}", "move it there before the call"
            )
        if call.name != "new_tensor" and any(it not in self.constants for it in operands):
            if any(it.device != device for it in call.results):
                raise call.refusal(
                    "waits for a result", "return the tensor, and move it outside the call"
                )
            return call
        if any(dims_in((call.args, call.kwargs))):
            raise call.refusal(
                "makes a tensor on the host from a size that varies", "use `x.new_ones(n)`"
            )
        if call.name == "new_tensor":
            made = {"dtype": call.results[0].dtype, "device": call.results[0].device}
            call = call._replace(function=torch.tensor, args=(call.get(1, "data"),), kwargs=made)
        args, kwargs = map_leaves(
            (call.args, call.kwargs), lambda it: self.constants[it] if isinstance(it, Value) else it
        )
        made_now = [it for it in leaves(call.function(*args, **kwargs)) if isinstance(it, Tensor)]
        self.constants.update(zip(call.results, made_now, strict=True))
        if any(it.device == device for it in call.results):  # a copy, since it may be written
            kept = self.trace.new_value(call.results[0])
            self.constants[kept] = self.constants.pop(call.results[0])
            return call._replace(name="clone", function=Tensor.clone, args=(kept,), kwargs={})
        return call._replace(
            name="nothing", function=tuple, args=(), kwargs={}, results=(), writes=()
        )

    def _pad(self, calls: Sequence[Call]) -> Padder:
        padder = Padder(self.trace)
        aggregations = [fields(it) for it in calls if it.name in index_rules.AGGREGATIONS]
        with_ids = any(
            it.get(name) is not None for it in aggregations for name in ("weight", "attr")
        )
        # What lies beyond the live entries of an input is left from earlier batches, NaN and all.
        used = {it for call in calls for it in call.operands()}
        floats = [it for it in self.trace.inputs if it.dtype.is_floating_point and it in used]
        cleaned = {it: padder.filled(it, 0) for it in floats}
        for call in calls:
            args, kwargs = map_leaves(
                (call.args, call.kwargs),
                lambda it: cleaned.get(it, it) if isinstance(it, Value) else it,
            )
            call = call._replace(args=args, kwargs=kwargs)
            padder.modes, padder.line = call.modes, call.line
            if call.name in index_rules.AGGREGATIONS:
                call = index_rules.share_sorts(padder, call, with_ids)
            elif call.name in ("fused_ops::sort_edges", "fused_ops::snapshot_edges"):
                pass  # of no more use where anything varies, and dropped then
            elif any(
                dims_in((args, kwargs, [it.shape for it in (*call.operands(), *call.results)]))
            ):
                if any(DERIVED in it.shape for it in (*call.operands(), *call.results)):
                    raise call.refusal("makes a size that varies, and is not that of any argument")
                call = rules.apply(padder, call)
            if call.name != "nothing":
                padder.append(call)
        return padder

    def _check_effects(self, written: set[int]) -> None:
        trace = self.trace
        for call in self.calls:
            targets = {it.memory for it in call.writes}
            if any(it.memory in targets for it in trace.inputs):
                raise call.refusal("writes to an argument", "write to a clone")
            if call.name == "set data":
                raise call.refusal("replaces a tensor's storage", "use `copy_`")
            is_norm = call.name.endswith("batch_norm")
            if (
                self.is_differentiable
                and not is_norm
                and any(it.memory in targets for it in self.state)
            ):
                raise call.refusal("writes to the model's state", "capture the whole step instead")
            if call.name.startswith("fused_ops::s") and any(map(Value.padded_axes, call.results)):
                raise call.refusal(
                    "makes a Graph whose size varies", "pass the edge_index to the layers"
                )
        if any(it.device != trace.device for it in self.results):
            raise Unreplayable(
                "it returns a tensor on the host", "move it outside the captured call"
            )
        if self.is_step and (
            any(it.requires_grad for it in trace.inputs)
            or any(not it.is_leaf for it in self.state.values())
        ):
            cause = "its backward pass reaches an argument, or a tensor that was computed outside"
            raise Unreplayable(cause, "detach that tensor")

    def reads_grad_of(self, parameter: Value) -> bool:
        """Whether the gradient that it has before the call may matter."""
        for call in self.calls:
            if call.name in ("grad", "set grad") and call.args[0] is parameter:
                return call.name == "grad"
            if call.name in ("backward", "optimizer"):
                return True
        return True

    def run(self, given: dict[Value, Tensor], capacities: Sizes) -> list[Tensor]:
        """`given` holds the padded inputs, the counts and the state. Returns the padded results."""
        tensors = self.constants | given
        last_uses = {
            it: at for at, call in enumerate(self.calls) for it in (*call.results, *call.operands())
        }

        def look_up(term: Dim | Value) -> object:
            return capacities[term] if isinstance(term, Dim) else tensors[term]

        for at, call in enumerate(self.calls):
            args, kwargs = map_leaves((call.args, call.kwargs), lambda it: evaluate(it, look_up))
            try:
                with _under(call.modes, self.trace.device):
                    made = [
                        it
                        for it in leaves(call.function(*args, **kwargs))
                        if isinstance(it, Tensor)
                    ]
            except Exception as error:
                cause = str(error).partition("\n")[0]
                raise call.refusal(f"could not be recorded ({cause})") from error
            tensors.update(zip(call.results, made, strict=False))
            for value in call.results:
                if value.index < len(self.trace.shapes):
                    _require_as_observed(call, value, tensors[value], capacities)
            del args, kwargs, made
            for value in {*call.results, *call.operands()}:
                if last_uses[value] == at and value not in self.results:
                    del tensors[value]
        return [tensors[it] for it in self.results]


def _require_as_observed(call: Call, value: Value, tensor: Tensor, capacities: Sizes) -> None:
    """A net under the rules."""
    if (tensor.dtype, tensor.shape) != (value.dtype, padded_shape(value, capacities)):
        raise call.refusal("gives another shape or dtype when padded")


def padded_shape(value: Value, sizes: Sizes) -> tuple[int, ...]:
    return tuple(sizes[it] if isinstance(it, Dim) else it for it in value.shape)


def _under(modes: Modes, device: torch.device) -> contextlib.ExitStack:
    """Autocast's cache would keep casts of weights that a replay goes on to change."""
    stack = contextlib.ExitStack()
    stack.enter_context(torch.set_grad_enabled(modes.grad))
    casts = modes.autocast is not None
    stack.enter_context(torch.autocast(device.type, modes.autocast, casts, cache_enabled=False))
    return stack
