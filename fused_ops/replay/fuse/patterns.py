"""Puts our operators in place of torch's: fewer kernels, no atomics, and no need to mask.

A pattern looks back from one call, and returns what is to stand in its place, or None.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import cast

import torch
from torch.nn import functional

from fused_ops._checks import FLOATS, TYPE_NAMES
from fused_ops.ops.batch_norm import BatchNorm, BatchNormEval
from fused_ops.ops.message import Function, read_self_terms
from fused_ops.ops.pool import Pool
from fused_ops.replay.fuse.biases import biased_linear, centred_linear
from fused_ops.replay.fuse.lookback import Lookback
from fused_ops.replay.fuse.operators import (
    calling,
    fields,
    lookup_columns,
    with_fields,
)
from fused_ops.replay.trace import Call, Trace, Value, values_in

Pattern = Callable[[Lookback, Call], Call | None]
_PATTERNS = defaultdict[str, list[Pattern]](list)
_POOLED = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}


def fuse(trace: Trace) -> list[Call]:
    """Returns the calls of `trace`, with every pattern applied."""
    for call in (past := Lookback(trace)):
        patterns = [] if "out" in call.kwargs else _PATTERNS[call.name]
        found = (pattern(past, call) for pattern in patterns)
        past.keep(next(filter(None, found), call))
    return past.calls


def _at(*names: str) -> Callable[[Pattern], Pattern]:
    def register(pattern: Pattern) -> Pattern:
        for name in names:
            _PATTERNS[name].append(pattern)
        return pattern

    return register


@_at("linear")
def _linear(past: Lookback, call: Call) -> Call | None:
    bias, out = call.get(2, "bias"), call.results[0]
    if not isinstance(bias, Value) or not (bias.requires_grad and call.modes.grad):
        return None
    if len(call.args) != 3 or len(out.shape) != 2 or bias.shape != out.shape[1:]:
        return None
    return call._replace(function=biased_linear) if out.dtype in FLOATS else None


@_at("batch_norm")
def _batch_norm(past: Lookback, call: Call) -> Call | None:
    """Uses our batch norm, which also counts the batch, in the place of torch's."""
    if call.function is not functional.batch_norm:
        return None
    x, (_, mean, variance), options = call.tensor(), call.args, call.kwargs
    vectors = values_in((mean, variance, options["weight"], options["bias"]))
    if len(x.shape) != 2 or any(vector.dtype not in (torch.float32, x.dtype) for vector in vectors):
        return None
    given = {"x": x, "live_rows": None, "running_mean": mean, "running_var": variance}
    given |= {name: options[name] for name in ("weight", "bias", "eps")} | {"relu": False}
    if not options["training"]:
        return calling(call, BatchNormEval, given)

    if (linear := past.maker(x, "linear")) is not None and linear.function is biased_linear:
        past.replace(linear, linear._replace(function=centred_linear))
    count, last = None, past.calls[-1] if past.calls else call
    if last.name == "add" and last.writes and (last.args[1:], last.kwargs) == ((1,), {}):
        counter = last.tensor()
        if counter in past.trace.state and (counter.dtype, counter.shape) == (torch.int64, ()):
            count, call = counter, call._replace(writes=(*call.writes, counter))
            past.absorb(last)
    given |= {"num_batches_tracked": count, "momentum": options["momentum"]}
    return calling(call, BatchNorm, given)


@_at("relu")
def _relu(past: Lookback, call: Call) -> Call | None:
    """Fuses a ReLU into the batch norm before it."""
    norm = past.maker(call.get(0, "input"), "fused_ops::batch_norm", "fused_ops::batch_norm_eval")
    if norm is None or norm is not past.calls[-1]:  # it writes, so it must keep its place
        return None
    # Our backward pass reads the bias. A trained one changes with the weight, which stock's reads.
    bias = fields(norm)["bias"]
    is_read = isinstance(bias, Value) and call.results[0].requires_grad and not bias.requires_grad
    if is_read and not past.is_safe_to_save(*values_in(bias)):
        return None
    past.absorb(norm)
    return with_fields(norm, relu=True)._replace(results=(*call.results, *norm.results[1:]))


@_at("embedding")
def _embedding(past: Lookback, call: Call) -> Call | None:
    """Uses `lookup`, on the matrix of codes if these are one of its columns."""
    if call.function is not functional.embedding or call.kwargs["padding_idx"] is not None:
        return None
    codes, table, first = call.tensor(0), call.tensor(1), 0
    if any(call.kwargs[name] for name in ("max_norm", "scale_grad_by_freq", "sparse")):
        return None
    if len(codes.shape) != 1 or table.dtype not in FLOATS or table.padded_axes():
        return None
    column = past.maker(codes, "getitem", alone=False)
    match column and column.args:
        case Value(shape=(_, _)) as matrix, (rows, int(at)) if rows == slice(None) and at >= 0:
            codes, first = matrix, at
    return call.becomes(lookup_columns, codes, first, (table,))


@_at("add")
def _sum_of_lookups(past: Lookback, call: Call) -> Call | None:
    """Fuses the sum of lookups by neighbouring columns, as in an encoder of atoms."""
    terms = [x for x in call.args if x != 0 or type(x) is not int]  # a sum may start from 0
    parts = [part for term in terms if (part := past.maker(term, "lookup_columns")) is not None]
    if call.kwargs or len(call.args) != 2 or len(parts) != len(terms):
        return None
    match [part.args for part in parts]:
        case [(codes, int(first), tuple(tables))]:
            pass
        case [(codes, int(first), tuple(tables)), (same, then, tuple(more))]:
            kinds = {(table.dtype, table.shape[1]) for table in (*tables, *more)}
            if same is not codes or then != first + len(tables) or len(kinds) > 1:
                return None
            tables += more
        case _:
            return None
    for part in parts:
        past.absorb(part)
    return call.becomes(lookup_columns, codes, first, tables)


@_at("scatter_add", "scatter_reduce")
def _pool(past: Lookback, call: Call) -> Call | None:
    """Fuses PyG's global pools. Their ids are an argument, and most likely in order."""
    x, out, ids = call.get(3, "src"), call.results[0], _spread(past, call.get(2, "index"))
    reduce = "sum" if call.name == "scatter_add" else _POOLED.get(str(call.get(4, "reduce")))
    if (
        not isinstance(x, Value)
        or ids not in past.trace.inputs
        or call.get(1, "dim") not in (0, -2)
        or reduce is None
        or (reduce != "sum" and call.kwargs.get("include_self", True))
        or x.dtype not in FLOATS
        or x.shape != call.tensor(2, "index").shape
        or (x.dtype, x.shape[1:]) != (out.dtype, out.shape[1:])
        or past.maker(call.get(0, "input"), "new_zeros", "zeros") is None
    ):
        return None
    given = {"x": x, "graph_ids": ids, "size": out.shape[0], "reduce": reduce}
    return calling(call, Pool, given)._replace(writes=())


@_at("div")
def _mean_pool(past: Lookback, call: Call) -> Call | None:
    """Fuses a sum pool that is divided by `zeros.scatter_add_(0, ids, ones).clamp(min=1)`."""
    sums = past.maker(call.get(0, "input"), "fused_ops::pool", alone=False)
    clamp = past.maker(_spread(past, call.get(1, "other")), "clamp")
    count = clamp and past.maker(clamp.get(0, "input"), "scatter_add")
    if sums is None or clamp is None or count is None or call.kwargs or len(count.args) != 4:
        return None
    given, (zeros, axis, ids, ones) = fields(sums), count.args
    if (
        (clamp.args[1:], clamp.kwargs) != ((), {"min": 1})
        or (given["reduce"], given["graph_ids"], given.get("live_rows"), axis)
        != ("sum", ids, None, 0)
        or call.results[0].dtype != sums.results[0].dtype
        or past.maker(ones, "new_ones") is None
        or not past.is_fresh_from(zeros, "new_zeros")
    ):
        return None
    return with_fields(sums, reduce="mean")._replace(results=call.results, writes=())


def _spread(past: Lookback, value: object) -> Value | None:
    """Returns the vector of which the matrix `value` repeats each entry along a row."""
    expand = past.maker(value, "expand_as", "expand", alone=False)
    view = expand and past.maker(expand.args[0], "view", "unsqueeze", "reshape", alone=False)
    if expand is None or view is None or len(expand.results[0].shape) != 2:
        return None
    vector = view.tensor()
    return vector if view.results[0].shape == (*vector.shape, 1) and vector.shape else None


@_at("fused_ops::aggregate", "fused_ops::aggregate_extreme")
def _uncopied(past: Lookback, call: Call) -> Call | None:
    """Leaves out a patched layer's copies of what the user might overwrite, if they cannot."""
    copies = {name: past.maker(fields(call).get(name), "clone") for name in ("x", "eps")}
    originals = {name: copy.tensor() for name, copy in copies.items() if copy is not None}
    return with_fields(call, **{k: x for k, x in originals.items() if past.is_safe_to_save(x)})


@_at("add")
def _self_term(past: Lookback, call: Call) -> Call | None:
    """Fuses `(1 + eps) * x + sums`, as hand-written GIN layers have it."""

    def operands_of(function: Function, value: Value) -> list[tuple[Value, Value]]:
        maker = past.maker(value, function)
        return [] if maker is None or maker.writes else _both_orders(maker)

    for term, other in _both_orders(call):
        sums, out = past.maker(other, "fused_ops::aggregate"), call.results[0]
        if sums is None or fields(sums).get("self_eps") is not None:
            continue
        (x,) = values_in(fields(sums)["x"])
        for self_eps, eps, x_dst in read_self_terms(term, operands_of):
            if x_dst is not x or self_eps != 0 or not isinstance(eps, Value):
                continue
            fits = eps.shape in ((), (1,)) and eps.dtype in FLOATS and eps.device == x.device
            if not fits or not out.shape == x.shape == sums.results[0].shape:
                continue
            past.absorb(sums)
            if out.requires_grad and not past.is_safe_to_save(eps):  # stock saves only 1 + eps
                copy = call.becomes(torch.clone, eps)
                past.keep(copy._replace(results=(eps := past.trace.new_value(eps),)))
            whole = with_fields(sums, self_eps=0.0, eps=eps, out_type=TYPE_NAMES[out.dtype])
            return whole._replace(results=call.results)
    return None


def _both_orders(call: Call) -> list[tuple[Value, Value]]:
    """Returns the operands of a plain sum or product, which may also be numbers."""
    is_plain = len(call.args) == 2 and not call.kwargs
    return cast("list[tuple[Value, Value]]", [call.args, call.args[::-1]] if is_plain else [])
