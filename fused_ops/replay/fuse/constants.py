"""Takes the host's work out of a trace, since a graph can hold none.

What the host makes from plain numbers is made once, here. What it makes from a size that varies, as
in `torch.zeros(x.size(0)).to(device)`, is made on the device instead.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fused_ops.replay.fuse.merge import given_as_gradients
from fused_ops.replay.trace import Call, Trace, Value, dims_in, substitute, tensors_in

_CONVERSIONS = "to", "cpu", "type", "type_as"


def fold(calls: Iterable[Call], trace: Trace, constants: dict[Value, Tensor]) -> Iterator[Call]:
    """Yields the calls that are left for the device, and fills `constants`."""
    device, moved = trace.device, set[Value]()
    for call in calls:
        if call.name == "new_tensor":
            like = {"dtype": call.results[0].dtype, "device": call.results[0].device}
            call = call._replace(function=torch.tensor, args=(call.get(1, "data"),), kwargs=like)
        if call.name in ("getitem", "setitem") and call.tensor().device == device:
            call = call.put(1, "", _with_tensors_for_lists(call.args[1], trace, constants))
        operands = call.operands()
        stays = all(x.device == device for x in (*call.results, *call.writes))
        if any(x.device != device and x not in constants for x in operands):
            cause = f"takes a tensor that is not on {device}"
            raise call.graph_break(cause, "move it there before the call")
        on_the_device = {x for x in operands if x.device == device}
        is_from_data = not operands and call.name.endswith("tensor")
        is_constant = not (on_the_device or any(dims_in(call.given())))
        if is_constant and (operands or is_from_data or not stays):
            yield from _made_now(call, trace, constants)
            continue
        if is_from_data:
            raise call.graph_break("makes a tensor of sizes that vary", "use `torch.full`")
        if not stays:
            if on_the_device - moved or any(x.device != device for x in call.writes):
                raise call.graph_break("waits for a result", "move the tensor outside the call")
            call = _moved(call, device)
            moved.update(call.results)
        yield _with_copies_of_constants(call, trace, constants)


def split(
    calls: Sequence[Call], constants: Iterable[Value], pure: Collection[str]
) -> tuple[list[Call], list[Call]]:
    """Returns the calls whose results never change at a given size, and then all the others."""
    changed = {value.memory for call in calls for value in call.writes}
    for call in calls:
        marked = call.operands() if call.name == "set_requires_grad" else given_as_gradients(call)
        changed.update(value.memory for value in marked)
    known, once, always = {*constants}, list[Call](), list[Call]()
    for call in calls:
        is_fixed = call.name in pure and not call.writes and known.issuperset(call.operands())
        if is_fixed and not any(x.requires_grad or x.memory in changed for x in call.results):
            once.append(call)
            known.update(call.results)
        else:
            always.append(call)
    return once, always


def _made_now(call: Call, trace: Trace, constants: dict[Value, Tensor]) -> Iterator[Call]:
    """Makes a call of constants. Each replay copies a result on the device, as it may write it."""
    call = substitute(call, constants)
    made = tensors_in(call.function(*call.args, **call.kwargs))
    if made and all(x.device == trace.device for x in call.results):
        constants[kept := trace.new_value(call.results[0])] = made[0]
        yield call.becomes(Tensor.clone, kept)
    else:
        constants.update(zip(call.results, made, strict=True))


def _moved(call: Call, device: torch.device) -> Call:
    """Has a call make on the device what it made on the host."""
    for result in call.results:
        result.device = device
    if call.name in _CONVERSIONS:
        return call.becomes(Tensor.to, call.tensor(), call.results[0].dtype)
    if "device" in call.kwargs or not call.operands():
        return call._replace(kwargs={**call.kwargs, "device": device})
    return call


def _with_copies_of_constants(call: Call, trace: Trace, constants: dict[Value, Tensor]) -> Call:
    """Gives a call the host's constants as they are now. One with no dimensions is a number."""
    copies = {}
    for value in (x for x in call.operands() if x.device != trace.device):
        copies[value] = copy = trace.new_value(value)
        copy.device = trace.device if value.shape else value.device
        with torch.inference_mode(False):
            constants[copy] = constants[value].to(copy.device, copy=True)
    return substitute(call, copies)


def _with_tensors_for_lists(key: object, trace: Trace, constants: dict[Value, Tensor]) -> object:
    """Moves a subscript's lists, as in `x[:, [0, 2]]`, to the device."""
    if isinstance(key, tuple):
        return tuple(_with_tensors_for_lists(item, trace, constants) for item in key)
    if not (isinstance(key, (list, range)) and key and all(type(index) is int for index in key)):
        return key
    value = trace.new_value(Value(-1, (len(key),), torch.int64, trace.device, False, -1))
    with torch.inference_mode(False):
        constants[value] = torch.tensor(key, device=trace.device)
    return value
