// Sums of table rows, and their gradient: sums of the rows that share a code.
#pragma once

#include "col_sum.h"

namespace fused_ops::cpu {
namespace {

[[noreturn, gnu::cold, gnu::noinline]] void throw_bad_code(int64_t row, size_t table, int64_t code,
                                                           int64_t size) {
  const std::string column = std::to_string(table);
  throw std::out_of_range("codes[" + std::to_string(row) + ", " + column + "] is " +
                          std::to_string(code) + ", outside the range [0, " + std::to_string(size) +
                          ") of tables[" + column + "]");
}

FUSED_OPS_INLINE int64_t checked_code(const Lookup& job, int64_t row, size_t table) {
  const int64_t code = job.tables[table].codes[row], size = job.tables[table].size;
  if (!in_range(code, size)) throw_bad_code(row, table, code, size);
  return code;
}

// Covers [0, width) exactly once with f(Constant<vectors>, Constant<lanes>, col). A run of vectors
// stays in registers, and shares one loop over the tables.
template <class A, class F>
FUSED_OPS_INLINE void for_each_run(int64_t width, const F& f) {
  constexpr int kVectors = 4;
  int64_t col = 0;
  for (; col + kVectors * kLanes<A> <= width; col += kVectors * kLanes<A>) {
    f(Constant<kVectors>{}, Constant<kLanes<A>>{}, col);
  }
  for_each_vector<A>(
      width, [&](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA { f(Constant<1>{}, lanes, c); },
      col);
}

template <class A, class T>
void add_table_rows(const Lookup& job, Tile tile) {
  const size_t count = job.tables.size();
  const auto buffer = make_buffer<const T*>(count);
  const T** sources = buffer.get();
  for (int64_t row = tile.begin; row < tile.end; ++row) {
    for (size_t table = 0; table < count; ++table) {
      sources[table] = job.tables[table].rows.row<T>(checked_code(job, row, table)) + tile.col;
    }
    T* out = job.features.row<T>(row) + tile.col;
    const auto add = [=](auto vectors, auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
      Vec<A, lanes> sums[vectors];
      for (int v = 0; v < vectors; ++v) sums[v] = load<A, lanes>(sources[0] + c + v * lanes);
      for (size_t table = 1; table < count; ++table) {
        for (int v = 0; v < vectors; ++v) sums[v] += load<A, lanes>(sources[table] + c + v * lanes);
      }
      FUSED_OPS_UNROLL
      for (int v = 0; v < decltype(vectors)::value; ++v) {
        store<A, lanes>(out + c + v * lanes, sums[v]);
      }
    };
    for_each_run<A>(tile.width, add);
  }
}

void lookup(const Lookup& job, Tile tile) {
  with_float(job.features.dtype, [&](auto zero, auto element) {
    add_table_rows<decltype(zero), decltype(element)>(job, tile);
  });
}

// A sum for each of many keys. A key's memory is first touched when it gets a term, and only one
// with a block of terms gets a float64 total: a large table costs little beyond its gradient.
template <class A>
class KeyedSums {
 public:
  KeyedSums(int64_t keys, int64_t width)
      : width_(width),
        stride_(round_up(width, 64 / sizeof(A))),
        sums_(make_buffer<A>(keys * stride_)),
        terms_(keys),
        totals_(keys) {}

  // The sum to which the caller will add one term.
  FUSED_OPS_INLINE A* next(int64_t key) {
    A* sum = sums_.get() + key * stride_;
    if (terms_[key] == kBlockRows) fold(key);
    if (terms_[key]++ == 0) std::fill_n(sum, width_, A{});
    return sum;
  }

  void write(int64_t key, const Matrix& to) {
    if (totals_[key]) {
      fold(key);
      write_row(totals_[key].get(), width_, to);
    } else if (terms_[key]) {
      write_row(sums_.get() + key * stride_, width_, to);
    } else {
      std::memset(to.data, 0, width_ * size_of(to.dtype));
    }
  }

 private:
  [[gnu::noinline]] void fold(int64_t key) {
    if (!totals_[key]) std::fill_n((totals_[key] = make_buffer<double>(width_)).get(), width_, 0.0);
    const A* sum = sums_.get() + key * stride_;
    double* total = totals_[key].get();
    for (int64_t c = 0; c < width_; ++c) total[c] += sum[c];
    terms_[key] = 0;
  }

  const int64_t width_, stride_;
  const Buffer<A> sums_;
  std::vector<int32_t> terms_;  // since the last fold
  std::vector<Buffer<double>> totals_;
};

template <class A, class T>
void add_by_code(const Lookup& job, Tile tile, Matrix out) {
  constexpr int64_t kPrefetchRows = 4;
  const size_t count = job.tables.size();
  int64_t keys = 0;
  for (const Lookup::Table& table : job.tables) keys += table.size;
  KeyedSums<A> sums(keys, tile.width);
  const auto buffer = make_buffer<A*>(count);
  A** targets = buffer.get();
  const Matrix grads = job.features.from(0, tile.col);
  for (int64_t row = tile.begin; row < tile.end; ++row) {
    for (size_t table = 0, first = 0; table < count; first += job.tables[table++].size) {
      targets[table] = sums.next(first + checked_code(job, row, table));
    }
    const T* grad = grads.row<T>(row);
    const auto add = [=](auto vectors, auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
      Vec<A, lanes> terms[vectors];
      for (int v = 0; v < vectors; ++v) terms[v] = load<A, lanes>(grad + c + v * lanes);
      prefetch_columns(grads, row + kPrefetchRows, c, vectors * lanes, sizeof(T));
      for (size_t table = 0; table < count; ++table) {
        A* sum = targets[table] + c;
        FUSED_OPS_UNROLL
        for (int v = 0; v < decltype(vectors)::value; ++v) {
          store<A, lanes>(sum + v * lanes, load<A, lanes>(sum + v * lanes) + terms[v]);
        }
      }
    };
    for_each_run<A>(tile.width, add);
  }
  for (int64_t key = 0; key < keys; ++key) sums.write(key, out.from(key));
}

void sum_by_code(const Lookup& job, Tile tile, Matrix out) {
  with_float(job.features.dtype, [&](auto zero, auto element) {
    add_by_code<decltype(zero), decltype(element)>(job, tile, out);
  });
}

}  // namespace
}  // namespace fused_ops::cpu
