"""A recording in two graphs, forward and backward, behind one node of autograd's graph."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._torch import internals
from fused_ops.replay import cuda_graphs
from fused_ops.replay.program import Sizes, padded_shape
from fused_ops.replay.recording import Bundle, Recording, live_part
from fused_ops.replay.trace import Value

Grads = Sequence[Tensor | None]


class DifferentiableRecording(Recording):
    def _record(self) -> None:
        program = self.program
        self._operands: list[Value] = [*(it for _, it in program.inputs), *program.state]
        self._state = [it for value, it in program.state.items() if value.requires_grad]
        self._sources = [
            it for it in self._operands if it in program.trace.inputs or it.requires_grad
        ]
        self._outputs = [at for at, it in enumerate(program.results) if it.requires_grad]
        self._seeds = [
            torch.zeros(padded_shape(it, self.capacities), dtype=it.dtype, device=it.device)
            for it in map(program.results.__getitem__, self._outputs)
        ]
        given: dict[Value, Tensor] = {}
        results: list[Tensor] = []

        def forward() -> list[Tensor]:
            given.update(self._stand_ins())
            results[:] = program.run(given, self.capacities)
            leaves = {id(given[it]): at for at, it in enumerate(self._sources)}
            self._reached = [
                {leaves[id(it)] for it in _leaves_of(results[at])} for at in self._outputs
            ]
            return [it.detach() for it in results]

        def backward() -> Bundle:
            wanted = sorted(set[int]().union(*self._reached))
            sources = [given[self._sources[at]] for at in wanted]
            with torch.autocast(self.arena.device.type, enabled=False):
                grads = torch.autograd.grad(
                    [results[at] for at in self._outputs], sources, self._seeds, allow_unused=True
                )
            return Bundle({at: it for at, it in zip(wanted, grads, strict=True) if it is not None})

        self._forward = self.arena.record(forward)
        self._backward = self.arena.record(backward)

    def __call__(self, tensors: Sequence[Tensor], counts: Sizes) -> Sequence[Tensor]:
        return _Replay.apply(self, counts, *tensors, *self._state)  # type: ignore[return-value]

    def forward(self, tensors: Sequence[Tensor], counts: Sizes) -> tuple[list[Tensor], int]:
        with self.arena.taken():
            self._stage(tensors[: len(self._inputs)], counts)
            self._forward.replay()
            return self._copies_of(self._forward.made, counts), self.arena.turn

    def backward(self, turn: int, counts: Sizes, grads: Grads) -> Grads | None:
        """None if the activations have been overwritten."""
        given = [grads[at] for at in self._outputs]
        with self.arena.taken():
            if self.arena.turn != turn + 1:
                self.arena.turn -= 1  # it has touched nothing
                return None
            for seed, at, grad in zip(self._seeds, self._outputs, given, strict=True):
                live = live_part(seed, self.program.results[at], counts)
                if grad is None or live is not seed:
                    seed.zero_()
                if grad is not None:
                    live.copy_(grad)
            self._backward.replay()
            found = self._backward.made.copies()
        for at, (_, value) in enumerate(self.program.inputs):
            if at in found:
                found[at] = live_part(found[at], value, counts)
        if any(it is None for it in given):  # what no used result depends on has no gradient
            pairs = zip(self._reached, given, strict=True)
            reached = set[int]().union(*(it for it, grad in pairs if grad is not None))
            found = {at: it for at, it in found.items() if at in reached}
        return [*map(found.get, range(len(self._sources)))]

    def recompute(
        self, tensors: Sequence[Tensor], counts: Sizes, draws: Tensor, grads: Grads
    ) -> Grads:
        """Runs the program again, eagerly and with the same random numbers, and differentiates it."""
        program, device, twice = self.program, self.arena.device, torch.is_grad_enabled()
        generator = cuda_graphs.generator(device)
        with torch.enable_grad():
            # Views, so that a tensor that is given twice has each of its gradients once.
            sources = [it.view_as(it) for it in tensors]
            given = program.state | {it: program.state[it].clone() for it in program.written}
            given |= zip(self._sources, sources, strict=True)
            for _, value in program.inputs:
                padded = given[value].new_zeros(padded_shape(value, self.capacities))
                live_part(padded, value, counts).copy_(given[value])
                given[value] = padded
            given |= {
                it: torch.full((), counts[dim], device=device) for dim, it in program.counts.items()
            }
            now = generator.get_state()
            generator.set_state(draws)
            try:
                padded_results = program.run(given, self.capacities)
            finally:
                generator.set_state(now)
            used = [at for at in self._outputs if grads[at] is not None]
            results = [live_part(padded_results[at], program.results[at], counts) for at in used]
        wanted = [it for it in sources if it.requires_grad]
        seeds = [grads[at] for at in used]
        found = iter(
            torch.autograd.grad(results, wanted, seeds, create_graph=twice, allow_unused=True)
        )  # type: ignore[arg-type]
        return [next(found) if it.requires_grad else None for it in sources]


class _Context(_torch.Context):
    recording: DifferentiableRecording
    counts: Sizes
    tensors: Sequence[Tensor]
    versions: list[int | None]
    draws: Tensor
    turn: int


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, recording: DifferentiableRecording, counts: Sizes, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.recording, ctx.counts, ctx.tensors = recording, counts, tensors
        ctx.versions = internals.versions(tensors)
        ctx.draws = cuda_graphs.generator(recording.arena.device).get_state()
        results, ctx.turn = recording.forward(tensors, counts)
        pairs = zip(results, recording.program.results, strict=True)
        ctx.mark_non_differentiable(*[it for it, value in pairs if not value.requires_grad])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        recording, versions = ctx.recording, internals.versions(ctx.tensors)
        copied = len(recording.program.inputs)  # a replay has its own copy of the inputs
        if all(it is None for it in grads):
            return (None,) * (2 + len(versions))
        if not torch.is_grad_enabled() and versions[copied:] == ctx.versions[copied:]:
            if (found := recording.backward(ctx.turn, ctx.counts, grads)) is not None:
                return None, None, *found
        if versions != ctx.versions:
            raise RuntimeError(
                "a parameter or an argument of a captured model has been modified by an inplace "
                "operation between the forward pass and its backward pass"
            )
        warnings.warn(
            "fused_ops.capture runs this backward pass eagerly, and its forward pass again: it "
            "makes a graph, or is not the first since the model's last call; capture the whole "
            "step instead",
            stacklevel=1,
        )
        return None, None, *recording.recompute(ctx.tensors, ctx.counts, ctx.draws, grads)


def _leaves_of(result: Tensor) -> list[Tensor]:
    seen, waiting = set(), [torch.autograd.graph.get_gradient_edge(result).node]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [it for it, _ in node.next_functions]
    return [it.variable for it in seen if hasattr(it, "variable")]
