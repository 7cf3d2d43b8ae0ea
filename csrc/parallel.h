// Tasks on torch's thread pool. No result may depend on which thread runs which task.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <exception>
#include <vector>

namespace fused_ops {

inline int64_t num_threads() { return torch::stable::get_num_threads(); }

// How many tasks to cut `work` element operations into: several a thread, to even out their
// speeds, but none so small that waking a thread costs more.
inline int64_t num_tasks(int64_t work) {
  constexpr int64_t kMinTaskWork = 1 << 16, kTasksPerThread = 4;
  const int64_t threads = num_threads();
  return threads == 1 ? 1 : std::clamp<int64_t>(work / kMinTaskWork, 1, threads * kTasksPerThread);
}

// Calls f(task) for each task in [0, tasks). A thread starts on the same share of them at every
// call, and so finds their data in its own cache. Then it helps with the others' shares.
template <class F>
void for_each_task(int64_t tasks, const F& f) {
  const int64_t workers = std::min(tasks, num_threads());
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) f(task);
    return;
  }
  struct alignas(128) Share {  // on cache lines of its own
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Share> shares(workers);
  for (int64_t worker = 0; worker < workers; ++worker) {
    shares[worker].next.store(tasks * worker / workers, std::memory_order_relaxed);
    shares[worker].end = tasks * (worker + 1) / workers;
  }
  // An exception would lose its message on the way through the stable ABI.
  std::exception_ptr error;
  std::atomic<bool> failed = false;
  // torch.set_flush_denormal reaches only the thread that calls it.
  std::fenv_t callers;
  std::fegetenv(&callers);
  torch::stable::parallel_for(0, workers, 1, [&](int64_t worker, int64_t) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    try {
      for (int64_t turn = 0; turn < workers; ++turn) {
        Share& share = shares[(worker + turn) % workers];
        while (share.next.load(std::memory_order_relaxed) < share.end) {
          if (const int64_t task = share.next++; task < share.end) f(task);
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
    std::fesetenv(&own);
  });
  if (error) std::rethrow_exception(error);
}

// Calls f(begin, end) on ranges that cover [0, count), where each item costs `cost`.
template <class F>
void for_each_range(int64_t count, int64_t cost, const F& f) {
  const int64_t tasks = std::min(count, num_tasks(count * cost));
  for_each_task(tasks, [&](int64_t task) { f(count * task / tasks, count * (task + 1) / tasks); });
}

// The same over [batches, count], as f(batch, begin, end).
template <class F>
void for_each_batch_range(int64_t batches, int64_t count, int64_t cost, const F& f) {
  for_each_range(batches * count, cost, [&](int64_t begin, int64_t end) {
    for (int64_t batch = begin / count; batch * count < end; ++batch) {
      const int64_t start = batch * count;
      f(batch, std::max<int64_t>(begin - start, 0), std::min(end - start, count));
    }
  });
}

}  // namespace fused_ops
