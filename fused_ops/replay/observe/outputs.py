"""What a call hands back: its result, and what it stores in its batches and in other objects.

A replay computes fresh tensors. Whatever eager code would hand back as the very same object, or as
a view of another, is that object or such a view here too.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._torch import capturing
from fused_ops.replay.guard.arguments import DELETED, Arguments, Mirror
from fused_ops.replay.guard.snapshot import Entry
from fused_ops.replay.observe.tracer import Tracer
from fused_ops.replay.trace import (
    Call,
    Dim,
    Formula,
    GraphBreak,
    Joined,
    Value,
    dims_in,
    evaluate,
    map_leaves,
    tensors_in,
)


class _Container(NamedTuple):
    """A list, a dict or a batch among the arguments."""

    number: int


class Outputs:
    def __init__(
        self,
        result: object,
        mirror: Mirror,
        stored: Sequence[Entry],
        tracer: Tracer,
        guarded: Mapping[int, object],
    ) -> None:
        """Sets the trace's `result`."""
        self._trace, updates = tracer.trace, dict(mirror.updates())
        containers = {id(each): _Container(at) for at, each in enumerate(mirror.containers)}

        met: dict[int, object] = {}

        def is_same_object(value: object) -> bool:
            is_kept = id(value) in guarded and not isinstance(value, Tensor)
            return is_kept or id(value) in containers or value is DELETED

        def is_leaf(value: object) -> bool:
            if isinstance(value, (list, dict)) and not is_same_object(value):
                if id(value) in met:
                    raise GraphBreak("it hands back one list or dict twice", "return a copy")
                if getattr(value, "__dict__", None):
                    raise GraphBreak("it returns a dict that has attributes", "return a plain dict")
                met[id(value)] = value
            return is_same_object(value) or type(value) is torch.Size

        def describe(leaf: object) -> object:
            if is_same_object(leaf):
                return containers.get(id(leaf), leaf)
            if type(leaf) is torch.Size:  # which pytree would rebuild as a tuple
                return Formula(_shape, tuple(map(tracer.describe, leaf)))
            described, trace = tracer.describe(leaf), self._trace
            if isinstance(leaf, Tensor) and described not in (*trace.inputs, *trace.state):
                _require_plain(leaf, trace.is_step())
            return described

        self._fields, self._attributes = [*updates], [(each.mapping, each.key) for each in stored]
        written = *updates.values(), *(each.value for each in stored)
        handed_back = (result, *written) if written else result
        leaves, self._form = _torch.pytree.tree_flatten(handed_back, is_leaf=is_leaf)
        self._leaves = [*map(describe, leaves)]
        self._views: list[Call] = []
        values = [*dict.fromkeys(each for each in self._leaves if type(each) is Value)]
        self._trace.result = self._bases_of(values, tracer.views)
        sizes = [each for each in self._leaves if not isinstance(each, tuple)]
        sizes += [size for value in values for size in value.shape]
        if not all(map(tracer.sizes.bring_to_the_host, dims_in(sizes))):
            cause = "it returns something whose size only the device knows"
            raise GraphBreak(cause, "pick those entries outside the call")

    def build(
        self, tensors: Sequence[Tensor], arguments: Arguments, dims: Mapping[Dim, int]
    ) -> object:
        """Returns the result, from the tensors that a replay has computed."""
        known = dict(zip(self._trace.result, tensors, strict=True))

        def look_up(term: Dim | Value) -> object:
            if isinstance(term, Dim):
                return host_size(term, dims)
            if term in known or term in self._trace.state:
                return known[term] if term in known else self._trace.state[term]
            return arguments.tensors[term.index]

        for call in self._views:
            args, kwargs = map_leaves(call.given(), lambda each: evaluate(each, look_up))
            with torch.set_grad_enabled(call.modes.grad):
                known.update(
                    zip(call.results, tensors_in(call.function(*args, **kwargs)), strict=True)
                )
        leaves = [
            arguments.containers[each.number]
            if type(each) is _Container
            else evaluate(each, look_up)
            for each in self._leaves
        ]
        built = _torch.pytree.tree_unflatten(leaves, self._form)
        if not (self._fields or self._attributes):
            return built
        result, *written = built
        fields = ((arguments.holders[number], key) for number, key in self._fields)
        for (mapping, key), value in zip((*fields, *self._attributes), written, strict=True):
            holder = cast("dict[object, object]", mapping)
            if value is DELETED:
                del holder[key]
            else:
                holder[key] = value
        return result

    def _bases_of(self, values: list[Value], views: Mapping[Value, Call]) -> list[Value]:
        """Returns the values that a replay must compute, and notes the views to make of them."""
        trace, sharers = self._trace, collections.Counter(value.memory for value in values)
        given = {*trace.inputs, *trace.state}
        foreign = {value.memory for value in given}
        bases: dict[int, Value] = {}
        needed: dict[int, Call] = {}
        for value in values:
            while value in views and (value.memory in foreign or sharers[value.memory] > 1):
                call = needed[value.index] = views[value]
                if len(call.operands()) != 1:
                    raise call.graph_break("makes a view that is returned", "return a clone")
                (value,) = call.operands()
            if value not in given and (
                value.memory in foreign or bases.setdefault(value.memory, value) is not value
            ):
                raise GraphBreak("it returns tensors that share memory", "return a clone")
        self._views = [*{id(needed[index]): needed[index] for index in sorted(needed)}.values()]
        return [*bases.values()]


def _shape(*sizes: int) -> torch.Size:
    return torch.Size(sizes)


def _require_plain(result: Tensor, is_step: bool) -> None:
    """Refuses a tensor that holds more than its values, which are all that a replay returns."""
    if vars(result):
        raise GraphBreak("it sets an attribute of a tensor that it returns", "return both")
    if result.is_leaf and result.requires_grad:
        raise GraphBreak("it returns a new leaf that wants a gradient", "make that outside")
    if is_step and result.requires_grad and not capturing.has_freed_graph(result):
        cause = "it deals with gradients, and also returns a tensor that may need its own"
        raise GraphBreak(cause, "detach that tensor")


def host_size(dim: int | Dim, dims: Mapping[Dim, int]) -> int:
    if isinstance(dim, Joined):
        return sum(host_size(part, dims) for part in dim.parts)
    return dims[dim] if isinstance(dim, Dim) else dim
