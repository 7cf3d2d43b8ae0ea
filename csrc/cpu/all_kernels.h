// Included once per instruction set, after kernels.h and the pragma that selects the set.
// Everything here has internal linkage, so the linker cannot swap one set's code for another's;
// the loops include no standard header themselves for the same reason.
#pragma once

#include "aggregate.h"
#include "col_sum.h"
#include "edge_gate.h"
#include "gin_layer.h"
#include "row_dot.h"

#define FUSED_OPS_KERNELS(name)                                                         \
  {                                                                                     \
    name, col_sum, sum_edges, aggregate, edge_gate, row_dot, { pack_linear, gin_layer } \
  }
