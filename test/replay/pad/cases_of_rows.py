"""Like `cases`, for rows that move and for sizes that only the device knows."""

import math

import torch
from torch.nn import functional as F

from replay.pad.cases import GROUPS, WIDTH, assigned


def _tied(x):
    """Rounds the entries, so that some equal a bound, and lets their gradient through."""
    return x.detach().round() + (x - x.detach())


def _in_order(rows):
    """Sums rows whose number only the device knows, in a way that tells their order."""
    places = torch.arange(1, rows.size(0) + 1, device=rows.device)
    return (rows.movedim(0, -1) * places).sum(-1)


def _attention(t, mask=None):
    queries, keys, values = (x.view(-1, 2, 2).transpose(0, 1) for x in (t.x, t.e, t.e * 2))
    return F.scaled_dot_product_attention(queries, keys, values, mask)


def _multi_head_attention(t, **masks):
    weight = t.m.nan_to_num(1, 1, 1)
    layers = weight.repeat(3, 1), None, None, None, False, 0.0, weight, None
    nodes = torch.stack([t.x, t.y], 1)
    return F.multi_head_attention_forward(nodes, nodes, nodes, WIDTH, 2, *layers, **masks)[0]


CASES = {
    "scaled_dot_product_attention": [
        _attention,
        lambda t: _attention(t, t.keep[:, None] | t.keep[t.edges[0]]),
    ],
    "multi_head_attention_forward": [
        _multi_head_attention,
        lambda t: _multi_head_attention(t, key_padding_mask=~t.keep.expand(2, -1)),
    ],
    "expit": [lambda t: torch.special.expit(t.x * t.w)],
    "threshold": [lambda t: F.threshold(t.x * t.w, 0.1, 2.0)],
    "pairwise_distance": [lambda t: F.pairwise_distance(t.x, t.w[None])],
    "diag": [lambda t: (t.x[:, 0].diag() @ t.y, (t.x @ t.y.T).diag())],
    "diagonal": [lambda t: (t.x[:, None] + t.y).diagonal()],
    "diag_embed": [lambda t: t.x.T.diag_embed().sum(1)],
    "diff": [lambda t: ((t.x * t.w).diff(dim=0), t.x.diff())],
    "bincount": [lambda t: (t.group.bincount(), t.edges[0].bincount(minlength=t.x.size(0)))],
    "masked_select": [lambda t: _in_order((t.x * t.w).masked_select(t.y > 0))],
    "nonzero": [
        lambda t: _in_order((t.y > 0).nonzero()),
        lambda t: _in_order(t.x[(t.y > 0).nonzero(as_tuple=True)]),
    ],
    "argwhere": [lambda t: _in_order(t.keep.argwhere())],
    "where": [
        lambda t: _in_order(t.x[torch.where(t.keep)[0]]),
        lambda t: torch.where(t.keep, t.group, t.x.size(0) - 1),
    ],
    "clamp": [
        lambda t: (t.edges.mul(2).clamp(1, t.x.size(0)), t.x.clamp(max=9 / t.x.size(0))),
        lambda t: (_tied(t.x).clamp(0, t.x.size(0) // 7), _tied(t.x).clamp_(t.x.size(0) // 7)),
    ],
    "clamp_min": [lambda t: _tied(t.x).clamp_min(t.x.size(0) // 7)],
    "clamp_max": [lambda t: _tied(t.x).clamp_max(max=t.x.size(0) // 7)],
    "pow": [lambda t: (t.x * t.x.size(0) ** -0.5, t.y.sigmoid() ** (1 / t.e.size(0)))],
    "remainder": [lambda t: (t.edges * 3 % t.x.size(0), t.edges * 3 // t.x.size(0))],
    "add": [lambda t: t.x + math.ceil(t.x.size(0) / 4) + abs(t.x.size(0) - t.e.size(0))],
    "zeros": [lambda t: torch.zeros(t.e.size(0) // 2, device=t.x.device).add(t.w[0]).sum()],
    "arange": [lambda t: torch.arange(t.e.size(0), t.e.size(0) + t.x.size(0), device=t.x.device)],
    "cat": [
        lambda t: (torch.cat([t.x, t.e, t.m]), torch.cat([t.m, t.x])),
        lambda t: _in_order(torch.cat([t.x[t.keep], t.e])),
    ],
    "view": [
        lambda t: (t.x.view(-1), t.x.view(-1, 2), t.edges.view(-1)),
        lambda t: torch.stack([t.x, t.y * t.w]).view(-1, WIDTH),
        lambda t: torch.cat([t.x, t.y * t.w]).view(2, -1, WIDTH),
        lambda t: (t.x[:, None] + t.e).view(-1, 2),
    ],
    "repeat": [lambda t: ((t.x * t.w).repeat(3, 2), t.edges.repeat(1, 2), t.w.repeat(t.x.size(0)))],
    "repeat_interleave": [
        lambda t: (t.x.repeat_interleave(2, 0), t.w.repeat_interleave(t.x.size(0))),
        lambda t: t.m[:GROUPS].repeat_interleave(t.group.bincount(), 0) * t.x,
    ],
    "narrow": [
        lambda t: (t.x.narrow(0, 1, 2), t.x.narrow(0, 1, t.x.size(0) - 1)),
        lambda t: torch.cat([t.e, t.x, t.y]).narrow(0, t.e.size(0), t.x.size(0)),
    ],
    "chunk": [lambda t: torch.cat([t.x * t.w, t.y]).chunk(2)],
    "split": [lambda t: torch.cat([t.x * t.w, t.e]).split([t.x.size(0), t.e.size(0)])],
    "getitem": [
        lambda t: ((t.x * t.w)[1:], (t.x * t.w)[:-1], t.x[1:-2, 0]),
        lambda t: (t.e * t.w)[: t.e.size(0) // 2],
        lambda t: (torch.cat([t.x, t.e])[: t.x.size(0)], torch.cat([t.x, t.e])[t.x.size(0) :]),
        lambda t: (
            _in_order((t.x * t.w)[t.keep]),
            _in_order(t.x[t.y > 0]),
            _in_order(t.x[t.keep, 1]),
        ),
    ],
    "setitem": [
        lambda t: assigned(t.x, t.keep, t.y[t.keep] * t.w),
        lambda t: assigned(t.x, t.y > 0, t.y[t.y > 0].exp()),
        lambda t: (assigned(t.x, slice(1, None), t.y[:-1]), assigned(t.w, 0, 3)),
    ],
}
