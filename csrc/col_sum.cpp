#include "col_sum.h"

#include "cpu_capability.h"
#include "gpu/plans.h"
#include "parallel.h"

namespace fused_ops {
namespace {

// The axes of x after the first, merged where they can be. The last is the densest in memory.
std::vector<Axis> column_axes(const Tensor& x) {
  const auto sizes = x.sizes(), strides = x.strides();
  std::vector<Axis> axes;
  int64_t out_stride = 1;
  for (size_t dim = sizes.size() - 1; dim >= 1; out_stride *= sizes[dim--]) {
    if (sizes[dim] == 1) continue;
    if (!axes.empty() && strides[dim] == axes.back().size * axes.back().in_stride) {
      axes.back().size *= sizes[dim];
    } else {
      axes.push_back({sizes[dim], strides[dim], out_stride});
    }
  }
  if (axes.empty()) axes.push_back({1, 1, 1});
  // As unsigned, a broadcast axis is the sparsest.
  std::sort(axes.begin(), axes.end(), [](const Axis& a, const Axis& b) {
    return uint64_t(a.in_stride - 1) > uint64_t(b.in_stride - 1);
  });
  return axes;
}

// Columns are independent, so their split may follow the thread count. Narrow panels read memory
// slowly, so there are no more of them than the threads need, beside the `tasks` that they have.
int64_t choose_panel(int64_t cols, int64_t tasks, int64_t work) {
  constexpr int64_t kMinPanel = 32;
  const int64_t panels = ceil_div(std::min(num_tasks(work), num_threads()), tasks);
  return std::min(round_up(ceil_div(cols, panels), kMinPanel), cpu::kMaxSumColumns);
}

// out[chunk] = the sum of rows [chunk * ks, (chunk + 1) * ks) of x.
void sum_chunks(Matrix x, int64_t rows, int64_t ks, std::vector<Axis> axes, Dtype result,
                Matrix out) {
  const Axis inner = axes.back();
  axes.pop_back();
  x.col_stride = inner.in_stride;
  out.col_stride = inner.out_stride;
  int64_t lines = 1;
  for (const Axis& axis : axes) lines *= axis.size;

  constexpr int64_t kMaxFolded = 256;  // such rows stay whole
  const bool fold = inner.size <= kMaxFolded && x.col_stride == 1 && x.row_stride == inner.size;
  const int64_t chunks = std::max<int64_t>(ceil_div(rows, ks), 1);
  const int64_t panel =
      fold ? inner.size : choose_panel(inner.size, chunks * lines, 2 * rows * lines * inner.size);
  const int64_t panels = ceil_div(inner.size, panel);

  const int64_t cost = 2 * std::min(ks, rows) * std::min(panel, inner.size);
  for_each_range(chunks * lines * panels, cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t col = task % panels * panel, chunk = task / panels / lines;
      Matrix from = x.from(chunk * ks, col), to = out.from(chunk, col);
      int64_t line = task / panels % lines;
      for (auto axis = axes.rbegin(); axis != axes.rend(); line /= axis++->size) {
        from = from.advanced(line % axis->size * axis->in_stride);
        to = to.advanced(line % axis->size * axis->out_stride);
      }
      kernels().col_sum(from, std::min(ks, rows - chunk * ks), std::min(panel, inner.size - col),
                        fold, result, to);
    }
  });
}

void sum_on_cpu(Call& call, const Matrix& x, int64_t rows, int64_t cols, std::vector<Axis> axes,
                std::optional<int64_t> chunk_rows, const Matrix& out) {
  const int64_t ks = std::min(chunk_rows ? *chunk_rows : choose_ks(rows, cols), rows);
  const int64_t chunks = ceil_div(rows, ks);
  if (chunks == 1) return sum_chunks(x, rows, ks, std::move(axes), out.dtype, out);
  const Dtype exact = is_float(out.dtype) ? Dtype::Float64 : Dtype::Int64;
  const Matrix partials = call.scratch(exact, chunks, cols);
  sum_chunks(x, rows, ks, std::move(axes), out.dtype, partials);
  sum_chunks(partials, chunks, chunks, {{cols, 1, 1}}, out.dtype, out);
}

Tensor col_sum(Tensor x, std::optional<int64_t> ks, std::optional<ScalarType> dtype) {
  Call call(x, "x");
  require(x.dim() >= 1, "x must have at least one dimension");
  require(ks.value_or(1) >= 1, "ks must be at least 1, got ", ks.value_or(1));
  for (ScalarType rare : {ScalarType::UInt16, ScalarType::UInt32, ScalarType::UInt64}) {
    if (x.scalar_type() == rare) x = call.cast(x, dtype.value_or(ScalarType::Long));
  }
  const auto input = to_dtype(x.scalar_type());
  require(input.has_value(), "x must be float64, float32, bfloat16, float16, an integer or bool");
  const ScalarType type = dtype.value_or(is_float(*input) ? x.scalar_type() : ScalarType::Long);
  const auto result = to_dtype(type);
  require(result.has_value(),
          "dtype must be float64, float32, bfloat16, float16, a signed integer, uint8 or bool");

  // torch.sum casts each element to `dtype` first. Where that is exact the loads do it.
  const bool floating = is_float(*result);
  if (floating != is_float(*input) || size_of(*result) <= size_of(*input) ||
      !(floating || type == ScalarType::Long)) {
    x = call.cast(x, type);
  }
  Tensor out = call.allocate(x.sizes().slice(1), floating ? type : ScalarType::Long);
  const int64_t rows = x.size(0), cols = out.numel();
  if (rows == 0 || cols == 0) return call.cast(torch::stable::zero_(out), type);

  const Matrix from{call.elements(x, "x"), *to_dtype(x.scalar_type()), x.stride(0)};
  const Matrix to{out.data_ptr(), floating ? *result : Dtype::Int64};
  if (call.gpu()) {
    gpu::col_sum(call, from, rows, column_axes(x), ks, to, from.advanced(-x.storage_offset()).data);
  } else {
    sum_on_cpu(call, from, rows, cols, column_axes(x), ks, to);
  }
  return call.cast(out, type);
}

}  // namespace

int64_t choose_ks(int64_t rows, int64_t cols) {
  constexpr int64_t kMinRows = 128;  // keeps the partials far smaller than the input
  // Few rows, with columns for every thread, are not worth a second pass.
  if (rows <= 1024 && cols >= 1024) return 1024;
  constexpr int64_t kMinElements = 1 << 15, kMaxChunks = 128;
  const int64_t chunks = ceil_div(kMaxChunks, ceil_div(cols, cpu::kMaxSumColumns));
  const int64_t ks = std::max({kMinRows, kMinElements / cols, ceil_div(rows, chunks)});
  return round_up(ks, kMinRows);
}

void sum_tiles(int64_t rows, int64_t ks, int64_t lines, int64_t cols, int64_t cost, Matrix out,
               const std::function<void(cpu::Tile, Matrix)>& sum_tile) {
  if (lines == 0 || cols == 0) return;
  const int64_t chunks = std::max<int64_t>(ceil_div(rows, ks), 1), count = lines * cols;
  const auto held = cpu::make_buffer<double>(chunks > 1 ? chunks * count : 0);
  const Matrix partials = chunks > 1 ? Matrix{held.get(), Dtype::Float64, cols} : out;

  const int64_t panel = choose_panel(cols, chunks, (cost * rows + lines) * cols);
  const int64_t panels = ceil_div(cols, panel);
  const int64_t tile_cost = (cost * std::min(ks, rows) + lines) * std::min(panel, cols);
  for_each_range(chunks * panels, tile_cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t chunk = task / panels, col = task % panels * panel;
      sum_tile({chunk * ks, std::min(chunk * ks + ks, rows), col, std::min(panel, cols - col)},
               partials.from(chunk * lines, col));
    }
  });
  if (chunks == 1) return;
  sum_chunks({held.get(), Dtype::Float64, count}, chunks, chunks, {{count, 1, 1}}, out.dtype, out);
}

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def("col_sum(Tensor x, SymInt? ks=None, ScalarType? dtype=None) -> Tensor");
}

FUSED_OPS_ENTRIES(m) { m.impl("col_sum", TORCH_BOX(&col_sum)); }

}  // namespace fused_ops
