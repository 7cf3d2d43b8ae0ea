// What the loops and plans over edges are given: neighbour reductions and their derivatives.
#pragma once

#include "views.h"

namespace fused_ops {

enum class Reduction { Sum, Mean, Max, Min };

// Which elements of an edge e derivatives pass through, found by forming its message again from
// x[source] + attr[e]. With `relu`, that must not be <= 0; with `best`, the message must tie with
// best[target]. Without x everything passes.
struct Gate {
  Matrix x, attr, weight, best;
  bool relu = false;
  bool by_row = false;  // the edges are reversed: a row is the source, and a column the target

  Gate batch(int64_t index) const {
    return {x.batch(index), attr.batch(index), weight.batch(index), best.batch(index), relu,
            by_row};
  }
};

// out[i] = self_scale * x_dst[i] + the reduction, over the edges e = (j -> i), of
//          gate(e) * weight[e] * relu(x[j] + attr[e]).
// Absent operands drop out. On the CPU, weights have the accumulator's type.
struct Aggregation {
  // Rows with more edges than this are hubs: threads share them, a piece of this size each.
  static constexpr int64_t kPiece = 8192;

  Csr csr;
  int64_t width;
  Matrix x, x_dst, weight, attr;
  double self_eps;
  Matrix eps;         // one element
  double self_scale;  // 1 + self_eps + eps, which only the CPU's loops are given
  Dtype accumulator;
  Reduction reduction;
  bool relu;
  Gate gate;
  // Further results of a max or min, in the accumulator's type, if wanted: its value without the
  // self term, and how many edges reach that (1 if there are none).
  Matrix best, ties;
  // A further result on a GPU, if wanted: each edge's term of the sum, in the edges' own order.
  Matrix messages;

  // The hubs in ascending order, the first piece of each, and a partial result for each piece.
  const int32_t *hubs = nullptr, *first_pieces = nullptr;
  int64_t num_hubs = 0, num_pieces = 0;
  const double* partials = nullptr;

  bool uses_ids() const { return weight || attr || gate.attr || gate.weight || messages; }
  bool is_extreme() const { return reduction == Reduction::Max || reduction == Reduction::Min; }
  // A partial result is a row of values, and for a max or min a row of ties.
  int64_t partial_width() const { return is_extreme() ? 2 * width : width; }

  Aggregation batch(int64_t index) const {
    Aggregation job = *this;
    for (Matrix* m : {&job.x, &job.x_dst, &job.weight, &job.attr, &job.best, &job.ties}) {
      *m = m->batch(index);
    }
    job.gate = gate.batch(index);
    job.partials += index * num_pieces * partial_width();
    return job;
  }
};

// Edges in their own order. Each has a row and a column, which are yet to be checked.
struct EdgeEnds {
  Indices rows, cols;
  int64_t num_rows, num_cols;
};

// out[e] = the sum over `batches` of gate(e) * weight[e] * x[row of e].
struct EdgeGate {
  EdgeEnds edges;
  Matrix x, weight, out;
  Gate gate;
  int64_t width, batches;
  Dtype accumulator;
};

// out[e] = dot(gate(e) * a[row of e], b[column of e] + attr[e]).
struct RowDot {
  EdgeEnds edges;
  Matrix a, b, attr, out;
  Gate gate;
  int64_t width;
};

}  // namespace fused_ops
