"""Chooses the sizes that batches are padded to."""

import math
import operator
from collections.abc import Collection, Sequence

from fused_ops.replay.pad.sizes import SPARE

Bucket = tuple[int, ...]  # a size for each dim
MOST = 6  # buckets for one program
_HEADROOM, _STEP = 1 / 16, 64  # batches of 128 molecules differ by about 4%
_MOST_WASTE = 1 / 4


def choose(counts: Sequence[int], made: Collection[Bucket]) -> Bucket:
    """Returns the bucket for a batch: one of those that were `made`, or a new one."""
    needed = [*map(_needed, counts)]
    fitting = [bucket for bucket in made if all(map(operator.le, needed, bucket))]
    best = min(fitting, key=sum, default=None)
    is_full = len(made) >= MOST
    if best is not None and (is_full or sum(best) <= sum(counts) * (1 + _MOST_WASTE) + 4 * _STEP):
        return best
    # Batches that keep on growing must not each be recorded.
    headroom = _MOST_WASTE if is_full else _HEADROOM
    return tuple(math.ceil(size * (1 + headroom) / _STEP) * _STEP for size in needed)


def _needed(count: int) -> int:
    """Returns the least capacity for `count`. Padded edges need padded nodes to spread over."""
    return count + SPARE + count // 64
