// The two passes of a softmax over runs of edges. Scattered reads bound them, so one build serves
// every instruction set.
#pragma once

#include <cmath>
#include <limits>

#include "../attention.h"

namespace fused_ops::cpu {

// Calls f with the place of `head` in each of the run's edges.
template <class F>
void for_each_place(const RowSoftmax& job, const Run& run, int64_t head, const F& f) {
  for (int64_t at = run.begin; at < run.end; ++at) f(job.csr.id(at) * job.heads + head);
}

// Asks for the places of the edges that follow the run's by a little, in each array.
template <class A>
void prefetch_after(const RowSoftmax& job, const Run& run) {
  constexpr int64_t kAhead = 16;
  for (int64_t at = run.begin + kAhead; at < std::min(run.end + kAhead, job.csr.num_edges); ++at) {
    const int64_t place = job.csr.id(at) * job.heads;
    for (const Matrix* array : {&job.values, &job.weights, &job.out}) {
      if (*array) __builtin_prefetch(array->row<A>(0) + place);
    }
  }
}

template <class A>
struct Softmax {
  // The greatest score, and the sum of exp(score - top).
  struct Summary {
    A top = -std::numeric_limits<A>::infinity();
    double total = 0;

    // Scores of -inf weigh nothing, even in a piece that has no others.
    A shift() const { return top == -std::numeric_limits<A>::infinity() ? 0 : top; }
  };

  // Leaves the terms of the sum in `out`.
  Summary summarize(const Run& run, int64_t head) const {
    if (head == 0) prefetch_after<A>(job, run);
    const A* scores = job.values.row<A>(0);
    A* out = job.out.row<A>(0);
    Summary summary;
    for_each_place(job, run, head,
                   [&](int64_t place) { summary.top = std::max(summary.top, scores[place]); });
    const A shift = summary.shift();
    for_each_place(job, run, head, [&](int64_t place) {
      summary.total += out[place] = std::exp(scores[place] - shift);
    });
    return summary;
  }

  static Summary merge(const Summary* parts, int64_t count) {
    Summary whole;
    for (int64_t k = 0; k < count; ++k) whole.top = std::max(whole.top, parts[k].top);
    for (int64_t k = 0; k < count; ++k) {
      whole.total += parts[k].total * std::exp(double(parts[k].top) - whole.shift());
    }
    return whole;
  }

  void finish(const Run& run, int64_t head, const Summary& part, const Summary& whole) const {
    const double share = part.top == whole.top ? 1 : std::exp(double(part.top) - whole.top);
    const double factor = share / whole.total;
    A* out = job.out.row<A>(0);
    for_each_place(job, run, head, [&](int64_t place) { out[place] = A(out[place] * factor); });
  }

  const RowSoftmax& job;
};

template <class A>
struct SoftmaxBackward {
  using Summary = double;  // the sum of weight * grad

  Summary summarize(const Run& run, int64_t head) const {
    if (head == 0) prefetch_after<A>(job, run);
    const A *grad = job.values.row<A>(0), *weights = job.weights.row<A>(0);
    double total = 0;
    for_each_place(job, run, head,
                   [&](int64_t place) { total += double(weights[place]) * grad[place]; });
    return total;
  }

  static Summary merge(const Summary* parts, int64_t count) {
    double total = 0;
    for (int64_t k = 0; k < count; ++k) total += parts[k];
    return total;
  }

  void finish(const Run& run, int64_t head, Summary /*part*/, Summary whole) const {
    const A *grad = job.values.row<A>(0), *weights = job.weights.row<A>(0);
    A* out = job.out.row<A>(0);
    for_each_place(job, run, head,
                   [&](int64_t place) { out[place] = A(weights[place] * (grad[place] - whole)); });
  }

  const RowSoftmax& job;
};

}  // namespace fused_ops::cpu
