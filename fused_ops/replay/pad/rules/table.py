"""The table of rules. A rule appends to the padder the calls that stand for one of the trace."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from fused_ops.replay.observe.names import is_mask, words
from fused_ops.replay.pad.padder import Padder
from fused_ops.replay.trace import DERIVED, Call, GraphBreak, Value, dims_in, values_in

Pad = Callable[[Padder, Call], None]


class Rule(NamedTuple):
    """How to pad the calls of one function."""

    pad: Pad
    takes_sizes: bool  # among its arguments, as numbers
    is_pure: bool  # equal operands give equal results, and it does nothing else but its writes
    shares_sorts: bool  # with other calls on the same edges, even where no size varies


RULES: dict[str, Rule] = {}


def rule(
    names: str, takes_sizes: bool = False, is_pure: bool = True, shares_sorts: bool = False
) -> Callable[[Pad], Pad]:
    """Returns a decorator that enters a rule in the table, under each of the `names`."""

    def register(pad: Pad) -> Pad:
        RULES.update(dict.fromkeys(words(names), Rule(pad, takes_sizes, is_pure, shares_sorts)))
        return pad

    return register


def apply(padder: Padder, call: Call) -> None:
    """Appends the padded form of `call`. Raises `GraphBreak` if it has none."""
    if call.name in RULES and RULES[call.name].shares_sorts:  # and so drops the call's own csr
        return RULES[call.name].pad(padder, call)
    sizes = [size for value in (*call.operands(), *call.results) for size in value.shape]
    if not (any(dims_in((sizes, call.given()))) or _needs_the_host(call)):
        return padder.append(call)
    if DERIVED in sizes:
        raise call.graph_break("makes a size that varies, and is not that of any argument")
    if call.name not in RULES:
        raise call.graph_break("has no rule for rows whose number varies")
    if not RULES[call.name].takes_sizes and any(dims_in(call.given())):
        raise call.graph_break("takes a size that varies as a number", "make the size a tensor")
    if values_in(call.kwargs.get("out")):
        return _through_a_copy(padder, call)
    return RULES[call.name].pad(padder, call)


def _needs_the_host(call: Call) -> bool:
    """Tells whether torch would wait for the device or copy from the host, even at fixed sizes."""
    if call.name != "setitem":
        return call.name == "bincount"
    return isinstance(call.args[2], (int, float)) or any(map(is_mask, values_in(call.args[1])))


def _through_a_copy(padder: Padder, call: Call) -> None:
    """Pads `f(out=out)` as `out.copy_(f())`, so that no rule needs to know of `out`."""
    kwargs = dict(call.kwargs)
    outs = values_in(kwargs.pop("out"))
    plain = call._replace(kwargs=kwargs, results=tuple(map(padder.like, call.results)), writes=())
    if [out.shape for out in outs] != [result.shape for result in call.results]:
        raise call.graph_break("resizes its `out`", "use its result instead")
    # Some functions compute in the dtype of `out`.
    floats = {x.dtype for x in plain.operands() if x.dtype.is_floating_point}
    if outs[0].dtype.is_floating_point and plain.operands()[:1] and floats != {outs[0].dtype}:
        raise call.graph_break("has an `out` of another dtype", "use its result instead")
    apply(padder, plain)
    for out, made, result in zip(outs, plain.results, call.results, strict=True):
        padder.append(copy_into(call, out, made)._replace(results=(result,)))


def copy_into(call: Call, target: Value, source: Value) -> Call:
    """Returns `target.copy_(source)` with the results of `call`."""
    return call.becomes(Tensor.copy_, target, source)._replace(writes=(target,))


def mixes_rows(call: Call) -> GraphBreak:
    """Returns the graph break for a call that would compute live entries from padding."""
    return call.graph_break("mixes rows whose number varies", "use a sum, a mean, a max or a pool")


def axis_of(call: Call, x: Value, dim: object) -> int:
    """Returns the axis of `x` that `dim` names, counted from the front."""
    if type(dim) is not int or not x.shape:
        raise call.no_rule()
    return dim % len(x.shape)


def axes_of(call: Call, x: Value, dim: object) -> list[int]:
    """Returns the axes that `dim` names, which by default are all."""
    if dim is None or isinstance(dim, bool) or dim in ((), []) or not x.shape:
        return [*range(len(x.shape))]
    return sorted(axis_of(call, x, one) for one in (dim if isinstance(dim, Sequence) else [dim]))


def padded_among(call: Call, x: Value, dim: object) -> list[int]:
    """Returns the padded axes among those that `dim` names."""
    return [axis for axis in axes_of(call, x, dim) if axis in x.padded_axes()]


def dim_of(call: Call, place: int = 1, default: object = None) -> object:
    """Returns the argument `dim`, which stands at `place` unless it is given by name."""
    return call.get(place, "dim", call.kwargs.get("axis", default))
