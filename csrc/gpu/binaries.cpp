#include "binaries.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace fused_ops::gpu {
namespace {

// Points `reply` at a binary and returns its length, or at a message and returns a negative number.
using Compiler = int64_t (*)(const char* request, const char** reply);
std::atomic<Compiler> compiler = nullptr;

// A line of "symbol threads shared_bytes image_bytes", and then the image.
Binary read_binary(std::istream& in, const std::string& origin) {
  constexpr size_t kLargestImage = 1 << 28;
  Binary binary{};
  size_t size = 0;
  in >> binary.symbol >> binary.threads >> binary.shared_bytes >> size;
  if (in.get() == '\n' && size <= kLargestImage) {
    binary.image.resize(size);
    if (in.read(binary.image.data(), size)) return binary;
  }
  throw std::runtime_error(origin + " is damaged");
}

// Each binary follows a line that holds its request.
Binary read_saved(const std::string& request) {
  Dl_info library;
  dladdr(&compiler, &library);
  const std::string path = std::string(library.dli_fname) + ".kernels";
  std::ifstream file(path, std::ios::binary);
  for (std::string line; std::getline(file, line);) {
    Binary binary = read_binary(file, path);
    if (line == request) return binary;
  }
  throw std::runtime_error(
      "fused_ops has no Python to compile a GPU kernel, and " + path +
      " does not hold it. In Python, run an input like this one on such a GPU, call "
      "fused_ops.save_kernels, and load the library that it returns. The kernel is: " +
      request);
}

}  // namespace

Binary fetch_binary(const std::string& request) {
  const Compiler compile = compiler;
  if (!compile) return read_saved(request);
  const char* reply = "the compiler of GPU kernels was interrupted";
  const int64_t length = compile(request.c_str(), &reply);
  if (length <= 0) throw std::runtime_error(reply);
  std::istringstream in(std::string(reply, length));
  return read_binary(in, "a compiled kernel");
}

extern "C" [[gnu::visibility("default")]] void fused_ops_set_compiler(Compiler compile) {
  compiler = compile;
}

}  // namespace fused_ops::gpu
