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

#ifdef FUSED_OPS_AMX
#include "gin_layer_amx.h"

const fused_ops::cpu::LayerKernels fused_ops::cpu::kAmxLayer = {pack_for_tiles, gin_layer_on_tiles};
#endif

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
