"""Registers the rules of an `Operator` with torch. Nothing here is specific to one operator."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TypeVar

import torch
from torch import Tensor
from typing_extensions import dataclass_transform

from fused_ops import _torch
from fused_ops._torch import Results, dispatcher, tracers
from fused_ops.ops.autograd import Dispatched, differentiable
from fused_ops.ops.operator import BY_NAME, OPERATORS, Operator, apply_late_rules

library = torch.library.Library("fused_ops", "IMPL")
Kind = TypeVar("Kind", bound=Operator)


@dataclass_transform()
def register(op: _torch.Overload) -> Callable[[type[Kind]], type[Kind]]:
    """Returns a class decorator that gives `op` its fake kernel, derivatives and other rules.

    A class that does not define `allocate` is registered as a composite of other operators.
    """

    def decorate(kind: type[Kind]) -> type[Kind]:
        dataclasses.dataclass(kind, eq=False, repr=False)
        kind.op, kind.names = op, dispatcher.argument_names(op)
        kind.read_values = attrgetter(*kind.names)
        kind.record, kind.tensor_places = op, dispatcher.places_with_tensors(op)
        OPERATORS.append(kind)
        BY_NAME[kind.__name__] = kind
        if kind.allocate is Operator.allocate:
            _register_composite(kind)
        else:
            _register_kernels(kind)
            _register_batching(kind)
        return kind

    return decorate


def _register_composite(kind: type[Operator]) -> None:
    """Registers an operator that autograd, autocast and tracers see only as its parts."""
    op = kind.op

    def decompose(*values: object) -> Results:
        return kind(*values).decompose()

    def with_autograd(keys: dispatcher.Keys, *values: object) -> Results:
        route = dispatcher.route_of(keys)
        is_plain = route.is_direct and not dispatcher.is_intercepted()
        if is_plain and not dispatcher.records_gradient(values):
            return dispatcher.redispatch(op, route, values)
        return decompose(*values)

    keys = ["CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"]
    if dispatcher.has_cpp_entry(op):  # which runs all the parts in one call
        keys += ["AutocastCPU", "AutocastCUDA"]
        library.impl(op, with_autograd, "Autograd", with_keyset=True)
        tracers.decompose_when_traced(op, decompose, library)
        _restore_value_errors(op)
    for key in keys:
        library.impl(op, decompose, key)


def _register_kernels(kind: type[Operator]) -> None:
    """Registers the fake kernel and the Autograd kernel of an operator that C++ computes."""
    op, differentiates = kind.op, hasattr(kind, "backward")
    decomposes = kind.decompose is not Operator.decompose
    function = differentiable(kind)

    def fake(*values: object) -> Results | None:
        _require_all_or_none_on_meta(kind.names, values)
        return kind(*values).allocate()

    def with_autograd(keys: dispatcher.Keys, *values: object) -> Results:
        route = dispatcher.route_of(keys)
        # A traced graph opens dual levels without telling Python.
        tangents = route.is_intercepted or tracers.may_carry_tangent()
        if route.is_intercepted:
            if decomposes and tracers.cannot_hold_our_operators():
                return kind(*values).decompose()
            values = tuple(apply_late_rules(kind, values))
        if tangents or (torch.is_grad_enabled() and dispatcher.any_requires_grad(*values)):
            if differentiates:
                with dispatcher.single_level_functions():
                    return function(Dispatched(route, tangents), *values)
            if dispatcher.records_gradient(values) or dispatcher.has_tangent(values):
                return kind(*values).decompose()
        return dispatcher.redispatch(op, route, values)

    library.impl(op, fake, "Meta")
    if differentiates:
        kind.record = functools.partial(function, None)
    if differentiates or decomposes:
        library.impl(op, with_autograd, "Autograd", with_keyset=True)
    _restore_value_errors(op)


def _restore_value_errors(op: _torch.Overload) -> None:
    """Keeps the checks in C++ raising ValueError, where torch would make it a RuntimeError."""

    def redispatch(keys: dispatcher.Keys, *values: object) -> Results:
        return dispatcher.redispatch(op, dispatcher.route_of(keys), values)

    if dispatcher.LOSES_VALUE_ERRORS:  # a call that skips autograd still passes this key
        library.impl(op, redispatch, "BackendSelect", with_keyset=True)


def _require_all_or_none_on_meta(names: Sequence[str], values: Sequence[object]) -> None:
    """Raises if only some of the tensors are on the meta device.

    One meta tensor among real ones brings a call to the fake kernel, which computes nothing.
    """
    devices = {
        tensor.device: name
        for name, value in reversed([*zip(names, values, strict=False)])
        for tensor in (value if isinstance(value, list) else [value])
        if isinstance(tensor, Tensor)
    }
    if (name := devices.pop(torch.device("meta"), None)) and devices:
        device, other = devices.popitem()
        raise ValueError(f"{name} is on meta, but {other} is on {device}")


def _register_batching(kind: type[Operator]) -> None:
    def rule(
        info: dispatcher.VmapInfo, dims: Sequence[object], *values: object
    ) -> tuple[Results, int]:
        call = kind(*values)
        size, moved = info.batch_size, {}

        def batch_first(tensor: Tensor, dim: int | None) -> Tensor:
            """Moves vmap's dimension to the front.

            A tensor without one is expanded, since it is in a list with tensors that have one.
            """
            return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

        for name, dim in zip(kind.names, dims, strict=False):
            if any(leaf is not None for leaf in _torch.pytree.tree_leaves(dim)):
                moved[name] = _torch.pytree.tree_map(batch_first, getattr(call, name), dim)
        return call.replace(**moved).batch(size, moved.keys()), 0

    torch.library.register_vmap(kind.op, rule, lib=library)
