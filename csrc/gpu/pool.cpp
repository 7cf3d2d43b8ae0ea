#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {
namespace {

constexpr int64_t kWarps = 4;

Indices view_batch(const Call& call, const Pooling& job) {
  return call.indices(job.batch, "batch", job.num_rows);
}

// The graph ids in order, and the row of each. Padding goes last.
std::pair<Tensor, Tensor> sort_batch(Call& call, const Pooling& job) {
  constexpr int64_t kBlock = 1024;
  const Indices ids = view_batch(call, job);
  const Dtype dtype = job.size >> 15 ? Dtype::Int32 : Dtype::Int16;
  const Tensor keys = call.allocate({job.num_rows}, to_scalar_type(dtype));
  Launch(*call.gpu(), "pool.write_keys")
      .pointers({{keys.data_ptr(), dtype}})
      .unaligned({as_array(ids), job.live_rows})
      .integers({ids.stride, job.num_rows, job.size})
      .set("BLOCK", kBlock)
      .warps(kWarps)
      .run(ceil_div(job.num_rows, kBlock));
  return call.sort(keys);
}

}  // namespace

void pool(Call& call, const Pooling& job, Reduction reduction, const Matrix& x, const Matrix& out,
          const Matrix& counts) {
  Gpu& gpu = *call.gpu();
  const Indices given = view_batch(call, job);
  Matrix ids = as_array(given), order;
  // Picking scattered rows out takes rows x graphs steps, and one program for each graph. From
  // either of these sizes on, the ids are sorted in case they need it.
  if (job.num_rows >= 2048 * gpu.multiprocessors || job.num_rows * job.size >> 30) {
    const auto [sorted, rows] = sort_batch(call, job);
    ids = {call.hold(sorted).data_ptr(), *to_dtype(sorted.scalar_type())};
    order = {call.hold(rows).data_ptr(), Dtype::Int64};
  }

  const bool has_ties = reduction == Reduction::Max || reduction == Reduction::Min;
  const int64_t vec = widest_vec(job.width, {x, out, has_ties ? counts : Matrix{}});
  const Tile tile = tile_for(job.width, vec, kWarps);
  const int64_t slabs = job.batches * ceil_div(job.width, tile.cols);
  // A piece is at least a row for each thread. Longer ones mean fewer partial results.
  const int64_t piece_rows = between(kWarp * kWarps, next_power_of_2(job.num_rows >> 9), 1024);
  const int64_t pieces = ceil_div(job.num_rows, piece_rows);
  const Matrix partials =
      call.scratch(counts.dtype, pieces * (has_ties ? 2 : 1), job.width, job.batches);
  const Matrix notes = call.scratch(Dtype::Int32, 4, pieces);

  const auto launch = [&](const char* kernel) {
    Launch launch(gpu, kernel);
    launch.in_vectors_of(vec)
        .matrices({x, out})
        .matrix(counts, has_ties ? vec : 1)
        .matrices({partials})
        .pointers({notes, ids, order})
        .unaligned({job.live_rows})
        .integers({order ? 1 : given.stride, job.num_rows, job.size})
        .integers({job.width / vec, slabs, piece_rows})
        .word("REDUCE", name_of(reduction))
        .overlapping()
        .warps(kWarps);
    return launch;
  };
  constexpr int64_t kUnroll = 8;  // rows in flight for each thread
  launch("pool.pool_runs")
      .set("COLS", tile.cols)
      .set("SLOTS", tile.rows)
      .set("UNROLL", kUnroll)
      .set("THREADS", kWarp * kWarps)
      .registers(64)  // left to itself, ptxas takes fewer and waits for each load
      .run((pieces + job.size) * slabs);
  // Finding a scattered row costs each slot a pass over a block of ids. So the slots are few, and
  // a whole warp shares each pass, however narrow the rows. Its programs mostly find nothing to do.
  launch("pool.pool_rest")
      .set("COLS", kWarp * vec)
      .set("SLOTS", 2 * kWarps)
      .set("UNROLL", kUnroll / 2)
      .run(2 * gpu.multiprocessors);
}

void unpool(Call& call, const Pooling& job, const Matrix& grad, const Matrix& counts,
            bool one_count, const Gate& gate, const Matrix& out) {
  constexpr int64_t kAccesses = 4;  // for each thread
  const Indices ids = view_batch(call, job);
  const int64_t vec =
      widest_vec(job.width, {grad, out, gate.x, gate.best, one_count ? Matrix{} : counts});
  const Tile tile = tile_for(job.width, vec, kWarps * kAccesses);
  const int64_t slabs = job.batches * ceil_div(job.width, tile.cols);
  Launch(*call.gpu(), "pool.unpool_rows")
      .in_vectors_of(vec)
      .matrices({grad, out, gate.x, gate.best})
      .matrix(counts, one_count ? 1 : vec)
      .unaligned({as_array(ids), job.live_rows})
      .integers({ids.stride, job.num_rows, job.size, job.width / vec, slabs})
      .set("ROWS", tile.rows)
      .set("COLS", tile.cols)
      .flag("ONE_COUNT", one_count)
      .warps(kWarps)
      .run(ceil_div(job.num_rows, tile.rows) * slabs);
}

}  // namespace fused_ops::gpu
