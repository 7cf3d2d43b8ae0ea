// Small graphs are sorted by our radix sort, in one launch, and large ones by torch's.
#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {
namespace {

constexpr int64_t kWarps = 4, kThreads = kWarp * kWarps;
// Beyond this many edges times passes, torch's radix sort repays its many launches.
constexpr int64_t kLibrarySortWork = 1 << 20;

int64_t key_bits(int64_t num_rows) {
  return std::max(__builtin_ctzll(next_power_of_2(num_rows)), 1);
}

// The bits of a digit: at most 8, and as few as need no more passes.
int64_t digit_bits(int64_t num_rows) {
  const int64_t bits = key_bits(num_rows);
  return std::max<int64_t>(ceil_div(bits, ceil_div(bits, 8)), 6);
}

int64_t count_passes(int64_t num_keys, const Csr& csr) {
  return ceil_div(key_bits(num_keys), digit_bits(csr.num_rows));
}

struct Sort {
  int row_axis;
  int64_t passes;
  Matrix snapshot;
  Matrix sorted_rows = {}, permutation = {};  // if torch has sorted the edges
  Matrix csr_t = {};
  bool if_changed = false;
  const SortedGraph* original = nullptr;
};

void radix_sort(Call& call, const Tensor& edge_index, const Csr& csr, const Sort& sort) {
  const int64_t bits = digit_bits(csr.num_rows), tile = csr.num_edges >> 15 ? 512 : 256;
  const int64_t tiles = ceil_div(csr.num_edges, tile), arrays = csr.ids ? 5 : 4;
  const int64_t programs = std::max({tiles, int64_t{1} << bits, ceil_div(csr.num_rows, kThreads)});
  const int64_t room = std::max(tiles * (arrays * tile + (1 << bits)), programs);
  const Matrix scratch = sort.permutation ? sort.sorted_rows : call.scratch(Dtype::Int32, room);
  const int64_t registers = sort.csr_t ? 104 : 72;  // with fewer, some targets spill
  const int64_t resident = kRegisterFile / (registers * kThreads) * call.gpu()->multiprocessors;
  const SortedGraph original = sort.original ? *sort.original : SortedGraph{};
  const Matrix original_t = original.by_source ? as_array(*original.by_source) : Matrix{};
  Launch(*call.gpu(), "sort_edges.radix_sort")
      .unaligned({{call.elements(edge_index, "edge_index"), *to_dtype(edge_index.scalar_type())}})
      .pointers({as_array(csr), sort.csr_t, scratch, sort.snapshot, sort.permutation})
      .pointers({original.snapshot, as_array(original.by_target), original_t})
      .integers({edge_index.stride(0), edge_index.stride(1), sort.row_axis})
      .integers({csr.num_edges, csr.num_rows, csr.num_cols})
      .integers({sort.passes, count_passes(csr.num_cols, csr)})
      .flag("IF_CHANGED", sort.if_changed)
      .flag("WITH_IDS", csr.ids)
      .set("TILE", tile)
      .set("BITS", bits)
      .set("THREADS", kThreads)
      .set("FAN_OUT", csr.num_rows >> 15 ? 4 : 8)  // of the search for each row's first edge
      .warps(kWarps)
      .registers(registers)
      .together()
      .run(std::min(programs, resident));
}

}  // namespace

void sort_edges(Call& call, const Tensor& edge_index, int row_axis, bool presorted, const Csr& csr,
                const Matrix& snapshot) {
  const int64_t passes = presorted ? 0 : count_passes(csr.num_rows, csr);
  if (passes * csr.num_edges <= kLibrarySortWork) {
    return radix_sort(call, edge_index, csr, {row_axis, passes, snapshot});
  }
  const Tensor keys = call.cast(torch::stable::select(edge_index, 0, row_axis), ScalarType::Int);
  const auto [rows, permutation] = call.sort(call.contiguous(keys));
  radix_sort(call, edge_index, csr,
             {row_axis,
              0,
              snapshot,
              {rows.data_ptr(), Dtype::Int32},
              {permutation.data_ptr(), Dtype::Int64}});
}

void refresh_edges(Call& call, const Tensor& edge_index, const SortedGraph& graph,
                   const SortedGraph* original) {
  const Csr& csr = graph.by_target;
  Sort sort{1, count_passes(csr.num_rows, csr), graph.snapshot};
  if (graph.by_source) sort.csr_t = as_array(*graph.by_source);
  sort.if_changed = true;
  sort.original = original;
  radix_sort(call, edge_index, csr, sort);
}

}  // namespace fused_ops::gpu
