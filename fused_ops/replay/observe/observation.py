"""Makes a call for real, exactly as written, and finds out whether its Python is pure.

It also notes the parts that the call is made of, in case only they can be replayed.
"""

import collections
import inspect
import types
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from fused_ops._torch import capturing
from fused_ops.replay.guard import snapshot
from fused_ops.replay.guard.arguments import Arguments, Mirror
from fused_ops.replay.guard.bytecode import Names
from fused_ops.replay.guard.reach import Reach
from fused_ops.replay.guard.trusted import Trust
from fused_ops.replay.interception import CALL, bypassed
from fused_ops.replay.observe.lines import LineTracer, graph_break_for, module_of, users_line
from fused_ops.replay.observe.modes import Repeatable
from fused_ops.replay.trace import OUTSIDE, Function, GraphBreak, Line

LEAST_WORK = 6  # torch functions; fewer run faster than a replay's own copies and checks
_MOST_INSTRUCTIONS = 500_000
# A call that enters one module, or steps one optimizer, more often than this is taken to hold a
# loop, such as a whole epoch.
_LOOP_CALLS, _LOOP_STEPS = 16, 2
_LOOP_REMEDY = "capture the loop's body"


class Entry(NamedTuple):
    """A method by which the call enters a part: a module, an optimizer or something captured."""

    owner: object
    method: str


class Observation(LineTracer):
    """One eager call, followed line by line. It was pure if it ends with no `graph_break`."""

    def __init__(
        self,
        function: Function,
        arguments: Arguments,
        device: torch.device,
        on_loop: Callable[["Observation"], None],
    ) -> None:
        """Prepares to observe. `on_loop` is called if observing stops early because of a loop."""
        super().__init__(Reach())
        self.function, self.arguments, self.device = function, arguments, device
        self.mirror = Mirror(arguments)
        self.graph_break: GraphBreak | None = None
        self.path: list[tuple[int, int]] = []  # the user's instructions, as they ran
        self.overwritten: list[snapshot.Entry] = []  # attributes that it sets without reading
        self.parts: dict[tuple[int, str], Entry] = {}  # without those inside another part
        self.stepped: dict[int, Optimizer | LRScheduler] = {}
        self._mode, self._on_loop = Repeatable(), on_loop
        self._entered = collections.Counter[tuple[int, str]]()
        # The part that is running, with its frame and the work that was done before it.
        self._running_part: tuple[types.FrameType, Entry, int] | None = None
        self.last_line: Line | None = None  # of the user's own code
        # For each name, the last line that stored it, or failing that the last line that used it.
        self.lines: dict[str, Line] = {}
        self._stored: set[str] = set()

    @property
    def work(self) -> int:
        """Counts the torch functions so far that have returned a tensor."""
        return self._mode.work

    def run(self) -> object:
        """Makes the call, and returns its result."""
        arguments, settings = self.arguments, capturing.settings(self.device)
        named_tuples = (
            kind for kind in arguments.key if isinstance(kind, type) and hasattr(kind, "_make")
        )
        roots = self.function, *arguments.objects, *map(type, arguments.containers), *named_tuples
        try:
            self.reach.add_roots(roots)
        except Exception as error:
            self.on_break(graph_break_for(error))
        try:
            bypassed.set(True)
            self._mode.__enter__()
            # Hooks in a backward pass are seen only on this thread.
            with torch.autograd.set_multithreading_enabled(False), self.following():
                result = self.function(*arguments.args, **arguments.kwargs)
                if not self.is_intact():
                    self.on_break(GraphBreak("it sets a trace function", OUTSIDE))
        finally:
            self.stop()
        self.overwritten = self.reach.overwritten() if self.graph_break is None else []
        if self.graph_break is None and (changed := self.reach.snapshot.change()) is not None:
            self.on_break(
                GraphBreak(f"it changes `{changed}`", OUTSIDE, line_of(changed, self.lines))
            )
        if settings != capturing.settings(self.device):
            self.on_break(GraphBreak("it leaves one of torch's settings changed", OUTSIDE))
        return result

    def stop(self) -> None:
        super().stop()
        capturing.leave_mode(self._mode)
        bypassed.set(False)

    def on_break(self, graph_break: GraphBreak) -> None:
        """Keeps the first break. The call goes on, and only its parts are still noted."""
        self.graph_break, self.is_following = self.graph_break or graph_break, False

    def on_users_line(self, frame: types.FrameType, names: Names) -> None:
        self.on_users_instruction(frame)
        if len(self.path) > _MOST_INSTRUCTIONS:
            raise GraphBreak("it runs too many lines", "capture one step, and not the loop")
        self._stored |= names.stored
        used = (names.globals | names.attributes | names.cells) - self._stored | names.stored
        self.last_line = users_line(frame)
        self.lines.update(dict.fromkeys(used, self.last_line))

    def on_users_instruction(self, frame: types.FrameType) -> None:
        self.path.append((id(frame.f_code), frame.f_lasti))

    def on_call(self, frame: types.FrameType, trust: Trust) -> Trust:
        if capturing.enters_compiled_code(frame):  # the compiler must meet neither mode nor tracer
            cause = "it calls compiled code"
            self.on_break(GraphBreak(cause, "leave out `torch.compile`", users_line(frame)))
            self.stop()
        elif capturing.enters_a_trace(frame):
            self.on_break(GraphBreak("it calls `torch.jit.trace`", OUTSIDE, users_line(frame)))
            self.stop()
        elif capturing.enters_nested_tensors(frame):
            cause, remedy = "it may use nested tensors", "pass `enable_nested_tensor=False`"
            self.on_break(GraphBreak(cause, remedy, users_line(frame)))
            self.stop()
        elif _enters_a_loader(frame):
            self.on_break(GraphBreak("it iterates over a loader", _LOOP_REMEDY, users_line(frame)))
        elif (stepped := stepped_by(frame)) is not None:
            self.stepped[id(stepped)] = stepped
            self._count_entry(Entry(stepped, "step"), _LOOP_STEPS)
            if not _has_closure(frame):
                return Trust.BLIND
            self.on_break(GraphBreak("`step` is given a closure", OUTSIDE, users_line(frame)))
        elif self._running_part is None and (entry := self._entry_of(frame, trust)) is not None:
            self._running_part = frame, entry, self.work
        return trust

    def wants_return(self, frame: types.FrameType) -> bool:
        return self._running_part is not None and frame is self._running_part[0]

    def on_return(self, frame: types.FrameType, result: object) -> None:
        if self._running_part is not None and frame is self._running_part[0]:
            (_, entry, work), self._running_part = self._running_part, None
            if self.work - work >= LEAST_WORK or not isinstance(entry.owner, nn.Module):
                self.parts[id(entry.owner), entry.method] = entry
                self._count_entry(entry, _LOOP_CALLS)

    def _count_entry(self, entry: Entry, most: int) -> None:
        """Counts a call of a part, and stops observing once an impure call proves to be a loop."""
        self._entered[key := (id(entry.owner), entry.method)] += 1
        if self._entered[key] > most and self.graph_break is not None:
            self.stop()
            self.graph_break = GraphBreak("it runs a loop of steps", _LOOP_REMEDY, users_line())
            self._on_loop(self)

    def _entry_of(self, frame: types.FrameType, trust: Trust) -> Entry | None:
        """Returns the part that the frame enters, if an interceptor could stand there."""
        code = frame.f_code
        if code.co_varnames[:1] != ("self",) or code.co_flags & inspect.CO_GENERATOR:
            return None
        if module_of(frame) == "fused_ops.replay.replayer" and code.co_name == CALL:
            return Entry(frame.f_locals["self"], CALL)
        is_call = code is capturing.MODULE_CALL_CODE
        if not (is_call or (trust is Trust.NONE and not code.co_name.startswith("__"))):
            return None
        if not isinstance(owner := frame.f_locals.get("self"), nn.Module):
            return None
        if any(owner in [*each.modules()][1:] for each in self.uncompiled):
            return None  # the compiler must not meet an interceptor
        name, own_name = CALL if is_call else code.co_name, getattr(self.function, "__name__", CALL)
        if owner is getattr(self.function, "__self__", None):  # a call is no part of itself
            is_own_call = "call" in own_name and own_name.startswith("_")
            if name == own_name or (is_own_call and name in (CALL, "forward")):
                return None
        if not is_call and hasattr(type(owner), "propagate"):  # PyG calls a layer's methods
            return None
        method = inspect.unwrap(getattr(type(owner), name, object))
        is_method = isinstance(method, types.FunctionType) and method.__code__ is code
        return Entry(owner, name) if is_call or is_method else None


def line_of(label: str, lines: Mapping[str, Line]) -> Line | None:
    """Returns the line that used the place with a label such as "Trainer.steps"."""
    return lines.get(label.rpartition(".")[2])


def stepped_by(frame: types.FrameType) -> Optimizer | LRScheduler | None:
    """Returns the optimizer or the scheduler whose `step`, or a wrapper of it, the frame runs."""
    code = frame.f_code
    if code.co_name not in ("step", "wrapper") or not module_of(frame).startswith("torch.optim"):
        return None
    variables = frame.f_locals
    if "opt_ref" in variables:  # a scheduler's wrapper of the optimizer's
        owner = variables["opt_ref"]()
    else:
        owner = variables.get("self") or next(iter(variables.get("args", ())), None)
    return owner if isinstance(owner, (Optimizer, LRScheduler)) else None


def _enters_a_loader(frame: types.FrameType) -> bool:
    is_iter = frame.f_code.co_name == "__iter__"
    return is_iter and issubclass(type(frame.f_locals.get("self")), DataLoader)


def _has_closure(frame: types.FrameType) -> bool:
    variables = frame.f_locals
    given = *variables.get("args", ()), *variables.get("kwargs", {}).values()
    return any(map(callable, (*given, variables.get("closure"))))
