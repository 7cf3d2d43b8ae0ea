"""A data set that PyG has collated once, from which any batch can be gathered."""

import copy
import functools
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, Dataset, HeteroData
from torch_geometric.data.data import BaseData
from tqdm import tqdm

from fused_ops._library import check_gpu
from fused_ops._torch import dispatcher
from fused_ops.pyg.loader.collation import collate
from fused_ops.pyg.loader.columns import Unpackable
from fused_ops.pyg.loader.counts import Counts
from fused_ops.pyg.loader.datasets import without_caching
from fused_ops.pyg.loader.stores import Owners, PackedStore
from fused_ops.pyg.loader.tensors import Tensors

_CHUNK = 256  # graphs that PyG collates at a time
_QUIET_SECONDS = 1.5  # before the progress bar shows
_DEVICE_SHARE = 0.5  # of the GPU's free memory; the rest is left for training


def pack(
    dataset: Dataset,
    follow: Collection[str] | None,
    exclude: Collection[str] | None,
    device: torch.device | None,
) -> "Pack | str":
    """The packed data set, or the reason why packing could change a batch."""
    try:
        return Pack(dataset, {*(follow or ())}, {*(exclude or ())}, device)
    except Unpackable as reason:
        return str(reason)


class Pack:
    """Batches are for `target`, and are gathered there if it can run our operators. The values
    are kept at `home`, which is the host if they would crowd the GPU."""

    def __init__(
        self, dataset: Dataset, follow: set[str], exclude: set[str], device: torch.device | None
    ) -> None:
        self._length = len(dataset)
        if not self._length:
            raise Unpackable("the data set is empty")
        self._stores: list[PackedStore] = []
        for graphs in _chunks(without_caching(dataset)):
            _require_alike(graphs, exclude)
            try:
                collated = collate(graphs, None, exclude)
            except ValueError as error:
                raise Unpackable(error) from error
            if not self._stores:
                self._stores = [PackedStore(it, follow, exclude) for it in graphs[0].stores]
                self._new_batch = _batch_maker(graphs[0])
            for place, store in enumerate(self._stores):
                store.add(graphs, collated, place)
        self._settle(device)

    def _settle(self, device: torch.device | None) -> None:
        """Moves the values to where they stay."""
        leaves = [leaf for store in self._stores for leaf in store.leaves()]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensors)]
        found = {it.device for it in tensors} if device is None else {device}
        if len(found) > 1:
            raise Unpackable("the attributes are on several devices, and no device was given")
        host = torch.device("cpu")
        self.target = found.pop() if found else host
        has_kernels = self.target.type == "cuda" and not check_gpu(self.target.index)
        self._gathers_on = self.target if has_kernels else host
        self._moves = self._gathers_on != self.target or (
            device is not None and any(leaf.needs_moving for leaf in leaves)
        )

        size = sum(part.nbytes for it in tensors for part in it.parts)
        spills = self._gathers_on != host and size > _DEVICE_SHARE * _free_bytes(self.target)
        self.home = host if spills else self._gathers_on
        self._counts = Counts(self._length)
        owners = Owners(self._counts, self._gathers_on)

        def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            if self._gathers_on == host:
                return _on_huge_pages(shape, dtype)
            return torch.empty(shape, dtype=dtype, device=self.home, pin_memory=spills)

        for store in self._stores:
            store.finish(self._counts, allocate, owners)
        if self._gathers_on != host:  # batches may be made on other streams
            torch.cuda.current_stream(self.target).synchronize()

    def __len__(self) -> int:
        return self._length

    def batch(self, indices: Iterable[int]) -> Batch:
        choice = self._counts.choose(indices, self._gathers_on)
        batch = self._new_batch()
        slices: dict[Hashable, object] = {}
        incs: dict[Hashable, object] = {}
        with dispatcher.without_autograd():  # nothing that is packed requires a gradient
            for store, packed in zip(batch.stores, self._stores, strict=True):
                packed.fill(store, slices, incs, choice)
        batch._num_graphs, batch._slice_dict, batch._inc_dict = len(choice.graphs), slices, incs
        if self._moves:
            return batch.to(self.target, non_blocking=self.target.type == "cuda")
        return batch


def _chunks(dataset: Dataset) -> Iterator[list[BaseData]]:
    """Runs of graphs, each followed by the first graph; see `Chunk`."""
    count, first = len(dataset), dataset[0]
    with tqdm(total=count, desc="Packing", unit=" graphs", delay=_QUIET_SECONDS) as progress:
        for begin in range(0, count, _CHUNK):
            graphs = [dataset[it] for it in range(begin, min(begin + _CHUNK, count))]
            yield [*graphs, first]
            progress.update(len(graphs))


def _require_alike(graphs: list[BaseData], exclude: set[str]) -> None:
    """PyG takes a batch's class, stores and keys from whichever graph comes first."""
    first = graphs[-1]
    for kind in dict.fromkeys(map(type, graphs)):
        if not issubclass(kind, BaseData):
            raise Unpackable(f"the data set holds items of type {kind.__name__}, not graphs")
        if kind is not type(first):
            raise Unpackable(
                f"the graphs vary in class: {type(first).__name__} and {kind.__name__}"
            )

    def keys(graph: BaseData) -> list[str]:
        found = [(it._key, key) for it in graph.stores for key in it if key not in exclude]
        return [repr(key) if store is None else f"{key!r} of {store!r}" for store, key in found]

    def outline(graph: BaseData) -> list[tuple[Hashable, bool]]:
        return [(it._key, getattr(it, "can_infer_num_nodes", False)) for it in graph.stores]

    # Excluded keys may differ, so this is only a quick way to the few graphs worth a look.
    unlike = {tuple([(it._key, *it) for it in graph.stores]): graph for graph in graphs}
    for graph in unlike.values():
        if odd := {*keys(graph)} ^ {*keys(first)}:
            raise Unpackable(f"attribute {min(odd)} is missing from some graphs")
        if keys(graph) != keys(first):
            raise Unpackable("the graphs vary in the order of their attributes")
        if outline(graph) != outline(first):
            raise Unpackable("the graphs vary in their types of nodes and edges")


def _batch_maker(graph: BaseData) -> "functools.partial[Batch]":
    """Makes empty batches. PyG's way takes longer than all the rest of a batch, so it is kept for
    classes whose own constructor may make things that two batches must not share."""
    blank = _empty_batch(type(graph), graph)
    if type(graph).__init__ in (Data.__init__, HeteroData.__init__):
        return functools.partial(copy.copy, blank)
    return functools.partial(_empty_batch, type(graph), blank)


def _empty_batch(kind: type[BaseData], like: BaseData) -> Batch:
    batch = Batch(_base_cls=kind)
    batch.stores_as(like)
    return batch


def _on_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """NumPy asks the system for them, and torch does not. Without them, the larger the data set,
    the longer it takes to find each graph."""
    count = math.prod(shape)
    memory = torch.from_numpy(np.empty(max(count, 1) * dtype.itemsize, np.uint8))
    return memory.view(dtype)[:count].view(shape)


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
