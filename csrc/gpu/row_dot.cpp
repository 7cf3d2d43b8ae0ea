#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {

void row_dot(Call& call, const RowDot& job, int64_t batches, int64_t num_pairs) {
  constexpr int64_t kWarps = 4, kAccesses = 2;  // the second for each thread and operand
  const Gate& gate = job.gate;
  const EdgeEnds& edges = job.edges;
  const int64_t vec = widest_vec(job.width, {job.a, job.b, job.attr, gate.x, gate.attr, gate.best});
  const Tile tile = tile_for(job.width, vec, kWarps * kAccesses);
  Launch(*call.gpu(), "row_dot.row_dot")
      .in_vectors_of(vec)
      .matrices({job.a, job.b, job.attr, gate.x, gate.attr, gate.best})
      .matrix(gate.weight, 1)
      .pointers({job.out})
      .unaligned({as_array(edges.rows), as_array(edges.cols)})
      .integers({edges.rows.stride, edges.cols.stride, num_pairs, edges.num_rows, edges.num_cols})
      .integers({job.width / vec})
      .set("ROWS", tile.rows)
      .set("COLS", tile.cols)
      .flag("DOUBLE", job.out.dtype == Dtype::Float64)
      .flag("RELU", gate.relu)
      .flag("BY_ROW", gate.by_row)
      .warps(kWarps)
      .run(batches * ceil_div(num_pairs, tile.rows));
}

}  // namespace fused_ops::gpu
