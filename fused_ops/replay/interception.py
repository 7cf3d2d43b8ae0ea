"""Temporarily intercepts the calls of a method on one of the user's objects."""

import contextlib
import contextvars
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sized

from torch import Tensor, nn

from fused_ops import _pyg
from fused_ops._torch import capturing

Handler = Callable[[Callable[..., object], tuple[object, ...], dict[str, object]], object]
CALL = "__call__"
# Set during an observation or a dry run, so that captured code inside it runs as written.
bypassed = contextvars.ContextVar("bypassed", default=False)


class Interceptor:
    """Lies in the `__dict__` of `owner`, and hands the calls of one thread to `handler`.

    In any other thread, and once it is uninstalled, it is the method itself.
    """

    def __init__(self, owner: object, method: str, handler: Handler) -> None:
        self.__self__, self._method, self._handler = owner, method, handler
        is_call = method == CALL and isinstance(owner, nn.Module)
        self._key = capturing.MODULE_CALL if is_call else method
        self._name = capturing.UNWRAPPED_MODULE_CALL if is_call else method
        # The instance attribute that this one covers, such as a scheduler's wrapper of `step`.
        self._hidden: Callable[..., object] | None = None
        self._thread: int | None = None

    @property
    def __wrapped__(self) -> Callable[..., object]:
        owner = self.__self__
        return self._hidden or types.MethodType(getattr(type(owner), self._name), owner)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if self._thread != threading.get_ident():
            return self.__wrapped__(*args, **kwargs)
        return self._handler(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[object, ...]:
        """Gives a copy of the owner, which another thread may make, its own method."""
        return getattr, (self.__self__, self._name)

    def would_hide_something(self) -> bool:
        """Tells whether the owner has such an attribute of its own, as after `module.compile()`."""
        found = vars(self.__self__).get(self._key)
        return found is not None and type(found) is not Interceptor

    def install(self) -> None:
        attributes = vars(self.__self__)
        if type(found := attributes.get(self._key)) is not Interceptor or found is self:
            self._hidden = self._hidden if found is self else found
            self._thread, attributes[self._key] = threading.get_ident(), self

    def uninstall(self) -> None:
        attributes = vars(self.__self__)
        if self._thread == threading.get_ident():
            self._thread = None
            if attributes.get(self._key) is self and self._hidden is None:
                del attributes[self._key]
            elif attributes.get(self._key) is self:
                attributes[self._key] = self._hidden


def hidden_from_copies(owner: nn.Module) -> Interceptor:
    """Returns an interceptor that keeps all others out of the module's copies and pickles."""

    def state(stock: Callable[..., object], *_: object) -> object:
        if type(found := stock()) is not dict:
            return found
        return {name: value for name, value in found.items() if type(value) is not Interceptor}

    return Interceptor(owner, "__getstate__", state)


class _Globals:
    """Lets an interceptor lie among a module's globals, in front of a builtin."""

    def __init__(self, namespace: dict[str, object]) -> None:
        self.__dict__ = namespace

    def len(self, value: Sized) -> int:
        return len(value)


def following_len(namespace: dict[str, object]) -> Interceptor:
    """Returns a `len` that can give a symbolic size, which the builtin would make a number."""

    def length(stock: Callable[..., object], args: tuple[object, ...], _: object) -> object:
        (value,) = args
        return value.size(0) if type(value) is Tensor and value.dim() else stock(value)

    return Interceptor(_Globals(namespace), "len", length)


def passing_by(is_passed: Callable[[object], bool]) -> Interceptor:
    """Has `Data.to`, `Data.clone` and their like leave alone each attribute that `is_passed`."""

    def apply(stock: Callable[..., object], args: tuple[object, ...], _: object) -> object:
        value, function = args
        is_pygs = str(getattr(function, "__module__", "")).startswith("torch_geometric.data.")
        return value if is_pygs and is_passed(value) else stock(value, function)

    return Interceptor(_Globals(vars(sys.modules[_pyg.STORAGE])), _pyg.APPLY, apply)


@contextlib.contextmanager
def installed(interceptors: Iterable[Interceptor]) -> Iterator[None]:
    interceptors = [*interceptors]
    try:
        for interceptor in interceptors:
            interceptor.install()
        yield
    finally:
        for interceptor in interceptors:
            interceptor.uninstall()
