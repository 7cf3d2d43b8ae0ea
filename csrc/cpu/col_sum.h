// Column sums of one chunk. No accumulator takes more than a few terms before it is folded into
// float64, so the error does not grow with the number of rows.
#pragma once

#include "rows.h"

namespace fused_ops::cpu {
namespace {

// Rows read side by side and added as a tree: as many streams as the prefetchers follow well.
constexpr int kGroupRows = 8;
constexpr int64_t kBlockRows = 16 * kGroupRows;
// Narrow contiguous rows are read as rows of about this many columns, at least and at most.
constexpr int64_t kFewColumns = 256, kFoldedColumns = 1024;

template <class A>
using Total = std::conditional_t<std::is_integral_v<A>, A, double>;

// Calls f(A{}, T{}) with the accumulator and the element type of the floating `dtype`.
template <class F>
FUSED_OPS_INLINE void with_float(Dtype dtype, const F& f) {
  if (dtype == Dtype::Float64) return f(double{}, double{});
  with_element<float>(dtype, [&](auto element) { f(float{}, element); });
}

template <int Terms, class A, int Lanes, class T>
FUSED_OPS_INLINE Vec<A, Lanes> sum_tree(const T* first, int64_t stride) {
  if constexpr (Terms == 1) {
    return load<A, Lanes>(first);
  } else {
    constexpr int kHalf = Terms / 2;
    return sum_tree<kHalf, A, Lanes>(first, stride) +
           sum_tree<kHalf, A, Lanes>(first + kHalf * stride, stride);
  }
}

// sums[c] += x[r, c] for r < rows.
template <class A, int Group = kGroupRows, class T>
void add_rows(const T* x, int64_t rows, int64_t cols, int64_t row_stride, int64_t col_stride,
              A* sums) {
  // The rows of a group lie far apart, so that each is a stream that the next group continues.
  const int64_t groups = rows / Group, spacing = groups * row_stride;
  for (int64_t group = 0; group < groups; ++group) {
    const T* top = x + group * row_stride;
    const auto add = [=](auto lanes, int64_t c, const T* first) FUSED_OPS_INLINE_LAMBDA {
      store<A, lanes>(sums + c,
                      load<A, lanes>(sums + c) + sum_tree<Group, A, lanes>(first, spacing));
    };
    if (col_stride == 1) {
      for_each_vector<A>(cols, [=](auto lanes, int64_t c) { add(lanes, c, top + c); });
    } else {
      for (int64_t c = 0; c < cols; ++c) add(Constant<1>{}, c, top + c * col_stride);
    }
  }
  if constexpr (Group > 1) {
    if (rows % Group == 0) return;
    add_rows<A, Group / 2>(x + Group * spacing, rows % Group, cols, row_stride, col_stride, sums);
  }
}

// The sum of `count` consecutive elements: a column of a transposed matrix.
template <class A, class T>
Total<A> sum_run(const T* x, int64_t count) {
  constexpr int64_t kStep = kGroupRows * kLanes<A>;
  Total<A> total = 0;
  while (count > 0) {
    const int64_t block = std::min(count, kBlockRows * kLanes<A>);
    Vec<A> sum{};
    int64_t at = 0;
    for (; at + kStep <= block; at += kStep) {
      sum += sum_tree<kGroupRows, A, kLanes<A>>(x + at, kLanes<A>);
    }
    for (; at + kLanes<A> <= block; at += kLanes<A>) sum += load<A>(x + at);
    total += sum_lanes<A>(sum);
    for_each_vector<A>(
        block, [&](auto lanes, int64_t c) { total += sum_lanes<A, lanes>(load<A, lanes>(x + c)); },
        at);
    x += block;
    count -= block;
  }
  return total;
}

template <class A, class T>
void sum_columns(Matrix x, int64_t rows, int64_t cols, bool fold, Matrix out) {
  alignas(64) A sums[kMaxSumColumns];
  alignas(64) Total<A> totals[kMaxSumColumns];

  if (x.row_stride == 1 && rows >= kLanes<A>) {
    for (int64_t c = 0; c < cols; ++c) totals[c] = sum_run<A>(x.row<T>(0) + c * x.col_stride, rows);
    return write_row(totals, cols, out);
  }

  // [rows, cols] is read as [rows / k, k * cols]; a k of 16 or more makes that whole vectors.
  // Unfolding costs as much as dozens of wide rows, so few rows are folded only into a few vectors.
  const int64_t repaid =
      std::max(rows / kBlockRows, std::min(kFewColumns / cols, rows / kGroupRows));
  const int64_t most = fold ? std::min(kFoldedColumns / cols, repaid) : 1;
  const int64_t k = most >= 16 ? most / 16 * 16 : std::max<int64_t>(most, 1);
  const int64_t wide_rows = rows / k, wide_cols = cols * k, stride = x.row_stride * k;
  const auto sum_block = [&](int64_t first) {
    std::fill_n(sums, wide_cols, A{});
    add_rows(x.row<T>(first * k), std::min(kBlockRows, wide_rows - first), wide_cols, stride,
             x.col_stride, sums);
  };

  if (k == 1 && rows <= kBlockRows) {
    sum_block(0);
    return write_row(sums, cols, out);
  }
  std::fill_n(totals, wide_cols, Total<A>{});
  for (int64_t first = 0; first < wide_rows; first += kBlockRows) {
    sum_block(first);
    for (int64_t c = 0; c < wide_cols; ++c) totals[c] += sums[c];
  }
  const T* rest = x.row<T>(wide_rows * k);
  for (int64_t c = 0; c < rows % k * cols; ++c) totals[c] += load<A, 1>(rest + c)[0];
  for (int64_t parts = k; parts > 1; parts -= parts / 2) {
    const int64_t moved = parts / 2 * cols, kept = parts * cols - moved;
    for (int64_t c = 0; c < moved; ++c) totals[c] += totals[kept + c];
  }
  write_row(totals, cols, out);
}

void col_sum(Matrix x, int64_t rows, int64_t cols, bool fold, Dtype result, Matrix out) {
  const auto sum_in = [&](auto zero) {
    using A = decltype(zero);
    with_element<A>(x.dtype, [&](auto element) {
      sum_columns<A, decltype(element)>(x, rows, cols, fold, out);
    });
  };
  // Unsigned sums wrap, as torch's do, where signed overflow would be undefined.
  if (!is_float(x.dtype)) return sum_in(uint64_t{});
  with_accumulator(x.dtype == Dtype::Float64 ? x.dtype : result, sum_in);
}

}  // namespace
}  // namespace fused_ops::cpu
