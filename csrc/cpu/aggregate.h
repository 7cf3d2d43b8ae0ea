// Neighbour reductions. Each row has one owner, which takes its edges in order in registers, adds
// the self term, casts, and writes once.
//
// A is the accumulator's type, T the element's, and P a panel: the columns held in registers.
#pragma once

#include "gate.h"

namespace fused_ops::cpu {
namespace {

// A longer row is reduced in blocks of this many edges, and the blocks in float64.
constexpr int64_t kBlockEdges = 256;
// Enough edges in flight to cover a miss to L3; a miss to memory takes this many bytes.
constexpr int64_t kPrefetchEdges = 16, kPrefetchBytes = 12 << 10;
// Features smaller than these stay in L2, where prefetching only costs instructions, and in L3.
constexpr int64_t kL2Bytes = 384 << 10, kL3Bytes = 8 << 20;
// The edges of a tile of rows are checked and then read once or twice, and should stay in L1.
constexpr int64_t kTileRows = 256;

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
    const bool alike = job.x_dst.dtype == job.x.dtype;
    return alike ? panel.read(job.x_dst.row<T>(row)) : panel.read_slowly(job.x_dst, row);
  }
};

// Runs of edges [bounds[s], bounds[s + 1]) of the rows first_row + s, whose results go to out[s].
struct Segments {
  const int32_t* bounds;
  int64_t count, first_row;
  Matrix out;
};

// The hot loop, over `count` panels side by side. A segment takes them all in turn, so that its
// neighbours' rows are read in order. Segments longer than a block are left to the caller.
template <class Message, class Reduce, class A, class P, class Count>
[[gnu::noinline]] void reduce_run(const Aggregation& shared_job, P leftmost, Count count,
                                  Segments segments) {
  using V = typename P::Value;
  const Aggregation job = shared_job;  // a private copy cannot alias `out`, so stays in registers
  const Reduce reduce(job);
  const A scale = A(job.self_scale);
  constexpr int64_t kElementBytes = sizeof(typename Message::Element);
  const int64_t far_ahead = std::clamp(kPrefetchBytes / (count * P::kColumns * kElementBytes),
                                       kPrefetchEdges, 3 * kPrefetchEdges);
  const int64_t bytes = job.csr.num_cols * job.width * kElementBytes;
  const int64_t ahead = bytes > kL3Bytes ? far_ahead : kPrefetchEdges;
  const int64_t prefetch_end = bytes <= kL2Bytes && !job.weight ? 0 : job.csr.num_edges - ahead;
  const auto reduce_panel = [&](int64_t s, P panel) FUSED_OPS_INLINE_LAMBDA {
    int64_t edge = segments.bounds[s];
    const int64_t end = segments.bounds[s + 1], row = segments.first_row + s;
    const int64_t degree = end - edge;
    if (degree > kBlockEdges) return;
    typename P::Values values, ties;
    const auto update = [&](const auto& step) FUSED_OPS_INLINE_LAMBDA {
      FUSED_OPS_UNROLL
      for (int v = 0; v < P::kCount; ++v) {
        const Partial<V> partial = step(v);
        values.v[v] = partial.value;
        ties.v[v] = partial.ties;
      }
    };
    update([&](int) FUSED_OPS_INLINE_LAMBDA { return reduce.template start<V>(); });
    const auto take = [&]() FUSED_OPS_INLINE_LAMBDA {
      const auto message = Message::read(job, panel, row, job.csr.col[edge], edge);
      update([&](int v) FUSED_OPS_INLINE_LAMBDA {
        return reduce.take({values.v[v], ties.v[v]}, message.v[v], V{} + 1);
      });
    };
    if (end <= prefetch_end) {
      for (; edge < end; ++edge) {
        Message::prefetch(job, panel, edge + ahead);
        take();
      }
    } else {
      for (; edge < end; ++edge) take();
    }
    P::template unsplit<typename Message::Element>(values);
    if (reduce.needs_finish(degree)) {
      update([&](int v) FUSED_OPS_INLINE_LAMBDA {
        return reduce.finish(Partial<V>{values.v[v], ties.v[v]}, degree);
      });
    }
    if constexpr (Reduce::kHasTies) {
      P::template unsplit<typename Message::Element>(ties);
      if (job.best) panel.write(job.best.row<A>(row), values);
      if (job.ties) panel.write(job.ties.row<A>(row), ties);
    }
    if (job.x_dst) {
      const auto self_term = Message::read_self(job, panel, row);
      for (int v = 0; v < P::kCount; ++v) values.v[v] += scale * self_term.v[v];
    }
    panel.write(segments.out, s, values);
  };
  for (int64_t s = 0; s < segments.count; ++s) {
    for (int64_t at = 0; at < count; ++at) reduce_panel(s, leftmost.shifted(at));
  }
}

// Writes a row's results from its partial one, the values and then any ties, which it overwrites.
template <class Reduce, class A>
FUSED_OPS_INLINE void finish_row(const Aggregation& job, int64_t row, int64_t degree, A* values,
                                 const A* self_term, const Matrix& out) {
  const Reduce reduce(job);
  const int64_t width = job.width;
  if (reduce.needs_finish(degree)) {
    for_each_vector<A>(width, [&](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
      const auto partial = load_partial<Reduce, lanes>(values + c, width);
      store_partial<Reduce, lanes>(values + c, width, reduce.finish(partial, degree));
    });
  }
  if constexpr (Reduce::kHasTies) {
    if (job.best) std::copy_n(values, width, job.best.row<A>(row));
    if (job.ties) std::copy_n(values + width, width, job.ties.row<A>(row));
  }
  if (self_term) {
    accumulate<A>(values, width, false,
                  [=, scale = A(job.self_scale)](auto lanes, int64_t c)
                      FUSED_OPS_INLINE_LAMBDA { return scale * load<A, lanes>(self_term + c); });
  }
  write_row(values, width, out);
}

// Does what reduce_run does, for any message. It streams whole rows into accumulators in L1.
template <class Reduce, class A, class T, bool Winners>
[[gnu::noinline]] void reduce_streams(const Aggregation& shared_job, Segments segments) {
  const Aggregation job = shared_job;
  const Reduce reduce(job);
  const int64_t width = job.width, ahead = std::clamp<int64_t>(512 / width, 2, kPrefetchEdges);
  // Where no operand needs the ids, any readable array will do.
  const int32_t* ids = job.uses_ids() ? job.csr.ids : job.csr.col;
  const RowStream<A> x_dst(job.x_dst, width);
  const RowStream<A, T> x(job.x, width), attr(job.attr, width);
  const GateStream<A, T, Winners> gate(job.gate, width);
  const auto buffer = make_buffer<A>(job.partial_width());
  A* values = buffer.get();
  for (int64_t s = 0; s < segments.count; ++s) {
    const int64_t begin = segments.bounds[s], end = segments.bounds[s + 1];
    const int64_t row = segments.first_row + s;
    if (end - begin > kBlockEdges) continue;
    if (begin == end) std::fill_n(values, job.partial_width(), A{});
    const T* row_gate = gate.read_row(row);
    for (int64_t edge = begin; edge < end; ++edge) {
      if (edge + ahead < job.csr.num_edges) {
        x.prefetch(job.csr.col[edge + ahead]);
        attr.prefetch(ids[edge + ahead]);
        gate.prefetch_edge(ids[edge + ahead]);
        if (Winners) gate.prefetch_col(job.csr.col[edge + ahead]);
      }
      const int64_t col = job.csr.col[edge], id = ids[edge];
      const T *source = x.read(col), *added = attr.read(id);
      const A weight = weight_of<A>(job.weight, id);
      const auto pass = gate.read(row_gate, col, id);
      const bool first = edge == begin, rectified = job.relu;
      for_each_vector<A>(width, [=](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
        using V = Vec<A, lanes>;
        V message = form_message<A, lanes>(source, added, rectified, weight, c);
        if (!Reduce::kHasTies) message = pass(lanes, c, message);  // only sums have gates
        const auto so_far =
            first ? reduce.template start<V>() : load_partial<Reduce, lanes>(values + c, width);
        store_partial<Reduce, lanes>(values + c, width, reduce.take(so_far, message, V{} + 1));
      });
    }
    finish_row<Reduce>(job, row, end - begin, values, x_dst.read(row), segments.out.from(s));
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

template <class Reduce, class A, bool Weighted>
void reduce_panels(const Aggregation& job, Segments segments) {
  const auto reduce = [&](auto element) {
    using Message = PlainMessage<A, decltype(element), Weighted>;
    // AVX-512 has the registers to read as many bytes of a 16-bit row at once as of any other.
    constexpr bool kTwice = kVectorBytes == 64 && sizeof(element) == 2 && !Reduce::kHasTies;
    constexpr int kVectors = Reduce::kPanelVectors * (kTwice ? 2 : 1);
    for_each_run<A, kVectors>(job.width, [&](auto leftmost, auto count) {
      reduce_run<Message, Reduce, A>(job, leftmost, count, segments);
    });
  };
  if constexpr (std::is_same_v<A, double>) {
    reduce(double{});
  } else {
    with_element<A>(job.x.dtype, reduce);
  }
}

// Each loop in registers is dozens of functions to compile, so only common messages have one.
template <class A>
void reduce_segments(const Aggregation& job, Segments segments) {
  if (job.is_extreme()) {
    if (!job.uses_ids()) return reduce_panels<Extreme<A>, A, false>(job, segments);
    with_stream_element<A>({job.x, job.attr}, [&](auto element) {
      reduce_streams<Extreme<A>, A, decltype(element), false>(job, segments);
    });
  } else if (job.attr || job.gate.x) {
    with_gate_types<A>(job.gate, job.x, job.attr, [&](auto element, auto winners) {
      reduce_streams<Sum<A>, A, decltype(element), winners>(job, segments);
    });
  } else if (job.weight) {
    reduce_panels<Sum<A>, A, true>(job, segments);
  } else {
    reduce_panels<Sum<A>, A, false>(job, segments);
  }
}

// Takes `count` results, one after another from `next()`, into a partial result in float64.
template <class F>
void merge_parts(const Aggregation& job, int64_t count, double* total, const F& next) {
  const int64_t width = job.width;
  with_reduction<double>(job, [&](auto reduce) {
    using Reduce = decltype(reduce);
    for (int64_t part = 0; part < count; ++part) {
      const auto* from = next();
      for_each_vector<double>(width, [&](auto lanes, int64_t c) {
        using V = Vec<double, lanes>;
        const auto so_far =
            part ? load_partial<Reduce, lanes>(total + c, width) : reduce.template start<V>();
        const auto [value, ties] = load_partial<Reduce, lanes>(from + c, width);
        store_partial<Reduce, lanes>(total + c, width, reduce.take(so_far, value, ties));
      });
    }
  });
}

// The partial result of edges [begin, end), all of `row`.
template <class A>
void reduce_blocks(Aggregation job, int64_t row, int64_t begin, int64_t end, double* total) {
  const auto block = make_buffer<A>(job.partial_width());
  job.x_dst = job.best = {};
  if (job.reduction == Reduction::Mean) job.reduction = Reduction::Sum;
  if (job.is_extreme()) job.ties = {block.get() + job.width, kDtype<A>};
  merge_parts(job, ceil_div(end - begin, kBlockEdges), total, [&] {
    const int32_t bounds[] = {int32_t(begin), int32_t(std::min(begin + kBlockEdges, end))};
    reduce_segments<A>(job, {bounds, 1, row, {block.get(), kDtype<A>}});
    begin += kBlockEdges;
    return block.get();
  });
}

template <class A>
void aggregate_long_row(const Aggregation& job, int64_t row, Matrix out) {
  const int64_t degree = job.csr.degree(row), length = job.partial_width();
  const auto total = make_buffer<double>(length);
  if (degree > Aggregation::kPiece) {
    const int64_t hub = std::lower_bound(job.hubs, job.hubs + job.num_hubs, row) - job.hubs;
    if (hub == job.num_hubs || job.hubs[hub] != row) throw_damaged_csr();
    int64_t piece = job.first_pieces[hub];
    merge_parts(job, job.first_pieces[hub + 1] - piece, total.get(),
                [&] { return job.partials + piece++ * length; });
  } else {
    reduce_blocks<A>(job, row, job.csr.rowptr[row], job.csr.rowptr[row + 1], total.get());
  }
  const auto values = make_buffer<A>(length);
  std::copy_n(total.get(), length, values.get());
  const RowStream<A> x_dst(job.x_dst, job.width);
  with_reduction<A>(job, [&](auto reduce) {
    finish_row<decltype(reduce)>(job, row, degree, values.get(), x_dst.read(row), out);
  });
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

  reduce_segments<A>(job, {bounds, rows, first, out});
  for (int64_t r = 0; r < rows && longest > kBlockEdges; ++r) {
    if (job.csr.degree(first + r) > kBlockEdges) aggregate_long_row<A>(job, first + r, out.from(r));
  }
}

void reduce_piece(const Aggregation& job, int64_t row, int64_t begin, int64_t end, double* total) {
  check_edges(job, begin, end);
  with_accumulator(job.x.dtype,
                   [&](auto zero) { reduce_blocks<decltype(zero)>(job, row, begin, end, total); });
}

void aggregate(const Aggregation& job, int64_t begin, int64_t end, Matrix out) {
  with_accumulator(job.x.dtype, [&](auto zero) {
    using A = decltype(zero);
    for (int64_t first = begin; first < end; first += kTileRows) {
      aggregate_tile<A>(job, first, std::min(kTileRows, end - first), out.from(first));
    }
  });
}

}  // namespace
}  // namespace fused_ops::cpu
