"""One way in which a call goes: its program, the calls that it admits, and its recordings."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._torch import internals
from fused_ops.replay import buckets
from fused_ops.replay.arguments import Arguments
from fused_ops.replay.cuda_graphs import Arena
from fused_ops.replay.differentiable import DifferentiableRecording
from fused_ops.replay.observation import Observation
from fused_ops.replay.program import Program, Sizes
from fused_ops.replay.recording import Recording
from fused_ops.replay.trace import Dim, Trace, Unreplayable, Value, evaluate
from fused_ops.replay.watch import is_same

_shape, _requires_grad = operator.attrgetter("shape"), operator.attrgetter("requires_grad")


class Variant:
    def __init__(self, last: Observation, traces: Sequence[Trace]) -> None:
        """Raises `Unreplayable`."""
        self.watch, self._attributes = last.watch, last.attributes
        self.program = program = Program(traces)
        self.recordings: dict[buckets.Bucket, Recording] = {}
        self._sizes = [size for it in program.trace.inputs for size in it.shape]
        self._places = {it: at for at, it in enumerate(self._sizes) if isinstance(it, Dim)}
        self._leaves, self._form = _torch.pytree.tree_flatten(program.trace.result)
        self._tensors = [*program.trace.state.values()]
        for step in program.steps:
            step.prepare(program.trace.device)
            self._tensors += step.held()
        self._storage = self._storage_now()
        # If a tensor is given new storage, the old must not be reused for it later.
        self._kept = [it.detach() for it in self._tensors]
        self._parameters = [
            it for it in program.state.values() if program.is_step and it.requires_grad
        ]
        # A gradient that is dropped unread may as well be absent.
        asked = {it.args[0] for it in program.trace.calls if it.name == "grad"}
        touched = [
            it
            for it in program.trace.state
            if it in asked or (program.is_step and it.requires_grad)
        ]
        read = [it for it in touched if program.reads_grad_of(it)]
        self._with_grad = [(program.trace.state[it], it in program.trace.had_grad) for it in read]

    def _storage_now(self) -> tuple[list[int], list[bool]]:
        return [*map(Tensor.data_ptr, self._tensors)], [*map(_requires_grad, self._tensors)]

    def admit(self, arguments: Arguments) -> Sizes | Unreplayable:
        """The batch's sizes, or what keeps the call from being replayed."""
        if (changed := self._change(arguments)) is not None:
            return keeps_changing(changed)
        sizes = [size for it in map(_shape, arguments.tensors) for size in it]
        counts = {dim: sizes[at] for dim, at in self._places.items()}
        if sizes != [counts[it] if isinstance(it, Dim) else it for it in self._sizes]:
            return Unreplayable("its shapes keep changing", "vary the numbers of rows alone")
        if any(counts[dim] < least for dim, least in self.program.least.items()):
            return Unreplayable("its batches have too few rows", "use larger ones")

        def look_up(term: Dim | Value) -> object:
            return counts[term] if isinstance(term, Dim) else arguments.tensors[term.index]

        trace = self.program.trace
        for formula, outcome, line in (*trace.size_facts.values(), *trace.data_facts.values()):
            if type(outcome)(evaluate(formula, look_up)) != outcome:  # type: ignore[call-arg]
                cause = "it depends on a size or a number that keeps changing"
                return Unreplayable(cause, "decide with `torch.where`", line)
        return counts

    def _change(self, arguments: Arguments) -> str | None:
        if (changed := self.watch.change()) is not None:
            return f"`{changed}`"
        if self._storage_now() != self._storage:
            return "a parameter's storage or requires_grad"
        if any((it.grad is not None) is not had for it, had in self._with_grad):
            return "which parameters have a gradient"
        for place, value in self._attributes.items():
            if not is_same(arguments.attribute(place), value):
                return f"the batch's `{place[1]}`"
        if internals.any_has_hooks(self._parameters):
            raise Unreplayable("a parameter has a hook", "capture the model instead")
        return None

    def bucket_for(self, counts: Sizes) -> buckets.Bucket:
        bucket, dropped = buckets.choose([counts[it] for it in self.program.dims], self.recordings)
        if dropped is not None:
            del self.recordings[dropped]
        return bucket

    def record(self, bucket: buckets.Bucket, arena: Arena) -> None:
        """Raises `Unreplayable`."""
        program = self.program
        kind = DifferentiableRecording if program.is_differentiable else Recording
        capacities = dict(zip(program.dims, bucket, strict=True))
        try:
            with torch.inference_mode(False):
                self.recordings[bucket] = kind(program, capacities, arena)
        except RuntimeError as error:  # in the backward pass, or for want of memory
            cause = str(error).partition("\n")[0]
            raise Unreplayable(
                f"it could not be recorded ({cause})", "leave it uncaptured"
            ) from error

    def replay(self, bucket: buckets.Bucket, arguments: Arguments, counts: Sizes) -> object:
        inputs = [arguments.tensors[place] for place, _ in self.program.inputs]
        results = iter(self.recordings[bucket](inputs, counts))
        for scheduler in self.program.trace.schedulers:
            scheduler.step()
        look_up = counts.__getitem__
        leaves = [
            next(results) if type(it) is Value else evaluate(it, look_up) for it in self._leaves
        ]  # type: ignore[arg-type]
        return _torch.pytree.tree_unflatten(leaves, self._form)


def keeps_changing(what: str) -> Unreplayable:
    return Unreplayable(f"{what} keeps changing", "hold it in a tensor, and write that in place")
