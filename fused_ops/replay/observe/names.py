"""Torch's functions by name, and which of them only look, read or write."""

from collections.abc import Mapping, Sequence

import torch

from fused_ops._torch import capturing
from fused_ops.replay.trace import Function


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their answers are the same for every batch that a recording admits.
QUERIES = words("""
    dtype device layout dim ndim ndimension requires_grad is_leaf is_cuda is_cpu is_meta is_sparse
    is_sparse_csr is_nested is_mps is_xpu is_quantized is_mkldnn is_floating_point is_complex
    is_inference is_contiguous get_device element_size itemsize stride version result_type
    has_names names grad_fn retains_grad
""")
SIZES = words("shape size numel nelement len")
READS = words("item int index float bool")
# Where these return their argument they have done nothing.
CONVERSIONS = words("to cuda type_as float double long int half bfloat16 as_tensor dropout")
# A number that is read through these alone is worked out again before each replay.
CHEAP = words("getitem max min amax amin sum any all add sub long int")
# Unless their results are used, nothing would notice if these were left out.
DROPPABLE = CHEAP | words("""
    grad detach clone view expand_as new_zeros new_ones zeros scatter_add clamp mul
    fused_ops::sort_edges fused_ops::pool
""")
# Their results have a size that the host must wait for.
SIZED_BY_DATA = words("nonzero argwhere masked_select unique unique_consecutive bincount")

_AUGMENTED = {f"__i{it}__": it for it in ("add", "sub", "mul", "div", "and", "or", "xor", "pow")}
_RENAMED = _AUGMENTED | {"requires_grad_": "set_requires_grad"}


def name_of(function: Function) -> str:
    if (operator := capturing.operator_name(function)) is not None:
        return operator
    name, home = function.__name__, getattr(function, "__module__", None) or "torch"
    if name in ("__get__", "__set__"):
        return "set_" * (name == "__set__") + function.__self__.__name__.strip("_")  # type: ignore[attr-defined]
    if home.partition(".")[0] != "torch" or home.startswith("torch.distributed"):
        return f"{home}.{name}"
    if function is torch.autograd.grad:
        return "autograd.grad"
    return _RENAMED.get(name) or name.strip("_").removeprefix("linalg_")


def written(
    name: str, function: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """The arguments that a call writes in place."""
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
        return args[1 if name == "embedding" else 0]
    return kwargs.get("out")
