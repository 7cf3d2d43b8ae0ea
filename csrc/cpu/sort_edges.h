// A stable counting sort of edges by row. Large or threaded sorts first deal the edges into
// buckets of neighbouring rows, so that each bucket is then sorted by one thread in its own cache.
// Another thread may be writing the edges, so no value is trusted to be the same when read again.
#pragma once

#include <string>
#include <utility>

#include "kernels.h"

namespace fused_ops::cpu {

template <class Index>
struct EdgeList {
  const Index *rows, *cols;
  int64_t stride;
  int row_axis;  // which row of edge_index `rows` is, for error messages

  // Atomic, or the compiler could read again between a check and a use.
  int64_t row(int64_t edge) const {
    return __atomic_load_n(rows + edge * stride, __ATOMIC_RELAXED);
  }
  int64_t col(int64_t edge) const {
    return __atomic_load_n(cols + edge * stride, __ATOMIC_RELAXED);
  }
};

// Two passes saw different edges. The caller may sort a copy instead.
struct EdgesChanged : std::runtime_error {
  EdgesChanged() : runtime_error("edge_index was written to while it was being sorted") {}
};

// `Parallel(tasks, f)` calls f(task) for each task, on any threads.
template <class Index, class Parallel>
class EdgeSorter {
 public:
  EdgeSorter(EdgeList<Index> edges, Csr csr, Parallel parallel, int64_t threads)
      : edges_(edges),
        csr_(csr),
        parallel_(parallel),
        slices_(std::clamp<int64_t>(csr.num_edges / kSliceEdges, 1, threads)) {}

  void sort() {
    csr_.rowptr[0] = 0;
    if (slices_ <= 2 && csr_.num_edges + csr_.num_rows <= kCachedEntries) return sort_directly();
    while (shift_ < 16 && (csr_.num_rows >> shift_) >= kBuckets) ++shift_;
    buckets_ = (csr_.num_rows >> shift_) + 1;
    count_buckets();
    deal_into_buckets();
    parallel_(buckets_, [this](int64_t bucket) { sort_bucket(bucket); });
  }

  // For edges that are in order already: one pass, which also checks that they are.
  void adopt() {
    std::vector<int64_t> rows_before(slices_, -1);
    for (int64_t slice = 1; slice < slices_; ++slice) {
      rows_before[slice] = read_row(slice_start(slice) - 1);
    }
    for_each_slice([&](int64_t slice, int64_t begin, int64_t end) {
      int64_t row = rows_before[slice];
      for (int64_t edge = begin; edge < end; ++edge) {
        const int64_t next = read_row(edge);
        if (next < row) throw_unsorted(edge);
        while (row < next) csr_.rowptr[++row] = int32_t(edge);
        place(edge, edge);
        if (edge % Csr::kMarkSpacing == 0) csr_.marks[edge / Csr::kMarkSpacing] = int32_t(row);
      }
      if (slice == slices_ - 1) {
        while (row < csr_.num_rows) csr_.rowptr[++row] = int32_t(end);
      } else if (row != rows_before[slice + 1]) {
        throw EdgesChanged();
      }
    });
  }

  // Copies the edges to a contiguous [2, num_edges] array. It checks only that they fit, since
  // sorting the copy checks the rest.
  EdgeList<int32_t> copy_to(int32_t* copy) {
    int32_t* rows = copy + edges_.row_axis * csr_.num_edges;
    int32_t* cols = copy + (1 - edges_.row_axis) * csr_.num_edges;
    for_each_slice([&](int64_t, int64_t begin, int64_t end) {
      int64_t all_bits = 0;
      for (int64_t edge = begin; edge < end; ++edge) {
        const int64_t at = edge * edges_.stride;  // plain reads, which the compiler may vectorise
        const int64_t row = edges_.rows[at], col = edges_.cols[at];
        rows[edge] = int32_t(row);
        cols[edge] = int32_t(col);
        all_bits |= row | col;
      }
      if (all_bits >> 31) throw_first_bad_index();
    });
    return {rows, cols, 1, edges_.row_axis};
  }

 private:
  static constexpr int64_t kSliceEdges = 8192;        // less is not worth a thread
  static constexpr int64_t kCachedEntries = 1 << 19;  // random writes to this much stay in cache
  static constexpr int64_t kBuckets = 128;            // each is up to three open write streams
  static constexpr int64_t kPrefetchEdges = 16;

  int64_t slice_start(int64_t slice) const { return csr_.num_edges * slice / slices_; }

  template <class F>
  void for_each_slice(const F& f) {
    parallel_(slices_,
              [&](int64_t slice) { f(slice, slice_start(slice), slice_start(slice + 1)); });
  }

  int32_t checked(int64_t index, int64_t size) const {
    if (!in_range(index, size)) throw_first_bad_index();
    return int32_t(index);
  }
  int32_t read_row(int64_t edge) const { return checked(edges_.row(edge), csr_.num_rows); }
  int32_t read_col(int64_t edge) const { return checked(edges_.col(edge), csr_.num_cols); }

  // Searches from the start, so that the message does not depend on which thread got there first.
  [[noreturn, gnu::cold, gnu::noinline]] void throw_first_bad_index() const {
    for (int64_t edge = 0; edge < csr_.num_edges; ++edge) {
      for (int axis : {0, 1}) {
        const bool is_row = axis == edges_.row_axis;
        const int64_t index = is_row ? edges_.row(edge) : edges_.col(edge);
        const int64_t size = is_row ? csr_.num_rows : csr_.num_cols;
        if (in_range(index, size)) continue;
        throw std::out_of_range("edge_index[" + std::to_string(axis) + ", " + std::to_string(edge) +
                                "] is " + std::to_string(index) + ", outside the valid range [0, " +
                                std::to_string(size) + ")");
      }
    }
    throw EdgesChanged();
  }

  [[noreturn, gnu::cold, gnu::noinline]] void throw_unsorted(int64_t edge) const {
    throw std::invalid_argument("edge_index is marked as sorted, but is out of order at edge " +
                                std::to_string(edge));
  }

  // Turns the counts of rows [first, last), kept in rowptr[row + 1], into their first edges.
  // Advancing each past its row's edges then leaves the finished rowptr.
  void counts_to_cursors(int64_t first, int64_t last, int64_t edge) {
    int64_t mark = ceil_div(edge, Csr::kMarkSpacing);
    for (int64_t row = first; row < last; ++row) {
      const int64_t count = csr_.rowptr[row + 1];
      csr_.rowptr[row + 1] = int32_t(edge);
      edge += count;
      for (; mark * Csr::kMarkSpacing < edge; ++mark) csr_.marks[mark] = int32_t(row);
    }
  }

  void sort_directly() {
    int32_t* cursors = csr_.rowptr + 1;
    std::fill_n(cursors, csr_.num_rows, 0);
    const auto counted = make_buffer<int32_t>(csr_.num_edges);
    int32_t* rows = counted.get();
    for (int64_t edge = 0; edge < csr_.num_edges; ++edge) ++cursors[rows[edge] = read_row(edge)];
    counts_to_cursors(0, csr_.num_rows, 0);
    for (int64_t edge = 0; edge < csr_.num_edges; ++edge) {
      // Stores wait in order, so on Intel cores their misses would not overlap without this.
      const int64_t later = std::min(edge + kPrefetchEdges, csr_.num_edges - 1);
      __builtin_prefetch(csr_.col + cursors[rows[later]], 1);
      place(edge, cursors[rows[edge]]++);
    }
  }

  void place(int64_t edge, int64_t slot) {
    csr_.col[slot] = read_col(edge);
    if (csr_.ids) csr_.ids[slot] = int32_t(edge);
  }

  // Leaves in cursors_[slice, bucket] where that slice's edges of that bucket go, and in ends_
  // where they stop.
  void count_buckets() {
    cursors_.resize(slices_ * buckets_);
    for_each_slice([this](int64_t slice, int64_t begin, int64_t end) {
      std::vector<int32_t> counts(buckets_);
      const int shift = shift_;
      for (int64_t edge = begin; edge < end; ++edge) ++counts[read_row(edge) >> shift];
      std::copy(counts.begin(), counts.end(), &cursors_[slice * buckets_]);
    });
    ends_.resize(cursors_.size());
    int32_t edge = 0;
    for (int64_t bucket = 0; bucket < buckets_; ++bucket) {
      for (int64_t slice = 0; slice < slices_; ++slice) {
        edge += std::exchange(cursors_[slice * buckets_ + bucket], edge);
        ends_[slice * buckets_ + bucket] = edge;
      }
    }
  }

  // The edges wait in the output arrays; only their rows within the bucket need more memory.
  void deal_into_buckets() {
    local_rows_ = make_buffer<uint16_t>(csr_.num_edges);
    for_each_slice([this](int64_t slice, int64_t begin, int64_t end) {
      std::vector<int32_t> cursors(&cursors_[slice * buckets_],
                                   &cursors_[slice * buckets_] + buckets_);
      const int shift = shift_;
      const int32_t* ends = &ends_[slice * buckets_];
      for (int64_t edge = begin; edge < end; ++edge) {
        const int64_t row = read_row(edge), slot = cursors[row >> shift];
        if (slot == ends[row >> shift]) throw EdgesChanged();  // if none overflows, all fill up
        ++cursors[row >> shift];
        local_rows_.get()[slot] = uint16_t(row & ((1 << shift) - 1));
        place(edge, slot);
      }
    });
  }

  void sort_bucket(int64_t bucket) {
    const int64_t first = bucket << shift_;
    const int64_t last = std::min((bucket + 1) << shift_, csr_.num_rows);
    const int64_t begin = cursors_[bucket];
    const int64_t count = (bucket + 1 < buckets_ ? cursors_[bucket + 1] : csr_.num_edges) - begin;
    const uint16_t* rows = local_rows_.get() + begin;

    int32_t* cursors = csr_.rowptr + first + 1;
    std::fill_n(cursors, last - first, 0);
    if (count > 0 && std::equal(rows + 1, rows + count, rows)) {  // a lone hub is sorted already
      cursors[rows[0]] = int32_t(count);
      counts_to_cursors(first, last, begin);
      std::fill(cursors + rows[0], cursors + (last - first), int32_t(begin + count));
      return;
    }
    for (int64_t k = 0; k < count; ++k) ++cursors[rows[k]];
    counts_to_cursors(first, last, begin);

    const auto waiting = make_buffer<int32_t>(count);
    const auto scatter = [&](int32_t* values, int32_t* next) {
      std::copy_n(values + begin, count, waiting.get());
      for (int64_t k = 0; k < count; ++k) values[next[rows[k]]++] = waiting.get()[k];
    };
    if (csr_.ids) scatter(csr_.ids, std::vector<int32_t>(cursors, cursors + (last - first)).data());
    scatter(csr_.col, cursors);
  }

  const EdgeList<Index> edges_;
  const Csr csr_;
  const Parallel parallel_;
  const int64_t slices_;
  int shift_ = 0;
  int64_t buckets_ = 0;
  std::vector<int32_t> cursors_, ends_;
  Buffer<uint16_t> local_rows_;
};

}  // namespace fused_ops::cpu
