#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push( \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
#endif

#define FUSED_OPS_VECTOR_BYTES 64
#include "all_kernels.h"

const fused_ops::cpu::Kernels fused_ops::cpu::kAvx512 = FUSED_OPS_KERNELS("avx512");

#ifdef FUSED_OPS_BF16
#include "gin_layer_amx.h"

namespace fused_ops::cpu {
const LayerKernels kAvx512Bf16Layer = {pack_pairs, gin_layer_in_pairs<DotProducts>};
const LayerKernels kAmxLayer = {pack_pairs, gin_layer_in_pairs<Tiles>};
}  // namespace fused_ops::cpu
#endif

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
