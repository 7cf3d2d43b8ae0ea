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
from fused_ops._torch import Results, dispatcher, tracers
from fused_ops._torch.dispatcher import Route
from fused_ops.ops.operator import Derivatives, Operator


class Unsaved(NamedTuple):
    """Stands in for a tensor of which the backward pass needs only the shape and dtype."""

    shape: torch.Size
    dtype: torch.dtype


class _Context(dispatcher.Context):
    wanted: set[str]
    slots: list[object]  # then the results; with an Unsaved or None for each tensor
    tensor_places: list[int]
    saved_places: list[int]


def differentiable(kind: type[Operator]) -> Callable[..., Results]:
    """Returns a function of the route, whether there may be tangents, and the arguments.

    A plain call that has not been through the dispatcher yet has None for its route.
    """
    op = kind.op
    names, caches, result_names = kind.names, kind.caches, kind.result_names
    last, num_results = (
        len(names) - 1 if dispatcher.ends_in_a_list(kind.op) else None,
        len(result_names),
    )
    # The results are counted from the end, after a list of any length.
    named_tensors = [*dispatcher.tensor_arguments(kind.op), *enumerate(result_names, -num_results)]

    def arguments(slots: Sequence[object]) -> Sequence[object]:
        return slots if last is None else [*slots[:last], list(slots[last:])]

    def forward(ctx: _Context, route: Route | None, tangents: bool, *slots: object) -> Results:
        values = arguments(slots)
        if route is None:
            out = dispatcher.call_kernel(op, values)
        elif tangents and tracers.transforms_active():
            with torch.enable_grad(), dispatcher.tangents_enabled():  # for the levels further out
                out = dispatcher.redispatch(op, route, values)
        else:
            out = dispatcher.redispatch(op, route, values)

        results, tensors = out if isinstance(out, tuple) else (out,), named_tensors
        wanted = ctx.wanted = set(itertools.compress(names, ctx.needs_input_grad[2:]))
        if last is not None:
            tensors = [*tensors, *((place, names[last]) for place in range(last, len(slots)))]
            wanted.update(names[last:] if any(ctx.needs_input_grad[2 + last :]) else ())
        needed, given = kind(*values).saved(wanted), cast("list[Tensor]", [*slots, *results])
        kept = ctx.slots = [*given]
        saved_places = ctx.saved_places = []
        for place, name in tensors:
            if place >= len(slots) or (tensor := given[place]) is None:
                continue  # the dispatcher drops trailing arguments that have their defaults
            if name not in needed:
                kept[place] = None if name in caches else Unsaved(tensor.shape, tensor.dtype)
            elif name not in caches:
                kept[place] = None
                saved_places.append(place)
        ctx.save_for_backward(*[given[place] for place in saved_places])
        ctx.set_materialize_grads(False)
        if kind.constant_results:
            named = dict(zip(result_names, results, strict=True))
            ctx.mark_non_differentiable(*[named[name] for name in kind.constant_results])
        if tangents:
            places = (n for n, name in tensors if n < len(slots) and name not in caches)
            ctx.tensor_places = [place for place in places if given[place] is not None]
            ctx.save_for_forward(*[given[place] for place in ctx.tensor_places])
        return out

    def restored(ctx: _Context, places: list[int], tensors: Sequence[Tensor]) -> Operator:
        slots = ctx.slots.copy()
        for place, tensor in zip(places, tensors, strict=True):
            slots[place] = tensor
        call = kind(*arguments(slots[:-num_results]))
        call.results = dict(
            zip(result_names, cast("list[Tensor]", slots[-num_results:]), strict=True)
        )
        return call

    def backward(ctx: _Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call, found = restored(ctx, ctx.saved_places, ctx.saved_tensors), Derivatives()
        if grads[0] is not None or any(it is not None for it in grads):
            with dispatcher.skipping_idle_autograd():
                found = call.backward(ctx.wanted, *grads)
        if last is None:
            return None, None, *map(found.get, names)
        listed = found.get(names[last], [None] * len(ctx.slots))  # autograd drops spare Nones
        return None, None, *map(found.get, names[:last]), *listed

    def jvp(ctx: _Context, _: None, __: None, *tangents: Tensor | None) -> object:
        given = zip(kind.names, arguments(tangents), strict=False)
        leaves = _torch.pytree.tree_leaves
        present = {name: it for name, it in given if any(t is not None for t in leaves(it))}
        with dispatcher.tangents_enabled():
            primals = [
                dispatcher.primal(t) if t.is_floating_point() else t for t in ctx.saved_tensors
            ]
            return restored(ctx, ctx.tensor_places, primals).jvp(cast("Derivatives", present))

    methods: list[Callable[..., object]] = [forward, backward, jvp]
    namespace = {it.__name__: staticmethod(it) for it in methods}
    function = type(kind.__name__, (dispatcher.Function,), namespace)

    def apply(route: Route | None, tangents: bool, *values: object) -> Results:
        if last is not None:
            values = *values[:last], *cast("list[Tensor]", values[last])
        return dispatcher.apply(function, route, tangents, *values)

    return apply
