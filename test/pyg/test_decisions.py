"""A patched layer repeats a decision only while all that it depended on stays as it was."""

import copy
import gc
import sys
import weakref

import pytest
import torch
import torch_geometric.nn as pyg
from fallbacks import expect_fallback
from patch_samples import (
    AGGREGATION,
    LAYER,
    STOCK,
    E,
    F,
    N,
    check,
    doubled,
    mlp,
    operands,
    trained_norm,
)
from samples import operator_calls, random_edges
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

from fused_ops import Graph, explain, patch
from fused_ops._torch import nn_modules
from fused_ops.pyg import gin, network


class Base(pyg.MessagePassing):
    def forward(self, x, edge_index, w, e):
        return self.propagate(edge_index, x=x, w=w, e=e)


def layer_with(message, **options):
    message.__name__ = "message"  # by which PyG files its signature
    return type("Layer", (Base,), {"message": message})(**options)


def functions_run(call):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


def optional_weight(self, x_j, w, e):
    out = x_j if e is None else x_j + e
    if w is not None:
        out = w.view(-1, 1) * out
    return out


FORMULAS = [
    ("x_j", lambda self, x_j: x_j),
    ("w * x_j", lambda self, x_j, w: torch.mul(x_j, w.unsqueeze(-1))),
    ("x_j + e", lambda self, x_j, w, e: e + x_j),
    ("relu(x_j + e)", lambda self, x_j, e: torch.nn.functional.relu(x_j + e)),
    ("w * (x_j + e)", optional_weight),
    ("w * relu(x_j + e)", lambda self, x_j, w, e: w.reshape(-1, 1) * functional.relu(x_j + e)),
]


@pytest.mark.parametrize(("formula", "message"), FORMULAS)
@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_a_formula_is_read_once(device, formula, message, aggr):
    stock = layer_with(message, aggr=aggr)
    ours = patch(copy.deepcopy(stock))
    for edges in (1, E, F, 0):
        inputs = operands(device, edges=edges)
        for graph in (None, Graph(inputs[1], N)):
            check(stock, AGGREGATION, *inputs, patched=ours, graph=graph, tolerance=1e-9)
        assert message.__code__ not in functions_run(lambda: ours(*inputs))  # noqa: B023
    assert explain(ours, *inputs)[0].message == f"{aggr}({formula})"


def test_a_formula_follows_its_arguments(device):
    stock, (x, edges, w, e) = layer_with(optional_weight), operands(device)
    ours = patch(copy.deepcopy(stock))
    for arguments in ((w, e), (None, e), (w, None), (w[:, None], e), (w.float(), e), (None, None)):
        check(stock, AGGREGATION, x, edges, *arguments, patched=ours)
    check(stock, AGGREGATION, x.float(), edges, w, e, patched=ours)
    check(stock, AGGREGATION, (x, torch.ones(N + 3, 7).to(x)), edges, w, e, patched=ours)
    for arguments in ((w[:1], e), (w, e[:1]), (w, e[:, :1])):  # which broadcast
        check(stock, STOCK, x, edges, *arguments, patched=ours)


SCALE, seen = 2, []
IMPURE = {
    "reads the layer": (AGGREGATION, lambda self, x_j, e: x_j + e if self.training else x_j),
    "reads a global": (AGGREGATION, lambda self, x_j, e: x_j + SCALE * e),
    "leaves something behind": (AGGREGATION, lambda self, x_j: seen.append(1) or x_j),
    "computes its weight": (AGGREGATION, lambda self, x_j, w: (w * w).view(-1, 1) * x_j),
    "takes PyG's index": (AGGREGATION, lambda self, x_j, index: x_j),
    "is of another form": (STOCK, lambda self, x_j, e: x_j * e),
}


@pytest.mark.parametrize("name", IMPURE)
def test_any_other_message_runs_at_each_call(name):
    path, message = IMPURE[name]
    stock, inputs = layer_with(message), operands()
    check(stock, path, *inputs, patched=(ours := patch(copy.deepcopy(stock))))
    with expect_fallback(when=path == STOCK):
        assert functions_run(lambda: ours(*inputs)).count(message.__code__) == 1


def test_update_gets_its_arguments():
    class Residual(Base):
        def update(self, sums, x, e):
            return sums + x * e.sum()

    check(Residual(), AGGREGATION, *operands())


def twice(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


LAYER_CHANGES = {
    "flow": (AGGREGATION, lambda layer, _: setattr(layer, "flow", "target_to_source")),
    "reduction": (
        AGGREGATION,
        lambda layer, _: setattr(layer, "aggr_module", pyg.MeanAggregation()),
    ),
    "hook": (STOCK, lambda layer, _: layer.register_message_forward_hook(doubled)),
    "reduction hook": (STOCK, lambda layer, _: layer.aggr_module.register_forward_hook(doubled)),
    "own message": (STOCK, lambda layer, _: setattr(layer, "message", lambda x_j: -x_j)),
    "own update": (AGGREGATION, lambda layer, _: setattr(layer, "update", torch.neg)),
    "reduce": (STOCK, lambda _, to: to.setattr(pyg.Aggregation, "reduce", DOUBLED_REDUCE)),
}
DOUBLED_REDUCE = twice(pyg.SumAggregation.reduce)


@pytest.mark.parametrize("name", LAYER_CHANGES)
@pytest.mark.parametrize("make", [lambda: pyg.GINConv(mlp()), lambda: pyg.SAGEConv(F, F)])
def test_a_change_to_the_layer_is_seen(monkeypatch, name, make):
    (path, change), stock = LAYER_CHANGES[name], make()
    ours, inputs = patch(copy.deepcopy(stock)), (torch.randn(N, F), random_edges(N, N, E))
    check(stock, AGGREGATION, *inputs, patched=ours)
    for layer in (stock, ours):
        change(layer, monkeypatch)
    check(stock, path, *inputs, patched=ours)


def test_a_change_to_what_a_formula_calls_is_seen(monkeypatch):
    stock, inputs = layer_with(FORMULAS[-1][1]), operands()
    check(stock, AGGREGATION, *inputs, patched=(ours := patch(copy.deepcopy(stock))))
    monkeypatch.setattr(functional, "relu", torch.tanh)
    check(stock, STOCK, *inputs, patched=ours)


@torch.no_grad()
def test_a_whole_layer_is_read_once(device):
    layer = patch(pyg.GINConv(pyg.MLP([4, 6, 3]))).to(device).eval()
    layer(torch.randn(9, 4, device=device), random_edges(9, 9, 30, device))
    inputs = torch.randn(7, 4, device=device), random_edges(7, 7, 11, device)
    with operator_calls() as calls:
        run = functions_run(lambda: layer(*inputs))
    assert calls["gin_layer"] == 1
    assert not {gin._decide.__code__, network.read_mlp.__code__, pyg.MLP.forward.__code__} & {*run}


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


NETWORK_CHANGES = {
    "another weight": (LAYER, lambda net: setattr(net[0], "weight", nn.Parameter(-net[0].weight))),
    "no bias": (LAYER, lambda net: setattr(net[-1], "bias", None)),
    "another part": (AGGREGATION, lambda net: net.__setitem__(3, nn.Tanh())),
    "one more part": (LAYER, lambda net: net.append(nn.ReLU())),
    "training": (AGGREGATION, lambda net: net[2].train()),
    "eps": (LAYER, lambda net: setattr(net[1], "eps", 1.0)),
    "hook": (AGGREGATION, lambda net: net[3].register_forward_hook(doubled)),
    "class": (AGGREGATION, lambda net: setattr(net[0], "__class__", Doubled)),
    "forward": (AGGREGATION, lambda net: setattr(net[3], "forward", torch.tanh)),
    "parametrised": (
        AGGREGATION,
        lambda net: parametrize.register_parametrization(net[0], "weight", nn.Tanh()),
    ),
    "a bias that broadcasts": (
        AGGREGATION,
        lambda net: setattr(net[0].bias, "data", net[0].bias.data[:1]),
    ),
}


@pytest.mark.parametrize("name", NETWORK_CHANGES)
@pytest.mark.parametrize("grad", [False, True])
def test_a_change_to_the_network_is_seen(device, name, grad):
    (path, change), stock = NETWORK_CHANGES[name], pyg.GINConv(nn.Identity())
    stock.nn = mlp(trained_norm(6), nn.Dropout())
    ours = patch(copy.deepcopy(stock.to(device).eval()))
    inputs = torch.randn(9, 4, device=device), random_edges(9, 9, 30, device)
    with torch.set_grad_enabled(grad):
        ours(*inputs)
        for layer in (stock, ours):
            change(layer.nn)
        torch.manual_seed(1)
        with operator_calls() as calls:
            out = ours(*inputs)
    torch.manual_seed(1)
    torch.testing.assert_close(out, stock(*inputs), rtol=1e-4, atol=1e-4)
    assert bool(calls["gin_layer"]) == (path == LAYER and not grad)


def test_a_rate_of_dropout_edited_in_place_is_seen():
    layer = patch(pyg.GINConv(pyg.MLP([4, 6, 3], plain_last=False)))
    inputs = torch.randn(9, 4), random_edges(9, 9, 30)
    assert layer(*inputs).any()
    assert pyg.MLP.forward.__code__ not in functions_run(lambda: layer(*inputs))
    layer.nn.dropout[-1] = 1.0
    assert not layer(*inputs).any()


def test_a_frozen_network_that_is_trained_again_gets_its_gradient():
    layer = patch(pyg.GINConv(mlp())).requires_grad_(False)
    inputs = torch.randn(9, 4), random_edges(9, 9, 30)
    assert not layer(*inputs).requires_grad
    layer.nn[-1].bias.requires_grad_()
    layer(*inputs).sum().backward()
    assert layer.nn[-1].bias.grad.tolist() == [9, 9, 9]


class Owned(nn.ReLU):
    pass


@pytest.mark.parametrize("link", ["none", "hook", "part", "function"])
@torch.no_grad()
def test_a_remembered_network_is_not_kept_alive(link):
    def run():
        layer = patch(pyg.GINConv(pyg.MLP([4, 6, 3], act=Owned() if link == "part" else "relu")))
        if link == "hook":
            layer.nn.act.register_forward_hook(lambda *_: layer and None)
        elif link != "none":
            layer.nn.act.owner = [layer] if link == "part" else lambda: layer
        layer(torch.randn(9, 4), random_edges(9, 9, 30))
        return weakref.ref(layer.nn.lins[0].weight)

    weight = run()
    gc.collect()
    assert weight() is None


def test_a_module_guard_sees_each_kind_of_write():
    module = nn.Sequential(nn.BatchNorm1d(1))
    for name in ("weight", "running_mean", "eps", "unheard_of"):
        guard = nn_modules.ModuleGuard(module)
        assert guard.holds(module)
        assert not guard.holds(copy.copy(module))
        setattr(module[0], name, None)
        assert not guard.holds(module)
