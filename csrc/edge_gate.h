// Sharing out a gather of rows, for the gradients of edge features and of a pool.
#pragma once

#include "aggregation.h"
#include "call.h"

namespace fused_ops {

// The operator of that name.
Tensor attr_grad(const Tensor& grad, const Tensor& rows, const Tensor& cols,
                 const OptionalTensor& weight, const OptionalTensor& gate_x,
                 const OptionalTensor& gate_attr, const OptionalTensor& gate_weight, bool gate_relu,
                 const OptionalTensor& gate_best, bool gate_by_row, int64_t summed_dims,
                 const Text& out_type);

// On the CPU: fills the first `num_edges` rows of each of the `batches` of job.out.
void run_edge_gate(const EdgeGate& job, int64_t batches, int64_t num_edges);

}  // namespace fused_ops
