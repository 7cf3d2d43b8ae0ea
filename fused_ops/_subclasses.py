"""Makes the subclasses that `patch` and `capture` give to modules, which pass for the original."""

import copyreg
import functools
import operator
from collections.abc import Callable, Mapping

# TorchScript finds a module's overloads of `forward` in the source that these lead to.
_ORIGIN = "__module__", "__firstlineno__", "__doc__"


class SkipsInitSubclass:
    """Hides our subclass from the module's bases, which may keep a registry of theirs."""

    def __init_subclass__(cls, **options: object) -> None:
        if _original(cls) is None:
            super().__init_subclass__(**options)


def subclass_like(kind: type, bases: tuple[type, ...], namespace: Mapping[str, object]) -> type:
    """Returns a class with the name of `kind`, to which it leaves all class attributes.

    `namespace` holds `kind` as its `stock_class` or `uncaptured_class`.
    """
    origin = {name: vars(kind)[name] for name in _ORIGIN if name in vars(kind)}
    metaclass: type = type(kind)
    return _joined_with(metaclass)(
        kind.__name__, bases, {"__qualname__": kind.__qualname__, **origin, **namespace}
    )


class _ForwardingType(type):
    """Passes `type(self).count += 1` and the like on to the class that the user wrote."""

    def __setattr__(cls, name: str, value: object) -> None:
        if (kind := _owner_of(cls, name)) is cls:
            super().__setattr__(name, value)
        else:
            setattr(kind, name, value)

    def __delattr__(cls, name: str) -> None:
        if (kind := _owner_of(cls, name)) is cls:
            super().__delattr__(name)
        else:
            delattr(kind, name)


def _original(kind: type) -> type | None:
    """Returns the class that `kind` passes for, if it is one of ours."""
    return vars(kind).get("uncaptured_class") or vars(kind).get("stock_class")


def _owner_of(kind: type, name: str) -> type:
    """Returns the class that is to hold an attribute which is set on `kind`."""
    is_its_own = name in vars(kind) or name.startswith(("__", "_abc_"))
    return kind if is_its_own else _original(kind) or kind


@functools.cache
def _joined_with(metaclass: type) -> type:
    """Returns `_ForwardingType` joined with the module's own metaclass."""
    if issubclass(metaclass, _ForwardingType):
        return metaclass
    joined = type("ForwardingType", (_ForwardingType, metaclass), {})
    copyreg.pickle(joined, _reduce_class)
    return joined


def _reduce_class(kind: type) -> str | tuple[Callable[..., type], tuple[object, ...]]:
    """Pickles `type(module)` as the class that the user wrote, which has its name."""
    if (original := _original(kind)) is None:
        return kind.__qualname__
    return operator.getitem, ([_original(original) or original], 0)
