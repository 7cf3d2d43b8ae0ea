#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {
namespace {

constexpr int64_t kWarps = 4, kAccesses = 2;  // the second for each thread and step

int64_t choose_vec(const HeadTerms& job) {
  return widest_vec(job.width, {job.x, job.att[0], job.att[1], job.grad_x});
}

Tile choose_tile(const HeadTerms& job) {
  return tile_for(job.width, choose_vec(job), kWarps * kAccesses);
}

// The arguments with which both kernels begin. Each program takes one head of some rows.
Launch launch_terms(Call& call, const char* kernel, const HeadTerms& job) {
  const int64_t vec = choose_vec(job);
  Launch launch(*call.gpu(), kernel);
  launch.in_vectors_of(vec)
      .matrices({job.x, job.att[0], job.att[1]})
      .unaligned({job.terms[0], job.terms[1]})
      .integers({job.rows, job.heads, job.width / vec})
      .flag("DOUBLE", job.accumulator == Dtype::Float64)
      .set("COLS", choose_tile(job).cols)
      .warps(kWarps);
  return launch;
}

}  // namespace

void head_terms(Call& call, const HeadTerms& job) {
  const int64_t rows = choose_tile(job).rows;
  launch_terms(call, "head_terms.dot_heads", job)
      .set("ROWS", rows)
      .run(ceil_div(job.rows, rows) * job.heads);
}

void head_terms_backward(Call& call, const HeadTerms& job) {
  launch_terms(call, "head_terms.spread_terms", job)
      .matrices({job.grad_x})
      .unaligned({job.shares})
      .set("ROWS", std::min(choose_tile(job).rows, HeadTerms::kChunk))
      .set("CHUNK", HeadTerms::kChunk)
      .run(ceil_div(job.rows, HeadTerms::kChunk) * job.heads);
}

}  // namespace fused_ops::gpu
