#include "kernels.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#define FUSED_OPS_VECTOR_BYTES 16
#include "all_kernels.h"

const fused_ops::cpu::Kernels fused_ops::cpu::kBaseline = FUSED_OPS_KERNELS("baseline");
