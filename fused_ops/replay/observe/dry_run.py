"""Runs a call that was shown to be pure once more, to trace it, and throws its results away.

Only this run meets stand-ins: copies of the tensors, and symbolic sizes. It must take the very
branches that the real call took, so it can do nothing that was not shown to be pure.
"""

import contextlib
import threading
import types
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fused_ops import pyg
from fused_ops._torch import capturing
from fused_ops.replay.guard import trusted
from fused_ops.replay.guard.arguments import Field, Unreadable, is_text
from fused_ops.replay.guard.bytecode import Names
from fused_ops.replay.guard.history import Pattern
from fused_ops.replay.guard.trusted import Trust
from fused_ops.replay.interception import (
    Handler,
    Interceptor,
    bypassed,
    following_len,
    installed,
    passing_by,
)
from fused_ops.replay.observe import omitted_sizes
from fused_ops.replay.observe.lines import LineTracer, users_line
from fused_ops.replay.observe.observation import Observation, stepped_by
from fused_ops.replay.observe.outputs import Outputs
from fused_ops.replay.observe.sizes import stop
from fused_ops.replay.observe.stop import Stop
from fused_ops.replay.observe.tracer import Tracer
from fused_ops.replay.record import cuda_graphs, optimizers
from fused_ops.replay.trace import OUTSIDE, Call, Dim, GraphBreak, first_line, values_in

# A run patches layers while it lasts, and two runs at once would put back each other's classes.
_one_at_a_time = threading.RLock()


class DryRun(LineTracer):
    """Repeats an observed call on stand-ins, and holds its `trace` and its `outputs`."""

    def __init__(self, observation: Observation, pattern: Pattern) -> None:
        """Makes the run. Raises `GraphBreak`."""
        super().__init__(observation.reach)
        self._observation, self._path = observation, iter(observation.path)
        self._tracer = Tracer(observation.device, self.reach)
        self.trace, self.copy_of = self._tracer.trace, self._tracer.copy_of
        self._first_break: GraphBreak | None = None  # the user's code may catch its `Stop`
        self.schedulers: list[LRScheduler] = []
        # A replay steps the schedulers last, which matters if one calls a function of the user's.
        # This is the index in `trace.calls` at which the first such scheduler stepped.
        self._callback_at: int | None = None
        extras = observation.arguments.extras
        self.extras = {  # the batches' extras that the call may have read
            field: value
            for field, value in extras.items()
            if (trusted.is_scalar(value) or id(value) in self.reach.objects)
            and self.reach.is_named(str(field[1]))
        }
        self.texts: list[Field] = []  # lists of strings that the call only moved or cloned
        try:
            with _one_at_a_time, self._undoing_side_effects():
                self.outputs = self._run(pattern)
        except Stop as stopped:
            raise self._first_break or stopped.graph_break from None
        except GraphBreak:
            raise
        except Exception as error:
            line = users_line([*_frames_of(error)][-1])
            raise GraphBreak(
                f"it could not be traced ({first_line(error)})", OUTSIDE, line
            ) from None
        finally:
            self._tracer.forget()

    def _run(self, pattern: Pattern) -> Outputs:
        observation, tracer = self._observation, self._tracer
        sizes = iter(zip(pattern, observation.arguments.sizes, strict=True))
        for size, actual in zip(pattern, observation.arguments.sizes, strict=True):
            if isinstance(size, Dim):
                tracer.shapes.dims.add(size, actual)

        def stand_in(tensor: Tensor) -> Tensor:
            return tracer.add_input(tensor, [next(sizes)[0] for _ in tensor.shape])

        def integer(_: int) -> object:
            return tracer.sizes.symbolic(*next(sizes))

        args, kwargs = observation.mirror.build(stand_in, integer, self.extras, self.reach.objects)
        attributes = [dict(vars(tracer.copy_of(value))) for value in self.trace.inputs]
        stepped = observation.stepped.values()
        interceptors = [Interceptor(each, "step", self._step_of(each)) for each in stepped]
        if any(map(is_text, observation.arguments.extras.values())) and pyg.is_imported():
            interceptors.append(passing_by(self._passes_text))
        with installed(interceptors), tracer, self.following():
            result = observation.function(*args, **kwargs)
            is_intact = self.is_intact()
        if self._first_break or not is_intact or next(self._path, None) is not None:
            stop(*_TOOK_ANOTHER_PATH)
        for value, before in zip(self.trace.inputs, attributes, strict=True):
            if [*map(id, vars(tracer.copy_of(value)).values())] != [*map(id, before.values())]:
                stop("it sets an attribute of a tensor that it is given", OUTSIDE)
        stored = [each._replace(value=each.mapping[each.key]) for each in self.reach.overwritten()]
        if self._callback_at is not None and (stored or self._written_since(self._callback_at)):
            stop("a scheduler's function may read what it writes later", "step the scheduler last")
        return Outputs(result, observation.mirror, stored, tracer, self.reach.objects)

    @contextlib.contextmanager
    def _undoing_side_effects(self) -> Iterator[None]:
        """Restores the user's objects, which a run that stops halfway may have left changed."""
        device, snapshot = self._observation.device, self.reach.snapshot
        generators = {torch.default_generator, cuda_graphs.backend.generator(device)}
        random_states = {each: each.get_state() for each in generators}
        modules = [each for each in self.reach.objects.values() if isinstance(each, nn.Module)]
        is_grad_enabled, drew_on_the_host = torch.is_grad_enabled(), False
        kept = [
            each._replace(value=each.mapping[each.key]) for each in self._observation.overwritten
        ]
        try:
            bypassed.set(True)
            with pyg.patched_meanwhile(modules):
                yield
        finally:
            bypassed.set(False)
            torch.set_grad_enabled(is_grad_enabled)
            for generator, state in random_states.items():
                if not torch.equal(generator.get_state().cpu(), state.cpu()):
                    drew_on_the_host |= generator.device.type != device.type
                    generator.set_state(state)
            for mapping, key, value in (*self.reach.overwritten(), *kept):
                mapping[key] = value
            if (changed := snapshot.change()) is not None:
                self.reach.restore()
        if changed is not None:
            raise GraphBreak(f"it changes `{changed}`", OUTSIDE)
        if drew_on_the_host:
            raise GraphBreak("it draws random numbers on the host", "draw them on the device")

    def _passes_text(self, value: object) -> bool:
        """Tells whether a stand-in is for a list of strings, which a move or a clone keeps."""
        if type(value) is not Unreadable or not vars(value)["is_text"]:
            return False
        extras, name = self._observation.arguments.extras, vars(value)["name"]
        self.texts += (field for field in extras if field[1] == name and is_text(extras[field]))
        return True

    def _step_of(self, stepped: Optimizer | LRScheduler) -> Handler:
        """Returns what takes the place of `step`: it notes the step, and does not make it."""
        optimizer = stepped if isinstance(stepped, Optimizer) else stepped.optimizer
        label, settings = type(stepped).__name__, optimizers.settings_of(optimizer)

        def step(_: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            if any(each is not None for each in (*args, *kwargs.values())):
                stop(f"{label}.step is given an argument", OUTSIDE)
            if isinstance(stepped, LRScheduler):
                is_read = any(id(group) in self.reach.objects for group in optimizer.param_groups)
                is_read |= any(
                    map(self.reach.is_named, vars(stepped).keys() - {"optimizer", "step"})
                )
                if is_read or type(stepped).__module__ != LRScheduler.__module__:
                    stop(
                        f"it steps {label}, and may read the new rate", "step that outside the call"
                    )
                self.schedulers.append(stepped)
                if self._callback_at is None and _calls_back(stepped):
                    self._callback_at = len(self.trace.calls)
                return
            if self.schedulers:
                stop("a scheduler steps before an optimizer", "step the scheduler last")
            if (graph_break := optimizers.why_not_fused(stepped)) is not None:
                stop(graph_break.cause, graph_break.remedy)
            if optimizers.settings_of(stepped) != settings:
                stop(f"it changes the settings of {label} for one step", OUTSIDE)
            if self._has_written_a_rate(stepped):  # a replay reads the rates before it starts
                stop(f"it writes the rate of {label}", OUTSIDE)
            self._trace_update(stepped)

        return step

    def _has_written_a_rate(self, optimizer: Optimizer) -> bool:
        """Tells whether the call has written in place to a learning rate that is a tensor."""
        rates = [each["lr"] for each in optimizer.param_groups if isinstance(each["lr"], Tensor)]
        tensors = self._written_since(0)
        with capturing.no_function_modes():
            return any(capturing.is_alias(tensor, rate) for tensor in tensors for rate in rates)

    def _written_since(self, place: int) -> list[Tensor]:
        """Returns the tensors of the state that the calls from that place on have written."""
        memories = {value.memory for call in self.trace.calls[place:] for value in call.writes}
        return [tensor for value, tensor in self.trace.state.items() if value.memory in memories]

    def _trace_update(self, optimizer: Optimizer) -> None:
        tracer = self._tracer
        self.reach.add_stepped(optimizer)
        with capturing.no_function_modes():
            groups = [[*map(tracer.value_of, each["params"])] for each in optimizer.param_groups]
        update, writes = optimizers.RecordedUpdate(optimizer), tuple(values_in(groups))
        tracer.shapes.append(
            Call("optimizer", update, (groups,), {}, (), writes, tracer.modes(), users_line())
        )

    def on_call(self, frame: types.FrameType, trust: Trust) -> Trust:
        if stepped_by(frame) is not None:
            stop("it steps by a method that it has kept", "call `optimizer.step()`")
        omitted_sizes.fill_in(self._tracer, frame)
        return trust

    def on_return(self, frame: types.FrameType, result: object) -> None:
        omitted_sizes.note_result(self._tracer, frame, result)

    def on_users_line(self, frame: types.FrameType, names: Names) -> None:
        self.on_users_instruction(frame)
        if "len" in names.globals and "len" not in frame.f_globals:
            self.intercept(following_len(frame.f_globals))

    def on_users_instruction(self, frame: types.FrameType) -> None:
        if next(self._path, None) != (id(frame.f_code), frame.f_lasti):
            raise Stop(GraphBreak(*_TOOK_ANOTHER_PATH, users_line(frame)))

    def on_exception(self, error: BaseException, frame: types.FrameType) -> None:
        if isinstance(error, Stop) and self._first_break is None:
            self._first_break = error.graph_break.at(users_line(frame))

    def on_break(self, graph_break: GraphBreak) -> None:
        raise Stop(graph_break)


_TOOK_ANOTHER_PATH = "it branches on the type of a size, or on which object it is given", OUTSIDE


def _calls_back(scheduler: LRScheduler) -> bool:
    """Tells whether it holds a function, as `LambdaLR` does, or a scheduler that may."""
    held = (value for name, value in vars(scheduler).items() if name != "step")
    members = (each for value in held for each in (value if type(value) is list else [value]))
    return any(callable(each) or isinstance(each, LRScheduler) for each in members)


def _frames_of(error: Exception) -> Iterator[types.FrameType]:
    traceback = error.__traceback__
    while traceback is not None:
        yield traceback.tb_frame
        traceback = traceback.tb_next
