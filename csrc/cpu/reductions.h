// How a row's messages become one value: the policies of the loops in aggregate.h.
// V is a vector of accumulators, or a single one.
#pragma once

#include "simd.h"

namespace fused_ops::cpu {
namespace {

// What some of a row's messages come to. A sum has no use for `ties`.
template <class V>
struct Partial {
  V value, ties;
};

// The sum, or the mean.
template <class A>
struct Sum {
  using Accumulator = A;
  static constexpr bool kHasTies = false;
  // The sums that stay in registers, beside the vectors that are being added to them.
  static constexpr int kPanelVectors = 8;

  explicit Sum(const Aggregation& job) : mean(job.reduction == Reduction::Mean) {}

  template <class V>
  FUSED_OPS_INLINE Partial<V> start() const {
    return {V{}, V{}};
  }
  template <class V>
  FUSED_OPS_INLINE Partial<V> take(Partial<V> so_far, V message, V /*ties*/) const {
    return {so_far.value + message, V{}};
  }
  FUSED_OPS_INLINE bool needs_finish(int64_t degree) const { return mean && degree > 1; }
  template <class V>
  FUSED_OPS_INLINE Partial<V> finish(Partial<V> all, int64_t degree) const {
    return {all.value / A(degree), V{}};
  }

  bool mean;
};

// `value` where the message is the best one. NaN beats every number, and ties with NaN.
template <class V>
FUSED_OPS_INLINE V if_tied(V message, V best, V value) {
  return ((message == best) | (message != message)) ? value : V{};
}

// The max, or the min.
template <class A>
struct Extreme {
  using Accumulator = A;
  static constexpr bool kHasTies = true;
  static constexpr int kPanelVectors = 4;

  explicit Extreme(const Aggregation& job)
      : smallest(job.reduction == Reduction::Min), counts(job.ties) {}

  template <class V>
  FUSED_OPS_INLINE Partial<V> start() const {
    constexpr A kInfinity = std::numeric_limits<A>::infinity();
    return {V{} + (smallest ? kInfinity : -kInfinity), V{}};
  }
  // `message` stands for `ties` equal ones.
  template <class V>
  FUSED_OPS_INLINE Partial<V> take(Partial<V> so_far, V message, V ties) const {
    const V old = so_far.value;
    const V better = smallest ? (message < old ? message : old) : (message > old ? message : old);
    const V best = message != message ? message : better;
    if (!counts) return {best, so_far.ties};
    return {best, if_tied(old, best, so_far.ties) + if_tied(message, best, ties)};
  }
  FUSED_OPS_INLINE bool needs_finish(int64_t degree) const { return degree == 0; }
  template <class V>
  FUSED_OPS_INLINE Partial<V> finish(Partial<V>, int64_t /*degree*/) const {
    return {V{}, V{} + 1};
  }

  bool smallest, counts;
};

// In memory, a row of `width` values is followed by its ties, if the reduction has any.
template <class Reduce, int Lanes, class T, class A = typename Reduce::Accumulator>
FUSED_OPS_INLINE Partial<Vec<A, Lanes>> load_partial(const T* from, int64_t width) {
  return {load<A, Lanes>(from), Reduce::kHasTies ? load<A, Lanes>(from + width) : Vec<A, Lanes>{}};
}

template <class Reduce, int Lanes, class A, class V>
FUSED_OPS_INLINE void store_partial(A* to, int64_t width, Partial<V> partial) {
  store<A, Lanes>(to, partial.value);
  if (Reduce::kHasTies) store<A, Lanes>(to + width, partial.ties);
}

// Calls f(policy) with the job's reduction, for accumulators of type A.
template <class A, class F>
FUSED_OPS_INLINE void with_reduction(const Aggregation& job, const F& f) {
  job.is_extreme() ? f(Extreme<A>(job)) : f(Sum<A>(job));
}

}  // namespace
}  // namespace fused_ops::cpu
