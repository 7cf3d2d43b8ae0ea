// Batch norm's passes over a tile: two column sums, then a map of each element, in each direction.
#pragma once

#include "col_sum.h"

namespace fused_ops::cpu {
namespace {

// Rows that are added in the accumulator's type, before they are folded into float64.
constexpr int64_t kNormRows = 32;

// The operands from a tile's first column on. Loops copy it, so that no store can alias it.
template <class A, class T>
struct NormColumns {
  NormColumns(const BatchNorm& job, int64_t col)
      : x(job.x.from(0, col)),
        grad(job.grad.from(0, col)),
        out(job.out.from(0, col)),
        mean(from(job.mean, col)),
        scale(from(job.scale, col)),
        bias(from(job.bias, col)),
        grad_mean(from(job.grad_mean, col)),
        slope(from(job.slope, col)),
        rectified(job.relu) {}

  static const A* from(const void* values, int64_t col) {
    return values ? static_cast<const A*>(values) + col : nullptr;
  }

  template <int N>
  FUSED_OPS_INLINE Vec<A, N> centred(int64_t row, int64_t c) const {
    return load<A, N>(x.row<T>(row) + c) - load<A, N>(mean + c);
  }

  // Both directions compute this alike, so the mask is that of the forward pass.
  template <int N>
  FUSED_OPS_INLINE Vec<A, N> before_relu(int64_t row, int64_t c) const {
    return centred<N>(row, c) * load<A, N>(scale + c) + load<A, N>(bias + c);
  }

  template <int N>
  FUSED_OPS_INLINE Vec<A, N> masked_grad(int64_t row, int64_t c) const {
    const auto open = load<A, N>(grad.row<T>(row) + c);
    return rectified ? gated(open, before_relu<N>(row, c)) : open;
  }

  template <int N>
  FUSED_OPS_INLINE Vec<A, N> x_grad(int64_t row, int64_t c) const {
    auto g = masked_grad<N>(row, c);
    if (slope) g = g - load<A, N>(grad_mean + c) - centred<N>(row, c) * load<A, N>(slope + c);
    return g * load<A, N>(scale + c);
  }

  Matrix x, grad, out;
  const A *mean, *scale, *bias, *grad_mean, *slope;
  bool rectified;
};

// The sums of `term` and of `term * factor` over a tile's rows, a block at a time.
// terms(lanes, first, row, c, term, factor) sets the two for a row of the block that starts at
// `first`. fold(first, count, sums, products, totals) adds a block to the totals [2, width].
template <class A, class Terms, class Fold>
FUSED_OPS_INLINE void sum_pairs(Tile tile, Matrix out, const Terms& terms, const Fold& fold) {
  const int64_t width = tile.width;
  alignas(64) A sums[kMaxSumColumns], products[kMaxSumColumns];
  alignas(64) double totals[2 * kMaxSumColumns];
  std::fill_n(totals, 2 * width, 0.0);
  for (int64_t first = tile.begin; first < tile.end; first += kNormRows) {
    const int64_t end = std::min(first + kNormRows, tile.end);
    std::fill_n(sums, width, A{});
    std::fill_n(products, width, A{});
    for (int64_t row = first; row < end; ++row) {
      for_each_vector<A>(width, [&](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
        Vec<A, lanes> term, factor;
        terms(lanes, first, row, c, term, factor);
        store<A, lanes>(sums + c, load<A, lanes>(sums + c) + term);
        store<A, lanes>(products + c, load<A, lanes>(products + c) + term * factor);
      });
    }
    fold(first, end - first, sums, products, totals);
  }
  write_row(totals, width, out);
  write_row(totals + width, width, out.from(1));
}

// Squares are taken about a block's own first row, and moved to the common origin in float64.
// Then neither a large mean nor an outlier in the first row makes them cancel.
void sum_moments(const BatchNorm& job, Tile tile, Matrix out) {
  const Matrix x = job.x.from(0, tile.col);
  const int64_t width = tile.width;
  alignas(64) double origin[kMaxSumColumns], pivot[kMaxSumColumns];
  read_row(x, width, origin);
  with_float(x.dtype, [&](auto zero, auto element) {
    using A = decltype(zero);
    using T = decltype(element);
    const auto terms = [x](auto lanes, int64_t first, int64_t row, int64_t c, auto& term,
                           auto& factor) FUSED_OPS_INLINE_LAMBDA {
      term = factor = load<A, lanes>(x.row<T>(row) + c) - load<A, lanes>(x.row<T>(first) + c);
    };
    const auto fold = [&](int64_t first, double count, A* sums, A* squares, double* totals) {
      read_row(x.from(first), width, pivot);
      for (int64_t c = 0; c < width; ++c) {
        const double offset = pivot[c] - origin[c], sum = sums[c] + count * offset;
        totals[c] += sum;
        totals[width + c] += squares[c] + offset * (sums[c] + sum);
      }
    };
    sum_pairs<A>(tile, out, terms, fold);
  });
}

void sum_gradients(const BatchNorm& job, Tile tile, Matrix out) {
  const int64_t width = tile.width;
  with_float(job.x.dtype, [&](auto zero, auto element) {
    using A = decltype(zero);
    const NormColumns<A, decltype(element)> columns(job, tile.col);
    const auto terms = [columns](auto lanes, int64_t, int64_t row, int64_t c, auto& term,
                                 auto& factor) FUSED_OPS_INLINE_LAMBDA {
      term = columns.template masked_grad<lanes>(row, c);
      factor = columns.template centred<lanes>(row, c);
    };
    const auto fold = [width](int64_t, double, A* sums, A* products, double* totals) {
      for (int64_t c = 0; c < width; ++c) {
        totals[c] += sums[c];
        totals[width + c] += products[c];
      }
    };
    sum_pairs<A>(tile, out, terms, fold);
  });
}

// out[row, c] = f(columns, lanes, row, c) over a tile.
template <class F>
FUSED_OPS_INLINE void map_tile(const BatchNorm& job, Tile tile, const F& f) {
  with_float(job.x.dtype, [&](auto zero, auto element) {
    using A = decltype(zero);
    using T = decltype(element);
    const NormColumns<A, T> columns(job, tile.col);
    for (int64_t row = tile.begin, end = tile.end, width = tile.width; row < end; ++row) {
      T* out = columns.out.template row<T>(row);
      for_each_vector<A>(width, [&](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
        store<A, lanes>(out + c, f(columns, lanes, row, c));
      });
    }
  });
}

void normalize(const BatchNorm& job, Tile tile) {
  map_tile(job, tile,
           [](auto& columns, auto lanes, int64_t row, int64_t c) FUSED_OPS_INLINE_LAMBDA {
             const auto y = columns.template before_relu<lanes>(row, c);
             return columns.rectified ? relu(y) : y;
           });
}

void normalize_backward(const BatchNorm& job, Tile tile) {
  map_tile(job, tile,
           [](auto& columns, auto lanes, int64_t row, int64_t c)
               FUSED_OPS_INLINE_LAMBDA { return columns.template x_grad<lanes>(row, c); });
}

}  // namespace
}  // namespace fused_ops::cpu
