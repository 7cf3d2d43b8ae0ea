// Host memory that a GPU can read by itself.
#pragma once

#include "call.h"

namespace fused_ops {

inline Tensor allocate_pinned(const Call& call, Sizes shape, ScalarType type) {
  const torch::stable::Device host(torch::headeronly::DeviceType::CPU);
  return call.allocating(product(shape), [&] {
    return torch::stable::empty(shape, type, std::nullopt, host, /*pin_memory=*/true);
  });
}

// The first element of a host tensor that a kernel is to read.
inline void* pinned_elements(const Tensor& source) {
  using torch::stable::detail::from;
  StableIValue stack[] = {from(source), from(std::nullopt)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::is_pinned", "", stack, TORCH_ABI_VERSION));
  require(source.is_contiguous() && torch::stable::detail::to<bool>(stack[0]),
          "source must be on the result's device, or contiguous in pinned memory");
  return Call(source, "source").elements(source, "source");
}

// Call this after such a kernel. Before it reuses pinned memory, torch waits only for the streams
// that copied from it.
inline void keep_until_read(const Tensor& source, const Tensor& on_gpu) {
  torch::stable::to(restride(source, {1}, {1}), on_gpu.device(), /*non_blocking=*/true);
}

}  // namespace fused_ops
