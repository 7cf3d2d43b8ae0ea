#include "heads.h"

namespace fused_ops {
namespace {

// A weighted aggregation whose batches are the heads. It takes one head at a time, so the features
// that it gathers from are likelier to stay in the cache.
Tensor head_sums(const Tensor& x, const Tensor& weights, const OptionalTensor& attr,
                 const Tensor& edge_index, const Tensor& csr, const OptionalTensor& /*csr_t*/,
                 bool /*transposed*/, int64_t num_rows, const Text& out_type) {
  Call call(x, "x");
  const Heads heads(call, x, "x");
  const ScalarType type = parse_float_type(out_type);
  const ScalarType accumulator =
      type == ScalarType::Double ? type : accumulator_for({x, weights, attr});
  Aggregation job{};
  job.csr = view_csr_with_ids(call, {edge_index, csr, num_rows}, x.size(0));
  job.width = heads.width;
  job.accumulator = *to_dtype(accumulator);
  job.x = heads.view(as_gathered(call, x, accumulator), "x", x.size(0));
  job.weight = heads.per_row(weights, "weights", job.csr.num_edges, accumulator);
  job.attr = heads.view(attr, "attr", job.csr.num_edges);
  Tensor out = call.allocate(heads.shape(num_rows), type);
  if (out.numel()) aggregate_into(call, job, heads.count, heads.view(out, "out", num_rows));
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "aggregate_heads(Tensor x, Tensor edge_index, Tensor weights, Tensor? edge_attr=None, "
      "SymInt? num_nodes=None) -> Tensor");
  m.def(
      "head_sums(Tensor x, Tensor weights, Tensor? attr, Tensor edge_index, Tensor csr, "
      "Tensor? csr_t, bool transposed, SymInt num_rows, str out_type) -> Tensor");
}

FUSED_OPS_ENTRIES(m) { m.impl("head_sums", TORCH_BOX(&head_sums)); }

}  // namespace fused_ops
