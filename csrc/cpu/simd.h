// Vectors of any power-of-two length, and exact conversions between element types.
// The only file that knows one instruction set from another.
#pragma once

namespace fused_ops::cpu {
namespace {

#define FUSED_OPS_INLINE [[gnu::always_inline]] inline
#define FUSED_OPS_INLINE_LAMBDA __attribute__((always_inline))
// A loop over vectors that is not unrolled would move them all from registers to memory.
#define FUSED_OPS_UNROLL _Pragma("GCC unroll 16")

constexpr int kVectorBytes = FUSED_OPS_VECTOR_BYTES;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VecOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes<T>>
using Vec = typename VecOf<T, N>::type;

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Copies the bytes that fit and zeroes the rest: a bit cast that may also resize a register.
template <class To, class From>
FUSED_OPS_INLINE To bits_as(From from) {
  To to{};
  std::memcpy(&to, &from, std::min(sizeof(To), sizeof(From)));
  return to;
}

template <class T, int N = kLanes<T>>
FUSED_OPS_INLINE Vec<T, N> splat(T value) {
  return value - Vec<T, N>{};  // unlike adding zero, this keeps -0.0 and costs nothing
}

template <int N>
FUSED_OPS_INLINE Vec<uint32_t, N> zero_extend(Vec<uint16_t, N> v) {
  using Wide = Vec<uint32_t, N>;
  // GCC 12 extends each half of the generic form by itself, and then joins them.
#if FUSED_OPS_VECTOR_BYTES >= 64
  if constexpr (N == 16) return Wide(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(v)));
#endif
#if FUSED_OPS_VECTOR_BYTES >= 32
  if constexpr (N == 8) return Wide(_mm256_cvtepu16_epi32(__m128i(v)));
#endif
#ifdef __x86_64__
  if constexpr (N == 2 || N == 4) {
    const __m128i halves = _mm_cvtsi64_si128(bits_as<int64_t>(v));
    return bits_as<Wide>(_mm_unpacklo_epi16(halves, _mm_setzero_si128()));
  }
#endif
  return __builtin_convertvector(v, Wide);
}

template <int N>
FUSED_OPS_INLINE Vec<float, N> widen(Vec<uint16_t, N> v, BFloat16) {
  return Vec<float, N>(zero_extend<N>(v) << 16);
}

template <int N>
FUSED_OPS_INLINE Vec<float, N> widen(Vec<uint16_t, N> v, Float16) {
  using Floats = Vec<float, N>;
#if FUSED_OPS_VECTOR_BYTES >= 32
#if FUSED_OPS_VECTOR_BYTES >= 64
  if constexpr (N == 16) return _mm512_maskz_cvtph_ps(0xffff, __m256i(v));
#endif
  if constexpr (N == 8) return _mm256_cvtph_ps(__m128i(v));
  return bits_as<Floats>(_mm_cvtph_ps(_mm_cvtsi64_si128(bits_as<int64_t>(v))));
#else
  using Bits = Vec<uint32_t, N>;
  const Bits bits = zero_extend<N>(v), magnitude = bits & 0x7fff;
  const Floats subnormal = __builtin_convertvector(Vec<int32_t, N>(magnitude), Floats) * 0x1p-24f;
  Bits wide = (magnitude << 13) + (112u << 23);
  wide = magnitude >= 0x7c00 ? wide | 0x7f800000 : wide;
  wide = magnitude < 0x0400 ? Bits(subnormal) : wide;
  return Floats(wide | (bits & 0x8000) << 16);
#endif
}

// The nearest bfloat16, ties to even, in the upper half of each lane.
template <int N>
FUSED_OPS_INLINE Vec<uint32_t, N> nearest_bfloat16(Vec<float, N> v) {
  using Bits = Vec<uint32_t, N>;
  const Bits bits = Bits(v);
  return (bits + 0x7fff + (bits >> 16 & 1)) | Bits(v != v);  // rounding could make a NaN infinite
}

template <int N>
FUSED_OPS_INLINE Vec<uint16_t, N> narrow(Vec<float, N> v, BFloat16) {
  using Halves = Vec<uint16_t, N>;
  const auto bits = nearest_bfloat16<N>(v);
#if FUSED_OPS_VECTOR_BYTES >= 32
  if constexpr (N == 8) {
    const __m256i upper =
        _mm256_shuffle_epi8(__m256i(bits), _mm256_set1_epi64x(0x0f0e0b0a07060302));
    return Halves(_mm256_castsi256_si128(_mm256_permute4x64_epi64(upper, 0b1000)));
  }
#endif
  return __builtin_convertvector(bits >> 16, Halves);
}

template <int N>
FUSED_OPS_INLINE Vec<uint16_t, N> narrow(Vec<float, N> v, Float16) {
  using Halves = Vec<uint16_t, N>;
#if FUSED_OPS_VECTOR_BYTES >= 32
#if FUSED_OPS_VECTOR_BYTES >= 64
  if constexpr (N == 16) return Halves(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#endif
  if constexpr (N == 8) return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  return bits_as<Halves>(_mm_cvtps_ph(bits_as<__m128>(v), _MM_FROUND_TO_NEAREST_INT));
#else
  using Bits = Vec<uint32_t, N>;
  const Bits bits = Bits(v), magnitude = bits & 0x7fffffff;
  // The last place of 0.5f is 2^-24, float16's smallest step: the addition does the rounding.
  const Bits subnormal = Bits(Vec<float, N>(magnitude) + 0.5f) - 0x3f000000;
  Bits half = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  half = magnitude < 0x38800000 ? subnormal : half;
  half = magnitude >= 0x47800000 ? splat<uint32_t, N>(0x7c00) : half;
  half = magnitude > 0x7f800000 ? splat<uint32_t, N>(0x7e00) : half;
  return __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves);
#endif
}

// Rounding to odd first lets a double reach 16 bits through a float as if rounded once.
template <int N>
FUSED_OPS_INLINE Vec<float, N> round_to_odd(Vec<double, N> v) {
  constexpr uint64_t kDropped = (uint64_t{1} << 29) - 1;
  const auto bits = Vec<uint64_t, N>(v);
  const auto odd = (bits | ((bits & kDropped) + kDropped)) & ~kDropped;
  return __builtin_convertvector(Vec<double, N>(odd), Vec<float, N>);
}

// N consecutive elements of any type, widened to the accumulator type A.
template <class A, int N = kLanes<A>, class T>
FUSED_OPS_INLINE Vec<A, N> load(const T* from) {
  if constexpr (std::is_enum_v<T>) {
    const auto bits = load<uint16_t, N>(reinterpret_cast<const uint16_t*>(from));
    return __builtin_convertvector(widen<N>(bits, T{}), Vec<A, N>);
  } else if constexpr (std::is_same_v<T, float> && N == 2) {
    // GCC would take a copy of eight bytes through an integer register.
    typedef float Pair __attribute__((vector_size(8), aligned(1), may_alias));
    return __builtin_convertvector(*reinterpret_cast<const Pair*>(from), Vec<A, N>);
  } else {
    Vec<T, N> v;
    std::memcpy(&v, from, sizeof(v));
    return __builtin_convertvector(v, Vec<A, N>);
  }
}

// Stores N accumulators as consecutive elements, rounded once to nearest even.
template <class A, int N = kLanes<A>, class T>
FUSED_OPS_INLINE void store(T* to, Vec<A, N> v) {
  if constexpr (!std::is_enum_v<T>) {
    const auto converted = __builtin_convertvector(v, Vec<T, N>);
    std::memcpy(to, &converted, sizeof(converted));
  } else if constexpr (std::is_same_v<A, double>) {
    store<float, N>(to, round_to_odd<N>(v));
  } else {
    const auto bits = narrow<N>(v, T{});
    std::memcpy(to, &bits, sizeof(bits));
  }
}

FUSED_OPS_INLINE void load_even_and_odd(const BFloat16* from, Vec<float>& even, Vec<float>& odd) {
  Vec<uint32_t> pairs;
  std::memcpy(&pairs, from, sizeof(pairs));
  even = Vec<float>(pairs << 16);
  odd = Vec<float>(pairs & 0xffff0000);
}

template <size_t... I>
FUSED_OPS_INLINE void interleave(Vec<float>& low, Vec<float>& high, std::index_sequence<I...>) {
  const Vec<float> even = low, odd = high;
  low = Vec<float>{(I % 2 ? odd : even)[I / 2]...};
  high = Vec<float>{(I % 2 ? odd : even)[(sizeof...(I) + I) / 2]...};
}

// a * b + c. The build forbids contraction, so only callers of this differ between sets.
template <class A>
FUSED_OPS_INLINE Vec<A> multiply_add(Vec<A> a, Vec<A> b, Vec<A> c) {
#if FUSED_OPS_VECTOR_BYTES >= 64
  if constexpr (std::is_same_v<A, float>) return _mm512_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<A, double>) return _mm512_fmadd_pd(a, b, c);
#elif FUSED_OPS_VECTOR_BYTES >= 32
  if constexpr (std::is_same_v<A, float>) return _mm256_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<A, double>) return _mm256_fmadd_pd(a, b, c);
#endif
  return a * b + c;
}

// NaN passes through both, as in torch's ReLU and its gradient.
template <class V>
FUSED_OPS_INLINE V relu(V v) {
  return v < 0 ? V{} : v;
}
template <class V>
FUSED_OPS_INLINE V gated(V v, V gate) {
  return gate <= 0 ? V{} : v;
}

template <class A, int N = kLanes<A>>
FUSED_OPS_INLINE A sum_lanes(Vec<A, N> v) {
  if constexpr (N == 1) {
    return v[0];
  } else {
    Vec<A, N / 2> halves[2];
    std::memcpy(halves, &v, sizeof(v));
    return sum_lanes<A, N / 2>(halves[0] + halves[1]);
  }
}

}  // namespace
}  // namespace fused_ops::cpu
