"""A program at one padded size: its buffers, its graph, and the copies into and out of them.

Whatever the user is given is a copy, so it outlasts the next replay.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NoReturn, cast

import torch
from torch import Tensor

from fused_ops._torch import capturing, dispatcher
from fused_ops.replay.observe.outputs import host_size
from fused_ops.replay.pad.program import Program
from fused_ops.replay.pad.sizes import Counts, padded_shape
from fused_ops.replay.record.cuda_graphs import Arena
from fused_ops.replay.record.effects import Effects
from fused_ops.replay.trace import Dim, Value

copy_into_padded = torch.ops.fused_ops.copy_into_padded.default
SECOND_TIME = (
    "Trying to backward through the graph of a captured call a second time. Specify "
    "retain_graph=True if you need to."
)
# In elements. Bundled tensors are aligned like separate ones, so that optimizers can vectorise.
_ALIGNMENT = 16


def live_part(padded: Tensor, value: Value, counts: Counts) -> Tensor:
    """Returns a view without the padding."""
    for axis, size in enumerate(value.shape):
        if isinstance(size, Dim):
            padded = padded.narrow(axis, 0, host_size(size, counts))
    return padded


class Bundle:
    """Packs tensors into one flat tensor for each dtype, so that one kernel copies all of those."""

    def __init__(self, tensors: Mapping[int, Tensor | None]) -> None:
        self.flats, self._layouts = list[Tensor](), []
        present = {key: each.detach() for key, each in tensors.items() if each is not None}
        for dtype in dict.fromkeys(each.dtype for each in present.values()):
            group = {key: each for key, each in present.items() if each.dtype is dtype}
            sources = [*group.values()]
            dense = [torch.empty_like(each, device="meta") for each in sources]
            sizes = (-(-each.numel() // _ALIGNMENT) * _ALIGNMENT for each in sources)
            *starts, length = itertools.accumulate(sizes, initial=0)
            places = [tuple(each.shape) for each in dense], [*map(Tensor.stride, dense)], starts
            self.flats.append(flat := sources[0].new_empty(length))
            self._layouts.append((list(group), places))
            capturing.copy_all([*map(flat.as_strided, *places)], sources)

    def copies(self) -> dict[int, Tensor]:
        found: dict[int, Tensor] = {}
        for flat, (keys, places) in zip(self.flats, self._layouts, strict=True):
            parts = map(capturing.reinterpret, itertools.repeat(flat.clone()), *places)
            found.update(zip(keys, parts, strict=True))
        return found


class Recording:
    """The buffers that a CUDA graph reads. A subclass records the graph and replays it."""

    def __init__(
        self,
        program: Program,
        effects: Effects,
        capacities: Counts,
        arena: Arena,
        tensors: list[Tensor],
        counts: Counts,
    ) -> None:
        """Records the program. `tensors` and `counts` are those of a batch that fits."""
        self.program, self.effects = program, effects
        self.capacities, self.arena = capacities, arena
        self._inputs = [*map(self.buffer_for, program.inputs)]
        self._counts = {dim: self.buffer_for(value) for dim, value in program.counts.items()}
        self._prepared = program.prepare(capacities)
        with torch.no_grad():
            self._copy_in(tensors, counts)
        # On this thread, backward passes use the cuBLAS handle that the observed calls have made.
        with torch.autograd.set_multithreading_enabled(False):
            self._record()

    def __call__(self, tensors: list[Tensor], counts: Counts) -> Sequence[Tensor]:
        """Replays it. The caller holds the lock of the arenas."""
        raise NotImplementedError

    def _record(self) -> None:
        raise NotImplementedError

    def buffer_for(self, value: Value) -> Tensor:
        shape = padded_shape(value, self.capacities)
        return torch.zeros(shape, dtype=value.dtype, device=value.device)

    def _stand_ins(self) -> dict[Value, Tensor]:
        """Returns new leaves that share the memory of the inputs and the state.

        The parameters themselves cannot be used. While an eager loss lives, autograd adds to their
        gradients on that loss's stream, which is not the one that records.
        """
        program = self.program
        held = *zip(program.inputs, self._inputs, strict=True), *program.state.items()
        given = {
            value: tensor.detach().requires_grad_(value.requires_grad) for value, tensor in held
        }
        counts = {program.counts[dim]: count for dim, count in self._counts.items()}
        return self._prepared | given | counts

    def _copy_in(self, tensors: list[Tensor], counts: Counts) -> None:
        """Copies a batch and its sizes into the buffers that the graph reads."""
        if tensors or self._counts:
            values = [counts[dim] for dim in self._counts]
            copy_into_padded(self._inputs, tensors, [*self._counts.values()], values)

    def _copy_out(self, padded: Sequence[Tensor], counts: Counts) -> list[Tensor]:
        """Copies the results, laid out as they were traced, which a later `view` may need."""
        copies, orders = [], self.program.trace.dim_orders
        for tensor, value in zip(padded, self.program.results, strict=True):
            live = live_part(tensor, value, counts)
            if (order := orders.get(value)) is None:
                copies.append(live.clone(memory_format=torch.contiguous_format))
            else:
                like = torch.empty_permuted(live.shape, order, dtype=live.dtype, device=live.device)
                copies.append(like.copy_(live))
        return copies


class WholeRecording(Recording):
    """Records a call that autograd need not follow: inference, or a whole training step.

    The gradients that exist before the call are extra inputs, and those that it sets are extra
    results.
    """

    def _record(self) -> None:
        program, effects = self.program, self.effects
        values = [value for value in effects.parameters if value in program.state]
        self._parameters = [program.state[value] for value in values]
        # Results such as the loss, which require grad but have had their backward pass.
        self._spent = [at for at, value in enumerate(program.results) if value.requires_grad]
        self._anchor = torch.empty(0, requires_grad=True)
        # Buffers for the gradients that a step finds and adds to.
        self._old_grads = {
            at: torch.zeros_like(program.state[value])
            for at, value in enumerate(values)
            if value in effects.adds_to
        }

        def work() -> tuple[list[Tensor], Bundle]:
            given = self._stand_ins()
            for at, grad in self._old_grads.items():
                given[values[at]].grad = grad
            results = [each.detach() for each in program.run(given, self.capacities)]
            grads = dict(enumerate(given[value].grad for value in values))
            left = {
                at: grad
                for at, grad in grads.items()
                if grad is None or grad is not self._old_grads.get(at)
            }
            self._replaced = {at: self._parameters[at] for at in left}
            return results, Bundle(left)

        self._graph = self.arena.record(work, effects.held)

    def __call__(self, tensors: list[Tensor], counts: Counts) -> Sequence[Tensor]:
        ours = [*self._old_grads.values()]
        theirs = cast("list[Tensor]", [self._parameters[at].grad for at in self._old_grads])
        self.arena.enter()
        with dispatcher.without_autograd():
            self._copy_in(tensors, counts)
            if ours:
                capturing.copy_all(ours, theirs)
            for update in self.effects.updates:
                update.send_rates()
            self._graph.replay()
            padded, bundle = self._graph.made
            results, grads = self._copy_out(padded, counts), bundle.copies()
            if ours:  # they were added to in place
                capturing.copy_all(theirs, ours)
        for parameter, grad in zip(
            self._replaced.values(), map(grads.get, self._replaced), strict=True
        ):
            parameter.grad = grad
        torch.autograd.graph.increment_version(self.effects.written)
        for at in self._spent:
            with torch.enable_grad():
                results[at] = _Spent.apply(self._anchor, [results[at]])
        return results


class _Spent(torch.autograd.Function):
    """Makes a result require grad and refuse a backward pass, as a loss does after its own."""

    @staticmethod
    def forward(ctx: object, anchor: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0]  # in a list, or autograd would make it a view

    @staticmethod
    def backward(ctx: object, *_: Tensor) -> NoReturn:
        raise RuntimeError(SECOND_TIME)
