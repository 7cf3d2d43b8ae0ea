// Reads the operands of a Gate, for every loop that passes derivatives through one.
#pragma once

#include "reductions.h"
#include "rows.h"

namespace fused_ops::cpu {
namespace {

// An edge's weight, in the accumulator's type.
template <class A>
FUSED_OPS_INLINE A weight_of(const Matrix& weights, int64_t edge, int64_t batch = 0) {
  return weights ? weights.row<A>(edge)[batch * weights.batch_stride] : A{1};
}

// x + attr, rectified and weighted. A gate finds ties by repeating these very operations.
template <class A, int Lanes, class T>
FUSED_OPS_INLINE Vec<A, Lanes> form_message(const T* x, const T* attr, bool rectified, A weight,
                                            int64_t c) {
  auto message = load<A, Lanes>(x + c);
  if (attr) message += load<A, Lanes>(attr + c);
  return (rectified ? relu(message) : message) * weight;
}

// `Winners` tells whether the gate has a `best`; without one it is a ReLU's, or absent.
template <class A, class T, bool Winners>
class GateStream {
 public:
  GateStream(const Gate& gate, int64_t width)
      : gate_(gate),
        at_row_(gate.by_row ? gate.x : gate.best, width),
        at_col_(gate.by_row ? gate.best : gate.x, width),
        attr_(gate.attr, width) {}

  FUSED_OPS_INLINE void prefetch_col(int64_t col) const { at_col_.prefetch(col); }
  FUSED_OPS_INLINE void prefetch_edge(int64_t edge) const { attr_.prefetch(edge); }

  // What all the edges of a row share.
  FUSED_OPS_INLINE const T* read_row(int64_t row, int64_t batch = 0) const {
    return at_row_.read(row, batch);
  }

  // A function (lanes, c, value) that zeroes `value` where the edge is closed.
  FUSED_OPS_INLINE auto read(const T* of_row, int64_t col, int64_t edge, int64_t batch = 0) const {
    const T *of_col = at_col_.read(col, batch), *attr = attr_.read(edge, batch);
    const T *x = gate_.by_row ? of_row : of_col, *best = gate_.by_row ? of_col : of_row;
    const A weight = Winners ? weight_of<A>(gate_.weight, edge, batch) : 1;
    return [=, rectified = gate_.relu](auto lanes, int64_t c, auto value) FUSED_OPS_INLINE_LAMBDA {
      if (Winners) {
        const auto message = form_message<A, lanes>(x, attr, rectified, weight, c);
        value = if_tied(message, load<A, lanes>(best + c), value);
      }
      return rectified ? gated(value, load<A, lanes>(x + c) + load<A, lanes>(attr + c)) : value;
    };
  }

 private:
  const Gate gate_;
  const RowStream<A, T> at_row_, at_col_, attr_;
};

// Calls f(T{}, winners) with the type in which to stream the gate and the loop's own x and attr.
template <class A, class F>
void with_gate_types(const Gate& gate, const Matrix& x, const Matrix& attr, const F& f) {
  if (gate.best) return f(A{}, std::true_type{});
  with_stream_element<A>({x, attr, gate.x, gate.attr},
                         [&](auto element) { f(element, std::false_type{}); });
}

}  // namespace
}  // namespace fused_ops::cpu
