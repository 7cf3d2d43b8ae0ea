"""What `explain` records and returns."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn


class Row(NamedTuple):
    name: str
    layer: str
    path: str  # "fused layer", "fused aggregation", "stock" or "not called"
    reason: str  # why it went no further than that


class Report(tuple[Row, ...]):
    """One row for each layer and each way that it went. Prints as a table."""

    def __repr__(self) -> str:
        # A module's name is the user's text: escaped, it cannot break a row or steer a terminal.
        rows = [[_printable(cell) for cell in row] for row in (Row._fields, *self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


Calls = dict[nn.Module, list[tuple[str, str]]]
_calls: contextvars.ContextVar[Calls | None] = contextvars.ContextVar("calls", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Calls]:
    calls: Calls = {}
    token = _calls.set(calls)
    try:
        with torch.compiler.set_stance("force_eager"):  # compiled code records nothing
            yield calls
    finally:
        _calls.reset(token)


def record(layer: nn.Module, path: str, reason: str = "") -> None:
    if not torch.compiler.is_compiling() and (calls := _calls.get()) is not None:
        calls.setdefault(layer, []).append((path, reason))
