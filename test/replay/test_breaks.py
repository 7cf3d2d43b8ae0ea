"""A graph break leaves the result right, names its line, and has a remedy that works."""

import argparse
import contextlib
import inspect
import math
import random
import re
import textwrap
import types
import warnings

import pytest
import torch
from expecttest import assert_expected_inline
from fallbacks import expect_fallback
from replay_samples import (
    WIDTH,
    Around,
    Paper,
    assert_alike,
    assert_trains_alike,
    batches,
    calls,
    copies,
    no_warnings,
    replayed_parts,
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


def late_row(x):
    with contextlib.suppress(IndexError):
        return x[100]


def replace(tensor, values):
    tensor.data = values


def one_hot(classes, count=-1):
    return functional.one_hot(classes, count).sum(1, keepdim=True)


# By remedy: a function of `s`, the surroundings, and `b`, the batch; then the same with the remedy
# applied.
REMEDIES = {
    "return the tensor, and read it outside": (
        lambda s, b: s.linear(b.x).sum().item(),
        lambda s, b: s.linear(b.x).sum(),
    ),
    "decide with `torch.where`": (
        lambda s, b: b.x if int(b.edge_index.max()) > 40 else -b.x,
        lambda s, b: torch.where(b.edge_index.max() > 40, b.x, -b.x),
    ),
    "work with `x.size(0)`": (
        lambda s, b: b.x / int(b.num_nodes),
        lambda s, b: b.x / b.x.size(0),
    ),
    "or with tensors": (
        lambda s, b: b.x * math.log(b.num_nodes),
        lambda s, b: b.x * torch.ones_like(b.x[:, 0]).sum().log(),
    ),
    "test for that with `if`": (
        lambda s, b: late_row(b.x),
        lambda s, b: b.x[100] if b.num_nodes > 100 else b.x[0] * 1,
    ),
    "pick those entries outside the call": (
        lambda s, b: b.x[b.x[:, 0].sin() > 0],
        lambda s, b: (b.x, b.x[:, 0].sin() > 0),
    ),
    "use `torch.where`": (
        lambda s, b: b.x[b.kind.any()].sum(),
        lambda s, b: torch.where(b.kind.any(), b.x, 0).sum(),
    ),
    "use a sum, a mean, a max or a pool": (
        lambda s, b: b.x.flip(0).sum(0),
        lambda s, b: b.x.sum(0),
    ),
    "pass num_classes": (
        lambda s, b: one_hot(b.kind),
        lambda s, b: one_hot(b.kind, 2),
    ),
    "write it with torch's functions": (
        lambda s, b: Doubled.apply(s.linear(b.x)),
        lambda s, b: 2 * (h := s.linear(b.x)) - h.detach(),
    ),
    "use that outside the call, and pass the result": (
        lambda s, b: b.x * (s.draws.random() < 2),
        lambda s, b, keeps=True: b.x * keeps,
    ),
    "do that outside the captured call": (
        lambda s, b: s.log.append(1) or b.x * 2,
        lambda s, b: b.x * 2,
    ),
    "write to a clone": (
        lambda s, b: b.kind.mul_(1) + 1,
        lambda s, b: b.kind.clone().mul_(1) + 1,
    ),
    "make that a plain tensor": (
        lambda s, b: b.x * b.weights[0],
        lambda s, b: b.x * b.weight_tensor[0],
    ),
    "hold it in a tensor, and write that in place": (
        lambda s, b: b.x * s.calls,
        lambda s, b: b.x * s.calls_tensor,
    ),
    "use `copy_`": (
        lambda s, b: replace(s.mean, b.x.mean(0)),
        lambda s, b: s.mean.copy_(b.x.mean(0)),
    ),
    "detach that tensor": (
        lambda s, b: (s.linear(b.x).sum().backward(), s.linear(b.x))[1],
        lambda s, b: (s.linear(b.x).sum().backward(), s.linear(b.x).detach())[1],
    ),
    "pass it as an argument": (
        lambda s, b: b.x * torch.nn.Parameter(b.x[0].detach()).detach(),
        lambda s, b: b.x * b.x[0],
    ),
}


def run_calls(function, device, wrap=fused_ops.capture):
    """Calls the function on 15 batches. Returns it as wrapped, with all that the calls gave."""
    torch.manual_seed(0)
    tensor = lambda *shape: torch.zeros(shape, dtype=torch.float64, device=device)  # noqa: E731
    surroundings = argparse.Namespace(
        linear=nn.Linear(WIDTH, WIDTH).to(device, torch.float64),
        draws=random.Random(0),
        log=[],
        mean=tensor(WIDTH),
        calls_tensor=tensor(),
    )
    wrapped, found = wrap(types.MethodType(function, surroundings)), []
    for at, batch in enumerate(batches(device, range(30, 60, 2))):
        surroundings.calls, batch.weights = at, [float(at)]
        surroundings.calls_tensor.fill_(at)
        batch.weight_tensor = tensor(1) + at
        result = wrapped(batch)
        found.append(copies(result))
    return wrapped, (found, surroundings.log, surroundings.mean, state_of(surroundings.linear))


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("remedy", REMEDIES)
@expect_fallback()
def test_a_call_that_gains_nothing_is_right_and_gives_one_warning(remedy, device):
    function = REMEDIES[remedy][0]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        captured, actual = run_calls(function, device)
    assert_alike(actual, run_calls(function, device, lambda plain: plain)[1])
    (warning,) = (each for each in caught if "fused_ops" in str(each.message))
    assert remedy in str(warning.message)
    helpers = (each.__code__.co_firstlineno + 1 for each in (replace, one_hot))
    lines = function.__code__.co_firstlineno, late_row.__code__.co_firstlineno + 2, *helpers
    assert (warning.filename, warning.lineno) in [(__file__, line) for line in lines]
    (row,) = (each for each in fused_ops.explain(captured) if each.reason.startswith(__file__))
    assert row.path == "eager"
    assert row.reason in str(warning.message)


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("remedy", REMEDIES)
def test_the_remedy_works(remedy, device):
    function = REMEDIES[remedy][1]
    with no_warnings():
        captured, actual = run_calls(function, device)
    assert_alike(actual, run_calls(function, device, lambda plain: plain)[1])
    assert calls(captured, "replayed") >= 12


@pytest.mark.usefixtures("replaying")
@expect_fallback()
def test_the_text_of_the_warning(device):
    @fused_ops.capture
    def labelled(batch):
        return batch.x.square().sum().item()

    line = inspect.currentframe().f_lineno - 2
    with pytest.warns(UserWarning, match="runs this call eagerly") as caught:
        [labelled(batch) for batch in batches(device)]
    text = str(caught[0].message).replace(f"{__file__}:{line}", "FILE:LINE")
    assert_expected_inline(
        textwrap.fill(text, 90),
        """\
fused_ops.capture runs this call eagerly. FILE:LINE: `item` waits for a result; return the
tensor, and read it outside.""",
    )


def step_with(change, wrap, device):
    """Trains with a step that has one obstacle, or with None. Returns the step and the weights."""
    torch.manual_seed(0)
    model = Paper().to(device, torch.float64)
    kind = optim.RMSprop if change == "use torch's Adam, AdamW or SGD" else optim.Adam
    betas = {"betas": (torch.tensor(0.9), torch.tensor(0.99))} if change == "use floats" else {}
    optimizer = kind(model.parameters(), 2**-7, eps=1e-3, foreach=False, **betas)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 100)
    if change == "a parameter has a hook; remove the hook":
        model.readouts[0].weight.register_hook(torch.neg)
    if change == "has a step hook; remove the hook":
        optimizer.register_step_post_hook(lambda *_: None)
    kept = optimizer.step

    @wrap
    def step(batch):
        optimizer.zero_grad()
        functional.cross_entropy(model(batch), batch.y).backward()
        if change == "step the scheduler last":
            scheduler.step(), optimizer.step()
        elif change == "call `optimizer.step()`":
            kept()
        else:
            optimizer.step(), scheduler.step()

    optimizer.step()  # or the scheduler would warn of the order
    for batch in batches(device, range(30, 42)):
        step(batch)
    return step, state_of(model)


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize(
    "remedy",
    [
        None,  # which is any of the others, applied
        "use torch's Adam, AdamW or SGD",
        "use floats",
        "a parameter has a hook; remove the hook",
        "has a step hook; remove the hook",
        "step the scheduler last",
        "call `optimizer.step()`",
    ],
)
def test_a_step_that_breaks_at_its_update_still_replays_its_model(remedy, device):
    with no_warnings(), expect_fallback(remedy is not None):
        step, actual = step_with(remedy, fused_ops.capture, device)
    assert_alike(actual, step_with(remedy, lambda plain: plain, device)[1], 1e-6)
    if remedy is None:
        assert replayed_parts(step) == {"step": ["forward", "backward", "update"]}
    else:
        assert replayed_parts(step)["step > Paper"] == ["forward", "backward"]
        assert any(remedy in row.reason for row in fused_ops.explain(step) if row.name == "step")


@pytest.mark.usefixtures("replaying")
def test_one_row_in_training_is_still_an_error(device):
    ours, _ = twins(Around(lambda self, b: self.norm(b.x), norm=nn.BatchNorm1d(WIDTH)), device)
    for batch in batches(device):
        ours(batch)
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


@pytest.mark.slow
@pytest.mark.parametrize("name", BAD_INDICES)
def test_an_index_that_points_into_the_padding_is_an_error(name, device):
    """In a process of its own, since on a GPU the error is an assertion that ends CUDA."""
    script = f"""
from replay_samples import *
with replaying_on({device!r}):
    model, _ = twins(Around({BAD_INDICES[name]}, layer=GINConv(nn.Identity())), {device!r})
    *good, bad = batches({device!r})
    for batch in good:
        model(batch)
    print(calls(model, "replayed"), flush=True)
    bad[{name!r}][..., -1] = bad.num_nodes
    model(bad).sum().item()
"""
    done = run_python(script, check=False, cwd=ROOT / "test")
    assert done.stdout.startswith("4\n")
    error = (
        "device-side assert"
        if device == "cuda"
        else "Error: .*(out of|valid range|indices|must be in)"
    )
    assert re.search(error, done.stderr)


@pytest.mark.cuda
@expect_fallback()
def test_a_failed_recording_changes_nothing():
    def train(wrap):
        torch.manual_seed(0)
        model = Paper().to("cuda", torch.float64)
        optimizer = optim.Adam(model.parameters(), eps=1e-3)

        @wrap
        def step(batch):
            optimizer.zero_grad()
            scores = model(batch)
            labels = batch.y.index_fill(0, batch.y[:1], batch.y[1])  # waits for the device
            functional.cross_entropy(scores, labels).backward()
            optimizer.step()

        for batch in data:
            step(batch)
        return step, state_of(model)

    data = batches("cuda")
    step, actual = train(fused_ops.capture)
    assert_alike(actual, train(lambda plain: plain)[1], 1e-6)
    assert any(
        "`index_fill` could not be recorded" in row.reason for row in fused_ops.explain(step)
    )
    assert "step > Paper" in replayed_parts(step)
    ours, stock = twins(Paper(), "cuda")
    assert_trains_alike(ours, stock, data)
    assert calls(ours, "replayed") == 5
    torch.cuda.empty_cache()


@pytest.mark.cuda
@expect_fallback()
def test_a_batch_on_the_host():
    model = Paper().to("cuda", torch.float64)
    step = fused_ops.capture(lambda batch: model(batch.to("cuda")))
    with no_warnings():
        for batch in batches("cpu") + batches("cpu"):
            assert_alike(step(batch), model(batch))
            assert batch.x.is_cuda
        assert_trains_alike(*twins(Paper(), "cpu"), batches("cpu"))
    assert any(row.path == "replayed" for row in fused_ops.explain(step))


def test_on_a_cpu_nothing_is_replayed():
    ours, stock = twins(Paper(), "cpu")
    with no_warnings():
        assert_trains_alike(ours, stock, batches("cpu"))
    *layers, row = fused_ops.explain(ours, batches("cpu")[0])
    assert {row.path for row in layers} == {"fused aggregation"}
    assert (row.path, row.reason, row.calls) == ("eager", "nothing is replayed on the CPU", 7)
