#include <numeric>

#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {
namespace {

constexpr int64_t kDepth = 8;           // loads that a thread has in flight
constexpr int64_t kResidentWarps = 16;  // with kDepth loads each, enough to saturate the memory

struct Plan {
  int64_t lanes;  // threads along the dense axis
  int64_t warps, chunks;
};

// Narrow tiles need few chunks and a short second pass; wide ones read whole pages.
Plan choose_plan(const Gpu& gpu, int64_t rows, int64_t vectors, int64_t vec, bool folded,
                 bool last_pass) {
  const int64_t accesses = rows * vectors;
  const bool wide = vectors >= 3072;
  if (last_pass || (!folded && rows <= 4096 && vectors >= 128 && !(wide && accesses >> 21))) {
    int64_t lanes = std::max({1024 / rows, std::min<int64_t>(vectors / 64, 8), vectors / 1024});
    lanes = lanes <= 2 ? 2 : lanes <= 8 ? 8 : lanes <= 32 ? 32 : 128;
    lanes = next_power_of_2(std::min(lanes, vectors));
    if (rows * lanes >= 8192 && vectors <= lanes * gpu.multiprocessors) return {lanes, 16, 1};
    return {lanes, lanes == 128 || rows * lanes <= 2048 ? 4 : 8, 1};
  }
  int64_t lanes = vec > 1 ? 128 : 256, warps = 4;
  if (!wide) {
    lanes = vectors >= 512 && accesses >> 22 ? 32 : accesses >> 20 ? 8 : 4;
    lanes = std::min(lanes, next_power_of_2(vectors));
    warps = 8;
  }
  const int64_t programs = std::min(gpu.multiprocessors * kResidentWarps / warps, accesses >> 11);
  return {lanes, warps, std::max<int64_t>(programs / ceil_div(vectors, lanes), 1)};
}

// One pass's input, [rows, lines, cols].
struct Input {
  Matrix x;
  int64_t rows;
  Axis lines, cols;
  std::optional<int64_t> ks;
  const void* storage;
  bool last_pass;
};

// How the kernel reads it; see sum_chunks.
struct Window {
  int64_t dense_axis, vec, rows, width, row_stride, col_stride;
  int64_t lead = 0, tail = 0, fold = 1;
};

Window across_dense_columns(const Input& in, int64_t vec, int64_t lead) {
  const int64_t cols = in.cols.size, elements = in.rows * cols;
  const bool alignable = in.x.advanced(-lead).data >= in.storage;
  const bool contiguous = in.x.row_stride == cols && in.lines.size == 1;
  // Contiguous rows of an awkward width are read `fold` at a time, as one aligned row. That takes
  // enough rows to repay the partial sums that it adds.
  const int64_t unit = vec / std::gcd(vec, cols);
  const int64_t fewest = elements * size_of(in.x.dtype) >> 27 ? 32 : 128;
  const bool folds = contiguous && alignable && in.rows >= fewest * unit && !in.last_pass &&
                     (!in.ks || *in.ks % unit == 0 || *in.ks >= in.rows);
  const int64_t fold = folds ? unit : 1, width = cols * fold, row_stride = in.x.row_stride * fold;
  int64_t rows = in.rows / fold;
  const bool ragged = (lead + width) % vec != 0;
  if ((row_stride | in.lines.in_stride) % vec || !alignable || (ragged && row_stride == 0)) {
    vec = 1, lead = 0;
  } else {
    rows -= ragged;
  }
  return {1, vec, rows, width, row_stride / vec, 1, lead, elements - rows * width, fold};
}

Window choose_window(const Input& in) {
  const int64_t element = size_of(in.x.dtype), col_stride = in.cols.in_stride;
  const int64_t lead = uintptr_t(in.x.data) % kAccessBytes / element;
  int64_t vec = kAccessBytes / element;
  if (col_stride == 1 && !(in.cols.size == 1 && in.x.row_stride > 1)) {
    return across_dense_columns(in, vec, lead);
  }
  const bool dense_rows = in.x.row_stride == 1;
  if (!dense_rows || lead ||
      (col_stride | in.lines.in_stride | in.rows | in.ks.value_or(0)) % vec) {
    vec = 1;
  }
  return {dense_rows ? 0 : -1, vec, in.rows, in.cols.size, in.x.row_stride, col_stride / vec};
}

void sum(Call& call, const Input& in, const Matrix& out) {
  const auto [dense_axis, vec, rows, width, row_stride, col_stride, lead, tail, fold] =
      choose_window(in);
  const int64_t lines = in.lines.size, cols = in.cols.size, all_rows = rows + ceil_div(tail, width);
  const int64_t vectors = lines * (dense_axis == 0 ? width : ceil_div(lead + width, vec));
  const Plan plan = choose_plan(*call.gpu(), all_rows, vectors, vec, fold > 1, in.last_pass);
  Tile tile{ceil_div(kWarp * plan.warps, plan.lanes), plan.lanes * vec};
  if (dense_axis == 0) {
    const int64_t lanes = rows <= 16 * vec ? 4 : 64;
    tile = {lanes * vec, kWarp * plan.warps / lanes};
  }
  const int64_t step = tile.rows * kDepth;
  const int64_t ks = std::min(
      in.ks ? ceil_div(*in.ks, fold) : ceil_div(all_rows, plan.chunks * step) * step, all_rows);
  const int64_t chunks = ceil_div(all_rows, ks);

  const bool two_passes = chunks * fold > 1, in_float64 = out.dtype == Dtype::Float64;
  Matrix sums{out.data, out.dtype, 0, in.cols.out_stride, in.lines.out_stride};
  if (two_passes) {
    const Dtype kept = is_float(out.dtype) ? accumulator_of(out.dtype) : out.dtype;
    sums = call.scratch(kept, chunks, width, lines);
  }
  const Matrix source{in.x.advanced(-lead).data, in.x.dtype, row_stride, col_stride,
                      in.lines.in_stride / vec};
  Launch(*call.gpu(), "col_sum.sum_chunks")
      .in_vectors_of(vec)
      .matrix(source, 1)
      .matrix(sums, 1)
      .integers({rows, ks, width, lines, lead, tail})
      .set("DENSE_AXIS", dense_axis)
      .set("ROWS", tile.rows)
      .set("COLS", tile.cols)
      .set("DEPTH", kDepth)
      .flag("DOUBLE", in_float64)
      .flag("RELEASE", two_passes)
      .overlapping()
      .warps(plan.warps)
      .registers(is_float(in.x.dtype) && !in_float64 ? 64 : 128)
      .run(chunks * lines * ceil_div(lead + width, tile.cols));
  if (!two_passes) return;
  sums.row_stride = lines * cols;
  const Axis line_axis{lines, lines > 1 ? cols : 0, in.lines.out_stride};
  sum(call, {sums, chunks * fold, line_axis, {cols, 1, in.cols.out_stride}, {}, sums.data, true},
      out);
}

}  // namespace

void col_sum(Call& call, const Matrix& x, int64_t rows, std::vector<Axis> axes,
             std::optional<int64_t> ks, const Matrix& out, const void* storage) {
  if (axes.size() <= 2) {
    const Axis lines = axes.size() == 2 ? axes[0] : Axis{1, 0, 0};
    return sum(call, {x, rows, lines, axes.back(), ks, storage, false}, out);
  }
  // More strides than the kernel takes: peel off the shortest axis.
  const auto shortest =
      std::min_element(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.size < b.size; });
  const Axis peeled = *shortest;
  axes.erase(shortest);
  for (int64_t at = 0; at < peeled.size; ++at) {
    col_sum(call, x.advanced(at * peeled.in_stride), rows, axes, ks,
            out.advanced(at * peeled.out_stride), storage);
  }
}

}  // namespace fused_ops::gpu
