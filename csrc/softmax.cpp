#include "cpu/softmax.h"

#include "gpu/plans.h"
#include "heads.h"
#include "hubs.h"
#include "parallel.h"

namespace fused_ops {
namespace {

// `Pass` sums up one head of a run, merges such summaries, and then finishes the run.
template <class Pass>
void normalize_on_cpu(const RowSoftmax& job) {
  const Pass pass{job};
  const Hubs hubs(job.csr);
  const int64_t heads = job.heads, num_pieces = hubs.pieces.size();
  std::vector<typename Pass::Summary> parts(num_pieces * heads), wholes(num_pieces * heads);
  for_each_task(num_pieces, [&](int64_t piece) {
    for (int64_t head = 0; head < heads; ++head) {
      parts[head * num_pieces + piece] = pass.summarize(hubs.pieces[piece], head);
    }
  });
  for (int64_t head = 0; head < heads; ++head) {
    for (size_t hub = 0; hub < hubs.rows.size(); ++hub) {
      const int64_t first = head * num_pieces + hubs.first_pieces[hub];
      const int64_t count = hubs.first_pieces[hub + 1] - hubs.first_pieces[hub];
      std::fill_n(&wholes[first], count, Pass::merge(&parts[first], count));
    }
  }
  for_each_task(num_pieces, [&](int64_t piece) {
    for (int64_t head = 0, at = piece; head < heads; ++head, at += num_pieces) {
      pass.finish(hubs.pieces[piece], head, parts[at], wholes[at]);
    }
  });

  constexpr int64_t kEdgeCost = 32;  // of one head, in additions
  hubs.for_other_rows(heads * kEdgeCost, [&](const std::vector<Run>& runs) {
    for (const Run& run : runs) {
      for (int64_t head = 0; head < heads; ++head) {
        const auto summary = pass.summarize(run, head);
        pass.finish(run, head, summary, summary);
      }
    }
  });
}

template <class A>
void softmax_on_cpu(const RowSoftmax& job) {
  job.weights ? normalize_on_cpu<cpu::SoftmaxBackward<A>>(job)
              : normalize_on_cpu<cpu::Softmax<A>>(job);
}

Tensor normalize_into_new(const Tensor& values, const char* name, const OptionalTensor& weights,
                          const SortedEdges& edges, int64_t num_cols) {
  Call call(values, name);
  const Heads heads(call, values, name, /*has_width=*/false);
  const ScalarType accumulator = accumulator_for({values, weights});
  RowSoftmax job{view_csr_with_ids(call, edges, num_cols), heads.count, {}, {}, {}};
  const int64_t num_edges = job.csr.num_edges;
  job.values = heads.per_row(values, name, num_edges, accumulator);
  if (weights) job.weights = heads.per_row(*weights, "weights", num_edges, accumulator);
  Tensor out = call.allocate(heads.shape(num_edges), accumulator);
  if (out.numel() == 0) return out;
  job.out = heads.per_row(out, "out", num_edges, accumulator);
  if (call.gpu()) {
    gpu::row_softmax(call, job);
  } else {
    accumulator == ScalarType::Double ? softmax_on_cpu<double>(job) : softmax_on_cpu<float>(job);
  }
  return out;
}

Tensor row_softmax(const Tensor& scores, const Tensor& edge_index, const Tensor& csr,
                   int64_t num_rows, int64_t num_cols) {
  return normalize_into_new(scores, "scores", {}, {edge_index, csr, num_rows}, num_cols);
}

Tensor row_softmax_backward(const Tensor& grad, const Tensor& weights, const Tensor& edge_index,
                            const Tensor& csr, int64_t num_rows, int64_t num_cols) {
  return normalize_into_new(grad, "grad", weights, {edge_index, csr, num_rows}, num_cols);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def("edge_softmax(Tensor scores, Tensor edge_index, SymInt num_nodes) -> Tensor");
  m.def(
      "row_softmax(Tensor scores, Tensor edge_index, Tensor csr, SymInt num_rows, SymInt num_cols) "
      "-> Tensor");
  m.def(
      "row_softmax_backward(Tensor grad, Tensor weights, Tensor edge_index, Tensor csr, "
      "SymInt num_rows, SymInt num_cols) -> Tensor");
}

FUSED_OPS_ENTRIES(m) {
  m.impl("row_softmax", TORCH_BOX(&row_softmax));
  m.impl("row_softmax_backward", TORCH_BOX(&row_softmax_backward));
}

}  // namespace fused_ops
