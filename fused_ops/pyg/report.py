"""What `explain` records and returns."""

import contextlib
import contextvars
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fused_ops.ops.message import Message


class Finding(NamedTuple):
    """One way in which a layer, or a pass of something captured, has gone."""

    name: str
    layer: str
    # "fused layer", "fused aggregation", "fused attention", "stock" or "not called". Of a sum in a
    # compiled graph, "fused by the backend" or "left to Inductor". Of what is captured, "replayed"
    # or "eager", and "fused" for an optimizer's update on its own.
    path: str
    reason: str  # why it went no further than that
    qualified_layer: str = ""
    message: str = ""  # as it was recognised, such as "mean(w * x_j)"
    stage: str = ""  # of what is captured: "forward", "backward" or "update"
    calls: int = 0  # of what is captured, that went this way


class Report(tuple[Finding, ...]):
    """One row for each layer and each way that it went. Prints as a table."""

    def __repr__(self) -> str:
        cells = [(row.name, row.qualified_layer, row.path, row.message, row.reason) for row in self]
        # A module's name is the user's text: escaped, it cannot break a row or steer a terminal.
        header = "name", "layer", "path", "message", "note"
        rows = [[_printable(cell) for cell in row] for row in (header, *cells)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class Outcome(NamedTuple):
    path: str
    reason: str = ""
    message: str = ""


class Calls:
    """Holds, by each layer's id, the paths that it took and the reason to give if it took none."""

    def __init__(self) -> None:
        self.outcomes: defaultdict[int, list[Outcome]] = defaultdict(list)
        self.excuses: dict[int, str] = {}


_calls: contextvars.ContextVar[Calls | None] = contextvars.ContextVar("calls", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Calls]:
    token = _calls.set(calls := Calls())
    try:
        yield calls
    finally:
        _calls.reset(token)


def record(
    layer: object, path: str, reason: str, reduction: str = "", message: Message | None = None
) -> None:
    """Notes for `explain` which path a layer took. It does nothing outside `explain`."""
    if not torch.compiler.is_compiling() and (calls := _calls.get()) is not None:
        formula = "" if message is None else f"{reduction}({_formula(message)})"
        calls.outcomes[id(layer)].append(Outcome(path, reason, formula))


def record_call(layer: object, excuse: str) -> None:
    """Notes that a layer was called, with the reason that `explain` gives if it records no path."""
    if not torch.compiler.is_compiling() and (calls := _calls.get()) is not None:
        calls.excuses[id(layer)] = excuse


def _formula(message: Message) -> str:
    text = "x_j" if message.attr is None else "relu(x_j + e)" if message.relu else "x_j + e"
    if message.weight is None:
        return text
    return f"w * ({text})" if text == "x_j + e" else f"w * {text}"
