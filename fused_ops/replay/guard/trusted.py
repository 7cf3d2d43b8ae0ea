"""The code that is taken to be pure without a look inside. Everything else must be shown to be.

Pure code reads and changes nothing but the objects that it is given, and tensors only through
functions that a torch function mode sees.
"""

import enum
import functools
import inspect
import re
import sys
import types
import typing
from typing import cast

import numpy as np
import torch

from fused_ops import _pyg
from fused_ops._torch import capturing


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


class Trust(enum.Enum):
    """How closely the code of a Python module is followed."""

    NONE = enum.auto()  # all that it names must be guarded, and must be pure
    LIBRARY = enum.auto()  # all that it names is guarded, and its own builtins are pure
    HELPER = enum.auto()  # the attributes that it names are guarded, but not its own caches
    INTERNAL = enum.auto()  # it names nothing of the user's
    BLIND = enum.auto()  # as INTERNAL, and so is everything that it calls


_PACKAGES = {
    Trust.LIBRARY: """
        torch.nn torch.functional torch.optim.optimizer torch.autograd.grad_mode
        torch.amp.autocast_mode torch.cuda.amp.autocast_mode torch_geometric.data
        torch_geometric.nn.conv.message_passing torch_geometric.experimental
    """,
    Trust.HELPER: """
        fused_ops.pyg fused_ops._pyg.data abc collections _collections_abc contextlib copy copyreg
        enum functools numbers typing weakref _weakrefset
    """,
    Trust.INTERNAL: f"""
        fused_ops fused_ops.pyg.lazy torch.compiler torch.onnx torch.overrides
        torch_geometric._compile torch_geometric._onnx torch_geometric.inspector numpy._core
        re sre_compile sre_parse {capturing.PURE_MODULES}
    """,
    Trust.BLIND: """
        warnings _py_warnings importlib triton triton_ops torch.autograd.profiler
        fused_ops._library fused_ops.graph fused_ops.ops
        fused_ops.replay.observe fused_ops.replay.guard
    """,
    Trust.NONE: "torch.nn.attention torch.nn.parallel",
}
_TRUST = {name: trust for trust, names in _PACKAGES.items() for name in names.split()}
# Functions whose answer is the same throughout a process, or is part of a call's key.
CONSTANT_FUNCTIONS = {
    function.__code__
    for function in (
        torch.cuda.is_available,
        torch.cuda.is_bf16_supported,
        torch.cuda.current_device,
        torch.cuda.is_current_stream_capturing,
        torch.get_default_device,
    )
}
# A patched layer's messages use the first, and PyG's `Batch(...)` the second.
_PURE_FUNCTIONS = torch.utils.swap_tensors.__code__, inspect.signature.__code__
_PURE_BUILTINS = words("""
    abs all any ascii bin callable chr delattr dir divmod format getattr hasattr hex isinstance
    issubclass iter len max min next oct ord pow repr round setattr sorted sum vars
""")
FILE_ACCESS = words("tofile fromfile dump memmap")  # by builtins of NumPy's, which are else pure
_PURE_MODULES = words("math cmath itertools _operator _functools _bisect _heapq numpy")
_PURE_TYPES = words("builtins collections itertools operator functools types typing numbers")
TENSOR_TYPE = type(torch.FloatTensor)
_SCALARS = type(None), bool, int, float, complex, str, bytes, range, np.generic
_CONSTANTS = (
    *(type(...), type(NotImplemented), re.Pattern, np.dtype, types.CodeType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.GenericAlias, types.UnionType),
)


@functools.cache
def trust_in(module: str) -> Trust:
    if module in _TRUST or "." not in module:
        return _TRUST.get(module, Trust.NONE)
    return trust_in(module.rpartition(".")[0])


def trust_in_code(code: types.CodeType, module: str) -> Trust:
    if code in CONSTANT_FUNCTIONS or code in _PURE_FUNCTIONS:
        return Trust.BLIND
    if module.startswith("namedtuple_"):
        return Trust.INTERNAL
    return Trust.LIBRARY if _is_generated(code, module) else trust_in(module)


def _is_generated(code: types.CodeType, module: str) -> bool:
    """Tells whether PyG wrote this function from a template, for a class of layer."""
    functions = "propagate", "collect", "edge_updater", "edge_collect"
    return _pyg.is_generated(module) and code.co_name in functions


def is_users(module: str) -> bool:
    libraries = "torch", "torch_geometric", "fused_ops", "triton_ops", "triton", "numpy"
    package = module.partition(".")[0]
    is_generated = _pyg.is_generated(module) or module.startswith("namedtuple_")
    return not (package in libraries or package in sys.stdlib_module_names or is_generated)


def is_trainers(module: str) -> bool:
    """Tells whether it belongs to a framework that calls the user's code."""
    return module.partition(".")[0] in ("lightning", "pytorch_lightning", "torchmetrics")


def is_scalar(value: object) -> bool:
    """Tells whether an equal value of the same type could take its place."""
    return type(value) in _SCALARS or issubclass(type(value), np.number | np.bool_)


def is_constant(value: object) -> bool:
    """Tells whether it holds nothing that can change."""
    kind = type(value)
    if kind is np.ufunc:  # one from `frompyfunc` calls Python, and takes only objects
        return any(set(each) - set("O->") for each in cast("np.ufunc", value).types)
    is_description = kind.__module__ in (typing.__name__, "torch_geometric.inspector")
    return is_scalar(value) or issubclass(kind, _CONSTANTS) or is_description


def is_native(kind: type) -> bool:
    """Tells whether a class is written in C, so that its instances may hide state."""
    members = vars(kind)
    return getattr(members.get("__new__"), "__self__", None) is kind or any(
        isinstance(member, (types.MethodDescriptorType, types.WrapperDescriptorType))
        and member.__objclass__ is kind
        for member in members.values()
    )


def is_pure_type(kind: type) -> bool:
    """Tells whether making an instance of a native class is pure."""
    return (
        kind.__module__ in _PURE_TYPES
        or issubclass(kind, (*_SCALARS, *_CONSTANTS, torch.Size, np.ndarray, BaseException))
        or kind in (capturing.TensorBase, type(torch.Tensor))
        or type(kind) is TENSOR_TYPE
    )


def is_pure_builtin(function: object) -> bool:
    """Judges a function that is written in C and bound to no object."""
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    if module == "builtins":
        return name in _PURE_BUILTINS
    # The tracer refuses a warning in the user's own code. PyG's are shown once anyway.
    return module in _PURE_MODULES or name == "warn" or capturing.is_pure_builtin(function)
