// Makes every tensor of a loader's batch in one call.
//
// `totals` is [graphs + 1, columns]: running sums of numbers that each graph has, such as its
// nodes, its edges or its increments. `recipes` lists the results, each as
//     kind, column of sizes, dim, n, and n columns of increments.
// fused_ops/pyg/loader/gatherer.py writes both.

#include "pieces.h"
#include "pinned.h"

namespace fused_ops {
namespace {

enum Kind : int64_t {
  kValues,    // the graphs' parts of the next source along dim, each with its increments added
  kOwners,    // PyG's `batch`
  kPointers,  // PyG's `ptr`
  // These stay on the host.
  kSlices,      // the same as `ptr`
  kIncrements,  // [graphs, n], or [graphs] if n is 1
};

struct Recipe {
  int64_t kind, sizes, dim;
  Sizes increments;
};

Sizes host_integers(const Tensor& tensor, const char* name, int64_t dims) {
  require(tensor.is_cpu() && tensor.scalar_type() == ScalarType::Long && tensor.dim() == dims &&
              tensor.is_contiguous(),
          name, " must be a contiguous int64 tensor on the host, of ", dims, " dimensions");
  return {static_cast<const int64_t*>(Call(tensor, name).elements(tensor, name)),
          size_t(tensor.numel())};
}

// Takes the first recipe off `rest`.
Recipe read_recipe(Sizes& rest, int64_t columns) {
  constexpr size_t kFixed = 4;
  require(rest.size() >= kFixed && in_range(rest[3], rest.size() - kFixed + 1),
          "recipes is cut short");
  const Recipe recipe{rest[0], rest[1], rest[2], rest.slice(kFixed, rest[3])};
  bool known = in_range(recipe.kind, kIncrements + 1) && in_range(recipe.sizes, columns);
  for (const int64_t column : recipe.increments) known &= in_range(column, columns);
  require(known, "recipes names an unknown kind or column");
  rest = rest.slice(kFixed + recipe.increments.size());
  return recipe;
}

// For each column, the sums over the graphs before each of the chosen ones.
class Choice {
 public:
  Choice(const Tensor& totals, Sizes chosen) : graphs(chosen.size()) {
    const Sizes table = host_integers(totals, "totals", 2);
    const int64_t known = std::max<int64_t>(totals.size(0) - 1, 0);
    columns = totals.size(1);
    starts_.resize(columns * (graphs + 1));
    offsets_.resize(starts_.size());
    for (int64_t place = 0; place < graphs; ++place) {
      const int64_t given = chosen[place], graph = given < 0 ? given + known : given;
      if (!in_range(graph, known)) {
        throw std::out_of_range("index " + to_text(given) + " is out of bounds for " +
                                to_text(known) + " graphs");
      }
      const int64_t* row = table.data() + graph * columns;
      for (int64_t column = 0, at = place; column < columns; ++column, at += graphs + 1) {
        starts_[at] = row[column];
        offsets_[at + 1] = uint64_t(offsets_[at]) + row[columns + column] - row[column];
      }
    }
  }

  // In the data set.
  const int64_t* starts(int64_t column) const { return &starts_[column * (graphs + 1)]; }
  // In the batch; one more entry holds the total.
  const int64_t* offsets(int64_t column) const { return &offsets_[column * (graphs + 1)]; }
  // The same for a column of sizes.
  const int64_t* rising_offsets(int64_t column) const {
    require(std::is_sorted(offsets(column), offsets(column) + graphs + 1), "a size is negative");
    return offsets(column);
  }

  int64_t graphs, columns;

 private:
  std::vector<int64_t> starts_, offsets_;
};

// Allocates the results, and lists the pieces that will fill them.
class Planner {
 public:
  Planner(Call& call, const Choice& choice, std::optional<int64_t> pinned_from)
      : call_(call), choice_(choice), pinned_from_(pinned_from) {
    pieces.reserve(8 * choice.graphs);
  }

  Tensor values(const Recipe& recipe, const Tensor& source, const char* from) {
    const Sizes sizes = source.sizes(), increments = recipe.increments;
    require(in_range(recipe.dim, sizes.size()), "dim must be in [0, source.dim())");
    // The source is seen as [planes, length, inner].
    const int64_t planes = product(sizes.slice(0, recipe.dim)), length = sizes[recipe.dim];
    const int64_t inner = product(sizes.slice(recipe.dim + 1));
    const int64_t row_bytes = inner * source.element_size();
    require(increments.size() <= 1 || int64_t(increments.size()) == planes * inner,
            "there must be one increment, or one for each element of a slice across dim");
    const int64_t *starts = choice_.starts(recipe.sizes),
                  *offsets = choice_.rising_offsets(recipe.sizes), size = offsets[choice_.graphs];
    for (int64_t graph = 0; graph < choice_.graphs; ++graph) {
      const int64_t rows = offsets[graph + 1] - offsets[graph];
      require(0 <= starts[graph] && starts[graph] <= length - rows, "a graph lies outside source");
    }
    Shape shape(sizes.begin(), sizes.end());
    shape[recipe.dim] = size;
    Tensor out = allocate(shape, source.scalar_type(), source.element_size());
    if (out.numel() == 0) return out;

    // Where nothing is added, the widest words that are aligned will do.
    const uintptr_t misfit = row_bytes | uintptr_t(from) | sizeof(int64_t);
    const int64_t word = increments.empty() ? misfit & -misfit : integer_bytes(source);
    const int64_t lanes = increments.size() > 1 ? inner : 1, words = row_bytes / word / lanes;
    char* to = static_cast<char*>(out.data_ptr());
    for (int64_t plane = 0; plane < planes; ++plane) {
      for (int64_t lane = 0; lane < lanes; ++lane) {
        const int64_t element = increments.size() > 1 ? plane * inner + lane : 0;
        const int64_t* added = increments.empty() ? nullptr : choice_.offsets(increments[element]);
        for (int64_t graph = 0; graph < choice_.graphs; ++graph) {
          add({from + (plane * length + starts[graph]) * row_bytes + lane * word,
               to + (plane * size + offsets[graph]) * row_bytes + lane * word,
               (offsets[graph + 1] - offsets[graph]) * words, lanes, added ? added[graph] : 0,
               word});
        }
      }
    }
    return out;
  }

  Tensor owners(const Recipe& recipe) {
    const int64_t* offsets = choice_.rising_offsets(recipe.sizes);
    Tensor out = allocate({offsets[choice_.graphs]}, ScalarType::Long, sizeof(int64_t));
    int64_t* to = static_cast<int64_t*>(out.data_ptr());
    for (int64_t graph = 0; graph < choice_.graphs; ++graph) {
      fill(to + offsets[graph], offsets[graph + 1] - offsets[graph], graph);
    }
    return out;
  }

  Tensor pointers(const Recipe& recipe) {
    Tensor out = allocate({choice_.graphs + 1}, ScalarType::Long, sizeof(int64_t));
    int64_t* to = static_cast<int64_t*>(out.data_ptr());
    for (int64_t graph = 0; graph <= choice_.graphs; ++graph) {
      fill(to + graph, 1, choice_.offsets(recipe.sizes)[graph]);
    }
    return out;
  }

  Pieces pieces;

 private:
  static int64_t integer_bytes(const Tensor& source) {
    const auto dtype = to_dtype(source.scalar_type());
    require(dtype && !is_float(*dtype) && source.scalar_type() != ScalarType::Bool,
            "source must hold integers to take increments");
    return size_of(*dtype);
  }

  Tensor allocate(Sizes shape, ScalarType type, int64_t element_bytes) const {
    const bool pins = pinned_from_ && product(shape) >= *pinned_from_ / element_bytes;
    return pins ? allocate_pinned(call_, shape, type) : call_.allocate(shape, type);
  }

  void fill(int64_t* to, int64_t count, int64_t value) {
    add({nullptr, reinterpret_cast<char*>(to), count, 1, value, sizeof value});
  }

  void add(Piece piece) {
    for (; piece.count > Piece::kMaxCount; piece.count -= Piece::kMaxCount) {
      pieces.emplace_back(piece).count = Piece::kMaxCount;
      const int64_t bytes = Piece::kMaxCount * piece.stride * piece.word_bytes;
      piece.from += piece.from ? bytes : 0;
      piece.to += bytes;
    }
    if (piece.count > 0) pieces.push_back(piece);
  }

  Call& call_;
  const Choice& choice_;
  const std::optional<int64_t> pinned_from_;
};

// The offsets of some columns, side by side.
Tensor host_table(const Call& host, const Choice& choice, Sizes shape, Sizes columns) {
  Tensor out = host.allocate(shape, ScalarType::Long);
  int64_t* to = static_cast<int64_t*>(out.data_ptr());
  for (int64_t row = 0; row < shape[0]; ++row) {
    for (const int64_t column : columns) *to++ = choice.offsets(column)[row];
  }
  return out;
}

// Results are on the device of `like`. A GPU also reads sources from pinned memory. On the host,
// results of `pinned_from` bytes or more are pinned.
std::vector<Tensor> gather_batch(const Tensor& like, std::vector<Tensor> sources,
                                 const Tensor& totals, const Tensor& recipes, const Tensor& graphs,
                                 std::optional<int64_t> pinned_from) {
  Call call(like, "like");
  const Choice choice(totals, host_integers(graphs, "graphs", 1));
  const Call host(totals, "totals");
  Planner planner(call, choice, like.is_cuda() ? std::nullopt : pinned_from);
  const auto is_remote = [&](const Tensor& source) {
    return like.is_cuda() && source.is_cpu() && source.numel() > 0;
  };
  std::vector<Tensor> results;
  auto source = sources.begin();
  for (Sizes rest = host_integers(recipes, "recipes", 1); !rest.empty();) {
    const Recipe recipe = read_recipe(rest, choice.columns);
    if (recipe.kind == kValues) {
      require(source != sources.end() && source->is_contiguous(),
              "each recipe of values needs a contiguous source");
      const void* from = is_remote(*source) ? pinned_elements(*source)
                         : source->numel()  ? call.elements(*source, "source")
                                            : nullptr;
      results.push_back(planner.values(recipe, *source++, static_cast<const char*>(from)));
    } else if (recipe.kind == kOwners) {
      results.push_back(planner.owners(recipe));
    } else if (recipe.kind == kPointers) {
      results.push_back(planner.pointers(recipe));
    } else if (recipe.kind == kSlices) {
      results.push_back(host_table(host, choice, {choice.graphs + 1}, {recipe.sizes}));
    } else {
      Shape shape{choice.graphs};
      if (recipe.increments.size() != 1) shape.push_back(recipe.increments.size());
      results.push_back(host_table(host, choice, shape, recipe.increments));
    }
  }
  copy_pieces(call, like, planner.pieces);
  for (const Tensor& each : sources) {
    if (is_remote(each)) keep_until_read(each, like);
  }
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ops, m) {
  m.def(
      "gather_batch(Tensor like, Tensor[] sources, Tensor totals, Tensor recipes, Tensor graphs, "
      "int? pinned_from) -> Tensor[]");
}

FUSED_OPS_ENTRIES(m) { m.impl("gather_batch", TORCH_BOX(&gather_batch)); }

}  // namespace fused_ops
