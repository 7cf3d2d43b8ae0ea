"""DTensor's rules for the operators. Features may be sharded; a graph is always replicated."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from fused_ops.ops.aggregate import Aggregate
from fused_ops.ops.col_sum import ColSum
from fused_ops.ops.edge_gate import EdgeGate
from fused_ops.ops.row_dot import RowDot
from fused_ops.ops.sort_edges import SortEdges

_ops = torch.ops.fused_ops
# The placement of the result, and those of the arguments.
Strategy = tuple[list[Any], list[Any]]


def replicate_the_rest(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Beside a DTensor, a plain tensor, such as the graph, is taken to be the same on each rank."""
    if not isinstance(values[0], DTensor):
        return values
    mesh = values[0].device_mesh
    return tuple(
        DTensor.from_local(it, mesh)
        if isinstance(it, Tensor) and not isinstance(it, DTensor)
        else it
        for it in values
    )


def _strategy(result: Any, args: Any, **placements: Any) -> Strategy:
    """Tensors that `placements` does not name are replicated."""
    return [result], [
        placements.get(name, Replicate()) if hasattr(it, "placements") else None
        for name, it in args._asdict().items()
    ]


def _by_feature(result: Any, args: Any, *names: str) -> list[Strategy]:
    sharded = {n: Shard(it.ndim - 1) for n in names if (it := getattr(args, n)) is not None}
    return [_strategy(Replicate(), args), _strategy(result, args, **sharded)]


@register_sharding(_ops.col_sum.default)
def _col_sum(*values: Any) -> list[Strategy]:
    args = ColSum(*values)
    pairs: list[Any] = [(Replicate(), Replicate())]
    pairs += [(Shard(dim - 1), Shard(dim)) for dim in range(1, args.x.ndim)]
    if args.dtype is not torch.bool:
        pairs.append((Partial(), Shard(0)))
    if args.dtype is None:
        pairs.append((Partial(), Partial()))
    return [([result], [x, *[None] * (len(values) - 1)]) for result, x in pairs]


@register_sharding(_ops.sort_edges.default)
def _sort_edges(*values: Any) -> list[Strategy]:
    return [_strategy(Replicate(), SortEdges(*values))]


@register_sharding(_ops.aggregate.default)
def _aggregate(*values: Any) -> list[Strategy]:
    args = Aggregate(*values)
    return _by_feature(Shard(args.x.ndim - 1), args, "x", "x_dst", "attr", "gate_x", "gate_attr")


@register_sharding([_ops.gin_aggregate.default, _ops.gin_aggregate.float])
def _gin_aggregate(x: Any, *rest: Any) -> list[Strategy]:
    """Only inference mode, which skips the decomposition into the two above, gets here."""
    others = [Replicate() if hasattr(it, "placements") else None for it in rest]
    return [([it], [it, *others]) for it in (Replicate(), Shard(x.ndim - 1))]


@register_sharding(_ops.edge_gate.default)
def _edge_gate(*values: Any) -> list[Strategy]:
    args = EdgeGate(*values)
    return _by_feature(Shard(args.x.ndim - 1 - args.summed_dims), args, "x", "gate_x", "gate_attr")


@register_sharding(_ops.row_dot.default)
def _row_dot(*values: Any) -> list[Strategy]:
    return _by_feature(Partial(), RowDot(*values), "a", "b")
