#include "gpu.h"

#include <algorithm>
#include <map>
#include <stdexcept>

#include "binaries.h"

namespace fused_ops::gpu {
namespace {

struct StandIn {
  explicit StandIn(Resolver resolve) : driver(resolve), gpu(driver, 0) {}
  Driver driver;
  Gpu gpu;
};

std::atomic<StandIn*> stand_in = nullptr;

}  // namespace

// Puts the thread in this GPU's context, unless it is in one already. A new thread has none.
class Gpu::Current {
 public:
  explicit Current(const Gpu& gpu) : driver_(gpu.driver_) {
    int index = -1;
    pushed_ = driver_.context_device(&index) != 0 || index != gpu.index_;
    if (pushed_) driver_.check(driver_.push_context(gpu.primary_context_));
  }
  Current(const Current&) = delete;
  ~Current() {
    Handle popped;
    if (pushed_) driver_.pop_context(&popped);
  }

 private:
  const Driver& driver_;
  bool pushed_;
};

Gpu::Gpu(const Driver& driver, int index) : driver_(driver), index_(index) {
  const auto ask = [&](DeviceAttribute attribute) {
    int value = 0;
    driver.check(driver.device_attribute(&value, attribute, index));
    return value;
  };
  architecture = 10 * ask(kMajorCapability) + ask(kMinorCapability);
  multiprocessors = ask(kMultiprocessors);
  l2_bytes = ask(kL2Bytes);
  driver.check(driver.retain_primary_context(&primary_context_, index));
}

Gpu* Gpu::find(int index) {
  if (index < 0) {
    StandIn* found = stand_in;
    return found ? &found->gpu : nullptr;
  }
  // Never destroyed: another thread may still launch while the process exits.
  static const Driver& driver = *new Driver(resolve_in_cuda);
  static auto& gpus = *new std::map<int, Gpu>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  return &gpus.try_emplace(index, driver, index).first->second;
}

Gpu::Kernel& Gpu::load(std::string_view request) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = kernels_.find(request); found != kernels_.end()) return found->second;
  }
  const Binary binary = fetch_binary(std::string(request));
  Handle module, function;
  driver_.check(driver_.load_module(&module, binary.image.data()));
  driver_.check(driver_.module_function(&function, module, binary.symbol.c_str()));
  constexpr unsigned kSharedBytesUnasked = 48 << 10;
  if (binary.shared_bytes > kSharedBytesUnasked) {
    driver_.check(
        driver_.set_function_attribute(function, kMaxDynamicSharedBytes, binary.shared_bytes));
  }

  const std::lock_guard lock(mutex_);
  const auto [place, is_new] = kernels_.try_emplace(requests_.emplace_back(request));
  Kernel& kernel = place->second;
  if (is_new) {
    // Every supported GPU holds this many threads of 64 registers on a multiprocessor.
    constexpr int64_t kResidentThreads = 1024;
    kernel.function = function;
    kernel.threads = binary.threads;
    kernel.shared_bytes = binary.shared_bytes;
    kernel.resident = multiprocessors * kResidentThreads / binary.threads;
  }
  return kernel;
}

void Gpu::launch(std::string_view request, int64_t programs, Schedule schedule, void** parameters) {
  const Current current(*this);
  Kernel& kernel = load(request);
  const bool together = schedule == Schedule::kTogether;
  if (together) programs = std::min<int64_t>(programs, kernel.resident);
  if (programs >> 31) {
    throw std::invalid_argument("the input needs " + std::to_string(programs) +
                                " GPU programs, more than one launch has");
  }
  LaunchAttribute attribute{
      together ? LaunchAttribute::kCooperative : LaunchAttribute::kOverlapsPredecessor, {1}};
  LaunchConfig config{{unsigned(programs), 1, 1},
                      {kernel.threads, 1, 1},
                      kernel.shared_bytes,
                      nullptr,
                      &attribute,
                      schedule != Schedule::kInTurn};
  if (driver_.current_stream(index_, &config.stream) != 0) {
    throw std::runtime_error("torch has no current stream on cuda:" + std::to_string(index_));
  }
  Status status = driver_.launch(&config, kernel.function, parameters, nullptr);
  // Under MPS or a green context the process has fewer multiprocessors than the GPU.
  while (status == kCooperativeLaunchTooLarge && config.grid[0] > 1) {
    kernel.resident = config.grid[0] /= 2;
    status = driver_.launch(&config, kernel.function, parameters, nullptr);
  }
  driver_.check(status);
}

size_t Gpu::free_bytes() {
  const Current current(*this);
  size_t free = 0, total = 0;
  driver_.check(driver_.memory_info(&free, &total));
  return free;
}

// For tests, while no operator runs: sends CPU tensors down the GPU's plans, to the driver whose
// functions `resolve` finds. Null ends that.
extern "C" [[gnu::visibility("default")]] void fused_ops_stand_in_for_gpu(Resolver resolve) {
  delete stand_in.exchange(resolve ? new StandIn(resolve) : nullptr);
}

}  // namespace fused_ops::gpu
