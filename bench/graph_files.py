"""Reads a graph, or a labelled set of graphs, from an .npz file as people save them.

What can be read in only one way is read so. Anything else ends the program with its cause.
"""

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int64]
_UNREADABLE = (
    OSError,
    AttributeError,
    zlib.error,
    ValueError,
    TypeError,
    EOFError,
    zipfile.BadZipFile,
)


class Graph(NamedTuple):
    """In a set, nodes are in the order of their graphs. Nodes and graphs count from 0."""

    edge_index: Tensor
    num_nodes: int
    x: Tensor | None
    batch: Tensor | None


class GraphSet(NamedTuple):
    edge_index: Tensor
    batch: Tensor
    y: Tensor  # classes
    x: Tensor | None
    node_label: Tensor | None  # classes


def read_graph(path: Path) -> Graph:
    return _File(path).graph()


def read_set(path: Path) -> GraphSet:
    file = _File(path)
    graph = file.graph()
    if graph.batch is None:
        file.refuse("it has no array named batch, which gives each node's graph")
    y, graphs = file.classes("y"), len(graph.batch.unique())
    if len(y) != graphs:
        file.refuse(f"y has {len(y)} labels, but there are {graphs} graphs that have nodes")
    if not 2 <= (classes := y.max(initial=-1) + 1) <= max(graphs // 2, 2):
        file.refuse(f"y has {classes} values for {graphs} graphs, so they are not classes to learn")
    labels = file.by_graph(file.classes("node_label")) if "node_label" in file else None
    return GraphSet(graph.edge_index, graph.batch, torch.from_numpy(y), graph.x, labels)


class _File:
    """Only the arrays that are asked for are read, so that the others may hold anything."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._order: Integers | None = None  # the nodes, graph by graph
        try:
            with np.load(path, allow_pickle=False) as arrays:
                self._names = set(arrays)
        except _UNREADABLE as error:
            raise SystemExit(f"cannot read {path} as an .npz file: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def refuse(self, cause: str) -> NoReturn:
        raise SystemExit(f"{self._path}: {cause}")

    def graph(self) -> Graph:
        edges, batch = self._edges(), self._batch()
        nodes = self._count_nodes(edges)
        if batch is None:
            edges = self._from_zero(edges, nodes)
        else:
            self._order = batch.argsort(kind="stable")
            edges = self._edges_of_set(edges, batch)
        x = self.by_graph(self._features()) if "x" in self else None
        owners = None if batch is None else self.by_graph(batch)
        return Graph(torch.from_numpy(np.ascontiguousarray(edges)), nodes, x, owners)

    def by_graph(self, rows: NDArray) -> Tensor:
        return torch.from_numpy(rows if self._order is None else rows[self._order])

    def classes(self, name: str) -> Integers:
        """Numbers the classes from 0. They may be whole numbers, names or one-hot rows."""
        labels = self._array(name)
        if labels.dtype.kind not in "US":
            labels = self._integers(name, "it must hold classes, not regression targets")
        if labels.ndim == 2 and 1 not in labels.shape:
            if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
                self.refuse(f"{name} has {labels.shape[1]} columns, which are not one-hot")
            labels = labels.argmax(1)
        return np.unique(self._vector(name, labels), return_inverse=True)[1].astype(np.int64)

    def _array(self, name: str) -> NDArray:
        if name not in self:
            self.refuse(f"it has no array named {name}")
        try:
            with np.load(self._path, allow_pickle=False) as arrays:
                return np.asarray(arrays[name])
        except _UNREADABLE as error:
            self.refuse(f"cannot read {name}, which must be one array for all graphs: {error}")

    def _numbers(self, name: str) -> NDArray:
        array = self._array(name)
        if array.dtype.kind not in "biuf":
            self.refuse(f"{name} must hold real numbers, not {array.dtype}")
        if missing := np.count_nonzero(~np.isfinite(array)):
            self.refuse(f"{name} is NaN or infinite in {missing} places; fill or drop those")
        return array

    def _integers(self, name: str, advice: str = "it must hold whole numbers") -> Integers:
        array = self._numbers(name)
        with np.errstate(invalid="ignore"):
            whole = array.astype(np.int64)
        if (odd := array[whole != array]).size:
            self.refuse(f"{name} holds {odd[0]:g}, but {advice}")
        return whole

    def _vector(self, name: str, array: NDArray) -> NDArray:
        if array.squeeze().ndim > 1:
            self.refuse(f"{name} must be a vector, not of shape {array.shape}")
        return array.reshape(-1)

    def _counts(self, name: str) -> Integers:
        counts = self._vector(name, self._integers(name))
        if counts.min(initial=0) < 0:
            self.refuse(f"{name} is negative")
        return counts

    def _features(self) -> NDArray[np.float32]:
        x = self._numbers("x")
        if x.ndim not in (1, 2) or not x.size:
            self.refuse(f"x must have the shape [nodes, features], not {x.shape}")
        return np.ascontiguousarray(x.reshape(len(x), -1), np.float32)

    def _edges(self) -> Integers:
        edges = self._integers("edge_index")
        if edges.size and (edges.ndim != 2 or 2 not in edges.shape):
            self.refuse(f"edge_index must have the shape [2, E] or [E, 2], not {edges.shape}")
        return edges.reshape(2, 0) if not edges.size else edges if len(edges) == 2 else edges.T

    def _batch(self) -> Integers | None:
        """Returns each node's graph.

        Without `batch`, `num_nodes` may have a count for each graph.
        """
        if "batch" not in self:
            counts = self._counts("num_nodes") if "num_nodes" in self else ()
            return np.arange(len(counts)).repeat(counts) if len(counts) > 1 else None
        batch = self._vector("batch", self._integers("batch"))
        graphs = np.unique(batch)
        if not len(graphs) or graphs[0] not in (0, 1) or graphs[-1] - graphs[0] >= len(graphs):
            self.refuse("batch must number the graphs from 0 or 1, and leave none out")
        return batch - graphs[0]

    def _count_nodes(self, edges: Integers) -> int:
        counts = {"num_nodes": int(self._counts("num_nodes").sum())} if "num_nodes" in self else {}
        for name in filter(self.__contains__, ("batch", "x", "node_label")):
            array = np.atleast_1d(self._array(name))
            counts[name] = array.size if name != "x" and 1 in array.shape else len(array)
        if len(set(counts.values())) > 1:
            told = ", ".join(f"{count} by {name}" for name, count in counts.items())
            self.refuse(f"its arrays disagree on the number of nodes: {told}")
        if not counts and edges.min(initial=1) > 0:
            self.refuse("no edge names node 0, so nodes may count from 0 or 1; add num_nodes")
        nodes = next(iter(counts.values())) if counts else int(edges.max()) + 1
        return nodes if nodes > 0 else self.refuse("it has no nodes")

    def _from_zero(self, edges: Integers, nodes: int | Integers) -> Integers:
        """Nodes count from 1 only if they cannot count from 0. `nodes` may be one for each edge."""
        for shifted in (edges, edges - 1):
            if ((shifted >= 0) & (shifted < nodes)).all():
                return shifted
        row, column = np.argwhere((edges < 0) | (edges >= nodes))[0]
        limit = nodes if isinstance(nodes, int) else nodes[column]
        self.refuse(f"edge_index[{row}, {column}] is {edges[row, column]}, for {limit} nodes")

    def _edges_of_set(self, edges: Integers, batch: Integers) -> Integers:
        """Returns the edges of a set.

        The file may number each graph's nodes apart, with `num_edges`.
        """
        assert self._order is not None
        sizes, place = np.bincount(batch), self._order.argsort()
        owners = self._owners_of_edges(len(sizes), edges.shape[1])
        looks_local = 0 < edges.max(initial=0) <= sizes.max() < len(batch) // 2
        if owners is None and looks_local:
            self.refuse(
                "edge_index seems to number the nodes of each graph apart; add num_edges, with a "
                "count for each graph"
            )
        for shifted in (edges, edges - 1):
            if ((shifted >= 0) & (shifted < len(batch))).all():
                sources, targets = batch[shifted]
                if (sources == targets).all() and (owners is None or (sources == owners).all()):
                    return place[shifted]
        if owners is not None:
            return self._from_zero(edges, sizes[owners]) + (sizes.cumsum() - sizes)[owners]
        sources, targets = batch[self._from_zero(edges, len(batch))]
        self.refuse(f"edge {np.argmax(sources != targets)} joins nodes of two graphs")

    def _owners_of_edges(self, graphs: int, edges: int) -> Integers | None:
        counts = self._counts("num_edges") if "num_edges" in self else ()
        if len(counts) <= 1:
            return None
        if len(counts) != graphs or sum(counts) != edges:
            self.refuse(f"num_edges must have {graphs} counts, which add up to {edges}")
        return np.arange(graphs).repeat(counts)
