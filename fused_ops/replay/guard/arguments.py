"""Takes a call's arguments apart: into tensors, sizes, and a key that stands for all the rest."""

import copy
import types
from collections.abc import Callable, Collection, Iterator, MutableMapping
from typing import NoReturn, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fused_ops import _pyg, _torch
from fused_ops.graph import Graph
from fused_ops.replay.guard import trusted
from fused_ops.replay.observe.stop import Stop
from fused_ops.replay.trace import OUTSIDE, GraphBreak

Holder = MutableMapping[object, object] | list[object]  # a part of an argument that can change
Field = tuple[int, object]  # the number of a holder, and a key in it
_IN_THE_KEY = frozenset((type(None), bool, torch.dtype, torch.device))
_CHANGES_TYPES = "it changes the types of nodes or edges in a batch", OUTSIDE
_LONGEST = 256  # a longer list, such as a data set or a log, is treated as state


class Arguments:
    """The arguments of one call, taken apart.

    A batch is a `Data`, or an object of the user's that holds tensors and no model. Its attributes
    other than tensors and ints, such as a list of names, are its `extras`. Their values are guarded
    only if the call names them.
    """

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.args, self.kwargs = args, kwargs
        self.key: list[object] = []
        self.tensors: list[Tensor] = []
        self.sizes: list[int] = []  # each tensor's shape and each int, in order
        self.objects: list[object] = []  # known by identity alone, such as a model
        self.containers: list[object] = []  # lists, dicts and batches
        self.holders: list[Holder] = []
        self.extras: dict[Field, object] = {}
        self._seen: dict[int, int] = {}
        self.key += len(args), *kwargs
        for value in (*args, *kwargs.values()):
            self._read(value)

    def _read(self, value: object) -> None:
        kind, key = type(value), self.key
        if kind is int:
            self.sizes.append(cast("int", value))
            key.append(int)
        elif kind in _IN_THE_KEY:
            key.append(value)
        elif id(value) in self._seen:
            key += "again", self._seen[id(value)]
        elif kind is Tensor and _is_dense(cast("Tensor", value)):
            self._read_tensor(cast("Tensor", value))
        elif trusted.is_scalar(value):
            key += kind, repr(value)
        elif _is_tuple(value):
            key += kind, len(value := cast("tuple[object, ...]", value))
            for item in value:
                self._read(item)
        elif kind is Graph:
            key.append(kind)
            self._read(tuple(_torch.pytree.tree_leaves(value)))
        elif holders := _holders_of(value):
            self._seen[id(value)] = len(self._seen)
            self.containers.append(value)
            key += kind, *map(_pyg.key_of, _pyg.stores_of(value))
            for holder in holders:
                self._read_holder(holder, is_batch=holder is not value)
        else:
            self.objects.append(value)
            key += "object", id(value)

    def _read_tensor(self, tensor: Tensor) -> None:
        self._seen[id(tensor)] = len(self._seen)
        self.tensors.append(tensor)
        self.sizes += (shape := tensor.shape)
        self.key += tensor.dtype, len(shape), tensor.device, tensor.requires_grad
        self.key += tensor.is_contiguous(), *tensor.__dict__

    def _read_holder(self, holder: Holder, is_batch: bool) -> None:
        number = len(self.holders)
        self.holders.append(holder)
        for name, value in _items(holder, is_batch):
            self.key.append(name)
            if is_batch and _is_extra(name, value):
                self.key.append(type(value))
                self.extras[number, name] = value
            else:
                self._read(value)
        self.key.append(...)  # marks the end of this holder's entries


class Mirror:
    """A copy of the arguments as they were before a call, with stand-ins for tensors and ints."""

    def __init__(self, arguments: Arguments) -> None:
        """Takes the arguments apart. Do that before the call, which may change them."""
        self.arguments = arguments
        self.containers: list[object] = []  # the copies, in the order of the originals
        self._before = [copy.copy(holder) for holder in arguments.holders]
        self._holders: list[tuple[Holder, Holder, bool]] = []  # each copy, before and after
        self._made: dict[int, object] = {}

    def build(
        self,
        tensor: Callable[[Tensor], Tensor],
        integer: Callable[[int], object],
        readable: Collection[Field],
        kept: Collection[int],
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        """Returns the copy. Using an extra that is not in `readable` stops the dry run.

        The callbacks are called in the order of `Arguments.sizes`. Objects whose ids are in `kept`
        stand for themselves.
        """
        self._tensor, self._integer, self._readable, self._kept = tensor, integer, readable, kept
        args = tuple(map(self._mirror, self.arguments.args))
        kwargs = {name: self._mirror(value) for name, value in self.arguments.kwargs.items()}
        if len(self._holders) != len(self._before):
            raise GraphBreak(*_CHANGES_TYPES)
        return args, kwargs

    def updates(self) -> Iterator[tuple[Field, object]]:
        """Yields what has been written to the copy, with `DELETED` for a deleted entry."""
        for number, (before, after, is_batch) in enumerate(self._holders):
            old, new = dict(_items(before, is_batch)), dict(_items(after, is_batch))
            changed = [
                key for key in {**old, **new} if old.get(key, DELETED) is not new.get(key, DELETED)
            ]
            is_reordered = [key for key in old if key in new] != [key for key in new if key in old]
            if is_reordered or (changed and isinstance(after, list)):
                raise GraphBreak("it changes a list that it is given", "return a new one")
            yield from (((number, key), new.get(key, DELETED)) for key in changed)

    def _mirror(self, value: object) -> object:
        if type(value) is int:
            return self._integer(value)
        if id(value) in self._made:
            return self._made[id(value)]
        if _is_tuple(value):
            items = map(self._mirror, cast("tuple[object, ...]", value))
            return getattr(value, "_make", tuple)(items)
        if type(value) is Graph:
            return _torch.pytree.tree_map(self._mirror, value)
        if any(value is each for each in self.arguments.tensors):
            made: object = self._tensor(cast("Tensor", value))
        elif any(value is each for each in self.arguments.containers):
            made = self._mirror_container(value)
        else:
            return value
        return self._made.setdefault(id(value), value if id(value) in self._kept else made)

    def _mirror_container(self, value: object) -> object:
        if _pyg.stores_of(value) or isinstance(value, (list, dict)):
            made = copy.copy(value)
        else:
            made = type(value).__new__(type(value))
        self._made[id(value)] = value if id(value) in self._kept else made
        self.containers.append(self._made[id(value)])
        if stores := _pyg.stores_of(made):
            for own in vars(made).keys() - _pyg.DATA_LINKS:
                vars(made)[own] = Unreadable(own, vars(made)[own])
        for holder in _holders_in(made, stores):
            number, is_batch = len(self._holders), holder is not made
            if number == len(self._before):
                raise GraphBreak(*_CHANGES_TYPES)
            self._holders.append((holder, holder, is_batch))  # its place, before those inside it
            entries: dict[object, object] = {}
            for name, item in _items(self._before[number], is_batch):
                if (number, name) not in self.arguments.extras:
                    entries[name] = self._mirror(item)
                else:
                    is_readable = (number, name) in self._readable
                    entries[name] = item if is_readable else Unreadable(str(name), item)
            _fill(holder, entries, is_batch)
            self._holders[number] = copy.copy(holder), holder, is_batch
        return made


DELETED = object()


class Unreadable:
    """Stands for an attribute of a batch that no guard covers, and stops the code that uses it."""

    def __init__(self, name: str, value: object) -> None:
        vars(self).update(name=name, kind=type(value), is_text=is_text(value))

    def __getattribute__(self, name: str) -> object:
        if name in ("__dict__", "__class__"):  # for `isinstance`: the type is in the key
            attributes = object.__getattribute__(self, "__dict__")
            return attributes if name == "__dict__" else attributes["kind"]
        return Unreadable.stop(self)

    def stop(self, *_: object) -> NoReturn:
        cause = f"it reads the batch's `{vars(self)['name']}`, which is no plain tensor"
        raise Stop(GraphBreak(cause, "make that a plain tensor"))

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = __format__ = __setattr__ = stop
    __iter__ = __len__ = __getitem__ = __contains__ = __call__ = __float__ = __index__ = stop


def is_text(value: object) -> bool:
    """Tells whether it is a list of strings, such as the SMILES of a batch of molecules."""
    return type(value) is list and {*map(type, value)} <= {str}


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _is_tuple(value: object) -> bool:
    """Tells a plain or named tuple from a subclass, which may have attributes or methods."""
    return type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make"))


def _is_plain_key(key: object) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else trusted.is_scalar(key)


def _holders_of(value: object) -> list[Holder]:
    """Returns the holders of a list, a dict or a batch, and none for any other object."""
    if type(value) is dict and not all(map(_is_plain_key, value)):
        return []
    if type(value) in (list, dict):
        return [cast("Holder", value)] if len(cast("Holder", value)) <= _LONGEST else []
    stores = _pyg.stores_of(value)
    return _holders_in(value, stores) if stores or _is_users_batch(value) else []


def _holders_in(container: object, stores: list[object]) -> list[Holder]:
    if isinstance(container, (list, dict)):
        return [container]
    if not stores:
        return [vars(container)]  # type: ignore[list-item]
    return [holder for store in stores for holder in (_pyg.mapping_of(store), vars(store))]  # type: ignore[misc]


def _is_users_batch(value: object) -> bool:
    kind = type(value)
    if kind is not types.SimpleNamespace and (
        isinstance(value, nn.Module)
        or not trusted.is_users(kind.__module__)
        or any("__slots__" in vars(base) or trusted.is_native(base) for base in kind.__mro__[:-1])
    ):
        return False
    held = vars(value).values()
    has_a_model = any(isinstance(each, (nn.Module, Optimizer)) for each in held)
    return any(type(each) is Tensor for each in held) and not has_a_model


def _is_extra(name: object, value: object) -> bool:
    kind = type(value)
    if kind in (Tensor, int, Graph) or kind in _IN_THE_KEY:
        return False
    if kind not in (list, tuple, dict) or str(name).startswith("_"):
        return True
    items = value.values() if isinstance(value, dict) else cast("list[object]", value)
    return type(next(iter(items), None)) is not Tensor or len(items) > _LONGEST


def _items(holder: Holder, is_batch: bool) -> Iterator[tuple[object, object]]:
    if isinstance(holder, list):
        return enumerate(holder)
    if is_batch and _pyg.is_store(holder):
        return (item for item in holder.items() if item[0] not in _pyg.LINKS)
    return iter(holder.items())


def _fill(holder: Holder, entries: dict[object, object], is_batch: bool) -> None:
    if isinstance(holder, list):
        holder[:] = entries.values()
        return
    for name, _ in [*_items(holder, is_batch)]:
        del holder[name]
    holder.update(entries)
