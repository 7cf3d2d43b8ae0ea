// The gradient of edge features: a gather of node rows through the ReLU's gate.
#pragma once

#include "gate.h"

namespace fused_ops::cpu {
namespace {

template <class A, class T, bool Winners>
[[gnu::noinline]] void gate_rows(const EdgeGate& shared_job, int64_t begin, int64_t end) {
  const EdgeGate job = shared_job;  // a private copy cannot alias `out`
  constexpr int64_t kPrefetchEdges = 6;
  constexpr int64_t kLongSum = 256;  // which would drift in float32
  const int64_t width = job.width;
  const EdgeEnds& edges = job.edges;
  const RowStream<A, T> x(job.x, width);
  const GateStream<A, T, Winners> gate(job.gate, width);
  const auto sum = make_buffer<A>(width);
  const auto total = make_buffer<double>(width);
  const bool reads_cols = bool(job.gate.by_row ? job.gate.best : job.gate.x);
  const bool direct =
      job.batches == 1 && job.out.dtype == (std::is_same_v<T, A> ? kDtype<A> : job.x.dtype);
  for (int64_t edge = begin; edge < end; ++edge) {
    if (edge + kPrefetchEdges < end) {
      x.prefetch(edges.rows[edge + kPrefetchEdges]);
      gate.prefetch_col(edges.cols[edge + kPrefetchEdges]);
    }
    const int64_t row = edges.rows[edge], col = edges.cols[edge];
    if (!in_range(row, edges.num_rows) || (reads_cols && !in_range(col, edges.num_cols))) {
      throw_bad_row_index();
    }
    const auto add_batch = [&](auto* to, int64_t b, bool first) FUSED_OPS_INLINE_LAMBDA {
      const T* value = x.read(row, b);
      const A weight = weight_of<A>(job.weight, edge, b);
      const auto pass = gate.read(gate.read_row(row, b), col, edge, b);
      accumulate<A>(to, width, first, [=](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
        return pass(lanes, c, load<A, lanes>(value + c) * weight);
      });
    };
    if (direct) {
      add_batch(job.out.row<T>(edge), 0, true);
      continue;
    }
    if (job.batches > 0 && job.batches <= kLongSum) {
      for (int64_t b = 0; b < job.batches; ++b) add_batch(sum.get(), b, b == 0);
      write_row(sum.get(), width, job.out.from(edge));
      continue;
    }
    std::fill_n(total.get(), width, 0.0);
    for (int64_t b = 0; b < job.batches; ++b) {
      add_batch(sum.get(), b, true);
      for (int64_t c = 0; c < width; ++c) total.get()[c] += sum.get()[c];
    }
    write_row(total.get(), width, job.out.from(edge));
  }
}

void edge_gate(const EdgeGate& job, int64_t begin, int64_t end) {
  with_accumulator(job.accumulator, [&](auto zero) {
    using A = decltype(zero);
    with_gate_types<A>(job.gate, job.x, {}, [&](auto element, auto winners) {
      gate_rows<A, decltype(element), winners>(job, begin, end);
    });
  });
}

}  // namespace
}  // namespace fused_ops::cpu
