"""The kernels and hooks of torch's optimizers."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    shared = *_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()
    return any(own) or any(not str(hook.__module__).startswith("torch.") for hook in shared)


def has_stock_step(optimizer: Optimizer) -> bool:
    """Tells whether `step` is torch's own, perhaps inside a scheduler's wrapper."""
    method = optimizer.step
    is_wrapped = "step" in vars(optimizer) and not hasattr(method, "__func__")
    if is_wrapped and not hasattr(method, "_wrapped_by_lr_sched"):
        return False
    return type(optimizer).step.__globals__["__name__"].startswith("torch.optim")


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
    options = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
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
    names = "lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize"
    options = {name: group[name] for name in names}
    torch._fused_sgd_(parameters, grads, buffers, is_first_step=False, **options)  # type: ignore[call-overload]
