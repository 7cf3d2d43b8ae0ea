"""Lets the layers of a model share one sort of a plain `edge_index`.

Nothing but the contents can prove that a tensor is unchanged, so the key only finds a candidate,
which is then compared. A sorted graph lasts until its tensor's memory is freed or the last layer
that used it moves on to another.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from fused_ops import _torch
from fused_ops.graph import can_keep
from fused_ops.pyg.following import FollowingGpuGraph, FollowingGraph


class _Entry:
    def __init__(self, graph: FollowingGraph, owner: Tensor) -> None:
        self.held = held = {"graph": graph}  # the callback must not refer to the entry: a cycle
        self.watch = weakref.ref(owner.untyped_storage(), lambda _: held.clear())


_by_key: weakref.WeakValueDictionary[tuple[Any, ...], _Entry] = weakref.WeakValueDictionary()
_by_layer: weakref.WeakKeyDictionary[nn.Module, _Entry] = weakref.WeakKeyDictionary()


def can_remember(edge_index: Tensor) -> bool:
    if not can_keep(edge_index) or type(edge_index) is not Tensor or edge_index.shape[1] == 0:
        return False
    return edge_index.is_cpu or _torch.is_plain_cuda(edge_index)


def recall(
    layer: nn.Module, edge_index: Tensor, owner: Tensor, stamp: Any, *how: Any
) -> FollowingGraph:
    """`FollowingGraph(edge_index, *how)`, sorted only if need be.

    `owner` is `edge_index`, or the caller's tensor that it was derived from.
    """
    key = (
        owner.data_ptr(),
        owner.stride(),
        edge_index.shape,
        how,
        # A GPU redoes a graph in place: so not one that another stream, or the backward pass from
        # before a visible write, may still read.
        _torch.current_stream(owner),
        _torch.version(owner),
        stamp,
        torch.is_inference_mode_enabled(),
    )
    entry = _by_key.get(key)
    graph = entry.held.get("graph") if entry else None
    if entry is None or graph is None or not graph.follow(edge_index):
        kind = FollowingGpuGraph if _torch.is_cuda(edge_index) else FollowingGraph
        graph = kind(edge_index, *how)
        entry = _by_key[key] = _Entry(graph, owner)
    _by_layer[layer] = entry
    return graph


def forget(layer: nn.Module) -> None:
    _by_layer.pop(layer, None)
