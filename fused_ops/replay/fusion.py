"""Puts our operators in place of torch's: fewer kernels, no atomics, and no need to mask."""

import collections
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fused_ops._checks import FLOATS, TYPE_NAMES
from fused_ops.ops.aggregate import Aggregate
from fused_ops.ops.batch_norm import BatchNorm, BatchNormEval
from fused_ops.ops.lookup import Lookup
from fused_ops.ops.operator import OPERATORS, Operator
from fused_ops.ops.pool import Pool
from fused_ops.replay import names
from fused_ops.replay.trace import Call, Trace, Value, values_in

OURS = {names.name_of(it.op): it for it in OPERATORS}
_POOLED = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}
# Unless their results are used, nothing would notice if these were left out.
_DROPPABLE = names.CHEAP | names.words("""
    grad detach clone view expand_as new_zeros new_ones zeros scatter_add clamp embedding mul
    fused_ops::sort_edges fused_ops::pool
""")


def fields(call: Call) -> dict[str, object]:
    """The arguments of one of our operators, by name. Those left at their defaults are absent."""
    return dict(zip(OURS[call.name].names, call.args, strict=False), **call.kwargs)


def as_ours(call: Call, kind: type[Operator], **given: object) -> Call:
    """Rules must be able to tell its writes, so the caller states those."""
    return call._replace(name=names.name_of(kind.op), function=kind.op, args=(), kwargs=given)


def lookup_columns(codes: Tensor, first: int, tables: Sequence[Tensor]) -> Tensor:
    columns = codes.unsqueeze(1) if codes.dim() == 1 else codes.narrow(1, first, len(tables))
    return Lookup(columns, list(tables)).run()


class _Fuser:
    """Each pattern looks back from a call, and returns what is to stand in its place."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.calls = trace, list[Call]()
        self._makers: dict[Value, Call] = {}
        self._uses = collections.Counter(values_in(trace.result))
        self._uses.update(it for call in trace.calls for it in call.operands())
        self._last_writes = {
            it.memory: at for at, call in enumerate(trace.calls) for it in call.writes
        }
        self._written_at: dict[int, int] = {}
        self._made_at: dict[Value, int] = {}

    def run(self) -> list[Call]:
        for at, call in enumerate(self.trace.calls):
            self._now = at
            for pattern in _PATTERNS.get(call.name, ()):
                call = pattern(self, call) or call
            self.calls.append(call)
            self._makers.update(dict.fromkeys(call.results, call))
            self._made_at.update(dict.fromkeys(call.results, self._now))
            self._written_at.update((it.memory, self._now) for it in call.writes)
        return self.calls

    def maker(self, value: object, *kinds: str, alone: bool = True) -> Call | None:
        """The call that made `value`, if it could as well be made now, and for one user `alone`."""
        call = self._makers.get(value) if isinstance(value, Value) else None
        if call is None or call.name not in kinds or value is not call.results[0]:
            return None
        since = self._made_at[call.results[0]]
        if any(self._written_at.get(it.memory, -1) > since for it in (value, *call.operands())):
            return None
        is_like_now = call.modes == self.trace.calls[self._now].modes
        return call if is_like_now and (not alone or self._uses[value] == 1) else None

    def absorb(self, earlier: Call) -> None:
        self.calls = [it for it in self.calls if it is not earlier]

    def stays(self, value: Value) -> bool:
        return self._last_writes.get(value.memory, -1) <= self._made_at.get(value, self._now)

    def batch_norm(self, call: Call) -> Call | None:
        if call.function is not torch.nn.functional.batch_norm:
            return None
        (x, mean, variance), options = call.args, call.kwargs
        vectors = values_in((mean, variance, options["weight"], options["bias"]))
        assert isinstance(x, Value)
        if len(x.shape) != 2 or any(it.dtype not in (torch.float32, x.dtype) for it in vectors):
            return None
        given = {name: options[name] for name in ("weight", "bias", "eps")}
        given |= {"x": x, "live_rows": None, "running_mean": mean, "running_var": variance}
        if not options["training"]:
            return as_ours(call, BatchNormEval, **given, relu=False)
        count, last = None, self.calls[-1] if self.calls else call
        if last.name == "add" and last.args[1:] == (1,) and last.writes and not last.kwargs:
            if (it := last.tensor()) in self.trace.state and (it.dtype, it.shape) == (
                torch.int64,
                (),
            ):
                count, call = it, call._replace(writes=(*call.writes, it))
                self.absorb(last)
        given |= {"num_batches_tracked": count, "momentum": options["momentum"]}
        return as_ours(call, BatchNorm, **given, relu=False)

    def relu(self, call: Call) -> Call | None:
        norm = self.maker(
            call.get(0, "input"), "fused_ops::batch_norm", "fused_ops::batch_norm_eval"
        )
        if norm is None or norm is not self.calls[-1]:  # it writes, so it must keep its place
            return None
        self.absorb(norm)
        results = *call.results, *norm.results[1:]
        return as_ours(norm, OURS[norm.name], **fields(norm) | {"relu": True})._replace(
            results=results
        )

    def embedding(self, call: Call) -> Call | None:
        if call.function is not torch.nn.functional.embedding:
            return None
        codes, table, options = call.tensor(0), call.tensor(1), call.kwargs
        special = options["padding_idx"] is not None or options["max_norm"] or options["sparse"]
        if special or options["scale_grad_by_freq"] or len(codes.shape) != 1:
            return None
        if table.dtype not in FLOATS or table.padded_axes():
            return None
        first = 0
        if (column := self.maker(codes, "getitem", alone=False)) is not None:
            match column.args:
                case (
                    Value(shape=(_, _)) as matrix,
                    (slice(start=None, stop=None, step=None), int(at)),
                ) if at >= 0:
                    codes, first = matrix, at
        fused = call._replace(name="lookup_columns", function=lookup_columns, kwargs={})
        return fused._replace(args=(codes, first, (table,)))

    def sum_of_lookups(self, call: Call) -> Call | None:
        if call.kwargs or len(call.args) != 2:
            return None
        parts = [
            self.maker(it, "lookup_columns") for it in call.args if it != 0 or type(it) is not int
        ]
        match [it and it.args for it in parts]:
            case [(codes, first, tables)]:
                pass
            case [
                (Value(shape=(_, _)) as codes, int(first), tuple(tables)),
                (same, at, tuple(more)),
            ]:
                kinds = {(it.dtype, it.shape[1]) for it in (*tables, *more)}
                if same is not codes or at != first + len(tables) or len(kinds) > 1:
                    return None
                tables += more
            case _:
                return None
        assert parts[0] is not None
        for part in filter(None, parts):
            self.absorb(part)
        return parts[0]._replace(args=(codes, first, tables), results=call.results)

    def pool(self, call: Call) -> Call | None:
        """PyG's global pools. Their ids are an argument, and most likely in order."""
        x, out = call.get(3, "src"), call.results[0]
        reduce = "sum" if call.name == "scatter_add" else _POOLED.get(str(call.get(4, "reduce")))
        ids = self._spread(call.get(2, "index"))
        if (
            not isinstance(x, Value)
            or len(x.shape) != 2
            or x.dtype not in FLOATS
            or call.get(1, "dim") not in (0, -2)
            or reduce is None
            or (reduce != "sum" and call.kwargs.get("include_self", True))
            or ids not in self.trace.inputs
            or call.tensor(2, "index").shape != x.shape
            or (x.dtype, x.shape[1:]) != (out.dtype, out.shape[1:])
            or self.maker(call.get(0, "input"), "new_zeros", "zeros") is None
        ):
            return None
        given = {"x": x, "graph_ids": ids, "size": out.shape[0], "reduce": reduce}
        return as_ours(call, Pool, **given)._replace(writes=())

    def mean_pool(self, call: Call) -> Call | None:
        """A sum pool, divided by `zeros.scatter_add_(0, ids, ones).clamp(min=1)`."""
        sums = self.maker(call.get(0, "input"), "fused_ops::pool", alone=False)
        clamp = self.maker(self._spread(call.get(1, "other")), "clamp")
        count = clamp and self.maker(clamp.get(0, "input"), "scatter_add")
        if sums is None or clamp is None or count is None or call.kwargs or len(count.args) != 4:
            return None
        given, (zeros, axis, ids, ones) = fields(sums), count.args
        if (
            (clamp.args[1:], dict(clamp.kwargs)) != ((), {"min": 1})
            or (given["reduce"], given["graph_ids"], axis) != ("sum", ids, 0)
            or call.results[0].dtype != sums.results[0].dtype
            or self.maker(ones, "new_ones") is None
            or self._makers.get(zeros, call).name != "new_zeros"  # type: ignore[call-overload]
        ):
            return None
        return as_ours(sums, Pool, **given | {"reduce": "mean"})._replace(results=call.results)

    def _spread(self, value: object) -> Value | None:
        """The vector of which `value` repeats each entry along a row."""
        expand = self.maker(value, "expand_as", "expand", alone=False)
        view = expand and self.maker(expand.args[0], "view", "unsqueeze", "reshape", alone=False)
        if view is None or view.results[0].shape != (*view.tensor().shape, 1):
            return None
        return view.tensor() if len(view.tensor().shape) == 1 else None

    def uncopied(self, call: Call) -> Call | None:
        """A patched layer copies what the user might overwrite; here we know whether they do."""
        given = fields(call)
        for name in ("x", "eps"):
            copy = self.maker(given.get(name), "clone")
            if copy is not None and self.stays(copy.tensor()):
                given[name] = copy.tensor()
        return as_ours(call, OURS[call.name], **given)

    def self_term(self, call: Call) -> Call | None:
        """`(1 + eps) * x + sums`, as hand-written GIN layers have it."""
        if call.kwargs or len(call.args) != 2:
            return None
        for own, other in (call.args, call.args[::-1]):
            sums, product = self.maker(other, "fused_ops::aggregate"), self.maker(own, "mul")
            if sums is None or product is None or product.kwargs:
                continue
            given, out = fields(sums), call.results[0]
            x = given["x"]
            scale = next((self.maker(it, "add") for it in product.args if it is not x), None)
            if scale is None or x not in product.args or given.get("self_eps") is not None:
                continue
            match scale.args, dict(scale.kwargs):
                case (Value(shape=() | (1,)) as eps, 1), {} if not scale.kwargs:
                    if eps.dtype in FLOATS and out.shape == x.shape == sums.results[0].shape:  # type: ignore[attr-defined]
                        self.absorb(sums)
                        given |= {"self_eps": 0.0, "eps": eps, "out_type": TYPE_NAMES[out.dtype]}
                        return as_ours(sums, Aggregate, **given)._replace(results=call.results)
        return None


_PATTERNS: dict[str, list[Callable[[_Fuser, Call], Call | None]]] = {
    "batch_norm": [_Fuser.batch_norm],
    "relu": [_Fuser.relu],
    "embedding": [_Fuser.embedding],
    "add": [_Fuser.sum_of_lookups, _Fuser.self_term],
    "scatter_add": [_Fuser.pool],
    "scatter_reduce": [_Fuser.pool],
    "div": [_Fuser.mean_pool],
    "fused_ops::aggregate": [_Fuser.uncopied],
    "fused_ops::aggregate_extreme": [_Fuser.uncopied],
}


def fuse(trace: Trace) -> list[Call]:
    return _Fuser(trace).run()


def without_dead_calls(calls: Sequence[Call], trace: Trace) -> list[Call]:
    """A call that writes is dead only if nothing reads that memory again."""
    needed = set(values_in(trace.result))
    memories = {it.memory for it in (*needed, *trace.state, *trace.inputs)}
    memories |= {it.memory for call in calls if call.name == "grad" for it in call.results}
    kept = []
    for call in reversed(calls):
        is_felt = not needed.isdisjoint(call.results) or any(
            it.memory in memories for it in call.writes
        )
        if is_felt or call.name not in _DROPPABLE:
            kept.append(call)
            needed.update(operands := call.operands())
            memories.update(it.memory for it in operands)
    return kept[::-1]
