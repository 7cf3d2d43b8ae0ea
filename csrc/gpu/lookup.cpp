#include <numeric>

#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {
namespace {

constexpr int64_t kWarps = 4;
constexpr int64_t kMaxTables = 32;     // of one launch, whose code is unrolled over them
constexpr int64_t kMaxMeanSize = 256;  // of the tables in sum_by_code, whose time grows with them

int64_t total(Sizes sizes) { return std::accumulate(sizes.begin(), sizes.end(), int64_t{0}); }

// `count` columns of the codes, from `first` on.
Tensor columns_of(const Tensor& codes, int64_t first, int64_t count) {
  return restride(codes, {codes.size(0), count}, codes.strides(), first * codes.stride(1));
}

// Both kernels get the codes as one tuple: their pointer, their strides, and the tables' sizes.
void add_codes(Launch& launch, const Call& call, const Tensor& codes, Sizes sizes) {
  launch.begin_tuple()
      .unaligned({{call.elements(codes, "codes"), *to_dtype(codes.scalar_type())}})
      .integers({codes.stride(0), codes.stride(1)});
  for (const int64_t size : sizes) launch.integers({size});
  launch.end_tuple();
}

// Adds up the contiguous `parts` [count, elements].
void add_parts(Call& call, const Matrix& parts, int64_t count, int64_t elements,
               const Matrix& out) {
  col_sum(call, parts, count, {{elements, 1, 1}}, std::nullopt, out, parts.data);
}

void sum_rows(Call& call, const Tensor& codes, const Matrix* tables, Sizes sizes, int64_t width,
              const Matrix& out) {
  constexpr int64_t kBlock = kWarp * kWarps * 2;  // two accesses for each thread and table
  const bool aligned = std::all_of(tables, tables + sizes.size(), [](const Matrix& table) {
    return uintptr_t(table.data) % kAccessBytes == 0;
  });
  const int64_t vec = aligned ? widest_vec(width, {out}) : 1, count = codes.size(0) * width / vec;
  Launch launch(*call.gpu(), "lookup.sum_rows");
  add_codes(launch.in_vectors_of(vec), call, codes, sizes);
  launch.begin_tuple();
  for (size_t c = 0; c < sizes.size(); ++c) {
    aligned ? launch.pointers({tables[c]}) : launch.unaligned({tables[c]});
  }
  launch.end_tuple()
      .pointers({out})
      .integers({count, width / vec})
      .set("BLOCK", kBlock)
      .warps(kWarps)
      .run(ceil_div(count, kBlock));
}

// The gradient of a few small tables, as a product on the tensor cores.
void sum_by_code(Call& call, const Matrix& grad, const Tensor& codes, Sizes sizes, int64_t width,
                 const Matrix& out) {
  Gpu& gpu = *call.gpu();
  constexpr int64_t kMaxChunkRows = 4096;  // a longer sum would drift in float32
  constexpr int64_t kPrograms = 2;         // for each multiprocessor, whose registers hold no more
  // A step of the product. Its sides are at least 16 long, and its keys at most the bits of an
  // int64. Only Hopper multiplies straight from shared memory; elsewhere more rows would spill.
  const int64_t step = gpu.architecture == 90 ? 128 : 32, num_keys = total(sizes);
  const int64_t keys = between(16, next_power_of_2(num_keys), 64);
  const int64_t cols = between(16, next_power_of_2(width), 64);

  const int64_t rows = codes.size(0), vec = widest_vec(width, {grad});
  const int64_t tiles = ceil_div(num_keys, keys) * ceil_div(width, cols);
  const int64_t most_chunks = std::max<int64_t>(gpu.multiprocessors * kPrograms / tiles, 1);
  const int64_t ks = between(1, ceil_div(rows, most_chunks * step), kMaxChunkRows / step) * step;
  const int64_t chunks = ceil_div(rows, ks);
  const Matrix partials = call.scratch(accumulator_of(grad.dtype), chunks, num_keys * width);
  Launch launch(gpu, "lookup.sum_by_code");
  add_codes(launch.in_vectors_of(vec), call, codes, sizes);
  if (gpu.architecture != 90) launch.registers(255);  // or ptxas spills, to fit one more program
  launch.matrices({grad})
      .pointers({partials})
      .integers({rows, ks, num_keys, width / vec})
      .set("ROWS", step)
      .set("COLS", cols)
      .set("KEYS", keys)
      .warps(kWarps)
      .set("num_stages", 1)
      .run(chunks * tiles);
  add_parts(call, partials, chunks, num_keys * width, out);
}

// The gradient of one large table: a neighbour sum, along edges from each row to its code.
void sum_by_sorting(Call& call, const Matrix& grad, const Tensor& codes, int64_t size,
                    int64_t width, const Matrix& out) {
  const int64_t rows = codes.size(0);
  Tensor packed = call.allocate({Csr::length(size, rows, true)}, ScalarType::Int);
  Aggregation job{};
  job.csr = Csr::unpack(static_cast<int32_t*>(packed.data_ptr()), size, size, rows, true);
  // Sorted as loops on the codes, an edge has its row for an id. That then becomes its source.
  sort_edges(call, restride(codes, {2, rows}, {0, codes.stride(0)}), 1, false, job.csr, {});
  Tensor sources = restride(packed, {rows}, {1}, job.csr.col - job.csr.rowptr);
  torch::stable::copy_(sources, restride(sources, {rows}, {1}, rows));
  job.csr.num_cols = rows;
  job.width = width;
  job.x = grad;
  job.accumulator = accumulator_of(grad.dtype);
  aggregate(call, job, 1, out);
}

}  // namespace

void lookup(Call& call, const Tensor& codes, const std::vector<Matrix>& tables, Sizes sizes,
            int64_t width, const Matrix& out) {
  const int64_t count = sizes.size(), groups = ceil_div(count, kMaxTables);
  if (groups == 1) return sum_rows(call, codes, tables.data(), sizes, width, out);
  const int64_t elements = codes.size(0) * width;
  const Matrix partials = call.scratch(accumulator_of(out.dtype), groups, elements);
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t first = count * group / groups, own = count * (group + 1) / groups - first;
    sum_rows(call, columns_of(codes, first, own), &tables[first], sizes.slice(first, own), width,
             partials.from(group));
  }
  add_parts(call, partials, groups, elements, out);
}

void lookup_backward(Call& call, const Matrix& grad, const Tensor& codes, Sizes sizes,
                     int64_t width, Matrix out) {
  const int64_t count = sizes.size(), num_keys = total(sizes), half = count / 2;
  if (num_keys == 0) return;
  if (count <= kMaxTables && num_keys <= count * kMaxMeanSize) {
    return sum_by_code(call, grad, codes, sizes, width, out);
  }
  if (count == 1) return sum_by_sorting(call, grad, codes, num_keys, width, out);
  const Sizes upper = sizes.slice(0, half), lower = sizes.slice(half);
  lookup_backward(call, grad, columns_of(codes, 0, half), upper, width, out);
  lookup_backward(call, grad, columns_of(codes, half, count - half), lower, width,
                  out.from(total(upper)));
}

}  // namespace fused_ops::gpu
