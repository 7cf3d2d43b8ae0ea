"""Chooses the tiles of the whole layer's kernels, and launches them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from triton_ops.gin_layer_kernels import layer_tiles, sum_long_rows
from triton_ops.launch import (
    CACHED_LAUNCHES,
    Gpu,
    Launch,
    Layout,
    Matrix,
    ceil_div,
    describe,
    layout_key,
    layout_of,
    next_power_of_2,
    once_per,
)
from triton_ops.tiles import as_batches, view_matrices, with_dense_rows

Linear = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # weight, bias, scale, shift
_LEAST_SIDE = 16  # of a factor of `tl.dot`
_REGISTER_FILE, _PIECE_THREADS = 1 << 16, 128


class Plan(NamedTuple):
    # Rows in a tile. With 64 Triton would use Hopper's wgmma, and the ptxas of CUDA 12.8 can
    # miscompile two of those in a row: the second reads its operand from a stray address.
    slots: int
    warps: int
    unroll: int  # edges in flight
    registers: int


class Options(NamedTuple):
    batches: int
    widths: tuple[int, int, int]  # of x, the hidden layer and the result
    self_term: bool
    reduce: str
    final_relu: bool
    tf32: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Operands:
    """What stays the same from one graph to the next."""

    options: Options
    on_tensor_cores: bool
    vecs: tuple[int, int, int, int]  # of x, each weight and the result
    layouts: list[Layout | None]
    gpu: Gpu

    @property
    def lanes(self) -> int:
        return _padded(self.options.widths[0]) // self.vecs[0]


def _padded(width: int) -> int:
    return max(next_power_of_2(width), _LEAST_SIDE)


def choose_plan(operands: Operands, num_rows: int) -> Plan:
    lanes, wide = operands.lanes, max(operands.options.widths) > 32
    share = num_rows / operands.gpu.multiprocessors
    if wide and not operands.on_tensor_cores and share <= 256:
        return Plan(32, 16, 8, 128)  # such weights are slow to read, so few programs read them
    if lanes > 8:  # a thread has several rows
        return Plan(16, 8, 4, 80) if lanes > 16 else Plan(16, 4, 4, 96)
    if wide:  # once tiles wait for their turn, more programs are worth more than registers
        return Plan(16, 4, 6, 96 if share <= 5 * 16 else 80)
    return Plan(16, max(lanes // 2, 2), 8, 96)


def gin_layer(
    x: Tensor,
    csr: Tensor,
    out: Tensor,
    num_edges: int,
    self_eps: float | None,
    eps: Tensor | None,
    x_dst: Tensor | None,
    reduce: str,
    first: Linear,
    second: Linear,
    final_relu: bool,
    tf32: bool,
) -> None:
    """Fills `out` [..., rows, O], which is not empty."""
    x, shape = with_dense_rows(x), out.shape
    if len(shape) > 3:
        x, out = as_batches(x), as_batches(out)
        x_dst = None if x_dst is None else as_batches(x_dst)
        shape = out.shape
    *_, num_cols, width = x.shape
    batches, widths = shape[0] if len(shape) > 2 else 1, (width, first[0].shape[0], shape[-1])
    options = batches, widths, self_eps is not None, reduce, final_relu, tf32
    operands = _describe(x, csr, x_dst, eps, out, options, *first, *second)
    size, sum_pieces, sizes, run = _schedule(operands, shape[-2], num_cols, num_edges)
    x_dst = x if self_eps is not None and x_dst is None else x_dst
    partials = out.new_empty(size, dtype=torch.float32)
    sum_pieces(x, partials, csr)
    run((*sizes, float(self_eps or 0)), x, partials, csr, x_dst, eps, out, *first, *second)


@once_per(layout_key)
def _describe(
    x: Tensor,
    csr: Tensor,
    x_dst: Tensor | None,
    eps: Tensor | None,
    out: Tensor,
    given: tuple[int, tuple[int, int, int], bool, str, bool, bool],
    *parameters: Tensor | None,
) -> Operands:
    options = Options(*given)
    vec, matrices = view_matrices(x, x_dst)
    sources, targets = map(layout_of, matrices)
    if options.self_term and x_dst is None:
        targets = sources
    vectors = options.widths[0] // vec
    partials = Layout(torch.float32, strides=(vectors, options.batches * vectors, 1))
    out_vec, (results,) = view_matrices(out)
    on_tensor_cores = out.dtype is not torch.float32 or options.tf32
    vec1, first = _describe_linear(on_tensor_cores, *parameters[:4])
    vec2, second = _describe_linear(on_tensor_cores, *parameters[4:])
    layouts = [sources, partials, layout_of(csr), targets, layout_of(eps), layout_of(results)]
    vecs = vec, vec1, vec2, out_vec
    return Operands(options, on_tensor_cores, vecs, layouts + first + second, describe(x.device))


def _describe_linear(
    on_tensor_cores: bool, weight: Tensor | None, *vectors: Tensor | None
) -> tuple[int, list[Layout | None]]:
    assert weight is not None
    vec, (matrix,) = view_matrices(weight)
    if not on_tensor_cores:
        # Read in vectors, it would lie in shared memory so that a warp's FMAs wait on one bank.
        vec, matrix = 1, Matrix(weight, 0, *weight.stride())
    rest = [None if it is None else Layout(it.dtype, False, it.stride()) for it in vectors]
    return vec, [layout_of(matrix), *rest]


@functools.lru_cache(CACHED_LAUNCHES)
def _schedule(
    operands: Operands, num_rows: int, num_cols: int, num_edges: int
) -> tuple[int, Callable[..., None], tuple[int, ...], Callable[..., None]]:
    """The number of partial sums, their launch, and the layer's sizes and launch."""
    plan = choose_plan(operands, num_rows)
    # A tile lasts as long as its longest run. Only the memory for their sums calls for longer ones.
    piece_edges = 128 if num_edges >> 24 else 64
    pieces, piece_slots, layer = _launches(operands, plan)
    (batches, (width, hidden, outputs), *_), vecs = operands.options, operands.vecs
    vectors, *others = (a // b for a, b in zip((width, width, hidden, outputs), vecs, strict=True))
    sizes = num_rows, num_cols, num_edges, vectors, piece_edges
    num_pieces, tiles = ceil_div(num_edges, piece_edges), ceil_div(num_rows, plan.slots)
    resident = _REGISTER_FILE // (plan.registers * 32 * plan.warps) * operands.gpu.multiprocessors
    programs = min(tiles, ceil_div(resident, batches))
    return (
        num_pieces * batches * width,
        functools.partial(pieces, batches * max(ceil_div(num_pieces, piece_slots), 1), sizes),
        (*sizes, batches, *others),
        functools.partial(layer, batches * programs),
    )


@functools.lru_cache(CACHED_LAUNCHES)
def _launches(operands: Operands, plan: Plan) -> tuple[Launch, int, Launch]:
    options, overlap = operands.options, operands.gpu.overlaps_launches
    (vec, vec1, vec2, out_vec), lanes = operands.vecs, operands.lanes
    shared = {"VEC": vec, "LANES": lanes, "OVERLAP": overlap, "launch_pdl": overlap}
    piece_slots = _PIECE_THREADS // lanes
    pieces = Launch(
        sum_long_rows,
        operands.layouts[:3],
        **shared,
        SLOTS=piece_slots,
        UNROLL=8,
        THREADS=_PIECE_THREADS,
        num_warps=_PIECE_THREADS // 32,
        maxnreg=72,
    )
    layer = Launch(
        layer_tiles,
        operands.layouts,
        **shared,
        SLOTS=plan.slots,
        UNROLL=plan.unroll,
        VEC1=vec1,
        VEC2=vec2,
        OUT_VEC=out_vec,
        HIDDEN=_padded(options.widths[1]),
        OUTPUTS=_padded(options.widths[2]),
        REDUCE=options.reduce,
        FINAL_RELU=options.final_relu,
        PRECISION="tf32" if options.tf32 else "ieee",
        num_warps=plan.warps,
        maxnreg=plan.registers,
    )
    return pieces, piece_slots, layer
