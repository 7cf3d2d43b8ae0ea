"""One eager call, followed through torch's functions and through the Python that calls them."""

import contextlib
import random
import sys
import types
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fused_ops import _torch, pyg
from fused_ops._torch import capturing
from fused_ops.replay.guard.arguments import Arguments, Attribute
from fused_ops.replay.guard.watch import Watch, is_users
from fused_ops.replay.observe.observer import Observer, users_line
from fused_ops.replay.observe.sizes import plain
from fused_ops.replay.record import cuda_graphs, optimizers
from fused_ops.replay.trace import OUTSIDE, Call, Function, Value, values_in

_THE_MODEL_ALONE = "capture the model instead, and leave the loop as it is"


class Observation:
    def __init__(self, function: Function, arguments: Arguments, device: torch.device) -> None:
        """Makes the call."""
        self.watch, self._stack = Watch(arguments.containers), contextlib.ExitStack()
        self.attributes: dict[Attribute, object] = {}  # of a Data: read, and no tensors
        self._inside: types.FrameType | None = None  # a step that is replayed as a whole
        self._modules: dict[int, nn.Module] = {}
        for it in (function, *arguments.objects):
            self.watch.add(type(it).__name__, it)
        draws = _host_draws(device)
        with _repeatably_and_eagerly():
            self._observer = observer = Observer(device)
            self.trace, result = observer.trace, self._run(function, arguments)

        # Such a container was lent to the code under both names, which hid the difference.
        self.pinned = {at: it for at, it in enumerate(arguments.containers) if self.watch.has(it)}
        self.watch.finish(arguments.objects)
        if not arguments.are_unchanged():
            observer.refuse("it changes its arguments", "move or edit the batch before the call")
        if draws != _host_draws(device):
            observer.refuse("it draws random numbers on the host", "draw them on the device")
        for module in filter(capturing.has_hooks, self._modules.values()):
            cause = f"a {type(module).__name__} has a hook, which a replay would not call"
            observer.refuse(cause, "remove the hook")
        self.obstacle = observer.obstacle
        self.result = result if self.obstacle else self._handed_over(result)

    def _handed_over(self, result: object) -> object:
        """With plain numbers, and with hooks that tell which results the loss depends on."""
        differentiated = self.trace.differentiated  # a hook must not keep all the rest alive
        values = _torch.pytree.tree_leaves(self.trace.result)
        wanting = sum(getattr(it, "requires_grad", False) for it in values)
        has_choice = wanting > 1 and torch.is_grad_enabled()  # or else they are parameters

        def hand_over(leaf: object, value: Value) -> object:
            if has_choice and isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf = leaf.clone()  # another result may depend on the original
                leaf.register_hook(lambda _: differentiated.add(value))
            return plain(leaf)

        return _torch.pytree.tree_map(hand_over, result, self.trace.result)

    def _run(self, function: Function, arguments: Arguments) -> object:
        observer = self._observer
        with self._stack as stack:
            stack.callback(observer.ledger.close)
            stack.enter_context(observer)
            args, kwargs = stack.enter_context(arguments.lent(observer.alias, self.attributes))
            sys.setprofile(self._on_event)
            try:
                result = function(*args, **kwargs)
            finally:
                sys.setprofile(None)
            with capturing.no_function_modes():
                observer.trace.result = _torch.pytree.tree_map(observer.describe, result)
        return result

    def _on_event(self, frame: types.FrameType, event: str, _: object) -> None:
        if self._inside is not None:
            if event == "return" and frame is self._inside:
                self._inside, self._observer.is_paused = None, False
        elif event == "call" and not self._observer.is_paused:
            with capturing.no_function_modes():
                self._on_call(frame)

    def _on_call(self, frame: types.FrameType) -> None:
        code, home = frame.f_code, frame.f_globals.get("__name__", "")
        name = code.co_name
        if is_users(home):
            self.watch.add_code(code, frame.f_globals)
        if (home, name, code.co_varnames[:1]) == ("torch.autograd.function", "apply", ("cls",)):
            self._observer.refuse("it calls a custom autograd Function", "use torch's functions")
        elif name == "scale" and home == "torch.amp.grad_scaler":
            if frame.f_locals["self"].is_enabled():
                self._observer.refuse("it uses a GradScaler", _THE_MODEL_ALONE)
        elif name in ("_call_impl", "__init__", "step") and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
            if name == "step":
                self._on_step(owner, frame)
            elif isinstance(owner, nn.Module) and id(owner) not in self._modules:
                self._modules[id(owner)] = owner
                if name == "_call_impl":  # or else it is made for this call alone
                    self._on_module(owner)

    def _on_module(self, module: nn.Module) -> None:
        self.watch.add(type(module).__name__, module)
        self._stack.enter_context(pyg.patched_meanwhile(module))
        if type(module).__module__.startswith(("torch.nn.parallel", "torch.distributed")):
            self._observer.refuse(f"it calls a {type(module).__name__}", _THE_MODEL_ALONE)

    def _on_step(self, owner: object, frame: types.FrameType) -> None:
        observer, trace = self._observer, self._observer.trace
        if not isinstance(owner, (Optimizer, LRScheduler)):
            return
        self._inside, observer.is_paused = frame, True
        label = type(owner).__name__
        given = [it for it in frame.f_locals.values() if it is not owner and it is not None]
        if any(not isinstance(it, type) for it in given):
            observer.refuse(f"{label}.step is given an argument", OUTSIDE)
        elif isinstance(owner, LRScheduler):
            trace.schedulers.append(owner)
        elif trace.schedulers:
            observer.refuse("a scheduler steps before an optimizer", "step the scheduler last")
        elif (reason := optimizers.why_not_replayed(owner)) is not None:
            observer.refuse(reason, _THE_MODEL_ALONE)
        else:
            self.watch.add(label, owner)
            groups = [[*map(observer.value_of, it["params"])] for it in owner.param_groups]
            writes, modes = tuple(values_in(groups)), observer.modes()
            step = optimizers.FusedStep(owner)
            observer.append(Call("optimizer", step, (groups,), {}, (), writes, modes, users_line()))


@contextlib.contextmanager
def _repeatably_and_eagerly() -> Iterator[None]:
    """These calls are part of the training run, so they too must give the same bits every time."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(capturing.deterministic_where_possible())
        stack.enter_context(cuda_graphs.uncollected())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _host_draws(device: torch.device) -> list[object]:
    """Changes whenever a random number is drawn on the host."""
    states: list[object] = [random.getstate()]
    if (numpy := sys.modules.get("numpy.random")) is not None:
        _, keys, *rest = numpy.get_state()
        states += keys.tobytes(), rest
    return [*states, torch.get_rng_state().tolist()] if device.type != "cpu" else states
