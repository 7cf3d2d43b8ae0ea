"""A program at one padded size: its buffers, its graphs, and the copies into and out of them.

Whatever the user is given is a copy, so it outlasts the next replay.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._torch import internals
from fused_ops.replay.cuda_graphs import Arena
from fused_ops.replay.program import Program, Sizes, padded_shape
from fused_ops.replay.trace import Dim, Value


def live_part(padded: Tensor, value: Value, counts: Sizes) -> Tensor:
    for axis, size in enumerate(value.shape):
        if isinstance(size, Dim):
            padded = padded.narrow(axis, 0, counts[size])
    return padded


class Bundle:
    """Many tensors in one for each dtype, so that a copy of them all takes one kernel."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        self._parts = []
        for dtype in dict.fromkeys(it.dtype for it in tensors.values()):
            group = {key: it for key, it in tensors.items() if it.dtype is dtype}
            # Each is aligned as a tensor of its own would be, or the optimizer's loads are narrow.
            sizes = [-(-it.numel() // 16) * 16 for it in group.values()]
            flat = next(iter(group.values())).new_empty(sum(sizes))
            starts = [sum(sizes[:at]) for at in range(len(sizes))]
            places = [
                (it.shape, it.contiguous().stride(), start)
                for it, start in zip(group.values(), starts, strict=True)
            ]
            internals.copy_all(
                [flat.as_strided(*it) for it in places], [it.detach() for it in group.values()]
            )
            self._parts.append((flat, list(group), places))

    def flats(self) -> list[Tensor]:
        return [flat for flat, _, _ in self._parts]

    def copies(self) -> dict[int, Tensor]:
        found: dict[int, Tensor] = {}
        for flat, keys, places in self._parts:
            view = flat.clone().as_strided
            found.update(zip(keys, [view(*it) for it in places], strict=True))
        return found


class Recording:
    """Of calls that autograd need not follow: inference, or a whole training step."""

    def __init__(self, program: Program, capacities: Sizes, arena: Arena) -> None:
        self.program, self.capacities, self.arena = program, capacities, arena
        device = arena.device
        self._inputs = [
            torch.zeros(padded_shape(it, capacities), dtype=it.dtype, device=device)
            for _, it in program.inputs
        ]
        self._counts = {
            it: torch.full((), capacities[it] - 2, device=device) for it in program.counts
        }
        self._sent: dict[Dim, int] = {}
        norms = {
            it for call in program.calls if call.name.endswith("batch_norm") for it in call.writes
        }
        self._written = [program.state[it] for it in program.written if it not in norms]
        # On this thread, backward passes use the cuBLAS handle that the observed calls have made.
        with torch.autograd.set_multithreading_enabled(False):
            self._record()

    def _stand_ins(self) -> dict[Value, Tensor]:
        """Fresh leaves, since autograd ties a parameter to the stream of any graph that is alive."""
        program = self.program
        inputs = zip((it for _, it in program.inputs), self._inputs, strict=True)
        given = {
            value: it.detach().requires_grad_(value.requires_grad)
            for value, it in (*inputs, *program.state.items())
        }
        return given | {program.counts[dim]: it for dim, it in self._counts.items()}

    def _record(self) -> None:
        program = self.program
        self._parameters = [
            (value, it)
            for value, it in program.state.items()
            if program.is_step and (value.requires_grad or value in program.trace.had_grad)
        ]
        self._earlier_grads = {
            at: torch.zeros_like(it)
            for at, (value, it) in enumerate(self._parameters)
            if value in program.trace.had_grad and program.reads_grad_of(value)
        }

        def work() -> tuple[list[Tensor], Bundle]:
            given = self._stand_ins()
            leaves = [given[value] for value, _ in self._parameters]
            for at, grad in self._earlier_grads.items():
                leaves[at].grad = grad
            results = [it.detach() for it in program.run(given, self.capacities)]
            grads = {at: it.grad for at, it in enumerate(leaves)}
            self._replaced = [
                at
                for at, it in grads.items()
                if it is None or it is not self._earlier_grads.get(at)
            ]
            return results, Bundle(
                {at: it for at in self._replaced if (it := grads[at]) is not None}
            )

        self._forward = self.arena.record(work)

    def _stage(self, tensors: Sequence[Tensor], counts: Sizes) -> None:
        if tensors:
            pairs = zip(self._inputs, self.program.inputs, strict=True)
            internals.copy_all([live_part(it, value, counts) for it, (_, value) in pairs], tensors)
        for dim, count in self._counts.items():
            if self._sent.get(dim) != counts[dim]:
                count.fill_(counts[dim])
                self._sent[dim] = counts[dim]

    def _copies_of(self, padded: Sequence[Tensor], counts: Sizes) -> list[Tensor]:
        pairs = zip(padded, self.program.results, strict=True)
        return [live_part(it, value, counts).clone() for it, value in pairs]

    def __call__(self, tensors: Sequence[Tensor], counts: Sizes) -> Sequence[Tensor]:
        parameters, earlier = self._parameters, self._earlier_grads
        with self.arena.taken(), _torch.without_autograd():
            self._stage(tensors, counts)
            if earlier:
                theirs = [parameters[at][1].grad for at in earlier]
                internals.copy_all(list(earlier.values()), theirs)
            for step in self.program.steps:
                step.send_rates()
            self._forward.replay()
            padded, bundle = self._forward.made
            results, grads = self._copies_of(padded, counts), bundle.copies()
            if earlier:  # those that were added to, in place
                internals.copy_all(theirs, list(earlier.values()))
        for at in self._replaced:
            parameters[at][1].grad = grads.get(at)
        torch.autograd.graph.increment_version(self._written)
        return results
