#include "edge_gate.h"

#include "cpu_capability.h"
#include "gate.h"
#include "gpu/plans.h"
#include "parallel.h"

namespace fused_ops {

Tensor attr_grad(const Tensor& grad, const Tensor& rows, const Tensor& cols,
                 const OptionalTensor& weight, const OptionalTensor& gate_x,
                 const OptionalTensor& gate_attr, const OptionalTensor& gate_weight, bool gate_relu,
                 const OptionalTensor& gate_best, bool gate_by_row, int64_t summed_dims,
                 const Text& out_type) {
  Call call(grad, "grad");
  Operands operands(call, grad, "grad");
  require(in_range(summed_dims, grad.dim() - 1),
          "summed_dims must count leading dimensions of grad");
  const GateTensors gate{gate_x, gate_attr, gate_weight, gate_relu, gate_best, gate_by_row};
  const ScalarType type = parse_float_type(out_type);
  const ScalarType accumulator = gate.accumulator({grad, weight}, type);
  const OptionalTensor& at_cols = gate_by_row ? gate_best : gate_x;
  if (at_cols) require_features(*at_cols, gate_by_row ? "gate_best" : "gate_x");
  const int64_t num_edges = rows.numel(), width = grad.size(grad.dim() - 1);
  const int64_t num_rows = grad.size(grad.dim() - 2);
  const int64_t num_cols = at_cols ? at_cols->size(at_cols->dim() - 2) : 0;

  EdgeGate job{};
  job.width = width;
  job.accumulator = *to_dtype(accumulator);
  job.edges = {call.indices(rows, "rows", num_edges), call.indices(cols, "cols", num_edges),
               num_rows, num_cols};
  job.x = operands.view(grad, "grad", num_rows, width, Operands::kContiguous);
  job.weight = view_weights(operands, weight, "weight", num_edges, accumulator);
  job.gate = gate.view(operands, num_rows, num_cols, num_edges, width, accumulator);

  Tensor out = call.allocate(leading_shape(grad, 2 + summed_dims, {num_edges, width}), type);
  if (out.numel() == 0) return out;
  if (at_cols && num_cols == 0) throw_bad_row_index();
  Operands results(call, out, "out");
  job.out = results.view(out, "out", num_edges, width);
  job.batches = operands.batches() / results.batches();
  call.gpu() ? gpu::edge_gate(call, job, results.batches(), num_edges)
             : run_edge_gate(job, results.batches(), num_edges);
  return out;
}

void run_edge_gate(const EdgeGate& job, int64_t batches, int64_t num_edges) {
  for_each_batch_range(batches, num_edges, 3 * job.width * job.batches,
                       [&](int64_t batch, int64_t begin, int64_t end) {
                         EdgeGate part = job;
                         part.x = job.x.batch(batch * job.batches);
                         part.weight = job.weight.batch(batch * job.batches);
                         part.gate = job.gate.batch(batch * job.batches);
                         part.out = job.out.batch(batch);
                         kernels().edge_gate(part, begin, end);
                       });
}

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "attr_grad(Tensor grad, Tensor rows, Tensor cols, Tensor? weight, Tensor? gate_x, "
      "Tensor? gate_attr, Tensor? gate_weight, bool gate_relu, Tensor? gate_best, "
      "bool gate_by_row, int summed_dims, str out_type) -> Tensor");
}

FUSED_OPS_ENTRIES(m) { m.impl("attr_grad", TORCH_BOX(&attr_grad)); }

}  // namespace fused_ops
