"""Graphs whose edges have been checked and sorted."""

import contextlib
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._checks import check_edge_index, check_limit, is_count

_sort_edges = torch.ops.fused_ops.sort_edges.default
_PICKLE_FORMAT = 1


class Edges(NamedTuple):
    """One direction of a graph, as the inner operators take it."""

    edge_index: Tensor
    csr: Tensor  # grouped by the row that receives: the target, or the source if `transposed`
    csr_t: Tensor | None  # the other grouping, if at hand; a gradient that needs it sorts otherwise
    num_rows: int
    transposed: bool

    @staticmethod
    def sort(
        edge_index: Tensor,
        size: tuple[int, int],
        transposed: bool = False,
        with_ids: bool = False,
        sorted_axis: int | None = None,
    ) -> "Edges":
        """`size` bounds the two rows of `edge_index`; row `sorted_axis` is ascending already."""
        axis = 0 if transposed else 1
        presorted = sorted_axis == axis
        csr = _sort_edges(edge_index, size[axis], size[1 - axis], transposed, with_ids, presorted)
        return Edges(edge_index, csr, None, size[axis], transposed)


class Graph:
    """A snapshot of `edge_index`, checked and sorted once, for use in its place.

    Args:
        edge_index: `[2, E]`, int64 or int32; row 0 holds the sources and row 1 the targets.
        size: the number of nodes, or `(N_src, N_dst)` for a bipartite graph.

    Raises:
        IndexError: naming the first index that is out of range.
    """

    _edge_index: Tensor  # int32, in the caller's order
    _extent: Tensor  # [N_src, N_dst, 0]: as a shape, the size can be dynamic in a traced graph
    _by_target: Tensor
    _by_source: Tensor | None = None  # sorted when a gradient first needs it
    _by_source_ready: tuple[Any, torch.cuda.Event] | None = None  # on which stream, and when

    def __init__(self, edge_index: Tensor, size: int | tuple[int, int]) -> None:
        check_edge_index(edge_index)
        pair = _size_pair(size)
        if edge_index.is_cuda and can_keep(edge_index):
            _check_indices_now(edge_index, pair)
        with _outside_inference_mode():
            # Sorting checks the indices, so it comes before they are narrowed.
            self._by_target = Edges.sort(edge_index, pair, with_ids=True).csr
            self._edge_index = snapshot(edge_index)
            self._extent = self._edge_index.new_empty((*pair, 0))

    @property
    def size(self) -> tuple[int, int]:
        """`(N_src, N_dst)`."""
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
        """An int64 copy of the edges, in their original order."""
        return self._edge_index.long()

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Graph":
        """The same graph on `device`, without sorting again."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"a Graph moves between devices only, got {type(device).__name__}")
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Graph":
        """The same graph in pinned memory; `DataLoader(pin_memory=True)` calls this."""
        return self._map(Tensor.pin_memory)

    def prepare_backward(self) -> "Graph":
        """Sorts the reversed edges now, and returns this graph.

        Eager code does so by itself when a gradient first needs them. Compiled code cannot store
        them, and sorts at every step unless this was called.
        """
        self._reversed()
        return self

    def _map(self, function: Any) -> "Graph":
        held = (self._edge_index, self._extent, self._by_target, self._by_source)
        with _outside_inference_mode():
            return _assemble(*(None if tensor is None else function(tensor) for tensor in held))

    def _reversed(self) -> Tensor:
        csr = self._by_source
        if csr is None:
            with _outside_inference_mode():
                csr = Edges.sort(self._edge_index, self.size, True, with_ids=True).csr
            if can_keep(csr):
                if csr.is_cuda:
                    ready = torch.cuda.current_stream(csr.device).record_event()
                    self._by_source_ready = _torch.current_stream(csr), ready
                self._by_source = csr
        elif csr.is_cuda and can_keep(csr) and self._by_source_ready is not None:
            stream, ready = self._by_source_ready
            if stream != _torch.current_stream(csr):
                ready.wait(torch.cuda.current_stream(csr.device))
        return csr

    def _edges(self, transposed: bool, for_backward: bool) -> Edges:
        num_src, num_dst, _ = self._extent.shape
        if transposed:
            return Edges(self._edge_index, self._reversed(), self._by_target, num_src, True)
        csr_t = None
        if for_backward:
            csr_t = self._reversed() if can_keep(self._edge_index) else self._by_source
        return Edges(self._edge_index, self._by_target, csr_t, num_dst, False)

    def __repr__(self) -> str:
        return f"Graph(size={self.size}, num_edges={self.num_edges}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": _PICKLE_FORMAT,
            "edge_index": self._edge_index,
            "size": self.size,
            "by_target": self._by_target,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("format") != _PICKLE_FORMAT:
            raise ValueError(
                f"this Graph was saved in format {state.get('format')!r}, and this release reads "
                f"format {_PICKLE_FORMAT}; upgrade fused_ops"
            )
        with _outside_inference_mode():
            self._edge_index, self._by_target = (
                it.clone() if it.is_inference() else it
                for it in (state["edge_index"], state["by_target"])
            )
            self._extent = self._edge_index.new_empty((*state["size"], 0))
        self._by_source = None


def snapshot(edge_index: Tensor) -> Tensor:
    """A contiguous int32 copy."""
    narrowed = edge_index.int().contiguous()
    return edge_index.clone() if narrowed is edge_index else narrowed


def can_keep(edge_index: Tensor) -> bool:
    """Whether what is computed from it now is fit for later calls.

    Under CUDA graph capture nothing is computed yet, and a replay would use what was freed.
    """
    return _torch.runs_plainly() and not (
        edge_index.is_cuda and torch.cuda.is_current_stream_capturing()
    )


def _outside_inference_mode() -> Any:
    """Tensors made in inference mode could never be trained on."""
    inside = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inside else contextlib.nullcontext()


def _size_pair(size: Any) -> tuple[Any, Any]:
    pair = size if isinstance(size, (tuple, list)) else (size, size)
    if len(pair) != 2 or not all(map(is_count, pair)):
        raise TypeError(f"size must be an integer or a pair of integers, got {size!r}")
    src, dst = (n if isinstance(n, (int, torch.SymInt)) else operator.index(n) for n in pair)
    check_limit(src, "nodes")
    check_limit(dst, "nodes")
    return src, dst


def _check_indices_now(edge_index: Tensor, size: tuple[int, int]) -> None:
    """A device assertion would come late and spoil the CUDA context; the CPU's sort names it."""
    if edge_index.shape[1] == 0:
        return
    lowest, highest = torch.stack(edge_index.aminmax(dim=1)).tolist()
    if min(lowest) < 0 or highest[0] >= size[0] or highest[1] >= size[1]:
        Edges.sort(edge_index.cpu(), size)


def _assemble(edge_index: Any, extent: Any, by_target: Any, by_source: Any = None) -> Graph:
    graph = Graph.__new__(Graph)
    graph._edge_index, graph._extent = edge_index, extent
    graph._by_target, graph._by_source = by_target, by_source
    return graph


# The reversed edges are a cache, not a leaf: a graph's structure must not depend on its history.
_LEAVES = ("_edge_index", "_extent", "_by_target")
_torch.pytree.register_pytree_node(
    Graph,
    lambda graph: ([getattr(graph, name) for name in _LEAVES], None),
    lambda leaves, _: _assemble(*leaves),
    serialized_type_name="fused_ops.Graph",
    flatten_with_keys_fn=lambda graph: (
        [(_torch.pytree.GetAttrKey(name), getattr(graph, name)) for name in _LEAVES],
        None,
    ),
)
torch.serialization.add_safe_globals([Graph])
