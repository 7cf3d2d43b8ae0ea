#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {
namespace {

struct Plan {
  int64_t lanes;   // threads across a row
  int64_t spans;   // accesses of a thread in a row
  int64_t unroll;  // edges in flight
  int64_t warps;
  int64_t registers;  // with fewer, ptxas waits for each load before it issues the next
};

Plan choose_plan(const Gpu& gpu, const Aggregation& job, int64_t vec) {
  const int64_t vectors = job.width / vec, access = vec * size_of(job.x.dtype);
  const int64_t degree = job.csr.num_edges / job.csr.num_rows;
  // A program lasts as long as its longest row, so it takes as few rows as will repay its launch.
  const int64_t warps = vec == 8 || degree >= 32 ? 1 : 2;
  int64_t lanes = 32, spans = 1, unroll = degree >= 16 ? 8 : 6;
  if (degree < 4) {  // an index buys two accesses, or there would be too little in flight
    lanes = access <= 4 ? 32 : vectors % 32 ? 8 : 16;
    spans = unroll = 2;
  } else if (access == 16 && double(job.csr.num_cols) * vectors * access > 0.6 * gpu.l2_bytes) {
    lanes = 16;  // a narrower slab of x is likelier to stay in L2
  } else if (access <= 4 && vectors > 128) {
    spans = unroll = 4;
  }
  lanes = std::min(lanes, next_power_of_2(vectors));
  if (vectors <= lanes) spans = 1;

  // The rows that are read for each edge.
  const Gate& gate = job.gate;
  const int streams = 1 + bool(job.attr) + bool(gate.attr) + bool(gate.by_row ? gate.best : gate.x);
  // Stores need no waiting for, so more programs at once are worth more than edges in flight.
  if (job.messages && streams == 2 && spans == 1 && !job.weight && !gate.best) {
    return {lanes, spans, std::min<int64_t>(unroll, 3), warps, 80};
  }
  if (streams > 1 || job.messages) {
    return {lanes, spans, std::min<int64_t>({unroll, 4, 8 / spans}), warps,
            streams < 4 ? 112 : 168};
  }
  if (job.is_extreme()) return {lanes, spans, unroll, warps, 96};  // it also holds its ties
  return {lanes, spans, unroll, warps, unroll < 8 && spans == 1 && !job.weight ? 64 : 72};
}

// The two kernels begin with the same arguments.
Launch launch_on_runs(Call& call, const char* kernel, const Aggregation& job, int64_t vec,
                      const Matrix& partials, const Matrix& out, int64_t lanes, int64_t warps) {
  const Csr& csr = job.csr;
  Launch launch(*call.gpu(), kernel);
  launch.in_vectors_of(vec)
      .matrices({job.x_dst, out, partials, job.best, job.ties})
      .pointers({as_array(csr)})
      .unaligned({job.eps})
      .integers({csr.num_rows, csr.num_cols, csr.num_edges, job.width / vec})
      .integers({choose_piece_edges(csr.num_edges)})
      .real(job.self_eps)
      .flag("DOUBLE", job.accumulator == Dtype::Float64)
      .word("REDUCE", name_of(job.reduction))
      .flag("WITH_IDS", job.uses_ids())
      .set("LANES", lanes)
      .set("SLOTS", kWarp * warps / lanes)
      .overlapping()
      .warps(warps);
  return launch;
}

}  // namespace

// Longer pieces mean fewer partial sums, and a longer wait for the last of them.
int64_t choose_piece_edges(int64_t num_edges) {
  return num_edges >> 16 ? between(128, next_power_of_2(num_edges >> 14), 2048) : 64;
}

void aggregate(Call& call, const Aggregation& job, int64_t batches, const Matrix& out) {
  Gpu& gpu = *call.gpu();
  const Csr& csr = job.csr;
  const Gate& gate = job.gate;
  const int64_t vec = widest_vec(job.width, {job.x, job.x_dst, out, job.best, job.messages,
                                             job.attr, gate.x, gate.attr, gate.best});
  const int64_t pieces = ceil_div(csr.num_edges, choose_piece_edges(csr.num_edges));
  const Matrix partials =
      call.scratch(job.accumulator, pieces * (job.best ? 2 : 1), job.width, batches);
  const Plan plan = choose_plan(gpu, job, vec);
  const int64_t slots = kWarp * plan.warps / plan.lanes;
  launch_on_runs(call, "aggregate.sum_runs", job, vec, partials, out, plan.lanes, plan.warps)
      .matrices({job.messages, job.x, job.attr, gate.x, gate.attr, gate.best})
      .matrix(job.weight, 1)
      .matrix(gate.weight, 1)
      .set("SPANS", plan.spans)
      .set("UNROLL", plan.unroll)
      .flag("RELU", job.relu)
      .flag("GATE_RELU", gate.relu)
      .flag("GATE_BY_ROW", gate.by_row)
      .registers(plan.registers)
      .run(batches * ceil_div(job.width, plan.lanes * plan.spans * vec) *
           (ceil_div(pieces, slots) + ceil_div(csr.num_rows, slots)));
  merge_pieces(call, job, batches, vec, partials, out);
}

void merge_pieces(Call& call, const Aggregation& job, int64_t batches, int64_t vec,
                  const Matrix& partials, const Matrix& out) {
  constexpr int64_t kWarps = 2, kPartialsAtOnce = 12;
  const int64_t pieces = ceil_div(job.csr.num_edges, choose_piece_edges(job.csr.num_edges));
  const int64_t sum_vec = std::min(vec, kAccessBytes / size_of(job.accumulator));
  // Fewer than 8 lanes would be too few threads to audit the csr.
  const int64_t lanes = between(8, next_power_of_2(job.width / sum_vec), kWarp);
  launch_on_runs(call, "aggregate.sum_pieces", job, vec, partials, out, lanes, kWarps)
      .set("SUM_VEC", sum_vec)
      .set("UNROLL", kPartialsAtOnce / (job.best ? 2 : 1))
      .registers(96)
      .run(batches * ceil_div(job.width, lanes * sum_vec) *
           std::max<int64_t>(ceil_div(pieces, kWarp * kWarps / lanes), 1));
}

}  // namespace fused_ops::gpu
