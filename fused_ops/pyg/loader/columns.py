"""One attribute of every graph in a data set.

A column is filled from what PyG makes of one chunk of graphs after another. It checks that PyG
would treat any other choice of graphs alike, and can then give what PyG would make of that choice.
"""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from fused_ops.pyg.loader.gatherer import Recipes

Value = TypeVar("Value")  # of an attribute; PyG's slices and increments nest as it does
Allocate = Callable[[Sequence[int], torch.dtype], Tensor]


class Unpackable(Exception):
    """Ends the packing of data whose batches could then differ from PyG's."""

    def __init__(
        self, reason: str, remedy: str = "Change that in the graphs, or use exclude_keys"
    ) -> None:
        super().__init__(reason)
        self.reason, self.remedy = reason, remedy


@dataclasses.dataclass
class Chunk(Generic[Value]):
    """An attribute of some graphs, and what PyG made of it.

    The data set's first graph is repeated at the end. That ties the types and shapes of all chunks
    together, and makes PyG reveal the increment of the graph before it.
    """

    name: str  # for messages
    key: Hashable
    cat_dims: Callable[[str, Sequence[object]], Iterable[int | None]]
    values: list[Value]
    collated: Value
    slices: Value
    incs: Value

    def refuse(self, problem: str) -> Unpackable:
        return Unpackable(f"attribute {self.name} {problem}")

    def require_one(self, what: str, found: Iterable[Hashable]) -> None:
        first, *others = dict.fromkeys(found)
        if others:
            raise self.refuse(f"varies in {what}: {first} and {others[0]}")


class Column(abc.ABC, Generic[Value]):
    # Whether a batch's value may hold tensors that are not yet on the batch's device.
    needs_moving = False

    @abc.abstractmethod
    def add(self, chunk: Chunk[Value]) -> None: ...

    @abc.abstractmethod
    def finish(self, recipes: Recipes, allocate: Allocate) -> None: ...

    @abc.abstractmethod
    def take(self, graphs: Sequence[int], gathered: list[Tensor]) -> tuple[object, object, object]:
        """Returns the value, the slices and the increments."""

    @abc.abstractmethod
    def by_size(self, function: Callable[[int], int]) -> object:
        """Applies `function` to the sizes' column of `Recipes`, nested like the attribute."""

    def leaves(self) -> Iterable["Column"]:
        return [self]
