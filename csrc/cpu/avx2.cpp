#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define FUSED_OPS_VECTOR_BYTES 32
#include "all_kernels.h"

const fused_ops::cpu::Kernels fused_ops::cpu::kAvx2 = FUSED_OPS_KERNELS("avx2");

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
