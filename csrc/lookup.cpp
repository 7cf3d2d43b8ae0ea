#include "col_sum.h"
#include "cpu_capability.h"
#include "gpu/plans.h"
#include "parallel.h"

namespace fused_ops {
namespace {

// A job with the columns of `codes`, for tables of these sizes.
cpu::Lookup view_codes(const Call& call, const Tensor& codes, const Shape& sizes) {
  const Dtype dtype = index_dtype(codes.scalar_type(), "codes");
  const int64_t count = sizes.size();
  require(count > 0, "tables must hold at least one table");
  require(codes.dim() == 2 && codes.size(1) == count,
          "codes must have shape [N, C], with a column for each table, got ", codes.sizes(),
          " for ", count);
  require_within_limits(codes.size(0), "rows of codes");
  const Matrix all{call.elements(codes, "codes"), dtype, 0, codes.stride(1)};
  cpu::Lookup job;
  for (const int64_t size : sizes) {
    require_within_limits(size, "rows of a table");
    const void* column = all.from(0, job.tables.size()).data;
    job.tables.push_back({{column, dtype == Dtype::Int64, codes.stride(0)}, size, {}});
  }
  return job;
}

Tensor lookup(const Tensor& codes, const std::vector<Tensor>& tables) {
  Call call(codes, "codes");
  Operands operands(call, {});
  Shape sizes;
  std::vector<Matrix> views;
  for (const Tensor& table : tables) {
    const std::string name = "tables[" + std::to_string(sizes.size()) + "]";
    require(table.dim() == 2, name, " must be a matrix, got ", table.sizes());
    require(table.size(1) == tables[0].size(1), name, " must have the width of tables[0]");
    require(table.scalar_type() == tables[0].scalar_type(), name,
            " must have the dtype of tables[0]");
    sizes.push_back(table.size(0));
    views.push_back(operands.view(call.gpu() ? call.contiguous(table) : table, name.c_str(),
                                  table.size(0), table.size(1), Operands::kContiguous));
  }
  cpu::Lookup job = view_codes(call, codes, sizes);
  const int64_t rows = codes.size(0), width = tables[0].size(1);

  Tensor out = call.allocate({rows, width}, tables[0].scalar_type());
  if (out.numel() == 0) return out;
  job.features = {out.data_ptr(), views[0].dtype, width};
  if (call.gpu()) {
    gpu::lookup(call, codes, views, sizes, width, job.features);
    return out;
  }
  for (size_t c = 0; c < views.size(); ++c) job.tables[c].rows = views[c];
  for_each_range(rows, width * tables.size(), [&](int64_t begin, int64_t end) {
    kernels().lookup(job, {begin, end, 0, width});
  });
  return out;
}

// The gradients of all the tables, one below another.
Tensor lookup_backward(const Tensor& grad, const Tensor& codes, const Shape& sizes) {
  Call call(grad, "grad");
  cpu::Lookup job = view_codes(call, codes, sizes);
  const int64_t rows = codes.size(0), count = sizes.size();
  require(grad.dim() == 2, "grad must be a matrix, got ", grad.sizes());
  const int64_t width = grad.size(1);
  job.features = Operands(call, {}).view(grad, "grad", rows, width, Operands::kContiguousOnCpu);

  int64_t keys = 0;
  for (const int64_t size : sizes) keys += size;
  Tensor out = call.allocate({keys, width}, grad.scalar_type());
  if (out.numel() == 0 || rows == 0) return torch::stable::zero_(out);
  const Matrix sums{out.data_ptr(), job.features.dtype, width};
  if (call.gpu()) {
    gpu::lookup_backward(call, job.features, codes, sizes, width, sums);
    return out;
  }
  // A chunk has this many terms for each of its partial sums, so large tables get a single chunk.
  constexpr int64_t kTermsPerKey = 128;
  const int64_t ks = std::max(choose_ks(rows, width), kTermsPerKey * keys / count);
  sum_tiles(rows, ks, keys, width, count, sums,
            [&](cpu::Tile tile, Matrix to) { kernels().sum_by_code(job, tile, to); });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def("lookup(Tensor codes, Tensor[] tables) -> Tensor");
  m.def("lookup_backward(Tensor grad, Tensor codes, SymInt[] sizes) -> Tensor");
}

FUSED_OPS_ENTRIES(m) {
  m.impl("lookup", TORCH_BOX(&lookup));
  m.impl("lookup_backward", TORCH_BOX(&lookup_backward));
}

}  // namespace fused_ops
