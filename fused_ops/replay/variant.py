"""A variant is one traced path through a call, with its guards, program and recordings."""

import operator
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import cast

import torch
from torch import Tensor

from fused_ops._torch import capturing
from fused_ops._torch.accumulators import Accumulators
from fused_ops.replay.guard.arguments import Arguments, is_text
from fused_ops.replay.guard.history import Pattern
from fused_ops.replay.guard.snapshot import is_same
from fused_ops.replay.observe.dry_run import DryRun
from fused_ops.replay.observe.observation import Observation, line_of
from fused_ops.replay.observe.outputs import host_size
from fused_ops.replay.pad import buckets
from fused_ops.replay.pad.program import Program
from fused_ops.replay.pad.sizes import Counts
from fused_ops.replay.record import optimizers
from fused_ops.replay.record.cuda_graphs import Arena
from fused_ops.replay.record.differentiable import Backwards, DifferentiableRecording
from fused_ops.replay.record.effects import Effects
from fused_ops.replay.record.recording import Recording, WholeRecording
from fused_ops.replay.trace import OUTSIDE, Dim, Function, GraphBreak, Value, evaluate, first_line

_STAGES = {"backward": "backward", "optimizer": "update"}
_KEEP_IT = "keep that the same from call to call"
_LARGEST_INT = torch.iinfo(torch.int64).max
_grad = operator.attrgetter("grad")


class Variant:
    """Replays a call that has this `key`, if its sizes fit the pattern and the guards hold."""

    def __init__(
        self,
        key: Hashable,
        observation: Observation,
        pattern: Pattern,
        lock: AbstractContextManager[object],
        count_backward: Callable[[str], None],
    ) -> None:
        """Traces a call that was observed to be pure. Raises `GraphBreak`."""
        run = DryRun(observation, pattern)
        self.key, self.replays, trace = key, 0, run.trace
        if all(value.device != trace.device for value in trace.values):
            raise GraphBreak("nothing is replayed on the CPU", "")
        for value, tensor in trace.state.items():
            if run.copy_of(value).requires_grad != tensor.requires_grad:
                raise GraphBreak(
                    "it leaves a tensor's requires_grad changed", "change that outside"
                )
        self.effects = Effects(trace)
        try:
            self.program = Program(trace)
        except (ArithmeticError, RuntimeError) as error:  # as for a constant beyond int64
            raise GraphBreak(f"it could not be padded ({first_line(error)})", OUTSIDE) from None
        names = {call.name for call in trace.calls}
        self.stages = ["forward", *(stage for name, stage in _STAGES.items() if name in names)]
        self.recordings: dict[buckets.Bucket, dict[Arena, Recording]] = {}
        self._backwards = (
            Backwards(self.program, lock, count_backward)
            if self.program.is_differentiable
            else None
        )
        self._outputs, self._schedulers, self._extras = run.outputs, run.schedulers, run.extras
        self._texts = {*run.texts}
        self._function, self._reach = observation.function, observation.reach
        self._pattern, self._lines = pattern, observation.lines
        # Where each dim is found among `Arguments.sizes`.
        self._dim_places = {size: at for at, size in enumerate(pattern) if isinstance(size, Dim)}
        self._guards = *trace.size_guards.values(), *trace.data_guards.values()
        self._reached_argument_ids = self._reached_among(observation.arguments)

        self._state, self._parameters = [*trace.state.values()], [*self.effects.parameters.values()]
        # These must have no hooks, which a replay would skip, or run when eager code does not.
        self._hookless = (
            self._backwards.dependencies.partly_used if self._backwards else self._parameters
        )
        self._accumulators = Accumulators(self._parameters)
        self._layouts = capturing.Layouts(self._state)
        self._addresses = [*map(Tensor.data_ptr, self.effects.held)]
        # Keeps that memory alive, so that no new tensor can get one of those addresses.
        self._kept = [tensor.detach() for tensor in self.effects.held]
        self._lacked_grads = [value not in trace.had_grad for value in self.effects.parameters]

    def admit(self, function: Function, arguments: Arguments) -> Counts | GraphBreak:
        """Returns the batch's sizes, or the guard that fails.

        Raises `GraphBreak` if observing the call again would not help.
        """
        sizes = arguments.sizes
        counts = {dim: sizes[at] for dim, at in self._dim_places.items()}
        if sizes != [size if type(size) is int else counts[size] for size in self._pattern]:  # type: ignore[index]
            return GraphBreak("its shapes keep changing", "vary the numbers of rows alone")
        if (label := self._reach.snapshot.change()) is not None:
            is_a_setting = "'s " in label  # such as "Adam's eps"
            remedy = _KEEP_IT if is_a_setting else "hold it in a tensor, and write that in place"
            return GraphBreak(f"`{label}` keeps changing", remedy, line_of(label, self._lines))
        if (changed := self._other_change(function, arguments)) is not None:
            return GraphBreak(f"{changed} keeps changing", _KEEP_IT)
        self._require_no_hooks_or_aliases(arguments)

        def look_up(term: Dim | Value) -> object:
            if isinstance(term, Dim):
                return host_size(term, counts)
            state = self.program.trace.state
            return state[term] if term in state else arguments.tensors[term.index]

        try:
            for dim, recipe in self.program.trace.measured.items():
                counts[dim] = cast("int", evaluate(recipe, look_up))
        except (ArithmeticError, IndexError, RuntimeError):  # the call itself may raise it
            raise GraphBreak("a size cannot be worked out for this batch", "") from None
        for dim, least in self.program.dims.items():
            if counts[dim] < least:
                raise GraphBreak("a batch has too few rows or edges", "")
        for count in counts.values():
            if not -_LARGEST_INT <= count <= _LARGEST_INT:
                raise GraphBreak("it is given an int that torch cannot hold", "")
        for formula, outcome, line in self._guards:
            try:
                holds = is_same(evaluate(formula, look_up), outcome)
            except (ArithmeticError, IndexError, RuntimeError):  # the call itself will raise it
                holds = False
            if not holds:
                cause = "it reads a size or a number that keeps changing"
                return GraphBreak(cause, "keep it a tensor, and decide with `torch.where`", line)
        return counts

    def bucket_for(self, counts: Counts) -> buckets.Bucket:
        return buckets.choose([counts[dim] for dim in self.program.dims], self.recordings)

    def is_recorded(self, bucket: buckets.Bucket, arena: Arena) -> bool:
        """Tells whether there is a recording for this bucket and arena.

        Its backward pass, if it has one, must start from the results that now get gradients.
        """
        recording = self.recordings.get(bucket, {}).get(arena)
        if isinstance(recording, DifferentiableRecording):
            return recording.seeds.keys() == recording.backwards.seeds
        return recording is not None

    def record(
        self, bucket: buckets.Bucket, arena: Arena, arguments: Arguments, counts: Counts
    ) -> None:
        """Records the program at that size, in place of the smallest if there are too many.

        Raises `GraphBreak`.
        """
        if bucket not in self.recordings and len(self.recordings) >= buckets.MOST:
            del self.recordings[min(self.recordings, key=sum)]
        program = self.program
        capacities = dict(zip(program.dims, bucket, strict=True))
        given = program, self.effects, capacities, arena, self._inputs(arguments), counts
        try:
            with torch.inference_mode(False):
                if self._backwards is not None:
                    recording: Recording = DifferentiableRecording(self._backwards, *given)
                else:
                    recording = WholeRecording(*given)
        except (ArithmeticError, RuntimeError) as error:  # such as for want of memory
            cause = f"it could not be recorded ({first_line(error)})"
            raise GraphBreak(cause, "leave it uncaptured") from error
        self.recordings.setdefault(bucket, {})[arena] = recording

    def replay(
        self, bucket: buckets.Bucket, arena: Arena, arguments: Arguments, counts: Counts
    ) -> object:
        self.replays += 1
        tensors = self.recordings[bucket][arena](self._inputs(arguments), counts)
        result = self._outputs.build(tensors, arguments, counts)
        for scheduler in self._schedulers:
            scheduler.step()
        return result

    def _inputs(self, arguments: Arguments) -> list[Tensor]:
        """Returns the tensors for the program's inputs, which are a trace's first values."""
        return [arguments.tensors[value.index] for value in self.program.inputs]

    def _reached_among(self, arguments: Arguments) -> list[int | None]:
        """Returns the id of each argument that the call also reaches by a name, and else None.

        Such an argument was traced as that very object, so no other can take its place.
        """
        ids = map(id, (*arguments.tensors, *arguments.containers, *arguments.extras.values()))
        return [each if each in self._reach.objects else None for each in ids]

    def _other_change(self, function: Function, arguments: Arguments) -> str | None:
        """Names what differs from the traced call, among the things that no snapshot covers."""
        if function != self._function:
            return "its function"
        addresses = [*map(Tensor.data_ptr, self.effects.held)]
        if addresses != self._addresses or not self._layouts.match(self._state):
            return "a parameter's storage or requires_grad"
        if [grad is None for grad in map(_grad, self._parameters)] != self._lacked_grads:
            return "which parameters have a gradient"
        if self._reached_among(arguments) != self._reached_argument_ids:
            return "an argument that it also reads as a variable"
        for field, value in self._extras.items():
            if not is_same(arguments.extras[field], value):
                return f"the batch's `{field[1]}`"
        for field in self._texts:
            if not is_text(arguments.extras[field]):
                return f"the batch's `{field[1]}`"
        return None

    def _require_no_hooks_or_aliases(self, arguments: Arguments) -> None:
        """Raises `GraphBreak` if a hook or an alias could tell a replay from the eager call."""
        if capturing.any_has_hooks(self._hookless) or self._accumulators.have_hooks():
            raise GraphBreak("a parameter has a hook", "remove the hook")
        for update in self.effects.updates:
            if (graph_break := optimizers.why_not_fused(update.optimizer)) is not None:
                raise graph_break
        if self._backwards is not None and self._backwards.graph_break is not None:
            raise self._backwards.graph_break.at(None)
        self.effects.require_no_aliases(arguments.tensors)
