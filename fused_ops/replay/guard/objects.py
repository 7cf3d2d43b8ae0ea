"""What the guards know of Python's kinds of object, and of the names that code has used."""

import collections
import functools
import io
import sys
import types
from collections.abc import Callable, Iterable, Mapping

import torch

from fused_ops._torch import capturing
from fused_ops.replay.guard import trusted
from fused_ops.replay.trace import GraphBreak

CONTAINERS = dict, list, set, collections.deque
IMMUTABLE = tuple, frozenset
# The attributes in which native objects hold others for good.
HOLDERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.MethodWrapperType: ("__self__",),
    types.MethodDescriptorType: ("__objclass__",),
    types.WrapperDescriptorType: ("__objclass__",),
    types.ClassMethodDescriptorType: ("__objclass__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    type(collections.namedtuple("Pair", "field").field): (),  # type: ignore[attr-defined]
}
# Native base classes that hide nothing from what follows.
TRANSPARENT = {
    *(object, int, float, str, *CONTAINERS, *IMMUTABLE, types.SimpleNamespace, torch.Size),
    *(collections.OrderedDict, collections.defaultdict, capturing.TensorBase),
}


class AttributeNames:
    """The names that some code has used, and what waits for the others."""

    def __init__(self) -> None:
        self.used: set[str] = set()
        self._waiting = collections.defaultdict[str, list[Callable[[], None]]](list)

    def when_used(self, name: str, follow: Callable[[], None]) -> None:
        if name in self.used:
            follow()
        else:
            self._waiting[name].append(follow)

    def use(self, names: Iterable[str]) -> None:
        for name in {*names} - self.used:
            self.used.add(name)
            for follow in self._waiting.pop(name, ()):
                follow()

    def use_all(self) -> None:
        """Uses all but special names such as `__loader__`, which lead out into the interpreter."""
        self.use([name for name in self._waiting if not is_special(name)])


def is_special(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def is_native_and_pure(value: object) -> bool:
    """Asks no object of the user's for its name, since its `__getattr__` may do anything."""
    is_python = isinstance(value, type) and not trusted.is_native(value)
    return trusted.is_native(type(value)) and not is_python and trusted.is_pure_builtin(value)


def is_custom_function(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, torch.autograd.Function)


def slots(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def imported(name: str, importer: Mapping[str, object]) -> list[tuple[str, object]]:
    """Returns the modules that an import of `name` may give, be it absolute or relative."""
    package = str(importer.get("__package__") or "").split(".")
    parents = (".".join(package[:length]) for length in range(1, len(package) + 1))
    candidates = name, name.partition(".")[0], *(f"{each}.{name}".strip(".") for each in parents)
    if (found := [(each, sys.modules[each]) for each in candidates if each in sys.modules]) == []:
        raise GraphBreak(f"it imports `{name}`", "import that at the top of the file")
    return [*found]


def is_output_file(value: object) -> bool:
    """Tells whether it is a file that code can use only by naming a method, such as `write`."""
    return type(value) is io.TextIOWrapper and (value.closed or not value.readable())
