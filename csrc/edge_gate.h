// Sharing out a gather of rows, for the gradients of edge features and of a pool.
#pragma once

#include "aggregation.h"

namespace fused_ops {

// On the CPU: fills the first `num_edges` rows of each of the `batches` of job.out.
void run_edge_gate(const EdgeGate& job, int64_t batches, int64_t num_edges);

}  // namespace fused_ops
