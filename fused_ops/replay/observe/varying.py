"""Finds what varies, by laying side by side calls that did the same on different batches.

Two sizes are one `Dim` if they were equal in every call. So nothing here needs to know an
operator's shapes, and a number that hides a size shows as a difference between the calls.
"""

import dataclasses
import itertools
from collections.abc import Sequence

from fused_ops import _torch
from fused_ops.replay.observe.sizes import size_of
from fused_ops.replay.trace import (
    DERIVED,
    Call,
    Dim,
    Fact,
    Formula,
    GraphBreak,
    Trace,
    dims_in,
    map_given,
)

_PLAIN_SIZES = "work sizes out from `x.size(0)` with + - * // %, or with tensors"


def difference(old: Trace, new: Trace) -> GraphBreak | None:
    """Why the two cannot be served by one recording."""
    for key, fact in new.data_facts.items():
        if key not in old.data_facts or old.data_facts[key].outcome != fact.outcome:
            cause = "it reads a number that differs from one batch to the next"
            return GraphBreak(cause, "keep that number in a tensor", fact.line)
    for before, now in itertools.zip_longest(old.calls, new.calls):
        if before is None or now is None or not _are_alike(before, now):
            remedy = f"pass changing numbers as tensors, and {_PLAIN_SIZES}"
            return (now or before).graph_break("differs from one call to the next", remedy)
    for before, (value, now) in zip(old.state.values(), new.state.items(), strict=False):
        if before is not now:
            cause = "takes a tensor that is new at each call, and was not made by torch's functions"
            user = next((it for it in new.calls if value in it.operands()), None)
            return GraphBreak(f"it {cause}", "pass it as an argument", user and user.line)
    if _outline(old) != _outline(new):
        return GraphBreak("its result differs in form from one call to the next", "return tensors")
    return None


def _are_alike(a: Call, b: Call) -> bool:
    optimizers = [getattr(it.function, "optimizer", None) for it in (a, b)]
    return repr(a) == repr(b) and a.modes == b.modes and optimizers[0] is optimizers[1]


def _outline(trace: Trace) -> object:
    ranks = [*map(len, trace.shapes)]
    had_grad = trace.is_step() and sorted(it.index for it in trace.had_grad)
    return repr(_torch.pytree.tree_flatten(trace.result)), ranks, had_grad, trace.schedulers


def with_dims(traces: Sequence[Trace]) -> Trace:
    """The last trace, with dims in its shapes and calls, and only the facts that involve them."""
    trace, dims = traces[-1], dict[tuple[int, ...], Dim]()
    for value, *shapes in zip(trace.values, *(it.shapes for it in traces), strict=True):
        histories = list(zip(*shapes, strict=True))
        varying = [it for it in histories if len(set(it)) > 1]
        for history in varying if value in trace.inputs else ():
            dims.setdefault(history, Dim(len(dims)))
        value.shape = tuple(dims.get(it, DERIVED) if it in varying else it[0] for it in histories)

    calls = [map_given(it, _resolve) for it in trace.calls]
    result = _torch.pytree.tree_map(_resolve, trace.result)
    facts = {}
    for formula, outcome, line in trace.size_facts.values():
        if used := set(dims_in(formula := _resolve(formula))):
            if DERIVED in used or not isinstance(outcome, bool):
                cause = "a size that varies becomes a plain number, as in `len(x)` or `float(n)`"
                raise GraphBreak(cause, _PLAIN_SIZES, line)
            facts[repr(formula)] = Fact(formula, outcome, line)
    return dataclasses.replace(
        trace, values=[*trace.values], calls=calls, size_facts=facts, result=result
    )


def _resolve(term: object) -> object:
    """A number, a `Dim`, or a formula in those."""
    if not isinstance(term, Formula):
        return term
    operands = tuple(map(_resolve, term.operands))
    if term.function is size_of or not any(dims_in(operands)):
        return term.function(*operands)
    return Formula(term.function, operands)
