"""A data set that PyG has collated once, from which any batch can be gathered."""

import math
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Dataset
from torch_geometric.data.data import BaseData
from tqdm import tqdm

from fused_ops._library import check_gpu
from fused_ops._pyg import data as pyg_data
from fused_ops._pyg.data import attributes_in, key_of
from fused_ops.pyg.loader.collation import collate
from fused_ops.pyg.loader.columns import Column, Unpackable
from fused_ops.pyg.loader.datasets import has_transform, without_caching
from fused_ops.pyg.loader.gatherer import Gatherer, Recipes
from fused_ops.pyg.loader.stores import PackedStore
from fused_ops.pyg.loader.tensors import Tensors

_CHUNK = 256  # graphs that PyG collates at a time
_QUIET_SECONDS = 1.5  # before the progress bar shows
_MOST_TRANSFORMED = 1 << 30  # bytes: a transform may be there because its results are too large
# A tensor of this many bytes reaches a GPU sooner from pinned memory. A script that keeps all its
# batches would lock as much memory as the data has, so that is only for data up to a limit.
_WORTH_PINNING, _MOST_PINNED = 1 << 16, 1 << 30
_DEVICE_SHARE = 0.5  # of the GPU's free memory; the rest is left for training


def read_indices(indices: Iterable[int]) -> "array[int]":
    graphs = array("q", indices)
    if not graphs:
        raise ValueError("batch_sampler gave an empty batch")
    return graphs


class Pack:
    """Batches are for `target`, and are gathered there if it can run our operators. The values
    are kept at `home`, which is the host if they would crowd the GPU."""

    def __init__(
        self, dataset: Dataset, follow: set[str], exclude: set[str], device: torch.device | None
    ) -> None:
        self._length = len(dataset)
        if not self._length:
            raise Unpackable("the data set is empty", "")
        self._stores: list[PackedStore] = []
        self._bytes, limit = 0, _MOST_TRANSFORMED if has_transform(dataset) else math.inf
        for graphs in _chunks(without_caching(dataset)):
            _require_alike(graphs, exclude)
            try:
                collated = collate(graphs, None, exclude)
            except ValueError as error:
                raise Unpackable(str(error)) from error
            if not self._stores:
                self._stores = [PackedStore(store, follow, exclude) for store in graphs[0].stores]
                self._new_batch = pyg_data.batch_maker(graphs[0])
            for place, store in enumerate(self._stores):
                store.add(graphs, collated, place)
            self._bytes += sum(column.parts[-1].nbytes for column in self._tensors())
            if self._bytes > limit:
                remedy = "If the transformed graphs fit in memory, pass list(dataset)"
                raise Unpackable("the results of its transform take more than 1 GiB", remedy)
        self._settle(device)

    def _leaves(self) -> list[Column]:
        return [leaf for store in self._stores for leaf in store.leaves()]

    def _tensors(self) -> list[Tensors]:
        return [leaf for leaf in self._leaves() if isinstance(leaf, Tensors)]

    def _settle(self, device: torch.device | None) -> None:
        """Moves the values to where they stay."""
        found = {column.device for column in self._tensors()} if device is None else {device}
        if len(found) > 1:
            raise Unpackable("the attributes are on several devices", "Give the loader a device")
        host = torch.device("cpu")
        self.target = found.pop() if found else host
        has_kernels = self.target.type == "cuda" and not check_gpu(self.target.index)
        self._gathers_on = self.target if has_kernels else host
        self._moves = self._gathers_on != self.target or (
            device is not None and any(leaf.needs_moving for leaf in self._leaves())
        )

        spills = has_kernels and self._bytes > _DEVICE_SHARE * _free_bytes(self.target)
        self.home = host if spills else self._gathers_on
        recipes = Recipes(self._length)

        def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            if self._gathers_on == host:
                return _on_huge_pages(shape, dtype)
            return torch.empty(shape, dtype=dtype, device=self.home, pin_memory=spills)

        for store in self._stores:
            store.finish(recipes, allocate)
        self._gather = Gatherer(recipes, self._gathers_on)
        if self._gathers_on != host:  # batches may be made on other streams
            torch.cuda.current_stream(self.target).synchronize()

    def __len__(self) -> int:
        return self._length

    def batch(self, graphs: "array[int]") -> Batch:
        # A script that uses a GPU is about to move the batch there.
        pins = self._bytes <= _MOST_PINNED and torch.cuda.is_initialized()
        gathered = self._gather(graphs, _WORTH_PINNING if pins else None)
        batch = self._new_batch()
        slices: dict[Hashable, object] = {}
        incs: dict[Hashable, object] = {}
        for store, packed in zip(batch.stores, self._stores, strict=True):
            packed.fill(store, slices, incs, graphs, gathered)
        pyg_data.set_parts(batch, len(graphs), slices, incs)
        if self._moves:
            return batch.to(self.target, non_blocking=self.target.type == "cuda")
        return batch


def _chunks(dataset: Dataset) -> Iterator[list[BaseData]]:
    """Runs of graphs, each followed by the first graph; see `Chunk`."""
    count, first = len(dataset), dataset[0]
    # With `disable=None` it shows only on a terminal.
    with tqdm(
        None, "Packing", count, unit=" graphs", delay=_QUIET_SECONDS, disable=None
    ) as progress:
        for begin in range(0, count, _CHUNK):
            graphs = [dataset[place] for place in range(begin, min(begin + _CHUNK, count))]
            yield [*graphs, first]
            progress.update(len(graphs))


def _require_alike(graphs: list[BaseData], exclude: set[str]) -> None:
    """Requires that all graphs have the same class, stores and keys.

    PyG takes a batch's class, stores and keys from whichever graph comes first.
    """
    first = graphs[-1]
    for kind in dict.fromkeys(map(type, graphs)):
        if not issubclass(kind, BaseData):
            raise Unpackable(
                f"the data set holds items of type {kind.__name__}, not graphs",
                "Put all the parts of an item in one Data",
            )
        if kind is not type(first):
            raise Unpackable(
                f"the graphs vary in class: {type(first).__name__} and {kind.__name__}",
                "Give them one class",
            )

    def keys(graph: BaseData) -> list[str]:
        found = [
            (key_of(store), key) for store in graph.stores for key in store if key not in exclude
        ]
        return [repr(key) if store is None else f"{key!r} of {store!r}" for store, key in found]

    def outline(graph: BaseData) -> list[tuple[Hashable, bool]]:
        return [
            (key_of(store), getattr(store, "can_infer_num_nodes", False)) for store in graph.stores
        ]

    # Excluded keys may differ, so this is only a quick way to the few graphs worth a look.
    unlike = {
        tuple([(key_of(store), *attributes_in(store)) for store in graph.stores]): graph
        for graph in graphs
    }
    for graph in unlike.values():
        if odd := {*keys(graph)} ^ {*keys(first)}:
            raise Unpackable(f"attribute {min(odd)} is missing from some graphs")
        if keys(graph) != keys(first):
            raise Unpackable(
                "the graphs vary in the order of their attributes", "Set them in one order"
            )
        if outline(graph) != outline(first):
            raise Unpackable(
                "the graphs vary in their types of nodes and edges",
                "Give every graph all the types",
            )


def _on_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a copy on huge pages.

    NumPy asks the system for them, and torch does not. Without them, the larger the data set, the
    longer it takes to find each graph.
    """
    count = math.prod(shape)
    memory = torch.from_numpy(np.empty(max(count, 1) * dtype.itemsize, np.uint8))
    return memory.view(dtype)[:count].view(shape)


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
