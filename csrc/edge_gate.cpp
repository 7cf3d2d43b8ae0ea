#include "parallel.h"
#include "tensors.h"

namespace fused_ops {
namespace {

Tensor edge_gate(const Tensor& x, const Tensor& index, const OptionalTensor& gate_x,
                 const OptionalTensor& gate_index, const OptionalTensor& gate_attr,
                 int64_t summed_dims, const Text& out_type) {
  require(bool(gate_x) == bool(gate_attr) && bool(gate_x) == bool(gate_index),
          "gate_x, gate_index and gate_attr go together");
  require(!gate_x || gate_x->dim() >= 2, "gate_x must have shape [..., N, F]");
  require(cpu::in_range(summed_dims, std::max<int64_t>(x.dim() - 1, 1)),
          "summed_dims must count leading dimensions of x");
  const ScalarType out_dtype = parse_float_type(out_type);
  const Shape kept = leading_shape(x, 2 + summed_dims);
  const int64_t num_edges = index.numel(), width = x.size(x.dim() - 1);

  Operands operands(leading_shape(x, 2));
  cpu::EdgeGate job{};
  job.width = width;
  job.num_rows = x.size(x.dim() - 2);
  job.num_gate_rows = gate_x ? gate_x->size(gate_x->dim() - 2) : 0;
  job.index = view_indices(index, num_edges, "index");
  job.gate_index = view_indices(gate_index, num_edges, "gate_index");
  job.x = operands.view(x, "x", job.num_rows, width, Operands::kContiguous);
  job.gate_x = operands.view(gate_x, "gate_x", job.num_gate_rows, width, Operands::kContiguous);
  job.gate_attr = operands.view(gate_attr, "gate_attr", num_edges, width);

  Tensor out = allocate(leading_shape(x, 2 + summed_dims, {num_edges, width}), out_dtype);
  if (out.numel() == 0) return out;
  if (gate_x && job.num_gate_rows == 0) cpu::throw_bad_row_index();
  Operands results(kept);
  job.out = results.view(out, "out", num_edges, width);
  job.batches = operands.batches() / results.batches();

  for_each_batch_range(results.batches(), num_edges, 3 * width * job.batches,
                       [&](int64_t batch, int64_t begin, int64_t end) {
                         cpu::EdgeGate part = job;
                         for (cpu::Matrix* m : {&part.x, &part.gate_x, &part.gate_attr}) {
                           *m = m->batch(batch * job.batches);
                         }
                         part.out = job.out.batch(batch);
                         kernels().edge_gate(part, begin, end);
                       });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "edge_gate(Tensor x, Tensor index, Tensor? gate_x, Tensor? gate_index, Tensor? gate_attr, "
      "int summed_dims, str out_type) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) { m.impl("edge_gate", TORCH_BOX(&edge_gate)); }

}  // namespace fused_ops
