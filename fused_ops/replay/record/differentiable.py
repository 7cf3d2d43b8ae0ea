"""A recording in two graphs, forward and backward, behind one node of autograd's graph.

The forward pass holds its arena until its backward pass, or until its results are dropped. The
recorded backward pass starts from a fixed set of results, and uses up the activations. Any other
is worked out by running the program again, eagerly, on the inputs that the arena still holds.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops._torch import capturing, dispatcher
from fused_ops.replay.pad.program import Program
from fused_ops.replay.pad.sizes import Counts
from fused_ops.replay.record import cuda_graphs
from fused_ops.replay.record.dependencies import Dependencies
from fused_ops.replay.record.effects import Effects
from fused_ops.replay.record.recording import (
    SECOND_TIME,
    Bundle,
    Recording,
    copy_into_padded,
    live_part,
)
from fused_ops.replay.trace import GraphBreak, Value

Grads = Sequence[Tensor | None]
_SMALL, _MOST_COPIED = 1 << 20, 1 << 24  # elements
_ONE_BY_ONE = "compute each in a call of its own"
_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: a parameter or an argument of a captured model, since its forward pass"
)


class Backwards:
    """How the backward passes of one program go. All its recordings share it."""

    def __init__(
        self, program: Program, lock: AbstractContextManager[object], count: Callable[[str], None]
    ) -> None:
        """Finds the dependencies. `count` gets why each pass ran eagerly, or "" for a replay."""
        self.lock, self.count, self.dependencies = lock, count, Dependencies(program)
        # The results from which the recorded pass starts. It narrows to those that the loss uses,
        # since a zero gradient for another would give NaN wherever it met an infinity.
        self.seeds = frozenset(at for at, each in enumerate(program.results) if each.requires_grad)
        self.graph_break: GraphBreak | None = None  # once a pass has shown that replays do not pay
        # The state that each forward pass copies, in case it is written before a pass is repeated.
        self.copied = [
            value
            for value, tensor in program.state.items()
            if value in program.written or not (value.requires_grad or tensor.numel() > _SMALL)
        ]
        if self.dependencies.are_separable():  # an optimizer may step between their passes
            self.copied += (each for each in program.state if each.requires_grad)
            if sum(program.state[each].numel() for each in self.copied) > _MOST_COPIED:
                raise GraphBreak("it is large, and its results are independent", _ONE_BY_ONE)


class DifferentiableRecording(Recording):
    """Its sources are the inputs and then the parameters that a gradient can reach."""

    def __init__(
        self,
        backwards: Backwards,
        program: Program,
        effects: Effects,
        capacities: Counts,
        arena: cuda_graphs.Arena,
        tensors: list[Tensor],
        counts: Counts,
    ) -> None:
        self.backwards = backwards
        super().__init__(program, effects, capacities, arena, tensors, counts)

    def _record(self) -> None:
        program, state = self.program, self.program.state
        self.sources, self._copied = self.backwards.dependencies.sources, self.backwards.copied
        self._parameters = [state[value] for value in self.sources if value in state]
        self._is_source = [value in self.sources for value in program.inputs]
        self._input_sources = self.sources[: sum(self._is_source)]
        self.seeds = {at: self.buffer_for(program.results[at]) for at in self.backwards.seeds}
        given: dict[Value, Tensor] = {}
        results: list[Tensor] = []
        saved: set[int] = set()

        def note(tensor: Tensor) -> Tensor:
            saved.add(tensor.untyped_storage().data_ptr())
            return tensor.detach()

        def forward() -> tuple[list[Tensor], Bundle]:
            before = Bundle({value.index: state[value] for value in self._copied})
            given.update(self._stand_ins())
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                results[:] = program.run(given, self.capacities)
            return [each.detach() for each in results], before

        def backward() -> Bundle:
            ends = [results[at] for at in self.seeds], [given[value] for value in self.sources]
            with torch.autocast(self.arena.device.type, enabled=False):
                grads = torch.autograd.grad(*ends, [*self.seeds.values()], allow_unused=True)
            return Bundle(dict(enumerate(grads)))

        self._graph = self.arena.record(forward, self.effects.held)
        self._backward_graph = self.arena.record(backward, ())
        self.watched = {value: each for value, each in state.items() if not each.is_inference()}
        self.is_saved = [
            each.untyped_storage().data_ptr() in saved for each in self.watched.values()
        ]
        self._upstream = self.backwards.dependencies.chained()

    def __call__(self, tensors: list[Tensor], counts: Counts) -> Sequence[Tensor]:
        forward = ForwardPass(self, tensors, counts)
        inputs = itertools.compress(tensors, self._is_source)
        results = [*_Replay.apply(forward, *inputs, *self._parameters)]
        for at, upstream in self._upstream.items():
            earlier = {each: results[each] for each in upstream}
            results[at] = _Result.apply(forward, at, earlier, results[at], *earlier.values())
        return results

    def replay_forward(self, tensors: list[Tensor], counts: Counts) -> list[Tensor]:
        self.arena.enter()
        self._copy_in(tensors, counts)
        self._graph.replay()
        torch.autograd.graph.increment_version(self.effects.written)
        return self._copy_out(self._graph.made[0], counts)

    def replay_backward(self, grads: Mapping[int, Tensor], counts: Counts) -> Grads:
        self.arena.enter()
        copy_into_padded([*self.seeds.values()], [grads[at] for at in self.seeds], [], [])
        self._backward_graph.replay()
        found = self._backward_graph.made.copies()
        return self.unpadded([*map(found.get, range(len(self.sources)))], counts)

    def unpadded(self, grads: list[Tensor | None], counts: Counts) -> Grads:
        """Cuts the padding off the gradients of the sources."""
        for at, value in enumerate(self._input_sources):
            if (grad := grads[at]) is not None:
                grads[at] = live_part(grad, value, counts)
        return grads

    def copy_weights(self) -> dict[Value, Tensor]:
        """Returns copies of the parameters, which `.data` or a fused optimizer can write unseen."""
        values = self.sources[len(self._input_sources) :]
        copies = Bundle(dict(enumerate(self._parameters))).copies()
        return {value: copies[at] for at, value in enumerate(values)}

    def as_before(self) -> dict[Value, Tensor]:
        """Returns new leaves for all that the last forward pass was given."""
        self.arena.enter()
        before, given = self._graph.made[1].copies(), self._stand_ins()
        for value in (*self.program.inputs, *self.program.counts.values(), *self.program.written):
            given[value] = given[value].detach().clone().requires_grad_(value.requires_grad)
        for value in self._copied:
            given[value] = before[value.index].clone().requires_grad_(value.requires_grad)
        return given


class _Changed(NamedTuple):
    """The state that has been written since a forward pass."""

    values: list[Value]
    saved: bool  # whether the recorded backward pass would read any of them


class ForwardPass:
    """One replayed forward pass, whose backward pass is still to come."""

    def __init__(
        self, recording: DifferentiableRecording, tensors: list[Tensor], counts: Counts
    ) -> None:
        self.recording, self.counts, self.tensors = recording, counts, tensors
        self._generator = cuda_graphs.backend.generator(recording.arena.device)
        self._draws, self._has_activations = self._generator.get_state(), True
        self._versions: list[int] = []
        self._weights: dict[Value, Tensor] = {}  # as they were, if another pass may follow
        self._first_seeds: set[int] | None = None
        self._spent: set[int] = set()  # the results whose graph a backward pass has freed
        self._input_versions = [each.requires_grad and capturing.version(each) for each in tensors]
        # What has been sent to each result on behalf of those that were computed from it.
        self.relayed: dict[int, Tensor] = {}

    def replay(self) -> list[Tensor]:
        results = self.recording.replay_forward(self.tensors, self.counts)
        self._versions = [*map(capturing.version, self.recording.watched.values())]
        self.recording.arena.holder = weakref.ref(self)
        return results

    def backward(self, grads: Mapping[int, Tensor]) -> Grads:
        """Returns the gradients of the sources."""
        recording, backwards = self.recording, self.recording.backwards
        with backwards.lock:
            changed = self._changed_state()
            if torch.is_grad_enabled():
                reason = "it makes a graph"
                backwards.graph_break = GraphBreak(
                    "its backward pass makes a graph", "capture the whole step"
                )
            elif self._first_seeds not in (None, grads.keys()):
                reason = "it starts from other results"
                backwards.graph_break = GraphBreak(
                    "its results have their own backward passes", _ONE_BY_ONE
                )
            elif changed.saved or any(map(capturing.is_batched, grads.values())):
                reason = "a parameter has changed, or its gradient is batched"
            elif not self._has_activations:
                reason = "it is a second pass through one graph"
            elif grads.keys() != recording.seeds.keys():
                reason, backwards.seeds = "it starts from other results", frozenset(grads)
            else:
                reason, self._has_activations = "", False
            backwards.count(reason)
            self._first_seeds = self._first_seeds or {*grads}
            if reason:
                sources, results = self._repeat(changed)
                found = recording.unpadded(_gradients(results, grads, sources, self), self.counts)
            else:
                found = recording.replay_backward(grads, self.counts)
            if capturing.retains_graph():
                self._weights = self._weights or recording.copy_weights()
            else:
                self._spent.update(grads)
                if not backwards.dependencies.leave_a_graph(self._spent):
                    recording.arena.holder, self.tensors = cuda_graphs.no_holder, []
        return found

    def between_results(self, at: int, grad: Tensor, earlier: Sequence[int]) -> Grads:
        """Returns the gradients that one result sends to those from which it was computed."""
        with self.recording.backwards.lock:
            _, results = self._repeat(self._changed_state())
            found = _gradients(results, {at: grad}, [results[each] for each in earlier], self)
        values = (self.recording.program.results[each] for each in earlier)
        pairs = zip(found, values, strict=True)
        return [
            each if each is None else live_part(each, value, self.counts) for each, value in pairs
        ]

    def _changed_state(self) -> _Changed:
        """Returns the state that has been written since, and raises what autograd would."""
        recording = self.recording
        if recording.arena.holder() is not self:
            raise RuntimeError(SECOND_TIME)
        now = [*map(capturing.version, recording.watched.values())]
        if now == self._versions:
            return _Changed([], False)
        are_changed = [*map(operator.ne, now, self._versions)]
        saved = any(itertools.compress(recording.is_saved, are_changed))
        if saved and not recording.backwards.dependencies.are_separable():
            raise RuntimeError(_MODIFIED)
        return _Changed([*itertools.compress(recording.watched, are_changed)], saved)

    def _repeat(self, changed: _Changed) -> tuple[list[Tensor], list[Tensor]]:
        """Runs the program again with the same random numbers. Returns its sources and results."""
        recording, program = self.recording, self.recording.program
        makes_a_graph, now = torch.is_grad_enabled(), self._generator.get_state()
        for value in changed.values:
            if value not in recording.backwards.copied or (makes_a_graph and value.requires_grad):
                raise RuntimeError(_MODIFIED)
        given = recording.as_before()
        weights = {} if makes_a_graph or changed.saved else self._weights
        given |= {value: each.clone().requires_grad_() for value, each in weights.items()}
        with torch.enable_grad():
            if makes_a_graph:
                given |= self._joined_to_the_graph(given)
            try:
                self._generator.set_state(self._draws)
                results = program.run(dict(given), recording.capacities)
            finally:
                self._generator.set_state(now)
        for value in weights:  # eager code has the old activations, and the weights as they are now
            given[value].data.copy_(program.state[value].data)
        return [given[value] for value in recording.sources], results

    def _joined_to_the_graph(self, given: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
        """Returns sources through which a second derivative reaches the caller's tensors."""
        program = self.recording.program
        # A tensor may be among them twice, so each is a view.
        joined = {
            value: each.view_as(each)
            for value, each in program.state.items()
            if value.requires_grad
        }
        for value, tensor, version in zip(
            program.inputs, self.tensors, self._input_versions, strict=True
        ):
            if value.requires_grad:
                if capturing.version(tensor) != version:
                    raise RuntimeError(_MODIFIED)
                joined[value] = given[value].detach()
                live_part(joined[value], value, self.counts).copy_(tensor)
        return joined


def _gradients(
    results: Sequence[Tensor],
    grads: Mapping[int, Tensor],
    sources: Sequence[Tensor],
    forward: ForwardPass,
) -> list[Tensor | None]:
    values, makes_a_graph = forward.recording.program.results, torch.is_grad_enabled()
    with torch.enable_grad():
        outputs = [live_part(results[at], values[at], forward.counts) for at in grads]
    wanted, seeds = [each for each in sources if each.requires_grad], [*grads.values()]
    found = iter(
        torch.autograd.grad(outputs, wanted, seeds, None, makes_a_graph, allow_unused=True)
    )
    return [next(found) if each.requires_grad else None for each in sources]


class _Context(dispatcher.Context):
    forward_pass: ForwardPass
    place: int
    earlier: dict[int, Tensor]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, forward: ForwardPass, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.forward_pass, results = forward, forward.replay()
        pairs = zip(results, forward.recording.program.results, strict=True)
        ctx.mark_non_differentiable(*[each for each, value in pairs if not value.requires_grad])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = {at: grad for at, grad in enumerate(grads) if grad is not None}
        forward = ctx.forward_pass
        return None, *(
            forward.backward(given) if given else [None] * len(forward.recording.sources)
        )


class _Result(torch.autograd.Function):
    """Lets a result, such as an embedding, see the gradient that comes through a later result.

    `_Replay` needs none of that, so it is worked out only for a result that someone looks at, and
    is taken off again on the way there.
    """

    @staticmethod
    def forward(
        ctx: _Context,
        forward: ForwardPass,
        place: int,
        earlier: dict[int, Tensor],
        result: Tensor,
        *_: Tensor,
    ) -> Tensor:
        ctx.forward_pass, ctx.place, ctx.earlier = forward, place, earlier
        ctx.mark_dirty(result)  # or it would count as a view, which may not be written
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: _Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        forward, sent = ctx.forward_pass, dict[int, Tensor | None].fromkeys(ctx.earlier)
        if (relayed := forward.relayed.pop(ctx.place, None)) is not None and grad is not None:
            grad = grad - relayed
        watched = [at for at, result in ctx.earlier.items() if _is_watched(result)]
        if watched and grad is not None:
            sent.update(
                zip(watched, forward.between_results(ctx.place, grad, watched), strict=True)
            )
        for at, each in sent.items():
            if each is not None:
                forward.relayed[at] = forward.relayed[at] + each if at in forward.relayed else each
        return None, None, None, grad, *sent.values()


def _is_watched(result: Tensor) -> bool:
    is_asked_for = not capturing.reaches_all_leaves()  # perhaps, by `torch.autograd.grad`
    return result.retains_grad or capturing.any_has_hooks([result]) or is_asked_for
