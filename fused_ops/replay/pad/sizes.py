"""What follows from the way in which a size came about: its capacity, and who knows its count."""

import collections
import math
from collections.abc import Iterator, Mapping

from fused_ops.replay.trace import DERIVED, Dim, Joined, Selected, Value

Size = int | Dim
Counts = Mapping[Dim, int]
SPARE = 2  # entries of padding that every dim has, for padded indices to lead to
LEAST = 2  # torch treats sizes of 0 and 1 apart: they broadcast, and batch norm refuses them


def capacity(size: Size, capacities: Counts) -> int:
    """Returns the padded length of `size`, given those of the host's dims."""
    if isinstance(size, Selected):
        entries = math.prod(capacity(length, capacities) for length in size.mask.shape)
        return entries if size.mask.padded_axes() else entries + SPARE
    if isinstance(size, Joined):
        return sum(capacity(part, capacities) for part in size.parts)
    return capacities[size] if isinstance(size, Dim) else size


def padded_shape(value: Value, capacities: Counts) -> tuple[int, ...]:
    """Returns the shape that `value` has in a recording."""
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
        return max(sum(map(least_count, size.parts)), 0)
    return LEAST if isinstance(size, Dim) else size


def is_host_dim(size: Size) -> bool:
    """Tells whether the host sends the count of `size`, and chooses its capacity."""
    return type(size) is Dim


def is_known_to_the_host(size: Size) -> bool:
    """Tells whether `size` follows from the host's dims alone."""
    return not any(term is DERIVED or isinstance(term, Selected) for term in terms_of(size))


def terms_of(*sizes: Size, less: Size = 0) -> dict[Dim | None, int]:
    """Returns how often each dim is in the sum of `sizes` minus `less`. None holds the constant."""
    terms = collections.Counter[Dim | None]()
    for size in sizes:
        if isinstance(size, Joined):
            terms.update(terms_of(*size.parts))
        else:
            terms.update({size: 1} if isinstance(size, Dim) else {None: size})
    if less != 0:
        terms.subtract(terms_of(less))
    return {term: copies for term, copies in terms.items() if copies}
