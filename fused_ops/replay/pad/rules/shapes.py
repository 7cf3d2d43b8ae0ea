"""The rules of functions that make a tensor of a given shape, or rearrange one."""

import torch
from torch import Tensor

from fused_ops.replay.pad.formulas import on_device
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules.table import dim_of, mixes_rows, padded_among, rule
from fused_ops.replay.pad.sizes import Size, least_count
from fused_ops.replay.trace import Call, Dim, Joined, Value, dims_in

_SPLITS = {"unbind": 1, "chunk": 2, "split": 2, "split_with_sizes": 2}  # where `dim` stands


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
    start = call.get(0, "start", 0) if len(call.args) > 1 or "end" in call.kwargs else 0
    if any(dims_in((start, call.get(2, "step")))):
        raise call.no_rule("add the start afterwards")
    padder.append(call)


@rule("randint", takes_sizes=True, is_pure=False)
def _randint(padder: Padder, call: Call) -> None:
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


@rule("expand expand_as broadcast_to repeat tile", takes_sizes=True)
def _expand(padder: Padder, call: Call) -> None:
    x, (result,) = call.tensor(), call.results
    own = (1,) * (len(result.shape) - len(x.shape)) + x.shape
    changed = [pair for pair in zip(own, result.shape, strict=True) if pair[0] != pair[1]]
    if any(isinstance(new, Dim) and old != 1 for old, new in changed):
        raise mixes_rows(call)
    if any(dims_in(changed)):
        return padder.masking_gradients(call)
    return padder.append(call)


@rule("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze", takes_sizes=True)
def _reshape(padder: Padder, call: Call) -> None:
    x = call.tensor()
    if _blocks(x) != _blocks(call.results[0]):
        raise mixes_rows(call)
    if call.name == "squeeze" and any(
        least_count(x.shape[axis]) < 2 for axis in padded_among(call, x, dim_of(call))
    ):
        raise call.graph_break("would drop the rows if a mask selects one", "pass `dim`")
    padder.append(call)


def _blocks(value: Value) -> list[object]:
    """Lists the dims with the number of entries between them, which a reshape must keep.

    Rows may take in the axes after them, since the live entries then still come first.
    """
    blocks: list[object] = []
    entries = 1
    for size in value.shape:
        if isinstance(size, Dim):
            is_multiple = isinstance(size, Joined) and len(set(size.parts)) == 1
            parts = size.parts if isinstance(size, Joined) and is_multiple else (size,)
            blocks += entries, parts[0]
            entries = len(parts)
        else:
            entries *= size
    return [*blocks, entries]


@rule("unbind chunk split split_with_sizes select narrow flip roll")
def _along_a_fixed_axis(padder: Padder, call: Call) -> None:
    if call.name in _SPLITS:
        dim = dim_of(call, _SPLITS[call.name], 0)
    elif call.name == "flip":
        dim = call.args[1:] if len(call.args) > 2 else call.get(1, "dims")
    else:
        dim = call.get(2, "dims") if call.name == "roll" else dim_of(call)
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
