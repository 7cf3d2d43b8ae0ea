// Neighbour sums. Each row has one owner, which adds its edges in order in registers; a tile of
// such sums waits in L1 for the self term and the cast, and is then written once.
#pragma once

#include "rows.h"

namespace fused_ops::cpu {
namespace {

// A longer row is added in blocks of this many edges, and the blocks in float64.
constexpr int64_t kBlockEdges = 256;
// Enough edges in flight to cover a miss to memory.
constexpr int64_t kPrefetchEdges = 16;
constexpr int64_t kTileBytes = 8192;

// x[j] or weight[e] * x[j], with the element type fixed at compile time.
template <class A, class T, bool Weighted>
struct PlainMessage {
  static constexpr int kPanelVectors = 8;

  template <class P>
  FUSED_OPS_INLINE static void prefetch(const Aggregation& job, P panel, int64_t edge) {
    panel.prefetch(job.x, job.csr.col[edge], sizeof(T));
    if constexpr (Weighted) Panel<A, 1, 1>{}.prefetch(job.weight, job.csr.ids[edge], sizeof(A));
  }

  template <class P>
  FUSED_OPS_INLINE static auto read(const Aggregation& job, P panel, int64_t, int64_t col,
                                    [[maybe_unused]] int64_t edge) {
    auto message = panel.read(job.x.row<T>(col));
    if constexpr (Weighted) {
      const int64_t id = job.csr.ids[edge];
      if (!in_range(id, job.csr.num_edges)) throw_damaged_csr();
      for (auto& v : message.v) v *= *job.weight.row<A>(id);
    }
    return message;
  }
};

// Messages with edge features. They wait on memory, so run-time types and options are free.
template <class A>
struct FeatureMessage {
  static constexpr int kPanelVectors = kMixedPanelVectors;

  template <class P>
  FUSED_OPS_INLINE static void prefetch(const Aggregation& job, P panel, int64_t edge) {
    const Matrix& features = job.gate_attr ? job.gate_attr : job.attr;
    panel.prefetch(job.x, job.csr.col[edge], size_of(job.x.dtype));
    panel.prefetch(features, job.csr.ids[edge], size_of(features.dtype));
  }

  template <class P>
  FUSED_OPS_INLINE static auto read(const Aggregation& job, P panel, int64_t row, int64_t col,
                                    int64_t edge) {
    const int64_t id = job.csr.ids[edge];
    if (!in_range(id, job.csr.num_edges)) throw_damaged_csr();
    auto message = panel.read(job.x, col);
    if (job.attr) {
      const auto attr = panel.read(job.attr, id);
      for (int v = 0; v < P::kCount; ++v) message.v[v] += attr.v[v];
    }
    if (job.relu) {
      for (auto& v : message.v) v = relu(v);
    }
    if (job.gate_attr) {
      const auto node = panel.read(job.gate_x, job.gate_by_row ? row : col);
      const auto attr = panel.read(job.gate_attr, id);
      for (int v = 0; v < P::kCount; ++v) message.v[v] = gated(message.v[v], node.v[v] + attr.v[v]);
    }
    return message;
  }
};

// Runs of edges [bounds[s], bounds[s + 1]) that belong to the rows first_row + s * row_step.
struct Segments {
  const int32_t* bounds;
  int64_t count, first_row, row_step;
};

// The hot loop. Segments longer than a block are left to the caller.
template <class Message, class A, class P>
[[gnu::noinline]] void sum_panel(const Aggregation& shared_job, P panel, Segments segments,
                                 A* sums) {
  const Aggregation job = shared_job;  // a private copy cannot alias `sums`, so stays in registers
  const int64_t last_edge = job.csr.num_edges - 1;
  for (int64_t s = 0; s < segments.count; ++s) {
    const int64_t begin = segments.bounds[s], end = segments.bounds[s + 1];
    if (end - begin > kBlockEdges) continue;
    const int64_t row = segments.first_row + s * segments.row_step;
    typename P::Values sum{};
    for (int64_t edge = begin; edge < end; ++edge) {
      Message::prefetch(job, panel, std::min(edge + kPrefetchEdges, last_edge));
      const int64_t col = job.csr.col[edge];
      if (!in_range(col, job.csr.num_cols)) throw_damaged_csr();
      const auto message = Message::read(job, panel, row, col, edge);
      for (int v = 0; v < P::kCount; ++v) sum.v[v] += message.v[v];
    }
    panel.write(sums + s * job.width, sum);
  }
}

template <class A>
void sum_segments(const Aggregation& job, Segments segments, A* sums) {
  const auto sum_with = [&](auto message) {
    using Message = decltype(message);
    for_each_panel<A, Message::kPanelVectors>(
        job.width, [&](auto panel) { sum_panel<Message>(job, panel, segments, sums); });
  };
  const auto sum_plain = [&](auto element) {
    using T = decltype(element);
    job.weight ? sum_with(PlainMessage<A, T, true>{}) : sum_with(PlainMessage<A, T, false>{});
  };
  if (job.attr || job.gate_attr) {
    sum_with(FeatureMessage<A>{});
  } else if constexpr (std::is_same_v<A, double>) {
    sum_plain(double{});
  } else {
    with_element<A>(job.x.dtype, sum_plain);
  }
}

template <class A>
void sum_blocks(const Aggregation& job, int64_t row, int64_t begin, int64_t end, A* block,
                double* total) {
  std::fill_n(total, job.width, 0.0);
  for (; begin < end; begin += kBlockEdges) {
    const int32_t bounds[] = {int32_t(begin), int32_t(std::min(begin + kBlockEdges, end))};
    sum_segments(job, {bounds, 1, row, 0}, block);
    for (int64_t c = 0; c < job.width; ++c) total[c] += block[c];
  }
}

template <class A>
void sum_long_row(const Aggregation& job, int64_t row, A* sum) {
  if (job.csr.degree(row) > Aggregation::kPiece) {
    const int64_t hub = std::lower_bound(job.hubs, job.hubs + job.num_hubs, row) - job.hubs;
    if (hub == job.num_hubs || job.hubs[hub] != row) throw_damaged_csr();
    std::copy_n(job.hub_sums + hub * job.width, job.width, sum);
  } else {
    const auto total = make_buffer<double>(job.width);
    sum_blocks(job, row, job.csr.rowptr[row], job.csr.rowptr[row + 1], sum, total.get());
    std::copy_n(total.get(), job.width, sum);
  }
}

// out = sums + self_scale * self, for `rows` rows. `out` has contiguous rows and may be `sums`.
template <class A>
void finish_rows(const Aggregation& job, const A* sums, int64_t rows, Matrix self, Matrix out) {
  if (!self) return write_row(sums, rows * job.width, out);
  const bool one_run = self.row_stride == job.width;  // narrow rows then fill whole vectors
  const int64_t runs = one_run ? 1 : rows, length = one_run ? rows * job.width : job.width;
  const A scale = A(job.self_scale);
  with_element<A>(self.dtype, [&](auto self_element) {
    with_element<A>(out.dtype, [&](auto out_element) {
      for (int64_t run = 0; run < runs; ++run) {
        const auto* own = self.row<decltype(self_element)>(run);
        auto* to = out.row<decltype(out_element)>(run);
        const A* sum = sums + run * length;
        for_each_vector<A>(length, [=](auto lanes, int64_t c) {
          store<A, lanes>(to + c, load<A, lanes>(sum + c) + scale * load<A, lanes>(own + c));
        });
      }
    });
  });
}

// Aggregates rows [first, first + rows) into `out`, through sums[rows * width].
template <class A>
void aggregate_tile(const Aggregation& job, int64_t first, int64_t rows, A* sums, Matrix out) {
  const int32_t* bounds = job.csr.rowptr + first;
  uint32_t unordered = bounds[0] < 0 || bounds[rows] > job.csr.num_edges, longest = 0;
  for (int64_t r = 0; r < rows; ++r) {
    unordered |= bounds[r] > bounds[r + 1];
    longest = std::max(longest, uint32_t(bounds[r + 1]) - uint32_t(bounds[r]));
  }
  if (unordered) throw_damaged_csr();

  sum_segments(job, {bounds, rows, first, 1}, sums);
  if (longest > kBlockEdges || job.mean) {
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t degree = job.csr.degree(first + r);
      A* sum = sums + r * job.width;
      if (degree > kBlockEdges) sum_long_row(job, first + r, sum);
      if (job.mean && degree > 1) {
        for (int64_t c = 0; c < job.width; ++c) sum[c] /= A(degree);
      }
    }
  }
  finish_rows(job, sums, rows, job.self.from(first), out);
}

void sum_edges(const Aggregation& job, int64_t row, int64_t begin, int64_t end, double* total) {
  with_accumulator(job.x.dtype, [&](auto zero) {
    sum_blocks(job, row, begin, end, make_buffer<decltype(zero)>(job.width).get(), total);
  });
}

void aggregate(const Aggregation& job, int64_t begin, int64_t end, Matrix out) {
  with_accumulator(job.x.dtype, [&](auto zero) {
    using A = decltype(zero);
    const int64_t tile_rows = ceil_div(kTileBytes, job.width * sizeof(A));
    const auto sums = make_buffer<A>(tile_rows * job.width);
    for (int64_t first = begin; first < end; first += tile_rows) {
      aggregate_tile(job, first, std::min(tile_rows, end - first), sums.get(), out.from(first));
    }
  });
}

}  // namespace
}  // namespace fused_ops::cpu
