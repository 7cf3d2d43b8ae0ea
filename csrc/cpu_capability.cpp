// Chooses the instruction set, once per process.
#include "cpu_capability.h"

#include <cstdlib>

#include "call.h"

#ifdef FUSED_OPS_BF16
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace fused_ops {
namespace {

const cpu::Kernels& choose_kernels() {
  const char* setting = std::getenv("FUSED_OPS_CPU_CAPABILITY");
  const std::string limit = setting && *setting ? setting : "avx512";
  require(limit == "avx512" || limit == "avx2" || limit == "baseline",
          "FUSED_OPS_CPU_CAPABILITY must be avx512, avx2 or baseline, got '", limit, "'");
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx2 && avx512 && limit == "avx512") return cpu::kAvx512;
  if (avx2 && limit != "baseline") return cpu::kAvx2;
#endif
  return cpu::kBaseline;
}

#ifdef FUSED_OPS_BF16
bool has_avx512_bf16() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 5);
}

// Linux gives a process the tile registers only on request.
bool enable_amx() {
  constexpr unsigned kTilesAndBFloat16 = 1 << 24 | 1 << 22;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & kTilesAndBFloat16) == kTilesAndBFloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

const cpu::LayerKernels& choose_bfloat16_layer() {
  const char* setting = std::getenv("FUSED_OPS_CPU_BFLOAT16");
  const std::string limit = setting && *setting ? setting : "amx";
  require(limit == "amx" || limit == "avx512_bf16" || limit == "fma",
          "FUSED_OPS_CPU_BFLOAT16 must be amx, avx512_bf16 or fma, got '", limit, "'");
#ifdef FUSED_OPS_BF16
  if (limit != "fma" && &kernels() == &cpu::kAvx512 && has_avx512_bf16()) {
    if (limit == "amx" && enable_amx()) return cpu::kAmxLayer;
    // On Intel's processors that instruction is slower than two of float32.
    if (limit == "avx512_bf16" || __builtin_cpu_is("amd")) return cpu::kAvx512Bf16Layer;
  }
#endif
  return kernels().gin_layer;
}

std::string cpu_capability() { return kernels().name; }

}  // namespace

const cpu::Kernels& kernels() {
  static const cpu::Kernels& chosen = choose_kernels();
  return chosen;
}

const cpu::LayerKernels& layer_kernels(Dtype dtype) {
  if (dtype != Dtype::BFloat16) return kernels().gin_layer;
  static const cpu::LayerKernels& chosen = choose_bfloat16_layer();
  return chosen;
}

STABLE_TORCH_LIBRARY(fused_ops, m) { m.def("cpu_capability() -> str"); }

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CompositeExplicitAutograd, m) {
  m.impl("cpu_capability", TORCH_BOX(&cpu_capability));
}

}  // namespace fused_ops
