#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {
namespace {

struct Plan {
  // Rows in a tile. With 64 Triton would use Hopper's wgmma, and the ptxas of CUDA 12.8 can
  // miscompile two of those in a row: the second reads its operand from a stray address.
  int64_t slots;
  int64_t warps;
  int64_t unroll;  // edges in flight
  int64_t registers;
};

// A side of a factor of `tl.dot`.
int64_t padded(int64_t width) { return std::max<int64_t>(next_power_of_2(width), 16); }

Plan choose_plan(const Gpu& gpu, int64_t num_rows, int64_t lanes, int64_t widest,
                 bool on_tensor_cores) {
  const bool wide = widest > 32;
  const int64_t share = ceil_div(num_rows, gpu.multiprocessors);
  // Such weights are slow to read, so few programs read them.
  if (wide && !on_tensor_cores && share <= 256) return {32, 16, 8, 128};
  if (lanes > 16) return {16, 8, 4, 80};  // here and below, a thread has several rows
  if (lanes > 8) return {16, 4, 4, 96};
  // Once tiles wait for their turn, more programs are worth more than registers.
  if (wide) return {16, 4, 6, share <= 5 * 16 ? 96 : 80};
  return {16, std::max<int64_t>(lanes / 2, 2), 8, 96};
}

}  // namespace

void gin_layer(Call& call, const Aggregation& job, int64_t batches, const Linear& first,
               const Linear& second, bool tf32, const Matrix& out) {
  Gpu& gpu = *call.gpu();
  const Csr& csr = job.csr;
  const int64_t hidden = first.out_width, outputs = second.out_width;
  const int64_t vec = widest_vec(job.width, {job.x, job.x_dst}), lanes = padded(job.width) / vec;
  // A tile lasts as long as its longest run. Only the memory for their sums calls for longer ones.
  const int64_t piece_edges = csr.num_edges >> 24 ? 128 : 64;
  const int64_t pieces = ceil_div(csr.num_edges, piece_edges);
  const Matrix partials = call.scratch(Dtype::Float32, pieces, job.width, batches);

  // The two kernels begin with the same arguments.
  const auto launch = [&](const char* kernel) {
    Launch launch(gpu, kernel);
    launch.in_vectors_of(vec)
        .matrices({job.x, partials})
        .pointers({as_array(csr)})
        .integers({csr.num_rows, csr.num_cols, csr.num_edges, job.width / vec, piece_edges})
        .set("LANES", lanes)
        .overlapping();
    return launch;
  };

  // Most pieces belong to short rows, so a small program is likelier to end at once. On a small
  // graph one warp each would be too few threads to audit the csr.
  const int64_t threads = std::max(csr.num_edges >> 19 ? kWarp : 2 * kWarp, lanes);
  launch("gin_layer.sum_long_rows")
      .set("SLOTS", threads / lanes)
      .set("UNROLL", 8)
      .set("THREADS", threads)
      .warps(threads / kWarp)
      .registers(72)
      .run(batches * std::max<int64_t>(ceil_div(pieces, threads / lanes), 1));

  // Without tensor cores, a weight that was read in vectors would lie in shared memory so that a
  // warp's FMAs wait on one bank.
  const bool on_tensor_cores = out.dtype != Dtype::Float32 || tf32;
  const int64_t vec1 = on_tensor_cores ? widest_vec(job.width, {first.weight}) : 1;
  const int64_t vec2 = on_tensor_cores ? widest_vec(hidden, {second.weight}) : 1;
  const int64_t out_vec = widest_vec(outputs, {out});
  const Plan plan = choose_plan(gpu, csr.num_rows, lanes, std::max({job.width, hidden, outputs}),
                                on_tensor_cores);
  const int64_t resident =
      kRegisterFile / (plan.registers * kWarp * plan.warps) * gpu.multiprocessors;
  // Tiles differ in length, which many short programs even out. Each reads the weights anew, and
  // that is cheap enough only in 16 bits.
  constexpr int64_t kTilesInTurn = 3;
  const int64_t tiles = ceil_div(csr.num_rows, plan.slots);
  const int64_t programs = std::max(std::min(tiles, ceil_div(resident, batches)),
                                    size_of(out.dtype) == 2 ? ceil_div(tiles, kTilesInTurn) : 0);
  launch("gin_layer.layer_tiles")
      .matrices({job.x_dst})
      .unaligned({job.eps})
      .matrix(out, out_vec)
      .matrix(first.weight, vec1)
      .vectors({first.bias, first.scale, first.shift})
      .matrix(second.weight, vec2)
      .vectors({second.bias, second.scale, second.shift})
      .integers({batches, job.width / vec1, hidden / vec2, outputs / out_vec})
      .real(job.self_eps)
      .set("SLOTS", plan.slots)
      .set("UNROLL", plan.unroll)
      .set("VEC1", vec1)
      .set("VEC2", vec2)
      .set("OUT_VEC", out_vec)
      .set("HIDDEN", padded(hidden))
      .set("OUTPUTS", padded(outputs))
      .word("REDUCE", name_of(job.reduction))
      .flag("FINAL_RELU", second.relu)
      .word("PRECISION", tf32 ? "tf32" : "ieee")
      .warps(plan.warps)
      .registers(plan.registers)
      .run(batches * programs);
}

}  // namespace fused_ops::gpu
