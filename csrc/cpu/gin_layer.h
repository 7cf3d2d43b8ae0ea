// A whole GIN layer on a tile of rows that never leaves the cache. Values of the layer's dtype
// are held in the accumulator type, and rounded wherever autocast would store a tensor.
#pragma once

#include "aggregate.h"

namespace fused_ops::cpu {
namespace {

// The block of the product that fills the registers: 24 of 32, or 12 of 16 (8 without FMA).
constexpr int kProductRows = kVectorBytes >= 32 ? 6 : 4;
constexpr int kProductVectors = kVectorBytes >= 64 ? 4 : 2;
// Enough rows to repay bringing a panel of weights into L1.
constexpr int64_t kLayerTileRows = 48;

// Rounds to the nearest value of T, in place.
template <class T, class A, int Lanes = kLanes<A>>
FUSED_OPS_INLINE Vec<A, Lanes> round_to(Vec<A, Lanes> v) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return Vec<A, Lanes>(nearest_bfloat16<Lanes>(v) & 0xffff0000);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return widen<Lanes>(narrow<Lanes>(v, T{}), T{});
  } else {
    return v;
  }
}

template <class T, class A>
void round_all(A* values, int64_t count) {
  if constexpr (!std::is_same_v<T, A>) {
    for_each_vector<A>(count, [=](auto lanes, int64_t c) {
      store<A, lanes>(values + c, round_to<T, A, lanes>(load<A, lanes>(values + c)));
    });
  }
}

// Calls f(T{}, A{}) with the layer's element type and its accumulator.
template <class F>
void with_layer_types(Dtype dtype, const F& f) {
  if (dtype == Dtype::Float64) return f(double{}, double{});
  with_element<float>(dtype, [&](auto element) { f(element, float{}); });
}

// A packed Linear begins with its bias, scale and shift, each padded with zeros to `stride`.
template <class A>
struct PackedVectors {
  PackedVectors(const PackedLinear& packed, int64_t multiple)
      : in_width(packed.source.in_width),
        out_width(packed.source.out_width),
        stride(round_up(out_width, multiple)),
        bias(static_cast<A*>(packed.values.get())),
        normed(packed.source.scale),
        rectified(packed.source.relu) {}

  A* weights() const { return bias + 3 * stride; }

  template <class T>
  void fill(const Linear& linear) const {
    std::fill(bias, weights(), A{});
    if (linear.bias) read_row(linear.bias, out_width, bias);
    if (linear.scale) read_row(linear.scale, out_width, bias + stride);
    if (linear.shift) read_row(linear.shift, out_width, bias + 2 * stride);
    round_all<T>(bias, stride);
  }

  // From the sums of products in columns `col` onwards to outputs, but for their last rounding.
  template <class T, int Lanes = kLanes<A>>
  FUSED_OPS_INLINE Vec<A, Lanes> finish(Vec<A, Lanes> sums, int64_t col) const {
    const A* at = bias + col;
    Vec<A, Lanes> y = sums + load<A, Lanes>(at);
    if (normed) {
      y = round_to<T, A, Lanes>(y) * load<A, Lanes>(at + stride) + load<A, Lanes>(at + 2 * stride);
    }
    return rectified ? relu(y) : y;
  }

  int64_t in_width, out_width, stride;
  A* bias;
  bool normed, rectified;
};

// The weights follow in panels of kProductVectors vectors, each panel [in_width, its columns].
template <class A>
struct PackedView : PackedVectors<A> {
  static constexpr int64_t kPanelColumns = kProductVectors * kLanes<A>;

  explicit PackedView(const PackedLinear& packed) : PackedVectors<A>(packed, kLanes<A>) {}

  static int64_t length(const Linear& linear) {
    return (3 + linear.in_width) * round_up(linear.out_width, kLanes<A>);
  }
  A* panel(int64_t col) const { return this->weights() + col * this->in_width; }
  int64_t panel_columns(int64_t col) const { return std::min(kPanelColumns, this->stride - col); }
};

PackedLinear pack_linear(const Linear& linear, Dtype dtype) {
  PackedLinear packed{linear, nullptr};
  with_layer_types(dtype, [&](auto element, auto zero) {
    using T = decltype(element);
    using A = decltype(zero);
    using View = PackedView<A>;
    packed.values = make_buffer<A>(View::length(linear));
    const View view(packed);
    view.template fill<T>(linear);
    // A few rows at a time, so that the transposition stores vectors.
    constexpr int kRows = 16 / sizeof(A);
    const int64_t depth = linear.in_width;
    const auto rows = make_buffer<A>(kRows * depth);
    for (int64_t out = 0; out < view.stride; out += kRows) {
      for (int r = 0; r < kRows; ++r) {
        A* row = rows.get() + r * depth;
        if (out + r < linear.out_width) {
          read_row(linear.weight.from(out + r), depth, row);
        } else {
          std::fill_n(row, depth, zero);
        }
      }
      const int64_t col = out - out % View::kPanelColumns, columns = view.panel_columns(col);
      A* to = view.panel(col) + (out - col);
      for (int64_t in = 0; in < depth; ++in) {
        Vec<A, kRows> column{};
        for (int r = 0; r < kRows; ++r) column[r] = rows.get()[r * depth + in];
        store<A, kRows>(to + in * columns, column);
      }
    }
    round_all<T>(view.panel(0), view.stride * linear.in_width);
  });
  return packed;
}

// kProductRows rows of one panel of outputs, through to the ReLU, without leaving the registers.
template <class T, int Vectors, class A>
[[gnu::noinline]] void linear_block(const PackedView<A>& view, int64_t col, const A* in,
                                    int64_t in_stride, A* out) {
  Vec<A> sums[kProductRows][Vectors] = {};
  const A* weights = view.panel(col);
  const int64_t depth = view.in_width;
  for (int64_t k = 0; k < depth; ++k, weights += Vectors * kLanes<A>) {
    for (int r = 0; r < kProductRows; ++r) {
      const Vec<A> input = splat(in[r * in_stride + k]);
      for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = multiply_add<A>(input, load<A>(weights + v * kLanes<A>), sums[r][v]);
      }
    }
  }
  const PackedView<A> local = view;  // cannot alias `out`
  FUSED_OPS_UNROLL
  for (int r = 0; r < kProductRows; ++r) {
    FUSED_OPS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t c = col + v * kLanes<A>;
      store<A>(out + r * local.stride + c, round_to<T, A>(local.template finish<T>(sums[r][v], c)));
    }
  }
}

// Meanwhile fetches `destination`, if any, so that the stores to it will not wait for memory.
template <class T, class A>
void linear_tile(const PackedView<A>& view, int64_t rows, const A* in, int64_t in_stride, A* out,
                 const Matrix& destination = {}) {
  for (int64_t col = 0; col < view.stride; col += view.kPanelColumns) {
    with_constant<kProductVectors>(view.panel_columns(col) / kLanes<A>, [&](auto vectors) {
      for (int64_t r = 0; r < rows; r += kProductRows) {
        for (int64_t ahead = r; destination && ahead < r + kProductRows; ++ahead) {
          prefetch_columns(destination, ahead, col, vectors * kLanes<A>, sizeof(T));
        }
        linear_block<T, vectors>(view, col, in + r * in_stride, in_stride, out + r * view.stride);
      }
    });
  }
}

void gin_layer(const Aggregation& job, const PackedLinear& first_linear,
               const PackedLinear& second_linear, int64_t begin, int64_t end, Matrix out) {
  with_layer_types(out.dtype, [&](auto element, auto zero) {
    using T = decltype(element);
    using A = decltype(zero);
    const PackedView<A> first(first_linear), second(second_linear);
    const auto sums = make_buffer<A>(kLayerTileRows * job.width);
    const auto hidden = make_buffer<A>(kLayerTileRows * first.stride);
    const auto result = make_buffer<A>(kLayerTileRows * second.stride);
    const int64_t out_width = second.out_width;

    for (int64_t row = begin; row < end; row += kLayerTileRows) {
      const int64_t rows = std::min(kLayerTileRows, end - row);
      if (job.width > 0) aggregate_tile<A>(job, row, rows, {sums.get(), kDtype<A>, job.width});
      round_all<T>(sums.get(), rows * job.width);
      // The product works on whole blocks of rows.
      std::fill(sums.get() + rows * job.width,
                sums.get() + round_up(rows, kProductRows) * job.width, zero);
      linear_tile<T>(first, rows, sums.get(), job.width, hidden.get());
      linear_tile<T>(second, rows, hidden.get(), first.stride, result.get(), out.from(row));
      if (second.stride == out_width) {
        write_row(result.get(), rows * out_width, out.from(row));
      } else {
        for (int64_t r = 0; r < rows; ++r) {
          write_row(result.get() + r * second.stride, out_width, out.from(row + r));
        }
      }
    }
  });
}

}  // namespace
}  // namespace fused_ops::cpu
