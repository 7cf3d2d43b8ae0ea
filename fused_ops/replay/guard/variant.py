"""One way in which a call goes: its program, the calls that it admits, and its recordings."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._torch import capturing
from fused_ops.replay.guard.arguments import Arguments
from fused_ops.replay.guard.places import is_same
from fused_ops.replay.observe.observation import Observation
from fused_ops.replay.observe.varying import with_dims
from fused_ops.replay.pad import buckets
from fused_ops.replay.pad.program import Program, Sizes, first_line
from fused_ops.replay.record.cuda_graphs import Arena
from fused_ops.replay.record.differentiable import DifferentiableRecording
from fused_ops.replay.record.recording import Recording, WholeRecording
from fused_ops.replay.trace import OUTSIDE, Dim, GraphBreak, Trace, Value, evaluate

_requires_grad = operator.attrgetter("requires_grad")


class Variant:
    def __init__(self, last: Observation, traces: Sequence[Trace]) -> None:
        """Raises `GraphBreak`."""
        if (changed := last.watch.change()) is not None:
            raise GraphBreak(f"it changes `{changed}`", OUTSIDE)
        self.watch, self._attributes, self._pinned = last.watch, last.attributes, last.pinned
        self.program = program = Program(trace := with_dims(traces))
        self.recordings: dict[buckets.Bucket, Recording] = {}
        self._sizes = [size for it in trace.inputs for size in it.shape]
        self._places = {it: at for at, it in enumerate(self._sizes) if isinstance(it, Dim)}
        self._facts = *trace.size_facts.values(), *trace.data_facts.values()
        self._leaves, self._form = _torch.pytree.tree_flatten(trace.result)

        self.held = [*trace.state.values()]  # whose addresses a recording has
        for step in program.steps:
            self.held += step.prepare(trace.device)
        self._storage = self._storage_now()
        self._kept = [it.detach() for it in self.held]  # or new storage might get an old address
        self._parameters = [*program.parameters.values()]
        self._grads = [
            (it, value in trace.had_grad)
            for value, it in program.parameters.items()
            if program.reads_grad_of(value)
        ]

    def _storage_now(self) -> tuple[list[int], list[bool]]:
        return [*map(Tensor.data_ptr, self.held)], [*map(_requires_grad, self.held)]

    def admit(self, arguments: Arguments) -> Sizes | GraphBreak:
        """The batch's sizes, or what keeps the call from being replayed."""
        if (changed := self._change(arguments)) is not None:
            return keeps_changing(changed)
        if capturing.any_has_hooks(self._parameters):
            raise GraphBreak("a parameter has a hook", "capture the model instead")
        sizes = [size for it in arguments.tensors for size in it.shape]
        counts = {dim: sizes[at] for dim, at in self._places.items()}
        if sizes != [counts[it] if isinstance(it, Dim) else it for it in self._sizes]:
            return GraphBreak("its shapes keep changing", "vary the numbers of rows alone")
        if any(counts[dim] < least for dim, least in self.program.dims.items()):
            raise GraphBreak("a batch has too few rows or edges", "use larger ones")
        for formula, outcome, line in self._facts:
            if type(outcome)(_value_of(formula, arguments, counts)) != outcome:  # type: ignore[call-arg]
                cause = "it depends on a size or a number that keeps changing"
                return GraphBreak(cause, "decide with `torch.where`", line)
        return counts

    def _change(self, arguments: Arguments) -> str | None:
        if (changed := self.watch.change()) is not None:
            return f"`{changed}`"
        if self._storage_now() != self._storage:
            return "a parameter's storage or requires_grad"
        if any((it.grad is not None) is not had for it, had in self._grads):
            return "which parameters have a gradient"
        if any(arguments.containers[at] is not it for at, it in self._pinned.items()):
            return "an argument that it also reads as a variable"
        for place, value in self._attributes.items():
            if not is_same(arguments.attribute(place), value):
                return f"the batch's `{place[1]}`"
        return None

    def bucket_for(self, counts: Sizes) -> buckets.Bucket:
        return buckets.choose([counts[it] for it in self.program.dims], self.recordings)

    def record(self, bucket: buckets.Bucket, arena: Arena) -> None:
        """Raises `GraphBreak`."""
        if len(self.recordings) >= buckets.MOST:
            del self.recordings[min(self.recordings, key=sum)]
        program = self.program
        kind = DifferentiableRecording if program.is_differentiable else WholeRecording
        capacities = dict(zip(program.dims, bucket, strict=True))
        try:
            with torch.inference_mode(False):
                self.recordings[bucket] = kind(program, capacities, arena)
        except RuntimeError as error:  # in the backward pass, or for want of memory
            cause = f"it could not be recorded ({first_line(error)})"
            raise GraphBreak(cause, "leave it uncaptured") from error

    def replay(self, bucket: buckets.Bucket, arguments: Arguments, counts: Sizes) -> object:
        inputs = [arguments.tensors[it.index] for it in self.program.inputs]
        results = iter(self.recordings[bucket](inputs, counts))
        for scheduler in self.program.trace.schedulers:
            scheduler.step()
        leaves = [
            next(results) if isinstance(it, Value) else _value_of(it, arguments, counts)
            for it in self._leaves
        ]
        return _torch.pytree.tree_unflatten(leaves, self._form)


def _value_of(term: object, arguments: Arguments, counts: Sizes) -> object:
    """The inputs are a trace's first values."""
    return evaluate(
        term, lambda it: counts[it] if isinstance(it, Dim) else arguments.tensors[it.index]
    )


def keeps_changing(what: str) -> GraphBreak:
    return GraphBreak(f"{what} keeps changing", "hold it in a tensor, and write that in place")
