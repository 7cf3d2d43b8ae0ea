"""The one mechanism that registers an `Operator`. It knows none of them by name."""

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
from fused_ops.ops.autograd import differentiable
from fused_ops.ops.operator import OPERATORS, Operator, introduce

library = torch.library.Library("fused_ops", "IMPL")
Kind = TypeVar("Kind", bound=Operator)


@dataclass_transform()
def register(op: _torch.Overload) -> Callable[[type[Kind]], type[Kind]]:
    """Gives `op` its fake kernel, its derivatives and its other rules."""

    def decorate(kind: type[Kind]) -> type[Kind]:
        dataclasses.dataclass(kind, eq=False, repr=False)
        kind.op, kind.names = op, dispatcher.argument_names(op)
        kind.read_values = attrgetter(*kind.names)
        kind.record = op
        OPERATORS.append(kind)
        if kind.allocate is Operator.allocate:  # a composite, which has no kernel of its own
            for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
                library.impl(op, lambda *values: kind(*values).decompose(), key)
        else:
            _register_kernels(kind)
            _register_batching(kind)
        return kind

    return decorate


def _register_kernels(kind: type[Operator]) -> None:
    op, differentiates = kind.op, hasattr(kind, "backward")
    decomposes = kind.decompose is not Operator.decompose
    function = differentiable(kind)

    def fake(*values: object) -> Results | None:
        _refuse_some_on_meta(kind.names, values)
        return kind(*values).allocate()

    def with_autograd(keys: dispatcher.Keys, *values: object) -> Results:
        route = dispatcher.route_of(keys)
        # A traced graph opens dual levels without telling Python.
        tangents = route.is_intercepted or tracers.may_carry_tangent()
        if route.is_intercepted:
            if decomposes and tracers.cannot_hold_our_operators():
                return kind(*values).decompose()
            values = tuple(introduce(kind, values))
        if tangents or (torch.is_grad_enabled() and dispatcher.any_requires_grad(*values)):
            if differentiates:
                return function(route, tangents, *values)
            if dispatcher.records_gradient(values) or dispatcher.has_tangent(values):
                return kind(*values).decompose()
        return dispatcher.redispatch(op, route, values)

    def restoring_errors(keys: dispatcher.Keys, *values: object) -> Results:
        return dispatcher.redispatch(op, dispatcher.route_of(keys), values)

    library.impl(op, fake, "Meta")
    if differentiates:
        kind.record = functools.partial(function, None, False)
    if differentiates or decomposes:
        library.impl(op, with_autograd, "Autograd", with_keyset=True)
    if dispatcher.LOSES_VALUE_ERRORS:  # a call that skips autograd still passes this key
        library.impl(op, restoring_errors, "BackendSelect", with_keyset=True)


def _refuse_some_on_meta(names: Sequence[str], values: Sequence[object]) -> None:
    """One meta tensor among real ones brings a call to the fake kernel, which computes nothing."""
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
            """In a list that holds a batch, every tensor is given one."""
            return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

        for name, dim in zip(kind.names, dims, strict=False):
            if any(it is not None for it in _torch.pytree.tree_leaves(dim)):
                moved[name] = _torch.pytree.tree_map(batch_first, getattr(call, name), dim)
        return call.replace(**moved).batch(size, moved.keys()), 0

    torch.library.register_vmap(kind.op, rule, lib=library)
