// The gradient of edge features: a gather of node rows through the ReLU's gate.
#pragma once

#include "rows.h"

namespace fused_ops::cpu {
namespace {

template <class A, class T>
void gate_rows(const EdgeGate& job, int64_t begin, int64_t end) {
  constexpr int64_t kPrefetchEdges = 6;
  const int64_t width = job.width;
  const RowStream<A, T> x(job.x, width), gate_x(job.gate_x, width), gate_attr(job.gate_attr, width);
  const auto sum = make_buffer<A>(width);
  const bool direct =
      job.batches == 1 && job.out.dtype == (std::is_same_v<T, A> ? kDtype<A> : job.x.dtype);
  for (int64_t edge = begin; edge < end; ++edge) {
    if (edge + kPrefetchEdges < end) {
      x.prefetch(job.index[edge + kPrefetchEdges]);
      gate_x.prefetch(job.gate_index[edge + kPrefetchEdges]);
    }
    const int64_t row = job.index[edge], gate_row = job.gate_index[edge];
    if (!in_range(row, job.num_rows) || (job.gate_x && !in_range(gate_row, job.num_gate_rows))) {
      throw_bad_row_index();
    }
    const auto add_batch = [&](auto* to, int64_t b) FUSED_OPS_INLINE_LAMBDA {
      const T *value = x.read(row, b), *node = gate_x.read(gate_row, b);
      const T* attr = gate_attr.read(edge, b);
      accumulate<A>(to, width, b == 0, [=](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
        const auto open = load<A, lanes>(value + c);
        return node ? gated(open, load<A, lanes>(node + c) + load<A, lanes>(attr + c)) : open;
      });
    };
    if (direct) {
      add_batch(job.out.row<T>(edge), 0);
      continue;
    }
    if (job.batches == 0) std::fill_n(sum.get(), width, A{});
    for (int64_t b = 0; b < job.batches; ++b) add_batch(sum.get(), b);
    write_row(sum.get(), width, job.out.from(edge));
  }
}

void edge_gate(const EdgeGate& job, int64_t begin, int64_t end) {
  constexpr int64_t kLongSum = 256;  // which would drift in float32
  const Dtype least = job.batches > kLongSum ? Dtype::Float64 : Dtype::Float32;
  const Dtype dtype =
      widest({least, job.x.dtype, job.gate_x.dtype, job.gate_attr.dtype, job.out.dtype});
  with_accumulator(dtype, [&](auto zero) {
    using A = decltype(zero);
    with_stream_element<A>({job.x, job.gate_x, job.gate_attr},
                           [&](auto element) { gate_rows<A, decltype(element)>(job, begin, end); });
  });
}

}  // namespace
}  // namespace fused_ops::cpu
