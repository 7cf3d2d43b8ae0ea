// From torch's tensors to the loops' views, with the checks that make the views safe to use.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace fused_ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::vector<int64_t>;

// What an operator takes a `str` as. Torch's own unboxing of a std::string leaks a copy of it.
struct Text : std::string {};

// The loops for the best instruction set that the CPU has and the environment allows.
const cpu::Kernels& kernels();
const cpu::LayerKernels& layer_kernels(cpu::Dtype dtype);

// Throws what Python sees as a ValueError.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) return;
  std::string text;
  (text.append(message), ...);
  throw std::invalid_argument(text);
}

void require_within_limits(int64_t count, const char* what);

std::optional<cpu::Dtype> to_dtype(ScalarType type);
cpu::Dtype float_dtype(ScalarType type, const char* name);
// The inner operators take a dtype by name: AOTInductor in torch 2.11 garbles a ScalarType.
ScalarType parse_float_type(const std::string& name);

// The first element of an input, which stays shared if it is copy-on-write.
void* elements(const Tensor& tensor, const char* name);

Tensor cast(const Tensor& tensor, ScalarType type);
// An uninitialised contiguous CPU tensor.
Tensor allocate(const Shape& shape, ScalarType type);

// The dimensions of `tensor` before its last `trailing`, and after them those of `last`.
Shape leading_shape(const Tensor& tensor, int64_t trailing, const Shape& last = {});
int64_t product(const Shape& shape);

// A view of any one-dimensional integer tensor of `count` node indices.
cpu::Indices view_indices(const OptionalTensor& index, int64_t count, const char* name);

// Views an operator's floating operands, which share leading dimensions, as [batch, rows, cols].
// Keeps alive the copies that some layouts need.
class Operands {
 public:
  enum Columns { kAnyStride, kContiguous };

  explicit Operands(Shape leading) : leading_(std::move(leading)) {}

  int64_t batches() const { return product(leading_); }

  // `tensor` is [*leading, rows, cols], or [rows, cols] to serve every batch.
  cpu::Matrix view(const OptionalTensor& tensor, const char* name, int64_t rows, int64_t cols,
                   Columns columns = kAnyStride);

 private:
  Shape leading_;
  std::vector<Tensor> held_;
};

}  // namespace fused_ops

template <>
struct torch::stable::detail::ToImpl<fused_ops::Text> {
  static fused_ops::Text call(StableIValue value, uint64_t /*version*/, bool /*is_internal*/) {
    const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle(
        torch::stable::detail::to<StringHandle>(value), torch_delete_string);
    const char* data = nullptr;
    size_t length = 0;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle.get(), &data));
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle.get(), &length));
    return {std::string(data, length)};
  }
};
