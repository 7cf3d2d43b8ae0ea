"""The rules of functions that treat each entry by itself. Only broadcasting needs a mask."""

import torch
from torch import Tensor

from fused_ops._torch import capturing
from fused_ops.replay.pad.formulas import on_device
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.pad.rules.table import rule
from fused_ops.replay.trace import Call, Dim, Formula, Function, Value, dims_in, map_given

_INTEGER_DIVISIONS = "div", "floordiv", "floor_divide", "remainder", "fmod"


@rule("""
    neg abs sign relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid tanh softplus softsign
    hardtanh hardswish hardsigmoid log_sigmoid sin cos tan acos asin atan sinh cosh erf square
    floor ceil round trunc exp expm1 log log1p log2 log10 sqrt rsqrt reciprocal logit isnan isinf
    isfinite nan_to_num logical_not invert to type type_as float double half bfloat16 long int
    bool clone contiguous detach data zero zeros_like ones_like full_like hardshrink softshrink
    tanhshrink threshold exp2 expit erfc lgamma digamma asinh acosh atanh sinc frac isposinf
    isneginf
""")
@rule("dropout alpha_dropout rrelu uniform normal rand_like randn_like", is_pure=False)
@rule("set_requires_grad grad set_grad backward", is_pure=False)
def _unary(padder: Padder, call: Call) -> None:
    if call.name == "normal" and len(call.operands()) > len(call.writes):
        raise call.no_rule("use `randn_like`")  # it would check the padding of the deviations
    padder.append(call)


@rule("autograd.grad", is_pure=False)
def _gradient(padder: Padder, call: Call) -> None:
    """Masks the padding of gradients that are results.

    A second backward pass enters the first through its results, and must bring zeros.
    """
    padder.masking_gradients(call)


@rule("bernoulli", is_pure=False)
def _bernoulli(padder: Padder, call: Call) -> None:
    """Fills the padding, since torch checks that all probabilities lie between 0 and 1."""
    if isinstance(chances := call.get(1, "p"), Value):
        call = call.put(1, "p", padder.filled(chances, 0))
    elif chances is None and not call.writes:
        call = call.put(0, "input", padder.filled(call.tensor(), 0))
    padder.append(call)


@rule("one_hot")
def _one_hot(padder: Padder, call: Call) -> None:
    padder.append(call.put(0, "tensor", padder.filled(call.tensor(0, "tensor"), 0)))


@rule("masked_fill fill")
def _fill(padder: Padder, call: Call) -> None:
    value = call.get(1 if call.name == "fill" else 2, "value")
    if padder.wants_gradient(value):
        raise call.no_rule("use `torch.where`")
    if call.name == "masked_fill" and isinstance(value, Value):
        args = call.tensor(), call.tensor(1, "mask"), value, bool(call.writes)
        call = call._replace(function=_fill_with_tensor, args=args, kwargs={})
    _broadcasting(padder, call)


def _fill_with_tensor(x: Tensor, mask: Tensor, value: Tensor, in_place: bool) -> Tensor:
    """Does what `masked_fill` does, without reading `value` on the host."""
    filled = torch.where(mask, value.to(x.dtype), x)
    return x.copy_(filled) if in_place else filled


@rule("""
    maximum minimum lerp addcmul addcdiv atan2 xlogy copy
    logical_and logical_or logical_xor and or xor logaddexp hypot fmax fmin isclose
""")
def _broadcasting(padder: Padder, call: Call) -> None:
    padder.append(with_broadcasts(padder, call))


def with_broadcasts(padder: Padder, call: Call) -> Call:
    """Returns `call` with its operands expanded, so that their gradients sum live rows alone."""
    (result,) = call.results

    def expand(operand: object) -> object:
        if not (isinstance(operand, Value) and padder.wants_gradient(operand)):
            return operand
        if not operand.shape and operand.dtype is not result.dtype and result.shape:
            # With dimensions it would have a say in the result's dtype.
            cast = padder.like(operand, dtype=result.dtype)
            operand = padder.call(cast, Tensor.to, operand, result.dtype)
        return padder.broadcast(operand, result.shape)

    return map_given(call, expand) if result.dtype.is_floating_point else call


@rule("add sub rsub mul div true_divide rdiv pow rpow eq ne lt le gt ge", takes_sizes=True)
@rule("floordiv floor_divide remainder fmod", takes_sizes=True)
def _arithmetic(padder: Padder, call: Call) -> None:
    """Pads arithmetic, whose operands may be formulas in sizes."""
    if any(dims_in(call.kwargs)):
        raise call.graph_break("takes a size that varies as a keyword", "make the size a tensor")
    dtype, divisor = call.results[0].dtype, call.get(1, "other")
    if call.name in _INTEGER_DIVISIONS and isinstance(divisor, Value):
        is_exact = not dtype.is_floating_point  # the CPU raises if an integer is divided by zero
        call = call.put(1, "other", padder.filled(divisor, 1)) if is_exact else call
    append_pointwise(padder, call)


@rule("clamp clamp_min clamp_max clip", takes_sizes=True)
def _clamp(padder: Padder, call: Call) -> None:
    """Pads `clamp`, whose bounds must both be numbers or both be tensors."""

    def as_tensor(bound: object) -> object:
        return padder.scalar(bound, dtype) if isinstance(bound, (int, float)) else bound

    if any(dims_in(call.given())):
        dtype = call.results[0].dtype
        call = map_given(call, as_tensor)
        if padder.wants_gradient(call.tensor()):
            is_upper = call.name == "clamp_max"
            low = None if is_upper else call.get(1, "min")
            args = call.tensor(), low, call.get(1 if is_upper else 2, "max"), bool(call.writes)
            call = call._replace(function=_clamp_with_scalar_bounds, args=args, kwargs={})
    append_pointwise(padder, call)


def _clamp_with_scalar_bounds(
    x: Tensor, low: Tensor | None, high: Tensor | None, in_place: bool
) -> Tensor:
    """Clamps with the gradient that numbers as bounds give, which differs at ties and at NaN."""
    is_below = torch.le if capturing.CLAMP_PASSES_TIES else torch.lt
    inside = ~x.isnan() if low is None else is_below(low, x)
    if high is not None:
        inside &= is_below(x, high)
    clamped = torch.where(inside, x, x.detach().clamp(low, high))
    return x.copy_(clamped) if in_place else clamped


def append_pointwise(padder: Padder, call: Call) -> None:
    """Appends a call that broadcasts its operands, and may take sizes as numbers."""
    call = with_broadcasts(padder, call)
    padder.append(_with_counts(padder, call) if any(dims_in(call.given())) else call)


def _with_counts(padder: Padder, call: Call) -> Call:
    """Returns `call` with tensors for the sizes that it takes as numbers."""
    dtype = call.results[0].dtype
    is_narrow = dtype in (torch.float16, torch.bfloat16)
    wide = torch.float32 if is_narrow else dtype

    def count(term: object) -> object:
        if not isinstance(term, (Dim, Formula)):
            return term
        number = on_device(padder, call, term)
        # A tensor, unlike a number, may have a say in the result's dtype.
        if dtype is torch.bool or number.dtype is wide:
            return number
        return padder.shared(padder.like(number, dtype=wide), Tensor.to, number, wide)

    counted = map_given(call, count)
    if not is_narrow:
        return counted
    args = call.function, dtype, bool(call.writes), *counted.args
    return counted._replace(function=_in_float32, args=args)


def _in_float32(
    function: Function, dtype: torch.dtype, in_place: bool, *args: Tensor, **kwargs: object
) -> Tensor:
    """Computes in float32, and rounds the result.

    Torch keeps a number in float32 beside float16 entries, but would round a tensor first.
    """
    wide = [x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in args]
    result = function(*wide, **kwargs)
    assert isinstance(result, Tensor)
    return args[0].copy_(result) if in_place else result.to(dtype)
