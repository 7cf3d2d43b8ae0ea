"""Collates graphs as PyG does, with one torch call for each attribute and not several a graph."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.data.data import BaseData

from fused_ops._pyg import data as pyg_data
from fused_ops.pyg.loader.gatherer import Integers

Joined = tuple[object, object, object]  # an attribute's value, slices and increments


def concatenate(
    graphs: Sequence[BaseData], follow: Collection[str], exclude: Collection[str]
) -> Batch | None:
    """Returns `Batch.from_data_list`'s result, if these are like `Data` objects on the host."""
    columns = _columns(graphs)
    if columns is None:
        return None
    joiner = _Joiner(graphs, columns)
    batch = pyg_data.batch_maker(graphs[0])()
    (store,), (first,) = batch.stores, graphs[0].stores
    attributes = pyg_data.attributes_in(store)
    slices: pyg_data.ByKey = {}
    incs: pyg_data.ByKey = {}
    for key, values in columns.items():
        if key in exclude or key == "ptr":
            continue
        if key == "num_nodes":
            pyg_data.set_node_counts(store, values)
            continue
        attributes[key], slices[key], incs[key] = joiner.join(key, values)
        if key in follow:
            store[f"{key}_batch"], store[f"{key}_ptr"] = pyg_data.batch_and_ptr(slices[key])
    if first.can_infer_num_nodes:
        counts = joiner.node_counts()
        if not _are_counts(counts):
            return None
        attributes["batch"] = torch.from_numpy(np.arange(len(graphs)).repeat(counts))
        attributes["ptr"] = torch.from_numpy(_sums(counts))
    pyg_data.set_parts(batch, len(graphs), slices, incs)
    return batch


def _columns(graphs: Sequence[BaseData]) -> dict[str, list] | None:
    """Returns the values of each attribute."""
    kind, *others = {*map(type, graphs)}
    if others or issubclass(kind, Batch) or getattr(kind, "stores", None) is not Data.stores:
        return None
    rows = [*map(pyg_data.attributes_of, graphs)]
    on_host = all(value.is_cpu for value in rows[0].values() if isinstance(value, Tensor))
    if len({*map(tuple, rows)}) > 1 or not on_host or torch.get_default_device().type != "cpu":
        return None
    return {key: [row[key] for row in rows] for key in rows[0]}


class _Joiner:
    def __init__(self, graphs: Sequence[Data], columns: dict[str, list]) -> None:
        self._graphs, self._columns = graphs, columns
        self._stores = [graph.stores[0] for graph in graphs]
        self._has_stock_rules = pyg_data.has_stock_rules(type(graphs[0]))
        self._node_counts: list | None = columns.get("num_nodes")

    def node_counts(self) -> list:
        if self._node_counts is None:
            key = next(filter(pyg_data.NODE_KEYS.__contains__, self._columns), None)
            if key and self._has_stock_rules and _are_dense(self._columns[key]):
                self._node_counts = [value.size(0) for value in self._columns[key]]
            else:
                self._node_counts = [store.num_nodes for store in self._stores]
        return self._node_counts

    def join(self, key: str, values: list) -> Joined:
        joined = self._join_tensors(key, values) if _are_dense(values) else None
        return joined or pyg_data.collate_attribute(key, values, self._graphs, self._stores, True)

    def _join_tensors(self, key: str, values: list[Tensor]) -> Joined | None:
        steps = self._steps(key, values)
        if not _are_counts(steps):
            return None
        incs = _sums(steps[:-1])
        dim = self._graphs[0].__cat_dim__(key, values[0], self._stores[0])
        stacks = dim is None or values[0].dim() == 0
        if incs[-1] and (stacks or {value.dtype for value in values} != {torch.int64}):
            return None
        if stacks:
            return torch.stack(values), torch.arange(len(values) + 1), torch.from_numpy(incs)
        sizes = [value.size(dim) for value in values]
        joined = torch.cat(values, dim)
        if incs[-1]:
            joined.movedim(dim, -1).add_(torch.from_numpy(incs.repeat(sizes)))
        return joined, torch.from_numpy(_sums(sizes)), torch.from_numpy(incs)

    def _steps(self, key: str, values: list[Tensor]) -> list:
        """Returns what each graph adds to the increments of later ones."""
        if self._has_stock_rules and "batch" not in key:
            return self.node_counts() if "index" in key or key == "face" else [0] * len(values)
        triples = zip(self._graphs, values, self._stores, strict=True)
        return [graph.__inc__(key, value, store) for graph, value, store in triples]


def _are_dense(values: list[object]) -> bool:
    """Tells whether the values are dense tensors.

    PyG judges them by the first, and torch refuses to join it to another layout.
    """
    first = values[0]
    return type(first) is Tensor and pyg_data.is_dense(first) and len({*map(type, values)}) == 1


def _are_counts(values: list[object]) -> bool:
    return {*map(type, values)} == {int}


def _sums(counts: list[int]) -> Integers:
    return np.array([0, *counts], np.int64).cumsum()
