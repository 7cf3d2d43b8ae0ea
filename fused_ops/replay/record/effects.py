"""What a traced call does to tensors that outlive it, and whether a replay can do the same."""

from collections.abc import Iterable, Sequence

from torch import Tensor, UntypedStorage, nn

from fused_ops.replay.record.optimizers import RecordedUpdate
from fused_ops.replay.trace import OUTSIDE, Call, GraphBreak, Trace, Value

_GRADIENT_ACCESS = "grad", "set_grad", "set_requires_grad", "retain_grad"


class Effects:
    def __init__(self, trace: Trace) -> None:
        """Finds the effects. Raises `GraphBreak` if a replay could not have them."""
        _require_replayable(trace)
        calls, state = trace.calls, trace.state
        toggled = {call.args[0] for call in calls if call.name in _GRADIENT_ACCESS}
        # The tensors whose `.grad` a training step may read or set.
        self.parameters = {
            value: tensor
            for value, tensor in state.items()
            if trace.is_step()
            and (value.requires_grad or value in toggled or isinstance(tensor, nn.Parameter))
        }
        used = {value for call in calls for value in call.operands()} | {*trace.result}
        # The parameters whose earlier gradient matters, so that a replay must be given it.
        self.adds_to = {each for each in trace.had_grad if _reads_grad_of(each, calls, used)}
        self.updates = [
            call.function for call in calls if isinstance(call.function, RecordedUpdate)
        ]
        # The tensors that must not move, since a recording holds their addresses.
        self.held = [*state.values()]
        for update in self.updates:
            moments = update.prepare(trace.device)
            if not {*map(id, moments)}.isdisjoint(map(id, state.values())):
                raise GraphBreak("it reads the state of an optimizer that it steps", OUTSIDE)
            self.held += moments
        memories = {value.memory for call in calls for value in call.writes}
        self._written_addresses = _addresses(
            state[each] for each in state if each.memory in memories
        )
        self._addresses = _addresses(state.values())
        self._adding = [state[each] for each in self.adds_to]
        # Autograd is not tracked of batch norm's writes, or of those through `.data`.
        untracked = _through_data(calls)
        tracked = {
            each.memory
            for call in calls
            if "_norm" not in call.name
            for each in call.writes
            if each not in untracked
        }
        # The tensors whose version counters a replay must increment.
        self.written: list[Tensor] = [
            tensor
            for value, tensor in state.items()
            if value.memory in tracked and not tensor.is_inference()
        ]

    def require_no_aliases(self, arguments: Sequence[Tensor]) -> None:
        """Raises `GraphBreak` if a write would miss a tensor, since the replay works on a copy."""
        if not (self._written_addresses or self._adding):
            return
        given = _addresses(arguments)
        if not given.isdisjoint(self._written_addresses):
            raise GraphBreak("it writes to the memory of an argument", "pass a clone")
        grads = _addresses(each.grad for each in self._adding if each.grad is not None)
        if not (grads.isdisjoint(given) and grads.isdisjoint(self._addresses)):
            raise GraphBreak("it uses a gradient's memory under another name", "read `.grad`")


def _addresses(tensors: Iterable[Tensor]) -> set[int]:
    return {*map(UntypedStorage.data_ptr, map(Tensor.untyped_storage, tensors))} - {0}


def _through_data(calls: Sequence[Call]) -> set[Value]:
    """Returns the results of `.data`, and their views."""
    found: set[Value] = set()
    for call in calls:
        memories = {value.memory for value in call.operands() if value in found}
        found.update(
            each for each in call.results if call.name == "data" or each.memory in memories
        )
    return found


def _reads_grad_of(parameter: Value, calls: Sequence[Call], used: set[Value]) -> bool:
    """Tells whether the values of the gradient that `parameter` has before the call may matter."""
    for call in calls:
        if call.name == "set_grad" and call.args[0] is parameter:
            return False
        is_read = (
            call.name == "grad" and call.args[0] is parameter and used.intersection(call.results)
        )
        if is_read or call.name in ("backward", "optimizer"):
            break
    return True


def _require_replayable(trace: Trace) -> None:
    """Raises `GraphBreak` for an effect that a replay, which works on copies, would not have."""
    inputs = {value.memory for value in trace.inputs}
    outliving = {value.memory for value in (*trace.inputs, *trace.state, *trace.result)}
    owners: dict[int, object] = {}  # of gradients, by memory
    for call in trace.calls:
        if call.name in ("grad", "set_grad") and call.args[0] in trace.state:
            grads = (*call.results, *call.operands()[1:])
            is_shared = any(
                owners.setdefault(each.memory, call.args[0]) is not call.args[0] for each in grads
            )
            if is_shared or any(value.memory in outliving for value in grads):
                raise GraphBreak(
                    "a parameter's gradient is also kept elsewhere", "use a clone", call.line
                )
        if call.name in _GRADIENT_ACCESS and call.args[0] in trace.inputs:
            cause = "it reads or sets an argument's `grad` or `requires_grad`"
            raise GraphBreak(cause, "do that outside the captured call", call.line)
        if any(value.memory in inputs for value in call.writes):
            raise call.graph_break("writes to an argument", "write to a clone")
        if call.name in ("set_data", "set", "resize", "resize_as") or _reshapes_state(call, trace):
            raise call.graph_break("replaces a tensor's storage or shape", "use `copy_`")
        if call.name in ("set_requires_grad", "retain_grad") and call.args[0] not in trace.state:
            made = {each.memory for each in trace.result if each.requires_grad}
            if not trace.is_step() and made.intersection(each.memory for each in call.operands()):
                raise call.graph_break("marks a result for a gradient of its own")
    if any(value.device != trace.device for value in trace.result):
        raise GraphBreak("it returns a tensor on the host", "make that outside the call")
    if not trace.is_step():
        return
    are_leaves = all(tensor.is_leaf for tensor in trace.state.values())
    if not are_leaves or any(value.requires_grad for value in trace.inputs):
        cause = "its backward pass reaches an argument, or a tensor that was computed outside"
        raise GraphBreak(cause, "detach that tensor")


def _reshapes_state(call: Call, trace: Trace) -> bool:
    in_place = "t", "transpose", "squeeze", "unsqueeze", "as_strided", "detach", "swapaxes"
    return call.name in in_place and any(value in trace.state for value in call.writes)
