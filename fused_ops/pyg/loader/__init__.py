"""A loader that collates a data set once, and then gathers each batch from that.

This module imports neither PyG nor NumPy; its siblings do, when the first loader is made.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import TYPE_CHECKING

import torch
from torch.utils import data

from fused_ops._library import require_pyg
from fused_ops.pyg.loader.epochs import Epoch, draw_indices

if TYPE_CHECKING:
    from torch_geometric.data import Batch, Dataset
    from torch_geometric.data.data import BaseData


class DataLoader(data.DataLoader):
    """`torch_geometric.loader.DataLoader`: the same batches, in the same order under one seed.

    The data set is packed when the loader is made, on `device` if one is given, and again at the
    start of an epoch if it has changed. Batches are on `device`. Packed data starts no workers.
    Data that cannot be packed is collated batch by batch; `why_not_packed` then has the reason,
    and is None otherwise.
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
        from fused_ops.pyg.loader.packer import Packer

        # Trainers make a loader again from the attributes that are named like these arguments.
        self.follow_batch, self.exclude_keys = follow_batch, exclude_keys
        # This fails now, not after packing, if there is no such device; and "cuda" gets its index.
        self.device = None if device is None else torch.empty(0, device=device).device
        kwargs["collate_fn"] = self._collater = NamingCollater(dataset, follow_batch, exclude_keys)
        super().__init__(dataset, batch_size, shuffle, **kwargs)  # type: ignore[arg-type]
        self._collater.device = None if self.pin_memory else self.device

        self.why_not_packed: str | None = None
        self._has_iterated = False
        self._packer = Packer()
        self._refresh()

    @property
    def packed_on(self) -> torch.device | None:
        """Returns where the pack is kept, if there is one."""
        return None if self._packer.pack is None else self._packer.pack.home

    def __iter__(self) -> "Iterator[Batch]":  # type: ignore[override]
        uses_pack = self._refresh()
        if self.why_not_packed is not None:
            return self._collated()
        resumed, self._has_iterated = self.persistent_workers and self._has_iterated, True
        batches = self._packer.batches(self, self.device, draw_indices(self, resumed), uses_pack)
        may_be_on_host = self.device is None or self.device.type == "cpu"
        if self.pin_memory and may_be_on_host and torch.accelerator.is_available():
            from fused_ops.pyg.loader.collation import pinned

            return Epoch(map(pinned, batches), self)
        return Epoch(batches, self)

    def __getstate__(self) -> dict[str, object]:
        """Leaves the pack out, so that a pickle holds the data once. A copy packs for itself."""
        return {name: value for name, value in vars(self).items() if name != "_packer"}

    def __setstate__(self, state: dict[str, object]) -> None:
        from fused_ops.pyg.loader.packer import Packer

        # Format 0.2 has no `_collater`.
        vars(self).update({"_collater": state["collate_fn"]} | state, _packer=Packer())

    def _refresh(self) -> bool:
        """Brings the pack up to date, and returns whether the coming epoch should use it."""
        uses_pack = self._packer.refresh(self, self.device)
        known, obstacle = self.why_not_packed, self._packer.obstacle
        self.why_not_packed = obstacle.reason if obstacle else None
        if obstacle and obstacle.remedy and obstacle.reason != known:
            warnings.warn(
                f"fused_ops.DataLoader cannot pack this data, so its batches take several times "
                f"as long: {obstacle.reason}. {obstacle.remedy}.",
                stacklevel=3,
            )
        return uses_pack

    def _collated(self) -> "Iterator[Batch]":
        """Returns an epoch that is collated batch by batch, as by torch's own loader."""
        from fused_ops.pyg.loader.datasets import quick_reader

        needs_torch = self.num_workers or self.pin_memory or self.batch_sampler is None
        items: Iterator[object]
        if read := None if needs_torch else quick_reader(self.dataset):

            def collated(indices: Iterable[int]) -> object:
                return self.collate_fn([*map(read, indices)])

            items = map(collated, draw_indices(self, resumed=False))
        else:
            with self._collater.for_its_owner():
                items = super().__iter__()
        return Epoch(map(self._collater.next_of, repeat(items), repeat(self.device)), self)
