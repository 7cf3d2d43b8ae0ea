#include <cstring>
#include <utility>

#include "gpu/plans.h"
#include "parallel.h"
#include "pinned.h"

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

// A checked copy, which no other thread can rewrite.
std::vector<Segment> read_segments(const gpu::Segments& job) {
  const Indices start_of{job.starts.data, true}, offset_of{job.offsets.data, true};
  const int64_t count = job.count, length = job.length;
  std::vector<Segment> segments(count);
  int64_t end = job.size;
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

auto adder_for(Dtype dtype) {
  if (dtype == Dtype::Int64) return copy_adding<uint64_t>;
  if (dtype == Dtype::Int32) return copy_adding<uint32_t>;
  return dtype == Dtype::Int16 ? copy_adding<uint16_t> : copy_adding<uint8_t>;
}

void gather_on_cpu(const gpu::Segments& job) {
  const std::vector<Segment> segments = read_segments(job);
  const int64_t length = job.length, size = job.size, inner = job.inner;
  const int64_t row_bytes = inner * size_of(job.source.dtype);
  if (job.planes == 0 || size == 0 || inner == 0) return;
  const char* from = job.source.row<char>(0);
  char* to = job.out.row<char>(0);
  const auto add = adder_for(job.source.dtype);

  const int64_t cost = ceil_div(row_bytes, kBytesPerWork);
  for_each_batch_range(job.planes, size, cost, [&](int64_t plane, int64_t at, int64_t end) {
    auto segment = std::partition_point(segments.begin(), segments.end(),
                                        [&](const Segment& each) { return each.end <= at; });
    const auto head = [&](const Segment& each) {
      return from + (plane * length + each.start) * row_bytes;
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
      if (job.increments) {
        const Matrix own = job.increments.from(segment - segments.begin(), plane * inner);
        add(target, first, rows, inner, own.row<int64_t>(0), own.col_stride);
      } else {
        std::memcpy(target, first, rows * row_bytes);
      }
      at += rows;
    }
  });
}

// As [segments, elements of a slice]. One number for each segment has no stride between columns.
Matrix view_increments(const Call& call, const Tensor& increments, const Tensor& source,
                       int64_t count, int64_t slice) {
  const Sizes sizes = increments.sizes();
  require(increments.scalar_type() == ScalarType::Long &&
              (sizes.equals({count}) || sizes.equals({count, slice})),
          "increments must be int64, with a number or a slice of source for each segment");
  const auto dtype = to_dtype(source.scalar_type());
  require(dtype && !is_float(*dtype) && source.scalar_type() != ScalarType::Bool,
          "source must hold integers to take increments");
  return {call.elements(increments, "increments"), Dtype::Int64, increments.stride(0),
          sizes.size() == 2 ? increments.stride(1) : 0};
}

// A GPU also reads its source from pinned memory.
Tensor gather_segments(const Tensor& source, int64_t dim, const Tensor& starts,
                       const Tensor& offsets, const OptionalTensor& increments, int64_t size) {
  Call call(starts, "starts");
  const Sizes sizes = source.sizes();
  require(in_range(dim, sizes.size()), "dim must be in [0, source.dim())");
  require(starts.scalar_type() == ScalarType::Long && offsets.scalar_type() == ScalarType::Long &&
              starts.dim() == 1 && offsets.sizes().equals(starts.sizes()),
          "starts and offsets must be int64 vectors of one length");
  gpu::Segments job{};
  job.count = starts.numel();
  require(size == 0 || (size > 0 && job.count > 0), "offsets must rise from 0 to at most size");
  job.starts = {call.elements(call.hold(call.contiguous(starts)), "starts"), Dtype::Int64};
  job.offsets = {call.elements(call.hold(call.contiguous(offsets)), "offsets"), Dtype::Int64};
  job.planes = product(sizes.slice(0, dim));
  job.length = sizes[dim];
  job.size = size;
  job.inner = product(sizes.slice(dim + 1));
  if (increments) {
    job.increments = view_increments(call, *increments, source, job.count, job.planes * job.inner);
  }

  // Elements are copied as integers of their size, or as several of the largest.
  const int64_t bytes = source.element_size();
  const Dtype dtype = bytes >= 8   ? Dtype::Int64
                      : bytes == 4 ? Dtype::Int32
                      : bytes == 2 ? Dtype::Int16
                                   : Dtype::UInt8;
  job.inner *= bytes / size_of(dtype);
  const bool from_host = starts.is_cuda() && source.is_cpu() && source.numel() > 0;
  if (from_host) {
    job.source = {pinned_elements(source), dtype};
  } else {
    const Tensor& present = source.numel() ? source : starts;  // an empty one may be anywhere
    job.source = {call.elements(call.hold(call.contiguous(present)), "source"), dtype};
  }

  Shape shape(sizes.begin(), sizes.end());
  shape[dim] = size;
  Tensor out = call.allocate(shape, source.scalar_type());
  job.out = {out.data_ptr(), dtype};
  if (!call.gpu()) {
    gather_on_cpu(job);
  } else if (out.numel() > 0) {
    gpu::gather_segments(call, job);
    if (from_host) keep_until_read(source, out);
  }
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "gather_segments(Tensor source, int dim, Tensor starts, Tensor offsets, "
      "Tensor? increments, SymInt size) -> Tensor");
}

FUSED_OPS_ENTRIES(m) { m.impl("gather_segments", TORCH_BOX(&gather_segments)); }

}  // namespace fused_ops
