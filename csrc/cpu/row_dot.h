// Dot products of pairs of rows: the gradients of edge weights and of eps.
#pragma once

#include "rows.h"

namespace fused_ops::cpu {
namespace {

// Rows are added in blocks of this many columns, and the blocks in float64.
constexpr int64_t kDotColumns = 512;

template <class A>
FUSED_OPS_INLINE A dot(const A* a, const A* b, int64_t width) {
  Vec<A> sum{};
  A tail = 0;
  for_each_vector<A>(width, [&](auto lanes, int64_t c) {
    const auto product = load<A, lanes>(a + c) * load<A, lanes>(b + c);
    if constexpr (decltype(lanes)::value == kLanes<A>) {
      sum += product;
    } else {
      tail += sum_lanes<A, lanes>(product);
    }
  });
  return sum_lanes<A>(sum) + tail;
}

void row_dot(const RowDot& job, int64_t begin, int64_t end) {
  with_accumulator(job.out.dtype, [&](auto zero) {
    using A = decltype(zero);
    alignas(64) A a_staging[kDotColumns], b_staging[kDotColumns];
    for (int64_t pair = begin; pair < end; ++pair) {
      const int64_t a_row = job.a_index[pair], b_row = job.b_index[pair];
      if (!in_range(a_row, job.a_rows) || !in_range(b_row, job.b_rows)) throw_bad_row_index();
      double total = 0;
      for (int64_t col = 0; col < job.width; col += kDotColumns) {
        const int64_t width = std::min(kDotColumns, job.width - col);
        total += dot(as_accumulators(job.a.from(a_row, col), width, a_staging),
                     as_accumulators(job.b.from(b_row, col), width, b_staging), width);
      }
      *job.out.row<A>(pair) = A(total);
    }
  });
}

}  // namespace
}  // namespace fused_ops::cpu
