"""Pins the behaviour of torch's private interfaces, as fused_ops._torch relies on it."""

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from fused_ops import _torch


def observed(probe):
    """`probe(x)` in each way of running a function."""
    seen, x = {}, torch.ones(2, requires_grad=True)

    def note(name):
        def function(x):
            seen[name] = bool(probe(x))
            return x.sum()

        return function

    note("eager")(x)
    torch.func.grad(note("grad"))(x)
    torch.vmap(note("vmap"))(x)
    make_fx(note("traced"), tracing_mode="fake")(x)
    selective = lambda: create_selective_checkpoint_contexts([])  # noqa: E731
    checkpoint(note("selective"), x, use_reentrant=False, context_fn=selective)
    with forward_ad.dual_level():
        note("dual")(forward_ad.make_dual(x, x.detach()))
    with torch.no_grad():
        note("no_grad")(x)
    return {name for name, value in seen.items() if value}


def test_ways_of_running():
    assert observed(lambda _: _torch.runs_plainly()) == {"eager", "dual", "no_grad"}
    assert observed(lambda _: _torch.transforms_active()) == {"grad", "vmap"}
    assert observed(lambda _: _torch.may_carry_tangent(None)) == {"grad", "vmap", "dual"}
    assert observed(lambda x: _torch.has_tangent([x, None, 1])) == {"grad", "vmap", "dual"}
    assert observed(lambda _: _torch.nothing_intercepts()) == {"eager", "no_grad"}
    recorded = observed(lambda x: _torch.records_gradient([None, x]))
    assert {"eager", "grad"} <= recorded
    assert "no_grad" not in recorded


def test_modes_and_tracers_intercept():
    for mode in (torch.device("cpu"), FlopCounterMode(display=False)):
        with mode:
            assert not _torch.nothing_intercepts()
    with torch.inference_mode(), torch.autocast("cpu"), torch.autograd.profiler.profile():
        assert _torch.nothing_intercepts()


def test_only_dense_cuda_memory_is_plain(device):
    x = torch.ones(2, 2, device=device)
    with torch.inference_mode():
        plain = [x, x.t(), nn.Parameter(x), x.clone()]
    assert [_torch.is_plain_cuda(it) for it in plain] == [device == "cuda"] * 4
    assert (_torch.is_cuda(x), _torch.is_cuda((x, x))) == (device == "cuda", False)
    subclass = x.as_subclass(type("Subclass", (torch.Tensor,), {}))
    others = [None, x.to("meta"), x.to_sparse(), x._neg_view(), subclass]
    assert not any(map(_torch.is_plain_cuda, others))


def test_below_autograd_records_nothing():
    x = torch.ones(2, requires_grad=True)
    assert not _torch.below_autograd(torch.ops.aten.sin.default, None, [x]).requires_grad


def test_version_follows_writes_through_views():
    x = torch.ones(2, 2)
    before = _torch.version(x)
    x[0].zero_()
    assert _torch.version(x) > before
    with torch.inference_mode():
        assert _torch.version(torch.ones(1)) is None


def test_every_kind_of_hook_is_seen():
    """Including any that a new torch adds, since they are found by name."""
    module, shared = nn.ReLU(), nn.modules.module
    own = [
        name for name in dir(module) if name.startswith("register_") and "state_dict" not in name
    ]
    adders = [getattr(module, name) for name in own if name.endswith("hook")]
    names = [name for name in dir(shared) if name.startswith("register_module_")]
    adders += [getattr(shared, name) for name in names if "registration" not in name]
    assert len(adders) >= 10
    for add in adders:
        module._is_full_backward_hook = shared._global_is_full_backward_hook = None
        with add(lambda *_: None):
            assert _torch.has_hooks(module), add
        assert not _torch.has_hooks(module)
    shared._global_is_full_backward_hook = None


def test_class_of_sees_through_export():
    seen = []

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = self.second = nn.ReLU()  # sharing makes export use stand-ins

        def forward(self, x):
            seen.append((type(self.first) is nn.ReLU, _torch.class_of(self.first)))
            assert _torch.is_ordinary(x)
            return self.second(x)

    torch.export.export(Model(), (torch.ones(2),), strict=False)
    assert seen == [(False, nn.ReLU)]


def test_children_keeps_repeats():
    relu = nn.ReLU()
    assert _torch.children(nn.Sequential(relu, relu)) == [relu, relu]


def test_current_stream(device):
    stream = _torch.current_stream(torch.ones(1, device=device))
    assert stream == ((0, torch.cuda.current_stream().cuda_stream) if device == "cuda" else None)
