#include "aggregate.h"

#include "cpu_capability.h"
#include "edge_gate.h"
#include "gate.h"
#include "gpu/plans.h"
#include "hubs.h"
#include "parallel.h"

namespace fused_ops {
namespace {

// 1 + self_eps + eps, in the accumulator's own arithmetic.
double self_scale(const Aggregation& job) {
  double learned = 0;
  if (job.eps) kernels().read_row(job.eps, 1, &learned);
  if (job.accumulator == Dtype::Float64) return 1.0 + job.self_eps + learned;
  return 1.0f + float(job.self_eps) + float(learned);
}

// The message, weight[e] * relu(x[j] + attr[e]), and the gate that masks it in a derivative.
struct Message {
  const OptionalTensor &weight, &attr;
  bool relu;
  GateTensors gate;
};

// Checks one call's arguments, and builds its Aggregation.
class Neighbours {
 public:
  Neighbours(const Tensor& x, const SortedEdges& edges, const SelfTerm& self_term,
             const Message& message, ScalarType type)
      : call(x, "x"), operands(call, x, "x"), x_(x), type_(type) {
    const auto& [weight, attr, relu, gate] = message;
    require(!relu || (attr && !gate.x), "relu needs attr and no gate");
    const ScalarType accumulator = gate.accumulator({x, self_term.x_dst, weight, attr}, type_);
    job = plan_aggregation(operands, x, edges, self_term, accumulator);
    const Csr& csr = job.csr;
    require(csr.ids || !(weight || attr || gate.attr || gate.weight),
            "edge weights and features need a csr that was sorted with ids");
    job.weight = view_weights(operands, weight, "weight", csr.num_edges, accumulator);
    job.attr = operands.view(attr, "attr", csr.num_edges, job.width);
    job.relu = relu;
    job.gate =
        gate.view(operands, csr.num_rows, csr.num_cols, csr.num_edges, job.width, accumulator);
  }

  Tensor reduce(Reduction reduction) {
    job.reduction = reduction;
    return aggregate_into_new(job, operands, x_, type_);
  }

  Call call;
  Operands operands;
  Aggregation job;

 private:
  const Tensor& x_;
  ScalarType type_;
};

Tensor aggregate(const Tensor& x, const Tensor& edge_index, const Tensor& csr,
                 const OptionalTensor& /*csr_t*/, int64_t num_rows, bool /*transposed*/,
                 const Text& out_type, std::optional<double> self_eps, const OptionalTensor& eps,
                 const OptionalTensor& x_dst, bool mean, const OptionalTensor& weight,
                 const OptionalTensor& attr, bool relu, const OptionalTensor& gate_x,
                 const OptionalTensor& gate_attr, bool gate_by_row) {
  require(bool(gate_x) == bool(gate_attr), "gate_x and gate_attr go together");
  const GateTensors gate{gate_x, gate_attr, {}, bool(gate_x), {}, gate_by_row};
  return Neighbours(x, {edge_index, csr, num_rows}, {self_eps, eps, x_dst},
                    {weight, attr, relu, gate}, parse_float_type(out_type))
      .reduce(mean ? Reduction::Mean : Reduction::Sum);
}

// Without `with_ties`, the best messages and their ties have no columns.
std::tuple<Tensor, Tensor, Tensor> aggregate_extreme(
    const Tensor& x, const Tensor& edge_index, const Tensor& csr, const OptionalTensor& /*csr_t*/,
    int64_t num_rows, bool /*transposed*/, const Text& out_type, std::optional<double> self_eps,
    const OptionalTensor& eps, const OptionalTensor& x_dst, const OptionalTensor& weight,
    const OptionalTensor& attr, bool relu, bool smallest, bool with_ties) {
  Neighbours neighbours(x, {edge_index, csr, num_rows}, {self_eps, eps, x_dst},
                        {weight, attr, relu, {}}, parse_float_type(out_type));
  Aggregation& job = neighbours.job;
  const Shape shape = leading_shape(x, 2, {num_rows, with_ties ? job.width : 0});
  const Tensor best = neighbours.call.allocate(shape, to_scalar_type(job.accumulator));
  const Tensor ties = neighbours.call.allocate(shape, to_scalar_type(job.accumulator));
  if (with_ties) {
    job.best = neighbours.operands.view(best, "best", num_rows, job.width);
    job.ties = neighbours.operands.view(ties, "ties", num_rows, job.width);
  }
  return {neighbours.reduce(smallest ? Reduction::Min : Reduction::Max), best, ties};
}

Tensor aggregate_winners(const Tensor& x, const Tensor& edge_index, const Tensor& csr,
                         const OptionalTensor& /*csr_t*/, int64_t num_rows, bool /*transposed*/,
                         const Text& out_type, std::optional<double> self_eps,
                         const OptionalTensor& eps, const OptionalTensor& x_dst,
                         const OptionalTensor& weight, const OptionalTensor& attr,
                         const Tensor& gate_x, const OptionalTensor& gate_attr,
                         const OptionalTensor& gate_weight, bool gate_relu, const Tensor& gate_best,
                         bool gate_by_row) {
  const GateTensors gate{gate_x, gate_attr, gate_weight, gate_relu, gate_best, gate_by_row};
  return Neighbours(x, {edge_index, csr, num_rows}, {self_eps, eps, x_dst},
                    {weight, attr, false, gate}, parse_float_type(out_type))
      .reduce(Reduction::Sum);
}

// A gated sum and its terms: along reversed edges, the gradients of node and of edge features.
std::tuple<Tensor, Tensor> aggregate_with_messages(
    const Tensor& x, const Tensor& edge_index, const Tensor& csr, const OptionalTensor& /*csr_t*/,
    int64_t num_rows, bool transposed, const Text& out_type, std::optional<double> self_eps,
    const OptionalTensor& eps, const OptionalTensor& x_dst, const OptionalTensor& weight,
    const OptionalTensor& gate_x, const OptionalTensor& gate_attr,
    const OptionalTensor& gate_weight, bool gate_relu, const OptionalTensor& gate_best,
    bool gate_by_row, const Text& messages_type) {
  const GateTensors gate{gate_x, gate_attr, gate_weight, gate_relu, gate_best, gate_by_row};
  const ScalarType type = parse_float_type(out_type), term_type = parse_float_type(messages_type);
  Neighbours neighbours(x, {edge_index, csr, num_rows}, {self_eps, eps, x_dst},
                        {weight, {}, false, gate},
                        term_type == ScalarType::Double ? term_type : type);
  Aggregation& job = neighbours.job;
  job.reduction = Reduction::Sum;
  const auto sum = [&] { return aggregate_into_new(job, neighbours.operands, x, type); };
  if (!neighbours.call.gpu()) {  // a CPU writes a stream faster than scattered rows
    const Tensor cols = torch::stable::select(edge_index, 0, transposed);
    const Tensor rows = torch::stable::select(edge_index, 0, !transposed);
    return {sum(), attr_grad(x, cols, rows, weight, gate_x, gate_attr, gate_weight, gate_relu,
                             gate_best, !gate_by_row, 0, messages_type)};
  }
  require(job.csr.ids, "messages need a csr that was sorted with ids");
  const Tensor messages =
      neighbours.call.allocate(leading_shape(x, 2, {job.csr.num_edges, job.width}), term_type);
  job.messages = neighbours.operands.view(messages, "messages", job.csr.num_edges, job.width);
  return {sum(), messages};
}

// Runs gin_aggregate in one call. Python decomposes it instead for autograd or a tracer.
Tensor sort_and_sum(const Tensor& x, const Tensor& edge_index, double self_eps,
                    const OptionalTensor& eps, std::optional<ScalarType> out_dtype) {
  require_features(x, "x");
  if (out_dtype) float_dtype(*out_dtype, "out_dtype");
  Call(x, "x").elements(edge_index, "edge_index");
  const int64_t num_nodes = x.size(x.dim() - 2);
  const Tensor csr = sort_edges(edge_index, num_nodes, num_nodes, false, false, false);
  const OptionalTensor none;
  return Neighbours(x, {edge_index, csr, num_nodes}, {self_eps, eps, none}, {none, none, false, {}},
                    out_dtype.value_or(x.scalar_type()))
      .reduce(Reduction::Sum);
}

Tensor gin_aggregate(const Tensor& x, const Tensor& edge_index, const OptionalTensor& eps,
                     std::optional<ScalarType> out_dtype) {
  return sort_and_sum(x, edge_index, 0, eps, out_dtype);
}

Tensor gin_aggregate_float(const Tensor& x, const Tensor& edge_index, double eps,
                           std::optional<ScalarType> out_dtype) {
  return sort_and_sum(x, edge_index, eps, {}, out_dtype);
}

}  // namespace

Csr view_csr(const Call& call, const SortedEdges& edges, int64_t num_cols) {
  const auto& [edge_index, packed, num_rows] = edges;
  const int64_t num_edges = count_edges(edge_index);
  require_within_limits(num_rows, "nodes");
  require_within_limits(num_cols, "nodes");
  const bool with_ids = packed.numel() == Csr::length(num_rows, num_edges, true);
  if (packed.scalar_type() != ScalarType::Int || packed.dim() != 1 || !packed.is_contiguous() ||
      packed.numel() != Csr::length(num_rows, num_edges, with_ids) ||
      (num_edges > 0 && (num_rows == 0 || num_cols == 0))) {
    throw_damaged_csr();
  }
  const Csr csr = Csr::unpack(static_cast<int32_t*>(call.elements(packed, "csr")), num_rows,
                              num_cols, num_edges, with_ids);
  if (!call.gpu() && (csr.rowptr[0] != 0 || csr.rowptr[num_rows] != num_edges)) throw_damaged_csr();
  return csr;
}

Tensor as_gathered(const Call& call, const Tensor& x, ScalarType accumulator) {
  return accumulator == ScalarType::Double && !call.gpu() ? call.cast(x, accumulator) : x;
}

Aggregation plan_aggregation(Operands& operands, const Tensor& x, const SortedEdges& edges,
                             const SelfTerm& self_term, ScalarType accumulator) {
  Call& call = operands.call();
  const auto& [self_eps, eps, x_dst] = self_term;
  const int64_t num_rows = edges.num_rows, num_cols = x.size(x.dim() - 2);
  Aggregation job{};
  job.csr = view_csr(call, edges, num_cols);
  job.width = x.size(x.dim() - 1);
  job.accumulator = *to_dtype(accumulator);
  job.x = operands.view(as_gathered(call, x, accumulator), "x", num_cols, job.width,
                        Operands::kContiguous);
  if (!self_eps) {
    require(!eps && !x_dst, "eps and x_dst need self_eps");
    return job;
  }
  require(x_dst || num_rows == num_cols, "x must have one row per target to be its own x_dst");
  job.x_dst = x_dst ? operands.view(x_dst, "x_dst", num_rows, job.width, Operands::kContiguousOnCpu)
                    : job.x;
  job.self_eps = *self_eps;
  if (eps) {
    require(eps->numel() == 1, "eps must have one element, got shape ", eps->sizes());
    job.eps = {call.elements(*eps, "eps"), float_dtype(eps->scalar_type(), "eps")};
  }
  if (!call.gpu()) job.self_scale = self_scale(job);
  return job;
}

void run_aggregation(Aggregation job, int64_t batches, int64_t row_cost, const RowTask& task) {
  const Hubs hubs(job.csr);
  const std::vector<Run>& pieces = hubs.pieces;
  std::vector<double> partials(product({batches, int64_t(pieces.size()), job.partial_width()}));
  job.hubs = hubs.rows.data();
  job.first_pieces = hubs.first_pieces.data();
  job.num_hubs = hubs.rows.size();
  job.num_pieces = pieces.size();
  job.partials = partials.data();
  for_each_task(batches * job.num_pieces, [&](int64_t at) {
    const Run& piece = pieces[at % job.num_pieces];
    kernels().reduce_piece(job.batch(at / job.num_pieces), piece.row, piece.begin, piece.end,
                           &partials[at * job.partial_width()]);
  });

  constexpr int64_t kEdgeOverhead = 16;  // an edge's bookkeeping, in columns
  const int64_t cost = job.csr.num_edges + job.csr.num_rows * row_cost;
  const int64_t tasks = num_tasks(batches * cost * (job.width + kEdgeOverhead));
  const int64_t shares = ceil_div(tasks, batches);
  for_each_range(batches * shares, cost * (job.width + kEdgeOverhead) / shares + 1,
                 [&](int64_t first, int64_t last) {
                   for (int64_t part = first; part < last; ++part) {
                     const int64_t batch = part / shares, share = part % shares;
                     task(job.batch(batch), batch, hubs.split_row(row_cost, share, shares),
                          hubs.split_row(row_cost, share + 1, shares));
                   }
                 });
}

void aggregate_into(Call& call, const Aggregation& job, int64_t batches, const Matrix& out) {
  if (call.gpu()) return gpu::aggregate(call, job, batches, out);
  constexpr int64_t kRowCost = 3;  // the self term and the store, in edges
  run_aggregation(job, batches, kRowCost,
                  [&](const Aggregation& part, int64_t batch, int64_t begin, int64_t end) {
                    kernels().aggregate(part, begin, end, out.batch(batch));
                  });
}

Tensor aggregate_into_new(const Aggregation& job, Operands& operands, const Tensor& x,
                          ScalarType type) {
  Call& call = operands.call();
  Tensor out = call.allocate(leading_shape(x, 2, {job.csr.num_rows, job.width}), type);
  if (out.numel() == 0) return out;
  const Matrix rows = operands.view(out, "out", job.csr.num_rows, job.width);
  aggregate_into(call, job, operands.batches(), rows);
  return out;
}

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  // A tracer sees the public operator as sort_edges and then aggregate, so it can share the sort.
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
  m.def(
      "aggregate_extreme(Tensor x, Tensor edge_index, Tensor csr, Tensor? csr_t, SymInt num_rows, "
      "bool transposed, str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, "
      "Tensor? weight, Tensor? attr, bool relu, bool smallest, bool with_ties) "
      "-> (Tensor, Tensor, Tensor)");
  m.def(
      "aggregate_winners(Tensor x, Tensor edge_index, Tensor csr, Tensor? csr_t, SymInt num_rows, "
      "bool transposed, str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, "
      "Tensor? weight, Tensor? attr, Tensor gate_x, Tensor? gate_attr, Tensor? gate_weight, "
      "bool gate_relu, Tensor gate_best, bool gate_by_row) -> Tensor");
  m.def(
      "aggregate_with_messages(Tensor x, Tensor edge_index, Tensor csr, Tensor? csr_t, "
      "SymInt num_rows, bool transposed, str out_type, float? self_eps, Tensor? eps, "
      "Tensor? x_dst, Tensor? weight, Tensor? gate_x, Tensor? gate_attr, Tensor? gate_weight, "
      "bool gate_relu, Tensor? gate_best, bool gate_by_row, str messages_type) -> (Tensor, "
      "Tensor)");
}

FUSED_OPS_ENTRIES(m) {
  m.impl("gin_aggregate", TORCH_BOX(&gin_aggregate));
  m.impl("gin_aggregate.float", TORCH_BOX(&gin_aggregate_float));
  m.impl("aggregate", TORCH_BOX(&aggregate));
  m.impl("aggregate_extreme", TORCH_BOX(&aggregate_extreme));
  m.impl("aggregate_winners", TORCH_BOX(&aggregate_winners));
  m.impl("aggregate_with_messages", TORCH_BOX(&aggregate_with_messages));
}

}  // namespace fused_ops
