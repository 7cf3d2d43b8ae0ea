"""PyG's own collation, with errors that name the attribute, and moving what it gives."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData
from torch_geometric.loader.dataloader import Collater

# What PyG and torch raise at graphs that do not fit together.
_MISFITS = AttributeError, LookupError, RuntimeError, TypeError, ValueError


class NamingCollater(Collater):
    def __call__(self, items: Sequence[object]) -> object:
        if isinstance(items[0], BaseData):
            return collate(items, self.follow_batch, self.exclude_keys)
        return super().__call__(items)


def collate(
    graphs: Sequence[BaseData], follow: Collection[str] | None, exclude: Collection[str] | None
) -> Batch:
    try:
        return Batch.from_data_list(graphs, follow, exclude)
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


def move(item: object, device: torch.device) -> object:
    """A batch on `device`, or a container of batches and tensors."""
    if isinstance(item, BaseData | Tensor):
        return item.to(device, non_blocking=device.type == "cuda")
    if isinstance(item, dict):
        return {key: move(it, device) for key, it in item.items()}
    if isinstance(item, list | tuple):
        rebuild = getattr(item, "_make", type(item))  # a named tuple has _make
        return rebuild(move(it, device) for it in item)
    return item
