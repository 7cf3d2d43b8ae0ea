"""Builds an autograd Function from an `Operator`'s `saved`, `backward` and `jvp` methods.

It gives derivatives of any order, in autograd and in torch.func. Autograd sees a call's arguments
as a flat list of slots. Each argument has one, except that a list in the last position has one for
each of its tensors.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_ops import _torch
from fused_ops._torch import Results, dispatcher, tracers
from fused_ops._torch.dispatcher import Route
from fused_ops.ops.operator import Derivatives, Operator


class Dispatched(NamedTuple):
    """How a call came through the dispatcher to the Autograd kernel."""

    route: Route
    may_have_tangents: bool


class Unsaved:
    """Stands in for a tensor of which the backward pass needs only the shape and dtype."""

    __slots__ = ("dtype", "shape")

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype


class _Context(dispatcher.Context):
    # Holds three things:
    # - the names of the arguments that need a gradient;
    # - the slots and then the results, with an Unsaved or None for each tensor but a needed cache;
    # - the indices in that list of the tensors that went to `save_for_backward`.
    for_backward: tuple[set[str], list[object], list[int]]
    tensor_places: list[int]  # the indices of those that went to `save_for_forward`


def differentiable(kind: type[Operator]) -> Callable[..., Results]:
    """Returns a function that runs a call and records it as one autograd node.

    The function's first argument is a `Dispatched`, or None for a plain call that has not been
    through the dispatcher. The operator's arguments follow.
    """
    op, names, caches, result_names = kind.op, kind.names, kind.caches, kind.result_names
    list_place = len(names) - 1 if dispatcher.ends_in_a_list(op) else None
    num_results, tensor_arguments = len(result_names), dispatcher.tensor_arguments(op)
    # The results are counted from the end, after a list of any length.
    named_tensors = [*tensor_arguments, *enumerate(result_names, -num_results)]
    constant_places = [result_names.index(name) for name in kind.constant_results]

    def arguments(slots: Sequence[object]) -> Sequence[object]:
        return slots if list_place is None else [*slots[:list_place], list(slots[list_place:])]

    def forward(ctx: _Context, dispatched: Dispatched | None, *slots: object) -> Results:
        values = slots if list_place is None else arguments(slots)
        out = (
            dispatcher.call_kernel(op, values)
            if dispatched is None
            else pass_down(dispatched, values)
        )
        results = out if isinstance(out, tuple) else (out,)
        needs_gradient, tensors, count = ctx.needs_input_grad[1:], named_tensors, len(slots)
        wanted = set(itertools.compress(names, needs_gradient))
        if list_place is not None:
            tensors = [*tensors, *((place, names[-1]) for place in range(list_place, count))]
            wanted.update(names[-1:] if any(needs_gradient[list_place:]) else ())

        needed, kept = kind(*values).saved(wanted), [*slots, *results]
        saved: list[Tensor] = []
        saved_places = []
        for place, name in tensors:
            # The dispatcher drops trailing arguments that have their defaults.
            if place < count and isinstance(tensor := kept[place], Tensor):
                if name not in needed:
                    kept[place] = None if name in caches else Unsaved(tensor)
                elif name not in caches:
                    kept[place] = None
                    saved.append(tensor)
                    saved_places.append(place)
        ctx.for_backward = wanted, kept, saved_places
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if constant_places:
            ctx.mark_non_differentiable(*[results[place] for place in constant_places])
        if dispatched is not None and dispatched.may_have_tangents:
            given = cast("list[Tensor | None]", [*slots, *results])
            places = (place for place, name in tensors if place < count and name not in caches)
            ctx.tensor_places = [place for place in places if given[place] is not None]
            ctx.save_for_forward(*cast("list[Tensor]", [given[n] for n in ctx.tensor_places]))
        return out

    def pass_down(dispatched: Dispatched, values: Sequence[object]) -> Results:
        if dispatched.may_have_tangents and tracers.transforms_active():
            # The outer levels of torch.func must still see the call.
            with torch.enable_grad(), dispatcher.tangents_enabled():
                return dispatcher.redispatch(op, dispatched.route, values)
        return dispatcher.redispatch(op, dispatched.route, values)

    def rebuild_call(kept: list[object], places: list[int], tensors: Sequence[Tensor]) -> Operator:
        """Rebuilds the forward call, with the saved tensors back in their places."""
        slots = kept.copy()
        for index, place in enumerate(places):
            slots[place] = tensors[index]
        call = kind(*arguments(slots[:-num_results]))
        call.results = dict(zip(result_names, slots[-num_results:]))  # type: ignore[arg-type]  # noqa: B905
        return call

    def backward(ctx: _Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted, kept, saved_places = ctx.for_backward
        call = rebuild_call(kept, saved_places, ctx.saved_tensors)
        if grads[0] is None and all(grad is None for grad in grads):
            input_grads = Derivatives()
        elif torch.is_grad_enabled() or is_dynamo_compiling() or dispatcher.is_intercepted():
            input_grads = call.backward(wanted, *grads)
        else:
            # There is nothing to record, so skip our Autograd kernels, which are Python.
            with dispatcher.without_autograd():
                input_grads = call.backward(wanted, *grads)
        if list_place is None:
            return None, *map(input_grads.get, names)
        listed = input_grads.get(names[-1], [None] * len(kept))  # autograd drops spare Nones
        return None, *map(input_grads.get, names[:-1]), *listed

    def jvp(ctx: _Context, _: None, *tangents: Tensor | None) -> object:
        present = {
            name: tangent
            for name, tangent in zip(names, arguments(tangents), strict=False)
            if any(leaf is not None for leaf in _torch.pytree.tree_leaves(tangent))
        }
        with dispatcher.tangents_enabled():
            primals = [
                dispatcher.primal(tensor) if tensor.is_floating_point() else tensor
                for tensor in ctx.saved_tensors
            ]
            call = rebuild_call(ctx.for_backward[1], ctx.tensor_places, primals)
            return call.jvp(cast("Derivatives", present))

    methods: list[Callable[..., object]] = [forward, backward, jvp]
    namespace = {method.__name__: staticmethod(method) for method in methods}
    function = cast("dispatcher.Function", type(kind.__name__, (dispatcher.Function,), namespace))

    def apply_to_list(dispatched: Dispatched | None, *values: object) -> Results:
        return function.apply(dispatched, *values[:-1], *cast("list[Tensor]", values[-1]))

    return function.apply if list_place is None else apply_to_list
