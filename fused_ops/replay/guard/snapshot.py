"""Remembers what some places in Python held, and tells in microseconds whether they still do.

Most places lie in dicts, and a dict has a version. So a check reads the versions, and looks into
only those dicts that have been written since the last one.
"""

import collections
import dataclasses
import gc
import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, cast

import numpy as np

from fused_ops._torch import capturing
from fused_ops.replay.guard import trusted
from fused_ops.replay.interception import Interceptor

_ABSENT = object()
Namespace = dict[str, object]
Container = dict[object, object] | list[object] | set[object] | collections.deque[object]
Reader = Callable[..., object]  # `read(holder, key, default)`, as `getattr` and `dict.get` are
IsStored = Callable[[str], bool]  # whether the code that has run assigns to that name


class Entry(NamedTuple):
    mapping: Namespace
    key: str
    value: object


@dataclasses.dataclass
class _Place:
    """A variable, an attribute or an entry of a dict."""

    label: str
    read: Reader
    holder: object
    key: str
    value: object
    is_overwritten: bool = False  # the call sets it without reading, so only its type is guarded

    def now(self) -> object:
        return self.read(self.holder, self.key, _ABSENT)

    def change(self) -> str | None:
        new = self.now()
        if self.is_overwritten:
            return None if type(new) is type(self.value) else self.label
        if is_same(new, self.value) or (_is_vacant(new) and _is_vacant(self.value)):
            return None
        return self.label


@dataclasses.dataclass
class _Contents:
    """Guards the items of a dict, a list, a set or a deque."""

    label: str
    container: Container
    views: list[Collection[object]]  # live views, which change with the container
    items: list[list[object]]  # what each view held at first

    def change(self) -> str | None:
        pairs = zip(self.views, self.items, strict=True)
        holds = all(len(view) == len(old) and all(map(is_same, view, old)) for view, old in pairs)
        return None if holds else self.label


@dataclasses.dataclass
class _Keys:
    """Guards a namespace against a new name that matters."""

    label: str
    namespace: Namespace
    keys: set[str]
    matters: Callable[[str], bool]

    def new_keys(self) -> list[str]:
        new = self.namespace.keys() - self.keys
        return [key for key in new if self.matters(key) and not _is_vacant(self.namespace[key])]

    def change(self) -> str | None:
        return next((f"{self.label}.{key}" for key in self.new_keys()), None)


_Guard = _Place | _Contents | _Keys


class Snapshot:
    """A set of guards on places in Python. Each has a label, which names it in a graph break."""

    def __init__(self) -> None:
        self.size = 0
        self._by_dict: dict[int, tuple[dict, list[_Guard]]] = {}
        self._attributes: list[_Place] = []
        # An empty container is checked by its truth, which is quicker to read than a version.
        self._empty: list[_Contents | _Keys] = []
        self._sequences: list[_Contents] = []
        self._rest: list[_Place] = []  # cells and arrays
        self._classes: dict[int, type] = {}  # by the id of their dict
        self._check: _Check | None = None

    def namespace_of(self, kind: type) -> Namespace:
        """Returns the dict behind a class's `vars`."""
        (namespace,) = gc.get_referents(vars(kind))
        self._classes[id(namespace)] = kind
        return namespace

    def add_entry(self, label: str, mapping: Namespace, key: str) -> object:
        """Guards `mapping[key]`, which may be absent, and returns it or None."""
        return self._add_place(self._guards_of(mapping), label, dict.get, mapping, key)

    def add_attribute(self, label: str, holder: object, name: str) -> object:
        """Guards an attribute that is read without running Python, and returns it or None."""
        return self._add_place(self._attributes, label, getattr, holder, name)

    def add_cell(self, label: str, cell: types.CellType) -> object:
        return self._add_place(self._rest, label, _read_cell, cell, label)

    def add_array(self, label: str, array: np.ndarray) -> None:
        self._add_place(self._rest, label, _read_array, array, "")

    def add_contents(self, label: str, container: Container) -> None:
        views: list[Collection[object]] = [container]
        is_ordered = isinstance(container, collections.OrderedDict)  # its order has no version
        if isinstance(container, dict):
            base = collections.OrderedDict if is_ordered else dict
            views = [base.keys(container), base.values(container)]
        contents = _Contents(label, container, views, [*map(list, views)])
        if not contents.items[0]:
            self._empty.append(contents)
        elif isinstance(container, dict) and not is_ordered:
            self._guards_of(container).append(contents)
        else:
            self._sequences.append(contents)
        self.size, self._check = self.size + len(views[0]) + 1, None

    def add_namespace(
        self, label: str, namespace: Namespace, matters: Callable[[str], bool]
    ) -> None:
        """Guards against a new key that `matters`."""
        keys = _Keys(label, namespace, set(namespace), matters)
        (self._guards_of(namespace) if namespace else self._empty).append(keys)
        self.size, self._check = self.size + 1, None

    def change(self) -> str | None:
        """Returns the label of a place that has changed, if there is one."""
        if self._check is None:
            dicts = self._by_dict.values()
            self._check = _Check(dicts, self._attributes, self._empty, self._sequences)
        return self._check.change() or _first_change(self._rest)

    def overwritten(self, qualifies: Callable[[Namespace, str, object], bool]) -> list[Entry]:
        """Returns the overwritten entries, and from now on guards only their types.

        Those are the changed entries for which `qualifies(dict, key, old value)` is true.
        """
        found = []
        for mapping, guards in self._by_dict.values():
            for place in (guard for guard in guards if isinstance(guard, _Place)):
                is_there = place.value is not _ABSENT and place.now() is not _ABSENT
                if is_there and place.change() and qualifies(mapping, place.key, place.value):
                    place.is_overwritten = True
                if place.is_overwritten:
                    found.append(Entry(mapping, place.key, place.value))
        return found

    def restore(self, is_stored: IsStored) -> None:
        """Restores the containers, and each variable or attribute whose name `is_stored` accepts.

        Any other that has changed was set by another thread.
        """
        in_dicts = (guard for _, guards in self._by_dict.values() for guard in guards)
        for guard in (*in_dicts, *self._attributes, *self._empty, *self._sequences, *self._rest):
            if isinstance(guard, _Keys):
                for key in filter(is_stored, guard.new_keys()):
                    self._write(dict.get, guard.namespace, key, _ABSENT)
            elif isinstance(guard, _Contents) and guard.change():
                _refill(guard.container, guard.items)
            elif isinstance(guard, _Place) and guard.change() and is_stored(guard.key):
                self._write(guard.read, guard.holder, guard.key, guard.value)

    def _guards_of(self, mapping: dict) -> list[_Guard]:
        return self._by_dict.setdefault(id(mapping), (mapping, []))[1]

    def _add_place(
        self,
        guards: list[_Guard] | list[_Place],
        label: str,
        read: Reader,
        holder: object,
        key: str,
    ) -> object:
        guards.append(place := _Place(label, read, holder, key, read(holder, key, _ABSENT)))
        self.size, self._check = self.size + 1, None
        return None if place.value is _ABSENT else place.value

    def _write(self, read: Reader, holder: object, key: str, value: object) -> None:
        if (kind := self._classes.get(id(holder))) is not None:
            delattr(kind, key) if value is _ABSENT else setattr(kind, key, value)
        elif read is dict.get:
            mapping = cast("Namespace", holder)
            dict.pop(mapping, key, None) if value is _ABSENT else dict.update(mapping, {key: value})
        else:
            name = "cell_contents" if read is _read_cell else key
            delattr(holder, name) if value is _ABSENT else object.__setattr__(holder, name, value)


class _Check:
    """Lays guards out in flat lists, so that `map` can clear nearly all without any bytecode."""

    def __init__(
        self,
        dicts: Collection[tuple[dict, list[_Guard]]],
        attributes: list[_Place],
        empty: list[_Contents | _Keys],
        sequences: list[_Contents],
    ) -> None:
        self._dicts, self._guards = [each for each, _ in dicts], [guards for _, guards in dicts]
        self._versions = [-1] * len(dicts)  # at which their guards were last seen to hold
        self._attributes, self._empty, self._sequences = attributes, empty, sequences
        self._holders = [place.holder for place in attributes]
        self._names = [place.key for place in attributes]
        self._empty_views = [
            each.namespace if isinstance(each, _Keys) else each.views[0] for each in empty
        ]
        self._views = [view for contents in sequences for view in contents.views]
        items = [items for contents in sequences for items in contents.items]
        self._lengths = [*map(len, items)]
        self._objects = [*(place.value for place in attributes), *itertools.chain(*items)]

    def change(self) -> str | None:
        if (versions := [*map(capturing.dict_version, self._dicts)]) != self._versions:
            written = map(operator.ne, versions, self._versions)
            for at in itertools.compress(itertools.count(), written):
                if (label := _first_change(self._guards[at])) is not None:
                    return label
                self._versions[at] = versions[at]
        if any(self._empty_views):
            filled = itertools.compress(self._empty, self._empty_views)
            if (label := _first_change(filled)) is not None:
                return label
        attributes = map(getattr, self._holders, self._names, itertools.repeat(_ABSENT))
        objects = itertools.chain(attributes, *self._views)
        if [*map(len, self._views)] == self._lengths and all(
            map(operator.is_, objects, self._objects)
        ):
            return None
        return _first_change((*self._attributes, *self._sequences))


def is_same(new: object, old: object) -> bool:
    """Tells whether one can take the other's place: it is the same object, or an equal constant."""
    if new is old or type(new) is not type(old):
        return new is old
    if type(new) is tuple:
        other = cast("tuple[object, ...]", old)
        return len(new) == len(other) and all(map(is_same, new, other))
    if isinstance(new, float | complex | np.inexact):
        return trusted.is_scalar(new) and repr(new) == repr(old)  # NaN and -0.0
    return trusted.is_scalar(new) and bool(new == old)


def _first_change(guards: Iterable[_Guard]) -> str | None:
    for guard in guards:
        if (label := guard.change()) is not None:
            return label
    return None


def _is_vacant(value: object) -> bool:
    """Tells whether the user has nothing in that place. Our interceptors come and go."""
    return value is _ABSENT or type(value) is Interceptor


def _read_cell(cell: types.CellType, name: str, default: object) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return default


def _read_array(array: np.ndarray, name: str, default: object) -> object:
    return array.shape, array.dtype.str, array.tobytes()


def _refill(container: Container, items: list[list[object]]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(zip(*items, strict=True))
    else:
        (container.update if isinstance(container, set) else container.extend)(items[0])
