// Sharing sorted edges out among the CPU's threads, in a way that their number does not change.
#pragma once

#include <functional>
#include <vector>

#include "aggregation.h"

namespace fused_ops {

// The rows of more than Aggregation::kPiece edges, cut into pieces of that size.
struct Hubs {
  explicit Hubs(const Csr& csr);

  // The first row before which `share` of `shares` of the work lies. A hub's edges do not count,
  // and each row counts as `row_cost` edges more.
  int64_t split_row(int64_t row_cost, int64_t share, int64_t shares) const;

  // Runs tasks of equal cost that between them take every other row, each as one run.
  void for_other_rows(int64_t edge_cost,
                      const std::function<void(const std::vector<Run>&)>& task) const;

  const Csr csr;
  std::vector<int32_t> rows;          // ascending
  std::vector<int32_t> first_pieces;  // of each hub, and then where the last one's end
  std::vector<Run> pieces;
};

}  // namespace fused_ops
