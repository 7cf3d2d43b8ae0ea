"""Chooses between our radix sort and torch's, and launches it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from triton_ops.launch import (
    CACHED_LAUNCHES,
    INTERPRETED,
    Launch,
    Layout,
    ceil_div,
    describe,
)
from triton_ops.sort_edges_kernels import radix_sort

# Every supported GPU holds this many threads of this many registers on a multiprocessor.
_RESIDENT_THREADS, _REGISTERS = 1024, 64
# Beyond this many edges times passes, torch's radix sort repays its many launches.
_LIBRARY_SORT_WORK = 1 << 20


class Plan(NamedTuple):
    passes: int
    bits: int  # of a digit
    tile: int
    warps: int
    fan_out: int  # of the search for each row's first edge


def _key_bits(num_rows: int) -> int:
    return max((num_rows - 1).bit_length(), 1)


def choose_plan(num_rows: int, num_edges: int) -> Plan:
    key_bits = _key_bits(num_rows)
    passes = ceil_div(key_bits, 8)
    bits = max(ceil_div(key_bits, passes), 6)
    return Plan(passes, bits, 512 if num_edges >> 15 else 256, 4, 4 if num_rows >> 15 else 8)


class Sorter:
    """Sorts at least one edge by `edge_index[row_axis]`; `size` is (sources, targets).

    `edge_index[sorted_axis]` is ascending already, which is checked.
    """

    def __init__(
        self,
        size: tuple[int, int],
        num_edges: int,
        row_axis: int,
        with_ids: bool,
        sorted_axis: int | None,
        device: torch.device,
    ) -> None:
        num_rows, num_cols = size[row_axis], size[1 - row_axis]
        passes, bits, tile, warps, fan_out = choose_plan(num_rows, num_edges)
        passes = 0 if sorted_axis == row_axis else passes
        passes_t = 0 if sorted_axis == 1 - row_axis else ceil_div(_key_bits(num_cols), bits)
        tiles, threads = ceil_div(num_edges, tile), 32 * warps
        resident = describe(device).multiprocessors * (_RESIDENT_THREADS // threads)
        useful = max(tiles, 1 << bits, ceil_div(num_rows, threads))
        self._programs = 1 if INTERPRETED else min(useful, resident)  # it runs one at a time
        self._scratch_size = max(tiles * ((4 + with_ids) * tile + (1 << bits)), self._programs)
        self._by_library = passes * num_edges > _LIBRARY_SORT_WORK
        self._row_axis, self._sizes = row_axis, (num_edges, num_rows, num_cols)
        self._passes = passes, passes_t
        self._variant = device, with_ids, tile, bits, warps, fan_out

    def sort(self, edge_index: Tensor, csr: Tensor, snapshot: Tensor | None = None) -> None:
        """Also copies the edges to the contiguous int32 `snapshot`."""
        passes, permutation = self._passes, None
        if self._by_library:
            scratch, permutation = edge_index[self._row_axis].int().contiguous().sort(stable=True)
            passes = 0, 0
        else:
            scratch = csr.new_empty(self._scratch_size)
        present = False, snapshot is not None, self._by_library
        launch = _launch(edge_index.dtype, *present, False, *self._variant)
        scalars = *edge_index.stride(), self._row_axis, *self._sizes, *passes
        launch(self._programs, scalars, edge_index, csr, None, scratch, snapshot, permutation)

    def follow(
        self, edge_index: Tensor, csr: Tensor, csr_t: Tensor | None, snapshot: Tensor
    ) -> None:
        """Redoes csr, its transpose and the snapshot, if edge_index differs from the snapshot."""
        scratch = csr.new_empty(self._scratch_size)
        launch = _launch(edge_index.dtype, csr_t is not None, True, False, True, *self._variant)
        scalars = *edge_index.stride(), self._row_axis, *self._sizes, *self._passes
        launch(self._programs, scalars, edge_index, csr, csr_t, scratch, snapshot, None)


sorter = functools.lru_cache(CACHED_LAUNCHES)(Sorter)


@functools.lru_cache(CACHED_LAUNCHES)
def _launch(
    index_dtype: torch.dtype,
    with_csr_t: bool,
    with_snapshot: bool,
    with_permutation: bool,
    if_changed: bool,
    _device: torch.device,
    with_ids: bool,
    tile: int,
    bits: int,
    warps: int,
    fan_out: int,
) -> Launch:
    ours = Layout(torch.int32)  # every operand but edge_index is a whole tensor
    layouts = (
        Layout(index_dtype, aligned=False),
        ours,
        ours if with_csr_t else None,
        ours,
        ours if with_snapshot else None,
        Layout(torch.int64) if with_permutation else None,
    )
    return Launch(
        radix_sort,
        layouts,
        IF_CHANGED=if_changed,
        WITH_IDS=with_ids,
        TILE=tile,
        BITS=bits,
        THREADS=32 * warps,
        FAN_OUT=fan_out,
        num_warps=warps,
        maxnreg=_REGISTERS,
        launch_cooperative_grid=True,
    )
