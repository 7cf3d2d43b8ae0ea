"""The private interfaces that only `capture` needs."""

import contextlib
import operator
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fused_ops import _torch
from fused_ops._torch import dispatcher, nn_modules, tracers

PoolHandle = torch.cuda._POOL_HANDLE
no_function_modes = torch._C.DisableTorchFunction  # a context
subclasses_take_functions = torch._C._is_torch_function_enabled
is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
copy_all = torch._foreach_copy_
_tensor_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def operator_name(function: Callable[..., object]) -> str | None:
    """Such as "fused_ops::pool", for what lies under `torch.ops`."""
    packet = getattr(function, "overloadpacket", function)
    return packet._qualified_op_name if isinstance(packet, torch._ops.OpOverloadPacket) else None


def written_arguments(
    op: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> list[object]:
    overload = op if isinstance(op, _torch.Overload) else getattr(op, op.overloads()[0])  # type: ignore[attr-defined]
    given = dict(zip(dispatcher.argument_names(overload), args, strict=False), **kwargs)
    return [given.get(it.name) for it in overload._schema.arguments if it.is_write]


def versions(tensors: Iterable[Tensor]) -> list[int | None]:
    return [None if it.is_inference() else it._version for it in tensors]


def has_hooks(module: nn.Module) -> bool:
    """That run when it is called: torch's, and those of PyG's layers."""
    held = vars(module).items()
    return any(it for name, it in held if name.endswith(("ward_hooks", "ward_pre_hooks")))


def bookkeeping(module: nn.Module) -> list[object]:
    """Its containers whose contents have no bearing on a call. They are over half of them."""
    endings = (
        "state_dict_hooks",
        "_dict_pre_hooks",
        "_dict_post_hooks",
        "with_kwargs",
        "always_called",
        "buffers_set",
    )
    return [it for name, it in vars(module).items() if name.endswith(endings)]


def any_has_hooks(tensors: Iterable[Tensor]) -> bool:
    return any(map(any, map(_tensor_hooks, tensors)))


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    shared = *_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()
    return any(own) or any(not it.__module__.startswith("torch.") for it in shared)


def interloper() -> str | None:
    """Something in the caller's surroundings that must see each operator."""
    if tracers.may_carry_tangent() or tracers.is_watched() or tracers.has_function_modes():
        return "a tracer, a transform or a mode of torch"
    if dispatcher.saved_tensors_hooks() is not None:
        return "a checkpoint or a hook on saved tensors"
    if torch.is_anomaly_enabled():
        return "anomaly detection"
    return "a hook on all modules" if nn_modules.has_global_hooks() else None


def settings(device: torch.device) -> tuple[bool, torch.dtype | None, Hashable]:
    """Grad mode, autocast, and the others that change what a function computes."""
    kind = device.type
    return (
        torch.is_grad_enabled(),
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
        (
            torch.get_default_dtype(),
            torch._C._get_deterministic_algorithms(),
            torch._C._get_fp32_precision_getter("cuda", "matmul"),
            torch._C._get_cublas_allow_bf16_reduced_precision_reduction(),
            torch._C._get_cublas_allow_fp16_reduced_precision_reduction(),
        ),
    )


@contextlib.contextmanager
def deterministic_where_possible() -> Iterator[None]:
    """The public switch imports Inductor."""
    if torch._C._get_deterministic_algorithms():
        yield
        return
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*use_deterministic_algorithms\(True, warn_only")
            yield
    finally:
        torch._C._set_deterministic_algorithms(False, warn_only=False)


def abandon_pool(device: int, pool: PoolHandle) -> None:
    """After a broken capture, some releases go on allocating from its pool."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device, pool)
    torch._C._cuda_releasePool(device, pool)
