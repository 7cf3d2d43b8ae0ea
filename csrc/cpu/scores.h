// Attention's scores for each edge and head, and the gradients of the leaky ones.
#pragma once

#include "row_dot.h"

namespace fused_ops::cpu {
namespace {

// Reads the operands of a score a row at a time, with the heads end to end as accumulators.
template <class A>
class HeadRows {
 public:
  HeadRows(const Matrix& from, const Scoring& job)
      : from_(from), heads_(job.heads), width_(job.width) {
    const bool in_place = from.dtype == kDtype<A> && is_dense();
    if (from && !in_place) staging_ = make_buffer<A>(heads_ * width_);
  }

  FUSED_OPS_INLINE const A* read(int64_t row) const {
    if (!staging_) return from_ ? from_.row<A>(row) : nullptr;
    const int64_t parts = is_dense() ? 1 : heads_, length = is_dense() ? heads_ * width_ : width_;
    for (int64_t part = 0; part < parts; ++part) {
      read_row(from_.batch(part).from(row), length, staging_.get() + part * length);
    }
    return staging_.get();
  }

  FUSED_OPS_INLINE void prefetch(int64_t row) const {
    const int64_t length = std::min<int64_t>(is_dense() ? heads_ * width_ : width_, 256);
    if (from_) prefetch_columns(from_, row, 0, length, size_of(from_.dtype));
  }

 private:
  FUSED_OPS_INLINE bool is_dense() const { return heads_ == 1 || from_.batch_stride == width_; }

  const Matrix from_;
  const int64_t heads_, width_;
  Buffer<A> staging_;
};

template <class A>
struct ScoreRows {
  explicit ScoreRows(const Scoring& job)
      : csr(job.csr),
        own(job.own, job),
        other(job.other, job),
        attr(job.attr, job),
        att(job.att, job) {}

  // Asks for the rows of an edge that comes a little later, and for its place in `per_edge`.
  FUSED_OPS_INLINE void prefetch_after(int64_t at, const Matrix& per_edge) const {
    constexpr int64_t kAhead = 8;
    const int64_t later = std::min(at + kAhead, csr.num_edges - 1);
    other.prefetch(csr.col[later]);
    attr.prefetch(csr.ids[later]);
    prefetch_columns(per_edge, csr.ids[later], 0, 1, sizeof(A));
  }

  const Csr csr;
  const HeadRows<A> own, other, attr, att;
};

// own + other + attr, in the order in which PyG adds them.
template <class A, int N>
FUSED_OPS_INLINE Vec<A, N> before_leak(const A* own, const A* other, const A* attr, int64_t c) {
  const Vec<A, N> sum = load<A, N>(own + c) + load<A, N>(other + c);
  return attr ? sum + load<A, N>(attr + c) : sum;
}

// `value`, or where z is not positive `value * slope`.
template <class V, class A>
FUSED_OPS_INLINE V leaked(V value, V z, A slope) {
  return z > 0 ? value : value * slope;
}

template <class A>
void score_edges(const Scores& job, int64_t begin, int64_t end) {
  const ScoreRows<A> rows(job);
  const Csr& csr = rows.csr;
  const int64_t heads = job.heads, width = job.width;
  const A slope = job.slope, factor = job.factor, *att = rows.att.read(0), *own = nullptr;
  Run run{int64_t{csr.marks[begin / Csr::kMarkSpacing]} - 1, 0, 0};  // the row before the first
  for (int64_t at = begin; at < end; ++at) {
    if (at >= run.end) {
      while (at >= run.end) {
        if (!in_range(run.row + 1, csr.num_rows)) throw_damaged_csr();
        run = csr.run(run.row + 1);
      }
      own = rows.own.read(run.row);
    }
    rows.prefetch_after(at, job.out);
    const int64_t edge = csr.id(at);
    const A *other = rows.other.read(csr.column(at)), *attr = rows.attr.read(edge);
    A* out = job.out.row<A>(edge);
    const auto leaky = [=](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
      const auto z = before_leak<A, lanes>(own, other, attr, c);
      return leaked(z, z, slope);
    };
    const auto sum_heads = [=](const auto& term) FUSED_OPS_INLINE_LAMBDA {
      for (int64_t head = 0; head < heads; ++head) {
        out[head] = factor * sum_row<A>(width, [=](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
                      return term(lanes, head * width + c);
                    });
      }
    };
    if (!job.is_leaky) {
      sum_heads([=](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
        return load<A, lanes>(own + c) * form_message<A, lanes>(other, attr, false, A{1}, c);
      });
    } else if (att) {
      sum_heads([=](auto lanes, int64_t c)
                    FUSED_OPS_INLINE_LAMBDA { return load<A, lanes>(att + c) * leaky(lanes, c); });
    } else {
      for_each_vector<A>(heads, [=](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
        store<A, lanes>(out + c, leaky(lanes, c));
      });
    }
  }
}

void scores(const Scores& job, int64_t begin, int64_t end) {
  with_accumulator(job.accumulator,
                   [&](auto zero) { score_edges<decltype(zero)>(job, begin, end); });
}

// A run's edges are added in blocks of this many, and the blocks in float64.
constexpr int64_t kLeakyBlock = 128;

template <class A>
void sum_leaky_grads(const LeakyGrads& job, const Run* runs, int64_t count, double* partials) {
  const ScoreRows<A> rows(job);
  const int64_t heads = job.heads, width = job.width, columns = heads * width;
  const A slope = job.slope, *att = rows.att.read(0);
  // The row of grad_own and then that of att_terms; and one edge's part of the first.
  const auto sums_buffer = make_buffer<A>(3 * columns);
  const auto totals_buffer = make_buffer<double>(2 * columns);
  A *const sums = sums_buffer.get(), *const of_edge = sums + 2 * columns;
  double* const totals = partials ? partials : totals_buffer.get();
  const bool with_att = bool(job.att_terms), with_attr = bool(job.grad_attr);

  const auto add_edge = [&](const A* own, int64_t at) FUSED_OPS_INLINE_LAMBDA {
    rows.prefetch_after(at, job.grad);
    const int64_t edge = rows.csr.id(at);
    const A *other = rows.other.read(rows.csr.column(at)), *attr = rows.attr.read(edge);
    const A* grad = job.grad.row<A>(edge);
    const auto add = [=](auto lanes, int64_t c, auto g) FUSED_OPS_INLINE_LAMBDA {
      const auto z = before_leak<A, lanes>(own, other, attr, c);
      const auto term = leaked(att ? g * load<A, lanes>(att + c) : g, z, slope);
      store<A, lanes>(sums + c, load<A, lanes>(sums + c) + term);
      if (with_attr) store<A, lanes>(of_edge + c, term);
      if (A* sum = sums + columns + c; with_att) {
        store<A, lanes>(sum, load<A, lanes>(sum) + g * leaked(z, z, slope));
      }
    };
    if (width == 1) {
      for_each_vector<A>(heads, [=](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
        add(lanes, c, load<A, lanes>(grad + c));
      });
    } else {
      for (int64_t head = 0; head < heads; ++head) {
        for_each_vector<A>(width,
                           [=, g = grad[head]](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
                             add(lanes, head * width + c, splat<A, lanes>(g));
                           });
      }
    }
    if (with_attr) write_row(of_edge, columns, job.grad_attr.from(edge));
  };

  for (const Run* run = runs; run < runs + count; ++run) {
    const A* own = rows.own.read(run->row);
    for (int64_t c = 0; c < 2 * columns; ++c) totals[c] = 0;
    for (int64_t block = run->begin; block < run->end; block += kLeakyBlock) {
      for (int64_t c = 0; c < 2 * columns; ++c) sums[c] = 0;
      const int64_t end = std::min(block + kLeakyBlock, run->end);
      for (int64_t at = block; at < end; ++at) add_edge(own, at);
      for (int64_t c = 0; c < 2 * columns; ++c) totals[c] += sums[c];
    }
    if (partials) continue;
    write_row(totals, columns, job.grad_own.from(run->row));
    if (with_att) write_row(totals + columns, columns, job.att_terms.from(run->row));
  }
}

void leaky_grads(const LeakyGrads& job, const Run* runs, int64_t count, double* partials) {
  with_accumulator(job.accumulator,
                   [&](auto zero) { sum_leaky_grads<decltype(zero)>(job, runs, count, partials); });
}

}  // namespace
}  // namespace fused_ops::cpu
