"""Like `cases`, for our own operators."""

import torch
from torch.nn import functional as F

import fused_ops
from replay.pad.cases import GROUPS, WIDTH


def _heads(x):
    return x.view(-1, 2, WIDTH // 2)


def _to_m(t):
    """Edges from the nodes to the rows of `m`, whose number is fixed."""
    return torch.stack([t.edges[0], t.edges[1] % WIDTH])


def _norm(t, training):
    mean, variance = t.w.detach().new_zeros(WIDTH), t.w.detach().new_ones(WIDTH)
    out = F.batch_norm(t.x * t.y, mean, variance, t.w, t.m[0], training)
    # Whether a mean is infinite or NaN depends on how it is summed.
    return out, mean.nan_to_num(9, 9, 9), variance


CASES = {
    "lookup_columns": [lambda t: F.embedding(t.group, t.m)],
    "fused_ops::lookup": [lambda t: fused_ops.lookup(t.group[:, None], [t.m])],
    "fused_ops::col_sum": [lambda t: fused_ops.col_sum(t.x * t.w)],
    "fused_ops::batch_norm": [lambda t: _norm(t, True)],
    "fused_ops::batch_norm_eval": [lambda t: _norm(t, False)],
    "fused_ops::pool": [
        lambda t, how=how: fused_ops.pool(t.x * t.w, t.group, GROUPS, how)
        for how in ("sum", "mean", "max")
    ],
    "fused_ops::head_terms": [
        lambda t: torch.ops.fused_ops.head_terms(_heads(t.x), _heads(t.w), _heads(t.m[0])),
    ],
    "fused_ops::leaky_scores": [
        lambda t: fused_ops.gat_scores((t.x, t.y * t.w), t.edges, t.e),
        lambda t: fused_ops.gatv2_scores(_heads(t.x), t.edges, t.w.view(2, 2), _heads(t.e)),
        lambda t: fused_ops.gatv2_scores((_heads(t.x), _heads(t.m)), _to_m(t), t.w.view(2, 2)),
    ],
    "fused_ops::head_dots": [
        lambda t: fused_ops.dot_scores(_heads(t.x * t.w), _heads(t.y), t.edges, _heads(t.e)),
        lambda t: fused_ops.dot_scores(_heads(t.x), _heads(t.m), _to_m(t).flip(0)),
    ],
    "fused_ops::row_softmax": [
        lambda t: fused_ops.edge_softmax(t.e * t.w, t.edges, t.x.size(0)),
        lambda t: fused_ops.edge_softmax(t.e, _to_m(t), WIDTH),
    ],
    "fused_ops::head_sums": [
        lambda t: fused_ops.aggregate_heads(_heads(t.x * t.w), t.edges, t.e[:, :2], _heads(t.e)),
        lambda t: fused_ops.aggregate_heads(_heads(t.x), _to_m(t), t.e[:, :2], None, WIDTH),
    ],
}
