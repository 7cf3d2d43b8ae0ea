"""`Graph`, the one holder of sorted edges."""

import contextlib
import operator
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_ops import _torch
from fused_ops._checks import check_edge_index, check_limit, is_count, require
from fused_ops._torch import dispatcher, tracers
from fused_ops._torch.dispatcher import call_kernel
from fused_ops.graph import stored

_ops = torch.ops.fused_ops
_sort_edges, _snapshot_edges = _ops.sort_edges.default, _ops.snapshot_edges.default
_same_edges = _ops.same_edges.default
_refresh_edges, _refresh_edges_in_place = _ops.refresh_edges.default, _ops.refresh_edges_.default


class Graph:
    """A snapshot of `edge_index`, checked and sorted once, for use in its place.

    Args:
        edge_index: `[2, E]`, int64 or int32; row 0 holds the sources and row 1 the targets.
        size: the number of nodes, or `(N_src, N_dst)` for a bipartite graph.

    Raises:
        IndexError: naming the first index that is out of range.
    """

    _edge_index: Tensor  # in the caller's order
    # [N_src, N_dst, 0]: as a shape, the size of an argument can be dynamic in a traced graph.
    _extent: Tensor | tuple[int, int]
    _by_target: Tensor
    _by_source: Tensor | None = None  # sorted when a gradient first needs it
    _by_source_ready: tuple[_torch.Stream, torch.cuda.Event | None] | None = None  # where and when
    # Only the graphs that the package makes for itself depart from these.
    _is_snapshot = True  # or else `_edge_index` is the caller's own tensor, for one call
    _with_ids = True
    _on_one_stream = False
    _sorted_axis: int | None = None  # the row of `_edge_index` that is ascending already

    def __init__(self, edge_index: Tensor, size: int | tuple[int, int]) -> None:
        require(check_edge_index(edge_index))
        pair = _size_pair(size)
        if tracers.cannot_hold_our_operators():
            vars(self).update(vars(sort_for_one_call(edge_index.clone(), pair, with_ids=True)))
            return
        if edge_index.is_cuda and can_keep(edge_index):
            _check_indices_now(edge_index, pair)
        with _outside_inference_mode():
            self._edge_index, self._by_target = _snapshot_edges(edge_index, *pair, True, False)
            self._extent = self._edge_index.new_empty((*pair, 0))

    @property
    def size(self) -> tuple[int, int]:
        """Returns `(N_src, N_dst)`."""
        if isinstance(self._extent, tuple):
            return self._extent
        num_src, num_dst, _ = self._extent.shape
        return num_src, num_dst

    @property
    def num_edges(self) -> int:
        return self._edge_index.shape[1]

    @property
    def device(self) -> torch.device:
        return self._edge_index.device

    @property
    def edge_index(self) -> Tensor:
        """Returns an int64 copy of the edges, in their original order."""
        return self._edge_index.long()

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Graph":
        """Returns the same graph on `device`, without sorting again."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"a Graph moves between devices only, got {type(device).__name__}")
        with _outside_inference_mode():
            return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Graph":
        """Returns the same graph in pinned memory; `DataLoader(pin_memory=True)` calls this."""
        with _outside_inference_mode():
            return self._map(Tensor.pin_memory)

    def prepare_backward(self) -> "Graph":
        """Sorts the reversed edges now, and returns this graph.

        Eager code does so by itself when a gradient first needs them. Compiled code cannot store
        them, and sorts at every step unless this was called.
        """
        self._sorted_by_source()
        return self

    def __repr__(self) -> str:
        return f"Graph(size={self.size}, num_edges={self.num_edges}, device='{self.device}')"

    def __getstate__(self) -> stored.State:
        by_source = None if self._by_source is None else self._sorted_by_source()
        return stored.write(self._edge_index, self.size, self._by_target, by_source)

    def __setstate__(self, state: stored.State) -> None:
        def restore() -> None:
            with _outside_inference_mode():
                self._edge_index, self._extent, self._by_target, by_source = stored.read(state)
            self._keep_by_source(by_source)

        _torch.when_loaded(stored.arrays_with_values(state), restore)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Graph":
        graph = Graph.__new__(Graph)
        vars(graph).update(vars(self))
        graph._edge_index, graph._by_target = function(self._edge_index), function(self._by_target)
        if isinstance(self._extent, Tensor):
            graph._extent = function(self._extent)
        if self._by_source is not None:
            graph._keep_by_source(function(self._sorted_by_source()))
        return graph

    def _keep_by_source(self, csr: Tensor | None) -> None:
        stream = None
        if csr is not None and not self._on_one_stream and can_keep(csr):
            stream = _torch.current_stream(csr)
        self._by_source_ready, self._by_source = None if stream is None else (stream, None), csr

    def _sorted_by_source(self) -> Tensor:
        csr = self._by_source
        if csr is None:
            presorted = self._sorted_axis == 0
            with _outside_inference_mode():
                csr = _sort(self._edge_index, *self.size, True, self._with_ids, presorted)
            if can_keep(csr):
                self._keep_by_source(csr)
        elif can_keep(csr) and self._by_source_ready is not None:
            stream, ready = self._by_source_ready
            if stream != _torch.current_stream(csr):  # this stream must wait for the sort
                self._by_source_ready = stream, (ready := ready or _torch.record_event(stream))
                ready.wait(torch.cuda.current_stream(csr.device))
        return csr


# What follows is for the package's own use.


def sort_for_one_call(
    edge_index: Tensor, size: tuple[int, int], with_ids: bool, sorted_axis: int | None = None
) -> Graph:
    """Returns a graph that is not kept beyond this call and its backward pass.

    It holds the caller's tensor, so autograd sees any write before the backward pass.
    """
    if tracers.cannot_hold_our_operators():
        csr = edge_index  # a placeholder: the decomposition reads no csr
    else:
        csr = _sort(edge_index, size[1], size[0], False, with_ids, sorted_axis == 1)
    graph = _assemble(edge_index, size, csr)
    graph._is_snapshot = False
    return graph


def sort_to_keep(
    edge_index: Tensor, size: tuple[int, int], with_ids: bool, sorted_axis: int | None
) -> Graph:
    """Returns a graph with its own snapshot of the edges.

    Unlike the constructor it never waits for a GPU, where a bad index ends in an assertion.
    """
    snapshot, csr = call_kernel(_snapshot_edges, (edge_index, *size, with_ids, sorted_axis == 1))
    graph = _assemble(snapshot, size, csr)
    graph._with_ids, graph._sorted_axis, graph._on_one_stream = with_ids, sorted_axis, True
    return graph


def sorted_edges(graph: Graph, for_backward: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns `edge_index`, `csr` and `csr_t`. Without the last, the backward pass sorts."""
    if not (for_backward and graph._is_snapshot):
        return graph._edge_index, graph._by_target, None
    csr_t = graph._by_source
    if (csr_t is None or graph._by_source_ready is not None) and can_keep(graph._edge_index):
        csr_t = graph._sorted_by_source()
    return graph._edge_index, graph._by_target, csr_t


def flipped(graph: Graph) -> Graph:
    """Returns the graph with every edge turned round."""
    flip = _assemble(graph._edge_index.flip(0), graph.size[::-1], graph._sorted_by_source())
    flip._by_source = graph._by_target
    return flip


def holds(graph: Graph, edge_index: Tensor) -> bool:
    """Tells whether the snapshot equals `edge_index`; for the CPU."""
    return bool(call_kernel(_same_edges, (edge_index, graph._edge_index)))


def refreshed(graph: Graph, edge_index: Tensor, in_place: bool) -> Graph:
    """Returns `graph` or a copy, which a GPU sorts again if it finds that `edge_index` differs."""
    by_source = graph._by_source  # read once, since another thread may set it meanwhile
    values = edge_index, graph._edge_index, graph._by_target, by_source, *graph.size
    if in_place:
        call_kernel(_refresh_edges_in_place, values)
        return graph
    copy = Graph.__new__(Graph)
    copy.__dict__.update(graph.__dict__)
    copy._edge_index, copy._by_target, copied_by_source = call_kernel(_refresh_edges, values)
    copy._by_source = None if by_source is None else copied_by_source
    return copy


def can_keep(tensor: Tensor) -> bool:
    """Tells whether what is computed from this tensor now is fit for later calls.

    Under CUDA graph capture nothing is computed yet, and a replay would use what was freed.
    """
    is_plain = not (is_dynamo_compiling() or dispatcher.is_intercepted())
    if not is_plain and (not tracers.runs_plainly() or tracers.is_traced_by_capture()):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _sort(edge_index: Tensor, *values: object) -> Tensor:
    """Calls `sort_edges`, by the short way where nothing looks on."""
    if is_dynamo_compiling() or dispatcher.is_intercepted() or type(edge_index) is not Tensor:
        return _sort_edges(edge_index, *values)
    return call_kernel(_sort_edges, (edge_index, *values))  # type: ignore[return-value]


def _outside_inference_mode() -> contextlib.AbstractContextManager[object]:
    """Tensors made in inference mode could never be trained on."""
    inside = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inside else contextlib.nullcontext()


def _size_pair(size: int | tuple[int, int]) -> tuple[int, int]:
    pair = size if isinstance(size, (tuple, list)) else (size, size)
    if len(pair) != 2 or not all(map(is_count, pair)):
        raise TypeError(f"size must be an integer or a pair of integers, got {size!r}")
    kept = (int, torch.SymInt, Tensor) if torch.jit.is_tracing() else (int, torch.SymInt)
    src, dst = (n if isinstance(n, kept) else operator.index(n) for n in pair)
    require(check_limit(src, "nodes") or check_limit(dst, "nodes"))
    return src, dst


def _check_indices_now(edge_index: Tensor, size: tuple[int, int]) -> None:
    """Raises at once for an index that is out of range.

    A device assertion would come late and spoil the CUDA context; the CPU's sort names it.
    """
    if edge_index.shape[1] == 0:
        return
    lowest, highest = torch.stack(edge_index.aminmax(dim=1)).tolist()
    if min(lowest) < 0 or highest[0] >= size[0] or highest[1] >= size[1]:
        sort_for_one_call(edge_index.cpu(), size, with_ids=False)


def _assemble(edge_index: Tensor, extent: Tensor | tuple[int, int], by_target: Tensor) -> Graph:
    graph = Graph.__new__(Graph)
    graph._edge_index, graph._extent, graph._by_target = edge_index, extent, by_target
    return graph


def _unflatten(leaves: Iterable[Tensor], _: None) -> Graph:
    return _assemble(*leaves)


# The reversed edges are a cache, not a leaf: a graph's structure must not depend on its history.
_LEAVES = ("_edge_index", "_extent", "_by_target")
_torch.pytree.register_pytree_node(
    Graph,
    lambda graph: ([getattr(graph, name) for name in _LEAVES], None),
    _unflatten,
    serialized_type_name="fused_ops.Graph",
    flatten_with_keys_fn=lambda graph: (
        [(_torch.pytree.GetAttrKey(name), getattr(graph, name)) for name in _LEAVES],
        None,
    ),
)
torch.serialization.add_safe_globals([Graph])
