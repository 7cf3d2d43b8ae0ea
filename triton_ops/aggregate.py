"""Chooses the tiles of the aggregation kernels, and launches them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.aggregate_kernels import sum_pieces, sum_runs
from triton_ops.launch import (
    CACHED_LAUNCHES,
    Gpu,
    Kernel,
    Key,
    Launch,
    Layout,
    between,
    ceil_div,
    describe,
    layout_key,
    layout_of,
    next_power_of_2,
    once_per,
)
from triton_ops.tiles import (
    as_batches,
    needs_float64,
    view_matrices,
    with_dense_rows,
)

_PIECES_AT_ONCE, _FINISH_WARPS = 12, 2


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
    edge_features: bool
    gpu: Gpu
    for_runs: tuple[list[Layout | None], dict[str, Any]]  # a kernel's operands and settings
    for_pieces: tuple[list[Layout | None], dict[str, Any]]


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
    if operands.edge_features:
        unroll, registers = min(unroll, 4, 8 // spans), 112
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
    mean: bool,
    weight: Tensor | None,
    attr: Tensor | None,
    relu: bool,
    gate_x: Tensor | None,
    gate_attr: Tensor | None,
    gate_by_row: bool,
) -> None:
    """Fills `out` [..., rows, F], which is not empty; see `fused_ops::aggregate`."""
    tensors: list[Any] = [with_dense_rows(x), x_dst, out, attr, gate_x, gate_attr, None]
    if weight is not None:
        tensors[-1] = weight.unsqueeze(-1)
    if x.dim() > 3:
        tensors = [it if it is None else as_batches(it) for it in tensors]
    x, x_dst, out, attr, gate_x, gate_attr, weight = tensors
    *batches, num_rows, width = out.shape
    options = self_eps is not None, mean, relu, gate_by_row
    operands = _describe(*tensors, csr, eps, *options, width, *batches)
    size, sizes, run, finish = _schedule(operands, num_rows, x.shape[-2], num_edges)
    own = x if self_eps is not None and x_dst is None else x_dst
    partials = out.new_empty(size, dtype=operands.sum_dtype)
    scalars = *sizes, float(self_eps or 0)
    run(scalars, x, own, out, partials, csr, eps, weight, attr, gate_x, gate_attr)
    finish(scalars, partials, own, out, csr, eps)


def aggregate_plainly(
    x: Tensor, csr: Tensor, num_edges: int, eps: Tensor, dtype: torch.dtype
) -> Tensor:
    """`aggregate` for [N, F] features and `eps` alone, with less work for the host."""
    x = with_dense_rows(x)
    shape = x.shape
    out = x.new_empty(size=shape, dtype=dtype)
    operands = _describe_plain(x, out, csr, eps, shape[1])
    size, sizes, run, finish = _schedule(operands, shape[0], shape[0], num_edges)
    partials = out.new_empty(size, dtype=operands.sum_dtype)
    scalars = *sizes, 0.0
    run(scalars, x, x, out, partials, csr, eps, None, None, None, None)
    finish(scalars, partials, x, out, csr, eps)
    return out


def _plain_key(x: Tensor, out: Tensor, csr: Tensor, eps: Tensor, width: int) -> Key:
    """Quicker than `layout_key`: `out` is new, and only x has a stride to tell."""
    misaligned = x.data_ptr() % 16, csr.data_ptr() % 16, eps.data_ptr() % 16
    return x.get_device(), width, x.stride(0), x.dtype, out.dtype, eps.dtype, misaligned


@once_per(_plain_key)
def _describe_plain(x: Tensor, out: Tensor, csr: Tensor, eps: Tensor, width: int) -> Operands:
    tensors = x, None, out, None, None, None, None, csr, eps
    return _describe(*tensors, True, False, False, False, width)


@once_per(layout_key)
def _describe(
    x: Tensor,
    x_dst: Tensor | None,
    out: Tensor,
    attr: Tensor | None,
    gate_x: Tensor | None,
    gate_attr: Tensor | None,
    weight: Tensor | None,
    csr: Tensor,
    eps: Tensor | None,
    self_term: bool,
    mean: bool,
    relu: bool,
    gate_by_row: bool,
    width: int,
    batches: int = 1,
) -> Operands:
    double = needs_float64(x, out, x_dst, weight, attr, gate_x, gate_attr)
    vec, matrices = view_matrices(x, x_dst, out, attr, gate_x, gate_attr)
    sources, targets, results, *features = map(layout_of, matrices)
    if self_term and x_dst is None:
        targets = sources
    weights = None if weight is None else layout_of(view_matrices(weight)[1][0])
    sum_dtype, vectors = torch.float64 if double else torch.float32, width // vec
    partials = Layout(sum_dtype, strides=(vectors, batches * vectors, 1))
    graph = layout_of(csr), layout_of(eps)
    gpu, edge_features = describe(x.device), attr is not None or gate_attr is not None
    overlap = gpu.overlaps_launches
    shared = {"VEC": vec, "DOUBLE": double, "MEAN": mean, "OVERLAP": overlap, "launch_pdl": overlap}
    for_runs = (
        [sources, targets, results, partials, *graph, weights, *features],
        shared | {"RELU": relu, "GATE_BY_ROW": gate_by_row},
    )
    for_pieces = (
        [partials, targets, results, *graph],
        shared | {"WITH_IDS": weight is not None or edge_features},
    )
    access = vec * x.element_size()
    return Operands(
        batches, width, vec, access, sum_dtype, edge_features, gpu, for_runs, for_pieces
    )


@functools.lru_cache(CACHED_LAUNCHES)
def _schedule(operands: Operands, num_rows: int, num_cols: int, num_edges: int) -> tuple[Any, ...]:
    """The number of partial sums, the kernels' sizes, and each launch with its programs."""
    plan = choose_plan(operands, num_rows, num_cols, num_edges)
    runs, pieces = _tilings(operands, plan)
    num_pieces = ceil_div(num_edges, plan.piece_edges)
    run_groups = ceil_div(num_pieces, runs.slots) + ceil_div(num_rows, runs.slots)
    piece_groups = max(ceil_div(num_pieces, pieces.slots), 1)
    return (
        num_pieces * operands.batches * operands.width,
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
        kernel: Kernel, given: Any, lanes: int, columns: int, warps: int, **settings: int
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
    settings = {"SUM_VEC": vec, "UNROLL": _PIECES_AT_ONCE, "maxnreg": 96}
    return runs, tiling(sum_pieces, operands.for_pieces, lanes, vec, _FINISH_WARPS, **settings)
