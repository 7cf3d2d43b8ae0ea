"""The rules of functions that make a tensor of a given shape, or move whole axes."""

import torch
from torch import Tensor

from fused_ops.replay.pad.formulas import on_device
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules.table import dim_of, mixes_rows, padded_among, rule
from fused_ops.replay.pad.sizes import Size
from fused_ops.replay.trace import Call, Value, dims_in


@rule("t T mT transpose swapaxes permute movedim stack tril triu")
@rule("zeros ones new_zeros new_ones eye", takes_sizes=True)
@rule("rand randn empty new_empty empty_like", takes_sizes=True, is_pure=False)
def _unchanged(padder: Padder, call: Call) -> None:
    padder.append(call)


@rule("full new_full", takes_sizes=True)
def _full(padder: Padder, call: Call) -> None:
    place = 1 if call.name == "full" else 2
    if not any(dims_in(fill := call.get(place, "fill_value"))):
        return padder.append(call)
    (result,) = call.results
    return padder.append(call.becomes(_full_of, on_device(padder, call, fill), *_form(result)))


def _form(value: Value) -> tuple[tuple[Size, ...], torch.dtype]:
    return value.shape, value.dtype


def _full_of(fill: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return fill.new_empty(shape, dtype=dtype).copy_(fill)


@rule("arange", takes_sizes=True)
def _arange(padder: Padder, call: Call) -> None:
    """Counts up to the capacity, from a start that the device may have to work out."""
    start = call.get(0, "start", 0) if len(call.args) > 1 or "end" in call.kwargs else 0
    if not any(dims_in((start, step := call.get(2, "step", 1)))):
        return padder.append(call)
    (result,) = call.results
    if step != 1 or result.dtype is not torch.int64:
        raise call.no_rule("add the start afterwards")
    ranks, first = padder.positions(result.shape[0]), on_device(padder, call, start)
    return padder.append(call.becomes(torch.add, ranks, first))


@rule("randint", takes_sizes=True, is_pure=False)
def _randint(padder: Padder, call: Call) -> None:
    """Draws between limits that the device works out, if they vary."""
    limits = [*call.args[: -1 if "size" not in call.kwargs else None]]
    if not any(dims_in((limits, call.kwargs.get("low"), call.kwargs.get("high")))):
        return padder.append(call)
    if not limits or call.kwargs.keys() - {"size", "dtype", "device"}:
        raise call.no_rule()
    low, high = (on_device(padder, call, limit) for limit in [0, *limits][-2:])
    padder.check(call, torch.lt, low, high, "has no numbers to choose from")
    return padder.append(call.becomes(_randint_between, low, high, *_form(call.results[0])))


def _randint_between(
    low: Tensor, high: Tensor, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    return (low + torch.randint(1 << 62, shape, device=low.device) % (high - low)).to(dtype)


@rule("randperm", takes_sizes=True, is_pure=False)
def _randperm(padder: Padder, call: Call) -> None:
    (result,) = call.results
    if call.kwargs.get("generator") is not None or not result.padded_axes():
        raise call.no_rule()
    padder.append(call.becomes(_shuffled, padder.is_padding(result.shape[0]), result.dtype))


def _shuffled(padding: Tensor, dtype: torch.dtype) -> Tensor:
    keys = torch.rand(padding.shape, dtype=torch.float64, device=padding.device)
    return (keys + padding).argsort().to(dtype)


@rule("unbind select flip roll")
def _along_a_fixed_axis(padder: Padder, call: Call) -> None:
    """Pads a function that moves entries along one axis, which must be fixed."""
    if call.name == "flip":
        dim = call.args[1:] if len(call.args) > 2 else call.get(1, "dims")
    else:
        dim = call.get(2, "dims") if call.name == "roll" else dim_of(call, 1, 0)
    if padded_among(call, call.tensor(), dim):
        raise mixes_rows(call)
    padder.append(call)


@rule("pad")
def _pad(padder: Padder, call: Call) -> None:
    x, widths = call.tensor(), call.get(1, "pad")
    assert isinstance(widths, (tuple, list))
    if any(any(widths[2 * (len(x.shape) - 1 - axis) :][:2]) for axis in x.padded_axes()):
        raise mixes_rows(call)
    padder.append(call)


@rule("diag diagonal diag_embed")
def _diagonal(padder: Padder, call: Call) -> None:
    """Pads the main diagonal of a square, which keeps its live entries first."""
    x, (result,) = call.tensor(), call.results
    offset = call.get(1, "diagonal" if call.name == "diag" else "offset", 0)
    if offset != 0 or {*dims_in(x.shape)} != {*dims_in(result.shape)}:
        raise mixes_rows(call)
    padder.append(call)
