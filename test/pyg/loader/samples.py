"""Data sets and assertions that the loader's tests share."""

import numpy as np
import pytest
import torch
import torch_geometric.loader
from samples import random_edges
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.data.data import BaseData

from fused_ops.pyg.loader import DataLoader


def molecule(number):
    nodes = 2 + number % 5
    edges = random_edges(nodes, nodes, number % 7)
    return Data(x=torch.randn(nodes, 3), edge_index=edges, y=torch.tensor([number]))


def molecules(count):
    return [molecule(index) for index in range(count)]


class InMemory(InMemoryDataset):
    def __init__(self, graphs, transform=None):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(graphs)


class Fetched(list):
    """It has its own `__getitem__`, so it is collated batch by batch."""

    def __getitem__(self, index):
        return super().__getitem__(index)


def unpacked(dataset, *arguments, **options):
    with pytest.warns(UserWarning, match="cannot pack this data"):
        return DataLoader(dataset, *arguments, **options)


def packed(dataset, **options):
    loader = DataLoader(dataset, **options)
    assert loader.why_not_packed is None
    return loader


def stock(loader):
    """PyG's loader, on the same data set and sampler."""
    options = {"follow_batch": loader.follow_batch, "exclude_keys": loader.exclude_keys}
    if loader.batch_size is None or isinstance(loader.dataset, torch.utils.data.IterableDataset):
        options["batch_size"] = loader.batch_size
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset) and loader.batch_sampler:
        options |= {"batch_sampler": loader.batch_sampler, "batch_size": 1}
    return torch_geometric.loader.DataLoader(loader.dataset, **options)


def both_ways(graphs, **options):
    """A loader that packs the graphs, and one that does not."""
    return packed(graphs, **options), unpacked(Fetched(graphs), **options)


def assert_same(ours, theirs, where="batch"):
    """Types, order, dtypes, devices and values, down to what PyG keeps privately."""
    assert type(ours) is type(theirs), where
    if isinstance(theirs, BaseData):
        for mine, other in zip(ours.stores, theirs.stores, strict=True):
            assert mine._parent() is ours
            state = [
                dict(sorted(vars(store).items())) | {"_parent": None} for store in (mine, other)
            ]
            assert_same(*state, where)
    elif isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=0, msg=lambda message: f"{where}: {message}"
        )
        assert ours.requires_grad == theirs.requires_grad, where
    elif isinstance(theirs, dict):
        assert [*ours] == [*theirs], where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), where
        for place, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{place}]")
    else:
        assert np.array_equal(ours, theirs), where


def assert_same_epoch(loader, *others):
    for other in others:
        assert_same_epoch(other)
    epochs = []
    for source in (loader, stock(loader)):
        torch.manual_seed(1)
        epochs.append(list(source))
    ours, theirs = epochs
    assert theirs
    assert_same(ours, [batch.to(loader.device) for batch in theirs] if loader.device else theirs)
