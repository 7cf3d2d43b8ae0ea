"""Steps Adam, AdamW or SGD by torch's fused kernels, with next to no Python, or in a recording."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from fused_ops._torch import capturing
from fused_ops._torch import optimizers as kernels
from fused_ops.replay.trace import GraphBreak

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"
_grad = operator.attrgetter("grad")
_kind = operator.attrgetter("dtype", "device")
Group = Mapping[str, object]
States = Sequence[dict[str, Tensor]]  # of each parameter
_NO_STATE: dict[str, Tensor] = {}


def why_not_fused(optimizer: Optimizer) -> GraphBreak | None:
    label = type(optimizer).__name__
    if type(optimizer) not in (Adam, AdamW, SGD) or not kernels.has_stock_step(optimizer):
        return GraphBreak(f"it steps {label}", "use torch's Adam, AdamW or SGD")
    if kernels.has_step_hooks(optimizer):
        return GraphBreak(f"{label} has a step hook", "remove the hook")
    for group in optimizer.param_groups:
        settings = (value for name, value in group.items() if name not in ("params", "lr"))
        if group["differentiable"] or Tensor in map(type, (*settings, *group.get("betas", ()))):
            return GraphBreak(
                f"{label} is differentiable or has a tensor as a setting", "use floats"
            )
    return None


def settings_of(optimizer: Optimizer) -> list[dict[str, int]]:
    """Returns something that changes with any of the optimizer's settings."""
    return [{name: id(value) for name, value in each.items()} for each in optimizer.param_groups]


class FusedUpdate:
    """An optimizer's step on its own, on the gradients that its parameters have."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._fusible: dict[int, capturing.Layouts] = {}  # by group, as it was last checked

    def __call__(self) -> bool:
        """Makes the step, unless a tensor is of an unusual kind or its state is not made yet."""
        optimizer, updates = self._optimizer, []
        for at, group in enumerate(optimizer.param_groups):
            grads = [*map(_grad, group["params"])]
            are_there = [*map(operator.is_not, grads, itertools.repeat(None))]
            if parameters := [*itertools.compress(group["params"], are_there)]:
                states = [*map(optimizer.state.get, parameters, itertools.repeat(_NO_STATE))]
                updates.append((group, parameters, [*itertools.compress(grads, are_there)], states))
                if not self._check(at, *updates[-1]):
                    return False
        with torch.no_grad():
            for group, parameters, grads, states in updates:
                if isinstance(rate := group["lr"], Tensor):
                    group = {**group, "lr": rate.to(self._device, torch.float32).reshape(())}
                _update(optimizer, group, parameters, grads, states)
                torch.autograd.graph.increment_version(parameters)
        kernels.mark_stepped(optimizer)
        return True

    def _check(
        self, at: int, group: Group, parameters: list[Tensor], grads: list[Tensor], states: States
    ) -> bool:
        """Tells whether a group can be fused, quickly if its tensors are like the last ones."""
        tensors = [*parameters, *grads, *itertools.chain.from_iterable(map(dict.values, states))]
        optimizer, known = self._optimizer, self._fusible.get(at)
        if known is not None and _has_state(optimizer, group, states[:1]) and known.match(tensors):
            return True
        if not _has_state(optimizer, group, states):
            return False
        if not _can_fuse(parameters, grads, states, self._device):
            return False
        _move_counts(states, self._device)
        if all(isinstance(each, Tensor) for each in tensors):
            self._fusible[at] = capturing.Layouts(tensors)
        return True


class RecordedUpdate:
    """An optimizer's step in a program. It reads the rates from the device."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._rates: list[Tensor] = []
        self._sent: list[object] = []

    def prepare(self, device: torch.device) -> list[Tensor]:
        """Returns the tensors of the optimizer's state, all on the device."""
        groups, states = self.optimizer.param_groups, [*self.optimizer.state.values()]
        self._rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in groups]
        self._sent = [None] * len(groups)
        _move_counts(states, device)
        return [each for state in states for each in state.values() if isinstance(each, Tensor)]

    def send_rates(self) -> None:
        """Writes the learning rates that have changed to the device, before a replay."""
        for at, group in enumerate(self.optimizer.param_groups):
            if isinstance(rate := group["lr"], Tensor):
                self._rates[at].copy_(rate.reshape(()))
            elif rate != self._sent[at]:
                self._rates[at].fill_(rate)
            self._sent[at] = None if isinstance(rate, Tensor) else rate
        kernels.mark_stepped(self.optimizer)

    @torch.no_grad()
    def __call__(self, stand_ins: list[list[Tensor]]) -> None:
        """Steps the `stand_ins`, which share the parameters' memory and hold their gradients."""
        optimizer = self.optimizer
        for group, tensors, rate in zip(
            optimizer.param_groups, stand_ins, self._rates, strict=True
        ):
            by_kind = defaultdict[object, list[tuple[Tensor, Tensor]]](list)
            for parameter, tensor in zip(group["params"], tensors, strict=True):
                if tensor.grad is not None:
                    by_kind[_kind(tensor)].append((parameter, tensor))
            for pairs in by_kind.values():
                stepped = [tensor for _, tensor in pairs]
                grads = [*map(_grad, stepped)]
                states = [optimizer.state.get(each, _NO_STATE) for each, _ in pairs]
                if not _has_state(optimizer, group, states):
                    raise RuntimeError("the optimizer has no state for a parameter yet")
                if not _can_fuse(stepped, grads, states, rate.device):
                    raise RuntimeError(
                        "a parameter is complex, strided, listed twice or unlike its state"
                    )
                _update(optimizer, {**group, "lr": rate}, stepped, grads, states)


def _can_fuse(
    parameters: list[Tensor],
    grads: list[Tensor],
    states: States,
    device: torch.device,
) -> bool:
    """Tells whether torch's fused kernels can make this step.

    The kernels take dense tensors of one dtype, and walk them all in the order of memory.
    """
    pairs = [
        (parameter, state[name])
        for parameter, state in zip(parameters, states, strict=True)
        for name in _MOMENTS
        if state.get(name) is not None
    ]
    if any(parameter.shape != moment.shape for parameter, moment in pairs):
        return False
    tensors = *parameters, *grads, *(moment for _, moment in pairs)
    (dtype, place), *others = {*map(_kind, tensors)}
    if others or dtype not in _FLOATS or place != device or any(each.is_sparse for each in grads):
        return False
    written = [*parameters, *(state["step"] for state in states if "step" in state)]
    if len({*map(id, written)}) < len(written):  # torch writes such a one twice, in turn
        return False
    if not {*map(type, tensors)} <= {Tensor, torch.nn.Parameter}:
        return False
    return all(map(Tensor.is_contiguous, tensors))


def _has_state(optimizer: Optimizer, group: Group, states: States) -> bool:
    """Tells whether the optimizer's own first step has made the moments that a kernel needs."""
    if type(optimizer) is not SGD:
        needed = "max_exp_avg_sq" if group["amsgrad"] else "exp_avg"
    elif group["momentum"]:
        needed = "momentum_buffer"
    else:
        return True
    return all(state.get(needed) is not None for state in states)


def _update(
    optimizer: Optimizer,
    group: Group,
    parameters: list[Tensor],
    grads: list[Tensor],
    states: States,
) -> None:
    kernel = kernels.fused_sgd if type(optimizer) is SGD else kernels.fused_adam
    kernel(group, parameters, grads, states)


def _move_counts(states: States, device: torch.device) -> None:
    """Puts Adam's counts of steps where its kernel needs them. Its own `step` still works."""
    counts = [state["step"] for state in states if "step" in state]
    if {*map(_kind, counts)} - {(torch.float32, device)}:
        for count in counts:
            count.data = count.data.to(device, torch.float32)
