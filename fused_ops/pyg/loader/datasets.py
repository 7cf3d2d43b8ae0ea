"""Which data sets are known to give the same graph at every access, and what they are made of."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torch_geometric import transforms
from torch_geometric.data import Dataset, InMemoryDataset
from torch_geometric.data.data import BaseData
from torch_geometric.data.separate import separate
from torch_geometric.data.storage import recursive_apply

from fused_ops._pyg.data import cache_of, shallow_copy, whole_of

# These depend only on the graph and on their own attributes, and write to neither.
_PURE_NAMES = (
    *("AddSelfLoops", "AddRemainingSelfLoops", "RemoveSelfLoops", "ToUndirected", "TwoHop"),
    *("RemoveDuplicatedEdges", "RemoveIsolatedNodes", "VirtualNode", "FaceToEdge", "Constant"),
    *("OneHotDegree", "LocalDegreeProfile", "TargetIndegree", "GCNNorm", "AddRandomWalkPE"),
    *("NormalizeFeatures", "Center", "NormalizeScale", "Distance", "Cartesian", "LocalCartesian"),
    *("Polar", "Spherical"),
)
# Older releases of PyG lack some of them.
PURE_TRANSFORMS = frozenset(kind for name, kind in vars(transforms).items() if name in _PURE_NAMES)


def obstacle(dataset: object) -> str | None:
    """Says why `dataset` might give another graph at the next access, if it might."""
    name = type(dataset).__name__
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return f"{name} is a stream, or has no length"
    if isinstance(dataset, Dataset) and not _is_pure(dataset.transform):
        return f"{name} has a transform, which runs at every access and may be random"
    if isinstance(dataset, Dataset) and not isinstance(dataset, InMemoryDataset):
        return f"{name} is not an InMemoryDataset, so it may be on disk or make its graphs anew"

    known = list, tuple, InMemoryDataset, Subset, ConcatDataset
    base = next((kind for kind in known if isinstance(dataset, kind)), None)
    if method := _own_access(dataset, base):
        return f"{name} has its own {method}, which may give another graph at every access"
    if not base:
        return f"{name} cannot be indexed"
    return next(filter(None, map(obstacle, _parts(dataset))), None)


def _own_access(dataset: object, base: type | None) -> str | None:
    """Returns a method by which it gives graphs in another way than `base` does."""
    for method in ("__getitem__", "__getitems__", "get"):
        own = getattr(type(dataset), method, None) is not getattr(base, method, None)
        if own or method in getattr(dataset, "__dict__", ()):
            return method
    return None


def _is_pure(transform: object) -> bool:
    if type(transform) is transforms.Compose:
        return all(map(_is_pure, vars(transform)["transforms"]))
    return transform is None or type(transform) in PURE_TRANSFORMS


def _parts(dataset: object) -> Sequence[object]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return dataset.datasets if isinstance(dataset, ConcatDataset) else []


def has_transform(dataset: object) -> bool:
    own = isinstance(dataset, Dataset) and dataset.transform is not None
    return own or any(map(has_transform, _parts(dataset)))


class Contents(NamedTuple):
    """What the graphs of a data set are made from."""

    objects: list[object]  # which count by identity, as does all that is in them
    settings: list[object]  # which count by value


def contents_of(dataset: Dataset, *settings: object) -> Contents:
    """Returns what an epoch reads from a data set that has no `obstacle`."""
    contents = Contents([], [*settings])
    _add_contents(contents, dataset, None)
    return contents


def _add_contents(contents: Contents, dataset: Dataset, chosen: Sequence[int] | None) -> None:
    """Adds the contents of the graphs at the `chosen` places, or of all."""
    objects, settings = contents
    if isinstance(dataset, Subset):
        _add_contents(contents, dataset.dataset, _pick(dataset.indices, chosen))
    elif isinstance(dataset, ConcatDataset):
        settings += chosen, [*dataset.cumulative_sizes]
        for part in dataset.datasets:
            settings.append(len(objects))
            _add_contents(contents, part, None)
    elif isinstance(dataset, InMemoryDataset):
        whole, cache = whole_of(dataset), cache_of(dataset)
        places = _pick(dataset.indices(), chosen)
        settings.append(places)
        objects += dataset.transform, dataset.slices, whole, *whole.stores
        objects += _pick(cache, places) if cache else [None] * len(places)
    else:
        objects += _pick(dataset, chosen)


def _pick(items: Sequence, places: Sequence[int] | None) -> list:
    """Returns a new list, of the items at `places` or of all."""
    items = items.tolist() if isinstance(items, torch.Tensor | np.ndarray) else items
    return [*items] if places is None else [items[place] for place in places]


def quick_reader(dataset: Dataset) -> Callable[[int], object] | None:
    """Returns `dataset[index]` as a function for one epoch, where we can do that faster.

    An InMemoryDataset spends longer on finding a graph than many a transform spends on it.
    """
    if isinstance(dataset, Subset) and not _own_access(dataset, Subset):
        inner, chosen = quick_reader(dataset.dataset), dataset.indices
        return inner and (lambda index: inner(chosen[index]))
    if not isinstance(dataset, InMemoryDataset) or _own_access(dataset, InMemoryDataset):
        return None
    places = dataset.indices()

    def read(index: int) -> object:
        cache = cache_of(dataset)
        if not cache or (cached := cache[places[index]]) is None:
            return dataset[index]
        graph = shallow_copy(cached)
        return graph if dataset.transform is None else dataset.transform(graph)

    return read


def without_caching(dataset: Dataset) -> Dataset:
    """Returns the same graphs, for reading once. They must not be written to."""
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
        self._indices, self._transform = dataset.indices(), dataset.transform
        self._whole, self._cache = whole_of(dataset), cache_of(dataset)
        # An entry of an array is much quicker to read than one of a tensor.
        self._slices = recursive_apply(dataset.slices, lambda slices: slices.cpu().numpy())

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> BaseData:
        place = self._indices[index]
        graph = self._cache[place] if self._cache else None
        if graph is None:
            graph = separate(type(self._whole), self._whole, place, self._slices, decrement=False)
        return graph if self._transform is None else self._transform(graph)
