"""A bitonic sort of one tile of integers, in half the instructions of `tl.sort`."""

import triton
import triton.language as tl


@triton.constexpr_function
def _log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


@triton.jit
def _order_pairs(keys: tl.tensor, STRIDE: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """Puts the smaller key first in each pair that is STRIDE apart."""
    SIZE: tl.constexpr = keys.shape[0]
    if STRIDE < SIZE // WARPS:
        pairs = keys.reshape(SIZE // (2 * STRIDE), 2, STRIDE)
        low, high = tl.min(pairs, 1, keep_dims=True), tl.max(pairs, 1, keep_dims=True)
        return tl.where(tl.arange(0, 2)[None, :, None] == 0, low, high).reshape(SIZE)
    else:  # between warps a gather takes one trip through shared memory, and a reduction takes two
        place = tl.arange(0, SIZE)
        other = tl.gather(keys, place ^ STRIDE, 0)
        return tl.where(place & STRIDE == 0, tl.minimum(keys, other), tl.maximum(keys, other))


@triton.jit
def bitonic_sort(keys: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Returns the keys in ascending order."""
    place = tl.arange(0, keys.shape[0])
    for level in tl.static_range(1, _log2(keys.shape[0]) + 1):
        # Every other run is to descend, so its keys are complemented meanwhile.
        complement = -(place >> level & 1)
        keys ^= complement
        for step in tl.static_range(level):
            keys = _order_pairs(keys, 1 << (level - 1 - step), WARPS)
        keys ^= complement
    return keys
