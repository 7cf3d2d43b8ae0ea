"""The rules of reductions, scans and sorts. Along a fixed axis they need nothing."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops._torch import dispatcher
from fused_ops.replay.pad.masks import along
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules.pointwise import with_broadcasts
from fused_ops.replay.pad.rules.table import (
    axes_of,
    axis_of,
    dim_of,
    mixes_rows,
    padded_among,
    rule,
)
from fused_ops.replay.trace import Call, Value, dims_in

# The value of padding that each ignores.
_NEUTRAL = {"sum": 0, "nansum": 0, "any": 0, "count_nonzero": 0, "prod": 1, "all": 1}


@rule("sum nansum any count_nonzero prod all")
def _with_a_neutral_value(padder: Padder, call: Call) -> None:
    x = call.tensor()
    axes = padded_among(call, x, dim_of(call))
    padder.append(call.put(0, "input", padder.filled(x, _NEUTRAL[call.name], axes)))


@rule("norm vector_norm")
def _norm(padder: Padder, call: Call) -> None:
    """Zeroes the padding, which every norm of order 0 or more ignores."""
    x, dim = call.tensor(), dim_of(call, 2)
    order = call.get(1, "p", call.kwargs.get("ord"))
    is_of_a_matrix = call.function is torch.linalg.norm and len(axes_of(call, x, dim)) > 1
    is_of_vectors = isinstance(order, (int, float)) and order >= 0 and not is_of_a_matrix
    if (axes := padded_among(call, x, dim)) and not (is_of_vectors or order in (None, "fro")):
        raise mixes_rows(call)
    padder.append(call.put(0, "input", padder.filled(x, 0, axes)))


@rule("mean")
def _mean(padder: Padder, call: Call) -> None:
    x = call.tensor()
    if not padded_among(call, x, dim_of(call)):
        return padder.append(call)
    keepdim = call.get(2, "keepdim", call.kwargs.get("keepdims", False))
    return append_mean(padder, call, x, axes_of(call, x, dim_of(call)), bool(keepdim))


def append_mean(padder: Padder, call: Call, x: Value, axes: list[int], keepdim: bool) -> None:
    """Appends the mean of `x` over `axes`, as the result of `call`."""
    zeroed = padder.filled(x, 0, [axis for axis in axes if axis in x.padded_axes()])
    count, dtype = _entries(padder, x, axes), call.results[0].dtype
    padder.append(call.becomes(_live_mean, zeroed, axes, keepdim, count, dtype))


def _entries(padder: Padder, x: Value, axes: Sequence[int]) -> Value:
    counts = [padder.count(x.shape[axis]) for axis in axes]
    return padder.shared(padder.integers(), _product, *counts)


def _product(first: Tensor | int, *others: Tensor | int) -> Tensor | int:
    return math.prod(others, start=first)


def _live_mean(
    zeroed: Tensor, axes: list[int], keepdim: bool, count: Tensor, dtype: torch.dtype
) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    return (zeroed.sum(axes, keepdim, dtype=wide) / count).to(dtype)


@rule("var std")
def _variance(padder: Padder, call: Call) -> None:
    """Takes the live mean away, and sums the squares of the live rest."""
    x, dim = call.tensor(), dim_of(call)
    if not (padded := padded_among(call, x, dim)):
        return padder.append(call)
    unbiased = dim if isinstance(dim, bool) else call.get(2, "unbiased", True)
    correction = call.kwargs.get("correction")
    correction = int(bool(unbiased)) if correction is None else correction
    axes, wide = axes_of(call, x, dim), torch.promote_types(x.dtype, torch.float32)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    mean = padder.like(x, kept, wide)
    append_mean(padder, call._replace(results=(mean,)), x, axes, keepdim=True)
    centred = padder.call(padder.like(x, dtype=wide), torch.sub, x, padder.broadcast(mean, x.shape))
    keepdim = call.get(3, "keepdim", call.kwargs.get("keepdims", False))
    how = _entries(padder, x, axes), correction, call.name == "std", call.results[0].dtype
    zeroed = [padder.filled(value, 0, padded) for value in (x, centred)]
    return padder.append(call.becomes(_live_variance, *zeroed, axes, keepdim, *how))


def _live_variance(
    x: Tensor,
    centred: Tensor,
    axes: list[int],
    keepdim: bool,
    count: Tensor,
    correction: float,
    takes_root: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the variance or the deviation. `x` and `centred` have zeros for padding."""
    freedom = (count.to(centred.dtype) - correction).clamp(min=0)
    if takes_root:  # like `std`, a norm has the gradient 0 at 0
        return (torch.linalg.vector_norm(centred, 2, axes, keepdim) / freedom.sqrt()).to(dtype)
    return (_SquaredDeviations.apply(x, centred).sum(axes, keepdim) / freedom).to(dtype)


class _SquaredDeviations(torch.autograd.Function):
    """Their sum gets no gradient through the mean, where autograd would find NaN for infinity."""

    @staticmethod
    def forward(ctx: dispatcher.Context, x: Tensor, centred: Tensor) -> Tensor:
        ctx.save_for_backward(centred)
        return centred.square()

    @staticmethod
    def backward(ctx: dispatcher.Context, grad: Tensor) -> tuple[Tensor, None]:
        return 2 * grad * ctx.saved_tensors[0], None


@rule("max amax argmax min amin argmin")
def _extreme(padder: Padder, call: Call) -> None:
    """Fills the padding with the value that loses against every other."""
    x, dim = call.tensor(), dim_of(call)
    if isinstance(call.get(1, "other"), Value):
        return padder.append(with_broadcasts(padder, call))
    if not (axes := padded_among(call, x, dim)):
        return padder.append(call)
    if call.name.startswith("arg") and dim is None and axes != [0]:  # it would count the padding
        raise mixes_rows(call)
    for axis in axes:
        padder.require(call, x.shape[axis], 1)
    fill = _lowest(x.dtype) if "max" in call.name else _highest(x.dtype)
    filled = padder.filled(x, fill, axes)
    if padder.wants_gradient(x) and len(call.results) == 1 and not call.name.startswith("arg"):
        capacities = [x.shape[axis] for axis in axes]
        how = axes_of(call, x, dim), fill, _entries(padder, x, axes), capacities
        filled = padder.call(padder.like(x), _without_padded_ties, filled, *how)
    return padder.append(call.put(0, "input", filled))


def _lowest(dtype: torch.dtype) -> float:
    if dtype is torch.bool:
        return False
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def _highest(dtype: torch.dtype) -> float:
    if dtype is torch.bool:
        return True
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def _without_padded_ties(
    filled: Tensor, axes: list[int], fill: float, count: Tensor, capacities: list[int]
) -> Tensor:
    """Ties share the gradient. Where all live entries equal `fill`, padding takes a share too."""
    all_tie = (filled == fill).all(axes, keepdim=True)
    share = count.to(torch.promote_types(filled.dtype, torch.float32)) / math.prod(capacities)
    return _DivideGradient.apply(filled, torch.where(all_tie, share, 1))


class _Context(dispatcher.Context):
    divisor: Tensor


class _DivideGradient(torch.autograd.Function):
    """Returns its operand, and divides the gradient."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, divisor: Tensor) -> Tensor:
        ctx.divisor = divisor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.divisor, None


@rule("softmax log_softmax logsumexp")
def _softmax(padder: Padder, call: Call) -> None:
    """Fills the padding with minus infinity, which gets no weight."""
    x, dim = call.tensor(), dim_of(call)
    if dim is None and call.name != "logsumexp":  # torch's own choice
        dim = 0 if len(x.shape) in (0, 1, 3) else 1
    if not (axes := padded_among(call, x, dim)):
        return padder.append(call)
    if not x.dtype.is_floating_point:
        raise mixes_rows(call)
    call = call.put(0, "input", padder.filled(x, -math.inf, axes))
    return padder.append(call) if call.name == "logsumexp" else padder.masking_gradients(call)


@rule("cumsum")
def _cumsum(padder: Padder, call: Call) -> None:
    """Pads a running sum.

    Live rows come first, so only the backward pass, which runs from the end, needs a mask.
    """
    if not padded_among(call, call.tensor(), dim_of(call)):
        return padder.append(call)
    if call.writes and padder.wants_gradient(call.results[0]):
        raise call.no_rule("use its result instead")
    return padder.masking_gradients(call)


@rule("normalize cosine_similarity glu")
def _along_a_fixed_axis(padder: Padder, call: Call) -> None:
    """Pads a function that mixes along one axis, which must be fixed."""
    x, dim = call.tensor(), dim_of(call, 1, -1) if call.name == "glu" else dim_of(call, 2, 1)
    if call.name == "cosine_similarity":
        y = call.tensor(1, "x2")
        if len(x.shape) != len(y.shape) or padded_among(call, y, dim):
            raise mixes_rows(call)
        call = call.put(0, "x1", padder.broadcast(x, y.shape))
        call = call.put(1, "x2", padder.broadcast(y, x.shape))
    if padded_among(call, x, dim):
        raise mixes_rows(call)
    padder.append(call)


@rule("gumbel_softmax", is_pure=False)
def _gumbel_softmax(padder: Padder, call: Call) -> None:
    if len(call.operands()) > 1:  # a temperature, whose gradient would be a sum over the rows
        raise call.no_rule()
    if padded_among(call, call.tensor(0, "logits"), dim_of(call, 4, -1)):
        raise mixes_rows(call)
    padder.append(call)


@rule("pairwise_distance")
def _distance(padder: Padder, call: Call) -> None:
    x, y = call.tensor(0, "x1"), call.tensor(1, "x2")
    if any(dims_in((x.shape[-1:], y.shape[-1:]))) or len(x.shape) != len(y.shape):
        raise mixes_rows(call)
    call = call.put(0, "x1", padder.broadcast(x, y.shape))
    padder.append(call.put(1, "x2", padder.broadcast(y, x.shape)))


@rule("cross")
def _cross(padder: Padder, call: Call) -> None:
    if dim_of(call, 2) is None and call.function is not torch.linalg.cross:
        raise call.no_rule("pass `dim`")  # torch takes the first axis of size 3, even the rows
    padder.append(with_broadcasts(padder, call))


@rule("sort argsort topk")
def _sort(padder: Padder, call: Call) -> None:
    """Sorts the live entries, and leaves the padding behind them."""
    x, place = call.tensor(), 2 if call.name == "topk" else 1
    if not x.shape or not padded_among(call, x, dim := dim_of(call, place, -1)):
        return padder.append(call)
    axis, k = axis_of(call, x, dim), None
    descending = call.get(2, "descending", False)
    if call.name == "topk":
        k, descending = call.get(1, "k"), call.get(3, "largest", True)
        assert isinstance(k, int)
        padder.require(call, x.shape[axis], k)
    how = padder.is_padding(x.shape[axis]), axis, descending, k, call.name == "argsort"
    return padder.append(call.becomes(_sort_live, x, *how))


def _sort_live(
    x: Tensor, padding: Tensor, axis: int, descending: bool, k: int | None, only_order: bool
) -> Tensor | tuple[Tensor, Tensor]:
    """Sorts the live rows.

    No fill sorts behind every NaN, so a second, stable sort moves the padding to the end.
    """
    order = x.argsort(dim=axis, descending=descending, stable=True)
    is_padding = along(padding, x, axis).expand_as(x).gather(axis, order)
    order = order.gather(axis, is_padding.to(torch.uint8).argsort(dim=axis, stable=True))
    order = order if k is None else order.narrow(axis, 0, k).contiguous()
    return order if only_order else (x.gather(axis, order), order)
