#include "launch.h"

#include <charconv>
#include <cstring>

namespace fused_ops::gpu {

using namespace std::string_view_literals;

Launch::Launch(Gpu& gpu, std::string_view kernel) : gpu_(gpu) { write(kernel); }

void Launch::add(std::string_view type, int64_t bits) {
  write(type);
  values_.at(count_++) = bits;
}

void Launch::add_pointer(const Matrix& array, bool may_be_aligned) {
  static constexpr std::string_view kTypes[] = {" *fp64", " *fp32", " *bf16", " *fp16", " *i64",
                                                " *i32",  " *i16",  " *i8",   " *u8"};
  const auto address = reinterpret_cast<intptr_t>(array.data);
  add(kTypes[static_cast<int>(array.dtype)], address);
  if (may_be_aligned && address % 16 == 0) write(":16");
}

bool Launch::add_if_absent(const Matrix& operand) {
  if (!operand) write(" -");
  return !operand;
}

Launch& Launch::in_vectors_of(int64_t vec) { return set("VEC", vec_ = vec); }

Launch& Launch::matrices(std::initializer_list<Matrix> matrices) {
  for (const Matrix& each : matrices) matrix(each, vec_);
  return *this;
}

Launch& Launch::matrix(const Matrix& matrix, int64_t vec) {
  if (add_if_absent(matrix)) return *this;
  begin_tuple().add_pointer(matrix, true);
  const int shift = __builtin_ctzll(vec);
  integers({matrix.batch_stride >> shift, matrix.row_stride >> shift, matrix.col_stride});
  return end_tuple();
}

Launch& Launch::vectors(std::initializer_list<Matrix> vectors) {
  for (const Matrix& vector : vectors) {
    if (add_if_absent(vector)) continue;
    begin_tuple().unaligned({vector}).integers({vector.col_stride}).end_tuple();
  }
  return *this;
}

Launch& Launch::pointers(std::initializer_list<Matrix> arrays) {
  for (const Matrix& array : arrays) {
    if (!add_if_absent(array)) add_pointer(array, true);
  }
  return *this;
}

Launch& Launch::unaligned(std::initializer_list<Matrix> arrays) {
  for (const Matrix& array : arrays) {
    if (!add_if_absent(array)) add_pointer(array, false);
  }
  return *this;
}

Launch& Launch::integers(std::initializer_list<int64_t> values) {
  for (const int64_t value : values) {
    add(" i", value);
    largest_ = std::max(largest_, value);
  }
  return *this;
}

Launch& Launch::real(double value) {
  int64_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  add(" fp64", bits);
  return *this;
}

Launch& Launch::begin_tuple() {
  write(" (");
  return *this;
}

Launch& Launch::end_tuple() {
  write(" )");
  return *this;
}

Launch& Launch::word(std::string_view name, std::string_view value) {
  for (const std::string_view part : {" "sv, name, "="sv, value}) write(part);
  return *this;
}

Launch& Launch::set(std::string_view name, int64_t value) {
  char digits[20];
  return word(name, {digits, size_t(std::to_chars(digits, std::end(digits), value).ptr - digits)});
}

Launch& Launch::flag(std::string_view name, bool value) {
  return word(name, value ? "True" : "False");
}

Launch& Launch::overlapping() {
  const bool can = gpu_.architecture >= 90;
  if (can) schedule_ = Schedule::kOverlapping;
  return flag("OVERLAP", can);
}

Launch& Launch::together() {
  schedule_ = Schedule::kTogether;
  return *this;
}

void Launch::run(int64_t programs) {
  if (programs == 0) return;
  // Half of int32's range, so that a kernel may add two of its integers without widening them.
  // Sizes may count vectors.
  set("bits", largest_ >= (1 << 30) / vec_ ? 64 : 32).set("sm", gpu_.architecture);
  // Triton appends two pointers to scratch memory, which our kernels never ask for.
  add("", 0);
  add("", 0);
  // The driver reads each parameter at its own width, and the low half of an integer comes first.
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  std::array<void*, kMaxParameters> parameters;
  for (size_t place = 0; place < count_; ++place) parameters[place] = &values_[place];
  gpu_.launch({request_.data(), length_}, programs, schedule_, parameters.data());
}

}  // namespace fused_ops::gpu
