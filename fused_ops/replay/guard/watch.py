"""Finds the Python objects that a call depends on, and tells whether they are as they were."""

import argparse
import collections
import dis
import functools
import itertools
import operator
import pickle
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from fused_ops._torch import capturing
from fused_ops.replay.guard.arguments import PLAIN, contents, stores_of
from fused_ops.replay.guard.places import Place, Reading

_LIBRARIES = {"torch", "torch_geometric", "fused_ops", "triton", "numpy", *sys.stdlib_module_names}
_LONGEST = 1024  # of a longer list or dict, such as a data set, only the length is watched
_DEEPEST = 4  # steps from a module or a variable to what is watched
_LOADS = "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"
_GENERATORS = "random.Random", "numpy.Generator", "numpy.RandomState"


def is_users(module_name: str) -> bool:
    is_generated = module_name.endswith("_propagate")  # by PyG
    return module_name.partition(".")[0] not in _LIBRARIES and not is_generated


class Watch:
    def __init__(self, arguments: Iterable[object]) -> None:
        """Of the `arguments` it only notes whether it comes across them."""
        self._arguments = {*map(id, arguments)}
        self._places: list[Place] = []
        self._variables: list[Place] = []  # those that belong to no model
        self._seen: dict[Hashable, object] = {}
        self._loads = collections.Counter[str]()  # of each name, in the user's code that has run
        # Of other objects than modules, an attribute counts only once that code names it.
        self._unnamed = collections.defaultdict[str, list[Callable[[], None]]](list)

    def add(self, label: str, value: object, in_model: bool = False, depth: int = 0) -> None:
        if type(value) in PLAIN or id(value) in self._seen or depth > _DEEPEST:
            return
        self._seen[id(value)] = value
        if id(value) in self._arguments:
            return
        kind, hold = type(value), functools.partial(self._hold, in_model=in_model, depth=depth + 1)
        if isinstance(value, nn.Module):
            self._seen.update({id(it): it for it in capturing.bookkeeping(value)})
            self._hold(Place(kind.__name__, vars(value).values(), vars(value)), True, 0)
        elif isinstance(value, Optimizer):
            self._add_optimizer(value)
        elif isinstance(value, (list, dict, set)) and len(value) > _LONGEST:
            hold(_one(label, functools.partial(len, value)))
        elif isinstance(value, (list, dict, set)):
            hold(
                Place(label, value.values(), value)
                if isinstance(value, dict)
                else Place(label, value)
            )
        elif f"{str(kind.__module__).partition('.')[0]}.{kind.__name__}" in _GENERATORS:
            self._hold(_one(label, lambda: hash(pickle.dumps(value))), True, depth)
        elif isinstance(value, types.FunctionType) and is_users(value.__module__ or ""):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            for name, cell in cells:
                self._hold(_one(name, functools.partial(_held_by, cell)), False, depth)
        for name in _attributes_of(value):
            self._when_named(
                name, hold, f"{label}.{name}", functools.partial(getattr, value, name, None)
            )
        for part in _parts_of(value):
            self.add(label, part, in_model, depth + 1)

    def add_code(self, code: types.CodeType, variables: dict[str, object]) -> None:
        """For the user's own code that is about to run, with its globals."""
        if (code, id(variables)) in self._seen:
            return
        self._seen[code, id(variables)] = variables
        loads = [it for it in dis.get_instructions(code) if it.opname in _LOADS]
        self._loads.update(it.argval for it in loads)
        for name in (*code.co_names, *(it for it in code.co_consts if type(it) is str)):
            self._loads[name] += 0
            for add in self._unnamed.pop(name, ()):
                add()
        for name in (it.argval for it in loads if it.opname == "LOAD_GLOBAL"):
            if (name, id(variables)) not in self._seen:
                self._seen[name, id(variables)] = variables
                self._hold(_one(name, functools.partial(variables.get, name)), False, 0)

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        label, groups, own = type(optimizer).__name__, optimizer.param_groups, vars(optimizer)
        hold = functools.partial(self._hold, in_model=True, depth=_DEEPEST)
        self._seen.update({id(it): it for it in (groups, *groups)})
        hold(Place(f"{label}.param_groups", groups))
        hold(Place(f"{label}.state", optimizer.state.values()))
        hold(_some(label, own, [it for it in own if it.endswith(("state", "groups", "hooks"))]))
        for group in groups:
            hold(_some(label, group, [it for it in group if it != "lr"]))
            # A replay reads the rate afresh, which is enough unless the call itself looks at it.
            for name in ("param_groups", "get_last_lr"):
                self._when_named(name, hold, f"{label}.lr", functools.partial(group.get, "lr"))

    def _when_named(
        self, name: str, hold: Callable[[Place], None], label: str, read: Callable[[], object]
    ) -> None:
        if name in self._loads:
            hold(_one(label, read))
        else:
            self._unnamed[name].append(lambda: hold(_one(label, read)))

    def _hold(self, place: Place, in_model: bool, depth: int) -> None:
        (self._places if in_model else self._variables).append(place)
        for label, value in zip(place.labels, place.before, strict=True):
            self.add(label, value, in_model, depth)

    def has(self, value: object) -> bool:
        return id(value) in self._seen

    def finish(self, kept: Iterable[object]) -> None:
        """After the call. The `kept` objects are known by ids, which must not pass to others."""
        self._places += itertools.filterfalse(self._is_tally, self._variables)
        self._variables, self._seen = [], {id(it): it for it in kept}
        self._unnamed.clear()
        self._gather()

    def _is_tally(self, place: Place) -> bool:
        """A count or a log that the call only adds to, and so cannot steer it."""
        is_read = self._loads[place.label.rpartition(".")[2]] > 1
        holds_tensors = any(isinstance(it, Tensor) for it in place.now)
        return place.change() is not None and not is_read and not holds_tensors

    def _gather(self) -> None:
        self._empty = [it.now for it in self._places if not it.before]  # most are: the hooks
        self._now = [it.now for it in self._places if it.before]
        self._before = [value for it in self._places for value in it.before]

    def change(self) -> str | None:
        """The name of something that has changed."""
        now, before = list(itertools.chain.from_iterable(self._now)), self._before
        if len(now) == len(before) and all(map(operator.is_, now, before)) and not any(self._empty):
            return None
        for at, place in enumerate(self._places):
            if (name := place.change()) is not None:
                # It is the likeliest next time too, as when training and testing alternate.
                self._places.insert(0, self._places.pop(at))
                return name
        for place in self._places:  # equal values in new objects
            place.before = list(place.now)
        self._gather()
        return None


def _one(label: str, read: Callable[[], object]) -> Place:
    return Place(label, Reading(lambda: (read(),)))


def _some(label: str, holder: dict[str, object], keys: Collection[str]) -> Place:
    return Place(label, Reading(functools.partial(map, holder.get, keys)), keys)


def _held_by(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _parts_of(value: object) -> Iterable[object]:
    """What it holds for good."""
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, types.FunctionType):
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        return vars(value).get("__wrapped__"), *defaults
    return value[:_LONGEST] if isinstance(value, tuple) else map(contents, stores_of(value))


def _attributes_of(value: object) -> list[str]:
    """Of an object that may hold the user's settings."""
    kind = type(value)
    if isinstance(value, (types.ModuleType, type)):
        home = vars(value).get("__module__" if isinstance(value, type) else "__name__")
        names = vars(value).items() if is_users(str(home)) else ()
        return [name for name, it in names if not hasattr(type(it), "__get__")]
    is_namespace = kind in (argparse.Namespace, types.SimpleNamespace)
    if isinstance(value, (Tensor, nn.Module)) or not (
        is_namespace or is_users(str(kind.__module__))
    ):
        return []
    slots = (name for it in kind.__mro__ for name in vars(it).get("__slots__", ()))
    return [*getattr(value, "__dict__", ()), *slots]
