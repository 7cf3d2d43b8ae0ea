// The loops that are compiled once per instruction set, and what they are given.
// Each runs on one thread; the operators in csrc/ share the work out.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "../aggregation.h"
#include "../attention.h"
#include "../views.h"

namespace fused_ops::cpu {

struct AlignedDelete {
  void operator()(void* data) const { ::operator delete(data, std::align_val_t{64}); }
};

// Uninitialised memory that starts on a cache line.
template <class T>
using Buffer = std::unique_ptr<T, AlignedDelete>;

template <class T>
Buffer<T> make_buffer(int64_t count) {
  return Buffer<T>(static_cast<T*>(::operator new(count * sizeof(T), std::align_val_t{64})));
}

// A Linear whose parameters are laid out for one instruction set's matrix product.
struct PackedLinear {
  Linear source;
  Buffer<void> values;
};

struct LayerKernels {
  PackedLinear (*pack)(const Linear&, Dtype dtype);
  void (*run)(const Aggregation&, const PackedLinear& first, const PackedLinear& second,
              int64_t row_begin, int64_t row_end, Matrix out);
};

// col_sum never gives a kernel more columns than this, so that their sums stay in L1.
constexpr int64_t kMaxSumColumns = 4096;

// Rows [begin, end) and columns [col, col + width) of a matrix.
struct Tile {
  int64_t begin, end, col, width;
};

// y = relu((x - mean) * scale + bias), whose gradient with respect to x is
// (g - grad_mean - (x - mean) * slope) * scale, where g is `grad` behind the ReLU's mask.
// x, grad and out share a dtype, and their columns are contiguous. The rest are accumulators, one
// for each column; grad_mean and slope are null if the statistics do not depend on x.
struct BatchNorm {
  Matrix x, grad, out;
  const void *mean, *scale, *bias, *grad_mean, *slope;
  bool relu;
};

// out[n] = the sum over c of tables[c][codes[n, c]]. The matrices share a dtype, and their columns
// are contiguous.
struct Lookup {
  struct Table {
    Indices codes;
    int64_t size;
    Matrix rows;  // absent in the backward pass
  };
  std::vector<Table> tables;
  Matrix features;  // out, or its gradient
};

struct Kernels {
  const char* name;
  // Adds up `rows` rows into one. With `fold`, x is contiguous and may be read as wider rows.
  // `result` is the operator's dtype, which `out`, a partial sum, may be wider than.
  void (*col_sum)(Matrix x, int64_t rows, int64_t cols, bool fold, Dtype result, Matrix out);
  // Writes the sum of the messages on edges [begin, end), all of `row`, to total[width].
  void (*reduce_piece)(const Aggregation&, int64_t row, int64_t begin, int64_t end, double* total);
  void (*aggregate)(const Aggregation&, int64_t row_begin, int64_t row_end, Matrix out);
  void (*edge_gate)(const EdgeGate&, int64_t begin, int64_t end);
  void (*row_dot)(const RowDot&, int64_t begin, int64_t end);
  // Of the sorted edges [begin, end).
  void (*scores)(const Scores&, int64_t begin, int64_t end);
  // Each run is a whole row, which is stored. Or else one run is a piece, and `partials` gets its
  // share of grad_own and then of att_terms.
  void (*leaky_grads)(const LeakyGrads&, const Run* runs, int64_t count, double* partials);
  void (*head_terms)(const HeadTerms&, int64_t row_begin, int64_t row_end);
  void (*head_terms_backward)(const HeadTerms&, int64_t chunk_begin, int64_t chunk_end);
  // Two rows of sums: of d and d * d, where d = x - x[0]; and of g and g * (x - mean).
  void (*sum_moments)(const BatchNorm&, Tile, Matrix out);
  void (*sum_gradients)(const BatchNorm&, Tile, Matrix out);
  void (*normalize)(const BatchNorm&, Tile);
  void (*normalize_backward)(const BatchNorm&, Tile);
  void (*lookup)(const Lookup&, Tile);
  // A row of sums for each row of each table.
  void (*sum_by_code)(const Lookup&, Tile, Matrix out);
  // Converts one row, of any floating type and stride, to float64 and back.
  void (*read_row)(const Matrix& from, int64_t width, double* to);
  void (*write_row)(const double* from, int64_t width, const Matrix& to);
  LayerKernels gin_layer;
};

extern const Kernels kBaseline;
#ifdef __x86_64__
extern const Kernels kAvx2, kAvx512;
#if __GNUC__ >= 11 || __clang_major__ >= 12
#define FUSED_OPS_BF16
extern const LayerKernels kAvx512Bf16Layer, kAmxLayer;  // for bfloat16 alone
#endif
#endif

}  // namespace fused_ops::cpu
