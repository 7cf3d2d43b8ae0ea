"""What cannot be replayed runs eagerly and is right, and bad input is still an error."""

import inspect
import math
import random
import re
import textwrap
import warnings

import pytest
import torch
import torch_geometric.nn as pyg
from expecttest import assert_expected_inline
from replay_samples import (
    WIDTH,
    Around,
    Paper,
    assert_alike,
    assert_trains_alike,
    batches,
    calls,
    no_warnings,
    state_of,
    twins,
)
from samples import ROOT, run_python
from torch import nn, optim
from torch.nn import functional

import fused_ops


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def counting(self, h, b):
    self.count = getattr(self, "count", 0) + 1
    return h if self.count < 6 else -h


def rewriting(self, h, b):
    b.extra = h
    return h


def writing(self, h, b):
    return h + b.kind.mul_(1)[:, None]


OBSTACLES = {
    "mixes rows whose number varies": lambda self, h, b: h.roll(1, 0),
    "`flip` mixes rows": lambda self, h, b: h.flip(1, 0),
    "`embedding` counts from": lambda self, h, b: functional.embedding(b.kind, h, padding_idx=-1),
    "`cummax` has no rule": lambda self, h, b: h.cummax(0).values,
    "`repeat` mixes rows": lambda self, h, b: h[b.edge_index[0]] + self.linear(b.half).repeat(2, 1),
    "`Around.draws` keeps changing": lambda self, h, b: h * (self.draws.random() < 2),
    "waits to learn how many": lambda self, h, b: h[b.kind == 1],
    "`item` waits for a result": lambda self, h, b: h / h.sum().item(),
    "`bool` waits for a result": lambda self, h, b: h if h.sum() > 0 else -h,
    "`tolist` takes a tensor out": lambda self, h, b: h * len(b.y.tolist()),
    "becomes a plain number": lambda self, h, b: h * (len(h) > 40),
    "differs from one call to the next": lambda self, h, b: h * math.log(b.num_nodes),
    "`mul` differs": lambda self, h, b: h * (1.0 / h.size(0)),
    "reads a number that differs": lambda self, h, b: h * int(b.edge_index.max()),
    "is not that of any argument": lambda self, h, b: torch.cat([h, h]),
    "counts from the end": lambda self, h, b: h[-2:],
    "custom autograd Function": lambda self, h, b: Doubled.apply(h),
    "random numbers on the host": lambda self, h, b: h * (random.random() < 2),
    "`Around.count` keeps changing": counting,
    "changes its arguments": rewriting,
    "writes to an argument": writing,
    "the batch's `name` keeps changing": lambda self, h, b: h * isinstance(b.name, str),
    "how many entries": lambda self, h, b: self.gcn(h, b.edge_index),
}


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("cause", OBSTACLES)
def test_anything_else_is_right_with_one_warning(cause, device):
    def forward(self, batch):
        return OBSTACLES[cause](self, self.linear(batch.x), batch)

    parts = {"linear": nn.Linear(WIDTH, WIDTH), "gcn": pyg.GCNConv(WIDTH, 2)}
    ours, stock = twins(Around(forward, **parts, draws=random.Random(0)), device)
    data = batches(device, range(30, 60, 2))
    for at, batch in enumerate(data):
        batch.name, batch.half = "x" * at, batch.edge_attr[::2]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_trains_alike(ours, stock, data)
    (warning,) = (it for it in caught if "fused_ops" in str(it.message))
    assert cause in str(warning.message)
    assert calls(ours, "replayed") == 0
    (row,) = (
        it for it in fused_ops.explain(ours, data[0]) if it.reason.startswith(warning.filename)
    )
    assert row.path == "eager"
    assert row.reason in str(warning.message)


@pytest.mark.usefixtures("replaying")
def test_the_warning_gives_the_line_and_the_remedy(device):
    @fused_ops.capture
    def labelled_sum(batch):
        return batch.x[batch.kind == 1].sum()

    line = inspect.currentframe().f_lineno - 2
    with pytest.warns(UserWarning, match="runs this call eagerly") as caught:
        [labelled_sum(it) for it in batches(device)]
    assert [(it.filename, it.lineno) for it in caught] == [(__file__, line)]
    (row,) = fused_ops.explain(labelled_sum)
    assert (row.name, row.path, row.calls) == ("labelled_sum", "eager", 7)
    text = str(caught[0].message).replace(f"{__file__}:{line}", "FILE:LINE")
    assert_expected_inline(
        textwrap.fill(text, 90),
        """\
fused_ops.capture runs this call eagerly. FILE:LINE: `getitem` waits to learn how many
entries it picks; use `torch.where(mask, a, b)`, or capture the model alone.""",
    )


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize(
    "cause", ["RMSprop", "is given an argument", "has a hook", "keeps changing"]
)
def test_steps_that_run_eagerly(cause, device):
    def train(wrap):
        torch.manual_seed(0)
        model, losses = Paper().to(device, torch.float64), []
        optimizer = (optim.RMSprop if cause == "RMSprop" else optim.Adam)(
            model.parameters(), eps=1e-3
        )
        if cause == "has a hook":
            model.readouts[0].weight.register_hook(torch.neg)

        @wrap
        def step(batch):
            optimizer.zero_grad()
            (loss := functional.cross_entropy(model(batch), batch.y)).backward()
            optimizer.step(*[lambda: loss] * (cause == "is given an argument"))
            if cause == "keeps changing":
                losses.append(loss.detach())

        [step(it) for it in data]
        return state_of(model), losses

    data = batches(device, range(30, 42))
    with pytest.warns(UserWarning, match=cause):
        actual = train(fused_ops.capture)
    assert_alike(actual, train(lambda it: it), 1e-6)


@pytest.mark.usefixtures("replaying")
def test_one_row_in_training_is_still_an_error(device):
    ours, _ = twins(Around(lambda self, b: self.norm(b.x), norm=nn.BatchNorm1d(WIDTH)), device)
    [ours(it) for it in batches(device)]
    one = batches(device)[0]
    one.x = one.x[:1]
    with pytest.raises(ValueError, match="more than 1 value"):
        ours(one)
    assert calls(ours, "replayed") == 5


BAD_INDICES = {
    "edge_index": "lambda self, b: self.layer(b.x, b.edge_index)",
    "kind": "lambda self, b: b.x[b.kind]",
    "batch": "lambda self, b: global_add_pool(b.x, b.batch, b.num_graphs)",
}


@pytest.mark.parametrize("name", BAD_INDICES)
def test_an_index_that_points_into_the_padding_is_an_error(name, device):
    """In a process of its own, since on a GPU the error is an assertion that ends CUDA."""
    script = f"""
from replay_samples import *
with replaying_on({device!r}):
    model, _ = twins(Around({BAD_INDICES[name]}, layer=GINConv(nn.Identity())), {device!r})
    *good, bad = batches({device!r})
    [model(it) for it in good]
    print(calls(model, "replayed"), flush=True)
    bad[{name!r}][..., -1] = bad.num_nodes
    model(bad).sum().item()
"""
    done = run_python(script, check=False, cwd=ROOT / "test")
    assert done.stdout.startswith("4\n")
    error = "device-side assert" if device == "cuda" else "Error: .*(out of|valid range|indices)"
    assert re.search(error, done.stderr)


@pytest.mark.cuda
def test_a_failed_recording_changes_nothing():
    def train(wrap):
        torch.manual_seed(0)
        model = Paper(dropout=0.5).to("cuda", torch.float64)
        optimizer = optim.Adam(model.parameters(), eps=1e-3)

        @wrap
        def step(batch):
            optimizer.zero_grad()
            scores = model(batch)
            twice = batch.y.repeat_interleave(torch.full_like(batch.y, 2))  # waits for the device
            functional.cross_entropy(scores, twice[::2]).backward()
            optimizer.step()

        [step(it) for it in data]
        return state_of(model), torch.rand(3, device="cuda")

    data = batches("cuda")
    with pytest.warns(UserWarning, match="`repeat_interleave` could not be recorded"):
        actual = train(fused_ops.capture)
    assert_alike(actual, train(lambda it: it), 1e-6)
    ours, stock = twins(Paper(), "cuda")
    assert_trains_alike(ours, stock, data)
    assert calls(ours, "replayed") == 5
    torch.cuda.empty_cache()


@pytest.mark.cuda
def test_a_batch_on_the_host():
    model = Paper().to("cuda", torch.float64)
    step = fused_ops.capture(lambda batch: model(batch.to("cuda")))
    with pytest.warns(UserWarning, match="move or edit the batch before the call"):
        assert all(step(it).is_cuda for it in batches("cpu"))
    with no_warnings():
        assert_trains_alike(*twins(Paper(), "cpu"), batches("cpu"))
        [step(it) for it in batches("cuda")]
    assert calls(step, "replayed") == 5


def test_on_a_cpu_nothing_is_replayed():
    ours, stock = twins(Paper(), "cpu")
    with no_warnings():
        assert_trains_alike(ours, stock, batches("cpu"))
    *layers, row = fused_ops.explain(ours, batches("cpu")[0])
    assert {it.path for it in layers} == {"fused aggregation"}
    assert (row.path, row.reason, row.calls) == ("eager", "nothing is replayed on the CPU", 7)
