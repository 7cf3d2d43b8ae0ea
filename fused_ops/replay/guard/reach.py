"""Finds every Python object that a call can have read or changed, while the call runs.

Code gets at an object from its globals, its closure and its arguments, and from there by an
attribute that it names or by an item of a container. So before each line runs, its names are
followed through all objects that have been reached, and each place on the way joins a `Snapshot`.
An object whose state cannot be seen, such as an iterator, a file or a generator of random numbers,
is a graph break. If the call ends and the snapshot holds, the call has left nothing behind. While
it goes on holding, another call would do the same.
"""

import collections
import functools
import importlib
import types
import weakref
from collections.abc import Iterable
from typing import NoReturn

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from fused_ops._torch import capturing
from fused_ops.graph import Graph
from fused_ops.replay.guard import objects, trusted
from fused_ops.replay.guard.bytecode import Names
from fused_ops.replay.guard.objects import AttributeNames
from fused_ops.replay.guard.snapshot import Entry, Namespace, Snapshot
from fused_ops.replay.guard.stores import Stores
from fused_ops.replay.guard.trusted import Trust
from fused_ops.replay.trace import OUTSIDE, GraphBreak

_MOST_PLACES, _MOST_ARRAY_BYTES = 30_000, 1 << 16  # beyond these a check costs more than a call


class Reach:
    """The objects that a call can reach by the names that it has used, and their `snapshot`."""

    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self.objects: dict[int, object] = {}  # all that are reached, by id
        self.had_grad: set[int] = set()  # the tensors that had a gradient when they were reached
        self.is_reflective = False  # whether the code may use attributes that it does not name
        # An attribute is followed once code has named it. Its owner decides which code counts: any
        # for an instance or a class, and only untrusted code for a module, function or tensor.
        self._by_any_code, self._by_untrusted_code = AttributeNames(), AttributeNames()
        self._of_libraries = AttributeNames()  # for modules such as torch, which are huge
        self._strings: set[str] = set()
        self._stored, self._stores = set[str](), Stores()
        self._instances: set[int] = set()  # the id of the `__dict__` of each instance
        self._reflected: set[int] = set()  # the modules that `_follow_all_of` has been given
        # Entries, by their dict's id and their key. Both kinds are guarded, but only the values of
        # the first are opened in turn.
        self._entries: set[tuple[int, str]] = set()
        self._guarded_only: set[tuple[int, str]] = set()
        # Functions that are reached but have not run yet, by the id of their code.
        self._functions = collections.defaultdict[int, list[types.FunctionType]](list)
        self._codes: dict[int, types.CodeType] = {}  # that have run
        self._pending = collections.deque[tuple[str, object]]()

    def is_named(self, attribute: str) -> bool:
        """Tells whether the code that has run may have used an attribute of this name."""
        return self.is_reflective or attribute in self._by_any_code.used

    def restore(self) -> None:
        """Undoes what the code that has run can have done to the objects that it reached."""
        self.snapshot.restore(lambda name: self.is_reflective or name in self._stored)

    def overwritten(self) -> list[Entry]:
        """Returns the attributes that the code has set without reading, with their old values."""

        def is_write_only(mapping: Namespace, name: str, old: object) -> bool:
            is_attribute = id(mapping) in self._instances and not self.is_reflective
            return is_attribute and self._stores.is_overwritten(name, old)

        return self.snapshot.overwritten(is_write_only)

    def add_roots(self, roots: Iterable[object]) -> None:
        self._pending += ((type(root).__name__, root) for root in roots)
        self._drain()

    def add_code(self, code: types.CodeType) -> None:
        """Follows the closures and defaults of the functions whose code is about to run."""
        if id(code) not in self._codes:
            self._codes[id(code)] = code
            for function in self._functions.pop(id(code), ()):
                self._open_function(function)
            self._drain()

    def add_line(self, names: Names, frame: types.FrameType, trust: Trust) -> None:
        """Follows the names of a line that is about to run."""
        self._by_any_code.use(names.attributes)
        self._stored |= names.stored
        self._stores.add_line(names, frame, trust is not Trust.NONE)
        if trust is Trust.NONE:
            self._by_untrusted_code.use(names.attributes)
            self._of_libraries.use(names.attributes)
            self.is_reflective |= names.is_reflective
            if not trusted.FILE_ACCESS.isdisjoint(names.attributes | names.globals):
                raise GraphBreak("it reads or writes a file", OUTSIDE)
            if names.reflects_on_self:
                self._follow_all_of(frame.f_locals.get("self"))
            for name in names.globals:
                self._follow(name, frame.f_globals, name)
                if name not in frame.f_globals:
                    self._follow(name, frame.f_builtins, name)
            for name in names.imports:
                self._pending += objects.imported(name, frame.f_globals)
        elif trust is Trust.LIBRARY:
            for name in names.globals & frame.f_globals.keys():
                self._follow_trusted(name, frame.f_globals, name, names.attributes)
        self._drain()

    def add_stepped(self, optimizer: Optimizer) -> None:
        self._pending += (type(optimizer).__name__, optimizer), ("its state", optimizer.state)
        self._drain()

    def _drain(self) -> None:
        """Opens each pending object, and those that it leads to."""
        while True:
            if self.is_reflective:
                self._by_any_code.use_all()
                self._by_untrusted_code.use_all()
                self._of_libraries.use(self._strings)  # as in `getattr(F, self.activation)`
            if not self._pending:
                return
            while self._pending:
                label, value = self._pending.popleft()
                if type(value) is str:
                    if not objects.is_special(value):  # as in `use_all`
                        self._strings.add(value)
                elif id(value) not in self.objects and not trusted.is_constant(value):
                    self.objects[id(value)] = value
                    self._open(label, value)
                if self.snapshot.size > _MOST_PLACES:
                    raise GraphBreak(f"it reads too many objects, as in `{label}`", _PASS_IT)

    def _follow(self, label: str, mapping: Namespace, key: str) -> None:
        """Guards `mapping[key]`, and queues its value to be opened."""
        if (entry := (id(mapping), key)) not in self._entries:
            self._entries.add(entry)
            self._pending.append((label, self.snapshot.add_entry(label, mapping, key)))

    def _follow_all_of(self, owner: object) -> None:
        """Follows every attribute of one object, as for `getattr(self, f"conv{index}")`."""
        if not isinstance(owner, nn.Module):
            self.is_reflective = True
        elif id(owner) in self.objects and id(owner) not in self._reflected:
            self._reflected.add(id(owner))
            classes = (kind for kind in type(owner).__mro__ if trusted.is_users(kind.__module__))
            names: set[str] = set()
            for namespace in (vars(owner), *map(self.snapshot.namespace_of, classes)):
                self.snapshot.add_namespace(type(owner).__name__, namespace, _is_no_cache)
                names.update(name for name in namespace if not objects.is_special(name))
            self._stores.add_loads(names)
            for each in (self._by_any_code, self._by_untrusted_code):
                each.use(names)

    def _follow_trusted(
        self, label: str, mapping: Namespace, key: str, attributes: set[str]
    ) -> None:
        """Guards a global of trusted code, which only the user's objects can make impure."""
        value = mapping[key]
        if isinstance(
            value, (*objects.CONTAINERS, types.FunctionType)
        ) or objects.is_custom_function(value):
            self._follow(label, mapping, key)
        elif isinstance(value, types.ModuleType):
            for name in attributes & vars(value).keys():
                self._follow_trusted(f"{label}.{name}", vars(value), name, attributes - {name})
        elif (entry := (id(mapping), key)) not in self._guarded_only and entry not in self._entries:
            self._guarded_only.add(entry)
            self.snapshot.add_entry(label, mapping, key)

    def _open(self, label: str, value: object) -> None:
        """Guards what an object holds and adds that to the pending ones, or raises `GraphBreak`."""
        kind = type(value)
        if kind in objects.HOLDERS:
            for name in objects.HOLDERS[kind]:
                held = getattr(value, name)
                self._pending.append((type(held).__name__ if name == "__self__" else label, held))
        elif kind is weakref.ref:
            self._pending.append((label, value()))  # type: ignore[operator]
        elif value is importlib.import_module:
            raise GraphBreak(
                "it imports a module by its name", "import that at the top of the file"
            )
        elif isinstance(value, types.FunctionType):
            self._open_namespace(label, vars(value), self._by_untrusted_code)
            if id(value.__code__) in self._codes:
                self._open_function(value)
            else:
                self._functions[id(value.__code__)].append(value)
        elif isinstance(value, types.BuiltinFunctionType) or objects.is_native_and_pure(value):
            owner = getattr(value, "__self__", None)
            if not trusted.is_pure_builtin(value):
                if owner is None or isinstance(owner, types.ModuleType) or value.__module__:
                    raise GraphBreak(f"it calls `{label}`, which a replay would not", OUTSIDE)
                self._pending.append((label, owner))
        elif isinstance(value, type):
            self._open_class(value)
        elif isinstance(value, types.ModuleType):
            is_users = trusted.is_users(name := vars(value).get("__name__") or label)
            names = self._by_untrusted_code if is_users else self._of_libraries
            self._open_namespace(name, vars(value), names)
            if kind is not types.ModuleType:  # its class has properties, as `torch.backends` does
                self._pending.append((label, kind))
            if is_users:  # Python calls it without naming it
                self._follow(f"{name}.__getattr__", vars(value), "__getattr__")
        elif isinstance(value, np.ndarray):
            if value.nbytes > _MOST_ARRAY_BYTES or value.dtype.hasobject or kind is not np.ndarray:
                _refuse(label, "large array")
            self.snapshot.add_array(label, value)
        elif (operator := capturing.operator_name(value)) is not None:
            if not capturing.is_pure_operator(operator):
                raise GraphBreak(f"it calls `{operator}`, which may do anything", OUTSIDE)
        elif objects.is_output_file(value):
            for name in (name for name in dir(kind) if not name.startswith("_")):
                self._by_any_code.when_used(name, functools.partial(_refuse, label, "file"))
        elif kind is Graph:  # its other attributes are caches
            for name in [name for name, held in vars(value).items() if isinstance(held, Tensor)]:
                self._follow(label, vars(value), name)
        elif kind.__module__.startswith("fused_ops.replay") and not isinstance(value, nn.Module):
            self._pending.append((label, getattr(value, "__wrapped__", None)))
        else:
            self._open_instance(label, value)

    def _open_function(self, function: types.FunctionType) -> None:
        code, snapshot = function.__code__, self.snapshot
        trust = trusted.trust_in_code(code, function.__globals__.get("__name__", ""))
        for name in ("__code__", "__defaults__", "__kwdefaults__") if trust is Trust.NONE else ():
            label = f"{function.__name__}.{name}"
            self._pending.append((label, snapshot.add_attribute(label, function, name)))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self.objects:
                self.objects[id(cell)] = cell
                self._pending.append((name, snapshot.add_cell(name, cell)))

    def _open_class(self, kind: type) -> None:
        if objects.is_custom_function(kind):
            raise GraphBreak(f"it uses {kind.__name__}, a custom autograd Function", _USE_TORCH)
        if trusted.is_native(kind):
            if not trusted.is_pure_type(kind):
                _refuse(kind.__name__, "class that is written in C")
            return
        metaclass = () if trusted.is_native(type(kind)) else (type(kind),)
        self._pending += ((kind.__name__, each) for each in (*kind.__bases__, *metaclass))
        if kind.__module__.startswith("fused_ops.replay"):
            return
        members = self.snapshot.namespace_of(kind)
        self._open_namespace(kind.__name__, members, self._by_any_code)
        for name, member in members.items():  # Python calls these without naming them
            if objects.is_special(name) and isinstance(member, (types.FunctionType, staticmethod)):
                self._follow(f"{kind.__name__}.{name}", members, name)

    def _open_instance(self, label: str, value: object) -> None:
        kind, snapshot = type(value), self.snapshot
        if any(
            base not in objects.TRANSPARENT and trusted.is_native(base) for base in kind.__mro__
        ):
            _refuse(label, kind.__name__)
        if isinstance(value, objects.CONTAINERS):
            snapshot.add_contents(label, value)
        if isinstance(value, dict):
            if isinstance(value, collections.defaultdict):
                self._pending.append((label, value.default_factory))
            for key, item in dict.items(value):
                self._pending += (label, key), (key if type(key) is str else label, item)
        elif isinstance(value, (*objects.CONTAINERS, *objects.IMMUTABLE)):
            self._pending += ((label, item) for item in value)
        if kind in objects.TRANSPARENT and kind is not types.SimpleNamespace:
            return

        self._pending.append((label, kind))
        for name in objects.slots(kind):
            follow = functools.partial(self._follow_slot, f"{label}.{name}", value, name)
            self._by_any_code.when_used(name, follow)
        attributes: dict[str, object] = vars(value) if kind.__dictoffset__ else {}
        if isinstance(value, Tensor):
            with capturing.no_function_modes():
                if value.is_leaf and value.grad is not None:
                    self.had_grad.add(id(value))
            self._open_namespace(label, attributes, self._by_untrusted_code)
            return
        snapshot.add_attribute(f"the class of {label}", value, "__class__")
        if kind.__dictoffset__ and not isinstance(value, nn.Module):
            snapshot.add_attribute(label, value, "__dict__")
        always: Iterable[str] = ()
        if isinstance(value, nn.Module):
            label, is_users = kind.__name__, trusted.is_users(kind.__module__)
            always = capturing.module_attributes(value, is_users)
        elif kind is types.SimpleNamespace:  # `==` and `repr` read them all
            always = [*attributes]
        for name in always:
            self._follow(f"{label}.{name}", attributes, name)
        if isinstance(value, Optimizer):
            self._open_optimizer(value)
        else:
            self._open_namespace(label, attributes, self._by_any_code)
            if kind is not types.SimpleNamespace:
                self._instances.add(id(attributes))

    def _open_optimizer(self, optimizer: Optimizer) -> None:
        """Guards an optimizer's settings.

        A replay reads the rates afresh, so they are guarded only if the user's code may too.
        """
        label, groups = type(optimizer).__name__, optimizer.param_groups
        self._open_namespace(label, vars(optimizer), self._by_untrusted_code)
        self.snapshot.add_entry(f"{label}.state", vars(optimizer), "state")
        self.snapshot.add_entry(f"{label}.param_groups", vars(optimizer), "param_groups")
        self.snapshot.add_contents(f"{label}.param_groups", groups)  # type: ignore[arg-type]
        for group in groups:
            for name in group.keys() - {"lr"}:
                self._follow(f"{label}'s {name}", group, name)

    def _open_namespace(
        self,
        label: str,
        mapping: Namespace,
        names: AttributeNames,
    ) -> None:
        """Follows each attribute once it is named, and guards against new ones."""
        self.snapshot.add_namespace(label, mapping, self._may_be_read)
        for key in [*mapping]:
            if key not in capturing.CACHES:
                follow = functools.partial(self._follow, f"{label}.{key}", mapping, key)
                names.when_used(key, follow)

    def _follow_slot(self, label: str, holder: object, name: str) -> None:
        self._pending.append((label, self.snapshot.add_attribute(label, holder, name)))

    def _may_be_read(self, key: str) -> bool:
        return _is_no_cache(key) and (self.is_named(key) or objects.is_special(key))


_PASS_IT = "use that outside the call, and pass the result"
_USE_TORCH = "write it with torch's functions"


def _refuse(label: str, kind: str) -> NoReturn:
    raise GraphBreak(f"it uses `{label}`, a {kind}, whose state cannot be guarded", _PASS_IT)


def _is_no_cache(key: str) -> bool:
    return key not in capturing.CACHES
