#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {
namespace {

// The arguments with which both kernels begin.
Launch launch_scoring(Call& call, const char* kernel, const Scoring& job, int64_t vec) {
  const Csr& csr = job.csr;
  Launch launch(*call.gpu(), kernel);
  launch.in_vectors_of(vec)
      .matrices({job.own, job.other, job.attr, job.att})
      .pointers({as_array(csr)})
      .integers({csr.num_rows, csr.num_cols, csr.num_edges, job.heads, job.width / vec})
      .real(job.slope)
      .flag("DOUBLE", job.accumulator == Dtype::Float64);
  return launch;
}

}  // namespace

void scores(Call& call, const Scores& job) {
  constexpr int64_t kWarps = 2, kAccesses = 4;  // the second for each thread and operand
  const int64_t vec = widest_vec(job.width, {job.other, job.own, job.attr, job.att});
  const Tile tile = tile_for(job.width, vec, kWarps * kAccesses);
  const int64_t heads = std::min(next_power_of_2(job.heads), tile.rows), edges = tile.rows / heads;
  launch_scoring(call, "scores.score_edges", job, vec)
      .pointers({job.out})
      .unaligned({as_array(job.rows)})
      .integers({job.rows.stride})
      .real(job.factor)
      .set("EDGES", edges)
      .set("HEADS", heads)
      .set("COLS", tile.cols)
      .flag("LEAKY", job.is_leaky)
      .warps(kWarps)
      .run(ceil_div(job.csr.num_edges, edges) * ceil_div(job.heads, heads));
}

void leaky_grads(Call& call, const LeakyGrads& job) {
  constexpr int64_t kWarps = 2;
  const Csr& csr = job.csr;
  const int64_t vec = widest_vec(job.width, {job.other, job.own, job.attr, job.att, job.grad_own,
                                             job.grad_attr, job.att_terms});
  const int64_t columns = job.heads * job.width;
  const int64_t lanes = std::min(next_power_of_2(columns / vec), kWarp);
  const int64_t slots = kWarp * kWarps / lanes;
  const int64_t piece_edges = choose_piece_edges(csr.num_edges);
  const int64_t pieces = ceil_div(csr.num_edges, piece_edges);
  const auto partials_for = [&](const Matrix& out) {
    return out ? call.scratch(job.accumulator, pieces, job.width, job.heads) : Matrix{};
  };
  const Matrix own_partials = partials_for(job.grad_own),
               att_partials = partials_for(job.att_terms);
  launch_scoring(call, "scores.sum_leaky_grads", job, vec)
      .matrix(job.grad, 1)
      .matrices({job.grad_own, own_partials, job.att_terms, att_partials, job.grad_attr})
      .integers({piece_edges})
      .set("LANES", lanes)
      .set("SLOTS", slots)
      .set("UNROLL", job.attr || vec == 8 ? 4 : 6)
      .overlapping()
      .warps(kWarps)
      .registers(job.attr || vec == 8 || job.accumulator == Dtype::Float64 ? 168 : 96)
      .run(ceil_div(columns, lanes * vec) *
           (ceil_div(pieces, slots) + ceil_div(csr.num_rows, slots)));

  // The results are contiguous, so their pieces add up like those of a plain sum of wider rows.
  Aggregation sum{};
  sum.csr = csr;
  sum.width = columns;
  sum.accumulator = job.accumulator;
  sum.weight = job.grad;  // for which the ids are audited
  merge_pieces(call, sum, 1, vec, own_partials, job.grad_own);
  if (job.att_terms) merge_pieces(call, sum, 1, vec, att_partials, job.att_terms);
}

}  // namespace fused_ops::gpu
