#include "tensors.h"

#include <cstdlib>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fused_ops {

using cpu::Dtype;

namespace {

// For a call of torch that can fail only for want of memory: the stable ABI drops the cause.
template <class F>
Tensor allocating(int64_t count, const F& call) {
  try {
    return call();
  } catch (const std::runtime_error&) {
    throw std::runtime_error("can't allocate memory for " + std::to_string(count) + " elements");
  }
}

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

}  // namespace

void require_within_limits(int64_t count, const char* what) {
  if (cpu::in_range(count, int64_t{1} << 31)) return;
  require(false, "the number of ", what, " must be in [0, 2^31 - 1], got ", std::to_string(count));
}

std::optional<Dtype> to_dtype(ScalarType type) {
  static constexpr std::pair<ScalarType, Dtype> kTable[] = {
      {ScalarType::Float, Dtype::Float32}, {ScalarType::BFloat16, Dtype::BFloat16},
      {ScalarType::Half, Dtype::Float16},  {ScalarType::Double, Dtype::Float64},
      {ScalarType::Long, Dtype::Int64},    {ScalarType::Int, Dtype::Int32},
      {ScalarType::Short, Dtype::Int16},   {ScalarType::Char, Dtype::Int8},
      {ScalarType::Byte, Dtype::UInt8},    {ScalarType::Bool, Dtype::UInt8}};
  for (const auto& [theirs, ours] : kTable) {
    if (theirs == type) return ours;
  }
  return std::nullopt;
}

Dtype float_dtype(ScalarType type, const char* name) {
  const auto dtype = to_dtype(type);
  require(dtype && cpu::is_float(*dtype), name, " must be float64, float32, bfloat16 or float16");
  return *dtype;
}

ScalarType parse_float_type(const std::string& name) {
  if (name == "float32") return ScalarType::Float;
  if (name == "bfloat16") return ScalarType::BFloat16;
  if (name == "float16") return ScalarType::Half;
  require(name == "float64", "out_type must be float64, float32, bfloat16 or float16, got ", name);
  return ScalarType::Double;
}

void* elements(const Tensor& tensor, const char* name) {
  const void* data = tensor.const_data_ptr();
  // The loops would take a null pointer for an absent operand.
  const bool freed =
      !data || uintptr_t(data) == uintptr_t(tensor.storage_offset()) * tensor.element_size();
  require(!freed || tensor.numel() == 0, name, " has elements, but its storage has been freed");
  return const_cast<void*>(data);
}

Tensor cast(const Tensor& tensor, ScalarType type) {
  if (tensor.scalar_type() == type) return tensor;
  elements(tensor, "an operand");
  return allocating(tensor.numel(), [&] { return torch::stable::to(tensor, type); });
}

Tensor allocate(const Shape& shape, ScalarType type) {
  const torch::stable::Device device(torch::headeronly::DeviceType::CPU);
  Tensor tensor = allocating(
      product(shape), [&] { return torch::stable::empty(shape, type, std::nullopt, device); });
  advise_huge_pages(tensor);
  return tensor;
}

Shape leading_shape(const Tensor& tensor, int64_t trailing, const Shape& last) {
  require(tensor.dim() >= trailing, "features must have shape [..., N, F]");
  const auto sizes = tensor.sizes();
  Shape shape(sizes.begin(), sizes.end() - trailing);
  shape.insert(shape.end(), last.begin(), last.end());
  return shape;
}

int64_t product(const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape)
    require(!__builtin_mul_overflow(count, size, &count),
            "the result would have more than 2^63 elements");
  return count;
}

cpu::Indices view_indices(const OptionalTensor& index, int64_t count, const char* name) {
  if (!index) return {};
  const ScalarType type = index->scalar_type();
  require(type == ScalarType::Long || type == ScalarType::Int, name, " must be int64 or int32");
  require(index->dim() == 1 && index->size(0) == count, name, " must have one entry per edge");
  return {elements(*index, name), type == ScalarType::Long, index->stride(0)};
}

cpu::Matrix Operands::view(const OptionalTensor& operand, const char* name, int64_t rows,
                           int64_t cols, Columns columns) {
  if (!operand) return {};
  Tensor tensor = *operand;
  const Dtype dtype = float_dtype(tensor.scalar_type(), name);
  const auto sizes = tensor.sizes();
  const size_t dims = sizes.size();
  require((dims == 2 || (dims == leading_.size() + 2 &&
                         std::equal(leading_.begin(), leading_.end(), sizes.begin()))) &&
              sizes[dims - 2] == rows && sizes[dims - 1] == cols,
          name, " has a shape that does not fit the graph and the features");

  elements(tensor, name);  // before a copy would read them
  if (dims > 3) {
    const Shape shape{batches(), rows, cols};
    tensor = allocating(tensor.numel(), [&] { return torch::stable::reshape(tensor, shape); });
  }
  if (columns == kContiguous && cols > 1 && tensor.strides().back() != 1) {
    tensor = allocating(tensor.numel(), [&] { return torch::stable::contiguous(tensor); });
  }
  held_.push_back(tensor);
  const auto strides = tensor.strides();
  return {elements(tensor, name), dtype, strides[strides.size() - 2], cols > 1 ? strides.back() : 1,
          dims > 2 ? strides[0] : 0};
}

}  // namespace fused_ops
