// A pool is an aggregation with an edge from each row to its graph, and its gradient a gather.
#include <numeric>

#include "aggregate.h"
#include "edge_gate.h"

namespace fused_ops {
namespace {

using cpu::Csr;
using cpu::Reduction;

Reduction parse_reduction(const std::string& name) {
  if (name == "sum") return Reduction::Sum;
  if (name == "mean") return Reduction::Mean;
  if (name == "max") return Reduction::Max;
  require(name == "min", "reduce must be 'sum', 'mean', 'max' or 'min', got '", name, "'");
  return Reduction::Min;
}

ScalarType accumulator_of(const Tensor& x, const char* name) {
  const bool wide = float_dtype(x.scalar_type(), name) == cpu::Dtype::Float64;
  return wide ? ScalarType::Double : ScalarType::Float;
}

// A checked copy of the graph of each row that is not padding.
std::vector<int32_t> read_graphs(const Tensor& batch, int64_t size,
                                 const OptionalTensor& live_rows) {
  require(batch.dim() == 1, "batch must have shape [N]");
  int64_t count = batch.size(0);
  require_within_limits(count, "rows");
  require_within_limits(size, "graphs");
  const cpu::Indices ids = view_indices(batch, count, "batch");
  if (live_rows) {
    require(live_rows->numel() == 1, "live_rows must have one element");
    const int64_t live = view_indices(torch::stable::view(*live_rows, {1}), 1, "live_rows")[0];
    require(cpu::in_range(live, count + 1), "live_rows is ", std::to_string(live),
            ", but there are ", std::to_string(count), " rows");
    count = live;
  }
  std::vector<int32_t> graphs(count);
  for (int64_t row = 0; row < count; ++row) {
    const int64_t graph = ids[row];
    if (!cpu::in_range(graph, size)) {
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
  const ScalarType accumulator = accumulator_of(x, "x");
  Operands operands(leading_shape(x, 2));
  const int64_t num_rows = x.size(x.dim() - 2);
  require(batch.numel() == num_rows, "batch must have one entry for each row of x");
  cpu::Aggregation job{};
  job.reduction = parse_reduction(reduce);
  job.width = x.size(x.dim() - 1);
  const std::vector<int32_t> graphs = read_graphs(batch, size, live_rows);
  const Tensor room = allocate({Csr::length(size, graphs.size(), false)}, ScalarType::Int);
  job.csr = group_rows(graphs, size, num_rows, static_cast<int32_t*>(room.data_ptr()));
  job.x = operands.view(x, "x", num_rows, job.width, Operands::kContiguous);

  const int64_t columns = job.is_extreme() ? job.width : job.reduction == Reduction::Mean;
  const Tensor counts = allocate(leading_shape(x, 2, {size, columns}), accumulator);
  if (job.is_extreme()) job.ties = operands.view(counts, "counts", size, columns);
  if (job.reduction == Reduction::Mean) {
    with_accumulators(counts, [&, total = counts.numel()](auto* data) {
      for (int64_t at = 0; at < total; ++at)
        data[at] = std::max<int64_t>(job.csr.degree(at % size), 1);
    });
  }
  return {aggregate_into_new(job, operands, x, x.scalar_type()), counts};
}

// grad / counts, in the accumulator's type.
Tensor share_out(const Tensor& grad, const Tensor& counts, ScalarType accumulator) {
  const int64_t size = grad.size(grad.dim() - 2), width = grad.size(grad.dim() - 1);
  const int64_t columns = counts.dim() && counts.size(counts.dim() - 1) == 1 ? 1 : width;
  require(counts.scalar_type() == accumulator, "counts must have the dtype that pool gave them");
  Operands operands(leading_shape(grad, 2));
  const cpu::Matrix divisors =
      operands.view(counts, "counts", size, columns, Operands::kContiguous);
  Tensor shares = allocate(leading_shape(grad, 0), accumulator);
  elements(grad, "grad");
  torch::stable::copy_(shares, grad);
  if (shares.numel() == 0) return shares;
  with_accumulators(shares, [&](auto* row) {
    using A = std::remove_pointer_t<decltype(row)>;
    for (int64_t at = 0, rows = operands.batches() * size; at < rows; ++at, row += width) {
      const A* by = divisors.batch(at / size).row<A>(at % size);
      for (int64_t c = 0; c < width; ++c) row[c] /= by[columns == 1 ? 0 : c];
    }
  });
  return shares;
}

Tensor unpool(const Tensor& grad, const Tensor& batch, const OptionalTensor& counts,
              const OptionalTensor& gate_x, const OptionalTensor& gate_best,
              const OptionalTensor& live_rows) {
  const ScalarType type = grad.scalar_type(), accumulator = accumulator_of(grad, "grad");
  require(bool(gate_x) == bool(gate_best), "gate_x and gate_best go together");
  require(!gate_x || (gate_x->scalar_type() == type && gate_best->scalar_type() == type),
          "gate_x and gate_best must have the dtype of grad");
  Operands operands(leading_shape(grad, 2));
  const int64_t size = grad.size(grad.dim() - 2), width = grad.size(grad.dim() - 1);
  const std::vector<int32_t> graphs = read_graphs(batch, size, live_rows);
  const int64_t num_rows = batch.size(0), live = graphs.size();

  cpu::EdgeGate job{};
  job.width = width;
  job.batches = 1;
  job.accumulator = *to_dtype(accumulator);
  job.edges = {{graphs.data()}, {}, size, num_rows};
  job.x = operands.view(counts ? share_out(grad, *counts, accumulator) : grad, "grad", size, width,
                        Operands::kContiguous);
  job.gate.x = operands.view(gate_x, "gate_x", num_rows, width);
  job.gate.best = operands.view(gate_best, "gate_best", size, width);

  Tensor out = allocate(leading_shape(grad, 2, {num_rows, width}), type);
  if (out.numel() == 0) return out;
  job.out = operands.view(out, "out", num_rows, width);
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

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) {
  m.impl("pool", TORCH_BOX(&pool));
  m.impl("unpool", TORCH_BOX(&unpool));
}

}  // namespace fused_ops
