#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {
namespace {

constexpr int64_t kColumns = 32;        // of a tile: a cache line of float32
constexpr int64_t kWarps = 4;           // with more, a small batch waits on each program's own sums
constexpr int64_t kLoads = 8;           // that a thread has in flight
constexpr int64_t kResidentWarps = 16;  // with their loads, enough to saturate the memory

// Runs a kernel's phases: the column sums, if it `needs_sums`, and the map from x and any `grad` to
// `out`. add_own(launch) gives the arguments that follow those that both kernels take.
template <class F>
void run_phases(Call& call, const char* kernel, const Batch& batch, const Matrix& grad,
                const Matrix& out, bool needs_sums, const F& add_own) {
  Gpu& gpu = *call.gpu();
  // The statistics come first so that a thread's float64 totals are for at most four columns.
  const int64_t vec = widest_vec(batch.width, {batch.statistics, batch.x, grad, out});
  const int64_t cols = std::min(next_power_of_2(batch.width), kColumns);
  const int64_t rows = kWarp * kWarps * vec / cols, depth = kLoads / (grad ? 2 : 1);
  const int64_t tiles = std::max<int64_t>(ceil_div(batch.width, cols), 1);
  const int64_t resident = gpu.multiprocessors * kResidentWarps / kWarps;
  const int64_t chunks =
      std::max<int64_t>(std::min(ceil_div(batch.rows, rows * depth), resident / tiles), 1);

  const auto run = [&](const Matrix& partials, bool sums, bool maps) {
    Launch launch(gpu, kernel);
    launch.in_vectors_of(vec)
        .matrices({batch.x, out})
        .pointers({batch.statistics, partials})
        .vectors({batch.weight, batch.bias})
        .unaligned({batch.live_rows})
        .integers({batch.rows, batch.width / vec});
    add_own(launch);
    launch.flag("TRAINING", batch.training)
        .flag("RELU", batch.relu)
        .flag("SUM", sums)
        .flag("MAP", maps)
        .set("ROWS", rows)
        .set("COLS", cols)
        .set("DEPTH", depth)
        .overlapping()
        .warps(kWarps)
        .set("num_stages", 1)
        .registers(kRegisterFile / (kWarp * kResidentWarps))
        .run(chunks * tiles);
  };
  if (chunks == 1 || !needs_sums) return run({}, needs_sums, true);
  const Matrix partials = call.scratch(Dtype::Float64, 2 * chunks, batch.width);
  run(partials, true, false);
  run(partials, false, true);
}

}  // namespace

void batch_norm(Call& call, const Batch& batch, const Tracking& tracking, double eps,
                const Matrix& out) {
  run_phases(call, "batch_norm.normalize", batch, {}, out, batch.training, [&](Launch& launch) {
    launch.vectors({tracking.mean, tracking.variance})
        .unaligned({tracking.num_batches})
        .real(tracking.momentum)
        .real(eps);
  });
}

void batch_norm_backward(Call& call, const Batch& batch, const Matrix& grad,
                         const Gradients& results) {
  run_phases(
      call, "batch_norm.normalize_backward", batch, grad, results.x, true,
      [&](Launch& launch) { launch.matrices({grad}).pointers({results.weight, results.bias}); });
}

}  // namespace fused_ops::gpu
