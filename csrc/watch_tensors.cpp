// Digests of many host tensors, by which the loader notices a change to its data set.
//
// Passing a tensor through the dispatcher takes longer than reading a small one, so the tensors
// are handed over once, and are then known by a number.

#include <torch/csrc/stable/library.h>

#include <cstring>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "parallel.h"

namespace fused_ops {
namespace {

using torch::stable::Tensor;
using Tensors = std::vector<Tensor>;

constexpr int64_t kBlockBytes = 1 << 16;   // the most that one thread hashes at a time
constexpr int64_t kSharedBytes = 1 << 20;  // a tensor of this size is worth all threads
constexpr int64_t kWorkPerTensor = 1 << 9;

// Every bit of the result depends on every bit of both words. The constants are digits of pi.
uint64_t mix(uint64_t a, uint64_t b) {
  const auto product = __uint128_t{a ^ 0x243f6a8885a308d3} * (b ^ 0x13198a2e03707344);
  return uint64_t(product) ^ uint64_t(product >> 64);
}

// Four chains of multiplications keep up with the memory, which std::hash does not.
uint64_t hash_bytes(const char* bytes, int64_t count, uint64_t seed) {
  uint64_t chains[4] = {seed, ~seed, seed + 1, ~seed - 1}, words[8];
  const auto absorb = [&] {
    for (int i = 0; i < 4; ++i) chains[i] = mix(words[2 * i], words[2 * i + 1] + chains[i]);
  };
  for (; count >= int64_t{sizeof words}; bytes += sizeof words, count -= sizeof words) {
    std::memcpy(words, bytes, sizeof words);
    absorb();
  }
  std::memset(words, 0, sizeof words);
  std::memcpy(words, bytes, count);
  absorb();
  return mix(mix(chains[0], chains[1]), mix(chains[2], chains[3]));
}

// A tensor's elements in the order of its memory, as blocks of adjacent bytes.
class Blocks {
 public:
  void read(const Tensor& tensor, uint64_t seed) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    int32_t dtype;  // as torch numbers it: the stable ABI's own names cover only some
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
    const int64_t width = aoti_torch_dtype_element_size(dtype);
    const bool on_host = tensor.is_cpu();
    data_ = static_cast<const char*>(tensor.const_data_ptr());
    const bool freed = uintptr_t(data_) == uintptr_t(tensor.storage_offset() * width);
    header = mix(seed, 2 * dtype + on_host);
    outer_.clear();
    int64_t elements = 1;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      header = mix(mix(header, sizes[dim]), strides[dim]);
      elements *= sizes[dim];
      if (sizes[dim] > 1 && strides[dim] != 0) outer_.push_back({strides[dim] * width, sizes[dim]});
    }
    std::sort(outer_.begin(), outer_.end(), std::greater());
    for (run_bytes_ = width; !outer_.empty() && outer_.back().first == run_bytes_;) {
      run_bytes_ *= outer_.back().second;
      outer_.pop_back();
    }
    int64_t runs = on_host && data_ && !freed && elements > 0;
    for (const auto& [stride, size] : outer_) runs *= size;
    blocks_per_run_ = (run_bytes_ + kBlockBytes - 1) / kBlockBytes;
    count = runs * blocks_per_run_;
    bytes = runs * run_bytes_;
  }

  uint64_t hash(int64_t begin, int64_t end) const {
    uint64_t sum = 0;
    for (int64_t block = begin; block < end; ++block) {
      const int64_t skipped = block % blocks_per_run_ * kBlockBytes;
      const char* first = data_ + skipped;
      int64_t run = block / blocks_per_run_;
      for (const auto& [stride, size] : outer_) {
        first += run % size * stride;
        run /= size;
      }
      sum += hash_bytes(first, std::min(kBlockBytes, run_bytes_ - skipped), mix(header, block));
    }
    return sum;
  }

  uint64_t header;  // a hash of all but the elements
  int64_t count, bytes;

 private:
  const char* data_;
  int64_t run_bytes_, blocks_per_run_;
  std::vector<std::pair<int64_t, int64_t>> outer_;  // each dimension's stride in bytes, and size
};

// It is a sum, so it does not depend on which thread reads what.
uint64_t digest(const Tensors& tensors) {
  std::atomic<uint64_t> total = 0;
  std::mutex mutex;
  std::vector<Blocks> large;
  for_each_range(tensors.size(), kWorkPerTensor, [&](int64_t begin, int64_t end) {
    Blocks blocks;
    uint64_t sum = 0;
    for (int64_t place = begin; place < end; ++place) {
      blocks.read(tensors[place], place);
      sum += blocks.header;
      if (blocks.bytes < kSharedBytes) {
        sum += blocks.hash(0, blocks.count);
      } else {
        const std::lock_guard lock(mutex);
        large.push_back(blocks);
      }
    }
    total += sum;
  });
  for (const Blocks& blocks : large) {
    for_each_range(blocks.count, blocks.bytes / blocks.count,
                   [&](int64_t begin, int64_t end) { total += blocks.hash(begin, end); });
  }
  return total;
}

struct Watches {
  std::mutex mutex;
  std::unordered_map<int64_t, std::shared_ptr<const Tensors>> by_number;
  int64_t last = 0;
};

// Never destroyed: at the program's end, tensors must not be freed after torch has shut down.
Watches& watches = *new Watches;

int64_t watch_tensors(Tensors tensors) {
  const std::lock_guard lock(watches.mutex);
  watches.by_number[++watches.last] = std::make_shared<const Tensors>(std::move(tensors));
  return watches.last;
}

// Tensors are freed outside the lock, since that may wait for Python's.
std::shared_ptr<const Tensors> find(int64_t watch, bool remove) {
  const std::lock_guard lock(watches.mutex);
  const auto found = watches.by_number.find(watch);
  if (found == watches.by_number.end()) throw std::invalid_argument("there is no such watch");
  const auto tensors = found->second;
  if (remove) watches.by_number.erase(found);
  return tensors;
}

int64_t digest_watched(int64_t watch) { return digest(*find(watch, false)); }

void end_watch(int64_t watch) { find(watch, true); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def("watch_tensors(Tensor[] tensors) -> int");
  m.def("digest_watched(int watch) -> int");
  m.def("end_watch(int watch) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CompositeExplicitAutograd, m) {
  m.impl("watch_tensors", TORCH_BOX(&watch_tensors));
  m.impl("digest_watched", TORCH_BOX(&digest_watched));
  m.impl("end_watch", TORCH_BOX(&end_watch));
}

}  // namespace fused_ops
