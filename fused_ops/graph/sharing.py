"""The one place that decides whether layers may share the sort of a plain `edge_index`.

Nothing but the contents can prove that two tensors hold the same edges, or that one is unchanged.
So the sizes only find a candidate, which is then compared. A sorted graph lasts until its origin's
memory is freed, or the last layer that used it moves on to another.
"""

import contextvars
import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn

from fused_ops import _torch
from fused_ops.graph import Graph, can_keep, holds, refreshed, sort_for_one_call, sort_to_keep


class _Entry:
    __slots__ = ("__weakref__", "held", "memory", "stamp", "watch")

    def __init__(
        self, graph: Graph, memory: torch.UntypedStorage, stamp: Hashable, source: Tensor
    ) -> None:
        self.held = held = [graph]  # the callback must not refer to the entry: a cycle
        self.watch = weakref.ref(source.untyped_storage(), lambda _: held.clear())
        self.memory, self.stamp = weakref.ref(memory), stamp


class _Derived:
    __slots__ = ("__weakref__", "held", "watch")

    def __init__(self, source: Tensor, graph: Graph) -> None:
        self.held = held = [(source.clone(), graph)]
        self.watch = weakref.ref(source.untyped_storage(), lambda _: held.clear())


# The edges that the running layer was called with, from which it may have built others.
origin: contextvars.ContextVar[Tensor | None] = contextvars.ContextVar("origin", default=None)
_by_sizes: weakref.WeakValueDictionary[Hashable, _Entry] = weakref.WeakValueDictionary()
_derived: weakref.WeakValueDictionary[Hashable, _Derived] = weakref.WeakValueDictionary()
_by_layer: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()


def shared_graph(
    layer: nn.Module,
    edge_index: Tensor,
    size: tuple[int, int],
    with_ids: bool,
    sorted_axis: int | None,
    given: Tensor,
) -> Graph:
    """Returns the edges, sorted only if need be.

    `given` is what they were unwrapped or flipped from.
    """
    if not can_keep(edge_index) or type(edge_index) is not Tensor or edge_index.is_meta:
        return sort_for_one_call(edge_index, size, with_ids, sorted_axis)
    sizes = edge_index.shape[1], size, with_ids, sorted_axis
    key = sizes, _torch.current_stream(edge_index), torch.is_inference_mode_enabled()
    memory = edge_index.untyped_storage()
    stamp = edge_index.data_ptr(), edge_index.stride(), _torch.version(given)

    entry, graph = _by_sizes.get(key), None
    for candidate in entry.held[:] if entry else ():
        assert entry is not None
        if _compares_on_host(edge_index):
            graph = candidate if holds(candidate, edge_index) else None
        elif entry.memory() is memory and entry.stamp == stamp:
            # The host cannot wait for the answer, so the GPU may sort over the candidate. Only a
            # write that autograd cannot see does that, and stock gradients would follow it too.
            graph = refreshed(candidate, edge_index, in_place=True)
        elif _by_layer.get(layer) is not entry:  # else a new pass has begun, likely on new edges
            graph = refreshed(candidate, edge_index, in_place=False)
    if entry is None or graph is None or graph not in entry.held:
        graph = graph or sort_to_keep(edge_index, size, with_ids, sorted_axis)
        outer = origin.get()
        entry = _by_sizes[key] = _Entry(graph, memory, stamp, given if outer is None else outer)
    _by_layer[layer] = entry
    return graph


def derived_graph(
    layer: nn.Module, edge_index: Tensor, derive: Callable[..., Graph], *options: Hashable
) -> Graph:
    """Returns `derive(edge_index, *options)`, made anew only if the edges differ from the last.

    The host compares them, so this waits for a GPU. The caller must have asked `can_keep`.
    """
    stream, is_inference = _torch.current_stream(edge_index), torch.is_inference_mode_enabled()
    key = derive, options, edge_index.shape, edge_index.dtype, stream, is_inference
    entry = _derived.get(key)
    held = entry.held[:] if entry else []  # a copy, since freeing the source empties it
    if held and torch.equal(held[0][0], edge_index):
        graph = held[0][1]
    else:
        graph = derive(edge_index, *options)
        entry = _derived[key] = _Derived(edge_index, graph)
    _by_layer[layer] = entry
    return graph


def forget(layer: nn.Module) -> None:
    _by_layer.pop(layer, None)


def _compares_on_host(edge_index: Tensor) -> bool:
    return edge_index.is_cpu
