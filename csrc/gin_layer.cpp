#include "aggregate.h"
#include "cpu_capability.h"
#include "gpu/plans.h"

namespace fused_ops {
namespace {

// See Linear.
struct LinearTensors {
  const Tensor& weight;
  const OptionalTensor &bias, &scale, &shift;
  bool relu;

  Linear view(Call& call, int64_t in_width, bool in_float64) const {
    require(weight.dim() == 2, "a weight must have shape [out, in], got ", weight.sizes());
    require(bool(scale) == bool(shift), "scale and shift go together");
    const int64_t width = weight.size(0);
    const Linear linear{Operands(call, {}).view(weight, "a weight", width, in_width),
                        call.vector(bias, "a bias", width),
                        call.vector(scale, "a scale", width),
                        call.vector(shift, "a shift", width),
                        in_width,
                        width,
                        relu};
    require(in_float64 || widest({linear.weight.dtype, linear.bias.dtype, linear.scale.dtype,
                                  linear.shift.dtype}) != Dtype::Float64,
            "a parameter can be float64 only in a float64 layer");
    return linear;
  }

  // The same by torch's own operators. Those that write to `out` are not subject to autocast.
  Tensor apply(const Call& call, const Tensor& x) const {
    const ScalarType type = x.scalar_type(), exact = accumulator_of(type);
    const Shape shape = leading_shape(x, 1, {weight.size(0)});
    const int64_t rows = product(leading_shape(x, 1));
    Tensor y = call.allocate({rows, shape.back()}, type);
    return call.allocating(y.numel(), [&] {
      call_torch("aten::linear", "out", torch::stable::view(x, {rows, weight.size(1)}),
                 call.cast(weight, type), bias ? OptionalTensor(call.cast(*bias, type)) : bias, y);
      if (scale) {
        y = call_torch("aten::mul", "Tensor", call.cast(y, exact), call.cast(*scale, exact));
        y = call.cast(torch::stable::subtract(y, call.cast(*shift, exact), /*alpha=*/-1), type);
      }
      return torch::stable::view(relu ? call_torch("aten::relu", "", y) : y, shape);
    });
  }
};

void run_on_cpu(const Aggregation& job, int64_t batches, const Linear& first, const Linear& second,
                const Matrix& out) {
  const cpu::LayerKernels& layer = layer_kernels(out.dtype);
  // Packed at every call: nothing can tell whether a weight has been written through `.data`.
  const cpu::PackedLinear packed_first = layer.pack(first, out.dtype);
  const cpu::PackedLinear packed_second = layer.pack(second, out.dtype);

  constexpr int64_t kProductsPerLoad = 8;  // multiply-adds in the time of one gathered element
  const int64_t products = first.out_width * (job.width + second.out_width);
  run_aggregation(job, batches, 3 + products / (kProductsPerLoad * (job.width + 1)),
                  [&](const Aggregation& part, int64_t batch, int64_t begin, int64_t end) {
                    layer.run(part, packed_first, packed_second, begin, end, out.batch(batch));
                  });
}

Tensor gin_layer(const Tensor& x, const Tensor& edge_index, const Tensor& csr, int64_t num_rows,
                 bool /*transposed*/, const Text& out_type, std::optional<double> self_eps,
                 const OptionalTensor& eps, const OptionalTensor& x_dst, bool mean,
                 const Tensor& weight1, const OptionalTensor& bias1, const OptionalTensor& scale1,
                 const OptionalTensor& shift1, const Tensor& weight2, const OptionalTensor& bias2,
                 const OptionalTensor& scale2, const OptionalTensor& shift2, bool final_relu,
                 bool tf32) {
  Call call(x, "x");
  Operands operands(call, x, "x");
  const ScalarType type = parse_float_type(out_type);
  const bool in_float64 = type == ScalarType::Double;
  require(in_float64 == (x.scalar_type() == ScalarType::Double) &&
              (in_float64 || !x_dst || x_dst->scalar_type() != ScalarType::Double),
          "x and out_dtype must both be float64, or neither");
  Aggregation job = plan_aggregation(operands, x, {edge_index, csr, num_rows},
                                     {self_eps, eps, x_dst}, accumulator_of(type));
  job.reduction = mean ? Reduction::Mean : Reduction::Sum;
  const LinearTensors inner{weight1, bias1, scale1, shift1, true};
  const LinearTensors outer{weight2, bias2, scale2, shift2, final_relu};
  const Linear first = inner.view(call, job.width, in_float64);
  const Linear second = outer.view(call, first.out_width, in_float64);

  // Such a call comes from a program that was traced for the CPU.
  const int64_t widest_side = std::max({job.width, first.out_width, second.out_width});
  if (call.gpu() && (in_float64 || widest_side > gpu::kWidestLayer)) {
    return outer.apply(call, inner.apply(call, aggregate_into_new(job, operands, x, type)));
  }
  Tensor out = call.allocate(leading_shape(x, 2, {num_rows, second.out_width}), type);
  if (out.numel() == 0) return out;
  const Matrix rows = operands.view(out, "out", num_rows, second.out_width);
  if (call.gpu()) {
    tf32 &= type == ScalarType::Float;
    gpu::gin_layer(call, job, operands.batches(), first, second, tf32, rows);
  } else {
    run_on_cpu(job, operands.batches(), first, second, rows);
  }
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "gin_layer(Tensor x, Tensor edge_index, Tensor csr, SymInt num_rows, bool transposed, "
      "str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, bool mean, "
      "Tensor weight1, Tensor? bias1, Tensor? scale1, Tensor? shift1, "
      "Tensor weight2, Tensor? bias2, Tensor? scale2, Tensor? shift2, bool final_relu, "
      "bool tf32=False) -> Tensor");
}

FUSED_OPS_ENTRIES(m) { m.impl("gin_layer", TORCH_BOX(&gin_layer)); }

}  // namespace fused_ops
