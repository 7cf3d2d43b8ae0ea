"""The Python objects that a call depends on, and whether they are still as they were."""

import argparse
import dis
import functools
import itertools
import operator
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from fused_ops.replay.arguments import PLAIN

_LIBRARIES = {"torch", "torch_geometric", "fused_ops", "triton", "numpy", *sys.stdlib_module_names}
_LONGEST = 1024  # of a longer list or dict, such as a data set, only the length is watched
_DEEPEST = 4  # steps from a module or a variable to what is watched


def is_users(module_name: str) -> bool:
    """PyG generates modules of the second kind."""
    return module_name.partition(".")[0] not in _LIBRARIES and not module_name.endswith(
        "_propagate"
    )


class _Reading:
    """Values that no container shows."""

    def __init__(self, read: Callable[[], Iterable[object]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[object]:
        return iter(self._read())


class _Place(NamedTuple):
    label: str
    names: list[str]  # of the values, if they have any
    now: Iterable[object]
    before: list[object]
    is_models: bool  # or an optimizer's


class Watch:
    def __init__(self) -> None:
        self._places: list[_Place] = []
        self._seen: dict[Hashable, object] = {}
        # Of other objects than modules, only the attributes that the user's code names count.
        self._named: set[str] = set()
        self._unnamed: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)

    def add(self, label: str, value: object, is_models: bool = False, depth: int = 0) -> None:
        if type(value) in PLAIN or id(value) in self._seen or depth > _DEEPEST:
            return
        self._seen[id(value)] = value
        kind, place = type(value), functools.partial(self._add_place, label, depth + 1)
        if issubclass(kind, nn.Module):
            assert isinstance(value, nn.Module)
            self._add_place(kind.__name__, 0, vars(value).values(), vars(value), True)
        elif issubclass(kind, Optimizer):
            assert isinstance(value, Optimizer)
            self._add_optimizer(value)
        elif kind in (tuple, functools.partial, types.MethodType):
            for part in _parts(value):
                self.add(label, part, is_models, depth + 1)
        elif issubclass(kind, (list, dict, set)):
            assert isinstance(value, Collection)
            if len(value) > _LONGEST:
                place(_Reading(lambda: (len(value),)), (), is_models)
            elif isinstance(value, dict):
                place(value.values(), value, is_models)
            else:
                place(value, (), is_models)
        elif kind is types.FunctionType:
            assert isinstance(value, types.FunctionType)
            self._add_closure(value, depth)
        elif _holds_settings(value):
            for name in vars(value):
                self._unnamed[name].append(
                    functools.partial(place, _entry(vars(value), name), [name], is_models)
                )
            self._add_named()

    def _add_named(self) -> None:
        for name in self._named & self._unnamed.keys():
            for add in self._unnamed.pop(name, ()):
                add()

    def add_code(self, code: types.CodeType, variables: dict[str, object]) -> None:
        """For the user's own code that is about to run, with its globals."""
        if (code, id(variables)) in self._seen:
            return
        self._seen[code, id(variables)] = variables
        self._named.update(code.co_names, (it for it in code.co_consts if type(it) is str))
        self._add_named()
        for it in dis.get_instructions(code):
            if it.opname == "LOAD_GLOBAL" and (it.argval, id(variables)) not in self._seen:
                self._seen[it.argval, id(variables)] = variables
                self._add_place("", 0, _entry(variables, it.argval), [it.argval], False)

    def _add_closure(self, function: types.FunctionType, depth: int) -> None:
        self.add("", getattr(function, "__wrapped__", None), depth=depth)
        if is_users(function.__module__ or ""):
            for name, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            ):
                self._add_place("", depth, _Reading(functools.partial(_held, cell)), [name], False)

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        """But for the learning rates, which a replay reads afresh."""
        label, groups = type(optimizer).__name__, optimizer.param_groups
        self._seen[id(groups)] = groups
        self._add_place(label, _DEEPEST + 1, groups, (), True)
        for group in groups:
            names = [name for name in group if name != "lr"]
            settings = _Reading(functools.partial(map, group.get, names))
            self._add_place(label, _DEEPEST, settings, names, True)
        self._add_place(
            label, _DEEPEST, optimizer.state.values(), ["state"] * len(optimizer.state), True
        )
        for name in (
            "state",
            "param_groups",
            "_optimizer_step_pre_hooks",
            "_optimizer_step_post_hooks",
        ):
            self._add_place(label, _DEEPEST, _entry(vars(optimizer), name), [name], True)

    def _add_place(
        self,
        label: str,
        depth: int,
        now: Iterable[object],
        names: Iterable[object],
        is_models: bool,
    ) -> None:
        labels = [f"{label}.{name}".lstrip(".") for name in names]
        self._places.append(place := _Place(label, labels, now, list(now), is_models))
        for at, value in enumerate(place.before):
            self.add(labels[at] if labels else label, value, is_models, depth)

    def has(self, value: object) -> bool:
        return id(value) in self._seen

    def finish(self, kept: Iterable[object]) -> None:
        """Drops the counters and logs that it keeps for itself.

        The `kept` objects are known by their ids, which must not pass to others.
        """

        def matters(place: _Place) -> bool:
            keeps_tensors = any(isinstance(it, Tensor) for it in place.now)
            return place.is_models or keeps_tensors or _change_in(place) is None

        self._places, self._seen = [*filter(matters, self._places)], {id(it): it for it in kept}
        self._unnamed.clear()
        self._gather()

    def _gather(self) -> None:
        self._empty = [it.now for it in self._places if not it.before]  # most are: the hooks
        self._now = [it.now for it in self._places if it.before]
        self._before = [value for it in self._places for value in it.before]

    def change(self) -> str | None:
        """The name of something that has changed."""
        now = list(itertools.chain.from_iterable(self._now))
        before = self._before
        if len(now) == len(before) and all(map(operator.is_, now, before)) and not any(self._empty):
            return None
        # The place that changed last time is the likeliest, as when training and testing alternate.
        for at, place in enumerate(self._places):
            if (name := _change_in(place)) is not None:
                self._places.insert(0, self._places.pop(at))
                return name
        for place in self._places:  # equal values in new objects
            place.before[:] = place.now
        self._gather()
        return None


def _change_in(place: _Place) -> str | None:
    now = list(place.now)
    if len(now) != len(place.before):
        return place.label
    for at, (new, old) in enumerate(zip(now, place.before, strict=True)):
        if not is_same(new, old):
            return place.names[at] if place.names else place.label
    return None


def is_same(new: object, old: object) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if isinstance(new, tuple) and isinstance(old, tuple):
        return len(new) == len(old) and all(map(is_same, new, old))
    return (type(new) in PLAIN or isinstance(new, float)) and new == old


def _entry(holder: Mapping[str, object], name: str) -> _Reading:
    return _Reading(lambda: (holder.get(name),))


def _held(cell: types.CellType) -> tuple[object]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # not assigned yet
        return (None,)


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    assert isinstance(value, tuple)
    return value[:_LONGEST]


def _holds_settings(value: object) -> bool:
    kind = type(value)
    if kind in (argparse.Namespace, types.SimpleNamespace):
        return True
    if kind is types.ModuleType or kind is type:
        return is_users(str(vars(value).get("__module__" if kind is type else "__name__")))
    has_attributes = kind.__dictoffset__ != 0 and not issubclass(kind, (Tensor, type))
    return has_attributes and is_users(str(kind.__module__))
