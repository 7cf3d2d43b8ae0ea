"""The functions that a program calls to mask padding, and the pass that drops needless ones.

`padding` is a boolean vector along `axis`. Scalars come as tensors on the device, since
`torch.where` would launch a kernel to make each.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops._torch import dispatcher
from fused_ops.replay.fuse.operators import fields
from fused_ops.replay.observe.names import words
from fused_ops.replay.trace import Call, Value, values_in

# These give zeros for padding, and for its gradient, whatever they are given.
_BATCH_NORMS = words("fused_ops::batch_norm fused_ops::batch_norm_eval")
# These turn zeros into zeros in both passes. A product does not: its other factor may be infinite.
_KEEP_ZEROS = words("""
    neg relu leaky_relu dropout clone contiguous float double half bfloat16 view reshape unsqueeze
    squeeze flatten t transpose permute
""")
_KEEP_ZERO_GRADIENTS = _KEEP_ZEROS | words("add sub expand fused_ops::aggregate")


def along(vector: Tensor, like: Tensor, axis: int) -> Tensor:
    """Views `vector` so that it broadcasts against `like`, lying along `axis`."""
    return vector.view(-1, *[1] * (like.dim() - axis - 1))


def fill_padding(x: Tensor, padding: Tensor, axis: int, fill: Tensor, zero: Tensor) -> Tensor:
    """Copies `x` with `fill` for its padding. The gradient's padding is zero."""
    return _Mask.apply(x, along(padding, x, axis), fill, zero)


def fill_with_the_first(x: Tensor, padding: Tensor, axis: int, zero: Tensor) -> Tensor:
    """Copies `x` with its first entry for its padding. The gradient's padding is zero."""
    return fill_padding(x, padding, axis, x.detach().narrow(axis, 0, 1), zero)


def mask_gradient(x: Tensor, padding: Tensor, axis: int, zero: Tensor, is_view: bool) -> Tensor:
    """Returns `x` without a copy. The gradient's padding is zero."""
    if not x.requires_grad:
        return x
    return _Mask.apply(x, along(padding, x, axis), None, zero, is_view)


class _Context(dispatcher.Context):
    padding: Tensor
    zero: Tensor


class _Mask(torch.autograd.Function):
    """Masks the padding of a gradient, and with a `fill` that of the tensor too."""

    @staticmethod
    def forward(
        ctx: _Context,
        x: Tensor,
        padding: Tensor,
        fill: Tensor | None,
        zero: Tensor,
        is_view: bool = False,
    ) -> Tensor:
        ctx.padding, ctx.zero = padding, zero  # not saved, so that two backward passes may share it
        if fill is not None:
            return torch.where(padding, fill, x)
        # Autograd lets a detached alias be written. It refuses that for a view, whose base must
        # not change unseen.
        return x.view_as(x) if is_view else x.detach()

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _Mask.apply(grad, ctx.padding, ctx.zero, ctx.zero), None, None, None, None


def gives_zero_padding(call: Call, zeroed: set[Value]) -> bool:
    """Tells whether the padding of the first result is zero, given the values whose padding is."""
    operands = call.operands()
    if call.name in _BATCH_NORMS:
        return True
    if call.name == "add" and len(operands) == 2 and not call.kwargs:
        return all(x in zeroed and x.shape == call.results[0].shape for x in operands)
    return call.name in _KEEP_ZEROS and operands[0] in zeroed


def drop_needless_masks(calls: Sequence[Call], results: Sequence[Value]) -> list[Call]:
    """Drops each `mask_gradient` whose gradient is known to come with zeros for padding."""
    unmasked = {value.memory for value in results}  # whose gradients may have anything there
    renamed: dict[Value, Value] = {}
    kept = []
    for call in reversed(calls):
        call = call._replace(results=tuple(renamed.get(value, value) for value in call.results))
        operands = call.operands()
        arrives_masked = all(value.memory not in unmasked for value in call.results)
        if call.function is mask_gradient and arrives_masked:
            renamed[operands[0]] = call.results[0]
            continue
        kept.append(call)
        if not (_masks_gradient(call) or (arrives_masked and call.name in _KEEP_ZERO_GRADIENTS)):
            unmasked.update(value.memory for value in operands)
        elif call.name == "fused_ops::aggregate":  # the weights' gradient reads padded rows
            unmasked.update(value.memory for value in values_in(fields(call).get("weight")))
    return kept[::-1]


def _masks_gradient(call: Call) -> bool:
    if call.name in _BATCH_NORMS or call.name == "fused_ops::pool":
        return len(call.results[0].shape) == 2
    is_mask = call.function in (fill_padding, mask_gradient)
    return is_mask and len(call.results[0].padded_axes()) == 1
