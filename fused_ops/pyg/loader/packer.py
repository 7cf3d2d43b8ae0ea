"""Keeps a loader's pack equal to its data set."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Batch
from torch_geometric.loader.dataloader import Collater

from fused_ops.pyg.loader import datasets
from fused_ops.pyg.loader.collation import NamingCollater, collate, move
from fused_ops.pyg.loader.columns import Unpackable
from fused_ops.pyg.loader.pack import Pack, read_indices
from fused_ops.pyg.loader.payoff import Payoff
from fused_ops.pyg.loader.watch import Watch


class Obstacle(NamedTuple):
    reason: str
    remedy: str  # empty where packing could gain nothing


class Packer:
    def __init__(self) -> None:
        self.pack: Pack | None = None
        self.obstacle: Obstacle | None = None
        self._watch: Watch | None = None  # on the data that gave the pack or the obstacle
        self._payoff = Payoff()

    def refresh(self, loader: DataLoader, device: torch.device | None) -> bool:
        """Packs if anything has changed, and returns whether the coming epoch can use the pack."""
        if obstacle := _obstacle(loader):
            self.pack, self.obstacle, self._watch = None, obstacle, None
            return False
        if self._watch is not None and not self._payoff.begin_epoch():
            return False
        dataset, (follow, exclude) = loader.dataset, _keys(loader.collate_fn)
        settings = follow, exclude, device, torch.get_default_dtype()
        contents = datasets.contents_of(dataset, *settings)
        is_first = self._watch is None
        has_changed = self._watch is None or not self._watch.is_unchanged(contents)
        if has_changed:
            self.pack = self.obstacle = self._watch = None  # to make room
            watch = Watch(contents)
            try:
                self.pack = Pack(dataset, follow, exclude, device)
            except Unpackable as refusal:
                self.obstacle = Obstacle(refusal.reason, refusal.remedy)
            self._watch = watch
        if not is_first:
            # Packing that failed is not charged: the epoch that follows does not count its graphs.
            self._payoff.charge(len(self.pack or ()), packed=has_changed)
        return self.pack is not None

    def batches(
        self,
        loader: DataLoader,
        device: torch.device | None,
        drawn: Iterator[Iterable[int]],
        uses_pack: bool,
    ) -> Iterator[Batch]:
        pack, dataset = self.pack if uses_pack else None, loader.dataset
        follow, exclude = _keys(loader.collate_fn)

        def batch(indices: Iterable[int]) -> Batch:
            graphs = read_indices(indices)
            self._payoff.served += len(graphs)
            if pack is not None:
                return pack.batch(graphs)
            items = [dataset[place] for place in graphs]
            return move(collate(items, follow, exclude), device)

        return map(batch, drawn)


def _obstacle(loader: DataLoader) -> Obstacle | None:
    if loader.batch_sampler is None:
        return Obstacle("batch_size is None", "")
    if type(loader.collate_fn) not in (NamingCollater, Collater):
        return Obstacle("collate_fn was replaced", "Do its work on each batch, in the loop")
    if reason := datasets.obstacle(loader.dataset):
        remedy = "If the graphs are the same in every epoch and fit in memory, pass list(dataset)"
        return Obstacle(reason, remedy)
    return None


def _keys(collater: Collater) -> tuple[set[str], set[str]]:
    """Returns the keys to follow and those to exclude. As in PyG, they are the collater's."""
    return {*(collater.follow_batch or ())}, {*(collater.exclude_keys or ())}
