"""Chooses batch norm's tiles and chunks, and launches its kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_ops.batch_norm_kernels import normalize, normalize_backward
from triton_ops.launch import (
    Kernel,
    Launch,
    Layout,
    Scalars,
    between,
    ceil_div,
    describe,
    layout_key,
    layout_of,
    next_power_of_2,
    once_per,
)
from triton_ops.tiles import view_matrices

_REGISTERS = 1 << 16  # of a multiprocessor, on every supported GPU
_COLUMNS = 32  # of a tile: a cache line of float32
_WARPS = 4  # with more, a small batch waits on each program's own sums
_LOADS = 8  # that a thread has in flight
_RESIDENT_WARPS = 16  # on a multiprocessor; with their loads, enough to saturate the memory


class Passes:
    """A kernel that is ready for any number of rows. Its first operands are `matrices`."""

    def __init__(
        self,
        kernel: Kernel,
        matrices: Sequence[Tensor],
        statistics: Tensor,
        others: Sequence[Layout | None],
        sums: bool,
        **constants: bool,
    ) -> None:
        gpu, width = describe(statistics.device), statistics.shape[1]
        # The statistics come first so that a thread's float64 totals are for at most four columns.
        vec, (_, *views) = view_matrices(statistics, *matrices)
        cols = min(next_power_of_2(width), _COLUMNS)
        rows, depth = max(32 * _WARPS * vec // cols, 1), _LOADS // (len(matrices) - 1)
        resident = gpu.multiprocessors * (_RESIDENT_WARPS // _WARPS)
        self._width, self._vectors, self._step, self._sums = width, width // vec, rows * depth, sums
        self._tiles = max(ceil_div(width, cols), 1)
        self._most_chunks = max(resident // self._tiles, 1)

        def launch(partials: Layout | None, adds: bool, maps: bool) -> Launch:
            return Launch(
                kernel,
                [*map(layout_of, views), layout_of(statistics), *others, partials],
                **constants,
                SUM=adds,
                MAP=maps,
                VEC=vec,
                ROWS=rows,
                COLS=cols,
                DEPTH=depth,
                OVERLAP=gpu.overlaps_launches,
                num_warps=_WARPS,
                num_stages=1,
                maxnreg=min(_REGISTERS // (32 * _RESIDENT_WARPS), 255),
                launch_pdl=gpu.overlaps_launches,
            )

        self._shared = [launch(Layout(torch.float64), adds, not adds) for adds in (True, False)]
        self._alone = launch(None, sums, True)

    def __call__(self, floats: Scalars, x: Tensor, *operands: Tensor | None) -> None:
        rows = x.shape[0]
        chunks = between(1, ceil_div(rows, self._step), self._most_chunks)
        programs, scalars = chunks * self._tiles, (rows, self._vectors, *floats)
        if chunks == 1 or not self._sums:
            return self._alone(programs, scalars, x, *operands, None)
        partials = x.new_empty(2 * chunks * self._width, dtype=torch.float64)
        for launch in self._shared:
            launch(programs, scalars, x, *operands, partials)


def _vector(tensor: Tensor | None) -> Layout | None:
    return None if tensor is None else Layout(tensor.dtype, False, tensor.stride())


def _count(tensor: Tensor | None) -> Layout | None:
    return None if tensor is None else Layout(tensor.dtype, False)


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    live_rows: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    num_batches_tracked: Tensor | None,
    momentum: float | None,
    eps: float,
    relu: bool,
    out: Tensor,
    statistics: Tensor,
) -> None:
    """Fills `out` and `statistics`, which are new. Without `momentum` it evaluates."""
    rest = weight, bias, running_mean, running_var, live_rows, num_batches_tracked
    passes = _prepare_forward(x, x.shape[1], momentum is not None, relu, *rest)
    passes((float(momentum or 0), float(eps)), x, out, statistics, *rest)


def _results(x: Tensor) -> tuple[Tensor, Tensor]:
    """Stand-ins for a new matrix like x, and for the statistics."""
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    return x.new_empty(1, x.shape[1]), x.new_empty(2, x.shape[1], dtype=dtype)


@once_per(layout_key)
def _prepare_forward(
    x: Tensor, _width: int, training: bool, relu: bool, *rest: Tensor | None
) -> Passes:
    out, statistics = _results(x)
    others = [*map(_vector, rest[:4]), *map(_count, rest[4:])]
    return Passes(normalize, (x, out), statistics, others, training, TRAINING=training, RELU=relu)


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    live_rows: Tensor | None,
    statistics: Tensor,
    training: bool,
    relu: bool,
    x_grad: Tensor,
    weight_grad: Tensor,
    bias_grad: Tensor,
) -> None:
    """Fills the three gradients, which are new."""
    statistics = statistics.contiguous()
    passes = _prepare_backward(
        x, x.shape[1], training, relu, grad, statistics, weight, bias, live_rows
    )
    passes((), x, grad, x_grad, statistics, weight, bias, weight_grad, bias_grad, live_rows)


@once_per(layout_key)
def _prepare_backward(
    x: Tensor,
    _width: int,
    training: bool,
    relu: bool,
    grad: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    live_rows: Tensor | None,
) -> Passes:
    grads = [Layout((statistics if it is None else it).dtype) for it in (weight, bias)]
    others = _vector(weight), _vector(bias), *grads, _count(live_rows)
    matrices = x, grad, _results(x)[0]
    return Passes(
        normalize_backward, matrices, statistics, others, True, TRAINING=training, RELU=relu
    )
