// The checked operands of batch norm, on either device. Vectors are matrices of one row.
#pragma once

#include "views.h"

namespace fused_ops {

struct Batch {
  int64_t rows, width;
  Matrix x, weight, bias, live_rows;
  // Contiguous [2, width] accumulators: the mean, and 1 / sqrt(variance + eps).
  Matrix statistics;
  bool training, relu;
};

// Training updates those that are present. Evaluation reads the mean and the variance.
struct Tracking {
  Matrix mean, variance, num_batches;
  double momentum;
};

struct Gradients {
  Matrix x, weight, bias;
};

}  // namespace fused_ops
