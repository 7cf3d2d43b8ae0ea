// The gradient of edge features: a gather of node rows through the ReLU's gate.
#pragma once

#include "rows.h"

namespace fused_ops::cpu {
namespace {

template <class A, class P>
[[gnu::noinline]] void gate_panel(const EdgeGate& job, P panel, int64_t begin, int64_t end) {
  for (int64_t edge = begin; edge < end; ++edge) {
    const int64_t row = job.index[edge], gate_row = job.gate_index[edge];
    if (!in_range(row, job.num_rows) || (job.gate_x && !in_range(gate_row, job.num_gate_rows))) {
      throw_bad_row_index();
    }
    auto sum = P::zeros();
    for (int64_t b = 0; b < job.batches; ++b) {
      auto value = panel.read(job.x.batch(b), row);
      if (job.gate_x) {
        const auto node = panel.read(job.gate_x.batch(b), gate_row);
        const auto attr = panel.read(job.gate_attr.batch(b), edge);
        for (int v = 0; v < P::kCount; ++v) value.v[v] = gated(value.v[v], node.v[v] + attr.v[v]);
      }
      for (int v = 0; v < P::kCount; ++v) sum.v[v] += value.v[v];
    }
    panel.write(job.out, edge, sum);
  }
}

void edge_gate(const EdgeGate& job, int64_t begin, int64_t end) {
  constexpr int64_t kEdges = 8;  // few enough that their rows stay in L1 from panel to panel
  const Dtype dtype = widest({job.x.dtype, job.gate_x.dtype, job.gate_attr.dtype, job.out.dtype});
  with_accumulator(dtype, [&](auto zero) {
    using A = decltype(zero);
    for (int64_t first = begin; first < end; first += kEdges) {
      for_each_panel<A, kMixedPanelVectors>(job.width, [&](auto panel) {
        gate_panel<A>(job, panel, first, std::min(first + kEdges, end));
      });
    }
  });
}

}  // namespace
}  // namespace fused_ops::cpu
