#include "cpu_capability.h"
#include "gpu/plans.h"
#include "heads.h"
#include "parallel.h"

namespace fused_ops {
namespace {

HeadTerms view_terms(Call& call, const Heads& heads, const Tensor& x, const Tensor& att_src,
                     const Tensor& att_dst, ScalarType accumulator) {
  HeadTerms job{};
  job.rows = x.size(0);
  job.heads = heads.count;
  job.width = heads.width;
  job.x = heads.view(call.contiguous(x), "x", job.rows);
  job.att[0] = heads.view(call.contiguous(att_src), "att_src", 1);
  job.att[1] = heads.view(call.contiguous(att_dst), "att_dst", 1);
  job.accumulator = *to_dtype(accumulator);
  return job;
}

std::tuple<Tensor, Tensor> head_terms(const Tensor& x, const Tensor& att_src,
                                      const Tensor& att_dst) {
  Call call(x, "x");
  const Heads heads(call, x, "x");
  const ScalarType accumulator = accumulator_for({x, att_src, att_dst});
  HeadTerms job = view_terms(call, heads, x, att_src, att_dst, accumulator);
  Tensor src = call.allocate({job.rows, job.heads}, accumulator);
  Tensor dst = call.allocate({job.rows, job.heads}, accumulator);
  if (x.numel() == 0) return {torch::stable::zero_(src), torch::stable::zero_(dst)};
  job.terms[0] = heads.per_row(src, "out", job.rows, accumulator);
  job.terms[1] = heads.per_row(dst, "out", job.rows, accumulator);
  if (call.gpu()) {
    gpu::head_terms(call, job);
  } else {
    for_each_range(job.rows, 2 * job.heads * job.width,
                   [&](int64_t begin, int64_t end) { kernels().head_terms(job, begin, end); });
  }
  return {src, dst};
}

// Returns the gradient of x, and [chunks, 2, H, C] shares of those of the two vectors.
std::tuple<Tensor, Tensor> head_terms_backward(const Tensor& grad_src, const Tensor& grad_dst,
                                               const Tensor& x, const Tensor& att_src,
                                               const Tensor& att_dst) {
  Call call(x, "x");
  const Heads heads(call, x, "x");
  const ScalarType accumulator = accumulator_for({grad_src, grad_dst, x, att_src, att_dst});
  HeadTerms job = view_terms(call, heads, x, att_src, att_dst, accumulator);
  job.terms[0] = heads.per_row(grad_src, "grad_src", job.rows, accumulator);
  job.terms[1] = heads.per_row(grad_dst, "grad_dst", job.rows, accumulator);
  const int64_t chunks = ceil_div(job.rows, HeadTerms::kChunk), columns = job.heads * job.width;
  const Tensor grad_x = call.allocate(x.sizes(), x.scalar_type());
  const Tensor shares = call.allocate({chunks, 2, job.heads, job.width}, accumulator);
  if (x.numel() == 0) return {grad_x, shares};
  job.grad_x = heads.view(grad_x, "grad_x", job.rows);
  job.shares = {shares.data_ptr(), job.accumulator, columns};
  if (call.gpu()) {
    gpu::head_terms_backward(call, job);
  } else {
    for_each_range(chunks, 4 * columns * HeadTerms::kChunk, [&](int64_t begin, int64_t end) {
      kernels().head_terms_backward(job, begin, end);
    });
  }
  return {grad_x, shares};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def("head_terms(Tensor x, Tensor att_src, Tensor att_dst) -> (Tensor, Tensor)");
  m.def(
      "head_terms_backward(Tensor grad_src, Tensor grad_dst, Tensor x, Tensor att_src, "
      "Tensor att_dst) -> (Tensor, Tensor)");
}

FUSED_OPS_ENTRIES(m) {
  m.impl("head_terms", TORCH_BOX(&head_terms));
  m.impl("head_terms_backward", TORCH_BOX(&head_terms_backward));
}

}  // namespace fused_ops
