"""Collating one batch, with errors that name the attribute, and moving what that gives.

Pickled loaders refer to `NamingCollater` here, so it must not move.
"""

import contextlib
import warnings
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.data import get_worker_info
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData
from torch_geometric.loader.dataloader import Collater

from fused_ops.pyg.loader.concatenation import concatenate

# What PyG and torch raise at graphs that do not fit together.
_MISFITS = AttributeError, LookupError, RuntimeError, TypeError, ValueError
_BORROWED = (
    "fused_ops.DataLoader was rebuilt as a plain loader, as by Accelerate's prepare, so its data "
    "is not packed and its batches take several times as long. With workers or pin_memory they "
    "also ignore `device`. Leave the loader out of prepare; for several processes, give it a "
    "DistributedSampler."
)


class NamingCollater(Collater):
    """Our loader's `collate_fn`.

    It is all of ours that is left when a library builds a plain loader from our loader's parts, as
    Accelerate does. It then moves the batches itself, and says that they are not packed.
    """

    device: torch.device | None = None  # for another loader's batches, unless it will pin them
    _is_with_owner = _has_warned = False

    def __call__(self, items: Sequence[object]) -> object:
        if self._is_with_owner:
            if isinstance(items[0], BaseData):
                return collate(items, self.follow_batch, self.exclude_keys)
            return super().__call__(items)
        worker = get_worker_info()
        if not self._has_warned and (worker is None or worker.id == 0):
            self._has_warned = True
            warnings.warn(_BORROWED, stacklevel=2)
        with self.for_its_owner():
            batch = self(items)
        return move(batch, None if worker else self.device)

    @contextlib.contextmanager
    def for_its_owner(self) -> Iterator[None]:
        """Workers that start in this context stay in it."""
        before, self._is_with_owner = self._is_with_owner, True
        try:
            yield
        finally:
            self._is_with_owner = before

    def next_of(self, items: Iterator[object], device: torch.device | None) -> object:
        """Returns the next of the owner's `items`, on `device`."""
        with self.for_its_owner():
            return move(next(items), device)


def collate(
    graphs: Sequence[BaseData], follow: Collection[str] | None, exclude: Collection[str] | None
) -> Batch:
    try:
        batch = concatenate(graphs, follow or (), exclude or ())
        return Batch.from_data_list(graphs, follow, exclude) if batch is None else batch
    except torch.OutOfMemoryError:
        raise
    except _MISFITS as error:
        raise ValueError(_blame(graphs, follow, exclude or (), error)) from error


def _blame(
    graphs: Sequence[BaseData],
    follow: Collection[str] | None,
    exclude: Collection[str],
    error: Exception,
) -> str:
    """Collates one attribute at a time, to find the first that fails."""
    keys = dict.fromkeys(key for store in graphs[0].stores for key in store if key not in exclude)
    for key in (None, *keys):
        try:
            Batch.from_data_list(graphs, follow, {*keys, *exclude} - {key})
        except _MISFITS as cause:
            if key is None:  # it fails with no attribute at all
                break
            detail = f"some graphs lack {cause}" if isinstance(cause, KeyError) else cause
            return f"attribute {key!r} cannot be collated: {detail}"
    return f"the graphs cannot be collated: {error}"


def move(item: object, device: torch.device | None) -> object:
    """Moves a batch, or a container of batches and tensors, to `device`."""
    if device is None:
        return item
    if isinstance(item, BaseData | Tensor):
        return item.to(device, non_blocking=device.type == "cuda")
    if isinstance(item, dict):
        return {key: move(value, device) for key, value in item.items()}
    if isinstance(item, list | tuple):
        rebuild = getattr(item, "_make", type(item))  # a named tuple has _make
        return rebuild(move(value, device) for value in item)
    return item


def pinned(batch: Batch) -> Batch:
    return batch.apply(
        lambda value: value.pin_memory() if getattr(value, "is_cpu", True) else value
    )
