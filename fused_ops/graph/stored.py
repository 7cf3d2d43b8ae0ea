"""A pickled `Graph`. It is checked on loading, or its two directions could hold different edges."""

from typing import TypedDict

import torch
from torch import Tensor

from fused_ops._checks import check_edge_index, check_limit
from fused_ops._torch import tracers

_FORMAT = 1


class State(TypedDict, total=False):
    format: int
    edge_index: Tensor
    size: tuple[int, int]
    by_target: Tensor
    # Release 0.1 wrote neither of these.
    by_source: Tensor | None
    checksums: list[int] | None


def write(
    edge_index: Tensor, size: tuple[int, int], by_target: Tensor, by_source: Tensor | None
) -> State:
    state = State(
        format=_FORMAT, edge_index=edge_index, size=size, by_target=by_target, by_source=by_source
    )
    state["checksums"] = _checksums(state) if _has_values(edge_index) else None
    return state


def read(state: State) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns the edges, their extent, and the two sorted forms. None is an inference tensor."""
    if state.get("format") != _FORMAT:
        raise ValueError(
            f"this Graph was saved in format {state.get('format')!r}, and this release reads "
            f"format {_FORMAT}; upgrade fused_ops"
        )
    edge_index, by_source = state["edge_index"], state.get("by_source")
    if _has_values(edge_index) and not _is_intact(state):
        raise ValueError("this saved Graph is damaged; make it again from its edge_index")
    return (
        _trainable(edge_index),
        edge_index.new_empty((*state["size"], 0)),
        _trainable(state["by_target"]),
        None if by_source is None else _trainable(by_source),
    )


def arrays_with_values(state: State) -> list[Tensor]:
    arrays = [value for value in state.values() if isinstance(value, Tensor)]
    return [array for array in arrays if array.numel() and _has_values(array)]


def _trainable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def _has_values(tensor: Tensor) -> bool:
    ordinary = type(tensor) is Tensor and tracers.runs_plainly()
    return ordinary and not tensor.is_meta


def _checksums(state: State) -> list[int]:
    """Returns sums by which a damaged graph is noticed.

    Any one changed entry changes a sum. Sorting again would undo a loader's workers' help.
    """
    arrays = *state["edge_index"], state["by_target"], state.get("by_source")
    sums = [torch.ops.fused_ops.col_sum(array) for array in arrays if array is not None]
    return [*state["size"], *torch.stack(sums).tolist()]


def _is_intact(state: State) -> bool:
    edge_index, (num_src, num_dst) = state["edge_index"], state["size"]
    if check_edge_index(edge_index) or check_limit(max(num_src, num_dst), "nodes"):
        return False
    if state.get("checksums") is not None:
        return state["checksums"] == _checksums(state)
    edge_index, by_target = edge_index.cpu(), state["by_target"].cpu()
    inside = (edge_index >= 0) & (edge_index < torch.tensor([[num_src], [num_dst]]))
    return bool(inside.all()) and torch.equal(
        by_target, torch.ops.fused_ops.sort_edges(edge_index, num_dst, num_src, False, True, False)
    )
