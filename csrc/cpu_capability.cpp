// Chooses the instruction set, once per process.
#include <cstdlib>

#include "tensors.h"

#ifdef FUSED_OPS_AMX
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

#ifdef FUSED_OPS_AMX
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

std::string cpu_capability() { return kernels().name; }

}  // namespace

const cpu::Kernels& kernels() {
  static const cpu::Kernels& chosen = choose_kernels();
  return chosen;
}

const cpu::LayerKernels& layer_kernels([[maybe_unused]] cpu::Dtype dtype) {
#ifdef FUSED_OPS_AMX
  if (dtype == cpu::Dtype::BFloat16 && &kernels() == &cpu::kAvx512) {
    static const bool enabled = enable_amx();
    if (enabled) return cpu::kAmxLayer;
  }
#endif
  return kernels().gin_layer;
}

STABLE_TORCH_LIBRARY(fused_ops, m) { m.def("cpu_capability() -> str"); }

STABLE_TORCH_LIBRARY_IMPL(fused_ops, CompositeExplicitAutograd, m) {
  m.impl("cpu_capability", TORCH_BOX(&cpu_capability));
}

}  // namespace fused_ops
