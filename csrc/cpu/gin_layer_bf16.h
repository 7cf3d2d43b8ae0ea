// The bfloat16 layer on processors that multiply pairs of bfloat16 exactly and add in float32.
// A `Product` says how: with AVX512-BF16 here, or with AMX. Both take subnormal numbers for zero.
#pragma once

#include "gin_layer.h"

namespace fused_ops::cpu {
namespace {

// Rows, inputs and outputs all come in blocks of two panels' width.
constexpr int64_t kPanelWidth = kLanes<float>, kBlockSide = 2 * kPanelWidth;

// The weights follow the vectors in panels of 16 outputs, each panel [depth / 2, 16, 2].
struct PairedView : PackedVectors<float> {
  explicit PairedView(const PackedLinear& packed)
      : PackedVectors(packed, kBlockSide), depth(round_up(in_width, kBlockSide)) {}

  static int64_t length(const Linear& linear) {
    return (3 + round_up(linear.in_width, kBlockSide) / 2) * round_up(linear.out_width, kBlockSide);
  }
  BFloat16* panel(int64_t col) const {
    return reinterpret_cast<BFloat16*>(weights()) + col * depth;
  }

  int64_t depth;
};

template <class T>
Buffer<T> make_zeros(int64_t count) {
  auto buffer = make_buffer<T>(count);
  std::fill_n(buffer.get(), count, T{});
  return buffer;
}

PackedLinear pack_pairs(const Linear& linear, Dtype dtype) {
  PackedLinear packed{linear, make_zeros<float>(PairedView::length(linear))};
  const PairedView view(packed);
  view.fill<BFloat16>(linear);
  const auto staging = make_buffer<float>(view.in_width);
  const auto rounded = make_zeros<BFloat16>(view.depth);
  for (int64_t out = 0; out < view.out_width; ++out) {
    const float* row = as_accumulators(linear.weight.from(out), view.in_width, staging.get());
    write_row(row, view.in_width, {rounded.get(), dtype});
    BFloat16* to = view.panel(out - out % kPanelWidth) + out % kPanelWidth * 2;
    for (int64_t in = 0; in < view.depth; in += 2) {
      std::memcpy(to + in * kPanelWidth, rounded.get() + in, 2 * sizeof(BFloat16));
    }
  }
  return packed;
}

// Finishes the sums of a block's columns from `col`, and stores those that the Linear has.
// Instructions are spelt out here, so that the rest of the file needs no more than AVX-512.
FUSED_OPS_INLINE void store_block_row(const PairedView& view, int64_t col, Vec<float> left,
                                      Vec<float> right, BFloat16* row) {
  __m512i rounded;
  asm("vcvtne2ps2bf16 %1, %2, %0"
      : "=v"(rounded)
      : "v"(view.finish<BFloat16>(left, col)),
        "v"(view.finish<BFloat16>(right, col + kPanelWidth)));
  const int64_t padding = std::max<int64_t>(col + kBlockSide - view.out_width, 0);
  _mm512_mask_storeu_epi16(row + col, ~uint32_t{0} >> padding, rounded);
}

struct DotProducts {
  static constexpr int kRows = 8;  // enough sums to hide the instruction's latency

  // `in` is [kBlockSide, view.depth].
  void linear(const PairedView& view, int64_t rows, const BFloat16* in, const Matrix& out) const {
    for (int64_t col = 0; col < view.stride; col += kBlockSide) {
      for (int64_t r = 0; r < rows; r += kRows) {
        block(view, col, rows - r, in + r * view.depth, out.row<BFloat16>(r), out.row_stride);
      }
    }
  }

  [[gnu::noinline]] static void block(const PairedView& view, int64_t col, int64_t rows,
                                      const BFloat16* in, BFloat16* out, int64_t out_stride) {
    Vec<float> left[kRows] = {}, right[kRows] = {};
    const BFloat16 *left_panel = view.panel(col), *right_panel = view.panel(col + kPanelWidth);
    const int64_t depth = view.depth, width = view.in_width;
    for (int64_t k = 0; k < width; k += 2) {
      const __m512i left_weights = _mm512_load_si512(left_panel + k * kPanelWidth);
      const __m512i right_weights = _mm512_load_si512(right_panel + k * kPanelWidth);
      FUSED_OPS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        int32_t pair;
        std::memcpy(&pair, in + r * depth + k, sizeof(pair));
        left[r] = add_pairs(left[r], _mm512_set1_epi32(pair), left_weights);
        right[r] = add_pairs(right[r], _mm512_set1_epi32(pair), right_weights);
      }
    }
    const PairedView local = view;  // cannot alias `out`
    FUSED_OPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r < rows) store_block_row(local, col, left[r], right[r], out + r * out_stride);
    }
  }

  FUSED_OPS_INLINE static Vec<float> add_pairs(Vec<float> sums, __m512i a, __m512i b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};

template <class Product>
void gin_layer_in_pairs(const Aggregation& job, const PackedLinear& first_linear,
                        const PackedLinear& second_linear, int64_t begin, int64_t end, Matrix out) {
  const PairedView first(first_linear), second(second_linear);
  // The columns that pad these to whole blocks stay zero.
  const auto inputs = make_zeros<BFloat16>(kBlockSide * first.depth);
  const auto hidden = make_zeros<BFloat16>(kBlockSide * second.depth);
  const Product product;
  for (int64_t row = begin; row < end; row += kBlockSide) {
    const int64_t rows = std::min(kBlockSide, end - row);
    if (job.width > 0)
      aggregate_tile<float>(job, row, rows, {inputs.get(), out.dtype, first.depth});
    product.linear(first, rows, inputs.get(), {hidden.get(), out.dtype, second.depth});
    product.linear(second, rows, hidden.get(), out.from(row));
  }
}

}  // namespace
}  // namespace fused_ops::cpu
