// Checks of an operator's arguments. A failed one throws what Python sees as a ValueError.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "views.h"

namespace fused_ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;
using Shape = std::vector<int64_t>;

// The parts of a message, as Python would print them.
inline std::string to_text(const std::string& text) { return text; }
inline std::string to_text(int64_t number) { return std::to_string(number); }
std::string to_text(Sizes sizes);
std::string to_text(ScalarType type);

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... message) {
  throw std::invalid_argument((to_text(message) + ...));
}

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) refuse(message...);
}

void require_within_limits(int64_t count, const char* what);
void require_shape(const Tensor& tensor, const char* name, Sizes shape);
// Floats of shape [..., N, F].
void require_features(const Tensor& tensor, const char* name);
// Checks the dtype and shape of `edge_index`, and returns its number of edges.
int64_t count_edges(const Tensor& edge_index);

std::optional<Dtype> to_dtype(ScalarType type);
ScalarType to_scalar_type(Dtype dtype);
Dtype float_dtype(ScalarType type, const char* name);
Dtype index_dtype(ScalarType type, const char* name);
// The inner operators take a dtype by name: AOTInductor in torch 2.11 garbles a ScalarType.
ScalarType parse_float_type(const std::string& name);

// The type in which values of `type` are added up.
inline ScalarType accumulator_of(ScalarType type) {
  return type == ScalarType::Double ? type : ScalarType::Float;
}

// The dimensions of `tensor` before its last `trailing`, and after them those of `last`.
Shape leading_shape(const Tensor& tensor, int64_t trailing, const Shape& last = {});
int64_t product(Sizes sizes);

}  // namespace fused_ops
