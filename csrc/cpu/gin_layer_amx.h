// The bfloat16 layer with its products on AMX tiles, which multiply exactly and add in float32.
#pragma once

#include "gin_layer.h"

namespace fused_ops::cpu {
namespace {

// A tile has 16 rows of 64 bytes. A block of the product is 2 x 2 tiles of sums, in tmm0 to tmm3,
// and each step adds 32 products to every sum.
constexpr int64_t kTileSide = 16, kBlockSide = 2 * kTileSide, kTileRowBytes = 64;

// The instructions are spelt out because GCC's intrinsics do not say which memory they touch.
class Tiles {
 public:
  Tiles() {
    struct {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    std::fill_n(shapes.row_bytes, 8, kTileRowBytes);
    std::fill_n(shapes.rows, 8, kTileSide);
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  ~Tiles() { asm volatile("tilerelease"); }

  template <int Tile>
  FUSED_OPS_INLINE void zero() const {
    asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
  }
  template <int Tile, class T>
  FUSED_OPS_INLINE void load(const T* from, int64_t stride) const {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(Tile), "r"(from), "r"(stride * sizeof(T))
                 : "memory");
  }
  template <int Tile>
  FUSED_OPS_INLINE void store(float* to, int64_t stride) const {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(Tile), "r"(to), "r"(stride * sizeof(float))
                 : "memory");
  }
  template <int Sums, int Inputs, int Weights>
  FUSED_OPS_INLINE void multiply_add() const {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
  }
};

// The weights follow the vectors in panels of 16 outputs, each panel [depth / 2, 16, 2].
struct TiledView : PackedVectors<float> {
  explicit TiledView(const PackedLinear& packed)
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

PackedLinear pack_for_tiles(const Linear& linear, Dtype dtype) {
  PackedLinear packed{linear, make_zeros<float>(TiledView::length(linear))};
  const TiledView view(packed);
  view.fill<BFloat16>(linear);
  const auto staging = make_buffer<float>(view.in_width);
  const auto rounded = make_zeros<BFloat16>(view.depth);
  for (int64_t out = 0; out < view.out_width; ++out) {
    const float* row = as_accumulators(linear.weight.from(out), view.in_width, staging.get());
    write_row(row, view.in_width, {rounded.get(), dtype});
    BFloat16* to = view.panel(out - out % kTileSide) + out % kTileSide * 2;
    for (int64_t in = 0; in < view.depth; in += 2) {
      std::memcpy(to + in * kTileSide, rounded.get() + in, 2 * sizeof(BFloat16));
    }
  }
  return packed;
}

// `in` is [kBlockSide, view.depth], and `sums` has room for [kBlockSide, view.stride].
void linear_on_tiles(const Tiles& tiles, const TiledView view, int64_t rows, const BFloat16* in,
                     float* sums, const Matrix out) {
  const int64_t depth = view.depth, stride = view.stride;
  for (int64_t col = 0; col < stride; col += kBlockSide) {
    tiles.zero<0>(), tiles.zero<1>(), tiles.zero<2>(), tiles.zero<3>();
    for (int64_t k = 0; k < depth; k += kBlockSide) {
      tiles.load<4>(in + k, depth);
      tiles.load<6>(view.panel(col) + k * kTileSide, kBlockSide);
      tiles.multiply_add<0, 4, 6>();
      tiles.load<7>(view.panel(col + kTileSide) + k * kTileSide, kBlockSide);
      tiles.multiply_add<1, 4, 7>();
      tiles.load<5>(in + kTileSide * depth + k, depth);
      tiles.multiply_add<2, 5, 6>();
      tiles.multiply_add<3, 5, 7>();
    }
    float *upper = sums + col, *lower = upper + kTileSide * stride;
    tiles.store<0>(upper, stride), tiles.store<1>(upper + kTileSide, stride);
    tiles.store<2>(lower, stride), tiles.store<3>(lower + kTileSide, stride);
  }
  for (int64_t r = 0; r < rows; ++r) {
    const float* from = sums + r * stride;
    BFloat16* to = out.row<BFloat16>(r);
    for_each_vector<float>(view.out_width, [&](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
      store<float, lanes>(to + c, view.finish<BFloat16, lanes>(load<float, lanes>(from + c), c));
    });
  }
}

void gin_layer_on_tiles(const Aggregation& job, const PackedLinear& first_linear,
                        const PackedLinear& second_linear, int64_t begin, int64_t end, Matrix out) {
  const TiledView first(first_linear), second(second_linear);
  // The columns that pad these to whole tiles stay zero.
  const auto inputs = make_zeros<BFloat16>(kBlockSide * first.depth);
  const auto hidden = make_zeros<BFloat16>(kBlockSide * second.depth);
  const auto sums = make_buffer<float>(kBlockSide * std::max(first.stride, second.stride));
  const Tiles tiles;
  for (int64_t row = begin; row < end; row += kBlockSide) {
    const int64_t rows = std::min(kBlockSide, end - row);
    if (job.width > 0)
      aggregate_tile<float>(job, row, rows, {inputs.get(), out.dtype, first.depth});
    linear_on_tiles(tiles, first, rows, inputs.get(), sums.get(),
                    {hidden.get(), out.dtype, second.depth});
    linear_on_tiles(tiles, second, rows, hidden.get(), sums.get(), out.from(row));
  }
}

}  // namespace
}  // namespace fused_ops::cpu
