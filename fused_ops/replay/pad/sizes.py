"""What follows from the way in which a size came about: its capacity, and who knows its count."""

import math
from collections.abc import Iterator, Mapping

from fused_ops.replay.trace import Dim, Joined, Selected, Value

Size = int | Dim
Sizes = Mapping[Dim, int]
SPARE = 2  # entries of padding that every dim has, for padded indices to lead to
LEAST = 2  # torch treats sizes of 0 and 1 apart: they broadcast, and batch norm refuses them


def capacity(size: Size, capacities: Sizes) -> int:
    """Returns the padded length of `size`, given those of the host's dims."""
    if isinstance(size, Selected):
        entries = math.prod(capacity(length, capacities) for length in size.mask.shape)
        return entries if size.mask.padded_axes() else entries + SPARE
    if isinstance(size, Joined):
        return sum(capacity(part, capacities) for part in size.parts)
    return capacities[size] if isinstance(size, Dim) else size


def padded_shape(value: Value, capacities: Sizes) -> tuple[int, ...]:
    return tuple(capacity(size, capacities) for size in value.shape)


def host_dims(size: Size) -> Iterator[Dim]:
    """Yields the host's dims from which the capacity of `size` follows."""
    if isinstance(size, (Selected, Joined)):
        for part in size.mask.shape if isinstance(size, Selected) else size.parts:
            yield from host_dims(part)
    elif isinstance(size, Dim):
        yield size


def least_count(size: Size) -> int:
    """Returns the fewest live entries that `size` has in any call that is replayed."""
    if isinstance(size, Selected):
        return 0
    if isinstance(size, Joined):
        return sum(map(least_count, size.parts))
    return LEAST if isinstance(size, Dim) else size


def is_host_dim(size: Size) -> bool:
    return type(size) is Dim
