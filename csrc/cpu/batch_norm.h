// Batch norm's passes over a tile: two column sums, then a map of each element, in each direction.
#pragma once

#include "col_sum.h"

namespace fused_ops::cpu {
namespace {

constexpr int kNormStreams = 4;     // rows that are read side by side
constexpr int64_t kNormSteps = 16;  // additions to a sum, before it is folded into float64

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

template <class A, int N>
struct Factors {
  Vec<A, N> a, b;
};

// Writes the sums of a and of a * b over a tile's rows, where factors(lanes, row, c) gives a and b.
template <class A, class F>
FUSED_OPS_INLINE void sum_products(Tile tile, Matrix out, const F& factors) {
  const int64_t width = tile.width;
  alignas(64) A sums[kMaxSumColumns], products[kMaxSumColumns];
  alignas(64) double totals[kMaxSumColumns], product_totals[kMaxSumColumns];
  std::fill_n(totals, width, 0.0);
  std::fill_n(product_totals, width, 0.0);
  // As in col_sum, the rows of a group lie far apart, and each is a stream that the next continues.
  const int64_t groups = (tile.end - tile.begin) / kNormStreams;
  const auto add = [&](auto count, int64_t row) FUSED_OPS_INLINE_LAMBDA {
    for_each_vector<A>(width, [&](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
      const Factors<A, lanes> top = factors(lanes, row, c);
      auto sum = top.a, product = top.a * top.b;
      FUSED_OPS_UNROLL
      for (int k = 1; k < decltype(count)::value; ++k) {
        const Factors<A, lanes> term = factors(lanes, row + k * groups, c);
        sum += term.a;
        product += term.a * term.b;
      }
      store<A, lanes>(sums + c, load<A, lanes>(sums + c) + sum);
      store<A, lanes>(products + c, load<A, lanes>(products + c) + product);
    });
  };
  // A step is a group, or one of the rows that are left over.
  const int64_t steps = groups + (tile.end - tile.begin) % kNormStreams;
  for (int64_t first = 0; first < steps; first += kNormSteps) {
    std::fill_n(sums, width, A{});
    std::fill_n(products, width, A{});
    for (int64_t step = first; step < std::min(first + kNormSteps, steps); ++step) {
      if (step < groups) {
        add(Constant<kNormStreams>{}, tile.begin + step);
      } else {
        add(Constant<1>{}, tile.end - (steps - step));
      }
    }
    for (int64_t c = 0; c < width; ++c) {
      totals[c] += sums[c];
      product_totals[c] += products[c];
    }
  }
  write_row(totals, width, out);
  write_row(product_totals, width, out.from(1));
}

// About the first row, so that a large mean does not cancel; in float64, in case it is an outlier.
void sum_moments(const BatchNorm& job, Tile tile, Matrix out) {
  const Matrix x = job.x.from(0, tile.col);
  alignas(64) double origin[kMaxSumColumns];
  read_row(x, tile.width, origin);
  with_element<double>(x.dtype, [&](auto element) {
    using T = decltype(element);
    sum_products<double>(
        tile, out, [x, &origin](auto lanes, int64_t row, int64_t c) FUSED_OPS_INLINE_LAMBDA {
          const auto distance =
              load<double, lanes>(x.row<T>(row) + c) - load<double, lanes>(origin + c);
          return Factors<double, lanes>{distance, distance};
        });
  });
}

void sum_gradients(const BatchNorm& job, Tile tile, Matrix out) {
  with_float(job.x.dtype, [&](auto zero, auto element) {
    using A = decltype(zero);
    const NormColumns<A, decltype(element)> columns(job, tile.col);
    sum_products<A>(tile, out,
                    [columns](auto lanes, int64_t row, int64_t c) FUSED_OPS_INLINE_LAMBDA {
                      return Factors<A, lanes>{columns.template masked_grad<lanes>(row, c),
                                               columns.template centred<lanes>(row, c)};
                    });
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
