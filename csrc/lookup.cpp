#include "col_sum.h"
#include "parallel.h"
#include "tensors.h"

namespace fused_ops {
namespace {

// A job with the columns of `codes`, for tables of these sizes.
cpu::Lookup view_codes(const Tensor& codes, const Shape& sizes) {
  const ScalarType type = codes.scalar_type();
  require(type == ScalarType::Long || type == ScalarType::Int, "codes must be int64 or int32");
  require(!sizes.empty(), "tables must hold at least one table");
  require(codes.dim() == 2 && codes.size(1) == int64_t(sizes.size()),
          "codes must have shape [N, C], with a column for each table");
  require_within_limits(codes.size(0), "rows of codes");
  const cpu::Matrix all{elements(codes, "codes"), *to_dtype(type), 0, codes.stride(1)};
  cpu::Lookup job;
  for (const int64_t size : sizes) {
    require_within_limits(size, "rows of a table");
    const void* column = all.from(0, job.tables.size()).data;
    job.tables.push_back({{column, type == ScalarType::Long, codes.stride(0)}, size, {}});
  }
  return job;
}

Tensor lookup(const Tensor& codes, const std::vector<Tensor>& tables) {
  Shape sizes;
  for (const Tensor& table : tables) {
    const std::string name = "tables[" + std::to_string(sizes.size()) + "]";
    require(table.dim() == 2, name, " must be a matrix");
    require(table.size(1) == tables[0].size(1), name, " must have the width of tables[0]");
    require(table.scalar_type() == tables[0].scalar_type(), name,
            " must have the dtype of tables[0]");
    sizes.push_back(table.size(0));
  }
  cpu::Lookup job = view_codes(codes, sizes);
  const int64_t rows = codes.size(0), width = tables[0].size(1);
  Operands operands({});
  for (size_t c = 0; c < tables.size(); ++c) {
    job.tables[c].rows = operands.view(tables[c], "tables", sizes[c], width, Operands::kContiguous);
  }

  Tensor out = allocate({rows, width}, tables[0].scalar_type());
  if (width == 0) return out;
  job.features = {out.data_ptr(), job.tables[0].rows.dtype, width};
  for_each_range(rows, width * tables.size(), [&](int64_t begin, int64_t end) {
    kernels().lookup(job, {begin, end, 0, width});
  });
  return out;
}

// The gradients of all the tables, one below another.
Tensor lookup_backward(const Tensor& grad, const Tensor& codes, const Shape& sizes) {
  cpu::Lookup job = view_codes(codes, sizes);
  const int64_t rows = codes.size(0), count = sizes.size();
  require(grad.dim() == 2 && grad.size(0) == rows, "grad must have a row for each row of codes");
  const int64_t width = grad.size(1);
  Operands operands({});
  job.features = operands.view(grad, "grad", rows, width, Operands::kContiguous);

  int64_t keys = 0;
  for (const int64_t size : sizes) keys += size;
  Tensor out = allocate({keys, width}, grad.scalar_type());
  if (out.numel() == 0) return out;
  // A chunk has this many terms for each of its partial sums, so large tables get a single chunk.
  constexpr int64_t kTermsPerKey = 128;
  const int64_t ks = std::max(choose_ks(rows, width), kTermsPerKey * keys / count);
  sum_tiles(rows, ks, keys, width, count, {out.data_ptr(), job.features.dtype, width},
            [&](cpu::Tile tile, cpu::Matrix to) { kernels().sum_by_code(job, tile, to); });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def("lookup(Tensor codes, Tensor[] tables) -> Tensor");
  m.def("lookup_backward(Tensor grad, Tensor codes, SymInt[] sizes) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) {
  m.impl("lookup", TORCH_BOX(&lookup));
  m.impl("lookup_backward", TORCH_BOX(&lookup_backward));
}

}  // namespace fused_ops
