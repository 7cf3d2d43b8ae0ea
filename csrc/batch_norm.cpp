// Each direction is two column sums, a little arithmetic for each column, and a map of the rows.
// `statistics` [2, F] holds the mean and 1 / sqrt(variance + eps) that the forward pass used.
#include <cmath>
#include <tuple>

#include "col_sum.h"
#include "parallel.h"
#include "tensors.h"

namespace fused_ops {
namespace {

using cpu::Dtype;
using cpu::Matrix;
using Values = std::vector<double>;

// One call's x and live rows, and the vectors that have an entry for each of its columns.
class Batch {
 public:
  Batch(const Tensor& x, const OptionalTensor& live_rows, bool relu) : type_(x.scalar_type()) {
    require(x.dim() == 2, "x must have shape [N, F]");
    live = rows_ = x.size(0);
    width = x.size(1);
    job.x = view(x, "x");
    job.relu = relu;
    if (!live_rows) return;
    const ScalarType type = live_rows->scalar_type();
    require((type == ScalarType::Long || type == ScalarType::Int) && live_rows->numel() == 1,
            "live_rows must be one int64 or int32");
    live = cpu::Indices{elements(*live_rows, "live_rows"), type == ScalarType::Long}[0];
    if (cpu::in_range(live, rows_ + 1)) return;
    require(false, "live_rows must be in [0, ", std::to_string(rows_), "], got ",
            std::to_string(live));
  }

  ScalarType accumulator() const { return type_ == ScalarType::Double ? type_ : ScalarType::Float; }

  Matrix view(const Tensor& tensor, const char* name) {
    require(tensor.dim() == 2 && tensor.size(0) == rows_ && tensor.size(1) == width &&
                tensor.scalar_type() == type_,
            name, " must have the shape and dtype of x");
    return operands_.view(tensor, name, rows_, width, Operands::kContiguous);
  }

  Values read(const OptionalTensor& vector, const char* name, double otherwise = 0) const {
    if (!vector) return Values(width, otherwise);
    const ScalarType type = vector->scalar_type();
    require(vector->dim() == 1 && vector->size(0) == width, name, " must have shape [",
            std::to_string(width), "]");
    require(type == type_ || type == ScalarType::Float, name,
            " must be float32 or have the dtype of x");
    return read({elements(*vector, name), *to_dtype(type), 0, vector->stride(0)});
  }

  Values read(const Matrix& row) const {
    Values values(width);
    kernels().read_row(row, width, values.data());
    return values;
  }

  void write(const Values& values, const Tensor& vector) const {
    const Matrix to{vector.mutable_data_ptr(), *to_dtype(vector.scalar_type()), 0,
                    vector.stride(0)};
    kernels().write_row(values.data(), width, to);
  }

  // Rounds to the accumulator's type, for the loops.
  const void* hold(const Values& values) {
    void* data = held_.emplace_back(cpu::make_buffer<double>(width)).get();
    kernels().write_row(values.data(), width, {data, *to_dtype(accumulator())});
    return data;
  }

  // Readies the job for either direction, and returns the second row of the statistics.
  Values use(const Tensor& statistics, const OptionalTensor& weight, const OptionalTensor& bias) {
    require(statistics.dim() == 2 && statistics.size(0) == 2 && statistics.size(1) == width &&
                statistics.scalar_type() == accumulator(),
            "statistics must be those that the forward pass returned");
    const Matrix both = operands_.view(statistics, "statistics", 2, width);
    Values inverse_std = read(both.from(1)), scale = read(weight, "weight", 1);
    for (int64_t c = 0; c < width; ++c) scale[c] *= inverse_std[c];
    job.mean = hold(read(both));
    job.scale = hold(scale);
    job.bias = hold(read(bias, "bias"));
    return inverse_std;
  }

  // The two column sums of the live rows, one after the other.
  Values sum(void (*loop)(const cpu::BatchNorm&, cpu::Tile, Matrix)) const {
    Values sums(2 * width);
    if (live == 0 || width == 0) return sums;
    sum_tiles(live, choose_ks(live, width), 2, width, kCost, {sums.data(), Dtype::Float64, width},
              [&](cpu::Tile tile, Matrix to) { loop(job, tile, to); });
    return sums;
  }

  // A tensor like x, with zeros in the padding.
  Tensor map(void (*loop)(const cpu::BatchNorm&, cpu::Tile)) {
    Tensor out = allocate({rows_, width}, type_);
    if (out.numel() == 0) return out;
    job.out = {out.data_ptr(), job.x.dtype, width};
    // Backwards, a block at a time, to meet first what the sums have left in the cache.
    const int64_t block = cpu::ceil_div(kBlockElements, width);
    for_each_range(live, kCost * width, [&](int64_t begin, int64_t end) {
      for (; end > begin; end -= block) loop(job, {std::max(begin, end - block), end, 0, width});
    });
    std::memset(job.out.from(live).data, 0, (rows_ - live) * width * size_of(job.out.dtype));
    return out;
  }

  cpu::BatchNorm job{};
  int64_t live, width;

 private:
  static constexpr int64_t kCost = 4;  // operations for each element
  static constexpr int64_t kBlockElements = 1 << 16;

  ScalarType type_;
  int64_t rows_;
  Operands operands_{{}};
  std::vector<cpu::Buffer<double>> held_;
};

std::tuple<Tensor, Tensor> normalize(Batch& batch, Values mean, const Values& variance, double eps,
                                     const OptionalTensor& weight, const OptionalTensor& bias) {
  require(eps >= 0, "eps must not be negative");
  Values both = std::move(mean);
  for (const double value : variance) both.push_back(1 / std::sqrt(value + eps));
  Tensor statistics = allocate({2, batch.width}, batch.accumulator());
  kernels().write_row(both.data(), both.size(),
                      {statistics.data_ptr(), *to_dtype(batch.accumulator())});
  batch.use(statistics, weight, bias);
  return {batch.map(kernels().normalize), statistics};
}

std::tuple<Tensor, Tensor> batch_norm(const Tensor& x, const OptionalTensor& weight,
                                      const OptionalTensor& bias, const OptionalTensor& live_rows,
                                      const OptionalTensor& running_mean,
                                      const OptionalTensor& running_var,
                                      const OptionalTensor& num_batches_tracked, double momentum,
                                      double eps, bool relu) {
  Batch batch(x, live_rows, relu);
  require(batch.live != 1, "x must have more than one row in training");
  require(bool(running_mean) == bool(running_var), "running_mean and running_var go together");
  require(!num_batches_tracked || (num_batches_tracked->scalar_type() == ScalarType::Long &&
                                   num_batches_tracked->numel() == 1),
          "num_batches_tracked must be one int64");
  const int64_t width = batch.width;
  Values tracked_mean = batch.read(running_mean, "running_mean");
  Values tracked_var = batch.read(running_var, "running_var");
  for (const OptionalTensor& running : {running_mean, running_var}) {
    require(!running || width < 2 || running->stride(0) != 0,
            "running_mean and running_var are written, so they must not be broadcast");
  }

  const Values sums = batch.sum(kernels().sum_moments);
  Values mean = batch.live ? batch.read(batch.job.x) : Values(width), variance(width);
  const double count = batch.live;
  for (int64_t c = 0; c < width && batch.live; ++c) {
    const double offset = sums[c] / count;
    mean[c] += offset;
    variance[c] = std::max(sums[width + c] / count - offset * offset, 0.0);  // keeps a NaN
    tracked_mean[c] = (1 - momentum) * tracked_mean[c] + momentum * mean[c];
    tracked_var[c] = (1 - momentum) * tracked_var[c] + momentum * variance[c] * count / (count - 1);
  }
  auto results = normalize(batch, mean, variance, eps, weight, bias);

  // Only now, when nothing can fail.
  if (running_mean) {
    batch.write(tracked_mean, *running_mean);
    batch.write(tracked_var, *running_var);
  }
  if (num_batches_tracked) {
    elements(*num_batches_tracked, "num_batches_tracked");
    ++*static_cast<uint64_t*>(num_batches_tracked->mutable_data_ptr());
  }
  return results;
}

std::tuple<Tensor, Tensor> batch_norm_eval(const Tensor& x, const OptionalTensor& weight,
                                           const OptionalTensor& bias,
                                           const OptionalTensor& live_rows,
                                           const Tensor& running_mean, const Tensor& running_var,
                                           double eps, bool relu) {
  Batch batch(x, live_rows, relu);
  Values mean = batch.read(running_mean, "running_mean");
  return normalize(batch, mean, batch.read(running_var, "running_var"), eps, weight, bias);
}

// The gradients of x, weight and bias.
std::tuple<Tensor, Tensor, Tensor> batch_norm_backward(
    const Tensor& grad, const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
    const OptionalTensor& live_rows, const Tensor& statistics, bool training, bool relu) {
  Batch batch(x, live_rows, relu);
  batch.job.grad = batch.view(grad, "grad");
  const Values inverse_std = batch.use(statistics, weight, bias);
  const int64_t width = batch.width;

  const Values sums = batch.sum(kernels().sum_gradients);
  Values weight_grad(width), grad_mean(width), slope(width);
  for (int64_t c = 0; c < width && batch.live; ++c) {
    weight_grad[c] = sums[width + c] * inverse_std[c];
    grad_mean[c] = sums[c] / batch.live;
    slope[c] = weight_grad[c] * inverse_std[c] / batch.live;
  }
  if (training) {
    batch.job.grad_mean = batch.hold(grad_mean);
    batch.job.slope = batch.hold(slope);
  }
  const auto like = [&](const OptionalTensor& parameter, const Values& values) {
    Tensor out = allocate({width}, parameter ? parameter->scalar_type() : batch.accumulator());
    batch.write(values, out);
    return out;
  };
  return {batch.map(kernels().normalize_backward), like(weight, weight_grad), like(bias, sums)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "batch_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? live_rows, "
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? num_batches_tracked, "
      "float momentum, float eps, bool relu) -> (Tensor, Tensor)");
  m.def(
      "batch_norm_eval(Tensor x, Tensor? weight, Tensor? bias, Tensor? live_rows, "
      "Tensor running_mean, Tensor running_var, float eps, bool relu) -> (Tensor, Tensor)");
  m.def(
      "batch_norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, "
      "Tensor? live_rows, Tensor statistics, bool training, bool relu) -> (Tensor, Tensor, "
      "Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) {
  m.impl("batch_norm", TORCH_BOX(&batch_norm));
  m.impl("batch_norm_eval", TORCH_BOX(&batch_norm_eval));
  m.impl("batch_norm_backward", TORCH_BOX(&batch_norm_backward));
}

}  // namespace fused_ops
