"""A patched layer's `propagate`, which finds out what the layer's `message` computes.

A `message` that only combines its arguments is run once, and its formula is cached. Any other runs
at each call, on a lazy `x_j`, inside PyG's own `propagate`.
"""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import is_sparse

from fused_ops import _pyg
from fused_ops._checks import Refusal, check_floats
from fused_ops._torch import tracers
from fused_ops.graph import Graph
from fused_ops.ops.terms import Features, Nodes, check_kinds, read_sizes
from fused_ops.pyg.aggregation import (
    check_for_kernels,
    check_inputs,
    check_x,
    has_heads,
    read_nodes,
    read_reduction,
    reduce_messages,
    stock_edges,
    sum_heads,
)
from fused_ops.pyg.decisions import Decisions, describe
from fused_ops.pyg.formulas import Formula, PureFunction, as_pure_function, read_formula
from fused_ops.pyg.lazy import Step, Tape
from fused_ops.pyg.report import record


class _Decision(NamedTuple):
    """How to propagate without running `message`. The names are those of keyword arguments."""

    reduction: str
    features: str
    formula: Formula
    update_arguments: list[str]


class _Gather(NamedTuple):
    x: Tensor
    sources: Tensor


_decisions = Decisions[_Decision | None]()


def propagate(
    layer: MessagePassing,
    stock: Callable[..., Tensor],
    edges: Tensor | Graph,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> Tensor:
    """Passes the messages. `stock` is the method that the layer has when it is not patched."""
    decision = None if args or is_dynamo_compiling() else _decide_cached(layer, edges, kwargs)
    if decision is not None:
        reduction, features, formula, update_arguments = decision
        nodes = read_sizes(kwargs[features], edges, None, kwargs.get("size"))  # type: ignore[arg-type]
        if isinstance(nodes, Nodes) and (message := formula.bind(kwargs, nodes.x, edges)):
            record(layer, "fused aggregation", "", reduction, message)
            out = reduce_messages(layer, nodes, edges, message, reduction, formula.dtype)
            if not update_arguments:
                return layer.update(out)
            return layer.update(out, **{name: kwargs[name] for name in update_arguments})
    return _run_message(layer, stock, edges, args, kwargs)


def _decide_cached(
    layer: MessagePassing, edges: Tensor | Graph, kwargs: Mapping[str, object]
) -> _Decision | None:
    """Returns the decision from the cache, which it fills, or None if `message` has to run."""
    method = type(layer).message
    pure = as_pure_function(method) if type(method) is FunctionType else None
    if pure is None or not pure.is_unchanged():
        return None
    if (description := describe(layer, edges, *kwargs.values())) is None:
        return None
    try:
        return _decisions[key := (description, *kwargs)]
    except KeyError:
        return _decisions.keep(key, _decide(layer, pure, edges, kwargs))


def _decide(
    layer: MessagePassing, pure: PureFunction, edges: Tensor | Graph, kwargs: Mapping[str, object]
) -> _Decision | None:
    """Works out how to propagate without running `message`, or returns None.

    The features must be [N, F], and `message` and `update` may take only what was passed by name.
    """
    reduction = _read_layer(layer, edges)
    if isinstance(reduction, Refusal) or layer.flow != "source_to_target":
        return None
    (gathered,), update_arguments = _pyg.gathered_arguments(layer), _pyg.update_arguments(layer)
    operands = [name for name in pure.parameters() if name != gathered]
    features, passed = gathered.removesuffix("_j"), kwargs.keys() - layer.special_args
    if not passed.issuperset((features, *operands, *update_arguments)):
        return None
    x = cast("Features", kwargs[features])
    if type(edges) not in (Tensor, Graph) or check_inputs(layer, x, edges):
        return None
    sides = [x] if isinstance(x, Tensor) else [side for side in x if side is not None]
    if any(side.dim() != 2 for side in sides) or isinstance(kwargs.get("size"), int):
        return None
    formula = read_formula(pure, gathered, sides[0], {name: kwargs[name] for name in operands})
    return formula and _Decision(reduction, features, formula, update_arguments)


def _run_message(
    layer: MessagePassing,
    stock: Callable[..., Tensor],
    edges: Tensor | Graph,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> Tensor:
    """Runs PyG's `propagate` on a twin of the layer, whose gather and `aggregate` are ours."""
    edge_index = edges
    if isinstance(edges, (Graph, list)):
        edge_index, kwargs["size"] = stock_edges(edges, kwargs.get("size"))  # type: ignore[arg-type]
    with_heads = _argument_with_heads(layer, kwargs)
    reduction = _read_layer(layer, edge_index, with_heads)
    if isinstance(reduction, Refusal):
        record(layer, "stock", reduction.reason)
        return stock(edge_index, *args, **kwargs)
    tapes: list[Tape] = []
    gather_rows = getattr(layer, _pyg.GATHER)

    def message(**arguments: object) -> Step | Tensor:
        gathers = {name: value for name, value in arguments.items() if isinstance(value, _Gather)}
        name = with_heads or next(iter(gathers), None)
        if name is None:
            record(layer, "stock", "it gathers no tensor")
            return layer.message(**arguments)
        # The rest are attention's terms for each head, which are no larger than its weights.
        gather = gathers.pop(name)
        arguments |= {other: gather_rows(*each) for other, each in gathers.items()}
        if with_heads:
            refusal = check_floats("x", gather.x) or check_for_kernels(gather.x)
        else:
            refusal = check_x(layer, gather.x)
        if refusal:
            record(layer, "stock", refusal.reason)
            return layer.message(**arguments | {name: gather_rows(*gather)})
        tapes.append(tape := Tape(*gather, has_heads=bool(with_heads)))
        return tape.play(lambda x_j: layer.message(**arguments | {name: x_j}))

    def aggregate(
        messages: Step | Tensor, index: Tensor, ptr: Tensor | None, dim_size: int
    ) -> Tensor:
        if isinstance(messages, Step):
            out = _reduce(layer, tapes[0], messages, edges, dim_size, reduction)
            if isinstance(out, Tensor):
                return out
            record(layer, "stock", out.reason)
            messages = messages.compute(reuse=False)
        elif tapes:
            record(layer, "stock", "its message is of another form")
        return layer.aggregate(messages, index, ptr, dim_size)

    twin = object.__new__(type(layer).stock_class)
    own = {_pyg.GATHER: _Gather, "message": message, "aggregate": aggregate}
    own |= {"update": layer.update, "message_and_aggregate": layer.message_and_aggregate}
    twin.__dict__.update(layer.__dict__, **own)
    return type(layer).propagate(twin, edge_index, *args, **kwargs)


def _reduce(
    layer: MessagePassing,
    tape: Tape,
    step: Step,
    edges: Tensor | Graph,
    num_dst: int,
    reduction: str,
) -> Tensor | Refusal:
    x, message = (tape.x.transpose(0, 1) if tape.has_heads else tape.x, None), step.message
    if tape.has_heads and (reduction != "sum" or message.weight is None or message.relu):
        return Refusal("over heads, only a weighted sum is fused")
    size = x[0].shape[-2], num_dst
    nodes = check_kinds(x, edges, 0.0) or read_nodes(layer, x, edges, None, size)
    if isinstance(nodes, Refusal):
        return nodes
    record(layer, "fused aggregation", "", reduction, message)
    if tape.has_heads:
        return sum_heads(layer, nodes._replace(x=tape.x), edges, message, step.dtype)
    return reduce_messages(layer, nodes, edges, message, reduction, step.dtype)


def _argument_with_heads(layer: MessagePassing, kwargs: Mapping[str, object]) -> str | None:
    """Returns the name of the one argument of `message` that is [E, H, C], if it is an `x_j`."""
    if layer.node_dim not in (0, -3):
        return None
    names = []
    for name in _pyg.gathered_arguments(layer):
        given = kwargs.get(name[:-2])
        sides = given if isinstance(given, (tuple, list)) else (given,)
        are_like = [has_heads(layer, side) for side in sides]
        if any(are_like):
            is_gathered = are_like[0] and (layer.flow == "source_to_target" or all(are_like))
            names.append(name if is_gathered and name.endswith("_j") else None)
    return names[0] if len(names) == 1 else None


def _read_layer(
    layer: MessagePassing, edges: object, with_heads: str | None = None
) -> str | Refusal:
    """Returns the layer's reduction, if its message takes one `x_j` and may be fused."""
    if not tracers.runs_plainly() or tracers.may_carry_tangent():
        return Refusal("it is being compiled, traced or transformed")
    gathered = _pyg.gathered_arguments(layer)
    if not with_heads and (len(gathered) != 1 or gathered[0].endswith("_i")):
        return Refusal(f"its message takes {', '.join(sorted(gathered)) or 'no x_j'}")
    reduction = read_reduction(layer)
    if isinstance(reduction, Refusal):
        return reduction
    for name in _pyg.update_arguments(layer):
        if name in gathered:
            return Refusal(f"its update takes {name}")
    if not isinstance(edges, Graph) and (
        type(edges) is not Tensor or edges.layout is not torch.strided
    ):
        multiplies = layer.fuse and getattr(layer, "SUPPORTS_FUSED_EDGE_INDEX", False)  # since 2.6
        if is_sparse(edges) or (multiplies and getattr(edges, "is_sorted_by_col", False)):
            return Refusal("PyG takes these edges as a sparse matrix")
    return reduction
