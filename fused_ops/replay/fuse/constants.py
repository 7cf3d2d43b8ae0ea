"""A graph can hold no work of the host's. What that makes from plain numbers is made once, here."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fused_ops.replay.trace import Call, Trace, Value, dims_in, substitute, tensors_in


def fold(calls: Iterable[Call], trace: Trace, constants: dict[Value, Tensor]) -> Iterator[Call]:
    """The calls that are left for the device. Fills `constants`."""
    device = trace.device
    for call in calls:
        if call.name == "new_tensor":
            like = {"dtype": call.results[0].dtype, "device": call.results[0].device}
            call = call._replace(function=torch.tensor, args=(call.get(1, "data"),), kwargs=like)
        operands, stays = call.operands(), all(it.device == device for it in call.results)
        if any(it.device != device and it not in constants for it in operands):
            cause = f"takes a tensor that is not on {device}"
            raise call.graph_break(cause, "move it there before the call")
        if any(it.device == device for it in operands):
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
