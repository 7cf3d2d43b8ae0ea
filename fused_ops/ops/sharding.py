"""Hands each operator's `shardings` to DTensor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from fused_ops import _torch
from fused_ops._torch import dispatcher

Strategy = tuple[list[Placement], list[Placement | None]]


class Call(Protocol):
    def shardings(
        self,
    ) -> Sequence[tuple[Sequence[int | str | None], Mapping[str, int | str | None]]]: ...


def replicate_the_rest(values: Sequence[object]) -> list[object]:
    """Takes each plain tensor beside a DTensor, such as the graph, to be the same on each rank."""
    if not isinstance(values[0], DTensor):
        return list(values)
    mesh = values[0].device_mesh
    return [
        DTensor.from_local(value, mesh)
        if isinstance(value, Tensor) and not isinstance(value, DTensor)
        else value
        for value in values
    ]


def _placement(given: int | str | None) -> Placement:
    return Shard(given) if isinstance(given, int) else Partial() if given else Replicate()


@functools.cache
def register(op: _torch.Overload, num_results: int, kind: Callable[..., Call]) -> None:
    @register_sharding(op)
    def strategies(*values: object) -> list[Strategy]:
        named = list(zip(dispatcher.argument_names(op), values, strict=False))
        return [
            (
                [_placement(result) for result in results],
                [
                    _placement(given.get(n)) if hasattr(value, "placements") else None
                    for n, value in named
                ],
            )
            for results, given in [([None] * num_results, {}), *kind(*values).shardings()]
        ]
