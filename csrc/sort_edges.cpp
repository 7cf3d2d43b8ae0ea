#include "cpu/sort_edges.h"

#include "parallel.h"
#include "tensors.h"

namespace fused_ops {
namespace {

// Calls f(list) with the edges as their own index type, grouped by edge_index[row_axis].
template <class F>
void with_edge_list(const Tensor& edge_index, int row_axis, const F& f) {
  const auto call = [&](auto index) {
    using Index = decltype(index);
    const Index* data = static_cast<const Index*>(elements(edge_index, "edge_index"));
    const int64_t axis_stride = data ? edge_index.stride(0) : 0;
    f(cpu::EdgeList<Index>{data + row_axis * axis_stride, data + (1 - row_axis) * axis_stride,
                           edge_index.stride(1), row_axis});
  };
  edge_index.scalar_type() == ScalarType::Long ? call(int64_t{}) : call(int32_t{});
}

int64_t count_edges(const Tensor& edge_index) {
  const ScalarType type = edge_index.scalar_type();
  require(type == ScalarType::Long || type == ScalarType::Int, "edge_index must be int64 or int32");
  require(edge_index.dim() == 2 && edge_index.size(0) == 2, "edge_index must have shape [2, E]");
  require_within_limits(edge_index.size(1), "edges");
  return edge_index.size(1);
}

Tensor sort_edges(const Tensor& edge_index, int64_t num_rows, int64_t num_cols, bool transposed,
                  bool with_ids, bool presorted) {
  const int64_t num_edges = count_edges(edge_index);
  require_within_limits(num_rows, "nodes");
  require_within_limits(num_cols, "nodes");

  Tensor packed = allocate({cpu::Csr::length(num_rows, num_edges, with_ids)}, ScalarType::Int);
  const auto csr = cpu::Csr::unpack(static_cast<int32_t*>(packed.data_ptr()), num_rows, num_cols,
                                    num_edges, with_ids);
  with_edge_list(edge_index, transposed ? 0 : 1, [&](auto edges) {
    const auto parallel = [](int64_t tasks, const auto& f) { for_each_task(tasks, f); };
    cpu::EdgeSorter sorter(edges, csr, parallel, num_threads());
    presorted ? sorter.adopt() : sorter.sort();
  });
  return packed;
}

// Whether edge_index holds the same edges as its contiguous int32 snapshot.
bool same_edges(const Tensor& edge_index, const Tensor& snapshot) {
  const int64_t num_edges = count_edges(edge_index);
  require(snapshot.scalar_type() == ScalarType::Int && snapshot.is_contiguous(),
          "snapshot must be a contiguous int32 tensor");
  if (count_edges(snapshot) != num_edges) return false;

  const int32_t* kept = static_cast<const int32_t*>(elements(snapshot, "snapshot"));
  std::atomic<bool> same = true;
  with_edge_list(edge_index, 0, [&](auto edges) {
    for_each_range(num_edges, 8, [&](int64_t begin, int64_t end) {
      int64_t difference = 0;
      for (int64_t edge = begin; edge < end; ++edge) {
        difference |= (edges.row(edge) ^ kept[edge]) | (edges.col(edge) ^ kept[num_edges + edge]);
      }
      if (difference) same = false;
    });
  });
  return same;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "sort_edges(Tensor edge_index, SymInt num_rows, SymInt num_cols, bool transposed, "
      "bool with_ids, bool presorted) -> Tensor");
  m.def("same_edges(Tensor edge_index, Tensor snapshot) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) {
  m.impl("sort_edges", TORCH_BOX(&sort_edges));
  m.impl("same_edges", TORCH_BOX(&same_edges));
}

}  // namespace fused_ops
