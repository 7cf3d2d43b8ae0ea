"""A barrier for all the programs of a cooperative launch, which needs no memory to be zeroed.

The driver gives each such launch a counter, the one behind CUDA's `grid.sync()`. Its place and use
are compiled into every CUDA program that calls that, so drivers cannot change them: arrivals add
up to 2^31, which flips the top bit and leaves the others zero for the next barrier.
"""

import triton
import triton.language as tl

_WORKSPACE = tl.constexpr(
    "{ .reg .b32 low, high; mov.b32 high, %envreg1; mov.b32 low, %envreg2; "
    "mov.b64 $0, {low, high}; }"
)


@triton.jit
def wait_for_all() -> None:
    """Waits for every program and its writes."""
    tl.debug_barrier()
    others = tl.num_programs(0) - 1
    if others > 0:
        workspace = tl.inline_asm_elementwise(_WORKSPACE, "=l", [], tl.int64, True, 1)
        counter = workspace.to(tl.pointer_type(tl.int32)) + 1
        share = tl.where(tl.program_id(0) == 0, 0x7FFFFFFF - (others - 1), 1)
        before = tl.atomic_add(counter, share, sem="acq_rel")
        now = before + share
        while (now ^ before) >= 0:
            now = tl.atomic_add(counter, 0, sem="acquire")
        tl.debug_barrier()
