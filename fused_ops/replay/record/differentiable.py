"""A recording in two graphs, forward and backward, behind one node of autograd's graph.

The forward pass holds its arena until its backward pass, or until its results are dropped. The
recorded backward pass starts from a fixed set of results, and uses up the activations. Any other
is worked out by running the program again, eagerly, on the inputs that the arena still holds.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from fused_ops._torch import capturing, dispatcher
from fused_ops.replay.pad.program import Program
from fused_ops.replay.pad.sizes import Sizes
from fused_ops.replay.record import cuda_graphs
from fused_ops.replay.record.effects import Effects
from fused_ops.replay.record.recording import Bundle, Recording, copy_into_padded, live_part
from fused_ops.replay.trace import Value

Grads = Sequence[Tensor | None]
_SMALL = 1 << 16  # elements; a buffer up to this size is copied at each forward pass
_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: a parameter or an argument of a captured model, since its forward pass"
)


class Backwards:
    """How the backward passes of one program go. All its recordings share it."""

    def __init__(
        self,
        results: Sequence[Value],
        lock: AbstractContextManager[object],
        count: Callable[[str], None],
    ) -> None:
        """`count` is told why each pass was not replayed, or is given the empty string."""
        self.lock, self.count = lock, count
        # Only the results that the loss depends on: a zero gradient times infinity would be NaN.
        self.seeds = frozenset(at for at, value in enumerate(results) if value.requires_grad)
        self.makes_graphs = False


class DifferentiableRecording(Recording):
    """Its sources are the program's inputs, and then the parameters that want a gradient."""

    def __init__(
        self,
        backwards: Backwards,
        program: Program,
        effects: Effects,
        capacities: Sizes,
        arena: cuda_graphs.Arena,
        tensors: list[Tensor],
        counts: Sizes,
    ) -> None:
        self.backwards = backwards
        super().__init__(program, effects, capacities, arena, tensors, counts)

    def _record(self) -> None:
        program, state = self.program, self.program.state
        trained = {value: tensor for value, tensor in state.items() if value.requires_grad}
        self.sources, self._parameters = [*program.inputs, *trained], [*trained.values()]
        self.seeds = {at: self.buffer_for(program.results[at]) for at in self.backwards.seeds}
        self._copied = [
            value
            for value, tensor in state.items()
            if not (value.requires_grad or isinstance(tensor, nn.Parameter))
            and (tensor.numel() <= _SMALL or value in program.written)
        ]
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
            wanted = [at for at, value in enumerate(self.sources) if value.requires_grad]
            ends = [results[at] for at in self.seeds], [given[self.sources[at]] for at in wanted]
            with torch.autocast(self.arena.device.type, enabled=False):
                grads = torch.autograd.grad(*ends, [*self.seeds.values()], allow_unused=True)
            return Bundle(dict(zip(wanted, grads, strict=True)))

        self._graph = self.arena.record(forward, self.effects.held)
        self._backward_graph = self.arena.record(backward, ())
        self.watched = {value: each for value, each in state.items() if not each.is_inference()}
        self.is_saved = [
            each.untyped_storage().data_ptr() in saved for each in self.watched.values()
        ]
        self._upstream = _upstream_results(self)

    def __call__(self, tensors: list[Tensor], counts: Sizes) -> Sequence[Tensor]:
        forward = ForwardPass(self, tensors, counts)
        results = [*_Replay.apply(forward, *tensors, *self._parameters)]
        for at, upstream in self._upstream.items():
            earlier = {each: results[each] for each in upstream}
            results[at] = _Result.apply(forward, at, earlier, results[at], *earlier.values())
        return results

    def replay_forward(self, tensors: list[Tensor], counts: Sizes) -> list[Tensor]:
        self.arena.enter()
        self._stage(tensors, counts)
        self._graph.replay()
        torch.autograd.graph.increment_version(self.effects.written)
        return self._copies_of(self._graph.made[0], counts)

    def replay_backward(self, grads: Mapping[int, Tensor], counts: Sizes) -> Grads:
        self.arena.enter()
        copy_into_padded([*self.seeds.values()], [grads[at] for at in self.seeds], [], [])
        self._backward_graph.replay()
        found = self._backward_graph.made.copies()
        for at, value in enumerate(self.program.inputs):
            if at in found:
                found[at] = live_part(found[at], value, counts)
        return [*map(found.get, range(len(self.sources)))]

    def as_before(self) -> dict[Value, Tensor]:
        """Returns new leaves for all that the last forward pass was given."""
        self.arena.enter()
        before, given = self._graph.made[1].copies(), self._stand_ins()
        for value in (*self.program.inputs, *self.program.counts.values(), *self.program.written):
            given[value] = given[value].detach().clone().requires_grad_(value.requires_grad)
        return given | {value: before[value.index].clone() for value in self._copied}

    def can_repeat_despite(self, changed: Value) -> bool:
        return changed in self._copied


class ForwardPass:
    """One replayed forward pass, whose backward pass is still to come."""

    def __init__(
        self, recording: DifferentiableRecording, tensors: list[Tensor], counts: Sizes
    ) -> None:
        self.recording, self.counts, self.tensors = recording, counts, tensors
        self._generator = cuda_graphs.backend.generator(recording.arena.device)
        self._draws, self._has_activations = self._generator.get_state(), True
        self._versions: list[int] = []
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
                reason, backwards.makes_graphs = "it makes a graph", True
            elif not self._has_activations:
                reason = "it is a second pass through one graph"
            elif grads.keys() != recording.seeds.keys():
                reason, backwards.seeds = "it starts from other results", frozenset(grads)
            else:
                reason, self._has_activations = "", False
            backwards.count(reason)
            if reason:
                sources, results = self._repeat(changed)
                found = _gradients(results, grads, sources, self)
                for at, value in enumerate(recording.program.inputs):
                    if (grad := found[at]) is not None:
                        found[at] = live_part(grad, value, self.counts)
            else:
                found = [*recording.replay_backward(grads, self.counts)]
            if not capturing.retains_graph():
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

    def _changed_state(self) -> list[Value]:
        """Returns the state that has been written since, and raises what autograd would."""
        recording = self.recording
        if recording.arena.holder() is not self:
            raise RuntimeError(
                "Trying to backward through the graph of a captured model a second time. Specify "
                "retain_graph=True if you need to."
            )
        now = [*map(capturing.version, recording.watched.values())]
        if now == self._versions:
            return []
        states = [*zip(recording.watched, recording.is_saved, now, self._versions, strict=True)]
        if any(is_saved and new != old for _, is_saved, new, old in states):
            raise RuntimeError(_MODIFIED)
        return [value for value, _, new, old in states if new != old]

    def _repeat(self, changed: Sequence[Value]) -> tuple[list[Tensor], list[Tensor]]:
        """Runs the program again with the same random numbers. Returns its sources and results."""
        recording, program = self.recording, self.recording.program
        if not all(map(recording.can_repeat_despite, changed)):
            raise RuntimeError(_MODIFIED)
        makes_a_graph, now = torch.is_grad_enabled(), self._generator.get_state()
        given = recording.as_before()
        with torch.enable_grad():
            if makes_a_graph:
                given |= self._joined_to_the_graph(given)
            try:
                self._generator.set_state(self._draws)
                results = program.run(dict(given), recording.capacities)
            finally:
                self._generator.set_state(now)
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


def _upstream_results(recording: Recording) -> dict[int, list[int]]:
    """For the results that were computed from one another, returns each one's upstream results."""
    program = recording.program
    places = {value.memory: at for at, value in enumerate(program.results) if value.requires_grad}
    upstream: dict[int, set[int]] = {}  # by memory
    for call in program.trace.calls:
        memories = [value.memory for value in call.operands() if value.requires_grad]
        found = {at for each in memories for at in upstream.get(each, ())}
        found.update(places[each] for each in memories if each in places)
        for value in (*call.results, *call.writes):
            upstream.setdefault(value.memory, set()).update(found)
    edges = {at: upstream.get(memory, set()) - {at} for memory, at in places.items()}
    involved = [at for at in edges if edges[at] or any(at in others for others in edges.values())]
    return {at: sorted(edges[at]) for at in sorted(involved, key=lambda at: len(edges[at]))}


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
