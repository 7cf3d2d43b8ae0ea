// From torch's tensors to the views that loops and plans take, with the checks that make them safe.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <memory>

#include "checks.h"
#include "gpu/gpu.h"

// Opens a block that gives operators their entries, which serve the CPU and CUDA alike.
#define FUSED_OPS_ENTRIES(m)                                        \
  static void add_entries(torch::stable::detail::StableLibrary&);   \
  STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) { add_entries(m); }  \
  STABLE_TORCH_LIBRARY_IMPL(fused_ops, CUDA, m) { add_entries(m); } \
  static void add_entries(torch::stable::detail::StableLibrary& m)

namespace fused_ops {

// What an operator takes a `str` as. Torch's own unboxing of a std::string leaks a copy of it.
struct Text : std::string {};

// One call of an operator: its device, and the temporaries that last until it returns.
class Call {
 public:
  // It runs where `first` is.
  Call(const Tensor& first, const char* name);
  Call(const Call&) = delete;

  // Null if the CPU's loops are to run.
  gpu::Gpu* gpu() const { return gpu_; }

  // The first element of an input on this device, which stays shared if it is copy-on-write.
  void* elements(const Tensor& tensor, const char* name) const;
  // The same for a tensor that the call writes.
  void* writable(const Tensor& tensor, const char* name) const;

  // `count` node indices, with any stride.
  Indices indices(const Tensor& index, const char* name, int64_t count) const;
  // `width` floats as a matrix of one row.
  Matrix vector(const OptionalTensor& vector, const char* name, int64_t width) const;
  // How many rows are not padding: one integer, which only its own device can read.
  Matrix live_rows(const OptionalTensor& count) const;

  // An uninitialised contiguous tensor.
  Tensor allocate(Sizes shape, ScalarType type) const;
  // Uninitialised [batches, rows, cols], where the batches of a row lie side by side.
  Matrix scratch(Dtype dtype, int64_t rows, int64_t cols = 1, int64_t batches = 1);
  const Tensor& hold(Tensor tensor) { return held_.emplace_back(std::move(tensor)); }

  // Torch's own operators. Each returns its argument if there is nothing to do.
  Tensor cast(const Tensor& tensor, ScalarType type) const;
  Tensor contiguous(const Tensor& tensor) const;
  // The values of a vector in order, and where they came from. Equal ones keep their order.
  std::pair<Tensor, Tensor> sort(const Tensor& keys) const;

  // Runs a call of torch that can fail only for want of memory: the stable ABI drops the cause.
  template <class F>
  auto allocating(int64_t count, const F& f) const {
    try {
      return f();
    } catch (const std::runtime_error&) {
      throw_out_of_memory(count);
    }
  }

 private:
  [[noreturn]] void throw_out_of_memory(int64_t count) const;

  const char* first_;
  int32_t device_type_, device_index_;
  gpu::Gpu* gpu_;
  std::vector<Tensor> held_;
};

// Runs one of torch's operators that returns tensors, and has no wrapper in the stable ABI.
template <size_t Results = 1, class... Arguments>
auto call_torch(const char* name, const char* overload, const Arguments&... arguments) {
  using torch::stable::detail::to;
  StableIValue stack[] = {torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, overload, stack, TORCH_ABI_VERSION));
  if constexpr (Results == 1) {
    return to<Tensor>(stack[0]);
  } else {
    return std::pair(to<Tensor>(stack[0]), to<Tensor>(stack[1]));
  }
}

// Another view of a tensor's storage, which begins `skipped` elements after it.
Tensor restride(const Tensor& tensor, Sizes sizes, Sizes strides, int64_t skipped = 0);

// On the CPU: the value of Call::live_rows, which must be in [0, rows].
int64_t read_live_rows(const Matrix& live_rows, int64_t rows);

// Views an operator's floating operands, which share leading dimensions, as [batch, rows, cols].
class Operands {
 public:
  enum Columns {
    kAnyStride,
    kContiguousOnCpu,  // the loops need that, and a GPU reads the operand only once
    kContiguous,       // for what is gathered many times: one copy costs less than strided reads
  };

  Operands(Call& call, Shape leading) : call_(call), leading_(std::move(leading)) {}
  // With the leading dimensions of `features`, which must be floats of shape [..., N, F].
  Operands(Call& call, const Tensor& features, const char* name);

  Call& call() const { return call_; }
  int64_t batches() const { return product(leading_); }

  // `tensor` is [*leading, rows, cols], or [rows, cols] to serve every batch.
  Matrix view(const OptionalTensor& tensor, const char* name, int64_t rows, int64_t cols,
              Columns columns = kAnyStride);
  // `tensor` is [*leading, rows] or [rows], and is seen as one column.
  Matrix column(const OptionalTensor& tensor, const char* name, int64_t rows);

 private:
  // Checks the operand's dtype and shape, and leaves it at most one leading dimension.
  Tensor flatten(const Tensor& tensor, const char* name, Sizes trailing) const;

  Call& call_;
  Shape leading_;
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
