// The loops for the best instruction set that the CPU has and the environment allows.
#pragma once

#include "cpu/kernels.h"

namespace fused_ops {

const cpu::Kernels& kernels();
const cpu::LayerKernels& layer_kernels(Dtype dtype);

}  // namespace fused_ops
