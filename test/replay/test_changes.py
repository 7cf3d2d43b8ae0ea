"""A replay is never stale."""

import argparse
import copy
import functools
import math
import operator

import pytest
import torch
import torch_geometric.nn as pyg
from fallbacks import expect_fallback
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
from torch import nn, optim
from torch.nn import functional

import fused_ops


class Scaled(Paper):
    def __init__(self):
        super().__init__()
        self.scale, self.options, self.factors = 1.0, argparse.Namespace(shift=0.0), [1.0]

    def forward(self, batch):
        return super().forward(batch) * self.scale * self.factors[0] + self.options.shift


def new_storage(model):
    weight = model.readouts[0].weight
    weight.data = weight.data * 2


CHANGES = {
    "one part's mode": lambda model: model.layers[0].nn[1].eval(),
    "an attribute": lambda model: setattr(model, "scale", 3.0),
    "a part's attribute": lambda model: setattr(model.layers[1].nn[1], "momentum", 0.5),
    "a setting": lambda model: setattr(model.options, "shift", 2.0),
    "a list": lambda model: model.factors.insert(0, 5.0),
    "a part": lambda model: model.layers[0].nn.__setitem__(2, nn.Tanh()),
    "a parameter": lambda model: setattr(
        model.readouts[0], "bias", nn.Parameter(model.readouts[1].bias + 1)
    ),
    "storage": new_storage,
    "a frozen layer": lambda model: model.layers[0].requires_grad_(False),
    "values": lambda model: model.load_state_dict(
        {k: v * 2 for k, v in model.state_dict().items()}
    ),
}


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_is_recorded_again(name, device):
    ours, stock = twins(Scaled(), device)
    with no_warnings():
        assert_trains_alike(ours, stock, batches(device)[:4])
        CHANGES[name](ours), CHANGES[name](stock)
        assert_trains_alike(ours, stock, batches(device)[:4])
    assert calls(ours, "replayed") == (6 if name == "values" else 5)


@pytest.mark.usefixtures("replaying")
@expect_fallback()
def test_a_hook_is_called_every_time_until_it_is_removed(device):
    ours, stock = twins(Paper(), device)
    assert_trains_alike(ours, stock, batches(device)[:3])
    seen = []
    handle = ours.layers[0].register_forward_hook(lambda *_: seen.append(1))
    assert_trains_alike(ours, stock, batches(device))
    handle.remove()
    assert_trains_alike(ours, stock, batches(device)[:1])
    assert (len(seen), calls(ours, "replayed")) == (7, 2)


@pytest.mark.usefixtures("replaying")
def test_grad_mode_and_autocast(device):
    ours, _ = twins(Paper(), device, torch.float32)
    for batch in batches(device, dtype=torch.float32)[:4]:
        assert ours(batch).requires_grad
        with torch.no_grad():
            assert not ours(batch).requires_grad
        with torch.autocast(device, torch.bfloat16):
            assert ours(batch).dtype is torch.bfloat16
    assert calls(ours, "replayed") == 6


weight_of_loss = 1.0


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("change", ["betas", "checkpoint", "new fold", "global", "group"])
def test_a_changed_step_is_recorded_again(change, device, monkeypatch):
    def train(wrap):
        torch.manual_seed(0)
        monkeypatch.setitem(globals(), "weight_of_loss", 1.0)
        model = Paper().to(device, torch.float64)
        optimizer = optim.Adam(model.layers.parameters(), 2**-7, eps=1e-3)

        @wrap
        def step(batch):
            model.zero_grad()
            (weight_of_loss * functional.cross_entropy(model(batch), batch.y)).backward()
            optimizer.step()

        for at, batch in enumerate(data):
            step(batch)
            if at == 1:
                saved = copy.deepcopy(optimizer.state_dict())
            elif at == 4 and change == "betas":
                optimizer.param_groups[0]["betas"] = 0.5, 0.9
            elif at == 4 and change == "checkpoint":
                optimizer.load_state_dict(saved)
            elif at == 4 and change == "global":
                globals()["weight_of_loss"] = 9.0
            elif at == 4 and change == "group":
                optimizer.add_param_group({"params": model.readouts.parameters()})
            elif at == 4:
                model = Paper().to(device, torch.float64)
                optimizer = optim.Adam(model.parameters(), 2**-7, eps=1e-3)
        return step, state_of(model)

    data = batches(device, range(30, 40))
    with no_warnings():
        (step, actual), (_, expected) = train(fused_ops.capture), train(lambda model: model)
    assert_alike(actual, expected, 1e-6)
    assert calls(step, "replayed") >= 4


@pytest.mark.usefixtures("replaying")
def test_a_branch_on_a_size_is_followed(device):
    def forward(self, b):
        return self.linear(b.x) * (2 if b.x.size(0) > 45 else 3 if b.num_nodes % 2 else 4)

    ours, stock = twins(Around(forward, linear=nn.Linear(WIDTH, 2)), device)
    assert_trains_alike(ours, stock, batches(device, (30, 32, 34, 50, 52, 54, 31, 33, 35, 36)))
    assert calls(ours, "replayed") == 6


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize(
    "function",
    [
        *(operator.pos, operator.invert, round, math.ceil, math.floor, math.trunc),
        *(lambda n: n << 1, lambda n: n ^ 1, lambda n: pow(n, 2, 9973)),
    ],
)
def test_a_branch_follows_each_operation_of_an_int(function, device):
    least = abs(function(64))
    scaled = fused_ops.capture(lambda x: x * (2 if abs(function(x.size(0))) >= least else 3))
    for rows in (30, 34, 38, 90):
        assert_alike(scaled(x := torch.randn(rows, device=device)), x * (2 if rows == 90 else 3))
    assert calls(scaled, "replayed") == 1


@pytest.mark.usefixtures("replaying")
def test_parameters_may_be_returned_without_gradients(device):
    def forward(self, b):
        return self.linear(b.x), self.linear.weight, self.linear.bias

    ours, stock = twins(Around(forward, linear=nn.Linear(WIDTH, 2)), device)
    with torch.no_grad():
        for batch in batches(device):
            assert_alike(ours(batch), stock(batch))
    assert calls(ours, "replayed") == 5


@pytest.mark.usefixtures("replaying")
def test_an_argument_that_was_reached_in_two_ways(device):
    first, second = batches(device, (30, 30))
    twice = fused_ops.capture(lambda a, b: a.x - 2 * b.x)
    also_named = fused_ops.capture(lambda a: a.x - 2 * first.x)
    for _ in range(3):
        assert_alike([twice(first, first), also_named(first)], [-first.x] * 2)
    assert_alike([twice(second, first), also_named(second)], [second.x - 2 * first.x] * 2)
    assert calls(twice, "replayed") == calls(also_named, "replayed") == 1


@pytest.mark.usefixtures("replaying")
def test_a_heterogeneous_model(device):
    kind = "a", "to", "a"
    ours, stock = twins(pyg.to_hetero(pyg.GraphSAGE(WIDTH, 2, 2), (["a"], [kind])), device)
    given = [({"a": batch.x}, {kind: batch.edge_index}) for batch in batches(device)]
    for inputs in given:
        assert_alike(ours(*inputs), stock(*inputs))
    assert calls(ours, "replayed") == 5
    assert_alike(copy.deepcopy(ours)(*given[0]), stock(*given[0]))


def counts_to_four(state, model, optimizer, batch):
    model(batch).sum().backward()
    state.count += 1
    if state.count % 4 == 0:
        optimizer.step(), optimizer.zero_grad()


def sets_the_rate(state, model, optimizer, batch):
    optimizer.param_groups[0]["lr"] = state.rate
    optimizer.zero_grad(), model(batch).sum().backward(), optimizer.step()


def keeps_a_total(state, model, optimizer, batch):
    state.total = state.total + model(batch).sum().detach()


def leaves_eval_mode(state, model, optimizer, batch):
    model.eval()(batch)


def clears_gradients(state, model, optimizer, batch):
    optimizer.zero_grad()
    return model(batch).sum()


def reads_a_data_object(state, model, optimizer, batch):
    return model(state.data).sum()


@pytest.mark.usefixtures("replaying")
@pytest.mark.filterwarnings("ignore:fused_ops")
@pytest.mark.parametrize(
    "step",
    [
        counts_to_four,
        sets_the_rate,
        keeps_a_total,
        leaves_eval_mode,
        clears_gradients,
        reads_a_data_object,
    ],
)
def test_python_that_matters_is_not_skipped(step, device):
    def train(wrap):
        torch.manual_seed(0)
        model, seen = Paper().to(device, torch.float64), []
        optimizer = optim.SGD(model.parameters(), 2**-12)
        state = argparse.Namespace(count=0, data=data[0].clone())
        call = wrap(functools.partial(step, state, model, optimizer))
        for at, batch in enumerate(data):
            state.rate, state.total = 2.0 ** -(12 + at // 4 % 2), 0
            if at == 6:
                state.data.x = -state.data.x
            model.train()
            if (loss := call(batch)) is not None:
                loss.backward()
            seen.append((loss, state.total, model.training))
        return seen, state_of(model)

    data = batches(device, range(30, 44))
    with expect_fallback(step not in (sets_the_rate, reads_a_data_object)):
        assert_alike(train(fused_ops.capture), train(lambda plain: plain), 1e-7)
