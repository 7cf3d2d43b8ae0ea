"""The rules of products, and of layers whose weights get a gradient that is summed over rows.

Zero times infinity is NaN, so such a sum needs zeros for the padding of both its factors.
"""

from collections.abc import Sequence

from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules.table import mixes_rows, rule
from fused_ops.replay.trace import Call, Dim, Value, leaves, map_given


def _append_zeroed(padder: Padder, call: Call) -> None:
    """Appends `call` with zeros for all the padding of its operands, and of its gradients."""
    if call.writes:
        raise call.no_rule("use its result instead")
    padder.masking_gradients(with_zeros(padder, call))


def with_zeros(padder: Padder, call: Call) -> Call:
    """Returns `call` with zeros for all the padding of its operands."""
    return map_given(call, lambda x: padder.filled(x, 0) if isinstance(x, Value) else x)


def append_layer(padder: Padder, call: Call, weights: Sequence[Value]) -> None:
    """Appends a call that treats each row by itself, with the same weights."""
    if any(weight.padded_axes() for weight in weights):
        raise mixes_rows(call)
    if any(map(padder.wants_gradient, weights)):
        return _append_zeroed(padder, call)
    return padder.append(call)


@rule("linear")
def _linear(padder: Padder, call: Call) -> None:
    x, *weights = call.operands()
    if isinstance(x.shape[-1], Dim) or any(weight.padded_axes() for weight in weights):
        return _append_zeroed(padder, call)
    return append_layer(padder, call, weights)


@rule("layer_norm rms_norm group_norm prelu bilinear")
def _row_by_row(padder: Padder, call: Call) -> None:
    """Pads a layer that mixes only the last axes, which must be fixed."""
    operands, inputs = call.operands(), 2 if call.name == "bilinear" else 1
    x, shape = operands[0], call.get(1, "normalized_shape")
    first_mixed = len(x.shape) - (len(shape) if isinstance(shape, Sequence) else 1)
    if call.name == "group_norm":
        first_mixed = 1
    elif call.name == "prelu":
        first_mixed = len(x.shape)
    if any(axis >= first_mixed for axis in x.padded_axes()):
        raise mixes_rows(call)
    if call.get(3 if call.name == "rms_norm" else 4, "eps") == 0 and "norm" in call.name:
        raise call.no_rule("pass an `eps`")  # a row of zeros would give NaN
    append_layer(padder, call, operands[inputs:])


@rule("conv1d conv2d")
def _convolution(padder: Padder, call: Call) -> None:
    """Pads the batch of a convolution, or an axis along which it takes each entry by itself."""
    x, *weights = call.operands()
    kernel, channels = weights[0].shape, 1 - len(weights[0].shape)
    is_plain = {*leaves(call.get(3, "stride", 1))} == {1}
    is_plain &= {*leaves(call.get(4, "padding", 0))} == {0}
    for axis in (axis - len(x.shape) for axis in x.padded_axes()):
        if axis == channels or (axis > channels and not (is_plain and kernel[axis] == 1)):
            raise mixes_rows(call)
    append_layer(padder, call, weights)


@rule("cdist matmul mm bmm mv dot outer addmm baddbmm einsum")
def _product(padder: Padder, call: Call) -> None:
    """Zeroes the padding wherever either pass sums over it."""
    factors = call.operands()
    if call.name == "einsum" and len(factors) > 2:  # a third factor could turn the zeros into NaN
        raise call.no_rule("multiply two tensors at a time")
    sums_rows = call.name not in ("matmul", "mm", "bmm", "mv") or (
        len(call.args) != 2 or isinstance(factors[0].shape[-1], Dim)
    )
    if sums_rows or any(map(padder.wants_gradient, factors)):
        return _append_zeroed(padder, call)
    return padder.append(call)
