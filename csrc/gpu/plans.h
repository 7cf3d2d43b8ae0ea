// A plan chooses an operator's tiles and launches its kernels. Its operands have been checked, and
// its results allocated and found not to be empty. Each is defined in the file of its operator.
#pragma once

#include "../aggregation.h"
#include "../attention.h"
#include "../batch_norm.h"
#include "../call.h"
#include "../col_sum.h"

namespace fused_ops::gpu {

// `out` is floating or int64. Reads may begin at an aligned address before x, within `storage`.
void col_sum(Call&, const Matrix& x, int64_t rows, std::vector<Axis> axes,
             std::optional<int64_t> ks, const Matrix& out, const void* storage);

// Groups the edges by edge_index[row_axis] into `csr`, and copies them to `snapshot` if given.
void sort_edges(Call&, const Tensor& edge_index, int row_axis, bool presorted, const Csr& csr,
                const Matrix& snapshot);
struct SortedGraph {
  Matrix snapshot;
  Csr by_target;
  std::optional<Csr> by_source = {};
};
// Redoes `graph` if edge_index differs from its snapshot. It is first copied from any `original`.
void refresh_edges(Call&, const Tensor& edge_index, const SortedGraph& graph,
                   const SortedGraph* original);

void aggregate(Call&, const Aggregation&, int64_t batches, const Matrix& out);
// Long rows are cut at multiples of this many edges; see triton_ops/aggregate.py.
int64_t choose_piece_edges(int64_t num_edges);
// Finishes the long rows of `out` from the `partials` of their pieces, and audits the csr.
void merge_pieces(Call&, const Aggregation&, int64_t batches, int64_t vec, const Matrix& partials,
                  const Matrix& out);
void edge_gate(Call&, const EdgeGate&, int64_t batches, int64_t num_edges);
void row_dot(Call&, const RowDot&, int64_t batches, int64_t num_pairs);

void head_terms(Call&, const HeadTerms&);
void head_terms_backward(Call&, const HeadTerms&);
void scores(Call&, const Scores&);
void leaky_grads(Call&, const LeakyGrads&);
void row_softmax(Call&, const RowSoftmax&);

// Wider weights would crowd the gather out of shared memory, and cuBLAS then wins.
constexpr int64_t kWidestLayer = 64;
void gin_layer(Call&, const Aggregation&, int64_t batches, const Linear& first,
               const Linear& second, bool tf32, const Matrix& out);

// The rows of a batch of graphs. Those from `live_rows` on are padding.
struct Pooling {
  Tensor batch;
  Matrix live_rows;
  int64_t batches, num_rows, size, width;
};
void pool(Call&, const Pooling&, Reduction, const Matrix& x, const Matrix& out,
          const Matrix& counts);
// `counts` has one column if `one_count`.
void unpool(Call&, const Pooling&, const Matrix& grad, const Matrix& counts, bool one_count,
            const Gate& gate, const Matrix& out);

void batch_norm(Call&, const Batch&, const Tracking&, double eps, const Matrix& out);
void batch_norm_backward(Call&, const Batch&, const Matrix& grad, const Gradients&);

// The tables are contiguous, and so is `out`.
void lookup(Call&, const Tensor& codes, const std::vector<Matrix>& tables, Sizes sizes,
            int64_t width, const Matrix& out);
void lookup_backward(Call&, const Matrix& grad, const Tensor& codes, Sizes sizes, int64_t width,
                     Matrix out);

// Copies segments of `source` [planes, length, inner] to `out` [planes, size, inner].
struct Segments {
  Matrix source, out, starts, offsets, increments;  // the last is [count, planes * inner]
  int64_t count, planes, length, size, inner;
};
void gather_segments(Call&, const Segments&);

// `bytes` adjacent bytes, to be cut into runs of `length` that lie `spacing` apart.
struct Runs {
  void *to, *from;
  int64_t bytes, length, spacing;
};
struct Count {
  int64_t* place;
  int64_t value;
};
void copy_into_padded(Call&, const std::vector<Runs>&, const std::vector<Count>&);

}  // namespace fused_ops::gpu
