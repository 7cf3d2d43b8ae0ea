// What the loops and plans of attention are given.
//
// Features are [rows, heads, width], seen as a Matrix whose batches are the heads. What has one
// number for each edge and head is contiguous, in the caller's order of the edges, and has the
// accumulator's type.
#pragma once

#include "views.h"

namespace fused_ops {

// What a score is made of, for the edge e from a column to a row. With z = own + other + attr:
//   a dot product:  own[row] . (other[column] + attr[e])
//   a leaky score:  att . leaky_relu(z), or without `att`, where the width is 1, leaky_relu(z)
struct Scoring {
  Csr csr;
  int64_t heads, width;
  Dtype accumulator;
  Matrix own, other, attr;
  Matrix att;    // one row
  double slope;  // of the leaky ReLU, below zero
};

// out[e] = factor * the score of e.
struct Scores : Scoring {
  bool is_leaky;
  double factor;
  Indices rows;  // of the edges in the caller's order
  Matrix out;
};

// The gradients of leaky scores, given `grad`. The results are contiguous, and may be absent.
//   grad_attr[e]  = grad[e] * att * leaky_relu'(z)
//   grad_own[row] = the sum of that over the row's edges
//   att_terms[row] = the sum of grad[e] * leaky_relu(z), whose sum over rows is att's gradient
struct LeakyGrads : Scoring {
  Matrix grad, grad_own, grad_attr, att_terms;
};

// terms[side][row] = att[side] . x[row], for each head, and for the two sides of an edge. Every
// array is contiguous. In the backward pass `terms` holds their gradients, and the rows are taken
// in chunks, each of which leaves two rows of `shares`: its part of the gradients of `att`.
struct HeadTerms {
  static constexpr int64_t kChunk = 64;

  int64_t rows, heads, width;
  Dtype accumulator;
  Matrix x, att[2], terms[2];
  Matrix grad_x, shares;
};

// out = the softmax of `values` over each row's edges. With `weights`, the result of that, `values`
// is its gradient, and out = weights * (values - the row's sum of weights * values).
struct RowSoftmax {
  Csr csr;
  int64_t heads;
  Matrix values, weights, out;
};

}  // namespace fused_ops
