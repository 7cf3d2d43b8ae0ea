"""The rules of products, and of layers whose weights get a gradient that is summed over rows.

Zero times infinity is NaN, so such a sum needs zeros for the padding of both its factors.
"""

import math
from collections.abc import Sequence

import torch

from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules.table import mixes_rows, rule
from fused_ops.replay.trace import Call, Dim, Value, dims_in, map_given, values_in


def _append_zeroed(padder: Padder, call: Call) -> None:
    """Appends `call` with zeros for all the padding of its operands, and of its gradients."""
    if call.writes:
        raise call.no_rule("use its result instead")
    padder.masking_gradients(_with_zeros(padder, call))


def _with_zeros(padder: Padder, call: Call) -> Call:
    return map_given(call, lambda x: padder.filled(x, 0) if isinstance(x, Value) else x)


def _append_layer(padder: Padder, call: Call, weights: Sequence[Value]) -> None:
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
    return _append_layer(padder, call, weights)


@rule("layer_norm rms_norm group_norm prelu conv1d bilinear")
def _row_by_row(padder: Padder, call: Call) -> None:
    operands, inputs = call.operands(), 2 if call.name == "bilinear" else 1
    x, shape = operands[0], call.get(1, "normalized_shape")
    first_mixed = len(x.shape) - (len(shape) if isinstance(shape, Sequence) else 1)
    if call.name in ("group_norm", "conv1d"):
        first_mixed = 0 if call.name == "conv1d" and len(x.shape) == 2 else 1
    elif call.name == "prelu":
        first_mixed = len(x.shape)
    if any(axis >= first_mixed for axis in x.padded_axes()):
        raise mixes_rows(call)
    if call.get(3 if call.name == "rms_norm" else 4, "eps") == 0 and "norm" in call.name:
        raise call.no_rule("pass an `eps`")  # a row of zeros would give NaN
    _append_layer(padder, call, operands[inputs:])


@rule("gru_cell lstm_cell")
def _cell(padder: Padder, call: Call) -> None:
    if any(result.padded_axes() != [0] for result in call.results):
        raise mixes_rows(call)
    _append_layer(padder, call, values_in((call.args[2:], call.kwargs)))


@rule("gru lstm rnn_tanh rnn_relu", is_pure=False)
def _recurrent(padder: Padder, call: Call) -> None:
    """The batch may be padded, but not the steps, whose last one gives the state."""
    if len(call.args) != 9 or not isinstance(call.args[3], bool):  # or it is a packed sequence
        raise call.no_rule()
    _, _, weights, _, layers, dropout, trains, _, batch_first = call.args
    if call.tensor().padded_axes() != [0 if batch_first else 1]:
        raise mixes_rows(call)
    if dropout and trains and layers != 1:
        raise call.graph_break("keeps the state of its dropout in cuDNN", "set its dropout to 0")
    _append_layer(padder, call, values_in(weights))


@rule("scaled_dot_product_attention", is_pure=False)
def _attention(padder: Padder, call: Call) -> None:
    """The batch may be padded, but not the sequences."""
    for x in call.operands():
        is_shared = padder.wants_gradient(x) and x.shape[:-2] != call.results[0].shape[:-2]
        if is_shared or any(dims_in(x.shape[-2:])):
            raise mixes_rows(call)
    padder.append(call)


@rule("multi_head_attention_forward", is_pure=False)
def _multi_head_attention(padder: Padder, call: Call) -> None:
    """Padded keys are hidden. Padded queries are rows like any other."""
    (query, key, _), options = values_in(call.args[:3]), call.kwargs
    if any(len(x.shape) != 3 or 2 in x.padded_axes() for x in (query, key)):
        raise mixes_rows(call)
    masks = values_in([options.get("key_padding_mask"), options.get("attn_mask")])
    if any(mask.padded_axes() and padder.wants_gradient(mask) for mask in masks):
        raise call.no_rule("detach the masks")
    call = _with_zeros(padder, call)
    if isinstance(keys := key.shape[0], Dim):
        has_more_keys = call.get(7, "bias_k") is not None or call.get(9, "add_zero_attn")
        if has_more_keys or options.get("is_causal") or options.get("static_k") is not None:
            raise call.no_rule()
        padder.require(call, keys, 1, eager_raises=False)
        if not isinstance(hidden := call.kwargs.get("key_padding_mask"), Value):
            dtype = masks[0].dtype if masks else torch.bool
            hidden = padder.like(padder.integers(key.shape[1], keys), dtype=dtype)
            padder.call(hidden, _zeros, hidden.shape, dtype, key.device)
        hidden = padder.filled(hidden, True if hidden.dtype is torch.bool else -math.inf, [1])
        call = call._replace(kwargs={**call.kwargs, "key_padding_mask": hidden})
    padder.masking_gradients(call)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


@rule("cdist")
@rule("matmul mm bmm mv dot outer addmm baddbmm einsum")
def _product(padder: Padder, call: Call) -> None:
    factors = call.operands()
    if call.name == "einsum" and len(factors) > 2:  # a third factor could turn the zeros into NaN
        raise call.no_rule("multiply two tensors at a time")
    sums_rows = call.name not in ("matmul", "mm", "bmm", "mv") or (
        len(call.args) != 2 or isinstance(factors[0].shape[-1], Dim)
    )
    if sums_rows or any(map(padder.wants_gradient, factors)):
        return _append_zeroed(padder, call)
    return padder.append(call)
