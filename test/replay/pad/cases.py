"""Calls of every function that has a rule for padding, by the rule's name.

A case takes `Operands`. It may use several rules, but must use the one that it is listed under.
"""

import contextlib
import math
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F

from fused_ops.replay.pad.program import Program

WIDTH, GROUPS = 4, 3


class Operands(NamedTuple):
    x: Tensor  # [nodes, WIDTH], like y
    y: Tensor
    e: Tensor  # [edges, WIDTH]
    w: Tensor  # [WIDTH]
    m: Tensor  # [WIDTH, WIDTH]
    edges: Tensor  # [2, edges], of nodes
    group: Tensor  # [nodes], below GROUPS
    keep: Tensor  # [nodes], boolean


def operands(nodes, edges, device):
    shapes = (nodes, WIDTH), (nodes, WIDTH), (edges, WIDTH), (WIDTH,), (WIDTH, WIDTH)
    floats = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    group, keep = torch.arange(nodes) * GROUPS // nodes, torch.randperm(nodes) % 3 > 0
    tensors = *floats, torch.randint(nodes, (2, edges)), group, keep
    return Operands(*[tensor.to(device) for tensor in tensors])


@contextlib.contextmanager
def programs_run():
    """Yields a list that gets each program that is recorded meanwhile."""
    programs, run = [], Program.run

    def spy(program, *args):
        programs.append(program)
        return run(program, *args)

    with mock.patch.object(Program, "run", spy):
        yield programs


def _unary(name):
    function = getattr(Tensor, name, None) or getattr(F, name, None) or getattr(torch, name)
    return [lambda t: function(t.x * t.w)]


def _binary(name):
    function = getattr(torch, name)
    return [
        lambda t: function(t.x, t.y),
        lambda t: (function(t.x, t.w), function(t.w[0], t.x)),
        lambda t: function(t.x[:, :1], t.e[:, 0]),
    ]


def _logical(function):
    return [lambda t: function(t.x > 0, t.w > 0)]


def _reduction(name, has_all=True):
    function = getattr(torch, name)
    cases = [
        lambda t: (function(t.x, dim=0), function(t.x * t.w, dim=1)),
        lambda t: function(t.x[:, :1] + t.e[:, 0], dim=-1),
    ]
    return [*cases, lambda t: function(t.x)] if has_all else cases


def _loss(name, prepare=torch.clone, reductions=("mean", "sum", "none")):
    function = getattr(F, name)
    return [
        lambda t, how=how: function(prepare(t.x * t.w), prepare(t.y).detach(), reduction=how)
        for how in reductions
    ]


def _chances(x):
    return x.nan_to_num(0, 9, -9).sigmoid()


def _spread(index):
    return index.view(-1, 1).expand(-1, WIDTH)


def assigned(target, key, value):
    target = target.clone()
    target[key] = value
    return target


def _into(function, out, *args):
    function(*args, out=out)
    return out


def _gates(t, gates):
    weight, bias = t.m.nan_to_num(1, 1, 1).repeat(gates, 1), t.w.nan_to_num(1, 1, 1).repeat(gates)
    return [weight, weight * 0.5, bias, bias * 0.5]


def _recurrent(function, gates, pair=False):
    def case(t):
        state = t.y[None].contiguous()
        steps, state = torch.stack([t.x, t.y]), (state, state * 2) if pair else state
        return function(steps, state, _gates(t, gates), True, 1, 0.0, True, False, False)

    return [case]


def _self_attention(t):
    steps, (weight, _, bias, _) = torch.stack([t.x, t.y]), _gates(t, 3)
    layers = weight, bias, None, None, False, 0.0, weight[:WIDTH], None
    return F.multi_head_attention_forward(steps, steps, steps, WIDTH, 2, *layers)


def _second_order(t):
    h = F.linear(t.x * t.w, t.m).tanh()
    energy = (h[t.edges[0]] * t.e).sum() + h.softmax(0).square().sum() + t.m[t.group].mul(h).mean()
    return torch.autograd.grad(energy, t.x, create_graph=True)


def _with_own_gradient(t):
    x, m = (value.detach().clone().requires_grad_() for value in (t.x, t.m))
    (x @ m).tanh().backward(t.y.detach())
    grads = x.grad, m.grad
    x.grad = None
    return grads


STEPS = "backward", "grad", "set_grad", "set_requires_grad"  # their arguments take no gradient
UNARY = """
    neg abs sign relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid tanh softplus softsign
    hardtanh hardswish hardsigmoid sin cos tan acos asin atan sinh cosh erf square floor ceil round
    trunc exp expm1 log log1p log2 log10 sqrt rsqrt reciprocal logit isnan isinf isfinite nan_to_num
    logical_not float half bfloat16 bool clone detach zeros_like ones_like hardshrink softshrink
    tanhshrink exp2 erfc lgamma digamma asinh acosh atanh sinc frac isposinf isneginf rrelu
"""
BINARY = """
    add sub rsub mul div true_divide pow eq ne lt le gt ge maximum minimum atan2 xlogy remainder
    fmod clamp_min clamp_max logaddexp hypot fmax fmin isclose
"""
CASES = {name: _unary(name) for name in UNARY.split()}
CASES |= {name: _binary(name) for name in BINARY.split()}
CASES |= {name: _logical(getattr(torch, name)) for name in ("logical_and", "logical_or")}
CASES |= {
    name: _reduction(name)
    for name in ["sum", "nansum", "mean", "amax", "amin", "max", "min", "var", "std"]
}
CASES |= {name: _reduction(name) for name in ("norm", "count_nonzero", "argmax", "argmin")}
CASES |= {
    name: _reduction(name, False) for name in ["softmax", "log_softmax", "logsumexp", "cumsum"]
}
CASES |= {name: _loss(name) for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")}
CASES |= {
    "log_sigmoid": _unary("logsigmoid"),
    "logical_xor": _logical(torch.logical_xor),
    "and": _logical(lambda a, b: a & b),
    "or": _logical(lambda a, b: a | b),
    "xor": _logical(lambda a, b: a ^ b),
    "invert": [lambda t: ~t.keep],
    "to": [lambda t: t.group.to(t.x.dtype)],
    "type": [lambda t: t.group.type(torch.float64)],
    "type_as": [lambda t: t.group.type_as(t.x)],
    "double": [lambda t: t.group.double()],
    "long": [lambda t: t.keep.long()],
    "int": [lambda t: t.keep.int()],
    "contiguous": [lambda t: t.x.t().contiguous().relu_() + t.x.t()],
    "data": [lambda t: t.x.data * t.w],
    "zero": [lambda t: t.x.clone().zero_() + t.w],
    "full_like": [lambda t: torch.full_like(t.x, math.inf).minimum(t.x * t.w)],
    "dropout": [lambda t: F.dropout(t.x * t.w, 1.0)],
    "alpha_dropout": [lambda t: F.alpha_dropout(t.x * t.w, 1.0, True)],
    "uniform": [lambda t: torch.empty_like(t.x).uniform_(2, 3).floor()],
    "empty_like": [lambda t: torch.empty_like(t.x).copy_(t.w)],
    "normal": [lambda t: torch.empty_like(t.x).normal_(2, 0)],
    "rand_like": [lambda t: torch.rand_like(t.x).floor().mean(0)],
    "randn_like": [lambda t: torch.randn_like(t.x).isfinite().sum()],
    "bernoulli": [lambda t: torch.bernoulli(t.group.clamp(max=1).double() * t.keep / 1)],
    "one_hot": [lambda t: F.one_hot(t.group, GROUPS)],
    "masked_fill": [
        lambda t: (t.x.masked_fill(t.y > 0, -math.inf) * t.w).sigmoid(),
        lambda t: t.w.masked_fill(t.y > 0, t.m[0, 0].detach()),
        lambda t: (t.x * t.w).masked_fill_(t.y > 0, value=t.edges.max()),
    ],
    "fill": [lambda t: t.x.clone().fill_(math.inf) * t.w],
    "copy": [lambda t: t.x.clone().copy_(t.w) * t.y],
    "clamp": [lambda t: (t.x.clamp(-1, 1), t.x.clamp(min=t.w))],
    "clip": [lambda t: t.x.clip(max=t.w)],
    "lerp": [lambda t: t.x.lerp(t.m[0], t.w)],
    "addcmul": [lambda t: t.w.addcmul(t.x, t.m[0])],
    "addcdiv": [lambda t: t.w.addcdiv(t.m[0], t.x)],
    "where": [lambda t: torch.where(t.y > 0, t.x, t.w)],
    "rdiv": [lambda t: (1 / (t.x * t.w), t.x.size(0) / t.x)],
    "rpow": [lambda t: 2 ** (t.x * t.w)],
    "floordiv": [lambda t: (7 // 1 + t.group) // (t.group + 1)],
    "floor_divide": [lambda t: torch.floor_divide(7 + t.group, t.group + 1)],
    "autograd.grad": [_second_order],
    **{name: [_with_own_gradient] for name in STEPS},
    # Shapes
    "t": [lambda t: t.x.t() * t.w[:, None]],
    "T": [lambda t: t.x.T.sum(1)],
    "mT": [lambda t: t.x.mT.mean(-1)],
    "transpose": [lambda t: t.x.transpose(0, 1)],
    "swapaxes": [lambda t: t.x.swapaxes(0, 1)],
    "permute": [lambda t: t.x.permute(1, 0)],
    "movedim": [lambda t: t.x.movedim(0, 1)],
    "stack": [lambda t: torch.stack([t.x, t.y]).sum(1)],
    "tril": [lambda t: (t.x @ t.y.T).tril()],
    "triu": [lambda t: (t.x @ t.y.T).triu(1)],
    "zeros": [lambda t: torch.zeros(t.x.size(0), 1, device=t.x.device) + t.w],
    "ones": [lambda t: torch.ones(t.x.shape, device=t.x.device).sum()],
    "eye": [lambda t: torch.eye(t.x.size(0), device=t.x.device).double() @ t.x],
    "new_zeros": [lambda t: t.x.new_zeros(t.e.size(0), 1) / t.w],
    "new_ones": [lambda t: t.x.new_ones(t.e.size(0)).sum()],
    "rand": [lambda t: torch.rand(t.x.size(0), device=t.x.device).ge(0).sum()],
    "randn": [lambda t: torch.randn(t.x.size(0), device=t.x.device).isfinite().sum()],
    "empty": [lambda t: torch.empty(t.x.shape, device=t.x.device).fill_(1).sum()],
    "new_empty": [lambda t: t.x.new_empty(t.e.shape).copy_(t.e)],
    "full": [lambda t: torch.full(t.x.shape, -math.inf, device=t.x.device).maximum(t.w)],
    "new_full": [lambda t: (t.x.new_full(t.e.shape, 2.0), t.x.new_full((2,), t.x.size(0)))],
    "arange": [lambda t: torch.arange(0, t.x.size(0), device=t.x.device).sum()],
    "randint": [
        lambda t: torch.randint(t.x.size(0), (999,), device=t.x.device).max(),
        lambda t: torch.randint(3, 4, (t.x.size(0),), device=t.x.device),
    ],
    "randperm": [lambda t: torch.randperm(t.x.size(0), device=t.x.device).sort().values],
    "expand": [lambda t: t.w.expand(t.x.size(0), -1) * t.x],
    "expand_as": [lambda t: t.w.expand_as(t.x) * t.x],
    "broadcast_to": [lambda t: t.w.broadcast_to(t.x.shape)],
    "repeat": [lambda t: (t.w.repeat(t.x.size(0), 1), t.x.repeat(1, 2))],
    "tile": [lambda t: t.x.tile(2, 1, 2)],
    "view": [lambda t: t.x.view(-1, 2, 2)],
    "view_as": [lambda t: t.x.view(-1, 2, 2).view_as(t.y)],
    "reshape": [lambda t: t.x.t().reshape(2, 2, -1)],
    "reshape_as": [lambda t: t.x.view(-1, 2, 2).reshape_as(t.y)],
    "flatten": [lambda t: t.x.view(-1, 2, 2).flatten(1)],
    "unflatten": [lambda t: t.x.unflatten(1, (2, 2))],
    "squeeze": [lambda t: t.x[:, :1].squeeze()],
    "unsqueeze": [lambda t: t.x.unsqueeze(0)],
    "unbind": [lambda t: t.x.unbind(1)],
    "chunk": [lambda t: t.x.chunk(2, 1)],
    "split": [lambda t: t.x.split(3, dim=-1)],
    "split_with_sizes": [lambda t: t.x.split_with_sizes([1, 3], 1)],
    "select": [lambda t: t.x.select(1, 2)],
    "narrow": [lambda t: t.x.narrow(1, 1, 2)],
    "flip": [lambda t: t.x.flip(1)],
    "roll": [lambda t: t.x.roll(1, 1)],
    "pad": [lambda t: F.pad(t.x, (1, 2), value=math.inf) * t.w[0]],
    "cat": [lambda t: torch.cat([t.x, t.y], 1)],
    "concat": [lambda t: torch.concat([t.x, t.y], dim=-1)],
    "concatenate": [lambda t: torch.concatenate([t.x, t.y], axis=1)],
    # Reductions
    "any": [lambda t: (t.x > 2).any(0)],
    "all": [lambda t: (t.x < 2).all(0)],
    "prod": [lambda t: t.x.detach().prod(0)],  # its backward pass waits for the device
    "vector_norm": [lambda t: torch.linalg.vector_norm(t.x, 1, 0)],
    "normalize": [lambda t: F.normalize(t.x * t.w)],
    "cosine_similarity": [lambda t: F.cosine_similarity(t.x, t.w[None])],
    "cross": [lambda t: torch.cross(t.x[:, :3], t.m[:1, :3], dim=1)],
    "glu": [lambda t: F.glu(t.x)],
    "sort": [lambda t: (t.x.sort(dim=0, stable=True), t.x.sort(dim=1, stable=True))],
    "argsort": [lambda t: t.x.argsort(dim=0, descending=True, stable=True)],
    "topk": [lambda t: (t.x.detach().topk(3, 0).values, t.x.nan_to_num(0, 0, 0).topk(2, 0))],
    # Products and layers
    "linear": [lambda t: (F.linear(t.x, t.m, t.w), F.linear(t.x, t.e), F.linear(t.x.T, t.y.T))],
    "layer_norm": [lambda t: F.layer_norm(t.x, (WIDTH,), t.w, t.m[0])],
    "rms_norm": [lambda t: F.rms_norm(t.x, (WIDTH,), t.w)],
    "group_norm": [lambda t: F.group_norm(t.x, 2, t.w, t.m[0])],
    "prelu": [lambda t: F.prelu(t.x, t.w)],
    "conv1d": [
        lambda t: F.conv1d(t.x[:, None], t.m[:, None, :2], t.w),
        lambda t: F.conv1d(t.x.T, t.m[:, :, None], t.w),
    ],
    "conv2d": [
        lambda t: F.conv2d(t.x.view(-1, 1, 2, 2), t.m.view(WIDTH, 1, 2, 2), t.w),
        lambda t: F.conv2d(t.x[None, None], t.m[:, None, None, :2], t.w),
    ],
    "gumbel_softmax": [lambda t: F.gumbel_softmax(t.x[:, :1], hard=True)],
    "bilinear": [lambda t: F.bilinear(t.x, t.y, t.m.nan_to_num(1, 1, 1)[None])],
    "gru_cell": [lambda t: torch.gru_cell(t.x, t.y, *_gates(t, 3))],
    "lstm_cell": [lambda t: torch.lstm_cell(t.x, (t.y, t.y), *_gates(t, 4))],
    "gru": _recurrent(torch.gru, 3),
    "lstm": _recurrent(torch.lstm, 4, pair=True),
    "rnn_tanh": _recurrent(torch.rnn_tanh, 1),
    "rnn_relu": _recurrent(torch.rnn_relu, 1),
    "matmul": [
        lambda t: (t.x @ t.m, t.x.T @ t.y, t.x @ t.e.T),
        lambda t: (t.x.view(-1, 2, 2) @ t.m[:2], t.m @ t.x[:, :, None]),
    ],
    "mm": [lambda t: t.x.mm(t.m)],
    "bmm": [lambda t: t.x[:, None].bmm(t.y[:, :, None])],
    "mv": [lambda t: (t.x.mv(t.w), t.x.T.mv(t.y[:, 0]))],
    "dot": [lambda t: t.x[:, 0].dot(t.y[:, 1])],
    "outer": [lambda t: t.x[:, 0].outer(t.w)],
    "addmm": [lambda t: torch.addmm(t.w, t.x, t.m)],
    "baddbmm": [lambda t: torch.baddbmm(t.w, t.x[:, :, None], t.y[:, None])],
    "einsum": [
        lambda t: (torch.einsum("nf,fg->ng", t.x, t.m), torch.einsum("nf,ng", t.x, t.y)),
    ],
    "cdist": [lambda t: torch.cdist(t.x, t.e.nan_to_num(0, 0, 0), 1)],
    "scaled_dot_product_attention": [
        lambda t: F.scaled_dot_product_attention(*[x.view(-1, 2, 2) for x in (t.x, t.y, t.x)])
    ],
    "multi_head_attention_forward": [_self_attention],
    # Losses
    "cross_entropy": [
        lambda t: F.cross_entropy(t.x * t.w, t.group, label_smoothing=0.1),
        lambda t: F.cross_entropy(t.x * t.w, t.group, t.m[0].detach().abs(), reduction="sum"),
        lambda t: F.cross_entropy(t.x * t.w, _chances(t.y)),
    ],
    "nll_loss": [lambda t: F.nll_loss(t.x * t.w, t.group, ignore_index=1)],
    "kl_div": _loss("kl_div", _chances, ("batchmean", "sum")),
    "binary_cross_entropy": _loss("binary_cross_entropy", _chances),
    "binary_cross_entropy_with_logits": _loss("binary_cross_entropy_with_logits"),
    # Indices
    "index_select": [lambda t: (t.x.index_select(0, t.edges[0]), t.m.index_select(1, t.group))],
    "gather": [
        lambda t: (t.x.gather(0, _spread(t.edges[0])), t.m.gather(0, _spread(t.group))),
        lambda t: t.x.gather(1, t.group[:, None]),
    ],
    "embedding": [lambda t: (F.embedding(t.group, t.m, 1), F.embedding(t.edges, t.x))],
    "repeat_interleave": [lambda t: t.x.repeat_interleave(2, dim=1)],
    "scatter": [
        lambda t: t.x.scatter(1, t.group[:, None], t.y[:, :1]),
        lambda t: t.m.scatter(0, _spread(t.group), 2.0),
    ],
    "scatter_add": [
        lambda t: t.x.scatter_add(0, _spread(t.edges[1]), t.e),
        lambda t: t.m.clone().scatter_add_(0, _spread(t.group), t.x),
    ],
    "scatter_reduce": [
        lambda t: t.x.scatter_reduce(0, _spread(t.edges[1]), t.e, "amax"),
        lambda t: t.m.scatter_reduce(0, _spread(t.group), t.x, "mean"),
        lambda t: t.m.clone().scatter_reduce_(0, _spread(t.group), t.x, "amin", include_self=False),
    ],
    "index_add": [lambda t: (t.x.index_add(0, t.edges[1], t.e), t.m.index_add(0, t.group, t.x))],
    "index_copy": [lambda t: t.x.index_copy(0, t.y[:, 0].argsort(stable=True), t.y)],
    "index_fill": [lambda t: (t.x.index_fill(0, t.edges[0], 2), t.m.index_fill(0, t.group, 2))],
    "getitem": [
        lambda t: (t.x[t.edges[0]], t.x[-1 - t.edges], t.m[t.group], t.x[t.edges[0], 1]),
        lambda t: (t.x[:3], t.x[1], t.x[-2], t.x[..., 1], t.x[None, :, 1:]),
        lambda t: (t.x[:, [0, 2]], t.x[[1, -1]], t.x[t.edges[0, :, None], t.group[t.edges[0]]]),
        lambda t: (t.m[t.group, t.group], t.x[t.edges[0], t.group[t.edges[1]]]),
    ],
    "setitem": [
        lambda t: (assigned(t.x, t.y > 0, math.inf) * t.w, assigned(t.x, t.keep, 0)),
        lambda t: (assigned(t.x, t.edges[0], 1.0), assigned(t.m, t.group, 1.0)),
        lambda t: assigned(t.x, (slice(None), slice(2)), t.y[:, 2:]),
        lambda t: assigned(t.x, t.y[:, 0].argsort(stable=True), t.y),
    ],
    # Ours
}
CASES["mul"] += [lambda t: t.x * (t.x.size(0) - 1) / t.e.size(0), lambda t: t.x.clone().mul_(t.w)]
CASES["mean"] += [lambda t: _into(torch.mean, t.w.detach().clone(), t.x.detach(), 0)]
CASES["log"] += [lambda t: _into(torch.log, torch.empty_like(t.x), t.x.detach())]
CASES["amax"] += [lambda t: (t.x - math.inf).amax(0)]  # all live rows tie with the padding
CASES["min"] += [lambda t: ((t.x + math.inf).min(), t.x.min(t.w))]
