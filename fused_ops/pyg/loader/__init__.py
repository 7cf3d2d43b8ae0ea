"""A loader that collates a data set once, and then makes each batch with a few gathers.

This module imports neither PyG nor NumPy; its siblings do, when the first loader is made.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch.utils import data

from fused_ops._library import require_pyg
from fused_ops.pyg.loader.epochs import Epoch, draw_indices

if TYPE_CHECKING:
    from torch_geometric.data import Batch, Dataset
    from torch_geometric.data.data import BaseData

    from fused_ops.pyg.loader.pack import Pack


class DataLoader(data.DataLoader):
    """`torch_geometric.loader.DataLoader`: the same batches, in the same order under one seed.

    The data set is packed into a snapshot when the loader is made, on `device` if one is given,
    and batches are on `device`. Packed data starts no workers. Data that cannot be packed goes
    through PyG's collation; `why_not_packed` then has the reason, and is None otherwise.
    """

    __module__ = "fused_ops"  # the name that pickles hold

    def __init__(
        self,
        dataset: "Dataset | Sequence[BaseData] | data.Dataset",
        batch_size: int | None = 1,
        shuffle: bool = False,
        follow_batch: Sequence[str] | None = None,
        exclude_keys: Sequence[str] | None = None,
        *,
        device: torch.device | str | int | None = None,
        **kwargs: object,
    ) -> None:
        require_pyg("for its DataLoader")
        from fused_ops.pyg.loader.collation import NamingCollater

        # Trainers make a loader again from the attributes that are named like these arguments.
        self.follow_batch, self.exclude_keys = follow_batch, exclude_keys
        # This fails now, not after packing, if there is no such device; and "cuda" gets its index.
        self.device = None if device is None else torch.empty(0, device=device).device
        kwargs["collate_fn"] = NamingCollater(dataset, follow_batch, exclude_keys)
        super().__init__(dataset, batch_size, shuffle, **kwargs)  # type: ignore[arg-type]

        self.why_not_packed: str | None = None
        self._pack: Pack | None = None
        self._has_iterated = False
        self._refresh()

    @property
    def packed_on(self) -> torch.device | None:
        """Where the snapshot is kept, if there is one."""
        return None if self._pack is None else self._pack.home

    def __iter__(self) -> "Iterator[Batch]":  # type: ignore[override]
        self._refresh()
        if self._pack is None:
            from fused_ops.pyg.loader.collation import move

            items, device = super().__iter__(), self.device
            if device is None:
                return items
            return Epoch((move(item, device) for item in items), self)

        resumed, self._has_iterated = self.persistent_workers and self._has_iterated, True
        batches = map(self._pack.batch, draw_indices(self, resumed))
        if self.pin_memory and self._pack.target.type == "cpu" and torch.accelerator.is_available():
            return Epoch((batch.pin_memory() for batch in batches), self)
        return Epoch(batches, self)

    def __getstate__(self) -> dict[str, object]:
        """A copy packs for itself at its first epoch, so that a pickle holds the data once."""
        return self.__dict__ | {"_pack": None}

    def _refresh(self) -> None:
        """Packs, unless that has failed or the snapshot still serves."""
        from fused_ops.pyg.loader.datasets import obstacle
        from fused_ops.pyg.loader.pack import pack

        if self.batch_sampler is None:
            self.why_not_packed = "batch_size is None"
        elif self.why_not_packed is None:
            self.why_not_packed = obstacle(self.dataset)  # a transform may have been set since

        if self.why_not_packed is not None:
            self._pack = None
        elif self._pack is None or len(self._pack) != len(self.dataset):  # type: ignore[arg-type]
            self._pack = None  # to make room
            outcome = pack(self.dataset, self.follow_batch, self.exclude_keys, self.device)
            if isinstance(outcome, str):
                self.why_not_packed = outcome
            else:
                self._pack = outcome
