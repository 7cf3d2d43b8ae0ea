// The products of the bfloat16 layer on AMX tiles.
#pragma once

#include "gin_layer_bf16.h"

namespace fused_ops::cpu {
namespace {

// A tile has 16 rows of 64 bytes. A block of the product is 2 x 2 tiles of sums, in tmm0 to tmm3,
// and each step adds 32 products to every sum.
// The instructions are spelt out because GCC's intrinsics do not say which memory they touch.
class Tiles {
 public:
  Tiles() {
    struct {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    std::fill_n(shapes.row_bytes, 8, kRowBytes);
    std::fill_n(shapes.rows, 8, kPanelWidth);
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  ~Tiles() { asm volatile("tilerelease"); }

  void linear(const PairedView view, int64_t rows, const BFloat16* in, const Matrix out) const {
    alignas(64) float sums[kBlockSide][kBlockSide];
    const int64_t depth = view.depth;
    for (int64_t col = 0; col < view.stride; col += kBlockSide) {
      zero<0>(), zero<1>(), zero<2>(), zero<3>();
      for (int64_t k = 0; k < depth; k += kBlockSide) {
        load<4>(in + k, depth);
        load<6>(view.panel(col) + k * kPanelWidth, kBlockSide);
        multiply_add<0, 4, 6>();
        load<7>(view.panel(col + kPanelWidth) + k * kPanelWidth, kBlockSide);
        multiply_add<1, 4, 7>();
        load<5>(in + kPanelWidth * depth + k, depth);
        multiply_add<2, 5, 6>();
        multiply_add<3, 5, 7>();
      }
      store<0>(sums[0]), store<1>(sums[0] + kPanelWidth);
      store<2>(sums[kPanelWidth]), store<3>(sums[kPanelWidth] + kPanelWidth);
      for (int64_t r = 0; r < rows; ++r) {
        store_block_row(view, col, cpu::load<float>(sums[r]),
                        cpu::load<float>(sums[r] + kPanelWidth), out.row<BFloat16>(r));
      }
    }
  }

 private:
  static constexpr int kRowBytes = 64;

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
  FUSED_OPS_INLINE void store(float* to) const {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(Tile), "r"(to),
                 "r"(kBlockSide * sizeof(float))
                 : "memory");
  }
  template <int Sums, int Inputs, int Weights>
  FUSED_OPS_INLINE void multiply_add() const {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
  }
};

}  // namespace
}  // namespace fused_ops::cpu
