"""Where each graph lies in the packed tensors, and where it goes in a batch.

All of it is sums of numbers that each graph has: its nodes, its edges, its increments. The host
works them out for every attribute at once, and sends them to the device in one copy.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int64]


class Choice(NamedTuple):
    """The B graphs of a batch. The rest has a row of B + 1 entries for each count; the last entry
    stands for an empty segment at the batch's end."""

    graphs: Integers
    sums: Integers  # over the graphs that come earlier in the batch
    starts: tuple[Tensor, ...]  # the same over the data set, on the device
    offsets: tuple[Tensor, ...]  # `sums`, on the device


class Counts:
    """Columns with a number for each graph. Attributes mostly share them, so each is kept once."""

    def __init__(self, graphs: int) -> None:
        self._totals = np.zeros((graphs + 1, 0), np.int64)  # a graph's row lies in one cache line
        self.zeros = self.add(np.zeros(graphs, np.int64))
        self.ones = self.add(np.ones(graphs, np.int64))

    def add(self, counts: Integers) -> int:
        """The column that holds `counts`."""
        totals = np.concatenate([[0], counts.cumsum()])
        for column, known in enumerate(self._totals.T):
            if known[-1] == totals[-1] and np.array_equal(known, totals):
                return column
        self._totals = np.ascontiguousarray(np.column_stack([self._totals, totals]))
        return self._totals.shape[1] - 1

    def largest(self, column: int) -> int:
        return int(np.diff(self._totals[:, column]).max())

    def choose(self, graphs: Integers, device: torch.device) -> Choice:
        before, after = self._totals[:-1].take(graphs, 0), self._totals[1:].take(graphs, 0)

        columns = before.shape[1]
        # Torch reuses pinned memory only when the copies from it are done.
        shape, pinned = (2 * columns, len(graphs) + 1), device.type == "cuda"
        staged = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=pinned)
        table = staged.numpy()
        table.fill(0)
        table[:columns, :-1] = before.T
        (after - before).T.cumsum(1, out=table[columns:, 1:])
        rows = staged.to(device, non_blocking=True).unbind()
        return Choice(graphs, table[columns:], rows[:columns], rows[columns:])
