"""Counts how the calls of something captured have gone, for `explain`."""

import collections
from typing import NamedTuple

from fused_ops.replay.trace import GraphBreak

_MOST_REASONS = 64  # labels and errors are the user's text, and may be new at each call


class Outcome(NamedTuple):
    stage: str  # "forward", "backward" or "update"
    path: str  # "replayed", "fused" or "eager"
    reason: str = ""


class Tally(collections.Counter[Outcome]):
    def add(self, stage: str, path: str, reason: str = "") -> None:
        outcome = Outcome(stage, path, reason)
        is_full = len(self) >= _MOST_REASONS and outcome not in self
        self[Outcome(stage, path, "of other causes") if is_full else outcome] += 1

    def add_backward(self, reason: str) -> None:
        """Counts the backward pass of a replayed forward pass."""
        self.add("backward", "eager" if reason else "replayed", reason)


def describe(graph_break: GraphBreak) -> str:
    line = graph_break.line
    return str(graph_break) if line is None else f"{line.file}:{line.number}: {graph_break}"
