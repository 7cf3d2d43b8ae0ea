#include "../pieces.h"

#include <cstring>

#include "../pinned.h"
#include "launch.h"

namespace fused_ops::gpu {

// One copy takes the list to the GPU, and one program takes each piece.
void copy_pieces(Call& call, const Tensor& like, const Pieces& pieces) {
  const Shape shape{int64_t(pieces.size()), sizeof(Piece) / sizeof(int64_t)};
  const Tensor staged = like.is_cuda() ? allocate_pinned(call, shape, ScalarType::Long)
                                       : call.allocate(shape, ScalarType::Long);
  std::memcpy(staged.mutable_data_ptr(), pieces.data(), pieces.size() * sizeof(Piece));
  Tensor list = call.allocate(shape, ScalarType::Long);
  torch::stable::copy_(list, staged, /*non_blocking=*/true);
  Launch(*call.gpu(), "pieces.copy_pieces")
      .unaligned({{list.data_ptr(), Dtype::Int64}})
      .set("BLOCK", 512)
      .warps(4)
      .run(pieces.size());
}

}  // namespace fused_ops::gpu
