// The one way to run a Triton kernel. A plan names the kernel, gives its arguments in order, sets
// its CONSTANTS and, in lower case, Triton's options, and runs it.
//
// As it goes, a Launch writes a line of text that describes all that the binary depends on: the
// constants, each pointer's dtype and 16-byte alignment, and whether the integers fit 32 bits.
// That line finds the loaded kernel, or asks for it. Sizes are not in it, so new shapes compile
// nothing.
#pragma once

#include <array>
#include <initializer_list>
#include <stdexcept>
#include <string_view>

#include "../views.h"
#include "gpu.h"

namespace fused_ops::gpu {

class Launch {
 public:
  // `kernel` is "module.function" in triton_ops.
  Launch(Gpu& gpu, std::string_view kernel);

  // Sets VEC, the elements in one access; see triton_ops/tiles.py. It comes before the arguments.
  Launch& in_vectors_of(int64_t vec);

  // Arguments. The kernel gets None for an absent one.

  // (pointer, batch stride, row stride, column stride), the first two in vectors.
  Launch& matrices(std::initializer_list<Matrix> matrices);
  Launch& matrix(const Matrix& matrix, int64_t vec);
  // (pointer, stride between columns), at any alignment.
  Launch& vectors(std::initializer_list<Matrix> vectors);
  Launch& pointers(std::initializer_list<Matrix> arrays);
  // For what is read an element at a time, where alignment would only make more kernels.
  Launch& unaligned(std::initializer_list<Matrix> arrays);
  Launch& integers(std::initializer_list<int64_t> values);
  Launch& real(double value);
  // The arguments between these two are one tuple.
  Launch& begin_tuple();
  Launch& end_tuple();

  Launch& set(std::string_view name, int64_t value);
  Launch& flag(std::string_view name, bool value);
  Launch& word(std::string_view name, std::string_view value);
  Launch& warps(int64_t count) { return set("num_warps", count); }
  Launch& registers(int64_t most) { return set("maxnreg", most); }

  // Sets OVERLAP, and lets the kernel start early if the GPU can. It must then call gdc_wait.
  Launch& overlapping();
  // For a kernel with barriers, which must work with any number of programs.
  Launch& together();

  void run(int64_t programs);

 private:
  static constexpr size_t kMaxParameters = 96, kLongestRequest = 2048;

  // Appending to a std::string would take a tenth of a small call.
  void write(std::string_view text) {
    if (text.size() > kLongestRequest - length_) throw std::length_error("a launch is too long");
    length_ += text.copy(&request_[length_], text.size());
  }
  void add(std::string_view type, int64_t bits);
  void add_pointer(const Matrix& array, bool may_be_aligned);
  bool add_if_absent(const Matrix& operand);

  Gpu& gpu_;
  std::array<char, kLongestRequest + 1> request_;
  std::array<int64_t, kMaxParameters> values_;
  size_t length_ = 0, count_ = 0;
  int64_t vec_ = 1, largest_ = 0;
  Schedule schedule_ = Schedule::kInTurn;
};

}  // namespace fused_ops::gpu
