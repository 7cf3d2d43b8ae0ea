"""The column of an attribute that PyG concatenates: tensors, or numbers."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fused_ops._pyg.data import is_dense
from fused_ops.ops.gather_segments import INTEGERS, GatherSegments
from fused_ops.pyg.loader.columns import Allocate, Chunk, Column
from fused_ops.pyg.loader.gatherer import Recipes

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
        """Reshapes [graphs, *step shape] to [graphs, elements of a slice]."""
        ones = [1] * (len(self._slice_shape) - len(self._step_shape))
        spread = incs.reshape(len(incs), *ones, *self._step_shape).expand(-1, *self._slice_shape)
        return spread.flatten(1)

    def finish(self, recipes: Recipes, allocate: Allocate) -> None:
        sizes, steps = torch.cat(self._sizes), torch.cat(self._steps)
        self._sizes, self._steps = [], []
        self._size_column = recipes.column_of(sizes.numpy())
        step_columns = [*map(recipes.column_of, steps.reshape(len(steps), -1).numpy().T)]
        added = step_columns if steps.any() else []
        if added and self._step_shape:  # a column for each element of a slice
            added = self._spread(torch.tensor([added], device="cpu"))[0].tolist()

        shape = [*self._slice_shape]
        shape[self._dim] = end = int(sizes.sum())
        values = allocate(shape, self.parts[0].dtype)
        while self.parts:  # each is freed as it goes, so that there are never two copies
            part = self.parts.pop()
            end -= part.size(self._dim)
            values.narrow(self._dim, end, part.size(self._dim)).copy_(part)
        self._values = recipes.values(values, self._size_column, self._dim, added)
        self._slices = recipes.slices(self._size_column)
        self._incs = recipes.increments(step_columns)

    def take(self, graphs: Sequence[int], gathered: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        incs = gathered[self._incs]
        if self._step_shape:
            incs = incs.view(len(graphs), *self._step_shape)
        return gathered[self._values], gathered[self._slices], incs

    def by_size(self, function: Callable[[int], int]) -> int:
        return function(self._size_column)


def _require_plain(chunk: Chunk[Tensor], tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        raise chunk.refuse(f"is of type {type(tensor).__name__}, which holds more than its values")
    if not is_dense(tensor):
        raise chunk.refuse("is not a dense tensor of plain numbers")
    if tensor.requires_grad:
        raise chunk.refuse("requires a gradient")
