"""What each of torch's functions needs so that padding does not show. One with no rule is refused.

A rule returns the call to make, after it has had the padder make what that call takes.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fused_ops.replay.observe.names import words
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.trace import (
    DERIVED,
    Call,
    Dim,
    Formula,
    Function,
    Value,
    dims_in,
    leaves,
    map_given,
)

Rule = Callable[[Padder, Call], Call]
RULES: dict[str, Rule] = {}
_TAKE_SIZES: set[str] = set()


def rule(names: str, takes_sizes: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(words(names), function))
        _TAKE_SIZES.update(words(names) if takes_sizes else ())
        return function

    return register


def apply(padder: Padder, call: Call) -> Call:
    sizes = [size for it in (*call.operands(), *call.results) for size in it.shape]
    if not any(dims_in((sizes, call.given()))):
        return call
    if DERIVED in sizes:
        raise call.graph_break("makes a size that varies, and is not that of any argument")
    if call.name not in RULES:
        raise call.graph_break("has no rule for rows whose number varies")
    if call.name not in _TAKE_SIZES and any(dims_in(call.given())):
        raise call.graph_break("takes a size that varies as a number", "make the size a tensor")
    return RULES[call.name](padder, call)


def mixes_rows(call: Call) -> Exception:
    return call.graph_break("mixes rows whose number varies", "use a sum, a mean, a max or a pool")


@rule("t T mT transpose swapaxes permute movedim stack")
def _harmless(padder: Padder, call: Call) -> Call:
    return call


@rule("""
    neg abs sign relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid tanh softplus softsign
    hardtanh hardswish hardsigmoid logsigmoid log_sigmoid sin cos erf square floor ceil round
    clamp clamp_min clamp_max clip maximum minimum masked_fill lerp addcmul isnan isinf
    isfinite nan_to_num logical_and logical_or logical_not and or xor invert dropout alpha_dropout
    to cuda type type_as float double half bfloat16 long int bool clone contiguous detach data
    copy fill zero uniform normal zeros_like ones_like full_like rand_like randn_like
    set_requires_grad grad set_grad prelu
""")
def _entry_by_entry(padder: Padder, call: Call) -> Call:
    numbers = (it for it in leaves(call.given()) if isinstance(it, float))
    return call if all(map(math.isfinite, numbers)) else _not_always_finite(padder, call)


@rule("add sub rsub mul eq ne lt le gt ge", takes_sizes=True)
def _arithmetic(padder: Padder, call: Call) -> Call:
    if any(dims_in(call.kwargs)):
        raise call.graph_break("takes a size that varies as a keyword", "make the size a tensor")
    if any(dims_in(call.args)):
        dtype, device = call.results[0].dtype, padder.trace.device
        exact = dtype if dtype in (torch.float64, torch.int32) else torch.int64
        like = Value(-1, (), exact, device, False, -1)

        def on_device(leaf: object) -> object:
            is_size = isinstance(leaf, (Dim, Formula))
            return padder.emit(like, Tensor.to, padder.count(leaf), exact) if is_size else leaf

        call = map_given(call, on_device)
    return _entry_by_entry(padder, call)


@rule("div true_divide rdiv", takes_sizes=True)
def _division(padder: Padder, call: Call) -> Call:
    call = _arithmetic(padder, call)
    divisor = call.get(0, "input") if call.name == "rdiv" else call.get(1, "other")
    is_padded = isinstance(divisor, Value) and divisor.padded_axes()
    return _not_always_finite(padder, call) if is_padded else call


@rule("""
    exp expm1 log log1p log2 log10 sqrt rsqrt reciprocal pow rpow tan acos asin atan2 logit
    floordiv floor_divide remainder fmod bernoulli where
""")
def _not_always_finite(padder: Padder, call: Call) -> Call:
    safe = map_given(call, lambda it: padder.like_first(it) if isinstance(it, Value) else it)
    if not call.writes or safe.args[0] is call.args[0]:
        return safe
    if "out" in call.kwargs:
        raise call.graph_break("has no rule for padding with `out`", "use its result instead")
    (target,) = call.writes  # it has written the copy
    copy = padder.trace.new_value(target)
    padder.append(safe._replace(results=(copy,), writes=()))
    return call.becomes(Tensor.copy_, target, copy)._replace(writes=call.writes)


@rule("one_hot")
def _one_hot(padder: Padder, call: Call) -> Call:
    if call.get(1, "num_classes", -1) == -1:
        raise call.graph_break("waits for the largest class", "pass num_classes")
    return call.put(0, "tensor", padder.filled(call.tensor(0, "tensor"), 0))


@rule("zeros ones rand randn new_zeros new_ones expand expand_as broadcast_to", takes_sizes=True)
def _of_a_shape(padder: Padder, call: Call) -> Call:
    return call


@rule("repeat", takes_sizes=True)
def _repeat(padder: Padder, call: Call) -> Call:
    x = call.tensor()
    if any(call.results[0].shape[at - len(x.shape)] != x.shape[at] for at in x.padded_axes()):
        raise mixes_rows(call)
    return call


@rule("empty new_empty empty_like", takes_sizes=True)
def _zeroed(padder: Padder, call: Call) -> Call:
    padder.append(call)
    return call.becomes(Tensor.zero_, *call.results)


@rule("full new_full arange", takes_sizes=True)
def _of_a_shape_and_values(padder: Padder, call: Call) -> Call:
    if call.name == "arange":
        values: object = call.args[:-1], call.args[2:], call.kwargs
    else:
        values = call.get(1 + (call.name == "new_full"), "fill_value")
    if any(dims_in(values)) or (isinstance(values, float) and not math.isfinite(values)):
        raise call.no_rule()
    return call


@rule("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze", takes_sizes=True)
def _reshape(padder: Padder, call: Call) -> Call:
    def blocks(value: Value) -> list[object]:
        """The dims, with the number of elements between them."""
        found: list[object] = [1]
        for size in value.shape:
            found[-1:] = [found[-1], size, 1] if isinstance(size, Dim) else [found[-1] * size]  # type: ignore[operator]
        return found

    if blocks(call.tensor()) != blocks(call.results[0]):
        raise mixes_rows(call)
    return call


def _padded_among(call: Call, value: Value, dim: object) -> list[int]:
    """The padded ones among those that `dim` names, which by default are all."""
    if dim is None or isinstance(dim, bool) or dim in ((), []):
        return value.padded_axes()
    named = dim if isinstance(dim, Sequence) else [dim]
    if not all(type(it) is int for it in named):
        raise call.no_rule()
    return [axis for axis in value.padded_axes() if {axis, axis - len(value.shape)} & {*named}]


# Where `dim` stands among the arguments, and its default, unless those are 1 and None.
_DIM_AT = {
    **dict.fromkeys(words("cat concat concatenate unbind"), (1, 0)),
    **dict.fromkeys(words("chunk split split_with_sizes"), (2, 0)),
    **dict.fromkeys(words("sort argsort glu"), (1, -1)),
    **dict.fromkeys(words("norm vector_norm"), (2, None)),
    **{"topk": (2, -1), "normalize": (2, 1), "cosine_similarity": (2, 1)},
}
# The value of padding that each ignores.
_NEUTRAL = {
    **dict.fromkeys(words("sum mean any"), 0),
    **dict.fromkeys(words("max amax argmax softmax logsumexp"), -math.inf),
    **dict.fromkeys(words("min amin argmin"), math.inf),
    "all": 1,
}
_FINITE = "sum mean any all max amax argmax min amin argmin sort argsort topk select narrow unbind"
_FINITE += " flip cat concat concatenate chunk split split_with_sizes"


@rule(_FINITE)
@rule("softmax log_softmax logsumexp prod var std cumsum")
@rule("norm vector_norm normalize cosine_similarity glu")
def _along_a_dimension(padder: Padder, call: Call) -> Call:
    name = call.name
    if name in ("max", "min") and isinstance(call.get(1, "other"), Value):
        return call
    place, default = _DIM_AT.get(name, (1, None))
    dim = call.get(place, "dim", call.kwargs.get("axis", default))
    if name == "flip" and len(call.args) > 2:  # the method also takes them one by one
        dim = call.args[1:]
    x = call.results[0] if "cat" in name else call.tensor()
    if name == "cosine_similarity" and x.shape != call.tensor(1, "x2").shape:
        raise mixes_rows(call)
    if not (axes := _padded_among(call, x, dim)):
        return call if name in words(_FINITE) else _not_always_finite(padder, call)

    is_euclid = name.endswith("norm") and call.get(1, "p", call.kwargs.get("ord", 2)) in (2, "fro")
    if (fill := 0 if is_euclid else _NEUTRAL.get(name)) is None:
        raise mixes_rows(call)
    if math.isinf(fill):
        # Without `dim`, softmax chooses one itself, and argmax counts the padding on its way.
        if x.dtype is torch.bool or (
            dim is None and (name == "softmax" or ("arg" in name and axes != [0]))
        ):
            raise mixes_rows(call)
        if not x.dtype.is_floating_point:
            fill = torch.iinfo(x.dtype).max if fill > 0 else torch.iinfo(x.dtype).min
    call = call.put(0, "input", padder.filled(x, fill, axes))
    if name != "mean":
        return call
    sizes = [(padder.count(x.shape[axis]), x.shape[axis]) for axis in axes]
    return call._replace(function=_live_mean, args=(call.function, sizes, *call.args))


def _live_mean(
    mean: Function, sizes: Sequence[tuple[Tensor, int]], *args: object, **kwargs: object
) -> Tensor:
    """From the mean over all entries, of which the padded ones are 0."""
    out = mean(*args, **kwargs)
    assert isinstance(out, Tensor)
    exact = torch.promote_types(out.dtype, torch.float32)
    return (out.to(exact) * math.prod(size / count.to(exact) for count, size in sizes)).to(
        out.dtype
    )


@rule("linear layer_norm rms_norm group_norm")
def _row_by_row(padder: Padder, call: Call) -> Call:
    x, *parameters = call.operands()
    shape = call.get(1, "normalized_shape")
    last = len(shape) if isinstance(shape, Sequence) else 1
    first_mixed = 1 if call.name == "group_norm" else len(x.shape) - last
    if any(at >= first_mixed for at in x.padded_axes()) or any(map(Value.padded_axes, parameters)):
        raise mixes_rows(call)
    return call if call.name == "linear" else _not_always_finite(padder, call)


@rule("gru_cell lstm_cell")
def _cell(padder: Padder, call: Call) -> Call:
    if any(it.padded_axes() not in ([], [0]) or len(it.shape) != 2 for it in call.results):
        raise mixes_rows(call)
    return call


@rule("matmul mm bmm mv dot")
def _product(padder: Padder, call: Call) -> Call:
    if len(call.args) != 2:
        raise call.no_rule()
    a, b = call.tensor(0), call.tensor(1)
    if not isinstance(a.shape[-1], Dim):
        return call
    inner = [len(a.shape) - 1], [max(len(b.shape) - 2, 0)]
    return call._replace(
        args=tuple(itertools.starmap(padder.filled, zip((a, b), (0, 0), inner, strict=True)))
    )


@rule("""
    cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits
""")
def _loss(padder: Padder, call: Call) -> Call:
    scores, target, options = call.tensor(0), call.tensor(1, "target"), call.kwargs
    if (
        "reduction" not in options
        or options.get("size_average") is not None
        or options.get("reduce") is not None
    ):
        raise call.no_rule("pass `reduction`")
    if "ignore_index" in options:
        if target.dtype is not torch.int64 or scores.padded_axes() != [0] or len(scores.shape) < 2:
            raise call.graph_break("has a rule for padding only with class indices", "pass those")
        return call.put(1, "target", padder.filled(target, options["ignore_index"]))
    if scores.shape != target.shape or (
        options.get("weight") is not None and "binary" not in call.name
    ):
        raise call.no_rule()
    call = _not_always_finite(padder, call)
    if options["reduction"] == "none":
        return call
    each = padder.trace.new_value(scores)
    each.dtype = call.results[0].dtype
    padder.append(call._replace(kwargs={**call.kwargs, "reduction": "none"}, results=(each,)))
    return _along_a_dimension(padder, call.becomes(getattr(torch, str(options["reduction"])), each))


@rule("backward autograd.grad")
def _derivative(padder: Padder, call: Call) -> Call:
    if any(isinstance(it, Value) and it.padded_axes() for it in leaves(call.args[0])):
        raise call.graph_break("starts from rows whose number varies", "start from their sum")
    return call
