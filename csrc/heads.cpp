#include "heads.h"

namespace fused_ops {

ScalarType accumulator_for(std::initializer_list<OptionalTensor> operands) {
  for (const OptionalTensor& operand : operands) {
    if (operand && operand->scalar_type() == ScalarType::Double) return ScalarType::Double;
  }
  return ScalarType::Float;
}

Csr view_csr_with_ids(const Call& call, const SortedEdges& edges, int64_t num_cols) {
  const Csr csr = view_csr(call, edges, num_cols);
  require(csr.ids, "attention needs a csr that was sorted with ids");
  return csr;
}

Heads::Heads(Call& call, const Tensor& like, const char* name, bool has_width)
    : call_(call), has_width_(has_width) {
  require(like.dim() == 2 + has_width, name, " must have ", 2 + has_width,
          " dimensions, got shape ", like.sizes());
  count = like.size(1);
  width = has_width ? like.size(2) : 1;
}

Shape Heads::shape(int64_t rows) const {
  return has_width_ ? Shape{rows, count, width} : Shape{rows, count};
}

Matrix Heads::view(const OptionalTensor& operand, const char* name, int64_t rows) const {
  if (!operand) return {};
  const Dtype dtype = float_dtype(operand->scalar_type(), name);
  require_shape(*operand, name, shape(rows));
  const bool is_strided = width > 1 && operand->stride(2) != 1;
  const Tensor& tensor = call_.hold(is_strided ? call_.contiguous(*operand) : *operand);
  return {call_.elements(tensor, name), dtype, tensor.stride(0), 1,
          count > 1 ? tensor.stride(1) : 0};
}

Matrix Heads::per_row(const Tensor& operand, const char* name, int64_t rows,
                      ScalarType accumulator) const {
  float_dtype(operand.scalar_type(), name);
  require_shape(operand, name, {rows, count});
  const Tensor& tensor = call_.hold(call_.contiguous(call_.cast(operand, accumulator)));
  return {call_.elements(tensor, name), *to_dtype(accumulator), count, 1, 1};
}

}  // namespace fused_ops
