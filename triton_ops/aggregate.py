"""Chooses the tiles of the aggregation kernels, and launches them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triton_ops.aggregate_kernels import sum_pieces, sum_runs
from triton_ops.launch import (
    CACHED_LAUNCHES,
    Gpu,
    Kernel,
    Launch,
    Layout,
    Setting,
    between,
    ceil_div,
    describe,
    layout_key,
    layout_of,
    next_power_of_2,
    once_per,
)
from triton_ops.reductions import has_ties
from triton_ops.tiles import (
    NO_GATE,
    Gate,
    as_batches,
    as_column,
    column_layout,
    needs_float64,
    view_matrices,
    with_dense_rows,
)

_PARTIALS_AT_ONCE, _FINISH_WARPS = 12, 2
_EXTREME_REGISTERS = 96  # a max or min also holds its ties
Given = tuple[list[Layout | None], dict[str, Setting]]  # a kernel's operands and settings


class Plan(NamedTuple):
    lanes: int  # threads across a row
    spans: int  # accesses of a thread in a row
    unroll: int  # edges in flight
    warps: int
    registers: int  # with fewer, ptxas waits for each load before it issues the next
    piece_edges: int


@dataclasses.dataclass(frozen=True, eq=False)
class Operands:
    """What stays the same from one graph to the next."""

    batches: int
    width: int
    vec: int
    access: int  # the bytes of x in a vector
    sum_dtype: torch.dtype
    streams: int  # rows that are read for each edge
    extreme: bool
    partial_rows: int  # for each piece
    gpu: Gpu
    for_runs: Given
    for_pieces: Given


def choose_plan(operands: Operands, num_rows: int, num_cols: int, num_edges: int) -> Plan:
    vec, access = operands.vec, operands.access
    vectors, degree = operands.width // vec, num_edges / num_rows
    # A program lasts as long as its longest row, so it takes as few rows as will repay its launch.
    warps = 1 if vec == 8 or degree >= 32 else 2
    lanes, spans, unroll = 32, 1, 8 if degree >= 16 else 6
    if degree < 4:  # an index buys two accesses, or there would be too little in flight
        lanes, spans, unroll = 32 if access <= 4 else 8 if vectors % 32 else 16, 2, 2
    elif access == 16 and num_cols * vectors * access > 0.6 * operands.gpu.l2_bytes:
        lanes = 16  # a narrower slab of x is likelier to stay in L2
    elif access <= 4 and vectors > 128:
        spans, unroll = 4, 4
    lanes = min(lanes, next_power_of_2(vectors))
    spans = spans if vectors > lanes else 1
    if operands.streams > 1:
        unroll, registers = min(unroll, 4, 8 // spans), 112 if operands.streams < 4 else 168
    elif operands.extreme:
        registers = _EXTREME_REGISTERS
    else:
        registers = 64 if unroll < 8 and spans == 1 else 72
    # Longer pieces mean fewer partial sums, and a longer wait for the last of them.
    piece_edges = between(128, next_power_of_2(num_edges >> 14), 2048) if num_edges >> 16 else 64
    return Plan(lanes, spans, unroll, warps, registers, piece_edges)


def aggregate(
    x: Tensor,
    csr: Tensor,
    out: Tensor,
    num_edges: int,
    self_eps: float | None,
    eps: Tensor | None,
    x_dst: Tensor | None,
    reduce: str,
    weight: Tensor | None = None,
    attr: Tensor | None = None,
    relu: bool = False,
    gate: Gate = NO_GATE,
    best: Tensor | None = None,
    ties: Tensor | None = None,
) -> None:
    """Fills `out` [..., rows, F], which is not empty, and for a max or min `best` and `ties`."""
    gate_x, gate_attr, gate_weight, gate_relu, gate_best, gate_by_row = gate
    x, shape = with_dense_rows(x), out.shape
    if weight is not None or gate_weight is not None:
        weight, gate_weight = as_column(weight), as_column(gate_weight)
    edgewise: Sequence[Tensor | None] = weight, attr, gate_x, gate_attr, gate_weight, gate_best
    if len(shape) > 3:
        x, out = as_batches(x), as_batches(out)
        x_dst, best, ties, *edgewise = (
            it if it is None else as_batches(it) for it in (x_dst, best, ties, *edgewise)
        )
        shape = out.shape
    batches = shape[0] if len(shape) > 2 else 1
    options = batches, shape[-1], self_eps is not None, reduce, relu, gate_relu, gate_by_row
    operands = _describe(x, x_dst, out, csr, eps, best, options, *edgewise)
    size, sizes, run, finish = _schedule(operands, shape[-2], x.shape[-2], num_edges)
    x_dst = x if self_eps is not None and x_dst is None else x_dst
    partials = out.new_empty(size, dtype=operands.sum_dtype)
    scalars = *sizes, float(self_eps or 0)
    run(scalars, x, x_dst, out, partials, csr, eps, best, ties, *edgewise)
    finish(scalars, partials, x_dst, out, csr, eps, best, ties)


@once_per(layout_key)
def _describe(
    x: Tensor,
    x_dst: Tensor | None,
    out: Tensor,
    csr: Tensor,
    eps: Tensor | None,
    best: Tensor | None,  # its ties have the same layout
    options: tuple[int, int, bool, str, bool, bool, bool],
    *edgewise: Tensor | None,
) -> Operands:
    batches, width, self_term, reduce, relu, gate_relu, gate_by_row = options
    weight, attr, gate_x, gate_attr, gate_weight, gate_best = edgewise
    double = needs_float64(x, out, x_dst, *edgewise)
    vec, matrices = view_matrices(x, x_dst, out, best, attr, gate_x, gate_attr, gate_best)
    sources, targets, results, bests, attrs, *gates, gate_bests = map(layout_of, matrices)
    if self_term and x_dst is None:
        targets = sources
    sum_dtype = torch.float64 if double else torch.float32
    vectors = width // vec
    partials = Layout(sum_dtype, strides=(vectors, batches * vectors, 1))
    common = layout_of(csr), layout_of(eps), bests, bests
    per_edge = column_layout(weight), attrs, *gates, column_layout(gate_weight), gate_bests
    gpu = describe(x.device)
    shared: dict[str, Setting] = {
        "VEC": vec,
        "DOUBLE": double,
        "REDUCE": reduce,
        "WITH_IDS": any(it is not None for it in (weight, attr, gate_attr, gate_weight)),
        "OVERLAP": gpu.overlaps_launches,
        "launch_pdl": gpu.overlaps_launches,
    }
    for_runs = (
        [sources, targets, results, partials, *common, *per_edge],
        shared | {"RELU": relu, "GATE_RELU": gate_relu, "GATE_BY_ROW": gate_by_row},
    )
    gathered = x, attr, gate_attr, gate_best if gate_by_row else gate_x
    return Operands(
        batches,
        width,
        vec,
        vec * x.element_size(),
        sum_dtype,
        sum(it is not None for it in gathered),
        has_ties(reduce),
        1 if best is None else 2,
        gpu,
        for_runs,
        ([partials, targets, results, *common], shared),
    )


@functools.lru_cache(CACHED_LAUNCHES)
def _schedule(
    operands: Operands, num_rows: int, num_cols: int, num_edges: int
) -> tuple[int, tuple[int, ...], Callable[..., None], Callable[..., None]]:
    """The number of partial sums, the kernels' sizes, and each launch with its programs."""
    plan = choose_plan(operands, num_rows, num_cols, num_edges)
    runs, pieces = _tilings(operands, plan)
    num_pieces = ceil_div(num_edges, plan.piece_edges)
    run_groups = ceil_div(num_pieces, runs.slots) + ceil_div(num_rows, runs.slots)
    piece_groups = max(ceil_div(num_pieces, pieces.slots), 1)
    return (
        num_pieces * operands.partial_rows * operands.batches * operands.width,
        (num_rows, num_cols, num_edges, operands.width // operands.vec, plan.piece_edges),
        functools.partial(runs.launch, runs.slabs * run_groups),
        functools.partial(pieces.launch, pieces.slabs * piece_groups),
    )


class Tiling(NamedTuple):
    launch: Launch
    slots: int
    slabs: int  # batches times tiles of columns


@functools.lru_cache(CACHED_LAUNCHES)
def _tilings(operands: Operands, plan: Plan) -> tuple[Tiling, Tiling]:
    def tiling(
        kernel: Kernel, given: Given, lanes: int, columns: int, warps: int, **settings: int
    ) -> Tiling:
        (layouts, shared), slots = given, 32 * warps // lanes
        settings |= {"LANES": lanes, "SLOTS": slots, "num_warps": warps}
        launch = Launch(kernel, layouts, **shared, **settings)
        return Tiling(launch, slots, operands.batches * ceil_div(operands.width, lanes * columns))

    lanes, spans, unroll, warps, registers, _ = plan
    settings = {"SPANS": spans, "UNROLL": unroll, "maxnreg": registers}
    runs = tiling(sum_runs, operands.for_runs, lanes, spans * operands.vec, warps, **settings)
    vec = min(operands.vec, 16 // operands.sum_dtype.itemsize)
    lanes = between(8, next_power_of_2(operands.width // vec), 32)  # fewer are too few to audit
    unroll = _PARTIALS_AT_ONCE // operands.partial_rows
    settings = {"SUM_VEC": vec, "UNROLL": unroll, "maxnreg": 96}
    return runs, tiling(sum_pieces, operands.for_pieces, lanes, vec, _FINISH_WARPS, **settings)
