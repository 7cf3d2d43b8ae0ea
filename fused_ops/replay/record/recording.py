"""A program at one padded size: its buffers, its graph, and the copies into and out of them.

Whatever the user is given is a copy, so it outlasts the next replay.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from fused_ops._torch import capturing, dispatcher
from fused_ops.replay.pad.program import Program, Sizes, padded_shape
from fused_ops.replay.record.cuda_graphs import Arena
from fused_ops.replay.trace import Dim, Value

_ALIGNMENT = 16  # elements; as in a tensor of its own, or an optimizer's loads would be narrow


def live_part(padded: Tensor, value: Value, counts: Sizes) -> Tensor:
    for axis, size in enumerate(value.shape):
        if isinstance(size, Dim):
            padded = padded.narrow(axis, 0, counts[size])
    return padded


class Bundle:
    """Many tensors in one for each dtype, so that a copy of them all takes one kernel."""

    def __init__(self, tensors: Mapping[int, Tensor | None]) -> None:
        self.flats, self._layouts = list[Tensor](), []
        present = {key: it.detach() for key, it in tensors.items() if it is not None}
        for dtype in dict.fromkeys(it.dtype for it in present.values()):
            group = {key: it for key, it in present.items() if it.dtype is dtype}
            sources = [*group.values()]
            dense = (torch.empty_like(it, device="meta") for it in sources)
            sizes = (-(-it.numel() // _ALIGNMENT) * _ALIGNMENT for it in sources)
            *starts, length = itertools.accumulate(sizes, initial=0)
            places = [(it.shape, it.stride(), at) for it, at in zip(dense, starts, strict=True)]
            self.flats.append(flat := sources[0].new_empty(length))
            self._layouts.append((list(group), places))
            capturing.copy_all([flat.as_strided(*it) for it in places], sources)

    def copies(self) -> dict[int, Tensor]:
        found: dict[int, Tensor] = {}
        for flat, (keys, places) in zip(self.flats, self._layouts, strict=True):
            found.update(zip(keys, itertools.starmap(flat.clone().as_strided, places), strict=True))
        return found


class Recording:
    def __init__(self, program: Program, capacities: Sizes, arena: Arena) -> None:
        self.program, self.capacities, self.arena = program, capacities, arena
        self._inputs = [*map(self.buffer_for, program.inputs)]
        self._counts = {dim: self.buffer_for(it) for dim, it in program.counts.items()}
        self._sent: dict[Dim, int] = {}
        # On this thread, backward passes use the cuBLAS handle that the observed calls have made.
        with torch.autograd.set_multithreading_enabled(False):
            self._record()

    def __call__(self, tensors: list[Tensor], counts: Sizes) -> Sequence[Tensor]:
        raise NotImplementedError

    def _record(self) -> None:
        raise NotImplementedError

    def buffer_for(self, value: Value) -> Tensor:
        shape = padded_shape(value, self.capacities)
        return torch.zeros(shape, dtype=value.dtype, device=value.device)

    def _stand_ins(self) -> dict[Value, Tensor]:
        """Fresh leaves: autograd ties a parameter to the stream of any loss that is still alive."""
        program = self.program
        held = *zip(program.inputs, self._inputs, strict=True), *program.state.items()
        given = {value: it.detach().requires_grad_(value.requires_grad) for value, it in held}
        return given | {program.counts[dim]: it for dim, it in self._counts.items()}

    def _stage(self, tensors: list[Tensor], counts: Sizes) -> None:
        if tensors:
            pairs = zip(self._inputs, self.program.inputs, strict=True)
            capturing.copy_all([live_part(it, value, counts) for it, value in pairs], tensors)
        for dim, count in self._counts.items():
            if self._sent.get(dim) != counts[dim]:
                count.fill_(counts[dim])
                self._sent[dim] = counts[dim]

    def _copies_of(self, padded: Sequence[Tensor], counts: Sizes) -> list[Tensor]:
        pairs = zip(padded, self.program.results, strict=True)
        return [live_part(it, value, counts).clone() for it, value in pairs]


class WholeRecording(Recording):
    """Of a call that autograd need not follow: inference, or a whole training step.

    The gradients that it finds are further inputs, and those that it leaves are further results.
    """

    def _record(self) -> None:
        program, had_grad = self.program, self.program.trace.had_grad
        values = [it for it in program.parameters if it in program.state]
        self._parameters = [program.state[it] for it in values]
        self._found = {
            at: torch.zeros_like(program.state[it])
            for at, it in enumerate(values)
            if it in had_grad and program.reads_grad_of(it)
        }
        # Torch's own batch norm does not tell autograd of its writes either.
        norms = {it for call in program.calls if "batch_norm" in call.name for it in call.writes}
        self._written = [program.state[it] for it in program.written if it not in norms]

        def work() -> tuple[list[Tensor], Bundle]:
            given = self._stand_ins()
            for at, grad in self._found.items():
                given[values[at]].grad = grad
            results = [it.detach() for it in program.run(given, self.capacities)]
            grads = dict(enumerate(given[it].grad for it in values))
            left = {
                at: it for at, it in grads.items() if it is None or it is not self._found.get(at)
            }
            self._replaced = list(left)
            return results, Bundle(left)

        self._graph = self.arena.record(work)

    def __call__(self, tensors: list[Tensor], counts: Sizes) -> Sequence[Tensor]:
        parameters, ours = self._parameters, [*self._found.values()]
        theirs = cast("list[Tensor]", [parameters[at].grad for at in self._found])
        with self.arena.taken(), dispatcher.without_autograd():
            self._stage(tensors, counts)
            if ours:
                capturing.copy_all(ours, theirs)
            for step in self.program.steps:
                step.send_rates()
            self._graph.replay()
            padded, bundle = self._graph.made
            results, grads = self._copies_of(padded, counts), bundle.copies()
            if ours:  # they were added to in place
                capturing.copy_all(theirs, ours)
        for at in self._replaced:
            parameters[at].grad = grads.get(at)
        torch.autograd.graph.increment_version(self._written)
        return results
