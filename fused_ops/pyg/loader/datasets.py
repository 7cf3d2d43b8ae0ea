"""Which data sets are known to give the same graph at every access, and reading them once."""

from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torch_geometric.data import Dataset, InMemoryDataset
from torch_geometric.data.data import BaseData
from torch_geometric.data.separate import separate
from torch_geometric.data.storage import recursive_apply


def obstacle(dataset: object) -> str | None:
    """Why a snapshot of `dataset` might differ from what it would give later, if it might."""
    name = type(dataset).__name__
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return f"{name} is a stream, or has no length"
    if isinstance(dataset, Dataset) and dataset.transform is not None:
        return f"{name} has a transform, which runs at every access and may be random"
    if isinstance(dataset, Dataset) and not isinstance(dataset, InMemoryDataset):
        return f"{name} is not an InMemoryDataset, so it may be on disk or make its graphs anew"

    known = list, tuple, InMemoryDataset, Subset, ConcatDataset
    base = next((it for it in known if isinstance(dataset, it)), None)
    for method in ("__getitem__", "__getitems__", "get"):
        if getattr(type(dataset), method, None) is not getattr(base, method, None):
            return f"{name} has its own {method}, which may give another graph at every access"
    if isinstance(dataset, Subset):
        return obstacle(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return next(filter(None, map(obstacle, dataset.datasets)), None)
    return None if base else f"{name} cannot be indexed"


def without_caching(dataset: Dataset) -> Dataset:
    """The same graphs, for reading once. They must not be written to."""
    if isinstance(dataset, InMemoryDataset) and dataset.len() > 1:
        return _Uncached(dataset)
    if isinstance(dataset, Subset):
        return Subset(without_caching(dataset.dataset), dataset.indices)
    if isinstance(dataset, ConcatDataset):
        return ConcatDataset(map(without_caching, dataset.datasets))
    return dataset


class _Uncached:
    """An InMemoryDataset keeps a copy of each graph that it gives. For small graphs, that doubles
    both the memory that it holds and the time that it takes."""

    def __init__(self, dataset: InMemoryDataset) -> None:
        self._indices, self._whole = dataset.indices(), dataset._data
        self._cached = getattr(dataset, "_data_list", None)
        # An entry of an array is much quicker to read than one of a tensor.
        self._slices = recursive_apply(dataset.slices, lambda it: it.cpu().numpy())

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> BaseData:
        at = self._indices[index]
        if self._cached and self._cached[at] is not None:
            return self._cached[at]
        return separate(type(self._whole), self._whole, at, self._slices, decrement=False)
