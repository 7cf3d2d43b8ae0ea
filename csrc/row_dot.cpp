#include "parallel.h"
#include "tensors.h"

namespace fused_ops {
namespace {

Tensor row_dot(const Tensor& a, const Tensor& b, const OptionalTensor& a_index,
               const OptionalTensor& b_index) {
  require(bool(a_index) == bool(b_index), "a_index and b_index go together");
  require(b.dim() >= 2, "b must have shape [..., N, F]");
  Operands operands(leading_shape(a, 2));
  cpu::RowDot job{};
  job.width = a.size(a.dim() - 1);
  job.a_rows = a.size(a.dim() - 2);
  job.b_rows = a_index ? b.size(b.dim() - 2) : job.a_rows;
  const int64_t pairs = a_index ? a_index->numel() : job.a_rows;
  job.a_index = view_indices(a_index, pairs, "a_index");
  job.b_index = view_indices(b_index, pairs, "b_index");
  job.a = operands.view(a, "a", job.a_rows, job.width);
  job.b = operands.view(b, "b", job.b_rows, job.width);

  const bool in_float64 = cpu::widest({job.a.dtype, job.b.dtype}) == cpu::Dtype::Float64;
  Tensor out =
      allocate(leading_shape(a, 2, {pairs}), in_float64 ? ScalarType::Double : ScalarType::Float);
  job.out = {out.data_ptr(), *to_dtype(out.scalar_type()), 1, 1, pairs};

  for_each_batch_range(operands.batches(), pairs, 2 * job.width,
                       [&](int64_t batch, int64_t begin, int64_t end) {
                         cpu::RowDot part = job;
                         for (cpu::Matrix* m : {&part.a, &part.b, &part.out}) *m = m->batch(batch);
                         kernels().row_dot(part, begin, end);
                       });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def("row_dot(Tensor a, Tensor b, Tensor? a_index, Tensor? b_index) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) { m.impl("row_dot", TORCH_BOX(&row_dot)); }

}  // namespace fused_ops
