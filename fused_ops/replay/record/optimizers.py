"""An optimizer's step in a form that can be recorded: fused, with its rates on the device."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from fused_ops._torch import capturing


def why_not_replayed(optimizer: Optimizer) -> str | None:
    label = type(optimizer).__name__
    if type(optimizer) not in (Adam, AdamW, SGD):
        return f"it steps {label}, and only torch's Adam, AdamW and SGD are replayed"
    if capturing.has_step_hooks(optimizer):
        return f"{label} has a step hook"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return f"{label} is differentiable"
    return None


class FusedStep:
    """Steps a twin of the optimizer, which shares its state and leaves its settings alone."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._rates: list[Tensor] = []
        self._sent: list[object] = []

    def prepare(self, device: torch.device) -> list[Tensor]:
        """Returns the tensors of the state. The optimizer itself can work with its counts moved."""
        groups, states = self.optimizer.param_groups, self.optimizer.state.values()
        self._rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in groups]
        self._sent = [None] * len(groups)
        for state in states:
            if isinstance(count := state.get("step"), Tensor):
                count.data = count.data.to(device, torch.float32)
        return [it for state in states for it in state.values() if isinstance(it, Tensor)]

    def send_rates(self) -> None:
        for at, group in enumerate(self.optimizer.param_groups):
            if isinstance(rate := group["lr"], Tensor):
                self._rates[at].copy_(rate.reshape(()))
            elif rate != self._sent[at]:
                self._rates[at].fill_(rate)
            self._sent[at] = None if isinstance(rate, Tensor) else rate

    def __call__(self, stand_ins: list[list[Tensor]]) -> None:
        """`stand_ins` share the memory of each group's parameters, and hold their gradients."""
        optimizer, twin = self.optimizer, object.__new__(type(self.optimizer))
        vars(twin).update(vars(optimizer), param_groups=[], state=defaultdict(dict))
        for group, tensors, rate in zip(
            optimizer.param_groups, stand_ins, self._rates, strict=True
        ):
            own = {
                "params": tensors,
                "lr": rate,
                "fused": True,
                "foreach": None,
                "capturable": True,
            }
            twin.param_groups.append(group | own)
            for parameter, stand_in in zip(group["params"], tensors, strict=True):
                twin.state[stand_in] = optimizer.state.get(parameter, {})
        type(twin).step(twin)
