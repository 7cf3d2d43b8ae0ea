#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {

void edge_gate(Call& call, const EdgeGate& job, int64_t batches, int64_t num_edges) {
  constexpr int64_t kWarps = 4, kAccesses = 2;  // the second for each thread and operand
  constexpr int64_t kLongSum = 256;             // which would drift in float32
  const Gate& gate = job.gate;
  const EdgeEnds& edges = job.edges;
  const bool reads_cols = bool(gate.by_row ? gate.best : gate.x);
  const int64_t vec = widest_vec(job.width, {job.x, job.out, gate.x, gate.attr, gate.best});
  const Tile tile = tile_for(job.width, vec, kWarps * kAccesses);
  Launch(*call.gpu(), "edge_gate.edge_gate")
      .in_vectors_of(vec)
      .matrices({job.x, job.out, gate.x, gate.attr, gate.best})
      .matrix(job.weight, 1)
      .matrix(gate.weight, 1)
      .unaligned({as_array(edges.rows), reads_cols ? as_array(edges.cols) : Matrix{}})
      .integers({edges.rows.stride, edges.cols.stride, num_edges, edges.num_rows, edges.num_cols})
      .integers({job.width / vec, job.batches})
      .set("ROWS", tile.rows)
      .set("COLS", tile.cols)
      .flag("DOUBLE", job.accumulator == Dtype::Float64)
      .flag("LONG", job.batches > kLongSum)
      .flag("RELU", gate.relu)
      .flag("BY_ROW", gate.by_row)
      .warps(kWarps)
      .run(batches * ceil_div(num_edges, tile.rows) * ceil_div(job.width, tile.cols));
}

}  // namespace fused_ops::gpu
