// A pool is an aggregation with an edge from each row to its graph, and its gradient a gather.
#include <cstring>
#include <functional>
#include <numeric>

#include "aggregate.h"
#include "edge_gate.h"
#include "gpu/plans.h"

namespace fused_ops {
namespace {

Reduction parse_reduction(const std::string& name) {
  if (name == "sum") return Reduction::Sum;
  if (name == "mean") return Reduction::Mean;
  if (name == "max") return Reduction::Max;
  require(name == "min", "reduce must be 'sum', 'mean', 'max' or 'min', got '", name, "'");
  return Reduction::Min;
}

gpu::Pooling check_pooling(const Operands& operands, const Tensor& batch, int64_t num_rows,
                           int64_t size, int64_t width, const OptionalTensor& live_rows) {
  require(batch.dim() == 1, "batch must have shape [N], got ", batch.sizes());
  operands.call().indices(batch, "batch", num_rows);
  require_within_limits(num_rows, "rows");
  require_within_limits(size, "graphs");
  return {batch, operands.call().live_rows(live_rows), operands.batches(), num_rows, size, width};
}

// A checked copy of the graph of each row that is not padding.
std::vector<int32_t> read_graphs(const Call& call, const gpu::Pooling& pooling) {
  const Indices ids = call.indices(pooling.batch, "batch", pooling.num_rows);
  const int64_t count = read_live_rows(pooling.live_rows, pooling.num_rows), size = pooling.size;
  std::vector<int32_t> graphs(count);
  for (int64_t row = 0; row < count; ++row) {
    const int64_t graph = ids[row];
    if (!in_range(graph, size)) {
      throw std::out_of_range("batch[" + std::to_string(row) + "] is " + std::to_string(graph) +
                              ", but graphs must be in [0, " + std::to_string(size) + ")");
    }
    graphs[row] = graph;
  }
  return graphs;
}

// A stable counting sort of the rows by their graphs.
Csr group_rows(const std::vector<int32_t>& graphs, int64_t size, int64_t num_rows, int32_t* room) {
  const int64_t count = graphs.size();
  const Csr csr = Csr::unpack(room, size, num_rows, count, false);
  std::fill_n(csr.rowptr, size + 1, 0);
  for (const int32_t graph : graphs) ++csr.rowptr[graph];
  std::partial_sum(csr.rowptr, csr.rowptr + size + 1, csr.rowptr);
  for (int64_t row = count - 1; row >= 0; --row) csr.col[--csr.rowptr[graphs[row]]] = row;
  for (int64_t at = 0; at < count; at += Csr::kMarkSpacing) {
    csr.marks[at / Csr::kMarkSpacing] = graphs[csr.col[at]];
  }
  return csr;
}

// Calls f(elements) for a new tensor of accumulators.
template <class F>
void with_accumulators(const Tensor& tensor, const F& f) {
  tensor.scalar_type() == ScalarType::Double ? f(static_cast<double*>(tensor.data_ptr()))
                                             : f(static_cast<float*>(tensor.data_ptr()));
}

// Also returns among how many rows each result's gradient is shared: [..., size, 1] for a mean,
// [..., size, F] for a max or min, and no columns for a sum.
std::tuple<Tensor, Tensor> pool(const Tensor& x, const Tensor& batch, int64_t size,
                                const Text& reduce, const OptionalTensor& live_rows) {
  Call call(x, "x");
  Operands operands(call, x, "x");
  const int64_t num_rows = x.size(x.dim() - 2), width = x.size(x.dim() - 1);
  const gpu::Pooling pooling = check_pooling(operands, batch, num_rows, size, width, live_rows);
  Aggregation job{};
  job.reduction = parse_reduction(reduce);
  job.width = width;
  job.x = operands.view(x, "x", num_rows, width, Operands::kContiguousOnCpu);
  const int64_t columns = job.is_extreme() ? width : job.reduction == Reduction::Mean;
  const Tensor counts =
      call.allocate(leading_shape(x, 2, {size, columns}), accumulator_of(x.scalar_type()));
  const Matrix shares = operands.view(counts, "counts", size, columns);

  if (call.gpu()) {
    const Tensor out = call.allocate(leading_shape(x, 2, {size, width}), x.scalar_type());
    if (out.numel() == 0) return {out, torch::stable::fill_(counts, 1)};  // nothing to share out
    gpu::pool(call, pooling, job.reduction, job.x, operands.view(out, "out", size, width), shares);
    return {out, counts};
  }
  const std::vector<int32_t> graphs = read_graphs(call, pooling);
  const Matrix room = call.scratch(Dtype::Int32, Csr::length(size, graphs.size(), false));
  job.csr = group_rows(graphs, size, num_rows, room.row<int32_t>(0));
  if (job.is_extreme()) job.ties = shares;
  if (job.reduction == Reduction::Mean) {
    with_accumulators(counts, [&, total = counts.numel()](auto* data) {
      for (int64_t at = 0; at < total; ++at)
        data[at] = std::max<int64_t>(job.csr.degree(at % size), 1);
    });
  }
  return {aggregate_into_new(job, operands, x, x.scalar_type()), counts};
}

// grad / counts, in the accumulator's type.
Tensor share_out(const Operands& operands, const Tensor& grad, const Matrix& divisors,
                 int64_t columns) {
  const int64_t size = grad.size(grad.dim() - 2), width = grad.size(grad.dim() - 1);
  Tensor shares = operands.call().allocate(grad.sizes(), accumulator_of(grad.scalar_type()));
  operands.call().elements(grad, "grad");
  torch::stable::copy_(shares, grad);
  if (shares.numel() == 0) return shares;
  with_accumulators(shares, [&](auto* row) {
    using A = std::remove_pointer_t<decltype(row)>;
    for (int64_t at = 0, rows = operands.batches() * size; at < rows; ++at, row += width) {
      const A* by = divisors.batch(at / size).row<A>(at % size);
      if (columns == 1) {  // two loops, so that each is vectorised
        std::transform(row, row + width, row, [count = *by](A value) { return value / count; });
      } else {
        std::transform(row, row + width, by, row, std::divides<A>());
      }
    }
  });
  return shares;
}

Tensor unpool(const Tensor& grad, const Tensor& batch, const OptionalTensor& counts,
              const OptionalTensor& gate_x, const OptionalTensor& gate_best,
              const OptionalTensor& live_rows) {
  Call call(grad, "grad");
  Operands operands(call, grad, "grad");
  const ScalarType type = grad.scalar_type(), accumulator = accumulator_of(type);
  const int64_t size = grad.size(grad.dim() - 2), width = grad.size(grad.dim() - 1);
  const int64_t num_rows = batch.numel();
  const gpu::Pooling pooling = check_pooling(operands, batch, num_rows, size, width, live_rows);
  require(bool(gate_x) == bool(gate_best), "gate_x and gate_best go together");
  require(!gate_x || (gate_x->scalar_type() == type && gate_best->scalar_type() == type),
          "gate_x and gate_best must have the dtype of grad");
  require(!counts || counts->scalar_type() == accumulator,
          "counts must have the dtype that pool gave them");
  const int64_t columns = counts && counts->dim() && counts->sizes().back() == 1 ? 1 : width;
  const Matrix divisors =
      operands.view(counts, "counts", size, columns, Operands::kContiguousOnCpu);

  EdgeGate job{};
  job.gate.x = operands.view(gate_x, "gate_x", num_rows, width);
  job.gate.best = operands.view(gate_best, "gate_best", size, width);
  Tensor out = call.allocate(leading_shape(grad, 2, {num_rows, width}), type);
  if (out.numel() == 0) return out;
  job.out = operands.view(out, "out", num_rows, width);
  if (call.gpu()) {
    gpu::unpool(call, pooling, operands.view(grad, "grad", size, width), divisors, columns == 1,
                job.gate, job.out);
    return out;
  }

  const std::vector<int32_t> graphs = read_graphs(call, pooling);
  const int64_t live = graphs.size();
  job.width = width;
  job.batches = 1;
  job.accumulator = *to_dtype(accumulator);
  job.edges = {{graphs.data()}, {}, size, num_rows};
  job.x = operands.view(counts ? share_out(operands, grad, divisors, columns) : grad, "grad", size,
                        width, Operands::kContiguous);
  run_edge_gate(job, operands.batches(), live);
  for (int64_t at = 0; at < operands.batches(); ++at) {
    std::memset(job.out.batch(at).from(live).data, 0,
                (num_rows - live) * width * out.element_size());
  }
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "pool(Tensor x, Tensor graph_ids, SymInt size, str reduce, Tensor? live_rows=None) "
      "-> (Tensor, Tensor)");
  m.def(
      "unpool(Tensor grad, Tensor graph_ids, Tensor? counts, Tensor? gate_x, Tensor? gate_best, "
      "Tensor? live_rows) -> Tensor");
}

FUSED_OPS_ENTRIES(m) {
  m.impl("pool", TORCH_BOX(&pool));
  m.impl("unpool", TORCH_BOX(&unpool));
}

}  // namespace fused_ops
