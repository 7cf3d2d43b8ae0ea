// The two passes of col_sum, for operators that sum terms of their own over rows.
#pragma once

#include <functional>

#include "cpu/kernels.h"

namespace fused_ops {

// A dimension of the result, with its strides in what is read and in what is written.
struct Axis {
  int64_t size, in_stride, out_stride;
};

// The rows of a chunk. From the shape alone, never the thread count: the chunks decide the bits.
int64_t choose_ks(int64_t rows, int64_t cols);

// Fills the contiguous `out` [lines, cols] with sums over `rows` rows, in chunks of `ks`.
// sum_tile(tile, to) writes one tile's sums to the first `lines` rows and tile.width columns of
// `to`, at `cost` operations an element.
void sum_tiles(int64_t rows, int64_t ks, int64_t lines, int64_t cols, int64_t cost, Matrix out,
               const std::function<void(cpu::Tile, Matrix)>& sum_tile);

}  // namespace fused_ops
