"""Each remedy that padding gives: the call is right without it, and is replayed with it."""

import ast
import warnings

import pytest
import torch
from fallbacks import any_fallback
from replay_samples import calls
from samples import ROOT
from torch.nn import functional as F

import fused_ops
from replay.pad.cases import GROUPS, WIDTH, Operands, assigned, operands

ON_THE_HOST = "move it there before the call", "move the tensor outside the call"
SIZES = (9, 20), (13, 17), (11, 26), (7, 15)


def rows(t):
    return t.x.size(0)


def spread(t):
    return t.w.expand(rows(t), -1)


def recurrent(t, dropout):
    weights = [t.m, t.m, t.w, t.w] * 2
    state = torch.stack([t.x, t.y])
    return torch.rnn_tanh(t.x[None], state, weights, True, 2, dropout, True, False, False)[0]


def attend(t, mask):
    steps, weight = torch.stack([t.x, t.y]), t.m.repeat(3, 1)
    layers = weight, None, None, None, False, 0.0, t.m, None
    return F.multi_head_attention_forward(*[steps] * 3, WIDTH, 2, *layers, key_padding_mask=mask)[0]


def gradient(t, **options):
    x, m = (each.detach().clone().requires_grad_() for each in (t.x, t.m))
    return torch.autograd.grad(x.square().sum(), [m, x], **options)[1]


def picked(t):
    """Returns rows whose number only the device knows."""
    return t.x[t.y[:, 0].sin() > -2]


def computed(t):
    """Returns codes that the host cannot work out before a replay."""
    return (t.x[:, 0].sin() > -2) * t.group


# By remedy: a call that needs it, and the same with the remedy applied.
REMEDIES = {
    "use its result instead": (
        lambda t: t.x.clone().cumsum_(0),
        lambda t: t.x.cumsum(0),
    ),
    "pass an `eps`": (
        lambda t: F.layer_norm(t.x, (WIDTH,), eps=0),
        lambda t: F.layer_norm(t.x, (WIDTH,), eps=1e-30),
    ),
    "set its dropout to 0": (lambda t: recurrent(t, 1e-30), lambda t: recurrent(t, 0.0)),
    "detach the masks": (
        lambda t: attend(t, t.x[:, :2]),
        lambda t: attend(t, t.x[:, :2].detach()),
    ),
    "multiply two tensors at a time": (
        lambda t: torch.einsum("nf,nf,f->f", t.x, t.y, t.w),
        lambda t: torch.einsum("nf,nf->f", t.x, t.y) * t.w,
    ),
    "pass `dim`": (
        lambda t: picked(t)[:, :1].squeeze().sum(),
        lambda t: picked(t)[:, :1].squeeze(1).sum(),
    ),
    "use `randn_like`": (
        lambda t: torch.normal(t.x.detach(), t.y.detach() * 0),
        lambda t: t.x.detach() + torch.randn_like(t.x) * (t.y.detach() * 0),
    ),
    "use `torch.where`": (
        lambda t: t.x.masked_fill(t.y > 0, t.w[0]),
        lambda t: torch.where(t.y > 0, t.w[0], t.x),
    ),
    "make the size a tensor": (
        lambda t: t.x.masked_fill(t.y > 0, rows(t)),
        lambda t: t.x.masked_fill(t.y > 0, t.x.new_full((), rows(t))),
    ),
    "use `torch.cat`": (
        lambda t: assigned(t.x, slice(-1), t.y[1:]),
        lambda t: torch.cat([t.y[1:], t.x[-1][None]]),
    ),
    "use `index_select`": (
        lambda t: t.x[rows(t) // 2] * 2,
        lambda t: t.x.index_select(0, t.group.new_full((1,), rows(t) // 2))[0] * 2,
    ),
    "use a mask": (
        lambda t: picked(t)[: rows(t)].sum(0),
        lambda t: (x := picked(t))[torch.arange(x.size(0), device=x.device) < rows(t)].sum(0),
    ),
    "use `index_add`": (
        lambda t: t.group.bincount(t.x[:, 0].detach()),
        lambda t: t.w.new_zeros(GROUPS).index_add(0, t.group, t.x[:, 0].detach()),
    ),
    "count with `index_add`": (
        lambda t: computed(t).bincount(),
        lambda t: t.group.new_zeros(GROUPS).index_add(0, computed(t), torch.ones_like(t.group)),
    ),
    "expand it first": (
        lambda t: assigned(t.x, t.y[:, 0].argsort(), t.w),
        lambda t: assigned(t.x, t.y[:, 0].argsort(), spread(t)),
    ),
    "index in two steps": (
        lambda t: t.x[t.keep, t.group.new_ones(1)].sum(),
        lambda t: t.x[t.keep][:, t.group.new_ones(1)].sum(),
    ),
    "leave out `max_norm`, `scale_grad_by_freq` and `sparse`": (
        lambda t: F.embedding(t.group, t.m, scale_grad_by_freq=True),
        lambda t: F.embedding(t.group, t.m),
    ),
    "use a sum, a mean, a max or a pool": (
        lambda t: t.x.roll(1, 0).sum(0),
        lambda t: t.x.sum(0),
    ),
    "add the start afterwards": (
        lambda t: torch.arange(rows(t), 2 * rows(t), dtype=t.x.dtype, device=t.x.device),
        lambda t: torch.arange(rows(t), dtype=t.x.dtype, device=t.x.device) + rows(t),
    ),
    "pass `reduction`": (
        lambda t: F.mse_loss(t.x, t.y, reduce=False),
        lambda t: F.mse_loss(t.x, t.y, reduction="none"),
    ),
    "detach the weights": (
        lambda t: F.cross_entropy(t.x, t.y.sigmoid(), t.w),
        lambda t: F.cross_entropy(t.x, t.y.sigmoid(), t.w.detach()),
    ),
    "use `torch.cat` first": (
        lambda t: t.x.diff(dim=0, prepend=t.w[None]),
        lambda t: torch.cat([t.w[None], t.x]).diff(dim=0),
    ),
    "work that number out with tensors": (
        lambda t: t.x * (rows(t) << 1),
        lambda t: t.x * (t.group.new_full((), rows(t)) << 1),
    ),
    "use `torch.full`": (
        lambda t: t.x * torch.tensor(rows(t), device=t.x.device),
        lambda t: t.x * torch.full((), rows(t), device=t.x.device),
    ),
    "pass `output_size`": (
        lambda t: t.x.repeat_interleave(computed(t) * 0 + 2, 0),
        lambda t: t.x.repeat_interleave(computed(t) * 0 + 2, 0, output_size=2 * rows(t)),
    ),
    "pass num_classes": (lambda t: F.one_hot(t.group), lambda t: F.one_hot(t.group, GROUPS)),
    "pass `materialize_grads=True`": (
        lambda t: gradient(t, allow_unused=True),
        lambda t: gradient(t, materialize_grads=True),
    ),
}


def run(function, device):
    """Compares a captured function with the plain one. Returns it, and the warnings' text."""
    captured = fused_ops.capture(lambda *tensors: function(Operands(*tensors)))
    with warnings.catch_warnings(record=True) as caught, any_fallback():
        warnings.simplefilter("always")
        for sizes in SIZES:
            given = [x.requires_grad_(x.is_floating_point()) for x in operands(*sizes, device)]
            torch.testing.assert_close(captured(*given), function(Operands(*given)))
    return captured, " ".join(str(warning.message) for warning in caught)


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("remedy", REMEDIES)
def test_a_remedy_is_given_and_works(remedy, device):
    before, after = REMEDIES[remedy]
    assert f"; {remedy}." in run(before, device)[1]
    captured, text = run(after, device)
    assert calls(captured, "replayed") == len(SIZES) - 2, text
    given = operands(*SIZES[0], device)
    torch.testing.assert_close(after(given), before(given))


@pytest.mark.cuda
def test_remedies_for_tensors_on_the_host():
    scale = torch.tensor(2.0)
    moved = scale.cuda()
    assert ON_THE_HOST[0] in run(lambda t: t.x * scale, "cuda")[1]
    assert ON_THE_HOST[1] in run(lambda t: (t.x * moved).cpu().cuda(), "cuda")[1]
    assert calls(run(lambda t: t.x * moved, "cuda")[0], "replayed") == len(SIZES) - 2


def test_every_remedy_is_applied():
    places, given = {"no_rule": 0, "graph_break": 1}, set()
    for folder in ("pad", "fuse"):
        for path in (ROOT / "fused_ops/replay" / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in places:
                    given.update(remedy.value for remedy in node.args[places[node.func.attr] :])
    assert len(given) > 20
    assert given <= {*REMEDIES, *ON_THE_HOST}
