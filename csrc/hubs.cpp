#include "hubs.h"

#include "parallel.h"

namespace fused_ops {

// A row of more than kPiece edges holds an edge whose number is a multiple of kPiece.
Hubs::Hubs(const Csr& sorted) : csr(sorted) {
  constexpr int64_t kPiece = Aggregation::kPiece;
  for (int64_t edge = 0; edge < csr.num_edges; edge += kPiece) {
    const int32_t row = csr.marks[edge / Csr::kMarkSpacing];
    if (!in_range(row, csr.num_rows)) throw_damaged_csr();
    const auto [_, begin, end] = csr.run(row);
    if (edge < begin || edge >= end) throw_damaged_csr();
    if (end - begin <= kPiece || (!rows.empty() && rows.back() >= row)) continue;
    if (rows.empty()) first_pieces.push_back(0);
    rows.push_back(row);
    for (int64_t cut = begin; cut < end; cut += kPiece) {
      pieces.push_back({row, cut, std::min(cut + kPiece, end)});
    }
    first_pieces.push_back(pieces.size());
  }
}

int64_t Hubs::split_row(int64_t row_cost, int64_t share, int64_t shares) const {
  if (share == 0 || share == shares) return share == 0 ? 0 : csr.num_rows;
  const auto cost_before = [&](int64_t row) {
    int64_t cost = csr.rowptr[row] + row * row_cost;
    for (size_t hub = 0; hub < rows.size() && rows[hub] < row; ++hub) cost -= csr.degree(rows[hub]);
    return cost;
  };
  const int64_t goal = cost_before(csr.num_rows) / shares * share;
  int64_t low = 0, high = csr.num_rows;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    cost_before(middle) < goal ? low = middle + 1 : high = middle;
  }
  return low;
}

void Hubs::for_other_rows(int64_t edge_cost,
                          const std::function<void(const std::vector<Run>&)>& task) const {
  constexpr int64_t kRowCost = 2;
  const int64_t shares = num_tasks((csr.num_edges + csr.num_rows * kRowCost) * edge_cost);
  for_each_task(shares, [&](int64_t share) {
    const int64_t end = split_row(kRowCost, share + 1, shares);
    std::vector<Run> runs;
    for (int64_t row = split_row(kRowCost, share, shares); row < end; ++row) {
      if (const Run run = csr.run(row); run.end - run.begin <= Aggregation::kPiece) {
        runs.push_back(run);
      } else if (!std::binary_search(rows.begin(), rows.end(), row)) {
        throw_damaged_csr();
      }
    }
    task(runs);
  });
}

}  // namespace fused_ops
