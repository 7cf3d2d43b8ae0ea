"""A recording in two graphs, forward and backward, behind one node of autograd's graph."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops._torch import capturing, dispatcher
from fused_ops.replay.pad.program import Sizes
from fused_ops.replay.record import cuda_graphs
from fused_ops.replay.record.recording import Bundle, Recording, live_part
from fused_ops.replay.trace import Value

Grads = Sequence[Tensor | None]


class DifferentiableRecording(Recording):
    """Its sources are the program's inputs, and then the parameters that want a gradient."""

    def _record(self) -> None:
        program = self.program
        trained = {value: it for value, it in program.state.items() if value.requires_grad}
        self._sources, self._parameters = [*program.inputs, *trained], [*trained.values()]
        # Only the results that the loss depends on: a zero gradient times infinity would be NaN.
        used = program.trace.differentiated or {it for it in program.results if it.requires_grad}
        self._seeds = {
            at: self.buffer_for(it) for at, it in enumerate(program.results) if it in used
        }
        given: dict[Value, Tensor] = {}
        results: list[Tensor] = []

        def forward() -> list[Tensor]:
            given.update(self._stand_ins())
            results[:] = program.run(given, self.capacities)
            return [it.detach() for it in results]

        def backward() -> Bundle:
            wanted = [at for at, it in enumerate(self._sources) if it.requires_grad]
            ends = [results[at] for at in self._seeds], [given[self._sources[at]] for at in wanted]
            with torch.autocast(self.arena.device.type, enabled=False):
                grads = torch.autograd.grad(*ends, [*self._seeds.values()], allow_unused=True)
            return Bundle(dict(zip(wanted, grads, strict=True)))

        self._graph = self.arena.record(forward)
        self._backward_graph = self.arena.record(backward)

    def __call__(self, tensors: list[Tensor], counts: Sizes) -> Sequence[Tensor]:
        return _Replay.apply(self, counts, *tensors, *self._parameters)

    def forward(self, sources: Sequence[Tensor], counts: Sizes) -> tuple[list[Tensor], object]:
        """The results, and a ticket for the activations, which lasts until the arena's next use."""
        with self.arena.taken():
            self._stage([*sources[: len(self._inputs)]], counts)
            self._graph.replay()
            self.arena.ticket = object()
            return self._copies_of(self._graph.made, counts), self.arena.ticket

    def backward(self, ticket: object, counts: Sizes, grads: Grads) -> Grads | None:
        """None if the ticket has run out, or other results than usual have gradients."""
        given = {at: it for at, it in enumerate(grads) if it is not None}
        with self.arena.lock:
            if self.arena.ticket is not ticket or given.keys() != self._seeds.keys():
                return None
            with self.arena.taken():
                for at, seed in self._seeds.items():
                    if (live := live_part(seed, self.program.results[at], counts)) is not seed:
                        seed.zero_()
                    live.copy_(given[at])
                self._backward_graph.replay()
                found = self._backward_graph.made.copies()
        for at, value in enumerate(self.program.inputs):
            if at in found:
                found[at] = live_part(found[at], value, counts)
        return [*map(found.get, range(len(self._sources)))]

    def recompute(
        self, sources: Sequence[Tensor], counts: Sizes, draws: Tensor, grads: Grads
    ) -> Grads:
        """Differentiates a new, eager run of the program, with the same random numbers."""
        program, makes_graph = self.program, torch.is_grad_enabled()
        generator = cuda_graphs.generator(self.arena.device)
        with torch.enable_grad():
            sources = [it.view_as(it) for it in sources]  # a tensor may be among them twice
            given = program.state | {it: program.state[it].clone() for it in program.written}
            given.update(zip(self._sources, sources, strict=True))
            for value in program.inputs:
                live_part(padded := self.buffer_for(value), value, counts).copy_(given[value])
                given[value] = padded
            given |= {
                it: self.buffer_for(it).fill_(counts[dim]) for dim, it in program.counts.items()
            }
            now = generator.get_state()
            generator.set_state(draws)
            try:
                results = program.run(given, self.capacities)
            finally:
                generator.set_state(now)
            used = {at: it for at, it in enumerate(grads) if it is not None}
            outputs = [live_part(results[at], program.results[at], counts) for at in used]
        wanted, seeds = [it for it in sources if it.requires_grad], [*used.values()]
        found = iter(
            torch.autograd.grad(outputs, wanted, seeds, None, makes_graph, allow_unused=True)
        )
        return [next(found) if it.requires_grad else None for it in sources]


class _Context(dispatcher.Context):
    recording: DifferentiableRecording
    counts: Sizes
    sources: Sequence[Tensor]
    versions: list[int | None]
    draws: Tensor
    ticket: object


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, recording: DifferentiableRecording, counts: Sizes, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.recording, ctx.counts, ctx.sources = recording, counts, sources
        ctx.versions = capturing.versions(sources)
        ctx.draws = cuda_graphs.generator(recording.arena.device).get_state()
        results, ctx.ticket = recording.forward(sources, counts)
        pairs = zip(results, recording.program.results, strict=True)
        ctx.mark_non_differentiable(*[it for it, value in pairs if not value.requires_grad])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        recording, versions = ctx.recording, capturing.versions(ctx.sources)
        if all(it is None for it in grads):
            return (None,) * (2 + len(versions))
        copied = len(recording.program.inputs)  # a replay has its own copy of those
        can_replay = not torch.is_grad_enabled() and versions[copied:] == ctx.versions[copied:]
        if can_replay and (found := recording.backward(ctx.ticket, ctx.counts, grads)) is not None:
            return None, None, *found
        if versions != ctx.versions:
            raise RuntimeError(
                "a parameter or an argument of a captured model has been modified by an inplace "
                "operation between the forward pass and its backward pass"
            )
        if not recording.arena.has_warned:
            recording.arena.has_warned = True
            message = (
                "fused_ops.capture runs this backward pass eagerly, and its forward pass again: it "
                "makes a graph, starts from other results than at first, or is not the next pass "
                "after its own; capture the whole step instead."
            )
            warnings.warn_explicit(message, UserWarning, *recording.program.calls[-1].line)
        return None, None, *recording.recompute(ctx.sources, ctx.counts, ctx.draws, grads)
