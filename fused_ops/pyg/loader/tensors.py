"""The column of an attribute that PyG concatenates: tensors, or numbers."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor

from fused_ops.ops.gather_segments import INTEGERS, GatherSegments
from fused_ops.pyg.loader.columns import Allocate, Chunk, Column
from fused_ops.pyg.loader.counts import Choice, Counts
from fused_ops.pyg.loader.internals import is_dense

_TRAITS = "dtype", "ndim", "device", "layout", "requires_grad"


class Tensors(Column[Tensor]):
    """The graphs' values end to end, without their increments."""

    def __init__(self, chunk: Chunk[Tensor]) -> None:
        self.device: torch.device = chunk.collated.device
        self.parts: list[Tensor] = []
        self._sizes: list[Tensor] = []
        self._steps: list[Tensor] = []  # what each graph adds to the increments of later ones
        self._dim = 0
        if isinstance(first := chunk.values[0], Tensor):
            _require_plain(chunk, first)
            dim, *_ = chunk.cat_dims(str(chunk.key), [first])
            self._dim = (dim or 0) % chunk.collated.dim()
        # Of one graph's increment, and of the slice of the value to which it is added.
        self._step_shape: tuple[int, ...] = chunk.incs.shape[1:]
        self._slice_shape = [*chunk.collated.shape]
        self._slice_shape[self._dim] = 1

    def add(self, chunk: Chunk[Tensor]) -> None:
        chunk.require_one(
            "type", (kind.__name__ for kind in dict.fromkeys(map(type, chunk.values)))
        )
        if isinstance(chunk.values[0], Tensor):
            for trait in _TRAITS:
                chunk.require_one(trait, map(operator.attrgetter(trait), chunk.values))
            chunk.require_one("__cat_dim__", chunk.cat_dims(str(chunk.key), chunk.values))

        slices, incs = chunk.slices.cpu()[:-1], chunk.incs.cpu()
        if incs.dtype != torch.int64:
            raise chunk.refuse(f"has increments of {incs.dtype}, not of int64")
        undo = None
        if self._step_shape or incs.any():
            self._require_undoable(chunk, incs)
            undo = -self._spread(incs) if self._step_shape else -incs
        collated, size = chunk.collated.cpu(), int(slices[-1])
        self.parts.append(GatherSegments(collated, self._dim, slices, slices, undo, size).run())
        self._sizes.append(slices.diff())
        self._steps.append(incs.diff(dim=0))

    def _require_undoable(self, chunk: Chunk[Tensor], incs: Tensor) -> None:
        if getattr(chunk.values[0], "dtype", chunk.collated.dtype) not in INTEGERS:
            raise chunk.refuse("is incremented, but does not hold integers")
        pairs = zip(self._step_shape[::-1], self._slice_shape[::-1], strict=False)
        if incs.dim() > chunk.collated.dim() + 1 or any(a not in (1, b) for a, b in pairs):
            raise chunk.refuse("has increments that vary along its __cat_dim__")
        # PyG adds nothing to a batch whose increments come to zero.
        if not self._step_shape and (incs.diff() < 0).any():
            raise chunk.refuse("has a negative increment")

    def _spread(self, incs: Tensor) -> Tensor:
        """[graphs, *step shape] as [graphs, elements of a slice]."""
        ones = [1] * (len(self._slice_shape) - len(self._step_shape))
        spread = incs.reshape(len(incs), *ones, *self._step_shape).expand(-1, *self._slice_shape)
        return spread.flatten(1)

    def finish(self, counts: Counts, allocate: Allocate) -> None:
        sizes, steps = torch.cat(self._sizes), torch.cat(self._steps)
        self._sizes, self._steps = [], []
        self._size_column = counts.add(sizes.numpy())
        self._step_columns = [counts.add(it) for it in steps.reshape(len(steps), -1).numpy().T]
        self._adds = bool(steps.any())
        self._spread_columns: list[int] = []  # for each element of a slice, if steps are tensors
        if self._step_shape:
            columns = torch.tensor([self._step_columns], device="cpu")
            self._spread_columns = self._spread(columns)[0].tolist()

        shape = [*self._slice_shape]
        shape[self._dim] = end = int(sizes.sum())
        self._values = allocate(shape, self.parts[0].dtype)
        while self.parts:  # each is freed as it goes, so that there are never two copies
            part = self.parts.pop()
            end -= part.size(self._dim)
            self._values.narrow(self._dim, end, part.size(self._dim)).copy_(part)

    def take(self, choice: Choice) -> tuple[Tensor, Tensor, Tensor]:
        column, slices = self._size_column, choice.sums[self._size_column].copy()
        if self._step_shape:
            incs = choice.sums[self._step_columns, :-1].T.copy().reshape(-1, *self._step_shape)
            added = [choice.offsets[it] for it in self._spread_columns]
            increments = torch.stack(added, 1) if self._adds and added else None
        else:
            incs = choice.sums[self._step_columns[0], :-1].copy()
            increments = choice.offsets[self._step_columns[0]] if self._adds else None
        starts, offsets = choice.starts[column], choice.offsets[column]
        size = slices.item(-1)
        value = GatherSegments(self._values, self._dim, starts, offsets, increments, size).run()
        return value, torch.from_numpy(slices), torch.from_numpy(incs)

    def by_size(self, function: Callable[[int], Tensor]) -> Tensor:
        return function(self._size_column)


def _require_plain(chunk: Chunk[Tensor], tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        raise chunk.refuse(f"is of type {type(tensor).__name__}, which holds more than its values")
    if not is_dense(tensor):
        raise chunk.refuse("is not a dense tensor of plain numbers")
    if tensor.requires_grad:
        raise chunk.refuse("requires a gradient")
