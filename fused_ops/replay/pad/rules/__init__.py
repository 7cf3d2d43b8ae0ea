"""What each of torch's functions, and each of our operators, needs so that padding never shows."""

from fused_ops.replay.pad.rules import (
    attention,
    indexing,
    layers,
    losses,
    operators,
    pointwise,
    reductions,
    reshapes,
    selection,
    sequences,
    shapes,
    subscripts,
)
from fused_ops.replay.pad.rules.table import RULES, apply

PURE = {name for name, rule in RULES.items() if rule.is_pure}
PURE |= {*operators.AGGREGATIONS, *operators.SORTS}

__all__ = [
    "PURE",
    "RULES",
    "apply",
    "attention",
    "indexing",
    "layers",
    "losses",
    "operators",
    "pointwise",
    "reductions",
    "reshapes",
    "selection",
    "sequences",
    "shapes",
    "subscripts",
]
