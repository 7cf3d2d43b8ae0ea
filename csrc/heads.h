// From the arguments of attention's operators to the views in attention.h.
#pragma once

#include "aggregate.h"
#include "attention.h"

namespace fused_ops {

// float64 if any of them is, and otherwise float32.
ScalarType accumulator_for(std::initializer_list<OptionalTensor> operands);

// Like view_csr, for edges that must have been sorted with their ids.
Csr view_csr_with_ids(const Call& call, const SortedEdges& edges, int64_t num_cols);

// Views operands that have the heads and the width of `like`: [N, H, C], or [N, H] for a width
// of 1.
class Heads {
 public:
  Heads(Call& call, const Tensor& like, const char* name, bool has_width = true);

  Shape shape(int64_t rows) const;
  Matrix view(const OptionalTensor& tensor, const char* name, int64_t rows) const;
  // [rows, H] in the accumulator's type. Its batches are the heads too.
  Matrix per_row(const Tensor& tensor, const char* name, int64_t rows,
                 ScalarType accumulator) const;

  int64_t count, width;

 private:
  Call& call_;
  bool has_width_;
};

}  // namespace fused_ops
