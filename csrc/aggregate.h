// Setting up an aggregation and sharing its rows out, for every operator that reduces edges.
#pragma once

#include <functional>

#include "aggregation.h"
#include "call.h"

namespace fused_ops {

// The arguments with which the schema of every such operator describes its edges.
struct SortedEdges {
  const Tensor &edge_index, &csr;
  int64_t num_rows;
};

// With `self_eps`, (1 + self_eps + eps) times x_dst, or x where there is none, is added.
struct SelfTerm {
  std::optional<double> self_eps;
  const OptionalTensor &eps, &x_dst;
};

// The operator of that name, which returns a csr.
Tensor sort_edges(const Tensor& edge_index, int64_t num_rows, int64_t num_cols, bool transposed,
                  bool with_ids, bool presorted);

// Checks the length and layout of sorted edges. Loops and kernels check the entries that they read.
Csr view_csr(const Call& call, const SortedEdges& edges, int64_t num_cols);

// `x` in a type that the device can gather: the CPU's loops take the accumulator's type from it.
Tensor as_gathered(const Call& call, const Tensor& x, ScalarType accumulator);

// Checks the graph and the node features, and describes their plain sum.
Aggregation plan_aggregation(Operands& operands, const Tensor& x, const SortedEdges& edges,
                             const SelfTerm& self_term, ScalarType accumulator);

// Runs the job on either device. `out` is not empty.
void aggregate_into(Call& call, const Aggregation& job, int64_t batches, const Matrix& out);

// Runs the job into a new [..., rows, width] tensor, whose leading dimensions are those of x.
Tensor aggregate_into_new(const Aggregation& job, Operands& operands, const Tensor& x,
                          ScalarType type);

using RowTask = std::function<void(const Aggregation&, int64_t batch, int64_t begin, int64_t end)>;

// On the CPU: reduces the hubs' pieces, then runs `task` on ranges of rows of equal cost, counted
// in edges.
void run_aggregation(Aggregation job, int64_t batches, int64_t row_cost, const RowTask& task);

}  // namespace fused_ops
