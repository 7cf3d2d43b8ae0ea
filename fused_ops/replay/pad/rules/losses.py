"""The rules of the losses in `torch.nn.functional`."""

import torch

from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules.reductions import append_mean
from fused_ops.replay.pad.rules.table import mixes_rows, rule
from fused_ops.replay.trace import Call, Dim, Value, values_in


def _reduction(call: Call) -> object:
    is_legacy = any(call.kwargs.get(name) is not None for name in ("size_average", "reduce"))
    if is_legacy or "reduction" not in call.kwargs:
        raise call.no_rule("pass `reduction`")
    return call.kwargs["reduction"]


@rule("cross_entropy nll_loss")
def _of_classes(padder: Padder, call: Call) -> None:
    """Gives the padding the class that the loss ignores."""
    scores, target, _ = call.tensor(), call.tensor(1, "target"), _reduction(call)
    if len(scores.shape) < 2 or isinstance(scores.shape[1], Dim):
        raise mixes_rows(call)
    if target.dtype.is_floating_point:  # the probabilities of the classes
        return _append_reduced(
            padder, call, padder.like(scores, scores.shape[:1] + scores.shape[2:])
        )
    ignored = call.kwargs["ignore_index"]
    if target.dtype is not torch.int64 or not isinstance(ignored, int):
        raise call.no_rule()
    return padder.append(call.put(1, "target", padder.filled(target, ignored)))


@rule("""
    mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy
    binary_cross_entropy_with_logits
""")
def _of_entries(padder: Padder, call: Call) -> None:
    """Pads a loss that compares each entry with its target."""
    scores, target = call.tensor(), call.tensor(1, "target")
    is_weighted = call.kwargs.get("weight") is not None and "binary" not in call.name
    if scores.shape != target.shape or is_weighted:
        raise call.no_rule()
    if call.name == "binary_cross_entropy":  # torch checks that both lie between 0 and 1
        call = call.put(0, "input", padder.filled(scores, 0))
        call = call.put(1, "target", padder.filled(target, 0))
    _append_reduced(padder, call, padder.like(scores))


def _append_reduced(padder: Padder, call: Call, each: Value) -> None:
    """Appends `call` as the losses of all entries, which are like `each`, and their reduction."""
    if any(map(padder.wants_gradient, values_in(call.kwargs))):
        raise call.no_rule("detach the weights")
    if (reduction := _reduction(call)) == "none":
        return padder.append(call)
    (result,), axes = call.results, [*range(len(each.shape))]
    each.dtype, each.requires_grad = result.dtype, result.requires_grad
    padder.append(call._replace(kwargs={**call.kwargs, "reduction": "none"}, results=(each,)))
    if reduction == "mean":
        return append_mean(padder, call, each, axes, keepdim=False)
    zeroed = padder.filled(each, 0)
    if reduction == "sum":
        return padder.append(call.becomes(torch.sum, zeroed))
    return padder.append(call.becomes(_batch_mean, zeroed, padder.count(each.shape[0])))


def _batch_mean(zeroed: torch.Tensor, count: torch.Tensor | int) -> torch.Tensor:
    wide = torch.promote_types(zeroed.dtype, torch.float32)
    return (zeroed.sum(dtype=wide) / count).to(zeroed.dtype)
