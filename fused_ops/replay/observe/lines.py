"""Follows the Python of a call line by line, and has `Reach` follow each line's names."""

import contextlib
import functools
import gc
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import cast

from torch import nn

from fused_ops._torch import capturing
from fused_ops.replay.guard import trusted
from fused_ops.replay.guard.bytecode import Names, names_by_line
from fused_ops.replay.guard.reach import Reach
from fused_ops.replay.guard.trusted import Trust
from fused_ops.replay.interception import Interceptor
from fused_ops.replay.observe.modes import Mode
from fused_ops.replay.trace import OUTSIDE, GraphBreak, Line

TraceFunction = Callable[[types.FrameType, str, object], "TraceFunction | None"]
_NO_NAMES = Names()


def users_line(frame: types.FrameType | None = None) -> Line:
    """Returns the innermost line of the user's own code on the stack."""
    frame = frame or inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and (
        not trusted.is_users(module := module_of(frame)) or trusted.is_trainers(module)
    ):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


class LineTracer:
    """Follows a call on the current thread with `sys.settrace`.

    `Observation` and `DryRun` fill in its `on_` methods.
    """

    def __init__(self, reach: Reach) -> None:
        self.reach, self.is_following = reach, True
        self._skipped: types.FrameType | None = None  # a frame that is ignored, with its callees
        self.uncompiled: set[nn.Module] = set()
        self._interceptors: list[Interceptor] = []
        self._thread, self._is_collecting = threading.get_ident(), False

    def on_call(self, frame: types.FrameType, trust: Trust) -> Trust:
        """Returns how closely to follow the frame."""
        return trust

    def on_return(self, frame: types.FrameType, result: object) -> None:
        """Sees the return of each frame whose lines are followed, or that `wants_return`."""

    def on_exception(self, error: BaseException, frame: types.FrameType) -> None:
        """Sees each followed frame that an exception reaches."""

    def wants_return(self, frame: types.FrameType) -> bool:
        return False

    def on_users_line(self, frame: types.FrameType, names: Names) -> None:
        raise NotImplementedError

    def on_users_instruction(self, frame: types.FrameType) -> None:
        raise NotImplementedError

    def on_break(self, graph_break: GraphBreak) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follows the code that runs inside the context."""
        try:
            gc.callbacks.append(self._after_collection)
            gc.callbacks.insert(0, self._before_collection)
            for is_asked in (True, False):  # Python 3.12 reports instructions only once it is asked
                sys._getframe().f_trace_opcodes = is_asked
            sys.settrace(self._trace_call)
            yield
        finally:
            self.stop()

    def stop(self) -> None:
        self.is_following = False
        if sys.gettrace() == self._trace_call:  # or else the code has started a debugger
            sys.settrace(None)
        for interceptor in self._interceptors:
            interceptor.uninstall()
        for callback in (self._before_collection, self._after_collection):
            if callback in gc.callbacks:
                gc.callbacks.remove(callback)

    def intercept(self, interceptor: Interceptor) -> None:
        """Installs it until the tracer stops."""
        self._interceptors.append(interceptor)
        interceptor.install()

    def is_intact(self) -> bool:
        """Tells whether every line so far was seen. An exception in a trace function unsets it."""
        return sys.gettrace() == self._trace_call

    def _before_collection(self, phase: str, _: object) -> None:
        """Pauses while the garbage collector runs, whose finalizers are no part of the call."""
        self._is_collecting |= phase == "start" and threading.get_ident() == self._thread

    def _after_collection(self, phase: str, _: object) -> None:
        self._is_collecting &= phase == "start"

    def _trace_call(self, frame: types.FrameType, event: str, _: object) -> TraceFunction | None:
        """Decides how closely to follow a new frame. This is the global trace function."""
        if self._is_collecting:
            return None
        if self._skipped is not None:
            if self.is_following and self._skipped.f_code is _MODE_CODE and _is_a_hook(frame):
                cause = "a hook runs in its backward pass"
                self.on_break(GraphBreak(cause, "remove the hook", users_line(frame)))
            return None
        if (compiled := capturing.compiled_module(frame)) is not None:
            self._run_uncompiled(compiled)
        code = frame.f_code
        trust = trusted.trust_in_code(code, module_of(frame))
        is_foreign = code is _MODE_CODE or (trust is Trust.NONE and _handles_a_signal(frame))
        trust = Trust.BLIND if is_foreign else self.on_call(frame, trust)
        if trust is Trust.BLIND:
            self._skipped = frame
        elif self.is_following:
            self._follow(frame, trust, None)
        if trust is not Trust.BLIND and trust is not Trust.INTERNAL and self.is_following:
            frame.f_trace_opcodes = trusted.is_users(module_of(frame))
            return self._trace_event
        frame.f_trace_lines = False
        return self._trace_event if trust is Trust.BLIND or self.wants_return(frame) else None

    def _run_uncompiled(self, module: nn.Module) -> None:
        """Has this thread call what is inside a compiled module, where its lines can be seen."""
        handler = functools.partial(capturing.call_uncompiled, module)
        self.uncompiled.add(module)
        self.intercept(Interceptor(module, "forward", handler))

    def _trace_event(self, frame: types.FrameType, event: str, result: object) -> TraceFunction:
        if event == "exception":
            self.on_exception(cast("tuple[type, BaseException]", result)[1], frame)
        elif event == "opcode" and self.is_following:
            self.on_users_instruction(frame)
        elif event == "line" and self.is_following:
            trust = trusted.trust_in_code(frame.f_code, module_of(frame))
            self._follow(frame, trust, frame.f_lineno)
        elif event == "return":
            if frame is self._skipped:
                self._skipped = None
            self.on_return(frame, result)
        return self._trace_event

    def _follow(self, frame: types.FrameType, trust: Trust, number: int | None) -> None:
        """Follows a line, or without a `number` the instructions that belong to none."""
        code = frame.f_code
        try:
            if number is None:
                self.reach.add_code(code)
            if trust is Trust.INTERNAL:
                return
            names = names_by_line(code, code.co_filename).get(number, _NO_NAMES)
            if number is not None and trusted.is_users(module_of(frame)):
                if "warn" in names.attributes | names.globals:
                    raise GraphBreak("it gives a warning", OUTSIDE)
                self.on_users_line(frame, names)
            self.reach.add_line(names, frame, trust)
        except Exception as error:
            self.on_break(graph_break_for(error).at(users_line(frame)))


def graph_break_for(error: Exception) -> GraphBreak:
    """Returns the graph break for what a user's object has raised when it was looked at."""
    if isinstance(error, GraphBreak):
        return error.at(None)
    return GraphBreak(f"it uses an object that cannot be inspected ({error!r})", OUTSIDE)


# This frame is skipped, since all that runs inside a torch function is torch's own.
_MODE_CODE = Mode.__torch_function__.__code__


def _is_a_hook(frame: types.FrameType) -> bool:
    """Tells whether the frame is the user's, and runs inside a backward pass."""
    if not (capturing.is_in_a_backward_pass() and trusted.is_users(module := module_of(frame))):
        return False
    return trusted.trust_in_code(frame.f_code, module) is Trust.NONE and not _handles_a_signal(
        frame
    )


def _stop_after_a_fork() -> None:
    """Stops observing in a child, such as a loader's worker, that is forked during a call."""
    if isinstance(tracer := getattr(sys.gettrace(), "__self__", None), LineTracer):
        tracer.stop()


os.register_at_fork(after_in_child=_stop_after_a_fork)


def _handles_a_signal(frame: types.FrameType) -> bool:
    """Tells whether this is the frame of a signal handler.

    A handler is given the frame that it interrupts, and is no part of the call.
    """
    given = (each if type(each) is tuple else (each,) for each in frame.f_locals.values())
    return any(each is frame.f_back for values in given for each in values)


def module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
