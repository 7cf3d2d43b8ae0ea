// The two terms that each node gives to GAT's scores, and their gradients.
#pragma once

#include "row_dot.h"

namespace fused_ops::cpu {
namespace {

template <class A>
void dot_heads(const HeadTerms& job, int64_t begin, int64_t end) {
  const int64_t width = job.width, columns = job.heads * width;
  const RowStream<A> x(job.x, columns), src(job.att[0], columns), dst(job.att[1], columns);
  const A* atts[] = {src.read(0), dst.read(0)};
  for (int64_t row = begin; row < end; ++row) {
    const A* features = x.read(row);
    for (int side = 0; side < 2; ++side) {
      for (int64_t head = 0; head < job.heads; ++head) {
        const A *left = features + head * width, *right = atts[side] + head * width;
        job.terms[side].row<A>(row)[head] =
            sum_row<A>(width, [=](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
              return load<A, lanes>(left + c) * load<A, lanes>(right + c);
            });
      }
    }
  }
}

template <class A>
void spread_terms(const HeadTerms& job, int64_t first_chunk, int64_t end_chunk) {
  const int64_t width = job.width, columns = job.heads * width;
  const RowStream<A> x(job.x, columns), src(job.att[0], columns), dst(job.att[1], columns);
  const A *att_src = src.read(0), *att_dst = dst.read(0);
  const auto buffer = make_buffer<A>(columns);
  A* const grad_x = buffer.get();
  const int64_t end = std::min(end_chunk * HeadTerms::kChunk, job.rows);
  for (int64_t row = first_chunk * HeadTerms::kChunk; row < end; ++row) {
    const A* features = x.read(row);
    A* const shares = job.shares.row<A>(row / HeadTerms::kChunk * 2);
    for (int64_t head = 0, start = 0; head < job.heads; ++head, start += width) {
      const A grads[] = {job.terms[0].row<A>(row)[head], job.terms[1].row<A>(row)[head]};
      for_each_vector<A>(width, [=](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
        c += start;
        store<A, lanes>(grad_x + c, grads[0] * load<A, lanes>(att_src + c) +
                                        grads[1] * load<A, lanes>(att_dst + c));
      });
      for (int side = 0; side < 2; ++side) {
        accumulate<A>(shares + side * columns + start, width, row % HeadTerms::kChunk == 0,
                      [=](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
                        return grads[side] * load<A, lanes>(features + start + c);
                      });
      }
    }
    write_row(grad_x, columns, job.grad_x.from(row));
  }
}

void head_terms(const HeadTerms& job, int64_t begin, int64_t end) {
  with_accumulator(job.accumulator, [&](auto zero) { dot_heads<decltype(zero)>(job, begin, end); });
}

void head_terms_backward(const HeadTerms& job, int64_t first_chunk, int64_t end_chunk) {
  with_accumulator(job.accumulator,
                   [&](auto zero) { spread_terms<decltype(zero)>(job, first_chunk, end_chunk); });
}

}  // namespace
}  // namespace fused_ops::cpu
