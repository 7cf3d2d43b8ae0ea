#include "checks.h"

namespace fused_ops {
namespace {

struct KnownType {
  ScalarType theirs;
  Dtype ours;
  const char* name;
};

constexpr KnownType kKnownTypes[] = {{ScalarType::Float, Dtype::Float32, "float32"},
                                     {ScalarType::BFloat16, Dtype::BFloat16, "bfloat16"},
                                     {ScalarType::Half, Dtype::Float16, "float16"},
                                     {ScalarType::Double, Dtype::Float64, "float64"},
                                     {ScalarType::Long, Dtype::Int64, "int64"},
                                     {ScalarType::Int, Dtype::Int32, "int32"},
                                     {ScalarType::Short, Dtype::Int16, "int16"},
                                     {ScalarType::Char, Dtype::Int8, "int8"},
                                     {ScalarType::Byte, Dtype::UInt8, "uint8"},
                                     {ScalarType::Bool, Dtype::UInt8, "bool"}};

template <class Predicate>
const KnownType* find_type(const Predicate& matches) {
  const auto found = std::find_if(std::begin(kKnownTypes), std::end(kKnownTypes), matches);
  return found == std::end(kKnownTypes) ? nullptr : found;
}

const KnownType* find_type(ScalarType type) {
  return find_type([&](const KnownType& known) { return known.theirs == type; });
}

}  // namespace

std::string to_text(Sizes sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string to_text(ScalarType type) {
  const KnownType* known = find_type(type);
  return known ? std::string("torch.") + known->name : torch::headeronly::toString(type);
}

void require_within_limits(int64_t count, const char* what) {
  require(in_range(count, int64_t{1} << 31), "the number of ", what,
          " must be in [0, 2^31 - 1], got ", count);
}

void require_shape(const Tensor& tensor, const char* name, Sizes shape) {
  const Sizes sizes = tensor.sizes();
  require(sizes.equals(shape), name, " must have shape ", shape, ", got ", sizes);
}

void require_features(const Tensor& tensor, const char* name) {
  float_dtype(tensor.scalar_type(), name);
  const Sizes sizes = tensor.sizes();
  require(sizes.size() >= 2, name, " must have shape [N, F] or [..., N, F], got ", sizes);
}

int64_t count_edges(const Tensor& edge_index) {
  index_dtype(edge_index.scalar_type(), "edge_index");
  const Sizes sizes = edge_index.sizes();
  require(sizes.size() == 2 && sizes[0] == 2, "edge_index must have shape [2, E], got ", sizes,
          sizes.size() == 2 && sizes[1] == 2 ? "; pass `edge_index.t()`" : "");
  require_within_limits(sizes[1], "edges");
  return sizes[1];
}

std::optional<Dtype> to_dtype(ScalarType type) {
  const KnownType* known = find_type(type);
  return known ? std::optional(known->ours) : std::nullopt;
}

ScalarType to_scalar_type(Dtype dtype) {
  return find_type([&](const KnownType& known) { return known.ours == dtype; })->theirs;
}

Dtype float_dtype(ScalarType type, const char* name) {
  const auto dtype = to_dtype(type);
  require(dtype && is_float(*dtype), name, " must be float64, float32, bfloat16 or float16, got ",
          type);
  return *dtype;
}

Dtype index_dtype(ScalarType type, const char* name) {
  require(type == ScalarType::Long || type == ScalarType::Int, name,
          " must be int64 or int32, got ", type);
  return type == ScalarType::Long ? Dtype::Int64 : Dtype::Int32;
}

ScalarType parse_float_type(const std::string& name) {
  const KnownType* known = find_type([&](const KnownType& each) { return name == each.name; });
  require(known && is_float(known->ours),
          "out_type must be float64, float32, bfloat16 or float16, got ", name);
  return known->theirs;
}

Shape leading_shape(const Tensor& tensor, int64_t trailing, const Shape& last) {
  const Sizes sizes = tensor.sizes();
  Shape shape(sizes.begin(), sizes.end() - trailing);
  shape.insert(shape.end(), last.begin(), last.end());
  return shape;
}

int64_t product(Sizes sizes) {
  int64_t count = 1;
  for (const int64_t size : sizes) {
    require(!__builtin_mul_overflow(count, size, &count),
            "the result would have more than 2^63 elements");
  }
  return count;
}

}  // namespace fused_ops
