"""Carries out a list of short copies, which make a loader's batch; see csrc/pieces.h."""

import triton
import triton.language as tl


@triton.jit
def copy_pieces(pieces: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Copies one piece in each program. The list holds addresses, so one binary serves all data."""
    piece = pieces + 6 * tl.program_id(0).to(tl.int64)
    word_bytes = tl.load(piece + 5)
    if word_bytes == 8:
        _copy(piece, tl.int64, BLOCK)
    elif word_bytes == 4:
        _copy(piece, tl.int32, BLOCK)
    elif word_bytes == 2:
        _copy(piece, tl.int16, BLOCK)
    else:
        _copy(piece, tl.int8, BLOCK)


@triton.jit
def _copy(piece: tl.tensor, WORD: tl.constexpr, BLOCK: tl.constexpr) -> None:
    address = tl.load(piece)
    source, target = address.to(tl.pointer_type(WORD)), tl.load(piece + 1).to(tl.pointer_type(WORD))
    count, stride, increment = tl.load(piece + 2), tl.load(piece + 3), tl.load(piece + 4)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK).to(tl.int64)
        words = tl.load(source + at * stride, (at < count) & (address != 0), other=0)
        tl.store(target + at * stride, words + increment.to(WORD), at < count)
