#include "edge_gate.h"

#include "gate.h"
#include "parallel.h"

namespace fused_ops {
namespace {

Tensor gather(const Tensor& x, const Tensor& rows, const OptionalTensor& cols,
              const OptionalTensor& weight, const GateTensors& gate, int64_t summed_dims,
              const Text& out_type) {
  require(cpu::in_range(summed_dims, std::max<int64_t>(x.dim() - 1, 1)),
          "summed_dims must count leading dimensions of x");
  const ScalarType out_dtype = parse_float_type(out_type);
  const ScalarType accumulator = gate.accumulator({x, weight}, out_dtype);
  const Shape kept = leading_shape(x, 2 + summed_dims);
  const int64_t num_edges = rows.numel(), width = x.size(x.dim() - 1);
  const OptionalTensor& at_cols = gate.by_row ? gate.best : gate.x;
  require(!at_cols || at_cols->dim() >= 2, "gate_x must have shape [..., N, F]");
  const int64_t num_rows = x.size(x.dim() - 2);
  const int64_t num_cols = at_cols ? at_cols->size(at_cols->dim() - 2) : 0;

  Operands operands(leading_shape(x, 2));
  cpu::EdgeGate job{};
  job.width = width;
  job.accumulator = *to_dtype(accumulator);
  job.edges = {view_indices(rows, num_edges, "index"), view_indices(cols, num_edges, "gate_index"),
               num_rows, num_cols};
  job.x = operands.view(x, "x", num_rows, width, Operands::kContiguous);
  job.weight = view_weights(operands, weight, "weight", num_edges, accumulator);
  job.gate = gate.view(operands, num_rows, num_cols, num_edges, width, accumulator);

  Tensor out = allocate(leading_shape(x, 2 + summed_dims, {num_edges, width}), out_dtype);
  if (out.numel() == 0) return out;
  if (at_cols && num_cols == 0) cpu::throw_bad_row_index();
  Operands results(kept);
  job.out = results.view(out, "out", num_edges, width);
  job.batches = operands.batches() / results.batches();
  run_edge_gate(job, results.batches(), num_edges);
  return out;
}

Tensor edge_gate(const Tensor& x, const Tensor& index, const OptionalTensor& gate_x,
                 const OptionalTensor& gate_index, const OptionalTensor& gate_attr,
                 int64_t summed_dims, const Text& out_type) {
  require(bool(gate_x) == bool(gate_attr) && bool(gate_x) == bool(gate_index),
          "gate_x, gate_index and gate_attr go together");
  const GateTensors gate{gate_x, gate_attr, {}, bool(gate_x), {}, false};
  return gather(x, index, gate_index, {}, gate, summed_dims, out_type);
}

Tensor attr_grad(const Tensor& grad, const Tensor& rows, const Tensor& cols,
                 const OptionalTensor& weight, const OptionalTensor& gate_x,
                 const OptionalTensor& gate_attr, const OptionalTensor& gate_weight, bool gate_relu,
                 const OptionalTensor& gate_best, bool gate_by_row, int64_t summed_dims,
                 const Text& out_type) {
  const GateTensors gate{gate_x, gate_attr, gate_weight, gate_relu, gate_best, gate_by_row};
  return gather(grad, rows, cols, weight, gate, summed_dims, out_type);
}

}  // namespace

void run_edge_gate(const cpu::EdgeGate& job, int64_t batches, int64_t num_edges) {
  for_each_batch_range(batches, num_edges, 3 * job.width * job.batches,
                       [&](int64_t batch, int64_t begin, int64_t end) {
                         cpu::EdgeGate part = job;
                         part.x = job.x.batch(batch * job.batches);
                         part.weight = job.weight.batch(batch * job.batches);
                         part.gate = job.gate.batch(batch * job.batches);
                         part.out = job.out.batch(batch);
                         kernels().edge_gate(part, begin, end);
                       });
}

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "edge_gate(Tensor x, Tensor index, Tensor? gate_x, Tensor? gate_index, Tensor? gate_attr, "
      "int summed_dims, str out_type) -> Tensor");
  m.def(
      "attr_grad(Tensor grad, Tensor rows, Tensor cols, Tensor? weight, Tensor? gate_x, "
      "Tensor? gate_attr, Tensor? gate_weight, bool gate_relu, Tensor? gate_best, "
      "bool gate_by_row, int summed_dims, str out_type) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) {
  m.impl("edge_gate", TORCH_BOX(&edge_gate));
  m.impl("attr_grad", TORCH_BOX(&attr_grad));
}

}  // namespace fused_ops
