"""The parts of a call that cannot be replayed whole: its modules and its optimizers.

While such a call runs its own Python, each part is intercepted. A module has a `Replayer` of its
own, which may fall back to its parts in turn.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer

from fused_ops.replay.interception import CALL, Interceptor, bypassed, hidden_from_copies, installed
from fused_ops.replay.observe.observation import Observation
from fused_ops.replay.record import optimizers
from fused_ops.replay.tally import Tally
from fused_ops.replay.trace import Function


class Replaying(Protocol):
    name: str
    calls: int

    def __call__(
        self, function: Function, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object: ...


Replayer = TypeVar("Replayer", bound=Replaying)


@dataclasses.dataclass(frozen=True)
class ModulePart(Generic[Replayer]):
    name: str
    owner: object
    method: str
    replayer: Replayer
    interceptors: list[Interceptor]  # none for what the user has captured


class OptimizerPart:
    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.optimizer, self.tally = optimizer, Tally()
        self._update = optimizers.FusedUpdate(optimizer, device)
        self.interceptor = Interceptor(optimizer, "step", self._step)

    def _step(self, stock: Function, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Takes the place of `optimizer.step`, and leaves to `stock` what cannot be fused."""
        optimizer = self.optimizer
        given = [each for each in (*args, *kwargs.values()) if each is not None]
        graph_break = optimizers.why_not_fused(optimizer)
        # A GradScaler leaves its scale on an optimizer that is fused already.
        is_plain = "grad_scale" not in vars(optimizer) and kwargs.keys() <= {"closure"}
        if graph_break is not None or not is_plain or len(given) > 1 or bypassed.get():
            self.tally.add("update", "eager", str(graph_break or "it is fused already"))
            return stock(*args, **kwargs)
        with torch.enable_grad():
            loss = given[0]() if given else None  # type: ignore[operator]
        # The closure may have changed the optimizer.
        if not (given and optimizers.why_not_fused(optimizer)) and self._update():
            self.tally.add("update", "fused")
        else:
            self.tally.add("update", "eager", "its state is not made yet, or a tensor is unusual")
            stock()
        return loss


class Parts(Generic[Replayer]):
    """The modules and optimizers that one replayer's observations have met."""

    def __init__(self, new_replayer: Callable[[], Replayer]) -> None:
        self.modules: dict[tuple[int, str], ModulePart[Replayer]] = {}
        self.optimizers: dict[int, OptimizerPart] = {}
        self._new_replayer = new_replayer
        self._interceptors: list[Interceptor] = []
        self._uses_when_found: dict[object, int] = {}

    def update(self, observation: Observation) -> None:
        """Adds the observed call's parts, and drops those that no call has used for a while."""
        uses = self._uses()
        idle = {key for key, count in uses.items() if self._uses_when_found.get(key) == count}
        self.modules = {
            key: part
            for key, part in self.modules.items()
            if key not in idle - {*observation.parts}
        }
        self.optimizers = {
            key: part
            for key, part in self.optimizers.items()
            if key not in idle - {*observation.stepped}
        }
        # DataParallel's replicas would copy an interceptor, and call the original through it.
        is_replicated = any(
            isinstance(each, nn.DataParallel) for each, _ in observation.parts.values()
        )
        for key, (owner, method) in () if is_replicated else observation.parts.items():
            if key not in self.modules:
                self._add_module(key, owner, method)
        for identity, each in observation.stepped.items():
            if isinstance(each, Optimizer) and identity not in self.optimizers:
                self.optimizers[identity] = OptimizerPart(each, observation.device)
        self._interceptors = [part.interceptor for part in self.optimizers.values()]
        self._interceptors += (each for part in self.modules.values() for each in part.interceptors)
        self._uses_when_found = self._uses()

    def module_calls(self) -> int:
        return sum(part.replayer.calls for part in self.modules.values())

    @contextlib.contextmanager
    def intercepted(self) -> Iterator[None]:
        # A replayed backward pass takes less time than autograd's thread takes to wake.
        wants_threads = torch.autograd.is_multithreading_enabled() and not self.modules
        with (
            installed(self._interceptors),
            torch.autograd.set_multithreading_enabled(wants_threads),
        ):
            yield

    def _add_module(self, key: tuple[int, str], owner: object, method: str) -> None:
        if not isinstance(owner, nn.Module):  # it is the replayer of something captured
            captured = cast("Replayer", owner)
            self.modules[key] = ModulePart(captured.name, owner, CALL, captured, [])
            return
        interceptor = Interceptor(owner, method, replayer := self._new_replayer())
        if not interceptor.would_hide_something():
            # A module leaves the interceptor of its `__call__` out of its state by itself.
            interceptors = [interceptor, *([] if method == CALL else [hidden_from_copies(owner)])]
            self.modules[key] = ModulePart(
                type(owner).__name__, owner, method, replayer, interceptors
            )

    def _uses(self) -> dict[object, int]:
        """Returns how often each part has been called."""
        uses: dict[object, int] = {key: part.replayer.calls for key, part in self.modules.items()}
        return uses | {key: part.tally.total() for key, part in self.optimizers.items()}
