"""Derivatives of any order, in autograd and torch.func, from `saved`, `backward` and `jvp`.

Autograd sees a call as a flat row of slots: one for each argument, but one for each tensor of a
last argument that is a list.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._torch import Results, Route
from fused_ops.ops.operator import Derivatives, Operator


class Unsaved(NamedTuple):
    """Stands in for a tensor of which the backward pass needs only the shape and dtype."""

    shape: torch.Size
    dtype: torch.dtype


class _Context(_torch.Context):
    names: Sequence[str]  # of each slot
    wanted: set[str]
    slots: list[object]  # then the results; with an Unsaved for each tensor
    tensor_places: list[int]
    saved_places: list[int]


def differentiable(
    kind: type[Operator], below_autograd: Callable[[Route, Sequence[object]], Results]
) -> Callable[[Route, bool, Sequence[object]], Results]:
    """A function of the route, whether there may be tangents, and the arguments."""
    last = len(kind.names) - 1 if _torch.ends_in_a_list(kind.op) else None
    num_results = len(kind.result_names)

    def arguments(slots: Sequence[object]) -> Sequence[object]:
        return slots if last is None else [*slots[:last], list(slots[last:])]

    def forward(ctx: _Context, route: Route, tangents: bool, *slots: object) -> Results:
        values = arguments(slots)
        if _torch.transforms_active():
            with torch.enable_grad(), _torch.tangents_enabled():  # for the levels further out
                out = below_autograd(route, values)
        else:
            out = below_autograd(route, values)

        names = kind.names[: len(slots)] + kind.names[-1:] * (len(slots) - len(kind.names))
        ctx.names, ctx.wanted = names, set(itertools.compress(names, ctx.needs_input_grad[2:]))
        needed = kind(*values).saved(ctx.wanted)
        results = (out,) if isinstance(out, Tensor) else out
        ctx.slots, tensors = [*slots, *results], {}
        ctx.saved_places = saved_places = []
        for place, name in enumerate((*names, *kind.result_names)):
            value = ctx.slots[place]
            if value is None or not isinstance(value, Tensor):
                continue
            if name in kind.caches:
                ctx.slots[place] = value if name in needed else None
                continue
            tensors[place] = value
            if name in needed:
                ctx.slots[place] = None
                saved_places.append(place)
            else:
                ctx.slots[place] = Unsaved(value.shape, value.dtype)
        if kind.constant_results:
            named = dict(zip(kind.result_names, results, strict=True))
            ctx.mark_non_differentiable(*[named[name] for name in kind.constant_results])
        ctx.save_for_backward(*[tensors[place] for place in saved_places])
        if tangents:
            ctx.tensor_places = list(tensors)
            ctx.save_for_forward(*tensors.values())
        ctx.set_materialize_grads(False)
        return out

    def restored(ctx: _Context, places: list[int], tensors: Sequence[Tensor]) -> Operator:
        slots = ctx.slots.copy()
        for place, tensor in zip(places, tensors, strict=True):
            slots[place] = tensor
        call = kind(*arguments(slots[:-num_results]))
        results = cast("list[Tensor]", slots[-num_results:])
        call.results = dict(zip(kind.result_names, results, strict=True))
        return call

    def backward(ctx: _Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call, found = restored(ctx, ctx.saved_places, ctx.saved_tensors), Derivatives()
        if grads[0] is not None or any(it is not None for it in grads):
            found = call.backward(ctx.wanted, *grads)
        if last is None or kind.names[last] not in found:
            return None, None, *map(found.get, ctx.names)
        return None, None, *map(found.get, ctx.names[:last]), *found[kind.names[last]]

    def jvp(ctx: _Context, _: None, __: None, *tangents: Tensor | None) -> object:
        given = zip(kind.names, arguments(tangents), strict=False)
        leaves = _torch.pytree.tree_leaves
        present = {name: it for name, it in given if any(t is not None for t in leaves(it))}
        with _torch.tangents_enabled():
            primals = [_torch.primal(t) if t.is_floating_point() else t for t in ctx.saved_tensors]
            return restored(ctx, ctx.tensor_places, primals).jvp(cast("Derivatives", present))

    methods: list[Callable[..., object]] = [forward, backward, jvp]
    namespace = {it.__name__: staticmethod(it) for it in methods}
    function = type(kind.__name__, (_torch.Function,), namespace)

    def apply(route: Route, tangents: bool, values: Sequence[object]) -> Results:
        if last is not None:
            values = *values[:last], *cast("list[Tensor]", values[last])
        return _torch.apply(function, route, tangents, *values)

    return apply
