"""Makes all the tensors of a batch in one call of `gather_batch`; see csrc/gather_batch.cpp.

Where a graph lies in the pack, and where it goes in a batch, are sums of numbers that each graph
has: its nodes, its edges, its increments. Each list of such numbers is a column of one table.
"""

import enum
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fused_ops._torch import dispatcher

Integers = NDArray[np.int64]
_gather_batch = torch.ops.fused_ops.gather_batch.default


class _Kind(enum.IntEnum):
    VALUES, OWNERS, POINTERS, SLICES, INCREMENTS = range(5)


class Recipes:
    """Lists the tensors of a batch. Each method adds one, and returns its place in the results."""

    def __init__(self, graphs: int) -> None:
        self.totals = np.zeros((graphs + 1, 0), np.int64)  # a graph's row lies in one cache line
        self.sources: list[Tensor] = []
        self.rows: list[list[int]] = []
        self.ones = self.column_of(np.ones(graphs, np.int64))

    def column_of(self, counts: Integers) -> int:
        """Returns the column that holds `counts`. Attributes mostly share them."""
        totals = np.concatenate([[0], counts.cumsum()])
        for column, known in enumerate(self.totals.T):
            if known[-1] == totals[-1] and np.array_equal(known, totals):
                return column
        self.totals = np.ascontiguousarray(np.column_stack([self.totals, totals]))
        return self.totals.shape[1] - 1

    def values(self, source: Tensor, sizes: int, dim: int, increments: Sequence[int]) -> int:
        """Adds the graphs' parts of `source`, with no increment, one, or one for each element."""
        self.sources.append(source)
        return self._add(_Kind.VALUES, sizes, dim, increments)

    def owners(self, sizes: int) -> int:
        """Adds PyG's `batch`."""
        return self._add(_Kind.OWNERS, sizes)

    def pointers(self, sizes: int) -> int:
        """Adds PyG's `ptr`."""
        return self._add(_Kind.POINTERS, sizes)

    def slices(self, sizes: int) -> int:
        """Adds the same as `pointers`, on the host."""
        return self._add(_Kind.SLICES, sizes)

    def increments(self, steps: Sequence[int]) -> int:
        """Adds the increments on the host: `[graphs, len(steps)]`, or `[graphs]` for one step."""
        return self._add(_Kind.INCREMENTS, self.ones, 0, steps)

    def _add(self, kind: _Kind, sizes: int, dim: int = 0, increments: Sequence[int] = ()) -> int:
        self.rows.append([kind, sizes, dim, len(increments), *increments])
        return len(self.rows) - 1


class Gatherer:
    def __init__(self, recipes: Recipes, device: torch.device) -> None:
        flat = np.array([number for row in recipes.rows for number in row], np.int64)
        tables = map(torch.from_numpy, (recipes.totals, flat))
        self._arguments = torch.empty(0, device=device), recipes.sources, *tables

    def __call__(self, graphs: "array[int]", pinned_from: int | None) -> list[Tensor]:
        """Makes a batch's tensors.

        On the host, those of at least `pinned_from` bytes are pinned.
        """
        chosen = torch.frombuffer(graphs, dtype=torch.int64)
        with dispatcher.without_autograd():  # nothing that is packed requires a gradient
            return _gather_batch(*self._arguments, chosen, pinned_from)
