"""How an operator that C++ defines gets its fake and CUDA kernels, derivatives and batching rule.

An operator's arguments are a NamedTuple that mirrors its schema, and each rule is a function of it.
"""

import importlib
import itertools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops import _torch

library = torch.library.Library("fused_ops", "IMPL")

# Arguments that may be at hand in one run and not in the next. Checkpointing needs both runs to
# save the same tensors, so these are held directly.
_CACHES = ("csr_t",)
# Gradients or tangents, by the name of their argument.
Derivatives = dict[str, Tensor]


class Unsaved(NamedTuple):
    """Stands in for a tensor of which the backward pass needs only the shape and dtype."""

    shape: torch.Size
    dtype: torch.dtype


def register_kernels(
    op: _torch.Operator,
    arguments: Callable[..., Any],
    allocate: Callable[[Any], Tensor],
    launch: Callable[[Any, Tensor], None],
) -> None:
    """`allocate` checks the arguments and returns the empty result, which `launch` fills."""

    def on_cuda(*values: Any) -> Tensor:
        args = arguments(*values)
        out = allocate(args)
        if out.numel():
            launch(args, out)
        return out

    library.impl(op, lambda *values: allocate(arguments(*values)), "Meta")
    library.impl(op, on_cuda, "CUDA")


def register_derivatives(
    op: _torch.Operator,
    arguments: Any,
    saved: Callable[[Any, set[str]], Collection[str]],
    backward: Callable[[Any, set[str], Tensor], Derivatives],
    jvp: Callable[[Any, Derivatives], Tensor | None],
) -> Callable[..., Tensor]:
    """Reverse and forward derivatives of any order, in plain autograd and under torch.func.

    `saved(args, wanted)` names the tensors that `backward` reads to give the wanted gradients.
    """
    names = arguments._fields

    def forward(ctx: Any, keys: _torch.Keys | None, *values: Any) -> Tensor:
        args = arguments(*values)
        ctx.wanted = set(itertools.compress(names, ctx.needs_input_grad[1:]))
        needed = saved(args, ctx.wanted)
        ctx.rest, ctx.saved_places, ctx.tensor_places = list(args), [], []
        for place, value in enumerate(args):
            if names[place] in _CACHES:
                ctx.rest[place] = value if names[place] in needed else None
            elif value is not None and isinstance(value, Tensor):
                ctx.rest[place] = Unsaved(value.shape, value.dtype)
                ctx.tensor_places.append(place)
                if names[place] in needed:
                    ctx.saved_places.append(place)
        ctx.save_for_backward(*[args[place] for place in ctx.saved_places])
        if _torch.may_carry_tangent(keys):
            ctx.save_for_forward(*[args[place] for place in ctx.tensor_places])
        ctx.set_materialize_grads(False)
        if not _torch.transforms_active():
            return _torch.below_autograd(op, keys, values)
        with torch.enable_grad(), _torch.tangents_enabled():  # for the levels further out
            return _torch.below_autograd(op, keys, values)

    def restored(ctx: Any, places: list[int], tensors: Sequence[Tensor]) -> Any:
        values = ctx.rest.copy()
        for place, tensor in zip(places, tensors, strict=True):
            values[place] = tensor
        return arguments(*values)

    def run_backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        args = restored(ctx, ctx.saved_places, ctx.saved_tensors)
        grads = {} if grad is None else backward(args, ctx.wanted, grad)
        return None, *map(grads.get, names)

    def run_jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor | None:
        given = {n: t for n, t in zip(names, tangents, strict=False) if t is not None}
        with _torch.tangents_enabled():
            primals = [_torch.primal(t) if t.is_floating_point() else t for t in ctx.saved_tensors]
            return jvp(restored(ctx, ctx.tensor_places, primals), given)

    methods: dict[str, Any] = {"forward": forward, "backward": run_backward, "jvp": run_jvp}
    function = type(
        arguments.__name__, (_torch.Function,), {n: staticmethod(f) for n, f in methods.items()}
    )

    def kernel(keys: _torch.Keys | None, *values: Any) -> Tensor:
        if _torch.records_gradient(values) or _torch.may_carry_tangent(keys):
            if type(values[0]) is not Tensor:
                values = prepare_sharded(values)
            return _torch.apply(function, keys, *values)
        return _torch.below_autograd(op, keys, values)

    return register_autograd_kernel(op, kernel)


def register_autograd_kernel(
    op: _torch.Operator, kernel: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Returns a quicker way to call `op`: plain eager code enters `kernel` without a first trip
    through the dispatcher, which would convert every argument to C++ and back."""

    def call(*values: Any) -> Tensor:
        if not _torch.runs_plainly():
            return op(*values)
        return kernel(None, *values) if type(values[0]) is Tensor else op(*prepare_sharded(values))

    library.impl(op, kernel, "Autograd", with_keyset=True)
    return call


def register_batching(op: _torch.Operator, arguments: Any, trailing_dims: dict[str, int]) -> None:
    """vmap's dimension becomes one more leading dimension of the arguments in `trailing_dims`.

    The first of them has the leading dimensions that the others have or leave out. A batch of any
    other argument, such as the graph, takes one call for each sample.
    """
    names = arguments._fields

    def rule(info: Any, dims: tuple[int | None, ...], *values: Any) -> tuple[Tensor, int]:
        given = dict(zip(names, values, strict=False))
        batched = {
            n: given[n].movedim(d, 0) for n, d in zip(names, dims, strict=False) if d is not None
        }

        def one_by_one() -> tuple[Tensor, int]:
            if not info.batch_size:
                raise ValueError(f"vmap over {', '.join(batched)} needs at least one sample")
            samples = (
                dict(zip(names, values, strict=False)) | {n: t[i] for n, t in batched.items()}
                for i in range(info.batch_size)
            )
            return torch.stack([op(*sample.values()) for sample in samples]), 0

        if not batched.keys() <= trailing_dims.keys():
            return one_by_one()
        leading = None
        for name, trailing in trailing_dims.items():
            if given[name] is None:
                continue
            tensor = batched[name] if name in batched else given[name].unsqueeze(0)
            if leading is None:
                leading = (info.batch_size, *tensor.shape[1:-trailing])
            elif name not in batched and tensor.dim() == trailing + 1 and len(leading) > 1:
                continue  # shared by every batch as it is, where expanding could mean a copy
            while tensor.dim() < len(leading) + trailing:
                tensor = tensor.unsqueeze(1)
            if "attr" in name and len(leading) > 1 and tensor.shape[:-trailing] != leading:
                return one_by_one()  # half broadcast, edge features would be copied for each batch
            given[name] = tensor.expand(*leading, *tensor.shape[-trailing:])
        return op(*given.values()), 0

    torch.library.register_vmap(op, rule, lib=library)


def prepare_sharded(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Readies an operator and its arguments for the first of them being a DTensor.

    DTensor is too slow to import up front, so its rules wait until the program has done so.
    """
    if "torch.distributed.tensor" not in sys.modules:
        return values
    return importlib.import_module("fused_ops.ops._sharding").replicate_the_rest(values)


def accumulator(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32
