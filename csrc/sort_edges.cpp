#include "cpu/sort_edges.h"

#include "aggregate.h"
#include "gpu/plans.h"
#include "parallel.h"

namespace fused_ops {
namespace {

// Calls f(list) with the edges as their own index type, grouped by edge_index[row_axis].
template <class F>
void with_edge_list(const Call& call, const Tensor& edge_index, int row_axis, const F& f) {
  const auto with_type = [&](auto index) {
    using Index = decltype(index);
    const Index* data = static_cast<const Index*>(call.elements(edge_index, "edge_index"));
    const int64_t axis_stride = data ? edge_index.stride(0) : 0;
    f(cpu::EdgeList<Index>{data + row_axis * axis_stride, data + (1 - row_axis) * axis_stride,
                           edge_index.stride(1), row_axis});
  };
  edge_index.scalar_type() == ScalarType::Long ? with_type(int64_t{}) : with_type(int32_t{});
}

// Sorts the edges themselves, or a copy that is first made in `snapshot`.
void sort_on_cpu(Call& call, const Tensor& edge_index, int row_axis, bool presorted, const Csr& csr,
                 const Matrix& snapshot) {
  const auto parallel = [](int64_t tasks, const auto& f) { for_each_task(tasks, f); };
  const auto sorter = [&](auto edges) {
    return cpu::EdgeSorter(edges, csr, parallel, num_threads());
  };
  const auto run = [&](auto edges) { presorted ? sorter(edges).adopt() : sorter(edges).sort(); };
  with_edge_list(call, edge_index, row_axis, [&](auto edges) {
    if (snapshot) return run(sorter(edges).copy_to(snapshot.row<int32_t>(0)));
    try {
      run(edges);
    } catch (const cpu::EdgesChanged&) {
      run(sorter(edges).copy_to(call.scratch(Dtype::Int32, 2, csr.num_edges).row<int32_t>(0)));
    }
  });
}

Tensor sort_into_new(Call& call, const Tensor& edge_index, int64_t num_rows, int64_t num_cols,
                     int row_axis, bool with_ids, bool presorted, const Matrix& snapshot) {
  const int64_t num_edges = count_edges(edge_index);
  require_within_limits(num_rows, "nodes");
  require_within_limits(num_cols, "nodes");
  Tensor packed = call.allocate({Csr::length(num_rows, num_edges, with_ids)}, ScalarType::Int);
  if (num_edges == 0) return torch::stable::zero_(packed);
  const Csr csr = Csr::unpack(static_cast<int32_t*>(packed.data_ptr()), num_rows, num_cols,
                              num_edges, with_ids);
  (call.gpu() ? gpu::sort_edges : sort_on_cpu)(call, edge_index, row_axis, presorted, csr,
                                               snapshot);
  return packed;
}

std::tuple<Tensor, Tensor> snapshot_edges(const Tensor& edge_index, int64_t num_src,
                                          int64_t num_dst, bool with_ids, bool presorted) {
  Call call(edge_index, "edge_index");
  const Tensor snapshot = call.allocate({2, count_edges(edge_index)}, ScalarType::Int);
  return {snapshot, sort_into_new(call, edge_index, num_dst, num_src, 1, with_ids, presorted,
                                  {snapshot.data_ptr(), Dtype::Int32})};
}

void require_snapshot(const Tensor& snapshot) {
  require(snapshot.scalar_type() == ScalarType::Int && snapshot.is_contiguous(),
          "snapshot must be a contiguous int32 tensor");
}

// Whether edge_index holds the same edges as its snapshot.
bool same_edges(const Tensor& edge_index, const Tensor& snapshot) {
  const Call call(edge_index, "edge_index");
  const int64_t num_edges = count_edges(edge_index);
  require_snapshot(snapshot);
  if (count_edges(snapshot) != num_edges) return false;

  const int32_t* kept = static_cast<const int32_t*>(call.elements(snapshot, "snapshot"));
  std::atomic<bool> same = true;
  with_edge_list(call, edge_index, 0, [&](auto edges) {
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

// Checks a graph's snapshot and sorted edges against the edges that they are to be compared with.
gpu::SortedGraph view_graph(const Call& call, const Tensor& edge_index, const Tensor& snapshot,
                            const Tensor& csr, const OptionalTensor& csr_t, int64_t num_src,
                            int64_t num_dst) {
  require(call.gpu(), "only edges on a GPU are refreshed; on the CPU, ask same_edges");
  require_snapshot(snapshot);
  require_shape(snapshot, "snapshot", edge_index.sizes());
  gpu::SortedGraph graph{{call.elements(snapshot, "snapshot"), Dtype::Int32},
                         view_csr(call, {edge_index, csr, num_dst}, num_src)};
  if (csr_t) graph.by_source = view_csr(call, {edge_index, *csr_t, num_src}, num_dst);
  if (csr_t && bool(graph.by_source->ids) != bool(graph.by_target.ids)) throw_damaged_csr();
  return graph;
}

// Redoes a snapshot and its csrs if edge_index differs from it. The host cannot ask a GPU
// `same_edges` without waiting.
void refresh_edges_(const Tensor& edge_index, const Tensor& snapshot, const Tensor& csr,
                    const OptionalTensor& csr_t, int64_t num_src, int64_t num_dst) {
  Call call(edge_index, "edge_index");
  call.writable(snapshot, "snapshot");
  call.writable(csr, "csr");
  if (csr_t) call.writable(*csr_t, "csr");
  const auto graph = view_graph(call, edge_index, snapshot, csr, csr_t, num_src, num_dst);
  if (graph.by_target.num_edges > 0) gpu::refresh_edges(call, edge_index, graph, nullptr);
}

// The same on copies. Without `csr_t`, the last result is empty.
std::tuple<Tensor, Tensor, Tensor> refresh_edges(const Tensor& edge_index, const Tensor& snapshot,
                                                 const Tensor& csr, const OptionalTensor& csr_t,
                                                 int64_t num_src, int64_t num_dst) {
  Call call(edge_index, "edge_index");
  const auto old = view_graph(call, edge_index, snapshot, csr, csr_t, num_src, num_dst);
  const Tensor new_snapshot = call.allocate(snapshot.sizes(), ScalarType::Int);
  const Tensor new_csr = call.allocate(csr.sizes(), ScalarType::Int);
  const Tensor new_csr_t = call.allocate({csr_t ? csr_t->numel() : 0}, ScalarType::Int);
  const auto graph = view_graph(call, edge_index, new_snapshot, new_csr,
                                csr_t ? OptionalTensor(new_csr_t) : std::nullopt, num_src, num_dst);
  if (old.by_target.num_edges > 0) {
    gpu::refresh_edges(call, edge_index, graph, &old);
  } else {
    for (Tensor packed : {new_csr, new_csr_t}) torch::stable::zero_(packed);
  }
  return {new_snapshot, new_csr, new_csr_t};
}

}  // namespace

Tensor sort_edges(const Tensor& edge_index, int64_t num_rows, int64_t num_cols, bool transposed,
                  bool with_ids, bool presorted) {
  Call call(edge_index, "edge_index");
  return sort_into_new(call, edge_index, num_rows, num_cols, !transposed, with_ids, presorted, {});
}

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "sort_edges(Tensor edge_index, SymInt num_rows, SymInt num_cols, bool transposed, "
      "bool with_ids, bool presorted) -> Tensor");
  m.def(
      "snapshot_edges(Tensor edge_index, SymInt num_src, SymInt num_dst, bool with_ids, "
      "bool presorted) -> (Tensor, Tensor)");
  m.def("same_edges(Tensor edge_index, Tensor snapshot) -> bool");
  m.def(
      "refresh_edges_(Tensor edge_index, Tensor(a!) snapshot, Tensor(b!) csr, Tensor(c!)? csr_t, "
      "SymInt num_src, SymInt num_dst) -> ()");
  m.def(
      "refresh_edges(Tensor edge_index, Tensor snapshot, Tensor csr, Tensor? csr_t, "
      "SymInt num_src, SymInt num_dst) -> (Tensor, Tensor, Tensor)");
}

FUSED_OPS_ENTRIES(m) {
  m.impl("sort_edges", TORCH_BOX(&sort_edges));
  m.impl("snapshot_edges", TORCH_BOX(&snapshot_edges));
  m.impl("refresh_edges_", TORCH_BOX(&refresh_edges_));
  m.impl("refresh_edges", TORCH_BOX(&refresh_edges));
}

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CPU, m) { m.impl("same_edges", TORCH_BOX(&same_edges)); }

}  // namespace fused_ops
