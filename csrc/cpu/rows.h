// Walking a row of any width and element type in vectors, without reading past its end.
#pragma once

#include "simd.h"

namespace fused_ops::cpu {
namespace {

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls f(Constant<value>) for a run-time value in [1, Max].
template <int Max, class F>
FUSED_OPS_INLINE void with_constant(int64_t value, const F& f) {
  if constexpr (Max > 1) {
    if (value < Max) return with_constant<Max - 1>(value, f);
  }
  f(Constant<Max>{});
}

// Calls f(T{}) with the element type of `dtype`, one of those that A can hold.
template <class A, class F>
FUSED_OPS_INLINE void with_element(Dtype dtype, const F& f) {
  if constexpr (std::is_integral_v<A>) {
    if (dtype == Dtype::Int64) return f(int64_t{});
    if (dtype == Dtype::Int32) return f(int32_t{});
    if (dtype == Dtype::Int16) return f(int16_t{});
    return dtype == Dtype::Int8 ? f(int8_t{}) : f(uint8_t{});
  } else {
    if constexpr (std::is_same_v<A, double>) {
      if (dtype == Dtype::Float64) return f(double{});
    }
    if (dtype == Dtype::Float32) return f(float{});
    return dtype == Dtype::BFloat16 ? f(BFloat16{}) : f(Float16{});
  }
}

// Calls f(A{}) with the type that sums of the floating `dtype` are kept in.
template <class F>
FUSED_OPS_INLINE auto with_accumulator(Dtype dtype, const F& f) {
  return dtype == Dtype::Float64 ? f(double{}) : f(float{});
}

template <class A>
constexpr Dtype kDtype = std::is_integral_v<A> ? Dtype::Int64
                         : sizeof(A) == 8      ? Dtype::Float64
                                               : Dtype::Float32;

// Covers [col, width) exactly once with f(Constant<lanes>, col), halving the vector for the tail.
template <class A, int Lanes = kLanes<A>, class F>
FUSED_OPS_INLINE void for_each_vector(int64_t width, const F& f, int64_t col = 0) {
  if constexpr (Lanes == kLanes<A>) {
    for (; col + Lanes <= width; col += Lanes) f(Constant<Lanes>{}, col);
    if (col == width) return;
  } else if (col + Lanes <= width) {
    f(Constant<Lanes>{}, col);
    col += Lanes;
  }
  if constexpr (Lanes > 1) for_each_vector<A, Lanes / 2>(width, f, col);
}

// Converts the first row of `from`, whatever its stride, to consecutive elements of type A.
template <class A>
[[gnu::noinline]] void read_row(const Matrix& from, int64_t width, A* to) {
  with_element<A>(from.dtype, [&](auto element) {
    const auto* row = from.row<decltype(element)>(0);
    if (from.col_stride != 1) {
      for (int64_t c = 0; c < width; ++c) to[c] = load<A, 1>(row + c * from.col_stride)[0];
      return;
    }
    for_each_vector<A>(
        width, [&](auto lanes, int64_t c) { store<A, lanes>(to + c, load<A, lanes>(row + c)); });
  });
}

// Consecutive accumulators that hold the first row of `from`: the row itself, where it is such.
template <class A>
FUSED_OPS_INLINE const A* as_accumulators(const Matrix& from, int64_t width, A* staging) {
  if (from.dtype == kDtype<A> && from.col_stride == 1) return from.row<A>(0);
  read_row(from, width, staging);
  return staging;
}

// Asks for each cache line once. The address of an unchecked row is never formed as a pointer.
FUSED_OPS_INLINE void prefetch_columns(const Matrix& from, int64_t row, int64_t first,
                                       int64_t count, uint64_t element_size) {
  const uintptr_t base = uintptr_t(from.data) + first * element_size;
  const uint64_t stride = from.row_stride * element_size, bytes = count * element_size;
  const auto touch = [&](uint64_t at) FUSED_OPS_INLINE_LAMBDA {
    __builtin_prefetch(reinterpret_cast<void*>(base + row * stride + at));
  };
  for (uint64_t at = 0; at < bytes; at += 64) touch(at);
  if (count > 1 && (base | stride) % 64) touch(bytes - 1);
}

// Reads whole rows of an operand of any type, in the order of their addresses. Edge features come
// from memory, and the processor fetches such a stream several times faster than scattered lines.
template <class A, class T = A>
class RowStream {
 public:
  RowStream(const Matrix& from, int64_t width) : from_(from), width_(width) {
    const bool in_place =
        !std::is_same_v<T, A> || (from.dtype == kDtype<A> && from.col_stride == 1);
    if (from && !in_place) staging_ = make_buffer<T>(width);
  }

  FUSED_OPS_INLINE const T* read(int64_t row, int64_t batch = 0) const {
    if constexpr (std::is_same_v<T, A>) {
      if (staging_) return as_accumulators(from_.batch(batch).from(row), width_, staging_.get());
    }
    return from_ ? from_.row<T>(row) + batch * from_.batch_stride : nullptr;
  }
  // The start of the row is enough to set the stream going.
  FUSED_OPS_INLINE void prefetch(int64_t row) const {
    if (from_)
      prefetch_columns(from_, row, 0, std::min<int64_t>(width_, 128), size_of(from_.dtype));
  }

 private:
  const Matrix from_;
  const int64_t width_;
  Buffer<T> staging_;
};

// Calls f(T{}) with the type in which to stream `operands`: their own, if they share one, or A.
template <class A, class F>
void with_stream_element(std::initializer_list<Matrix> operands, const F& f) {
  const Dtype dtype = operands.begin()->dtype;
  const bool alike = std::all_of(operands.begin(), operands.end(), [&](const Matrix& it) {
    return !it || (it.dtype == dtype && it.col_stride == 1);
  });
  if constexpr (std::is_same_v<A, float>) {
    if (alike) return with_element<A>(dtype, f);
  }
  f(A{});
}

// to[c] += term(lanes, c), or to[c] = term(lanes, c) for the first term of a sum.
template <class A, class T, class F>
FUSED_OPS_INLINE void accumulate(T* to, int64_t width, bool first, const F& term) {
  for_each_vector<A>(width, [&](auto lanes, int64_t c) FUSED_OPS_INLINE_LAMBDA {
    store<A, lanes>(to + c, term(lanes, c) + (first ? Vec<A, lanes>{} : load<A, lanes>(to + c)));
  });
}

// Rounds consecutive accumulators into the first row of `to`.
template <class A>
[[gnu::noinline]] void write_row(const A* from, int64_t width, const Matrix& to) {
  const auto write = [&](auto element) {
    auto* row = to.row<decltype(element)>(0);
    if (to.col_stride != 1) {
      for (int64_t c = 0; c < width; ++c)
        store<A, 1>(row + c * to.col_stride, load<A, 1>(from + c));
      return;
    }
    for_each_vector<A>(
        width, [&](auto lanes, int64_t c) { store<A, lanes>(row + c, load<A, lanes>(from + c)); });
  };
  if constexpr (std::is_same_v<A, float>) {
    if (to.dtype == Dtype::Float64) return write(double{});
  }
  with_element<A>(to.dtype, write);
}

// As many columns as fit in registers. Where the width is no multiple of the vector, the last
// vectors step back to end on the last column, so a few columns are computed twice, identically.
template <class A, int Lanes, int Count>
struct Panel {
  static constexpr int kCount = Count, kColumns = Count * Lanes;
  // GCC keeps a vector of one element in an integer register.
  using Value = std::conditional_t<Lanes == 1, A, Vec<A, Lanes>>;
  struct Values {
    Value v[Count];
  };

  int64_t first, last;

  FUSED_OPS_INLINE Panel shifted(int64_t panels) const {
    return {first + panels * kColumns, last + panels * kColumns};
  }

  FUSED_OPS_INLINE static Values zeros() {
    Values values;  // GCC would clear a whole struct in memory, with `rep stos`
    for (int v = 0; v < Count; ++v) values.v[v] = Value{};
    return values;
  }

  template <class T>
  FUSED_OPS_INLINE static Value load_value(const T* from) {
    if constexpr (Lanes == 1) {
      return load<A, 1>(from)[0];
    } else {
      return load<A, Lanes>(from);
    }
  }

  // Vectors 2k and 2k + 1 are neighbours in memory, for k below this.
  static constexpr int kPairs = Count > 2 ? Count / 2 : 0;

  FUSED_OPS_INLINE int64_t column(int v) const {
    const int stepping = 2 * kPairs == Count ? 2 : 1;
    return v < Count - stepping ? first + v * Lanes : last - (Count - 1 - v) * Lanes;
  }

  template <class T>
  FUSED_OPS_INLINE Values read(const T* row) const {
    Values values;
    for (int v = 0; v < Count; ++v) values.v[v] = load_value(row + column(v));
    return values;
  }

  FUSED_OPS_INLINE Values read_slowly(const Matrix& from, int64_t row) const {
    A staged[Count * Lanes];
    const int64_t start = column(0);
    read_row(from.from(row, start), last + Lanes - start, staged);
    return Panel{first - start, last - start}.read(staged);
  }

  template <class T>
  FUSED_OPS_INLINE void write(T* row, const Values& values) const {
    FUSED_OPS_UNROLL
    for (int v = 0; v < Count; ++v) store<A, Lanes>(row + column(v), Vec<A, Lanes>{values.v[v]});
  }

  FUSED_OPS_INLINE void write(const Matrix& to, int64_t row, const Values& values) const {
    with_element<A>(to.dtype, [&](auto element) FUSED_OPS_INLINE_LAMBDA {
      write(to.row<decltype(element)>(row), values);
    });
  }

  // bfloat16 widens in half the instructions if a pair's even and odd columns go to a vector each.
  // Sums may stay in that order until `unsplit` undoes it.
  template <class T>
  static constexpr bool kSplits = std::is_same_v<T, BFloat16> && std::is_same_v<A, float> && kPairs;

  template <class T>
  FUSED_OPS_INLINE Values read_split(const T* row) const {
    Values values = read(row);
    if constexpr (kSplits<T>) {
      for (int v = 0; v < 2 * kPairs; v += 2) {
        load_even_and_odd(row + column(v), values.v[v], values.v[v + 1]);
      }
    }
    return values;
  }

  template <class T>
  FUSED_OPS_INLINE static void unsplit([[maybe_unused]] Values& values) {
    if constexpr (kSplits<T>) {
      FUSED_OPS_UNROLL
      for (int v = 0; v < 2 * kPairs; v += 2) {
        interleave(values.v[v], values.v[v + 1], std::make_index_sequence<Lanes>{});
      }
    }
  }

  FUSED_OPS_INLINE void prefetch(const Matrix& from, int64_t row, uint64_t element_size) const {
    prefetch_columns(from, row, first, Count * Lanes, element_size);
  }
};

// Covers [0, width) with f(leftmost, count): a run of panels of MaxCount vectors, and then one
// panel for the rest. A count of 1 is a constant, since a loop would cost narrow rows a tenth.
template <class A, int MaxCount, int Lanes = kLanes<A>, class F>
FUSED_OPS_INLINE void for_each_run(int64_t width, const F& f) {
  if constexpr (Lanes > 1) {
    if (width < Lanes) return for_each_run<A, (Lanes > 2 ? 2 : 1), Lanes / 2>(width, f);
  }
  using Full = Panel<A, Lanes, MaxCount>;
  const Full leftmost{0, Full::kColumns - Lanes};
  const int64_t count = width / Full::kColumns, rest = width % Full::kColumns;
  if (count == 1) f(leftmost, Constant<1>{});
  if (count > 1) f(leftmost, count);
  if (rest == 0) return;
  with_constant<MaxCount>(ceil_div(rest, Lanes), [&](auto vectors) {
    f(Panel<A, Lanes, vectors>{width - rest, width - Lanes}, Constant<1>{});
  });
}

}  // namespace
}  // namespace fused_ops::cpu
