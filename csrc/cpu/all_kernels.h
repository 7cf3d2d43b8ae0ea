// Included once per instruction set, after kernels.h and the pragma that selects the set.
// Everything here has internal linkage, so the linker cannot swap one set's code for another's;
// the loops include no standard header themselves for the same reason.
#pragma once

#include "aggregate.h"
#include "batch_norm.h"
#include "col_sum.h"
#include "edge_gate.h"
#include "gin_layer.h"
#include "head_terms.h"
#include "lookup.h"
#include "row_dot.h"
#include "scores.h"

// In the order of `Kernels`, one to a line.
// clang-format off
#define FUSED_OPS_KERNELS(name) { \
    name, \
    col_sum, \
    reduce_piece, \
    aggregate, \
    edge_gate, \
    row_dot, \
    scores, \
    leaky_grads, \
    head_terms, \
    head_terms_backward, \
    sum_moments, \
    sum_gradients, \
    normalize, \
    normalize_backward, \
    lookup, \
    sum_by_code, \
    read_row<double>, \
    write_row<double>, \
    {pack_linear, gin_layer}}
// clang-format on
