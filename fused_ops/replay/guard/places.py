"""A place in Python that holds values, and whether it still holds the same."""

import numbers
from collections.abc import Callable, Iterable, Iterator

from fused_ops.replay.guard.arguments import PLAIN


class Reading:
    """Values that no container shows."""

    def __init__(self, read: Callable[[], Iterable[object]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[object]:
        return iter(self._read())


class Place:
    def __init__(self, label: str, now: Iterable[object], keys: Iterable[object] = ()) -> None:
        """`now` shows the values at any time. They may have `keys`, for messages."""
        self.label, self.now, self.before = label, now, list(now)
        self.labels = [f"{label}.{key}" for key in keys] or [label] * len(self.before)

    def change(self) -> str | None:
        now = list(self.now)
        if len(now) != len(self.before):
            return self.label
        pairs = zip(self.labels, now, self.before, strict=True)
        return next((label for label, new, old in pairs if not is_same(new, old)), None)


def is_same(new: object, old: object) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if isinstance(new, tuple) and isinstance(old, tuple):
        return len(new) == len(old) and all(map(is_same, new, old))
    return (type(new) in PLAIN or isinstance(new, numbers.Number)) and new == old
