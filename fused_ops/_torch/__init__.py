"""Every private interface of torch that the package uses. test/test_private_torch.py pins them.

This module has those of tensors and streams.
"""

import functools
from collections.abc import Callable, Sequence
from traceback import walk_stack
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import handle_torch_function
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
Overload = torch._ops.OpOverload
Results = Tensor | tuple[Tensor, ...]
Stream = tuple[int, int, int]
Subclass = TypeVar("Subclass", bound=Tensor)
# A context in which `__torch_function__` is not called for subclasses.
plain_functions = torch._C.DisableTorchFunctionSubclass
# Raises at once on the CPU. On a GPU it is a kernel, which the host does not wait for.
assert_on_device = torch._assert_async
_ORDINARY = Tensor, nn.Parameter, FakeTensor, FunctionalTensor


def version(tensor: Tensor) -> int | None:
    """Changes with every write that autograd knows of. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


def current_stream(tensor: Tensor) -> Stream | None:
    """Identifies the stream that work on `tensor` goes to, in a tenth of the public call's time."""
    return torch._C._cuda_getCurrentStream(tensor.get_device()) if tensor.is_cuda else None


def stream_on(device: torch.device) -> Stream:
    """Identifies the current stream of a GPU."""
    return torch._C._cuda_getCurrentStream(device.index)


def record_event(stream: Stream) -> torch.cuda.Event:
    fields = dict(zip(("stream_id", "device_index", "device_type"), stream, strict=True))
    return torch.cuda.Stream(**fields).record_event()


def allows_tf32() -> bool:
    """Tells whether any setting allows TF32 in CUDA's matrix products. The public way is slow."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


# `assume_constant_result` would import Dynamo, which guards on that setting by itself.
vars(allows_tf32)["_dynamo_marked_constant"] = True


def when_loaded(tensors: Sequence[Tensor], callback: Callable[[], None]) -> None:
    """Calls `callback` as soon as tensors that were just unpickled have their values.

    That is at once, except in torch.load's oldest file format, which fills them last of all.
    """
    old_loader = torch.serialization._legacy_load.__code__
    if not tensors or all(frame.f_code is not old_loader for frame, _ in walk_stack(None)):
        return callback()
    unfilled = {tensor.untyped_storage() for tensor in tensors}

    def fill(storage: torch.UntypedStorage, read: Callable[..., object], *args: object) -> None:
        vars(storage).pop("_set_from_file", None)
        read(*args)
        unfilled.remove(storage)
        if not unfilled:
            callback()

    for storage in unfilled:
        vars(storage)["_set_from_file"] = functools.partial(fill, storage, storage._set_from_file)


def any_requires_grad(tensors: Sequence[Tensor]) -> bool:
    return torch._C._any_requires_grad(tensors)


def is_ordinary(tensor: Tensor) -> bool:
    """Tells whether operators keep their meaning on it, unlike on quantised weights, say."""
    return type(tensor) in _ORDINARY


def tensor_without_data(
    kind: type[Subclass], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Subclass:
    if torch._C._is_torch_function_mode_enabled() and {*map(type, shape)} != {int}:
        # Torch's constructor goes round the mode that knows these sizes.
        return handle_torch_function(tensor_without_data, (), kind, shape, dtype, device)  # type: ignore[arg-type]
    tensor = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # or an extension would follow a null pointer
    return tensor
