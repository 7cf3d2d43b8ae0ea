#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {

void row_softmax(Call& call, const RowSoftmax& job) {
  constexpr int64_t kWarps = 2, kUnroll = 8;
  const Csr& csr = job.csr;
  const int64_t lanes = std::min(next_power_of_2(job.heads), kWarp), slots = kWarp * kWarps / lanes;
  const int64_t piece_edges = choose_piece_edges(csr.num_edges);
  const int64_t pieces = ceil_div(csr.num_edges, piece_edges);
  const Matrix partials = call.scratch(job.out.dtype, 2 * pieces, job.heads);
  const auto run = [&](const char* kernel, int64_t groups) {
    Launch(*call.gpu(), kernel)
        .unaligned({job.values, job.weights, job.out, partials})
        .pointers({as_array(csr)})
        .integers({csr.num_rows, csr.num_cols, csr.num_edges, job.heads, piece_edges})
        .set("LANES", lanes)
        .set("SLOTS", slots)
        .set("UNROLL", kUnroll)
        .overlapping()
        .warps(kWarps)
        .registers(job.out.dtype == Dtype::Float64 ? 168 : 96)
        .run(groups * ceil_div(job.heads, lanes));
  };
  run("softmax.normalize_runs", ceil_div(pieces, slots) + ceil_div(csr.num_rows, slots));
  run("softmax.normalize_pieces", ceil_div(pieces, slots));
}

}  // namespace fused_ops::gpu
