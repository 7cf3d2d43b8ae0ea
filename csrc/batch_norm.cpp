// Each direction is two column sums, a little arithmetic for each column, and a map of the rows.
// `statistics` [2, F] holds the mean and 1 / sqrt(variance + eps) that the forward pass used.
#include "batch_norm.h"

#include <cmath>
#include <tuple>

#include "col_sum.h"
#include "cpu_capability.h"
#include "gpu/plans.h"
#include "parallel.h"

namespace fused_ops {
namespace {

using Values = std::vector<double>;

// A batch on the CPU, whose vectors are worked on in float64.
class CpuBatch {
 public:
  explicit CpuBatch(const Batch& batch)
      : batch_(batch), live_(read_live_rows(batch.live_rows, batch.rows)), width_(batch.width) {
    job_.x = batch.x;
    job_.relu = batch.relu;
  }

  void forward(const Tracking& tracking, double eps, const Matrix& out) {
    Values mean = read(tracking.mean), variance = read(tracking.variance);
    if (!batch_.training) return normalize(mean, variance, eps, out);
    require(live_ != 1, "x must have more than one row in training");
    Values tracked_mean = mean, tracked_variance = variance;
    const Values sums = sum(kernels().sum_moments);
    mean = read(live_ ? job_.x : Matrix{});
    variance = Values(width_);
    const double count = live_, momentum = tracking.momentum;
    for (int64_t c = 0; c < width_ && live_; ++c) {
      const double offset = sums[c] / count;
      mean[c] += offset;
      variance[c] = std::max(sums[width_ + c] / count - offset * offset, 0.0);  // keeps a NaN
      tracked_mean[c] = (1 - momentum) * tracked_mean[c] + momentum * mean[c];
      tracked_variance[c] =
          (1 - momentum) * tracked_variance[c] + momentum * variance[c] * count / (count - 1);
    }
    normalize(mean, variance, eps, out);

    // Only now, when nothing can fail.
    write(tracked_mean, tracking.mean);
    write(tracked_variance, tracking.variance);
    if (tracking.num_batches) ++*tracking.num_batches.row<uint64_t>(0);
  }

  void backward(const Matrix& grad, const Gradients& results) {
    job_.grad = grad;
    const Values inverse_std = use_statistics(), sums = sum(kernels().sum_gradients);
    Values weight_grad(width_), grad_mean(width_), slope(width_);
    for (int64_t c = 0; c < width_ && live_; ++c) {
      weight_grad[c] = sums[width_ + c] * inverse_std[c];
      grad_mean[c] = sums[c] / live_;
      slope[c] = weight_grad[c] * inverse_std[c] / live_;
    }
    if (batch_.training) {
      job_.grad_mean = hold(grad_mean);
      job_.slope = hold(slope);
    }
    map(kernels().normalize_backward, results.x);
    write(weight_grad, results.weight);
    write(sums, results.bias);
  }

 private:
  static constexpr int64_t kCost = 4;  // operations for each element

  Values read(const Matrix& vector, double otherwise = 0) const {
    Values values(width_, otherwise);
    if (vector) kernels().read_row(vector, width_, values.data());
    return values;
  }

  void write(const Values& values, const Matrix& vector) const {
    if (vector) kernels().write_row(values.data(), width_, vector);
  }

  // Rounds to the accumulator's type, for the loops.
  const void* hold(const Values& values) {
    void* data = held_.emplace_back(cpu::make_buffer<double>(width_)).get();
    write(values, {data, batch_.statistics.dtype});
    return data;
  }

  // Readies the job for either direction, and returns the second row of the statistics.
  Values use_statistics() {
    Values inverse_std = read(batch_.statistics.from(1)), scale = read(batch_.weight, 1);
    for (int64_t c = 0; c < width_; ++c) scale[c] *= inverse_std[c];
    job_.mean = hold(read(batch_.statistics));
    job_.scale = hold(scale);
    job_.bias = hold(read(batch_.bias));
    return inverse_std;
  }

  void normalize(const Values& mean, Values variance, double eps, const Matrix& out) {
    for (double& value : variance) value = 1 / std::sqrt(value + eps);
    write(mean, batch_.statistics);
    write(variance, batch_.statistics.from(1));
    use_statistics();
    map(kernels().normalize, out);
  }

  // The two column sums of the live rows, one after the other.
  Values sum(void (*loop)(const cpu::BatchNorm&, cpu::Tile, Matrix)) const {
    Values sums(2 * width_);
    if (live_ == 0 || width_ == 0) return sums;
    sum_tiles(live_, choose_ks(live_, width_), 2, width_, kCost,
              {sums.data(), Dtype::Float64, width_},
              [&](cpu::Tile tile, Matrix to) { loop(job_, tile, to); });
    return sums;
  }

  // Fills the contiguous `out`, with zeros in the padding.
  void map(void (*loop)(const cpu::BatchNorm&, cpu::Tile), const Matrix& out) {
    if (batch_.rows == 0 || width_ == 0) return;
    job_.out = out;
    // Backwards, a block at a time, to meet first what the sums have left in the cache.
    constexpr int64_t kBlockElements = 1 << 16;
    const int64_t block = ceil_div(kBlockElements, width_);
    for_each_range(live_, kCost * width_, [&](int64_t begin, int64_t end) {
      for (; end > begin; end -= block) loop(job_, {std::max(begin, end - block), end, 0, width_});
    });
    std::memset(out.from(live_).data, 0, (batch_.rows - live_) * width_ * size_of(out.dtype));
  }

  const Batch& batch_;
  const int64_t live_, width_;
  cpu::BatchNorm job_{};
  std::vector<cpu::Buffer<double>> held_;
};

Matrix view_vector(const Call& call, const Batch& batch, const OptionalTensor& tensor,
                   const char* name) {
  if (!tensor) return {};
  const ScalarType type = tensor->scalar_type();
  require(type == ScalarType::Float || to_dtype(type) == batch.x.dtype, name,
          " must be float32 or have the dtype of x, got ", type);
  return call.vector(tensor, name, batch.width);
}

Matrix view_rows(Call& call, const Tensor& tensor, const char* name, int64_t rows, int64_t width) {
  return Operands(call, {}).view(tensor, name, rows, width, Operands::kContiguousOnCpu);
}

// All but the statistics.
Batch view_batch(Call& call, const Tensor& x, const OptionalTensor& weight,
                 const OptionalTensor& bias, const OptionalTensor& live_rows, bool training,
                 bool relu) {
  require(x.dim() == 2, "x must have shape [N, F], got ", x.sizes());
  Batch batch{x.size(0), x.size(1), {}, {}, {}, call.live_rows(live_rows), {}, training, relu};
  batch.x = view_rows(call, x, "x", batch.rows, batch.width);
  batch.weight = view_vector(call, batch, weight, "weight");
  batch.bias = view_vector(call, batch, bias, "bias");
  return batch;
}

std::tuple<Tensor, Tensor> normalize(Call& call, Batch batch, const Tracking& tracking,
                                     double eps) {
  require(eps >= 0, "eps must not be negative");
  const ScalarType type = to_scalar_type(batch.x.dtype);
  const Tensor out = call.allocate({batch.rows, batch.width}, type);
  const Tensor statistics = call.allocate({2, batch.width}, accumulator_of(type));
  batch.statistics = view_rows(call, statistics, "statistics", 2, batch.width);
  const Matrix rows = view_rows(call, out, "out", batch.rows, batch.width);
  call.gpu() ? gpu::batch_norm(call, batch, tracking, eps, rows)
             : CpuBatch(batch).forward(tracking, eps, rows);
  return {out, statistics};
}

std::tuple<Tensor, Tensor> batch_norm(const Tensor& x, const OptionalTensor& weight,
                                      const OptionalTensor& bias, const OptionalTensor& live_rows,
                                      const OptionalTensor& running_mean,
                                      const OptionalTensor& running_var,
                                      const OptionalTensor& num_batches_tracked, double momentum,
                                      double eps, bool relu) {
  Call call(x, "x");
  const Batch batch = view_batch(call, x, weight, bias, live_rows, true, relu);
  require(batch.rows != 1 || live_rows, "x must have more than one row in training");
  require(bool(running_mean) == bool(running_var), "running_mean and running_var go together");
  const auto view_running = [&](const OptionalTensor& tensor, const char* name) {
    Matrix vector = view_vector(call, batch, tensor, name);
    require(batch.width < 2 || vector.col_stride != 0,
            "running_mean and running_var are written, so they must not be broadcast");
    if (tensor) vector.data = call.writable(*tensor, name);
    return vector;
  };
  Tracking tracking{view_running(running_mean, "running_mean"),
                    view_running(running_var, "running_var"),
                    {},
                    momentum};
  if (const OptionalTensor& count = num_batches_tracked) {
    require(count->scalar_type() == ScalarType::Long && count->numel() == 1,
            "num_batches_tracked must be one int64");
    tracking.num_batches = {call.writable(*count, "num_batches_tracked"), Dtype::Int64};
  }
  return normalize(call, batch, tracking, eps);
}

std::tuple<Tensor, Tensor> batch_norm_eval(const Tensor& x, const OptionalTensor& weight,
                                           const OptionalTensor& bias,
                                           const OptionalTensor& live_rows,
                                           const Tensor& running_mean, const Tensor& running_var,
                                           double eps, bool relu) {
  Call call(x, "x");
  const Batch batch = view_batch(call, x, weight, bias, live_rows, false, relu);
  const Tracking tracking{view_vector(call, batch, running_mean, "running_mean"),
                          view_vector(call, batch, running_var, "running_var"),
                          {},
                          0};
  return normalize(call, batch, tracking, eps);
}

// The gradients of x, weight and bias.
std::tuple<Tensor, Tensor, Tensor> batch_norm_backward(
    const Tensor& grad, const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
    const OptionalTensor& live_rows, const Tensor& statistics, bool training, bool relu) {
  Call call(x, "x");
  Batch batch = view_batch(call, x, weight, bias, live_rows, training, relu);
  const ScalarType type = x.scalar_type(), accumulator = accumulator_of(type);
  require(grad.scalar_type() == type, "grad must be ", type, ", got ", grad.scalar_type());
  require(statistics.scalar_type() == accumulator, "statistics must be ", accumulator, ", got ",
          statistics.scalar_type());
  const int64_t rows = batch.rows, width = batch.width;
  const Matrix outer = view_rows(call, grad, "grad", rows, width);
  batch.statistics = view_rows(call, call.contiguous(statistics), "statistics", 2, width);

  const Tensor x_grad = call.allocate({rows, width}, type);
  const Tensor weight_grad = call.allocate({width}, weight ? weight->scalar_type() : accumulator);
  const Tensor bias_grad = call.allocate({width}, bias ? bias->scalar_type() : accumulator);
  const Gradients results{view_rows(call, x_grad, "x_grad", rows, width),
                          call.vector(weight_grad, "weight_grad", width),
                          call.vector(bias_grad, "bias_grad", width)};
  call.gpu() ? gpu::batch_norm_backward(call, batch, outer, results)
             : CpuBatch(batch).backward(outer, results);
  return {x_grad, weight_grad, bias_grad};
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

FUSED_OPS_ENTRIES(m) {
  m.impl("batch_norm", TORCH_BOX(&batch_norm));
  m.impl("batch_norm_eval", TORCH_BOX(&batch_norm_eval));
  m.impl("batch_norm_backward", TORCH_BOX(&batch_norm_backward));
}

}  // namespace fused_ops
