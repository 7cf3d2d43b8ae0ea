"""The attributes of one of PyG's stores: all of a `Data`, or one type of node or edge."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage

from fused_ops import _torch
from fused_ops._pyg import data as pyg_data
from fused_ops.pyg.loader.columns import Allocate, Chunk, Column, Unpackable
from fused_ops.pyg.loader.containers import Objects, column_for
from fused_ops.pyg.loader.gatherer import Recipes


class PackedStore:
    def __init__(self, first: BaseStorage, follow: set[str], exclude: set[str]) -> None:
        self._key = pyg_data.key_of(first)
        self._follow = follow
        # PyG drops `ptr`.
        self._attributes = [key for key in first if key not in exclude and key != "ptr"]
        self._columns: dict[str, Column] = {}
        self._nodes: list[Tensor] = []

    def add(self, graphs: list[BaseData], collated: Batch, place: int) -> None:
        """Takes in store number `place` of a chunk."""
        stores, joined = [graph.stores[place] for graph in graphs], collated.stores[place]
        slices, incs = pyg_data.parts_of(collated)
        has_stock_rules = pyg_data.has_stock_rules(type(graphs[0]))
        if self._key is not None:
            slices, incs = slices.get(self._key, {}), incs.get(self._key, {})

        def cat_dims(key: str, values: Sequence[object]) -> list[int | None]:
            if has_stock_rules:  # by which it depends only on the key and the layout
                values = values[:1]
            triples = zip(graphs, values, stores, strict=False)
            return [graph.__cat_dim__(key, value, store) for graph, value, store in triples]

        rows = [*map(pyg_data.attributes_in, stores)]
        made = {f"{key}_{end}" for key in self._follow for end in ("batch", "ptr") if key in joined}
        if "ptr" in joined:
            made.add("batch")
            self._nodes.append(joined["ptr"].cpu()[:-1].diff())
            if joined["ptr"].dtype != torch.int64:
                raise Unpackable(f"num_nodes makes a ptr of {joined['ptr'].dtype}, not of int64")
        for key in self._attributes:
            name = repr(key) if self._key is None else f"{key!r} of {self._key!r}"
            if key in made:
                raise Unpackable(f"attribute {name} has the name of one that PyG adds")
            values = [row[key] for row in rows]
            if key == "num_nodes":
                column = self._columns.setdefault(key, Objects())
                assert isinstance(column, Objects)
                column.extend(values[:-1])
                continue
            chunk = Chunk(name, key, cat_dims, values, joined[key], slices[key], incs[key])
            if key not in self._columns:
                self._columns[key] = column_for(chunk)
            self._columns[key].add(chunk)

    def leaves(self) -> list[Column]:
        return [leaf for column in self._columns.values() for leaf in column.leaves()]

    def finish(self, recipes: Recipes, allocate: Allocate) -> None:
        # For each followed attribute, and for the nodes: the places of `batch` and `ptr`.
        self._followed: dict[str, tuple[object, object]] = {}
        self._owners: tuple[int, int] | None = None
        for key, column in self._columns.items():
            column.finish(recipes, allocate)
            if key in self._follow:
                self._followed[key] = (
                    column.by_size(recipes.owners),
                    column.by_size(recipes.pointers),
                )
        if self._nodes:
            nodes, self._nodes = recipes.column_of(torch.cat(self._nodes).numpy()), []
            self._owners = recipes.owners(nodes), recipes.pointers(nodes)

    def fill(
        self,
        store: BaseStorage,
        slices: dict,
        incs: dict,
        graphs: Sequence[int],
        gathered: list[Tensor],
    ) -> None:
        """Fills a store of an empty batch, and its part of the batch's slices and increments."""
        if self._key is not None and self._columns.keys() - {"num_nodes"}:
            slices, incs = slices.setdefault(self._key, {}), incs.setdefault(self._key, {})
        values = pyg_data.attributes_in(store)
        for key, column in self._columns.items():
            if key == "num_nodes":
                pyg_data.set_node_counts(store, cast("list[int]", column.take(graphs, gathered)[0]))
                continue
            values[key], slices[key], incs[key] = column.take(graphs, gathered)
            if key in self._followed:
                values[f"{key}_batch"], values[f"{key}_ptr"] = (
                    _look_up(places, gathered) for places in self._followed[key]
                )
        if self._owners is not None:
            values["batch"], values["ptr"] = gathered[self._owners[0]], gathered[self._owners[1]]


def _look_up(places: object, gathered: list[Tensor]) -> object:
    """Returns the tensors at `places`, which may be nested in dicts and lists."""
    if isinstance(places, int):
        return gathered[places]
    return _torch.pytree.tree_map(gathered.__getitem__, places)
