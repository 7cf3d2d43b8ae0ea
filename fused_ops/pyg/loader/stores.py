"""The attributes of one of PyG's stores: all of a `Data`, or one type of node or edge."""

import functools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage

from fused_ops.ops.gather_segments import GatherSegments
from fused_ops.pyg.loader import internals
from fused_ops.pyg.loader.columns import Allocate, Chunk, Column, Unpackable
from fused_ops.pyg.loader.containers import Objects, column_for
from fused_ops.pyg.loader.counts import Choice, Counts


class Owners:
    """Makes `batch` and `ptr`, which say what belongs to which graph, for a column of sizes."""

    def __init__(self, counts: Counts, device: torch.device) -> None:
        self._counts, self._device = counts, device
        self._zeros: dict[int, Tensor] = {}

    def prepare(self, column: int) -> Tensor:
        """Each graph's part of `batch` is a run of these zeros, plus its place in the batch."""
        largest = self._counts.largest(column)
        self._zeros[column] = torch.zeros(largest, dtype=torch.int64, device=self._device)
        return self._zeros[column]

    def batch(self, choice: Choice, column: int) -> Tensor:
        starts, places = choice.starts[self._counts.zeros], choice.offsets[self._counts.ones]
        offsets, size = choice.offsets[column], choice.sums.item(column, -1)
        return GatherSegments(self._zeros[column], 0, starts, offsets, places, size).run()

    def ptr(self, choice: Choice, column: int) -> Tensor:
        return choice.offsets[column].clone()


class PackedStore:
    def __init__(self, first: BaseStorage, follow: set[str], exclude: set[str]) -> None:
        self._key = internals.key_of(first)
        self._follow = follow
        # PyG drops `ptr`.
        self._attributes = [key for key in first if key not in exclude and key != "ptr"]
        self._columns: dict[str, Column] = {}
        self._nodes: list[Tensor] = []
        self._node_column: int | None = None

    def add(self, graphs: list[BaseData], collated: Batch, place: int) -> None:
        """Takes in store number `place` of a chunk."""
        stores, joined = [graph.stores[place] for graph in graphs], collated.stores[place]
        slices, incs = internals.parts_of(collated)
        has_stock_rules = internals.has_stock_rules(type(graphs[0]))
        if self._key is not None:
            slices, incs = slices.get(self._key, {}), incs.get(self._key, {})

        def cat_dims(key: str, values: Sequence[object]) -> list[int | None]:
            if has_stock_rules:  # by which it depends only on the key and the layout
                values = values[:1]
            triples = zip(graphs, values, stores, strict=False)
            return [graph.__cat_dim__(key, value, store) for graph, value, store in triples]

        rows = [*map(internals.attributes_in, stores)]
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

    def finish(self, counts: Counts, allocate: Allocate, owners: Owners) -> None:
        self._owners = owners
        for key, column in self._columns.items():
            column.finish(counts, allocate)
            if key in self._follow:
                column.by_size(owners.prepare)
        if self._nodes:
            self._node_column = counts.add(torch.cat(self._nodes).numpy())
            self._nodes = []
            owners.prepare(self._node_column)

    def fill(
        self,
        store: BaseStorage,
        slices: dict,
        incs: dict,
        choice: Choice,
    ) -> None:
        """Fills a store of an empty batch, and its part of the batch's slices and increments."""
        if self._key is not None and self._columns.keys() - {"num_nodes"}:
            slices, incs = slices.setdefault(self._key, {}), incs.setdefault(self._key, {})
        values, owners = internals.attributes_in(store), self._owners
        for key, column in self._columns.items():
            if key == "num_nodes":
                internals.set_node_counts(store, cast("list[int]", column.take(choice)[0]))
                continue
            values[key], slices[key], incs[key] = column.take(choice)
            if key in self._follow:
                values[f"{key}_batch"] = column.by_size(functools.partial(owners.batch, choice))
                values[f"{key}_ptr"] = column.by_size(functools.partial(owners.ptr, choice))
        if self._node_column is not None:
            values["batch"] = owners.batch(choice, self._node_column)
            values["ptr"] = owners.ptr(choice, self._node_column)
