#include "aggregate.h"

namespace fused_ops {
namespace {

cpu::Linear view_linear(Operands& operands, const Tensor& weight, const OptionalTensor& bias,
                        const OptionalTensor& scale, const OptionalTensor& shift, int64_t in_width,
                        bool relu, bool in_float64) {
  require(weight.dim() == 2, "a weight must have shape [out, in]");
  require(bool(scale) == bool(shift), "scale and shift go together");
  const int64_t out_width = weight.size(0);
  const auto check_dtype = [&](const Tensor& tensor, const char* name) {
    require(in_float64 || tensor.scalar_type() != ScalarType::Double, name,
            " can be float64 only in a float64 layer");
    return float_dtype(tensor.scalar_type(), name);
  };
  const auto view_vector = [&](const OptionalTensor& vector, const char* name) -> cpu::Matrix {
    if (!vector) return {};
    require(vector->dim() == 1 && vector->size(0) == out_width, name, " does not fit its weight");
    return {elements(*vector, name), check_dtype(*vector, name), 0, vector->stride(0)};
  };
  check_dtype(weight, "weight");
  return {operands.view(weight, "weight", out_width, in_width),
          view_vector(bias, "bias"),
          view_vector(scale, "scale"),
          view_vector(shift, "shift"),
          in_width,
          out_width,
          relu};
}

Tensor gin_layer(const Tensor& x, const Tensor& edge_index, const Tensor& csr, int64_t num_rows,
                 bool /*transposed*/, const Text& out_type, std::optional<double> self_eps,
                 const OptionalTensor& eps, const OptionalTensor& x_dst, bool mean,
                 const Tensor& weight1, const OptionalTensor& bias1, const OptionalTensor& scale1,
                 const OptionalTensor& shift1, const Tensor& weight2, const OptionalTensor& bias2,
                 const OptionalTensor& scale2, const OptionalTensor& shift2, bool final_relu) {
  const ScalarType out_dtype = parse_float_type(out_type);
  const cpu::Dtype dtype = *to_dtype(out_dtype);
  const bool in_float64 = dtype == cpu::Dtype::Float64;
  require(in_float64 == (x.scalar_type() == ScalarType::Double) &&
              (in_float64 || !x_dst || x_dst->scalar_type() != ScalarType::Double),
          "x and out_dtype must both be float64, or neither");

  Operands operands(leading_shape(x, 2)), parameters({});
  const cpu::Aggregation job =
      plan_aggregation(operands, x, edge_index, csr, num_rows, self_eps, eps, x_dst, mean);
  const cpu::Linear first =
      view_linear(parameters, weight1, bias1, scale1, shift1, job.width, true, in_float64);
  const cpu::Linear second = view_linear(parameters, weight2, bias2, scale2, shift2,
                                         first.out_width, final_relu, in_float64);

  Tensor out = allocate(leading_shape(x, 2, {num_rows, second.out_width}), out_dtype);
  if (out.numel() == 0) return out;
  const cpu::Matrix rows = operands.view(out, "out", num_rows, second.out_width);
  const cpu::LayerKernels& layer = layer_kernels(dtype);
  // Packed at every call: nothing can tell whether a weight has been written through `.data`.
  const cpu::PackedLinear packed_first = layer.pack(first, dtype);
  const cpu::PackedLinear packed_second = layer.pack(second, dtype);

  constexpr int64_t kProductsPerLoad = 8;  // multiply-adds in the time of one gathered element
  const int64_t products = first.out_width * (job.width + second.out_width);
  run_aggregation(job, operands.batches(), 3 + products / (kProductsPerLoad * (job.width + 1)),
                  [&](const cpu::Aggregation& part, int64_t batch, int64_t begin, int64_t end) {
                    layer.run(part, packed_first, packed_second, begin, end, rows.batch(batch));
                  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "gin_layer(Tensor x, Tensor edge_index, Tensor csr, SymInt num_rows, bool transposed, "
      "str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, bool mean, "
      "Tensor weight1, Tensor? bias1, Tensor? scale1, Tensor? shift1, "
      "Tensor weight2, Tensor? bias2, Tensor? scale2, Tensor? shift2, bool final_relu) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) { m.impl("gin_layer", TORCH_BOX(&gin_layer)); }

}  // namespace fused_ops
