// Where compiled kernels come from: Triton if there is a Python, or else a file that was saved
// beside this library. triton_ops/binaries.py defines the requests and writes the binaries.
#pragma once

#include <string>

namespace fused_ops::gpu {

struct Binary {
  std::string symbol, image;
  unsigned threads, shared_bytes;
};

// May take seconds and Python's lock, so the caller must hold no lock of its own.
Binary fetch_binary(const std::string& request);

}  // namespace fused_ops::gpu
