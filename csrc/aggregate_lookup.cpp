// A neighbour sum whose edge features are rows of a table. The loop finds an edge's features by its
// id, so it is given the table, and for each id the row to read.
#include "aggregate.h"
#include "gate.h"
#include "parallel.h"

namespace fused_ops {
namespace {

constexpr int64_t kIndexCost = 4;  // of checking one index, in element operations

[[noreturn, gnu::cold, gnu::noinline]] void throw_bad_code(int64_t dim, int64_t edge, int64_t code,
                                                           int64_t size) {
  throw std::out_of_range("codes[" + to_text(dim) + "][" + to_text(edge) + "] is " + to_text(code) +
                          ", outside the valid range [0, " + to_text(size) + ")");
}

// Each edge's row of the flattened table. A code is checked against its own dimension, so that it
// cannot spill into another's.
Tensor table_rows(const Call& call, const std::vector<Tensor>& codes, Sizes sizes, int64_t count) {
  std::vector<Indices> views;
  for (const Tensor& code : codes) {
    views.push_back(call.indices(code, ("codes[" + to_text(views.size()) + "]").c_str(), count));
  }
  Tensor out = call.allocate({count}, ScalarType::Int);
  auto* rows = static_cast<int32_t*>(out.data_ptr());
  for_each_range(count, kIndexCost * views.size(), [&](int64_t begin, int64_t end) {
    for (int64_t edge = begin; edge < end; ++edge) {
      uint32_t row = 0;  // it can wrap only on the way to an empty dimension, which throws
      for (size_t dim = 0; dim < views.size(); ++dim) {
        const int64_t code = views[dim][edge];
        if (!in_range(code, sizes[dim])) throw_bad_code(dim, edge, code, sizes[dim]);
        row = row * sizes[dim] + code;
      }
      rows[edge] = row;
    }
  });
  return out;
}

// rows[csr.ids], in memory that lasts as long as the call.
int32_t* in_sorted_order(Call& call, const Tensor& rows, const Csr& csr) {
  const auto* from = static_cast<const int32_t*>(rows.const_data_ptr());
  int32_t* to = call.scratch(Dtype::Int32, csr.num_edges).row<int32_t>(0);
  for_each_range(csr.num_edges, kIndexCost, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) to[at] = from[csr.id(at)];
  });
  return to;
}

// [K_1, ..., K_C, F] as a matrix.
Tensor flatten_table(const Call& call, const Tensor& table, int64_t num_codes, int64_t width) {
  require(num_codes > 0, "codes must hold at least one tensor");
  require(table.dim() == num_codes + 1 && table.size(num_codes) == width,
          "table must have a dimension for each tensor in codes, and then ", width,
          " columns, got ", table.sizes());
  const Shape shape{product(leading_shape(table, 1)), width};
  require_within_limits(shape[0], "rows of a table");
  call.elements(table, "table");  // before a copy would read them
  return call.allocating(table.numel(), [&] { return torch::stable::reshape(table, shape); });
}

Tensor aggregate_lookup(const Tensor& x, const Tensor& edge_index, const Tensor& csr,
                        int64_t num_rows, bool /*transposed*/, const Text& out_type,
                        std::optional<double> self_eps, const OptionalTensor& eps,
                        const OptionalTensor& x_dst, bool relu, const Tensor& table,
                        const std::vector<Tensor>& codes) {
  Call call(x, "x");
  Operands operands(call, x, "x");
  const ScalarType type = parse_float_type(out_type);
  Aggregation job =
      plan_aggregation(operands, x, {edge_index, csr, num_rows}, {self_eps, eps, x_dst},
                       GateTensors{}.accumulator({x, x_dst, table}, type));
  require(job.csr.ids, "codes need a csr that was sorted with ids");
  Tensor attr = flatten_table(call, table, codes.size(), job.width);
  const Tensor rows = table_rows(call, codes, table.sizes(), job.csr.num_edges);
  if (attr.size(0) <= job.csr.num_edges) {
    job.csr.ids = in_sorted_order(call, rows, job.csr);
  } else {  // the loop refuses ids beyond the edges, whose features are then the smaller to store
    attr = call.allocating(job.csr.num_edges * job.width, [&] {
      return call_torch("aten::index_select", "", attr, int64_t{0}, rows);
    });
  }
  job.attr = operands.view(attr, "table", attr.size(0), job.width, Operands::kContiguous);
  job.relu = relu;
  job.reduction = Reduction::Sum;
  return aggregate_into_new(job, operands, x, type);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "aggregate_lookup(Tensor x, Tensor edge_index, Tensor csr, SymInt num_rows, bool transposed, "
      "str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, bool relu, Tensor table, "
      "Tensor[] codes) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) {
  m.impl("aggregate_lookup", TORCH_BOX(&aggregate_lookup));
}

}  // namespace fused_ops
