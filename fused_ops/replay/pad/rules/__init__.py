"""What each of torch's functions, and each of our operators, needs so that padding never shows."""

from fused_ops.replay.pad.rules import (
    indexing,
    layers,
    losses,
    operators,
    pointwise,
    reductions,
    selection,
    shapes,
)
from fused_ops.replay.pad.rules.table import RULES, apply

__all__ = [
    "RULES",
    "apply",
    "indexing",
    "layers",
    "losses",
    "operators",
    "pointwise",
    "reductions",
    "selection",
    "shapes",
]
