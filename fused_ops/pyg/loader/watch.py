"""Notices any change to the graphs of a data set, in far less time than it takes to pack them.

Containers must still hold the very same objects, and tensors must still have the same digest. No
version counter is trusted, since NumPy and `.data` go round it.
"""

import gc
import operator
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping, MutableSequence
from itertools import chain

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage
from torch_geometric.transforms import BaseTransform

from fused_ops import _torch
from fused_ops._pyg.data import attributes_of, is_dense
from fused_ops.pyg.loader.datasets import Contents

_ops = torch.ops.fused_ops


class Watch:
    """All that a data set's batches depend on, as it was when the watch began.

    Other objects than containers and tensors are not looked into: a pack holds no copy of them.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._dicts: list[dict] = []
        self._others: list[Collection[object]] = []  # sequences, and views of other mappings
        tensors = self._walk(contents.objects)
        self._outline, self._entries = self._read_outline(), self._read_entries()

        self._floats = [each for each in tensors if each.is_floating_point() or each.is_complex()]
        self._on_host = _Digest([tensor for tensor in tensors if tensor.is_cpu])
        self._elsewhere = [tensor for tensor in tensors if not tensor.is_cpu]
        self._tensors = self._read_tensors()

    def is_unchanged(self, contents: Contents) -> bool:
        before = self._contents
        return (
            contents.settings == before.settings
            and _are_identical(contents.objects, before.objects)
            and self._read_outline() == self._outline
            and _are_identical(self._read_entries(), self._entries)
            and self._read_tensors() == self._tensors
        )

    def _walk(self, values: list[object]) -> list[Tensor]:
        """Collects the containers that can be reached from `values`, and returns the tensors."""
        tensors: list[Tensor] = []
        seen: dict[int, object] = {}
        while values:
            by_type: defaultdict[type, list] = defaultdict(list)
            for value in values:
                if id(value) not in seen:
                    by_type[type(seen.setdefault(id(value), value))].append(value)
            values = []
            for kind, group in by_type.items():
                if issubclass(kind, Tensor):
                    tensors += filter(is_dense, group)
                elif kind is Data:  # whose batches depend on nothing else
                    values += map(attributes_of, group)
                elif issubclass(kind, BaseData | BaseStorage | BaseTransform):
                    values += map(vars, group)
                elif kind is dict:
                    self._dicts += group
                    values += chain.from_iterable(map(dict.values, group))
                elif issubclass(kind, Mapping):
                    views = [mapping.values() for mapping in group]
                    self._others += group + views
                    values += chain.from_iterable(views)
                elif issubclass(kind, tuple | MutableSequence):
                    self._others += group
                    values += chain.from_iterable(group)
        return tensors

    def _read_outline(self) -> tuple[list[int], list[object]]:
        return [*map(len, chain(self._dicts, self._others))], [*chain.from_iterable(self._dicts)]

    def _read_entries(self) -> list[object]:
        """Returns what the dicts hold.

        The garbage collector lists the values of many dicts in half the time of any loop.
        """
        entries = gc.get_referents(*self._dicts)
        entries += chain.from_iterable(self._others)
        return entries

    def _read_tensors(self) -> list[object]:
        state: list[object] = [self._on_host(), _torch.any_requires_grad(self._floats)]
        groups = defaultdict(list)
        for tensor in self._elsewhere:
            state.append((tensor.device, tensor.dtype, tensor.shape))
            groups[tensor.device, tensor.dtype].append(tensor.detach().flatten())
        return state + [_Digest([torch.cat(group).cpu()])() for group in groups.values()]


def _are_identical(now: list[object], before: list[object]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


class _Digest:
    """Hashes the dtypes, shapes and values that some host tensors have at each call."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._watch = _ops.watch_tensors(tensors)
        weakref.finalize(self, _ops.end_watch, self._watch)

    def __call__(self) -> int:
        return _ops.digest_watched(self._watch)
