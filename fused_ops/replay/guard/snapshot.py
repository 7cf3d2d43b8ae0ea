"""Remembers what some places in Python held, and tells in microseconds whether they still do."""

import collections
import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, cast

import numpy as np

from fused_ops.replay.guard import trusted
from fused_ops.replay.interception import Interceptor

_ABSENT = object()
Container = dict[object, object] | list[object] | set[object] | collections.deque[object]
Reader = Callable[..., object]  # `read(holder, key, default)`, as `getattr` and `dict.get` are


class _Places:
    """Places of one kind, in parallel lists, so that `map` reads them all without any bytecode."""

    def __init__(self) -> None:
        self.labels: list[str] = []
        self.holders: list[object] = []
        self.keys: list[object] = []
        self.values: list[object] = []


class _Contents(NamedTuple):
    label: str
    container: Container
    views: list[Collection[object]]  # which follow the container
    items: list[list[object]]  # of each view


class _Namespace(NamedTuple):
    label: str
    mapping: Mapping[str, object]
    keys: set[str]
    matters: Callable[[str], bool]  # given a key that is new


class Snapshot:
    def __init__(self) -> None:
        self.size = 0
        self._places = collections.defaultdict[Reader, _Places](_Places)
        self._contents: list[_Contents] = []
        self._namespaces: list[_Namespace] = []
        self._is_flattened = False

    def add_entry(self, label: str, mapping: Mapping[str, object], key: str) -> object:
        """Guards `mapping[key]`, which may be absent, and returns it or None."""
        read = dict.get if isinstance(mapping, dict) else types.MappingProxyType.get
        return self._add(label, read, mapping, key)

    def add_attribute(self, label: str, holder: object, name: str) -> object:
        """Guards an attribute that is read without running Python, and returns it or None."""
        return self._add(label, getattr, holder, name)

    def add_cell(self, label: str, cell: types.CellType) -> object:
        return self._add(label, _read_cell, cell, "cell_contents")

    def add_type(self, label: str, instance: object) -> None:
        self._add(label, getattr, instance, "__class__")

    def add_array(self, label: str, array: np.ndarray) -> None:
        self._add(label, _read_array, array, "")

    def add_contents(self, label: str, container: Container) -> None:
        views: list[Collection[object]] = [container]
        if isinstance(container, dict):
            base = (
                collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
            )
            views = [base.keys(container), base.values(container)]
        self._contents.append(_Contents(label, container, views, [*map(list, views)]))
        self.size, self._is_flattened = self.size + len(views[0]) + 1, False

    def add_namespace(
        self, label: str, mapping: Mapping[str, object], matters: Callable[[str], bool]
    ) -> None:
        """Guards against a new key that `matters`."""
        self._namespaces.append(_Namespace(label, mapping, set(mapping), matters))
        self.size, self._is_flattened = self.size + 1, False

    def change(self) -> str | None:
        """Returns the label of a place that has changed, if there is one."""
        for read, places in self._places.items():
            if changed := _changed(read, places):
                return places.labels[changed[0]]
        if self._is_flattened and self._marks() == self._old_marks:
            now = itertools.chain.from_iterable(self._full_views)
            if not any(self._empty_views) and all(map(operator.is_, now, self._items)):
                return None
        for contents in filter(_differs, self._contents):
            return contents.label
        for namespace in self._namespaces:
            for key in _new_keys(namespace):
                return f"{namespace.label}.{key}"
        self._flatten()  # nothing has changed that matters
        return None

    def restore(self, is_stored: Callable[[str], bool]) -> None:
        """Puts back what containers held, and the variables and attributes that `is_stored`.

        Any other that has changed was set by another thread.
        """
        for read, places in self._places.items():
            for at in _changed(read, places):
                name = places.labels[at] if read is _read_cell else str(places.keys[at])
                if is_stored(name):
                    _write(read, places.holders[at], str(places.keys[at]), places.values[at])
        for _, container, _, items in filter(_differs, self._contents):
            container.clear()
            if isinstance(container, dict):
                container.update(zip(*items, strict=True))
            else:
                (container.update if isinstance(container, set) else container.extend)(items[0])
        for namespace in self._namespaces:
            for key in filter(is_stored, _new_keys(namespace)):
                if isinstance(namespace.mapping, dict):
                    del namespace.mapping[key]

    def _add(self, label: str, read: Reader, holder: object, key: object) -> object:
        places, value = self._places[read], read(holder, key, _ABSENT)
        places.labels.append(label)
        places.holders.append(holder)
        places.keys.append(key)
        places.values.append(value)
        self.size += 1
        return None if value is _ABSENT else value

    def _flatten(self) -> None:
        """Prepares the quick check of all containers and namespaces."""
        for contents in self._contents:
            contents.items[:] = map(list, contents.views)
        self._empty_views = [each.views[0] for each in self._contents if not each.items[0]]
        self._full_views = [view for each in self._contents if each.items[0] for view in each.views]
        self._items = [item for view in self._full_views for item in view]
        self._mappings = [each.mapping for each in self._namespaces]
        self._sized = [*self._full_views, *self._mappings]
        self._old_marks, self._is_flattened = self._marks(), True

    def _marks(self) -> list[object]:
        """A key that is added to a namespace comes last."""
        backwards: Iterator[Iterator[str]] = map(reversed, self._mappings)  # type: ignore[arg-type]
        return [*map(len, self._sized), *map(next, backwards, itertools.repeat(None))]


def is_same(new: object, old: object) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if type(new) is tuple:
        other = cast("tuple[object, ...]", old)
        return len(new) == len(other) and all(map(is_same, new, other))
    if isinstance(new, float | complex | np.inexact):
        return trusted.is_scalar(new) and repr(new) == repr(old)  # NaN and -0.0
    return trusted.is_scalar(new) and bool(new == old)


def _changed(read: Reader, places: _Places) -> list[int]:
    now = map(read, places.holders, places.keys, itertools.repeat(_ABSENT))
    changed = []
    for at in itertools.compress(itertools.count(), map(operator.is_not, now, places.values)):
        new, old = read(places.holders[at], places.keys[at], _ABSENT), places.values[at]
        if is_same(new, old) or (_is_vacant(new) and _is_vacant(old)):
            places.values[at] = new
        else:
            changed.append(at)
    return changed


def _is_vacant(value: object) -> bool:
    return value is _ABSENT or type(value) is Interceptor


def _differs(contents: _Contents) -> bool:
    pairs = zip(contents.views, contents.items, strict=True)
    return not all(len(view) == len(old) and all(map(is_same, view, old)) for view, old in pairs)


def _new_keys(namespace: _Namespace) -> list[str]:
    mapping = namespace.mapping
    new = mapping.keys() - namespace.keys
    return [key for key in new if namespace.matters(key) and not _is_vacant(mapping[key])]


def _read_cell(cell: types.CellType, name: str, default: object) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return default


def _read_array(array: np.ndarray, name: str, default: object) -> object:
    return array.shape, array.dtype.str, array.tobytes()


def _write(read: Reader, holder: object, key: str, value: object) -> None:
    if read is dict.get:
        mapping = cast("dict[str, object]", holder)
        mapping.pop(key, None) if value is _ABSENT else mapping.update({key: value})
    elif read in (getattr, _read_cell):
        delattr(holder, key) if value is _ABSENT else object.__setattr__(holder, key, value)
