// What the loops over edges are given: neighbour reductions and their derivatives.
#pragma once

#include "views.h"

namespace fused_ops::cpu {

// out[i] = self_scale * self[i] + sum or mean, over the edges e = (j -> i), of
//          weight[e] * gate(e) * relu(x[j] + attr[e]),
// where gate(e) is 0 if gate_x[i or j] + gate_attr[e] <= 0. Absent operands drop out.
struct Aggregation {
  // Rows with more edges than this are hubs: threads share them, a piece of this size each.
  static constexpr int64_t kPiece = 8192;

  Csr csr;
  int64_t width;
  Matrix x, self, weight, attr, gate_x, gate_attr;
  double self_scale;
  bool mean, relu, gate_by_row;

  // The hubs in ascending order, and [hubs, width] sums of their edges.
  const int32_t* hubs = nullptr;
  int64_t num_hubs = 0;
  const double* hub_sums = nullptr;

  bool uses_ids() const { return weight || attr || gate_attr; }

  Aggregation batch(int64_t index) const {
    Aggregation job = *this;
    for (Matrix* m : {&job.x, &job.self, &job.weight, &job.attr, &job.gate_x, &job.gate_attr}) {
      *m = m->batch(index);
    }
    job.hub_sums += index * num_hubs * width;
    return job;
  }
};

// out[e] = sum over `batches` of x[index[e]], where gate_x[gate_index[e]] + gate_attr[e] > 0.
struct EdgeGate {
  Matrix x, gate_x, gate_attr, out;
  Indices index, gate_index;
  int64_t num_rows, num_gate_rows, width, batches;
};

// out[e] = dot(a[a_index[e]], b[b_index[e]]).
struct RowDot {
  Matrix a, b, out;
  Indices a_index, b_index;
  int64_t a_rows, b_rows, width;
};

}  // namespace fused_ops::cpu
