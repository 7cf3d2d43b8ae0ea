// Small graphs are sorted by our radix sort, in one launch, and large ones by torch's.
#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {
namespace {

// Beyond this many edges times passes, torch's radix sort repays its many launches.
constexpr int64_t kLibrarySortWork = 1 << 20;
constexpr int64_t kBlock = 128;  // BLOCK in triton_ops/radix.py

struct Tiling {
  int64_t edges, warps;
};

// A small tile is sorted sooner, but each tile adds an entry for every value of the digit.
Tiling choose_tiling(int64_t num_edges) {
  return num_edges >> 16 ? Tiling{2048, 16} : num_edges >> 14 ? Tiling{1024, 8} : Tiling{256, 4};
}

struct Digits {
  int64_t passes, bits;
};

// Takes the fewest passes whose entries stay in L2, or else are no more than the edges.
Digits choose_digits(int64_t num_rows, int64_t num_edges) {
  constexpr int64_t kMostEntries = 1 << 23;
  const Tiling tile = choose_tiling(num_edges);
  const int64_t tiles = next_power_of_2(ceil_div(num_edges, tile.edges));
  const int64_t values = between(tile.edges, kMostEntries / tiles, kBlock * kWarp * tile.warps);
  const int64_t bits = std::max(__builtin_ctzll(next_power_of_2(num_rows)), 1);
  const int64_t passes = ceil_div(bits, __builtin_ctzll(values));
  return {passes, ceil_div(bits, passes)};
}

// The int32s in which the kernel keeps the edges on their way, and the tables of a pass.
int64_t scratch_length(const Csr& csr, int64_t num_rows, Digits digits) {
  const int64_t tile = choose_tiling(csr.num_edges).edges, tiles = ceil_div(csr.num_edges, tile);
  const int64_t values = ceil_div(between(1, num_rows, int64_t{1} << digits.bits), kBlock) * kBlock;
  return (csr.ids ? 5 : 4) * tiles * tile + tile + (tiles + 1) * values;
}

struct Sort {
  int row_axis;
  bool presorted;
  Matrix snapshot;
  Matrix sorted_rows = {}, permutation = {};  // if torch has sorted the edges
  Matrix csr_t = {};
  bool if_changed = false;
  const SortedGraph* original = nullptr;
};

void radix_sort(Call& call, const Tensor& edge_index, const Csr& csr, const Sort& sort) {
  const int64_t registers = sort.permutation ? 64 : 128;  // with fewer, some targets spill
  const Tiling tile = choose_tiling(csr.num_edges);
  const Digits digits = sort.presorted ? Digits{0, 1} : choose_digits(csr.num_rows, csr.num_edges);
  const Digits digits_t = choose_digits(csr.num_cols, csr.num_edges);
  const int64_t threads = kWarp * tile.warps;
  const int64_t programs =
      std::min(ceil_div(std::max(csr.num_edges, csr.num_rows + 1), threads),
               kRegisterFile / (registers * threads) * call.gpu()->multiprocessors);
  const int64_t room = std::max({scratch_length(csr, csr.num_rows, digits), programs,
                                 sort.csr_t ? scratch_length(csr, csr.num_cols, digits_t) : 0});
  const Matrix scratch = sort.permutation ? sort.sorted_rows : call.scratch(Dtype::Int32, room);
  const SortedGraph original = sort.original ? *sort.original : SortedGraph{};
  const Matrix original_t = original.by_source ? as_array(*original.by_source) : Matrix{};
  Launch(*call.gpu(), "sort_edges.radix_sort")
      .unaligned({{call.elements(edge_index, "edge_index"), *to_dtype(edge_index.scalar_type())}})
      .pointers({as_array(csr), sort.csr_t, scratch, sort.snapshot, sort.permutation})
      .pointers({original.snapshot, as_array(original.by_target), original_t})
      .integers({edge_index.stride(0), edge_index.stride(1), sort.row_axis})
      .integers({csr.num_edges, csr.num_rows, csr.num_cols})
      .integers({digits.passes, digits.bits, digits_t.passes, digits_t.bits})
      .flag("IF_CHANGED", sort.if_changed)
      .flag("WITH_IDS", csr.ids)
      .set("TILE", tile.edges)
      .set("THREADS", threads)
      .set("FAN_OUT", csr.num_rows >> 15 ? 4 : 8)  // of the search for each row's first edge
      .warps(tile.warps)
      .registers(registers)
      .together()
      .run(programs);
}

}  // namespace

void sort_edges(Call& call, const Tensor& edge_index, int row_axis, bool presorted, const Csr& csr,
                const Matrix& snapshot) {
  const int64_t passes = presorted ? 0 : choose_digits(csr.num_rows, csr.num_edges).passes;
  if (passes * csr.num_edges <= kLibrarySortWork) {
    return radix_sort(call, edge_index, csr, {row_axis, presorted, snapshot});
  }
  const Tensor keys = call.cast(torch::stable::select(edge_index, 0, row_axis), ScalarType::Int);
  const auto [rows, permutation] = call.sort(call.contiguous(keys));
  radix_sort(call, edge_index, csr,
             {row_axis,
              true,
              snapshot,
              {rows.data_ptr(), Dtype::Int32},
              {permutation.data_ptr(), Dtype::Int64}});
}

void refresh_edges(Call& call, const Tensor& edge_index, const SortedGraph& graph,
                   const SortedGraph* original) {
  const Csr& csr = graph.by_target;
  Sort sort{1, false, graph.snapshot};
  if (graph.by_source) sort.csr_t = as_array(*graph.by_source);
  sort.if_changed = true;
  sort.original = original;
  radix_sort(call, edge_index, csr, sort);
}

}  // namespace fused_ops::gpu
