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

// Sorts the edges themselves, or a copy that is first made in `snapshot`.
Tensor sort(const Tensor& edge_index, int64_t num_rows, int64_t num_cols, bool transposed,
            bool with_ids, bool presorted, const OptionalTensor& snapshot) {
  const int64_t num_edges = count_edges(edge_index);
  require_within_limits(num_rows, "nodes");
  require_within_limits(num_cols, "nodes");

  Tensor packed = allocate({cpu::Csr::length(num_rows, num_edges, with_ids)}, ScalarType::Int);
  const auto csr = cpu::Csr::unpack(static_cast<int32_t*>(packed.data_ptr()), num_rows, num_cols,
                                    num_edges, with_ids);
  const auto parallel = [](int64_t tasks, const auto& f) { for_each_task(tasks, f); };
  const auto sorter = [&](auto edges) {
    return cpu::EdgeSorter(edges, csr, parallel, num_threads());
  };
  const auto run = [&](auto edges) { presorted ? sorter(edges).adopt() : sorter(edges).sort(); };
  with_edge_list(edge_index, transposed ? 0 : 1, [&](auto edges) {
    snapshot ? run(sorter(edges).copy_to(static_cast<int32_t*>(snapshot->data_ptr()))) : run(edges);
  });
  return packed;
}

Tensor allocate_snapshot(const Tensor& edge_index) {
  return allocate({2, count_edges(edge_index)}, ScalarType::Int);
}

Tensor sort_edges(const Tensor& edge_index, int64_t num_rows, int64_t num_cols, bool transposed,
                  bool with_ids, bool presorted) {
  try {
    return sort(edge_index, num_rows, num_cols, transposed, with_ids, presorted, std::nullopt);
  } catch (const cpu::EdgesChanged&) {
    return sort(edge_index, num_rows, num_cols, transposed, with_ids, presorted,
                allocate_snapshot(edge_index));
  }
}

std::tuple<Tensor, Tensor> snapshot_edges(const Tensor& edge_index, int64_t num_src,
                                          int64_t num_dst, bool with_ids, bool presorted) {
  const Tensor snapshot = allocate_snapshot(edge_index);
  return {snapshot, sort(edge_index, num_dst, num_src, false, with_ids, presorted, snapshot)};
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
    const auto compare = [&](int64_t begin, int64_t end) {
      int64_t difference = 0;
      for (int64_t edge = begin; edge < end; ++edge) {
        const int64_t at = edge * edges.stride;  // plain reads, which the compiler may vectorise
        difference |= (edges.rows[at] ^ kept[edge]) | (edges.cols[at] ^ kept[num_edges + edge]);
      }
      if (difference) same = false;
    };
    constexpr int64_t kGlance = 256;  // another graph nearly always differs at once
    compare(0, std::min(num_edges, kGlance));
    if (same) for_each_range(num_edges, 8, compare);
  });
  return same;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "sort_edges(Tensor edge_index, SymInt num_rows, SymInt num_cols, bool transposed, "
      "bool with_ids, bool presorted) -> Tensor");
  m.def(
      "snapshot_edges(Tensor edge_index, SymInt num_src, SymInt num_dst, bool with_ids, "
      "bool presorted) -> (Tensor, Tensor)");
  m.def("same_edges(Tensor edge_index, Tensor snapshot) -> bool");
  // For a GPU, where the host cannot ask `same_edges` without waiting.
  m.def(
      "follow_edges(Tensor edge_index, Tensor(a!) snapshot, Tensor(b!) csr, Tensor(c!)? csr_t, "
      "SymInt num_src, SymInt num_dst, bool with_ids) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) {
  m.impl("sort_edges", TORCH_BOX(&sort_edges));
  m.impl("snapshot_edges", TORCH_BOX(&snapshot_edges));
  m.impl("same_edges", TORCH_BOX(&same_edges));
}

}  // namespace fused_ops
