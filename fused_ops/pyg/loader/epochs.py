"""One pass over a loader, which draws random numbers just when torch's own would."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

import torch
from torch.utils.data import DataLoader

Item = TypeVar("Item")


class Epoch(Iterator[Item]):
    """An iterator that has a length, as those of torch's loaders do."""

    def __init__(self, items: Iterator[Item], loader: Sized) -> None:
        self._items, self._loader = items, loader

    def __next__(self) -> Item:
        return next(self._items)

    def __len__(self) -> int:
        return len(self._loader)


def draw_indices(loader: DataLoader, resumed: bool) -> Iterator[Iterable[int]]:
    """Returns the indices of each batch.

    `resumed` says that persistent workers would have their seeds.
    """
    assert loader.batch_sampler is not None
    if not resumed:
        batches = iter(loader.batch_sampler)
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)  # the workers' seed
    if not loader.num_workers:
        return batches
    # For workers, torch starts the sampler afresh and keeps it some batches ahead of the loop.
    batches = iter(loader.batch_sampler)
    lead = loader.num_workers * (loader.prefetch_factor or 1)
    return _ahead(deque(itertools.islice(batches, lead)), batches)


def _ahead(drawn: deque[Item], rest: Iterator[Item]) -> Iterator[Item]:
    while drawn:
        drawn.extend(itertools.islice(rest, 1))
        yield drawn.popleft()
