#include "aggregate.h"

#include "parallel.h"

namespace fused_ops {
namespace {

using cpu::Aggregation;
using cpu::Csr;
using cpu::Dtype;

Csr view_csr(const Tensor& packed, int64_t num_rows, int64_t num_cols, int64_t num_edges) {
  require_within_limits(num_rows, "nodes");
  require_within_limits(num_cols, "nodes");
  require_within_limits(num_edges, "edges");
  const bool with_ids = packed.numel() == Csr::length(num_rows, num_edges, true);
  if (packed.scalar_type() != ScalarType::Int || packed.dim() != 1 || !packed.is_contiguous() ||
      packed.numel() != Csr::length(num_rows, num_edges, with_ids)) {
    cpu::throw_damaged_csr();
  }
  const Csr csr = Csr::unpack(static_cast<int32_t*>(elements(packed, "csr")), num_rows, num_cols,
                              num_edges, with_ids);
  if (csr.rowptr[0] != 0 || csr.rowptr[num_rows] != num_edges) cpu::throw_damaged_csr();
  return csr;
}

double self_scale(double self_eps, const OptionalTensor& eps, bool in_float64) {
  double learned = 0;
  if (eps) {
    require(eps->numel() == 1, "eps must have one element");
    const cpu::Matrix value{elements(*eps, "eps"), float_dtype(eps->scalar_type(), "eps")};
    kernels().col_sum(value, 1, 1, false, Dtype::Float64, {&learned, Dtype::Float64});
  }
  return in_float64 ? 1.0 + self_eps + learned : 1.0f + float(self_eps) + float(learned);
}

// A row of more than kPiece edges holds an edge whose number is a multiple of kPiece.
std::vector<int32_t> find_hubs(const Csr& csr) {
  std::vector<int32_t> hubs;
  for (int64_t edge = 0; edge < csr.num_edges; edge += Aggregation::kPiece) {
    const int32_t row = csr.marks[edge / Csr::kMarkSpacing];
    if (!cpu::in_range(row, csr.num_rows) || !cpu::in_range(csr.rowptr[row], edge + 1) ||
        csr.rowptr[row + 1] <= edge || csr.rowptr[row + 1] > csr.num_edges) {
      cpu::throw_damaged_csr();
    }
    if (csr.degree(row) > Aggregation::kPiece && (hubs.empty() || hubs.back() < row)) {
      hubs.push_back(row);
    }
  }
  return hubs;
}

// [batches, hubs, width]: pieces are summed in parallel, then added in order.
std::vector<double> sum_hubs(const Aggregation& job, const std::vector<int32_t>& hubs,
                             int64_t batches) {
  struct Piece {
    int64_t hub, begin, end;
  };
  std::vector<Piece> pieces;
  for (size_t hub = 0; hub < hubs.size(); ++hub) {
    const int64_t end = job.csr.rowptr[hubs[hub] + 1];
    for (int64_t begin = job.csr.rowptr[hubs[hub]]; begin < end; begin += Aggregation::kPiece) {
      pieces.push_back({int64_t(hub), begin, std::min(begin + Aggregation::kPiece, end)});
    }
  }
  std::vector<double> sums(batches * hubs.size() * job.width), partials(pieces.size() * job.width);
  for (int64_t batch = 0; batch < batches && !pieces.empty(); ++batch) {
    for_each_task(pieces.size(), [&](int64_t p) {
      kernels().sum_edges(job.batch(batch), hubs[pieces[p].hub], pieces[p].begin, pieces[p].end,
                          &partials[p * job.width]);
    });
    for (size_t p = 0; p < pieces.size(); ++p) {
      double* sum = &sums[(batch * hubs.size() + pieces[p].hub) * job.width];
      for (int64_t c = 0; c < job.width; ++c) sum[c] += partials[p * job.width + c];
    }
  }
  return sums;
}

// The first row before which `share` of `shares` of the work lies. Hubs are summed already.
int64_t split_row(const Aggregation& job, int64_t row_cost, int64_t share, int64_t shares) {
  const Csr& csr = job.csr;
  if (share == 0 || share == shares) return share == 0 ? 0 : csr.num_rows;
  const auto cost_before = [&](int64_t row) {
    int64_t cost = csr.rowptr[row] + row * row_cost;
    for (int64_t h = 0; h < job.num_hubs && job.hubs[h] < row; ++h) cost -= csr.degree(job.hubs[h]);
    return cost;
  };
  const int64_t goal = cost_before(csr.num_rows) / shares * share;
  int64_t low = 0, high = csr.num_rows;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    cost_before(middle) < goal ? low = middle + 1 : high = middle;
  }
  return low;
}

Tensor aggregate(const Tensor& x, const Tensor& edge_index, const Tensor& csr,
                 const OptionalTensor& /*csr_t*/, int64_t num_rows, bool /*transposed*/,
                 const Text& out_type, std::optional<double> self_eps, const OptionalTensor& eps,
                 const OptionalTensor& x_dst, bool mean, const OptionalTensor& weight,
                 const OptionalTensor& attr, bool relu, const OptionalTensor& gate_x,
                 const OptionalTensor& gate_attr, bool gate_by_row) {
  require(!weight || !(attr || gate_attr), "weight cannot be combined with edge features");
  require(!relu || (attr && !gate_attr), "relu needs attr and no gate");
  require(bool(gate_x) == bool(gate_attr), "gate_x and gate_attr go together");
  float_dtype(x.scalar_type(), "x");
  const ScalarType out_dtype = parse_float_type(out_type);

  // The loops take the accumulator's type from x.
  bool in_float64 = x.scalar_type() == ScalarType::Double || out_dtype == ScalarType::Double;
  for (const OptionalTensor* operand : {&x_dst, &weight, &attr, &gate_x, &gate_attr}) {
    in_float64 |= *operand && (*operand)->scalar_type() == ScalarType::Double;
  }
  const ScalarType accumulator = in_float64 ? ScalarType::Double : ScalarType::Float;

  Operands operands(leading_shape(x, 2));
  require_within_limits(x.size(x.dim() - 2), "nodes");  // before x may be copied
  Aggregation job = plan_aggregation(operands, in_float64 ? cast(x, accumulator) : x, edge_index,
                                     csr, num_rows, self_eps, eps, x_dst, mean);
  const int64_t num_edges = job.csr.num_edges, width = job.width;
  require(job.csr.ids || num_edges == 0 || !(weight || attr || gate_attr),
          "edge weights and features need a csr that was sorted with ids");
  if (weight) {
    float_dtype(weight->scalar_type(), "weight");
    const Tensor column = torch::stable::unsqueeze(cast(*weight, accumulator), -1);
    job.weight = operands.view(column, "weight", num_edges, 1);
  }
  job.attr = operands.view(attr, "attr", num_edges, width);
  job.gate_attr = operands.view(gate_attr, "gate_attr", num_edges, width);
  job.gate_x = operands.view(gate_x, "gate_x", gate_by_row ? num_rows : job.csr.num_cols, width);
  job.relu = relu;
  job.gate_by_row = gate_by_row;

  Tensor out = allocate(leading_shape(x, 2, {num_rows, width}), out_dtype);
  if (out.numel() == 0) return out;
  const cpu::Matrix rows = operands.view(out, "out", num_rows, width);
  constexpr int64_t kRowCost = 3;  // the self term and the store, in edges
  run_aggregation(job, operands.batches(), kRowCost,
                  [&](const Aggregation& part, int64_t batch, int64_t begin, int64_t end) {
                    kernels().aggregate(part, begin, end, rows.batch(batch));
                  });
  return out;
}

}  // namespace

Aggregation plan_aggregation(Operands& operands, const Tensor& x, const Tensor& edge_index,
                             const Tensor& csr, int64_t num_rows, std::optional<double> self_eps,
                             const OptionalTensor& eps, const OptionalTensor& x_dst, bool mean) {
  require(edge_index.dim() == 2, "edge_index must have shape [2, E]");
  require(self_eps || !(eps || x_dst), "eps and x_dst need self_eps");
  const int64_t num_cols = x.size(x.dim() - 2);
  Aggregation job{};
  job.csr = view_csr(csr, num_rows, num_cols, edge_index.size(1));
  job.width = x.size(x.dim() - 1);
  job.mean = mean;
  job.x = operands.view(x, "x", num_cols, job.width, Operands::kContiguous);
  if (self_eps) {
    require(x_dst || num_rows == num_cols, "x must have one row per target to be its own x_dst");
    job.self =
        x_dst ? operands.view(x_dst, "x_dst", num_rows, job.width, Operands::kContiguous) : job.x;
    job.self_scale = self_scale(*self_eps, eps, job.x.dtype == Dtype::Float64);
  }
  return job;
}

void run_aggregation(Aggregation job, int64_t batches, int64_t row_cost, const RowTask& task) {
  const std::vector<int32_t> hubs = find_hubs(job.csr);
  const std::vector<double> hub_sums = sum_hubs(job, hubs, batches);
  job.hubs = hubs.data();
  job.num_hubs = hubs.size();
  job.hub_sums = hub_sums.data();

  constexpr int64_t kEdgeOverhead = 16;  // an edge's bookkeeping, in columns
  const int64_t cost = job.csr.num_edges + job.csr.num_rows * row_cost;
  const int64_t tasks = num_tasks(batches * cost * (job.width + kEdgeOverhead));
  const int64_t shares = cpu::ceil_div(tasks, batches);
  for_each_range(batches * shares, cost * (job.width + kEdgeOverhead) / shares + 1,
                 [&](int64_t first, int64_t last) {
                   for (int64_t part = first; part < last; ++part) {
                     const int64_t batch = part / shares, share = part % shares;
                     task(job.batch(batch), batch, split_row(job, row_cost, share, shares),
                          split_row(job, row_cost, share + 1, shares));
                   }
                 });
}

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  // The public operator is sort_edges and then aggregate, which lets a compiler share the sort.
  // The tensor overload comes first: a one-element tensor also fits `float`, without its gradient.
  m.def(
      "gin_aggregate(Tensor x, Tensor edge_index, Tensor? eps=None, ScalarType? out_dtype=None) "
      "-> Tensor");
  m.def(
      "gin_aggregate.float(Tensor x, Tensor edge_index, float eps, ScalarType? out_dtype=None) "
      "-> Tensor");
  m.def(
      "aggregate(Tensor x, Tensor edge_index, Tensor csr, Tensor? csr_t, SymInt num_rows, "
      "bool transposed, str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, "
      "bool mean, Tensor? weight, Tensor? attr, bool relu, Tensor? gate_x, Tensor? gate_attr, "
      "bool gate_by_row) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) { m.impl("aggregate", TORCH_BOX(&aggregate)); }

}  // namespace fused_ops
