"""The kernels and hooks of torch's optimizers."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    shared = *_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()
    return any(own) or any(not str(hook.__module__).startswith("torch.") for hook in shared)


def has_stock_step(optimizer: Optimizer) -> bool:
    """Tells whether `step` is torch's own, perhaps inside a scheduler's wrapper."""
    method = optimizer.step
    if _home_of(method) == lr_scheduler.__name__:
        cells = dict(zip(method.__code__.co_freevars, method.__closure__ or (), strict=True))
        method = cells["func"].cell_contents
    return _home_of(method).startswith("torch.optim")


def _home_of(function: object) -> str:
    """Returns the module in which a function was written, which `functools.wraps` cannot feign."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def mark_stepped(optimizer: Optimizer) -> None:
    """Tells a scheduler that the optimizer has stepped."""
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        vars(optimizer)["_opt_called"] = True


def fused_adam(
    group: Mapping[str, object],
    parameters: list[Tensor],
    grads: list[Tensor],
    states: Sequence[Mapping[str, Tensor]],
) -> None:
    """Steps Adam or AdamW, for tensors of one device and dtype."""
    counts = [state["step"] for state in states]
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]
    moments = [[state[name] for state in states] for name in names] + [[]]
    options = {name: group[name] for name in ("lr", "eps", "weight_decay")}
    options["amsgrad"], options["maximize"] = bool(group["amsgrad"]), bool(group["maximize"])
    options["beta1"], options["beta2"] = group["betas"]  # type: ignore[misc]
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    torch._foreach_add_(counts, 1)
    kernel(parameters, grads, *moments[:3], counts, **options)  # type: ignore[call-overload]


def fused_sgd(
    group: Mapping[str, object],
    parameters: list[Tensor],
    grads: list[Tensor],
    states: Sequence[Mapping[str, Tensor]],
) -> None:
    """Steps SGD, for tensors of one device and dtype."""
    buffers = [state["momentum_buffer"] for state in states] if group["momentum"] else []
    options = {name: group[name] for name in ("lr", "momentum", "dampening", "weight_decay")}
    options["nesterov"], options["maximize"] = bool(group["nesterov"]), bool(group["maximize"])
    torch._fused_sgd_(parameters, grads, buffers, is_first_step=False, **options)  # type: ignore[call-overload]
    if group["nesterov"] and buffers and _steps_in_the_gradients(group, parameters[0]):
        torch._foreach_add_(grads, buffers, alpha=group["momentum"])  # type: ignore[call-overload]


def _steps_in_the_gradients(group: Mapping[str, object], parameter: Tensor) -> bool:
    """Tells whether torch's SGD leaves Nesterov's term in `.grad`, as its foreach form does."""
    is_default = group["foreach"] is None and group["fused"] is None
    is_foreach = parameter.is_cuda if is_default else bool(group["foreach"])
    return is_foreach and not (group["weight_decay"] or group["maximize"])
