"""The rules of recurrent layers, and of attention within sequences.

Padded keys are hidden. A padded query is a copy of the first, so that it gives NaN, which the
backward pass would spread to the keys, only if a live query does.
"""

import math

import torch
from torch import Tensor

from fused_ops.replay.pad.padder import Padder, Shape
from fused_ops.replay.pad.rules.layers import append_layer, with_zeros
from fused_ops.replay.pad.rules.table import mixes_rows, rule
from fused_ops.replay.trace import Call, Dim, Value, dims_in, values_in


@rule("gru_cell lstm_cell")
def _cell(padder: Padder, call: Call) -> None:
    if any(result.padded_axes() != [0] for result in call.results):
        raise mixes_rows(call)
    append_layer(padder, call, values_in((call.args[2:], call.kwargs)))


@rule("gru lstm rnn_tanh rnn_relu", is_pure=False)
def _recurrent(padder: Padder, call: Call) -> None:
    """Pads a recurrent layer's batch. Its steps may not vary, as the last one gives the state."""
    if len(call.args) != 9 or not isinstance(call.args[3], bool):  # or it is a packed sequence
        raise call.no_rule()
    _, _, weights, _, layers, dropout, trains, _, batch_first = call.args
    if call.tensor().padded_axes() != [0 if batch_first else 1]:
        raise mixes_rows(call)
    if dropout and trains and layers != 1:
        raise call.graph_break("keeps the state of its dropout in cuDNN", "set its dropout to 0")
    append_layer(padder, call, values_in(weights))


@rule("scaled_dot_product_attention", is_pure=False)
def _attention(padder: Padder, call: Call) -> None:
    """Pads attention whose batch, queries or keys vary."""
    query, key, value = call.tensor(0, "query"), call.tensor(1, "key"), call.tensor(2, "value")
    batch = call.results[0].shape[:-2]
    if any(padder.wants_gradient(x) and x.shape[:-2] != batch for x in call.operands()):
        raise mixes_rows(call)
    if not any(dims_in([x.shape[-2:] for x in call.operands()])):
        return padder.append(call)
    keys, mask = key.shape[-2], call.get(3, "attn_mask")
    if any(dims_in((query.shape[-1], value.shape[-1]))) or call.get(5, "is_causal"):
        raise mixes_rows(call)
    if not isinstance(mask, Value):
        mask = _blank_mask(padder, (1, keys), query.dtype)
    if len(mask.shape) < 2 or mask.shape[-1] != keys or padder.wants_gradient(mask):
        raise call.no_rule()
    for size in (query.shape[-2], keys):
        padder.require(call, size, 1, eager_raises=False)
    hidden = False if mask.dtype is torch.bool else -math.inf
    mask = padder.filled(mask, hidden, {len(mask.shape) - 1} & {*mask.padded_axes()})
    call = call.put(0, "query", padder.filled_with_the_first(query, -2))
    call = call.put(1, "key", padder.filled(key, 0)).put(2, "value", padder.filled(value, 0))
    call = call.put(3, "attn_mask", padder.filled_with_the_first(mask, -2))
    return padder.masking_gradients(call)


@rule("multi_head_attention_forward", is_pure=False)
def _multi_head_attention(padder: Padder, call: Call) -> None:
    """Pads attention with its projections, whose weights sum their gradients over all rows."""
    (query, key, _), options = values_in(call.args[:3]), call.kwargs
    if any(len(x.shape) != 3 or 2 in x.padded_axes() for x in (query, key)):
        raise mixes_rows(call)
    masks = values_in([options.get("key_padding_mask"), options.get("attn_mask")])
    if any(mask.padded_axes() and padder.wants_gradient(mask) for mask in masks):
        raise call.no_rule("detach the masks")
    call, keys = with_zeros(padder, call), key.shape[0]
    for size in (query.shape[0], keys):
        padder.require(call, size, 1, eager_raises=False)
    call = call.put(0, "query", padder.filled_with_the_first(call.tensor(), 0))
    if isinstance(keys, Dim):
        has_more_keys = call.get(7, "bias_k") is not None or call.get(9, "add_zero_attn")
        if has_more_keys or options.get("is_causal") or options.get("static_k") is not None:
            raise call.no_rule()
        if not isinstance(mask := call.kwargs.get("key_padding_mask"), Value):
            mask = _blank_mask(padder, (key.shape[1], keys), (*masks, query)[0].dtype)
        mask = padder.filled(mask, True if mask.dtype is torch.bool else -math.inf, [1])
        call = call._replace(kwargs={**call.kwargs, "key_padding_mask": mask})
    padder.masking_gradients(call)


def _blank_mask(padder: Padder, shape: Shape, dtype: torch.dtype) -> Value:
    mask = padder.like(padder.integers(*shape), dtype=dtype)
    return padder.call(mask, _zeros, shape, dtype, mask.device)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)
