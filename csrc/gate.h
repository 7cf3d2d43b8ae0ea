// From an operator's gate and weight arguments to views of them.
#pragma once

#include "aggregation.h"
#include "call.h"

namespace fused_ops {

// [..., E] weights as a column. The CPU's loops take them in the accumulator's type.
inline Matrix view_weights(Operands& operands, const OptionalTensor& weight, const char* name,
                           int64_t num_edges, ScalarType accumulator) {
  if (!weight || operands.call().gpu()) return operands.column(weight, name, num_edges);
  float_dtype(weight->scalar_type(), name);
  return operands.column(operands.call().cast(*weight, accumulator), name, num_edges);
}

// See Gate.
struct GateTensors {
  OptionalTensor x, attr, weight;
  bool relu = false;
  OptionalTensor best;
  bool by_row = false;

  // float64 if anything is. Ties can be found again only in the type that they were counted in.
  ScalarType accumulator(std::initializer_list<OptionalTensor> others, ScalarType result) const {
    const auto is_wide = [](const OptionalTensor& tensor) {
      return tensor && tensor->scalar_type() == ScalarType::Double;
    };
    const bool wide = result == ScalarType::Double || is_wide(x) || is_wide(attr) ||
                      is_wide(weight) || is_wide(best) ||
                      std::any_of(others.begin(), others.end(), is_wide);
    const ScalarType type = wide ? ScalarType::Double : ScalarType::Float;
    require(!best || best->scalar_type() == type,
            "gate_best must be float64 if any operand is, and otherwise float32");
    return type;
  }

  Gate view(Operands& operands, int64_t num_rows, int64_t num_cols, int64_t num_edges,
            int64_t width, ScalarType accumulator) const {
    require(bool(x) == (relu || best) && (best ? attr || !relu : bool(attr) == relu && !weight),
            "a gate needs gate_x, and gate_best or gate_relu; gate_relu needs gate_attr");
    const auto [sources, targets] =
        by_row ? std::pair(num_rows, num_cols) : std::pair(num_cols, num_rows);
    return {operands.view(x, "gate_x", sources, width, Operands::kContiguousOnCpu),
            operands.view(attr, "gate_attr", num_edges, width),
            view_weights(operands, weight, "gate_weight", num_edges, accumulator),
            operands.view(best, "gate_best", targets, width, Operands::kContiguousOnCpu),
            relu,
            by_row};
  }
};

}  // namespace fused_ops
