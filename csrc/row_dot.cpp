#include "gate.h"
#include "parallel.h"

namespace fused_ops {
namespace {

Tensor dot(const Tensor& a, const Tensor& b, const OptionalTensor& attr,
           const OptionalTensor& a_index, const OptionalTensor& b_index, const GateTensors& gate) {
  require(b.dim() >= 2, "b must have shape [..., N, F]");
  const ScalarType accumulator = gate.accumulator({a, b, attr}, ScalarType::Float);
  Operands operands(leading_shape(a, 2));
  const int64_t a_rows = a.size(a.dim() - 2), b_rows = a_index ? b.size(b.dim() - 2) : a_rows;
  const int64_t pairs = a_index ? a_index->numel() : a_rows;
  cpu::RowDot job{};
  job.width = a.size(a.dim() - 1);
  job.edges = {view_indices(a_index, pairs, "a_index"), view_indices(b_index, pairs, "b_index"),
               a_rows, b_rows};
  job.a = operands.view(a, "a", a_rows, job.width);
  job.b = operands.view(b, "b", b_rows, job.width);
  job.attr = operands.view(attr, "attr", pairs, job.width);
  job.gate = gate.view(operands, a_rows, b_rows, pairs, job.width, accumulator);

  Tensor out = allocate(leading_shape(a, 2, {pairs}), accumulator);
  job.out = {out.data_ptr(), *to_dtype(accumulator), 1, 1, pairs};

  for_each_batch_range(operands.batches(), pairs, 2 * job.width,
                       [&](int64_t batch, int64_t begin, int64_t end) {
                         cpu::RowDot part = job;
                         for (cpu::Matrix* m : {&part.a, &part.b, &part.attr, &part.out}) {
                           *m = m->batch(batch);
                         }
                         part.gate = job.gate.batch(batch);
                         kernels().row_dot(part, begin, end);
                       });
  return out;
}

Tensor row_dot(const Tensor& a, const Tensor& b, const OptionalTensor& a_index,
               const OptionalTensor& b_index) {
  require(bool(a_index) == bool(b_index), "a_index and b_index go together");
  return dot(a, b, {}, a_index, b_index, {});
}

Tensor weight_grad(const Tensor& grad, const Tensor& rows, const Tensor& cols, const Tensor& x,
                   const OptionalTensor& attr, const OptionalTensor& gate_x,
                   const OptionalTensor& gate_attr, const OptionalTensor& gate_weight,
                   bool gate_relu, const OptionalTensor& gate_best, bool gate_by_row) {
  return dot(grad, x, attr, rows, cols,
             {gate_x, gate_attr, gate_weight, gate_relu, gate_best, gate_by_row});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def("row_dot(Tensor a, Tensor b, Tensor? a_index, Tensor? b_index) -> Tensor");
  m.def(
      "weight_grad(Tensor grad, Tensor rows, Tensor cols, Tensor x, Tensor? attr, Tensor? gate_x, "
      "Tensor? gate_attr, Tensor? gate_weight, bool gate_relu, Tensor? gate_best, "
      "bool gate_by_row) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) {
  m.impl("row_dot", TORCH_BOX(&row_dot));
  m.impl("weight_grad", TORCH_BOX(&weight_grad));
}

}  // namespace fused_ops
