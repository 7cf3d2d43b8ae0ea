"""Torch's functions by name, and which of them only look, read or write."""

from collections.abc import Mapping, Sequence

import torch

from fused_ops._torch import capturing
from fused_ops.replay.guard.trusted import words
from fused_ops.replay.trace import OUTSIDE, Call, Function, Value, values_in

# Their answers are the same for every batch that a recording admits.
QUERIES = words("""
    dtype device layout dim ndim ndimension requires_grad is_cuda is_cpu is_meta is_sparse
    is_sparse_csr is_nested is_mps is_xpu is_quantized is_mkldnn is_floating_point is_complex
    is_inference is_contiguous get_device element_size itemsize result_type has_names names
""")
# Their answers may differ from eager's, so only our own code, torch.nn and torch.optim may ask.
OUR_QUERIES = words("stride version is_leaf grad_fn")
SIZES = words("shape size numel nelement len")
READS = words("item int index float bool")
# Where these return their argument they have done nothing.
CONVERSIONS = words("to cuda type_as float double long int half bfloat16 as_tensor dropout")
KEEP_THE_SHAPE = CONVERSIONS | words("cpu type grad data detach clone contiguous set_requires_grad")
CONCATENATIONS = words("cat concat concatenate")
# These take any formula in sizes as a number.
ARITHMETIC = words("""
    add sub rsub mul div true_divide rdiv pow rpow floordiv floor_divide remainder fmod
    eq ne lt le gt ge where clamp clip clamp_min clamp_max
""")
# The operands of these have equally many rows, unless they are broadcast or joined.
SAME_ROWS = CONCATENATIONS | words("add sub mul div stack")
RESHAPES = words("view reshape flatten unflatten")
# A recipe may use these on floats too.
CHEAP = words("getitem max min amax amin sum any all add sub long int eq ne lt le gt ge")
# These pick the true entries of their last operand.
_SELECTIONS = words("nonzero argwhere masked_select")

_AUGMENTED = {f"__i{name}__": name for name in words("add sub mul div and or xor pow")}
_RENAMED = _AUGMENTED | {"requires_grad_": "set_requires_grad"}


def name_of(function: Function) -> str:
    """Returns one name for all spellings of a function: "add" for `+`, `+=` and `torch.add`."""
    if (operator := capturing.operator_name(function)) is not None:
        return operator
    name, home = function.__name__, getattr(function, "__module__", None) or "torch"
    if name in ("__get__", "__set__"):
        return "set_" * (name == "__set__") + function.__self__.__name__.strip("_")  # type: ignore[attr-defined]
    if home.partition(".")[0] != "torch" or home.startswith("torch.distributed"):
        return f"{home}.{name}"
    if function is torch.autograd.grad:
        return "autograd.grad"
    return _RENAMED.get(name) or name.strip("_").removeprefix("linalg_").removeprefix("special_")


def written(
    name: str, function: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Returns the arguments that a call writes in place."""
    if "::" in name:
        return capturing.written_arguments(function, args, kwargs)
    if name in ("batch_norm", "instance_norm"):
        trains = kwargs.get("training", kwargs.get("use_input_stats", True))
        return (args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")) if trains else ()
    spelling = function.__name__
    if (
        (spelling.endswith("_") and not spelling.endswith("__"))
        or spelling in _AUGMENTED
        or name in ("setitem", "set_data", "ifloordiv", "imod")
        or kwargs.get("inplace")
        or (name == "embedding" and kwargs.get("max_norm"))
    ):
        return args[1] if name == "embedding" else args[0] if args else kwargs.get("tensor")
    return kwargs.get("out")


def is_mask(item: object) -> bool:
    """Tells whether an item of a subscript is a mask."""
    return isinstance(item, Value) and item.dtype in (torch.bool, torch.uint8)


def mask_of(call: Call) -> Value | None:
    """Returns the mask whose true entries the call picks, if it has one."""
    if call.name == "getitem":
        return next(filter(is_mask, values_in(call.args[1])), None)
    if call.name in _SELECTIONS or (call.name, len(call.args) + len(call.kwargs)) == ("where", 1):
        return call.tensor(1, "mask") if call.name == "masked_select" else call.operands()[0]
    return None


def why_it_waits(call: Call) -> tuple[str, str] | None:
    """Returns a cause and a remedy, if the size of the result has no bound that the host knows."""
    if call.name == "one_hot" and call.get(1, "num_classes", -1) == -1:
        return "waits for the largest class", "pass num_classes"
    if call.name == "repeat_interleave" and call.kwargs.get("output_size") is None:
        is_counted = isinstance(call.get(1, "repeats", call.get(0, "input")), Value)
        return ("waits for the sum of its repeats", "pass `output_size`") if is_counted else None
    if call.name in ("unique", "unique_consecutive"):
        return "waits to learn how many entries differ", OUTSIDE
    if call.name in ("getitem", "setitem"):
        masks = [*filter(is_mask, values_in(call.args[1]))]
        if len(masks) > 1 or any(not mask.shape for mask in masks):
            return "takes several masks, or one with no dimensions", "use `torch.where`"
    return None


def axis_stepped_along(call: Call) -> object:
    """Returns the axis of the first operand for each of whose entries the call takes a step."""
    if call.name in ("gru", "lstm", "rnn_tanh", "rnn_relu"):
        return int(call.args[-1] is True and isinstance(call.args[3], bool))  # `batch_first`
    if call.name == "split" and type(call.get(1, "split_size")) is int:
        return call.get(2, "dim", 0)
    return call.get(1, "dim", 0) if call.name == "unbind" else None
