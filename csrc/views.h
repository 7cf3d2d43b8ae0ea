// What the loops and the GPU's plans know of tensors: raw pointers, strides and element types.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>

namespace fused_ops {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

enum class Dtype { Float64, Float32, BFloat16, Float16, Int64, Int32, Int16, Int8, UInt8 };

inline constexpr int64_t kElementSizes[] = {8, 4, 2, 2, 8, 4, 2, 1, 1};
constexpr int64_t size_of(Dtype dtype) { return kElementSizes[static_cast<int>(dtype)]; }

constexpr bool is_float(Dtype dtype) { return dtype <= Dtype::Float16; }
constexpr Dtype widest(std::initializer_list<Dtype> floats) { return std::min(floats); }

// A strided [batch, rows, cols] array, or an absent operand. Strides count elements.
struct Matrix {
  void* data = nullptr;
  Dtype dtype = Dtype::Float32;
  int64_t row_stride = 0;
  int64_t col_stride = 1;
  int64_t batch_stride = 0;

  explicit operator bool() const { return data != nullptr; }

  template <class T>
  T* row(int64_t index) const {
    return static_cast<T*>(data) + index * row_stride;
  }

  Matrix advanced(int64_t elements) const {
    Matrix view = *this;
    if (data) view.data = static_cast<char*>(data) + elements * size_of(dtype);
    return view;
  }
  Matrix from(int64_t row, int64_t col = 0) const {
    return advanced(row * row_stride + col * col_stride);
  }
  Matrix batch(int64_t index) const { return advanced(index * batch_stride); }
};

// relu((in @ weight.T + bias) * scale + shift). The vectors are one-row matrices, or absent.
struct Linear {
  Matrix weight, bias, scale, shift;
  int64_t in_width, out_width;
  bool relu;
};

// A strided int32 or int64 vector of node indices. An absent one is the identity.
struct Indices {
  const void* data = nullptr;
  bool is_int64 = false;
  int64_t stride = 1;

  // Another thread may be rewriting them. Volatile keeps the compiler from reading an index again
  // after it has been checked.
  int64_t operator[](int64_t position) const {
    if (!data) return position;
    return is_int64 ? static_cast<const volatile int64_t*>(data)[position * stride]
                    : static_cast<const volatile int32_t*>(data)[position * stride];
  }
};

constexpr bool in_range(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_damaged_csr() {
  throw std::invalid_argument("csr is damaged, or was sorted for a graph of another size");
}

// Sorted edges [begin, end), all of one row.
struct Run {
  int64_t row, begin, end;
};

// Edges grouped by the row that receives them, in their original order within a row.
// The four arrays lie back to back in one int32 tensor; triton_ops/csr.py has the same layout.
struct Csr {
  static constexpr int64_t kMarkSpacing = 64;

  int32_t* rowptr;  // [num_rows + 1] where each row's edges start
  int32_t* marks;   // the row of every 64th edge: finds long rows without a scan
  int32_t* col;     // [num_edges] the node that each edge reads
  int32_t* ids;     // [num_edges] each edge's place in edge_index; may be null
  int64_t num_rows, num_cols, num_edges;

  static constexpr int64_t length(int64_t num_rows, int64_t num_edges, bool with_ids) {
    return num_rows + 1 + ceil_div(num_edges, kMarkSpacing) + num_edges * (with_ids ? 2 : 1);
  }

  static Csr unpack(int32_t* data, int64_t rows, int64_t cols, int64_t edges, bool with_ids) {
    int32_t* marks = data + rows + 1;
    int32_t* col = marks + ceil_div(edges, kMarkSpacing);
    return {data, marks, col, with_ids ? col + edges : nullptr, rows, cols, edges};
  }

  int64_t degree(int64_t row) const { return int64_t{rowptr[row + 1]} - rowptr[row]; }

  // Entries that are checked as they are read.
  Run run(int64_t row) const {
    const int64_t end = checked(rowptr + row + 1, num_edges + 1);
    return {row, checked(rowptr + row, end + 1), end};
  }
  int64_t column(int64_t at) const { return checked(col + at, num_cols); }
  int64_t id(int64_t at) const { return checked(ids + at, num_edges); }

  static int64_t checked(const volatile int32_t* entry, int64_t size) {
    const int64_t value = *entry;
    if (!in_range(value, size)) throw_damaged_csr();
    return value;
  }
};

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_bad_row_index() {
  throw std::out_of_range("an edge names a node that is not a row of the features");
}

}  // namespace fused_ops
