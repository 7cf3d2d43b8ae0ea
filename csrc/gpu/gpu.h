// One GPU: what plans ask about it, and the kernels that are loaded on it.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "driver.h"

namespace fused_ops::gpu {

// How a launch may share the GPU.
enum class Schedule {
  kInTurn,
  kOverlapping,  // it may start while the kernel before it drains, and waits for that by itself
  kTogether,     // all its programs run at once; it gets fewer of them if no more fit
};

class Gpu {
 public:
  Gpu(const Driver& driver, int index);

  // The GPU of that CUDA index. For the CPU's index, -1, it is null unless a test stands in for
  // one.
  static Gpu* find(int index);

  // Runs the kernel that `request` describes on the current stream, and first loads it if need be.
  void launch(std::string_view request, int64_t programs, Schedule schedule, void** parameters);

  // Throws the error that has spoilt the GPU's context, if one has.
  size_t free_bytes();

  int architecture;  // 90 for compute capability 9.0
  int64_t multiprocessors, l2_bytes;

 private:
  struct Kernel {
    Handle function;
    unsigned threads, shared_bytes;
    std::atomic<int64_t> resident;  // programs that are known or believed to fit at once
  };
  class Current;

  Kernel& load(std::string_view request);

  const Driver& driver_;
  const int index_;
  Handle primary_context_;
  std::mutex mutex_;
  std::deque<std::string> requests_;  // which the keys below point into
  std::unordered_map<std::string_view, Kernel> kernels_;
};

}  // namespace fused_ops::gpu
