#include "cpu_capability.h"
#include "gpu/plans.h"
#include "heads.h"
#include "hubs.h"
#include "parallel.h"

namespace fused_ops {
namespace {

constexpr int64_t kHeadOverhead = 16;  // a head's bookkeeping, in columns

struct ScoreTensors {
  const Tensor &own, &other;
  const OptionalTensor &attr, &att, &grad;
};

Scoring view_scoring(Call& call, const Heads& heads, const ScoreTensors& tensors, double slope,
                     const Tensor& edge_index, const Tensor& csr) {
  const auto& [own, other, attr, att, grad] = tensors;
  require(other.dim() == own.dim(), "other must have as many dimensions as own");
  const Csr sorted = view_csr_with_ids(call, {edge_index, csr, own.size(0)}, other.size(0));
  return {sorted,
          heads.count,
          heads.width,
          *to_dtype(accumulator_for({own, other, attr, att, grad})),
          heads.view(own, "own", sorted.num_rows),
          heads.view(other, "other", sorted.num_cols),
          heads.view(attr, "attr", sorted.num_edges),
          heads.view(att, "att", 1),
          slope};
}

Tensor score_into_new(Call& call, Scores job, const Tensor& edge_index, bool transposed) {
  Tensor out = call.allocate({job.csr.num_edges, job.heads}, to_scalar_type(job.accumulator));
  if (out.numel() == 0) return out;
  if (job.width == 0) return torch::stable::zero_(out);
  job.out = {out.data_ptr(), job.accumulator, job.heads};
  const Dtype index = index_dtype(edge_index.scalar_type(), "edge_index");
  const Matrix ends{call.elements(edge_index, "edge_index"), index, edge_index.stride(0)};
  job.rows = {ends.from(!transposed).data, index == Dtype::Int64, edge_index.stride(1)};
  if (call.gpu()) {
    gpu::scores(call, job);
    return out;
  }
  for_each_range(job.csr.num_edges, job.heads * (job.width + kHeadOverhead),
                 [&](int64_t begin, int64_t end) { kernels().scores(job, begin, end); });
  return out;
}

Tensor head_dots(const Tensor& own, const Tensor& other, const OptionalTensor& attr,
                 const Tensor& edge_index, const Tensor& csr, const OptionalTensor& /*csr_t*/,
                 bool transposed, double factor) {
  Call call(own, "own");
  const Heads heads(call, own, "own");
  const Scoring scoring = view_scoring(call, heads, {own, other, attr, {}, {}}, 0, edge_index, csr);
  return score_into_new(call, {scoring, false, factor, {}, {}}, edge_index, transposed);
}

Tensor leaky_scores(const Tensor& own, const Tensor& other, const OptionalTensor& attr,
                    const OptionalTensor& att, const Tensor& edge_index, const Tensor& csr,
                    const OptionalTensor& /*csr_t*/, bool transposed, double slope) {
  Call call(own, "own");
  const Heads heads(call, own, "own", bool(att));
  const Scoring scoring =
      view_scoring(call, heads, {own, other, attr, att, {}}, slope, edge_index, csr);
  return score_into_new(call, {scoring, true, 1, {}, {}}, edge_index, transposed);
}

void leaky_grads_on_cpu(const LeakyGrads& job) {
  const Hubs hubs(job.csr);
  const int64_t columns = job.heads * job.width;
  std::vector<double> partials(hubs.pieces.size() * 2 * columns);
  for_each_task(hubs.pieces.size(), [&](int64_t piece) {
    kernels().leaky_grads(job, &hubs.pieces[piece], 1, &partials[piece * 2 * columns]);
  });
  for (size_t hub = 0; hub < hubs.rows.size(); ++hub) {
    double* total = &partials[hubs.first_pieces[hub] * 2 * columns];
    for (int64_t piece = hubs.first_pieces[hub] + 1; piece < hubs.first_pieces[hub + 1]; ++piece) {
      for (int64_t c = 0; c < 2 * columns; ++c) total[c] += partials[piece * 2 * columns + c];
    }
    kernels().write_row(total, columns, job.grad_own.from(hubs.rows[hub]));
    if (job.att_terms) {
      kernels().write_row(total + columns, columns, job.att_terms.from(hubs.rows[hub]));
    }
  }
  hubs.for_other_rows(job.heads * (job.width + kHeadOverhead), [&](const std::vector<Run>& runs) {
    kernels().leaky_grads(job, runs.data(), runs.size(), nullptr);
  });
}

// The second and third results have no rows unless they are asked for.
std::tuple<Tensor, Tensor, Tensor> leaky_scores_backward(
    const Tensor& grad, const Tensor& own, const Tensor& other, const OptionalTensor& attr,
    const OptionalTensor& att, const Tensor& edge_index, const Tensor& csr,
    const OptionalTensor& /*csr_t*/, bool /*transposed*/, double slope, bool with_attr,
    bool with_att) {
  Call call(own, "own");
  const Heads heads(call, own, "own", bool(att));
  require(attr || !with_attr, "with_attr needs attr");
  const Scoring scoring =
      view_scoring(call, heads, {own, other, attr, att, grad}, slope, edge_index, csr);
  const int64_t num_rows = scoring.csr.num_rows, num_edges = scoring.csr.num_edges;
  const ScalarType accumulator = to_scalar_type(scoring.accumulator);
  const Tensor grad_own = call.allocate(heads.shape(num_rows), own.scalar_type());
  const Tensor grad_attr =
      call.allocate(heads.shape(with_attr ? num_edges : 0), attr.value_or(own).scalar_type());
  const Tensor att_terms = call.allocate(heads.shape(with_att ? num_rows : 0), accumulator);
  const LeakyGrads job{scoring, heads.per_row(grad, "grad", num_edges, accumulator),
                       heads.view(grad_own, "grad_own", num_rows),
                       with_attr ? heads.view(grad_attr, "grad_attr", num_edges) : Matrix{},
                       with_att ? heads.view(att_terms, "att_terms", num_rows) : Matrix{}};
  if (grad_own.numel()) call.gpu() ? gpu::leaky_grads(call, job) : leaky_grads_on_cpu(job);
  return {grad_own, grad_attr, att_terms};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "gat_scores(Tensor x_src, Tensor x_dst, Tensor edge_index, Tensor? edge_attr=None, "
      "float negative_slope=0.2) -> Tensor");
  m.def(
      "gatv2_scores(Tensor x_src, Tensor x_dst, Tensor edge_index, Tensor att, "
      "Tensor? edge_attr=None, float negative_slope=0.2) -> Tensor");
  m.def(
      "dot_scores(Tensor query, Tensor key, Tensor edge_index, Tensor? edge_attr=None, "
      "float? scale=None) -> Tensor");
  m.def(
      "head_dots(Tensor own, Tensor other, Tensor? attr, Tensor edge_index, Tensor csr, "
      "Tensor? csr_t, bool transposed, float factor) -> Tensor");
  m.def(
      "leaky_scores(Tensor own, Tensor other, Tensor? attr, Tensor? att, Tensor edge_index, "
      "Tensor csr, Tensor? csr_t, bool transposed, float slope) -> Tensor");
  m.def(
      "leaky_scores_backward(Tensor grad, Tensor own, Tensor other, Tensor? attr, Tensor? att, "
      "Tensor edge_index, Tensor csr, Tensor? csr_t, bool transposed, float slope, "
      "bool with_attr, bool with_att) -> (Tensor, Tensor, Tensor)");
}

FUSED_OPS_ENTRIES(m) {
  m.impl("head_dots", TORCH_BOX(&head_dots));
  m.impl("leaky_scores", TORCH_BOX(&leaky_scores));
  m.impl("leaky_scores_backward", TORCH_BOX(&leaky_scores_backward));
}

}  // namespace fused_ops
