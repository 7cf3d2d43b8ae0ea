// A batch of the loader as a list of short copies, which the CPU or a GPU carries out.
#pragma once

#include "call.h"

namespace fused_ops {

// to[i * stride] = from[i * stride] + increment for each i < count, in integers of `word_bytes`.
// triton_ops/pieces.py reads the same six numbers.
struct Piece {
  static constexpr int64_t kMaxCount = 4096;

  const char* from;  // null stands for zeros
  char* to;
  int64_t count, stride, increment, word_bytes;
};
using Pieces = std::vector<Piece>;

// Carries them out on the device of `like`, which is that of `call`.
void copy_pieces(Call& call, const Tensor& like, const Pieces& pieces);

namespace gpu {
void copy_pieces(Call& call, const Tensor& like, const Pieces& pieces);
}

}  // namespace fused_ops
