"""The one mechanism that registers an `Operator`. It knows none of them by name."""

import dataclasses
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TypeVar, cast

import torch
from torch import Tensor
from typing_extensions import dataclass_transform

from fused_ops import _torch
from fused_ops._checks import require
from fused_ops._library import check_gpu
from fused_ops._torch import Results, dispatcher, tracers
from fused_ops.ops.autograd import differentiable
from fused_ops.ops.operator import OPERATORS, Operator, introduce

library = torch.library.Library("fused_ops", "IMPL")
Kind = TypeVar("Kind", bound=Operator)


@dataclass_transform()
def register(op: _torch.Overload) -> Callable[[type[Kind]], type[Kind]]:
    """Gives `op` its fake and CUDA kernels, its derivatives and its other rules."""

    def decorate(kind: type[Kind]) -> type[Kind]:
        dataclasses.dataclass(kind, eq=False, repr=False)
        kind.op, kind.names = op, dispatcher.argument_names(op)
        kind.read_values = attrgetter(*kind.names)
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
    op, launches = kind.op, hasattr(kind, "launch")

    def on_cuda(*values: object) -> Results:
        call = kind(*values)
        if not launches:
            return call.decompose()
        out = call.allocate()
        if (device := cast("Tensor", values[0]).get_device()) >= 0:
            require(check_gpu(device))
        if isinstance(out, Tensor):
            if out.numel():
                call.launch(out)
        elif out is None or any(it.numel() for it in out):
            call.launch(*out or ())
        return out  # type: ignore[return-value]

    def below_autograd(route: dispatcher.Route, values: Sequence[object]) -> Results:
        # Redispatching to a Python kernel would only convert the arguments to C++ and back.
        return on_cuda(*values) if route.to_cuda else dispatcher.below_autograd(op, route, values)

    function = differentiable(kind, below_autograd)
    differentiates = hasattr(kind, "backward")
    decomposes = kind.decompose is not Operator.decompose

    def with_autograd(keys: dispatcher.Keys, *values: object) -> Results:
        route = dispatcher.route_of(keys)
        # A traced graph opens dual levels without telling Python.
        tangents = route.is_intercepted or tracers.may_carry_tangent()
        if route.is_intercepted:
            if decomposes and tracers.cannot_hold_our_operators():
                return kind(*values).decompose()
            values = tuple(introduce(kind, values))
        if tangents or dispatcher.records_gradient(values):
            if differentiates:
                return function(route, tangents, values)
            if dispatcher.records_gradient(values) or dispatcher.has_tangent(values):
                return kind(*values).decompose()
        return below_autograd(route, values)

    def restoring_errors(keys: dispatcher.Keys, *values: object) -> Results:
        return below_autograd(dispatcher.route_of(keys), values)

    library.impl(op, lambda *values: kind(*values).allocate(), "Meta")
    library.impl(op, on_cuda, "CUDA")
    if differentiates or decomposes:
        library.impl(op, with_autograd, "Autograd", with_keyset=True)
    if dispatcher.LOSES_VALUE_ERRORS:  # a call that skips autograd still passes this key
        library.impl(op, restoring_errors, "BackendSelect", with_keyset=True)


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
