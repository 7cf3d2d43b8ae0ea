// Setting up an aggregation and sharing its rows out, for every operator that reduces edges.
#pragma once

#include <functional>

#include "tensors.h"

namespace fused_ops {

// Checks the graph and the node features, and describes their plain sum or mean.
// With `self_eps`, (1 + self_eps + eps) times x_dst, or x where there is none, is added.
cpu::Aggregation plan_aggregation(Operands& operands, const Tensor& x, const Tensor& edge_index,
                                  const Tensor& csr, int64_t num_rows,
                                  std::optional<double> self_eps, const OptionalTensor& eps,
                                  const OptionalTensor& x_dst, bool mean);

// Runs the job into a new [..., rows, width] tensor, whose leading dimensions are those of x.
Tensor aggregate_into_new(const cpu::Aggregation& job, Operands& operands, const Tensor& x,
                          ScalarType type);

using RowTask =
    std::function<void(const cpu::Aggregation&, int64_t batch, int64_t begin, int64_t end)>;

// Reduces the hubs' pieces, then runs `task` on ranges of rows of equal cost, counted in edges.
void run_aggregation(cpu::Aggregation job, int64_t batches, int64_t row_cost, const RowTask& task);

}  // namespace fused_ops
