// Dot products of pairs of rows: the gradients of edge weights and of eps.
#pragma once

#include "gate.h"

namespace fused_ops::cpu {
namespace {

// Rows are added in blocks of this many columns, and the blocks in float64.
constexpr int64_t kDotColumns = 512;

// The sum of term(lanes, c) over a row.
template <class A, class F>
FUSED_OPS_INLINE A sum_row(int64_t width, const F& term) {
  double total = 0;
  for (int64_t block = 0; block < width; block += kDotColumns) {
    Vec<A> sum{};
    A tail = 0;
    for_each_vector<A>(std::min(kDotColumns, width - block),
                       [&](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
                         if constexpr (decltype(lanes)::value == kLanes<A>) {
                           sum += term(lanes, block + c);
                         } else {
                           tail += sum_lanes<A, lanes>(term(lanes, block + c));
                         }
                       });
    total += sum_lanes<A>(sum) + tail;
  }
  return A(total);
}

template <class A, bool Winners>
void dot_rows(const RowDot& job, int64_t begin, int64_t end) {
  const EdgeEnds edges = job.edges;
  const RowStream<A> a(job.a, job.width), b(job.b, job.width), attr(job.attr, job.width);
  const GateStream<A, A, Winners> gate(job.gate, job.width);
  for (int64_t edge = begin; edge < end; ++edge) {
    const int64_t row = edges.rows[edge], col = edges.cols[edge];
    if (!in_range(row, edges.num_rows) || !in_range(col, edges.num_cols)) throw_bad_row_index();
    const A *left = a.read(row), *right = b.read(col);
    const auto product = [=](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
      return load<A, lanes>(left + c) * load<A, lanes>(right + c);
    };
    if (!job.attr && !job.gate.x) {
      *job.out.row<A>(edge) = sum_row<A>(job.width, product);
      continue;
    }
    const A* added = attr.read(edge);
    const auto pass = gate.read(gate.read_row(row), col, edge);
    *job.out.row<A>(edge) =
        sum_row<A>(job.width, [=](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
          const auto message = form_message<A, lanes>(right, added, false, A{1}, c);
          return pass(lanes, c, load<A, lanes>(left + c) * message);
        });
  }
}

void row_dot(const RowDot& job, int64_t begin, int64_t end) {
  with_accumulator(job.out.dtype, [&](auto zero) {
    using A = decltype(zero);
    job.gate.best ? dot_rows<A, true>(job, begin, end) : dot_rows<A, false>(job, begin, end);
  });
}

}  // namespace
}  // namespace fused_ops::cpu
