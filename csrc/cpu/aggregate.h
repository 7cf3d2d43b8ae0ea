// Neighbour sums. Each row has one owner, which adds its edges in order in registers, adds the
// self term, casts, and writes once.
#pragma once

#include "rows.h"

namespace fused_ops::cpu {
namespace {

// A longer row is added in blocks of this many edges, and the blocks in float64.
constexpr int64_t kBlockEdges = 256;
// Enough edges in flight to cover a miss to memory.
constexpr int64_t kPrefetchEdges = 16;
// Features smaller than this stay in L2, where prefetching only costs instructions.
constexpr int64_t kCachedBytes = 384 << 10;
// The sums that stay in registers, beside the vectors that are being added to them.
constexpr int kPanelVectors = 8;
// Wide rows take several passes over a tile of rows, whose edges should stay in L1 meanwhile.
constexpr int64_t kTileBytes = 16384, kTileRows = 64;

// x[j] or weight[e] * x[j], with the element type fixed at compile time.
template <class A, class T, bool Weighted>
struct PlainMessage {
  using Element = T;

  template <class P>
  FUSED_OPS_INLINE static void prefetch(const Aggregation& job, P panel, int64_t edge) {
    panel.prefetch(job.x, job.csr.col[edge], sizeof(T));
    if constexpr (Weighted) Panel<A, 1, 1>{}.prefetch(job.weight, job.csr.ids[edge], sizeof(A));
  }

  template <class P>
  FUSED_OPS_INLINE static auto read(const Aggregation& job, P panel, int64_t, int64_t col,
                                    [[maybe_unused]] int64_t edge) {
    auto message = panel.read_split(job.x.row<T>(col));
    if constexpr (Weighted) {
      for (auto& v : message.v) v *= *job.weight.row<A>(job.csr.ids[edge]);
    }
    return message;
  }

  template <class P>
  FUSED_OPS_INLINE static auto read_self(const Aggregation& job, P panel, int64_t row) {
    const bool alike = job.self.dtype == job.x.dtype;
    return alike ? panel.read(job.self.row<T>(row)) : panel.read_slowly(job.self, row);
  }
};

// Runs of edges [bounds[s], bounds[s + 1]) of the rows first_row + s, whose results go to out[s].
struct Segments {
  const int32_t* bounds;
  int64_t count, first_row;
  Matrix out;
};

// The hot loop. Segments longer than a block are left to the caller.
template <class Message, class A, class P>
[[gnu::noinline]] void sum_panel(const Aggregation& shared_job, P panel, Segments segments) {
  const Aggregation job = shared_job;  // a private copy cannot alias `out`, so stays in registers
  const A scale = A(job.self_scale);
  const bool cached = job.csr.num_cols * job.width * size_of(job.x.dtype) <= kCachedBytes;
  const int64_t prefetch_end = cached && !job.uses_ids() ? 0 : job.csr.num_edges - kPrefetchEdges;
  for (int64_t s = 0; s < segments.count; ++s) {
    int64_t edge = segments.bounds[s];
    const int64_t end = segments.bounds[s + 1], row = segments.first_row + s;
    const int64_t degree = end - edge;
    if (degree > kBlockEdges) continue;
    auto sum = P::zeros();
    const auto add = [&]() FUSED_OPS_INLINE_LAMBDA {
      const auto message = Message::read(job, panel, row, job.csr.col[edge], edge);
      for (int v = 0; v < P::kCount; ++v) sum.v[v] += message.v[v];
    };
    if (end <= prefetch_end) {
      for (; edge < end; ++edge) {
        Message::prefetch(job, panel, edge + kPrefetchEdges);
        add();
      }
    } else {
      for (; edge < end; ++edge) add();
    }
    P::template unsplit<typename Message::Element>(sum);
    if (job.mean && degree > 1) {
      for (auto& v : sum.v) v /= A(degree);
    }
    if (job.self) {
      const auto own = Message::read_self(job, panel, row);
      for (int v = 0; v < P::kCount; ++v) sum.v[v] += scale * own.v[v];
    }
    panel.write(segments.out, s, sum);
  }
}

// The same sums with edge features, whose rows are streamed whole into accumulators in L1.
template <class A, class T>
[[gnu::noinline]] void sum_streams(const Aggregation& shared_job, Segments segments) {
  const Aggregation job = shared_job;
  const int64_t width = job.width, ahead = std::clamp<int64_t>(512 / width, 2, kPrefetchEdges);
  const RowStream<A> self(job.self, width);
  const RowStream<A, T> x(job.x, width), attr(job.attr, width);
  const RowStream<A, T> gate_x(job.gate_x, width), gate_attr(job.gate_attr, width);
  const auto buffer = make_buffer<A>(width);
  A* sum = buffer.get();
  for (int64_t s = 0; s < segments.count; ++s) {
    const int64_t begin = segments.bounds[s], end = segments.bounds[s + 1];
    const int64_t row = segments.first_row + s;
    if (end - begin > kBlockEdges) continue;
    if (begin == end) std::fill_n(sum, width, A{});
    const T* row_gate = job.gate_by_row ? gate_x.read(row) : nullptr;
    for (int64_t edge = begin; edge < end; ++edge) {
      if (edge + ahead < job.csr.num_edges) {
        x.prefetch(job.csr.col[edge + ahead]);
        attr.prefetch(job.csr.ids[edge + ahead]);
        gate_attr.prefetch(job.csr.ids[edge + ahead]);
      }
      const int64_t col = job.csr.col[edge], id = job.csr.ids[edge];
      const T *source = x.read(col), *added = attr.read(id), *edge_gate = gate_attr.read(id);
      const T* node_gate = job.gate_by_row ? row_gate : gate_x.read(col);
      accumulate<A>(sum, width, edge == begin,
                    [=, rectified = job.relu](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
                      auto message = load<A, lanes>(source + c);
                      if (added) message += load<A, lanes>(added + c);
                      if (!edge_gate) return rectified ? relu(message) : message;
                      return gated(message,
                                   load<A, lanes>(node_gate + c) + load<A, lanes>(edge_gate + c));
                    });
    }
    if (job.mean && end - begin > 1) {
      for (int64_t c = 0; c < width; ++c) sum[c] /= A(end - begin);
    }
    if (const A* own = self.read(row)) {
      accumulate<A>(sum, width, false,
                    [=, scale = A(job.self_scale)](auto lanes, int64_t c)
                        FUSED_OPS_INLINE_LAMBDA { return scale * load<A, lanes>(own + c); });
    }
    write_row(sum, width, segments.out.from(s));
  }
}

// Checking a run of indices in vectors costs far less than a branch on each in the hot loop.
void check_indices(const int32_t* indices, int64_t begin, int64_t end, int64_t size) {
  uint32_t highest = 0;
  for (int64_t at = begin; at < end; ++at) highest = std::max(highest, uint32_t(indices[at]));
  if (begin < end && highest >= size) throw_damaged_csr();
}

void check_edges(const Aggregation& job, int64_t begin, int64_t end) {
  check_indices(job.csr.col, begin, end, job.csr.num_cols);
  if (job.uses_ids()) check_indices(job.csr.ids, begin, end, job.csr.num_edges);
}

template <class A>
void sum_segments(const Aggregation& job, Segments segments) {
  const auto sum_with = [&](auto message) {
    using Message = decltype(message);
    for_each_panel<A, kPanelVectors>(
        job.width, [&](auto panel) { sum_panel<Message, A>(job, panel, segments); });
  };
  const auto sum_plain = [&](auto element) {
    using T = decltype(element);
    job.weight ? sum_with(PlainMessage<A, T, true>{}) : sum_with(PlainMessage<A, T, false>{});
  };
  if (job.attr || job.gate_attr) {
    with_stream_element<A>({job.x, job.attr, job.gate_x, job.gate_attr},
                           [&](auto element) { sum_streams<A, decltype(element)>(job, segments); });
  } else if constexpr (std::is_same_v<A, double>) {
    sum_plain(double{});
  } else {
    with_element<A>(job.x.dtype, sum_plain);
  }
}

template <class A>
void sum_blocks(Aggregation job, int64_t row, int64_t begin, int64_t end, A* block, double* total) {
  job.self = {};
  job.mean = false;
  std::fill_n(total, job.width, 0.0);
  for (; begin < end; begin += kBlockEdges) {
    const int32_t bounds[] = {int32_t(begin), int32_t(std::min(begin + kBlockEdges, end))};
    sum_segments<A>(job, {bounds, 1, row, {block, kDtype<A>}});
    for (int64_t c = 0; c < job.width; ++c) total[c] += block[c];
  }
}

template <class A>
void aggregate_long_row(const Aggregation& job, int64_t row, Matrix out) {
  const int64_t degree = job.csr.degree(row);
  const auto total = make_buffer<double>(job.width);
  const auto values = make_buffer<A>(job.width);
  if (degree > Aggregation::kPiece) {
    const int64_t hub = std::lower_bound(job.hubs, job.hubs + job.num_hubs, row) - job.hubs;
    if (hub == job.num_hubs || job.hubs[hub] != row) throw_damaged_csr();
    std::copy_n(job.hub_sums + hub * job.width, job.width, total.get());
  } else {
    sum_blocks(job, row, job.csr.rowptr[row], job.csr.rowptr[row + 1], values.get(), total.get());
  }
  if (job.self) read_row(job.self.from(row), job.width, values.get());
  const A count = job.mean ? A(degree) : 1, scale = A(job.self_scale);
  for (int64_t c = 0; c < job.width; ++c) {
    values.get()[c] = A(total.get()[c]) / count + (job.self ? scale * values.get()[c] : 0);
  }
  write_row(values.get(), job.width, out);
}

// Aggregates rows [first, first + rows) into the first rows of `out`.
template <class A>
void aggregate_tile(const Aggregation& job, int64_t first, int64_t rows, Matrix out) {
  const int32_t* bounds = job.csr.rowptr + first;
  uint32_t unordered = bounds[0] < 0 || bounds[rows] > job.csr.num_edges, longest = 0;
  for (int64_t r = 0; r < rows; ++r) {
    unordered |= bounds[r] > bounds[r + 1];
    longest = std::max(longest, uint32_t(bounds[r + 1]) - uint32_t(bounds[r]));
  }
  if (unordered) throw_damaged_csr();
  check_edges(job, bounds[0], bounds[rows]);

  sum_segments<A>(job, {bounds, rows, first, out});
  for (int64_t r = 0; r < rows && longest > kBlockEdges; ++r) {
    if (job.csr.degree(first + r) > kBlockEdges) aggregate_long_row<A>(job, first + r, out.from(r));
  }
}

void sum_edges(const Aggregation& job, int64_t row, int64_t begin, int64_t end, double* total) {
  check_edges(job, begin, end);
  with_accumulator(job.x.dtype, [&](auto zero) {
    sum_blocks(job, row, begin, end, make_buffer<decltype(zero)>(job.width).get(), total);
  });
}

void aggregate(const Aggregation& job, int64_t begin, int64_t end, Matrix out) {
  with_accumulator(job.x.dtype, [&](auto zero) {
    using A = decltype(zero);
    const int64_t tile_rows = std::min(ceil_div(kTileBytes, job.width * sizeof(A)), kTileRows);
    for (int64_t first = begin; first < end; first += tile_rows) {
      aggregate_tile<A>(job, first, std::min(tile_rows, end - first), out.from(first));
    }
  });
}

}  // namespace
}  // namespace fused_ops::cpu
