#include "cpu_capability.h"
#include "gate.h"
#include "gpu/plans.h"
#include "parallel.h"

namespace fused_ops {
namespace {

// Runs the job into a new [..., pairs] tensor, whose leading dimensions are those of `a`.
Tensor dot_into_new(RowDot job, const Operands& operands, const Tensor& a, int64_t pairs,
                    ScalarType accumulator) {
  Call& call = operands.call();
  Tensor out = call.allocate(leading_shape(a, 2, {pairs}), accumulator);
  job.out = {out.data_ptr(), *to_dtype(accumulator), 1, 1, pairs};
  if (call.gpu()) {
    gpu::row_dot(call, job, operands.batches(), pairs);
    return out;
  }
  for_each_batch_range(operands.batches(), pairs, 2 * job.width,
                       [&](int64_t batch, int64_t begin, int64_t end) {
                         RowDot part = job;
                         for (Matrix* m : {&part.a, &part.b, &part.attr, &part.out}) {
                           *m = m->batch(batch);
                         }
                         part.gate = job.gate.batch(batch);
                         kernels().row_dot(part, begin, end);
                       });
  return out;
}

Tensor row_dot(const Tensor& a, const Tensor& b) {
  Call call(a, "a");
  Operands operands(call, a, "a");
  const int64_t rows = a.size(a.dim() - 2);
  RowDot job{};
  job.width = a.size(a.dim() - 1);
  job.edges = {{}, {}, rows, rows};
  job.a = operands.view(a, "a", rows, job.width);
  job.b = operands.view(b, "b", rows, job.width);
  const ScalarType wider = to_scalar_type(widest({job.a.dtype, job.b.dtype}));
  return dot_into_new(job, operands, a, rows, accumulator_of(wider));
}

Tensor weight_grad(const Tensor& grad, const Tensor& rows, const Tensor& cols, const Tensor& x,
                   const OptionalTensor& attr, const OptionalTensor& gate_x,
                   const OptionalTensor& gate_attr, const OptionalTensor& gate_weight,
                   bool gate_relu, const OptionalTensor& gate_best, bool gate_by_row) {
  Call call(grad, "grad");
  Operands operands(call, grad, "grad");
  require_features(x, "x");
  const GateTensors gate{gate_x, gate_attr, gate_weight, gate_relu, gate_best, gate_by_row};
  const ScalarType accumulator = gate.accumulator({grad, x, attr}, ScalarType::Float);
  const int64_t num_rows = grad.size(grad.dim() - 2), num_cols = x.size(x.dim() - 2);
  const int64_t num_edges = rows.numel();
  RowDot job{};
  job.width = grad.size(grad.dim() - 1);
  job.edges = {call.indices(rows, "rows", num_edges), call.indices(cols, "cols", num_edges),
               num_rows, num_cols};
  job.a = operands.view(grad, "grad", num_rows, job.width);
  job.b = operands.view(x, "x", num_cols, job.width);
  job.attr = operands.view(attr, "attr", num_edges, job.width);
  job.gate = gate.view(operands, num_rows, num_cols, num_edges, job.width, accumulator);
  return dot_into_new(job, operands, grad, num_edges, accumulator);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def("row_dot(Tensor a, Tensor b) -> Tensor");
  m.def(
      "weight_grad(Tensor grad, Tensor rows, Tensor cols, Tensor x, Tensor? attr, Tensor? gate_x, "
      "Tensor? gate_attr, Tensor? gate_weight, bool gate_relu, Tensor? gate_best, "
      "bool gate_by_row) -> Tensor");
}

FUSED_OPS_ENTRIES(m) {
  m.impl("row_dot", TORCH_BOX(&row_dot));
  m.impl("weight_grad", TORCH_BOX(&weight_grad));
}

}  // namespace fused_ops
