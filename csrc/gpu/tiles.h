// What the plans share: sizes of accesses and tiles. See triton_ops/tiles.py.
#pragma once

#include "../aggregation.h"
#include "launch.h"

namespace fused_ops::gpu {

constexpr int64_t kWarp = 32;               // threads
constexpr int64_t kAccessBytes = 16;        // the widest load or store of a thread
constexpr int64_t kRegisterFile = 1 << 16;  // of a multiprocessor, on every supported GPU

constexpr int64_t next_power_of_2(int64_t n) {
  return n <= 1 ? 1 : int64_t{1} << (64 - __builtin_clzll(n - 1));
}

constexpr int64_t between(int64_t lowest, int64_t value, int64_t highest) {
  return std::min(std::max(lowest, value), highest);
}

constexpr Dtype accumulator_of(Dtype dtype) {
  return dtype == Dtype::Float64 ? dtype : Dtype::Float32;
}

// The widest VEC that all these matrices allow, and that makes one access of the first.
inline int64_t widest_vec(int64_t width, std::initializer_list<Matrix> matrices) {
  int64_t multiples = width | kAccessBytes / size_of(matrices.begin()->dtype);
  for (const Matrix& matrix : matrices) {
    if (matrix.col_stride != 1 || uintptr_t(matrix.data) % kAccessBytes) return 1;
    multiples |= matrix.batch_stride | matrix.row_stride;
  }
  return multiples & -multiples;  // the largest power of two that divides them all
}

struct Tile {
  int64_t rows, cols;
};

// Gives each thread one access, and a row at most one warp.
inline Tile tile_for(int64_t width, int64_t vec, int64_t warps) {
  const int64_t lanes = std::min(next_power_of_2(width / vec), kWarp);
  return {kWarp * warps / lanes, lanes * vec};
}

inline Matrix as_array(const Indices& indices) {
  return {const_cast<void*>(indices.data), indices.is_int64 ? Dtype::Int64 : Dtype::Int32};
}

inline Matrix as_array(const Csr& csr) { return {csr.rowptr, Dtype::Int32}; }

// For the constant REDUCE.
inline const char* name_of(Reduction reduction) {
  constexpr const char* kNames[] = {"sum", "mean", "max", "min"};
  return kNames[static_cast<int>(reduction)];
}

}  // namespace fused_ops::gpu
