#include <cstring>
#include <utility>

#include "parallel.h"
#include "tensors.h"

namespace fused_ops {
namespace {

// Positions [begin, end) of the result come from those of the source that begin at `start`.
struct Segment {
  int64_t start, begin, end;
};

// Copying this many bytes costs about as much as one operation on an element.
constexpr int64_t kBytesPerWork = 8;
// In a large source each segment begins with a miss of the cache and of the TLB. Its head is
// fetched this many segments early, and the hardware then follows the rest.
constexpr int64_t kSegmentsAhead = 4, kHeadBytes = 512, kLineBytes = 64;

Tensor dense(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

// A checked copy, which no other thread can rewrite.
std::vector<Segment> read_segments(const Tensor& starts, const Tensor& offsets, int64_t length,
                                   int64_t size) {
  require(starts.scalar_type() == ScalarType::Long && offsets.scalar_type() == ScalarType::Long &&
              starts.dim() == 1 && offsets.dim() == 1 && starts.numel() == offsets.numel(),
          "starts and offsets must be int64 vectors of one length");
  const int64_t count = starts.numel();
  const cpu::Indices start_of = view_indices(starts, count, "starts");
  const cpu::Indices offset_of = view_indices(offsets, count, "offsets");

  std::vector<Segment> segments(count);
  int64_t end = size;
  for (int64_t i = count - 1; i >= 0; --i) {
    const int64_t start = start_of[i], begin = offset_of[i];
    require(0 <= begin && begin <= end, "offsets must rise from 0 to at most size");
    require(0 <= start && start <= length - (end - begin), "starts puts a segment outside source");
    segments[i] = {start, begin, end};
    end = begin;
  }
  require(end == 0, "offsets must rise from 0 to at most size");
  return segments;
}

// T is unsigned, so that sums wrap as torch's do.
template <class T>
void copy_adding(void* to, const void* from, int64_t rows, int64_t cols, const int64_t* increments,
                 int64_t stride) {
  if (stride == 0) rows *= std::exchange(cols, 1);
  for (int64_t col = 0; col < cols; ++col) {
    const T increment = T(increments[col * stride]);
    for (int64_t at = col; at < rows * cols; at += cols) {
      static_cast<T*>(to)[at] = T(static_cast<const T*>(from)[at] + increment);
    }
  }
}

auto adder_for(ScalarType type) {
  if (type == ScalarType::Long) return copy_adding<uint64_t>;
  if (type == ScalarType::Int) return copy_adding<uint32_t>;
  if (type == ScalarType::Short) return copy_adding<uint16_t>;
  require(type == ScalarType::Char || type == ScalarType::Byte,
          "source must hold integers to take increments");
  return copy_adding<uint8_t>;
}

Tensor gather_segments(const Tensor& source, int64_t dim, const Tensor& starts,
                       const Tensor& offsets, const OptionalTensor& increments, int64_t size) {
  const auto sizes = source.sizes();
  require(cpu::in_range(dim, sizes.size()), "dim must be in [0, source.dim())");
  // The source is seen as [outer, length, inner].
  const int64_t outer = product({sizes.begin(), sizes.begin() + dim}), length = sizes[dim];
  const int64_t inner = product({sizes.begin() + dim + 1, sizes.end()});
  const std::vector<Segment> segments = read_segments(starts, offsets, length, size);

  decltype(adder_for({})) add = nullptr;
  const int64_t* added = nullptr;
  int64_t segment_stride = 0, column_stride = 0;
  if (increments) {
    const int64_t dims = increments->dim();
    require(increments->scalar_type() == ScalarType::Long &&
                (dims == 1 || (dims == 2 && increments->size(1) == outer * inner)) &&
                increments->size(0) == starts.numel(),
            "increments must be int64, with a number or a slice of source for each segment");
    add = adder_for(source.scalar_type());
    added = static_cast<const int64_t*>(elements(*increments, "increments"));
    segment_stride = increments->stride(0);
    column_stride = dims == 2 ? increments->stride(1) : 0;
  }

  Shape shape(sizes.begin(), sizes.end());
  shape[dim] = size;
  Tensor out = allocate(shape, source.scalar_type());
  if (out.numel() == 0) return out;
  const Tensor held = dense(source);
  const char* from = static_cast<const char*>(elements(held, "source"));
  char* to = static_cast<char*>(out.data_ptr());
  const int64_t row_bytes = inner * source.element_size();

  const int64_t cost = cpu::ceil_div(row_bytes, kBytesPerWork);
  for_each_batch_range(outer, size, cost, [&](int64_t plane, int64_t at, int64_t end) {
    auto segment = std::partition_point(segments.begin(), segments.end(),
                                        [&](const Segment& it) { return it.end <= at; });
    const auto head = [&](const Segment& it) {
      return from + (plane * length + it.start) * row_bytes;
    };
    for (; at < end; ++segment) {
      if (segments.end() - segment > kSegmentsAhead) {
        const Segment& later = segment[kSegmentsAhead];
        const int64_t bytes = std::min((later.end - later.begin) * row_bytes, kHeadBytes);
        for (int64_t i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(head(later) + i);
      }
      const int64_t rows = std::min(segment->end, end) - at;
      const char* first = head(*segment) + (at - segment->begin) * row_bytes;
      char* target = to + (plane * size + at) * row_bytes;
      if (add) {
        const int64_t* own = added + (segment - segments.begin()) * segment_stride;
        add(target, first, rows, inner, own + plane * inner * column_stride, column_stride);
      } else {
        std::memcpy(target, first, rows * row_bytes);
      }
      at += rows;
    }
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "gather_segments(Tensor source, int dim, Tensor starts, Tensor offsets, "
      "Tensor? increments, SymInt size) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) {
  m.impl("gather_segments", TORCH_BOX(&gather_segments));
}

}  // namespace fused_ops
