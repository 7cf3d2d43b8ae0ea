// Copies a batch into the padded buffers of a recording, and writes its sizes, in one launch.

#include "gpu/plans.h"

namespace fused_ops {
namespace {

using Tensors = std::vector<Tensor>;

void require_fit(const Tensor& buffer, const Tensor& source) {
  require(buffer.is_contiguous(), "buffers must be contiguous");
  require(buffer.scalar_type() == source.scalar_type() && buffer.dim() == source.dim(),
          "each source must have its buffer's dtype and number of dimensions");
  for (int64_t axis = 0; axis < buffer.dim(); ++axis) {
    require(source.size(axis) <= buffer.size(axis), "a source of shape ", source.sizes(),
            " does not fit a buffer of shape ", buffer.sizes());
  }
}

// Describes the copy as evenly spaced runs of bytes, if the layouts allow that.
std::optional<gpu::Runs> as_runs(const Call& call, const Tensor& buffer, const Tensor& source) {
  const Sizes sizes = source.sizes(), padded = buffer.sizes();
  size_t last = 0;  // the runs begin at the last axis that is padded
  for (size_t axis = 1; axis < sizes.size(); ++axis) {
    if (sizes[axis] != padded[axis]) last = axis;
  }
  const bool is_even = last < 2 || sizes.slice(1, last - 1).equals(padded.slice(1, last - 1));
  if (!is_even || !source.is_contiguous()) return std::nullopt;
  const int64_t width = source.element_size();
  return gpu::Runs{call.writable(buffer, "buffers"), call.elements(source, "sources"),
                   source.numel() * width, product(sizes.slice(last)) * width,
                   product(padded.slice(last)) * width};
}

void copy_into_padded(const Tensors& buffers, const Tensors& sources, const Tensors& counts,
                      const std::vector<int64_t>& values) {
  require(buffers.size() == sources.size() && counts.size() == values.size(),
          "there must be a source for each buffer, and a value for each count");
  Call call(buffers.empty() ? counts.at(0) : buffers[0], "the first buffer");
  std::vector<gpu::Runs> copies;
  for (size_t at = 0; at < buffers.size(); ++at) {
    const Tensor &buffer = buffers[at], &source = sources[at];
    require_fit(buffer, source);
    if (source.numel() == 0) continue;
    if (const auto runs = as_runs(call, buffer, source); runs && call.gpu()) {
      copies.push_back(*runs);
    } else {
      Tensor live = restride(buffer, source.sizes(), buffer.strides());
      torch::stable::copy_(live, source);
    }
  }
  std::vector<gpu::Count> numbers;
  for (size_t at = 0; at < counts.size(); ++at) {
    require(counts[at].scalar_type() == ScalarType::Long && counts[at].numel() == 1,
            "each count must be one int64");
    numbers.push_back({static_cast<int64_t*>(call.writable(counts[at], "counts")), values[at]});
  }
  if (call.gpu()) return gpu::copy_into_padded(call, copies, numbers);
  for (const gpu::Count& count : numbers) *count.place = count.value;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "copy_into_padded(Tensor(a!)[] buffers, Tensor[] sources, Tensor(b!)[] counts, "
      "int[] values) -> ()");
}

FUSED_OPS_ENTRIES(m) { m.impl("copy_into_padded", TORCH_BOX(&copy_into_padded)); }

}  // namespace fused_ops
