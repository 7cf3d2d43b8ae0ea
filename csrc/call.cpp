#include "call.h"

#include <cstdlib>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fused_ops {
namespace {

// Faulting a large result in 4 KB at a time can take longer than computing it.
void advise_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  static const bool wanted = [] {
    const char* setting = std::getenv("FUSED_OPS_HUGE_PAGES");
    const std::string value = setting && *setting ? setting : "1";
    require(value == "0" || value == "1", "FUSED_OPS_HUGE_PAGES must be 0 or 1, got '", value, "'");
    return value == "1";
  }();
  if (!wanted) return;
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = uintptr_t(tensor.data_ptr());
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (start + tensor.numel() * tensor.element_size()) & -kHugePage;
  if (end > begin + kHugePage) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// The CUDA index, or -1 for the CPU.
int32_t index_of(const Tensor& tensor) { return tensor.is_cuda() ? tensor.get_device_index() : -1; }

std::string device_name(int32_t index) {
  return index < 0 ? "cpu" : "cuda:" + std::to_string(index);
}

// Loops and plans would take a null pointer for an absent operand.
const void* first_element(const Tensor& tensor, const char* name) {
  const void* data = tensor.const_data_ptr();
  const bool freed =
      !data || uintptr_t(data) == uintptr_t(tensor.storage_offset()) * tensor.element_size();
  require(!freed || tensor.numel() == 0, name, " has elements, but its storage has been freed");
  return data;
}

}  // namespace

Call::Call(const Tensor& first, const char* name)
    : first_(name), device_index_(index_of(first)), gpu_(gpu::Gpu::find(device_index_)) {
  device_type_ = device_index_ < 0 ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  constexpr size_t kUsualTemporaries = 8;
  held_.reserve(kUsualTemporaries);
}

void* Call::elements(const Tensor& tensor, const char* name) const {
  if (const int32_t index = index_of(tensor); index != device_index_) {
    refuse(name, " is on ", device_name(index), ", but ", first_, " is on ",
           device_name(device_index_));
  }
  void* data = const_cast<void*>(first_element(tensor, name));
  // A kernel is compiled for the operands that are present, so an empty one needs some address.
  constexpr uintptr_t kNeverRead = 256;
  return data || !gpu_ ? data : reinterpret_cast<void*>(kNeverRead);
}

void* Call::writable(const Tensor& tensor, const char* name) const {
  void* shared = elements(tensor, name);
  return tensor.numel() ? tensor.mutable_data_ptr() : shared;
}

Indices Call::indices(const Tensor& index, const char* name, int64_t count) const {
  const Dtype dtype = index_dtype(index.scalar_type(), name);
  require_shape(index, name, {count});
  return {elements(index, name), dtype == Dtype::Int64, index.stride(0)};
}

Matrix Call::vector(const OptionalTensor& vector, const char* name, int64_t width) const {
  if (!vector) return {};
  const Dtype dtype = float_dtype(vector->scalar_type(), name);
  require_shape(*vector, name, {width});
  return {elements(*vector, name), dtype, 0, vector->stride(0)};
}

Matrix Call::live_rows(const OptionalTensor& count) const {
  if (!count) return {};
  const Dtype dtype = index_dtype(count->scalar_type(), "live_rows");
  require(count->numel() == 1, "live_rows must have one element");
  return {elements(*count, "live_rows"), dtype};
}

Tensor Call::allocate(Sizes shape, ScalarType type) const {
  const int64_t count = product(shape);
  Shape strides(shape.size());
  uint64_t stride = 1;  // of an empty tensor it may wrap
  for (size_t dim = shape.size(); dim-- > 0; stride *= std::max<int64_t>(shape[dim], 1)) {
    strides[dim] = stride;
  }
  const auto dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype, device_type_,
                               device_index_, &handle) != AOTI_TORCH_SUCCESS) {
    throw_out_of_memory(count);
  }
  Tensor tensor(handle);
  if (!gpu_) advise_huge_pages(tensor);
  return tensor;
}

Matrix Call::scratch(Dtype dtype, int64_t rows, int64_t cols, int64_t batches) {
  const Tensor& tensor = hold(allocate({rows, batches, cols}, to_scalar_type(dtype)));
  return {elements(tensor, "scratch"), dtype, batches * cols, 1, cols};
}

Tensor Call::cast(const Tensor& tensor, ScalarType type) const {
  if (tensor.scalar_type() == type) return tensor;
  first_element(tensor, "an operand");
  return allocating(tensor.numel(), [&] { return torch::stable::to(tensor, type); });
}

Tensor Call::contiguous(const Tensor& tensor) const {
  if (tensor.is_contiguous()) return tensor;
  first_element(tensor, "an operand");
  return allocating(tensor.numel(), [&] { return torch::stable::contiguous(tensor); });
}

std::pair<Tensor, Tensor> Call::sort(const Tensor& keys) const {
  const std::optional<bool> stable = true;
  return allocating(keys.numel(), [&] {
    return call_torch<2>("aten::sort", "stable", keys, stable, int64_t{0}, /*descending=*/false);
  });
}

void Call::throw_out_of_memory(int64_t count) const {
  const std::string cause = "can't allocate memory for " + to_text(count) + " elements";
  if (!gpu_) throw std::runtime_error(cause);
  // Tools that search for a batch size look for torch's first words.
  throw std::runtime_error("CUDA out of memory. fused_ops " + cause + " on " +
                           device_name(device_index_) + ", where " +
                           to_text(gpu_->free_bytes() >> 20) + " MiB are free");
}

Tensor restride(const Tensor& tensor, Sizes sizes, Sizes strides, int64_t skipped) {
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), sizes.size(), sizes.data(),
                                                        strides.data(), skipped, &handle));
  return Tensor(handle);
}

int64_t read_live_rows(const Matrix& live_rows, int64_t rows) {
  if (!live_rows) return rows;
  const int64_t live = Indices{live_rows.data, live_rows.dtype == Dtype::Int64}[0];
  require(in_range(live, rows + 1), "live_rows must be in [0, ", rows, "], got ", live);
  return live;
}

Operands::Operands(Call& call, const Tensor& features, const char* name) : call_(call) {
  require_features(features, name);
  leading_ = leading_shape(features, 2);
}

Tensor Operands::flatten(const Tensor& tensor, const char* name, Sizes trailing) const {
  float_dtype(tensor.scalar_type(), name);
  const Sizes sizes = tensor.sizes();
  const size_t own = sizes.size() > trailing.size() ? leading_.size() : 0;
  if (sizes.size() != own + trailing.size() ||
      !std::equal(sizes.begin(), sizes.begin() + own, leading_.begin()) ||
      !std::equal(trailing.begin(), trailing.end(), sizes.begin() + own)) {
    refuse(name, " must have shape ", trailing, ", got ", sizes);
  }
  if (own <= 1) return tensor;
  first_element(tensor, name);  // before a copy would read them
  Shape shape{batches()};
  shape.insert(shape.end(), trailing.begin(), trailing.end());
  return call_.allocating(tensor.numel(), [&] { return torch::stable::reshape(tensor, shape); });
}

Matrix Operands::view(const OptionalTensor& operand, const char* name, int64_t rows, int64_t cols,
                      Columns columns) {
  if (!operand) return {};
  Tensor tensor = flatten(*operand, name, {rows, cols});
  const bool dense = columns == kContiguous || (columns == kContiguousOnCpu && !call_.gpu());
  if (dense && cols > 1 && tensor.strides().back() != 1) tensor = call_.contiguous(tensor);
  const Sizes strides = call_.hold(tensor).strides();
  return {call_.elements(tensor, name), *to_dtype(tensor.scalar_type()),
          strides[strides.size() - 2], cols > 1 ? strides.back() : 1,
          strides.size() > 2 ? strides[0] : 0};
}

Matrix Operands::column(const OptionalTensor& operand, const char* name, int64_t rows) {
  if (!operand) return {};
  const Tensor& tensor = call_.hold(flatten(*operand, name, {rows}));
  const Sizes strides = tensor.strides();
  return {call_.elements(tensor, name), *to_dtype(tensor.scalar_type()), strides.back(), 1,
          strides.size() > 1 ? strides[0] : 0};
}

}  // namespace fused_ops
