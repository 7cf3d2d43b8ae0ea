"""Makes once the tensors that the host makes from plain numbers: a graph can hold no host work."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fused_ops.replay.trace import Call, Trace, Value, dims_in, substitute, tensors_in


def fold(calls: Iterable[Call], trace: Trace, constants: dict[Value, Tensor]) -> Iterator[Call]:
    """Yields the calls that are left for the device, and fills `constants`."""
    device = trace.device
    for call in calls:
        if call.name == "new_tensor":
            like = {"dtype": call.results[0].dtype, "device": call.results[0].device}
            call = call._replace(function=torch.tensor, args=(call.get(1, "data"),), kwargs=like)
        if call.name in ("getitem", "setitem") and call.tensor().device == device:
            call = call.put(1, "", _with_tensors_for_lists(call.args[1], trace, constants))
        operands, stays = call.operands(), all(x.device == device for x in call.results)
        if any(x.device != device and x not in constants for x in operands):
            cause = f"takes a tensor that is not on {device}"
            raise call.graph_break(cause, "move it there before the call")
        if any(x.device == device for x in operands):
            if not stays:
                raise call.graph_break("waits for a result", "move the tensor outside the call")
            yield call
        elif stays and not operands and not call.name.endswith("tensor"):
            yield call
        elif any(dims_in(call.given())):
            cause = "makes a tensor on the host from a size that varies"
            raise call.graph_break(cause, "pass `device=`, or use the size as it is")
        else:
            call = substitute(call, constants)
            made = tensors_in(call.function(*call.args, **call.kwargs))
            if stays and made:  # each replay takes a copy, which it may write
                constants[kept := trace.new_value(call.results[0])] = made[0]
                yield call.becomes(Tensor.clone, kept)
            else:
                constants.update(zip(call.results, made, strict=True))


def _with_tensors_for_lists(key: object, trace: Trace, constants: dict[Value, Tensor]) -> object:
    """Moves a subscript's lists, as in `x[:, [0, 2]]`, to the device."""
    if isinstance(key, tuple):
        return tuple(_with_tensors_for_lists(item, trace, constants) for item in key)
    if not (isinstance(key, list) and key and all(type(index) is int for index in key)):
        return key
    value = trace.new_value(Value(-1, (len(key),), torch.int64, trace.device, False, -1))
    with torch.inference_mode(False):
        constants[value] = torch.tensor(key, device=trace.device)
    return value
