"""The columns of attributes that PyG makes into lists and dicts."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor
from torch_geometric.data.data import BaseData
from torch_geometric.typing import SparseTensor, TensorFrame

from fused_ops.pyg.loader.columns import Allocate, Chunk, Column
from fused_ops.pyg.loader.gatherer import Recipes
from fused_ops.pyg.loader.tensors import Tensors

Entries = Mapping[Hashable, object]  # or a list, whose keys are its places
_IMMUTABLE = str, int, float, complex, np.number, np.bool_, type(None)
# A batch that began with one of these would be no list.
_JOINED = Tensor, int, float, SparseTensor, TensorFrame


def column_for(chunk: Chunk) -> Column:
    if isinstance(chunk.slices, dict | list):
        return Nested(chunk)
    return Tensors(chunk) if isinstance(chunk.collated, Tensor) else Objects()


class Nested(Column[Entries]):
    """A dict, or a list of tensors, which PyG collates entry by entry."""

    def __init__(self, chunk: Chunk[Entries]) -> None:
        self._is_dict = isinstance(chunk.slices, dict)
        self._columns = {at: column_for(entry) for at, entry in self._entries(chunk)}

    def _entries(self, chunk: Chunk[Entries]) -> Iterator[tuple[Hashable, Chunk]]:
        chunk.require_one("its entries", map(_outline, chunk.values))
        for at in chunk.slices if self._is_dict else range(len(chunk.slices)):
            name, key = f"{chunk.name}[{at!r}]", at if self._is_dict else chunk.key
            results = chunk.collated[at], chunk.slices[at], chunk.incs[at]
            yield (
                at,
                Chunk(name, key, chunk.cat_dims, [value[at] for value in chunk.values], *results),
            )

    def add(self, chunk: Chunk[Entries]) -> None:
        for at, entry in self._entries(chunk):
            self._columns[at].add(entry)

    def finish(self, recipes: Recipes, allocate: Allocate) -> None:
        for column in self._columns.values():
            column.finish(recipes, allocate)

    def take(self, graphs: Sequence[int], gathered: list[Tensor]) -> tuple[object, object, object]:
        taken = [column.take(graphs, gathered) for column in self._columns.values()]
        value, slices, incs = (self._nest([entry[place] for entry in taken]) for place in range(3))
        return value, slices, incs

    def by_size(self, function: Callable[[int], int]) -> object:
        return self._nest([column.by_size(function) for column in self._columns.values()])

    def leaves(self) -> list[Column]:
        return [leaf for column in self._columns.values() for leaf in column.leaves()]

    def _nest(self, entries: list[object]) -> object:
        return dict(zip(self._columns, entries, strict=True)) if self._is_dict else entries


class Objects(Column[object]):
    """Strings, arrays and all else that PyG only puts in a list. They are the data set's own until
    a batch copies them, so changes to them need no watching."""

    def __init__(self) -> None:
        self._values: list[object] = []

    def add(self, chunk: Chunk) -> None:
        chunk.require_one("its entries", map(_outline, chunk.values))
        if any(isinstance(value, _JOINED) for value in chunk.values):
            chunk.require_one("type", (type(value).__name__ for value in chunk.values))
            raise chunk.refuse(f"is of type {type(chunk.values[0]).__name__}")
        self.extend(chunk.values[:-1])

    def extend(self, values: list[object]) -> None:
        self.needs_moving |= not all(isinstance(value, _IMMUTABLE) for value in values)
        self._values += values

    def finish(self, recipes: Recipes, allocate: Allocate) -> None:
        self._ones, self._slices = recipes.ones, recipes.slices(recipes.ones)

    def take(
        self, graphs: Sequence[int], gathered: list[Tensor]
    ) -> tuple[list[object], Tensor, None]:
        values = [self._values[graph] for graph in graphs]
        copies = [*map(_unshared, values)] if self.needs_moving else values
        return copies, gathered[self._slices], None

    def by_size(self, function: Callable[[int], int]) -> int:
        return function(self._ones)


def _outline(value: object) -> str:
    """Returns the entries of a value that PyG would collate one by one."""
    if isinstance(value, Mapping):
        return f"keys {[*value]}"
    if isinstance(value, Sequence) and len(value) and isinstance(value[0], Tensor | SparseTensor):
        return f"a list of {len(value)}"
    return "none"


def _unshared(value: object) -> object:
    """Returns a copy of containers, arrays and tensors.

    Other objects may be huge or equal only to themselves, and are shared as PyG shares them.
    """
    if isinstance(value, _IMMUTABLE):
        return value
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_unshared, value))
    if type(value) is dict:
        return {key: _unshared(entry) for key, entry in value.items()}
    if isinstance(value, Tensor | BaseData):
        return value.clone()
    return copy.copy(value) if isinstance(value, np.ndarray | set | bytearray) else value
