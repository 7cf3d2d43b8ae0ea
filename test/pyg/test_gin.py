"""Patched layers against stock ones: which path runs, and what it gives."""

import copy
import io

import pytest
import torch
import torch_geometric.nn as pyg
from fallbacks import expect_fallback
from hypothesis import given
from hypothesis import strategies as st
from patch_samples import AGGREGATION, LAYER, STOCK, check, doubled, mlp, trained_norm
from samples import edge_lists, operator_calls, random_edges
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import trim_to_layer

from fused_ops import Graph, explain, patch


@pytest.mark.parametrize("gine", [False, True])
@pytest.mark.parametrize("form", ["tensor", "Graph", "EdgeIndex"])
@given(data=st.data())
def test_random_layers_match_stock(device, form, gine, data):
    def either(*options):
        return data.draw(st.sampled_from(options))

    def features(*shape):
        return torch.randn(shape, dtype=torch.float64, device=device).requires_grad_()

    flow = either("source_to_target", "target_to_source")
    options = {"aggr": either("add", "sum", "mean"), "flow": flow, "eps": either(0.0, 0.3)}
    options["train_eps"], edge_dim = either(False, True), either(None, 2)
    layer = (
        pyg.GINEConv(mlp(), edge_dim=edge_dim, **options) if gine else pyg.GINConv(mlp(), **options)
    )
    pairing = either("own", "pair", "sources only") if flow == "source_to_target" else "own"
    leading, num_src = either((), (), (2,)), either(9, 1, 30)
    num_dst = num_src if pairing == "own" else either(9, 4)
    x = features(*leading, num_src, 4)
    if pairing != "own":
        x = x, features(*leading, num_dst, 4) if pairing == "pair" else None
    edges, size = data.draw(edge_lists(num_src, num_dst, device)).long(), (num_src, num_dst)
    keywords = {"size": size} if pairing == "sources only" or either(False, True) else {}
    graph = Graph(edges, size) if form == "Graph" else None
    if form == "EdgeIndex":
        graph = EdgeIndex(edges.contiguous(), sparse_size=size)
        order = either(None, "row", "col")
        graph = graph.sort_by(order)[0] if order else graph
        edges = graph.as_tensor()
    attr = [features(edges.shape[1], edge_dim or 4)] if gine else []
    training = either(True, False)
    path = AGGREGATION if training or gine or device != "cpu" else LAYER
    with torch.set_grad_enabled(training):
        layer = layer.to(device, torch.float64)
        check(layer, path, x, edges, *attr, graph=graph, tolerance=1e-9, **keywords)


@pytest.fixture
def inputs(device):
    return torch.randn(9, 4, device=device, requires_grad=True), random_edges(9, 9, 30, device)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo], ids=str)
@pytest.mark.parametrize("aggr", ["sum", "mean"])
@pytest.mark.parametrize("targets", [9, 5])
def test_the_values_of_a_sparse_adj_t_are_weights(device, inputs, layout, aggr, targets):
    if (device, aggr) == ("cuda", "mean") and targets != 9:
        pytest.skip("PyG cannot do this one")
    adj_t = torch.randn(targets, 9, device=device).relu().to_sparse(layout=layout)
    x = inputs[0] if targets == 9 else (inputs[0], torch.randn(targets, 4, device=device))
    check(pyg.GINConv(mlp(), aggr=aggr).to(device), AGGREGATION, x, adj_t)


def test_a_sparse_adj_t_gets_its_gradient(device, inputs):
    values = torch.randn(9, 9, device=device).relu().requires_grad_()
    layer = patch(pyg.GINConv(nn.Identity()))
    with operator_calls() as calls:
        out = layer.to(device)(inputs[0], values.to_sparse_csr())
    expected = (values * (values > 0)) @ inputs[0] + inputs[0]
    grads = [torch.autograd.grad(result.sin().sum(), values) for result in (out, expected)]
    torch.testing.assert_close(*grads)
    assert calls["aggregate"] == 1


def test_the_size_of_an_edge_index_overrides_size(device, inputs):
    edges = EdgeIndex(random_edges(9, 5, 30, device), sparse_size=(9, 5))
    check(pyg.GINConv(mlp()).to(device), AGGREGATION, (inputs[0], None), edges, size=(9, 7))


def test_trimmed_edges(device, inputs):
    edges = torch.cat([random_edges(6, 3, 10, device), inputs[1]], 1)
    x, edges, _ = trim_to_layer(1, [3, 3, 3], [10, 30], inputs[0].detach(), edges)
    assert not edges.is_contiguous()
    check(pyg.GINConv(mlp()).to(device), AGGREGATION, x, edges)


class Subclass(pyg.GINConv):
    def message(self, x_j):
        return 2 * x_j


def changed(change, **options):
    layer = pyg.GINConv(mlp(), **options)
    change(layer)
    return layer


UNCOVERED = {
    "std": lambda: pyg.GINConv(mlp(), aggr="std"),
    "an aggregation module": lambda: pyg.GINConv(mlp(), aggr=pyg.aggr.SoftmaxAggregation()),
    "message hook": lambda: changed(lambda layer: layer.register_message_forward_hook(doubled)),
    "aggregate hook": lambda: changed(lambda layer: layer.register_aggregate_forward_hook(doubled)),
    "propagate hook": lambda: changed(lambda layer: layer.register_propagate_forward_hook(doubled)),
    "pre-hook": lambda: changed(
        lambda layer: layer.register_message_forward_pre_hook(lambda *_: None)
    ),
    "reduction hook": lambda: changed(
        lambda layer: layer.aggr_module.register_forward_hook(doubled)
    ),
    "own message": lambda: changed(lambda layer: setattr(layer, "message", lambda x_j: -x_j)),
}


@pytest.mark.parametrize("name", UNCOVERED)
@pytest.mark.parametrize("prepared", [False, True])
def test_what_is_not_covered_runs_stock_code(device, inputs, name, prepared):
    graph = Graph(inputs[1], 9) if prepared else None
    check(UNCOVERED[name]().to(device), STOCK, *inputs, graph=graph)


def test_a_subclass_keeps_its_own_message(inputs, device):
    check(Subclass(mlp()).to(device), STOCK, *inputs)


def test_a_model_with_no_layer_gets_a_warning():
    with pytest.warns(UserWarning, match="found no MessagePassing layer in Linear"):
        patch(nn.Linear(1, 1))


def test_an_unusual_self_term_is_added_by_the_stock_code(device, inputs):
    x, edges = inputs
    check(pyg.GINConv(mlp()).to(device), AGGREGATION, (x, x[:, :1]), edges)
    check(
        changed(lambda layer: setattr(layer, "eps", torch.randn(4))).to(device),
        AGGREGATION,
        *inputs,
    )


def test_broadcast_features_and_other_dtypes_run_stock_code(device, inputs):
    x, edges = inputs
    check(pyg.GINEConv(mlp()).to(device), STOCK, x[None], edges, x.new_ones(2, 1, 30, 4))
    check(pyg.GINConv(mlp()).to(device), STOCK, x.detach().long(), edges)


def test_the_path_is_decided_at_each_call(device, inputs):
    stock = pyg.GINConv(mlp()).to(device)
    patched = patch(copy.deepcopy(stock))
    check(stock, AGGREGATION, *inputs, patched=patched)
    mask = torch.randn(30, device=device)
    for layer in (stock, patched):
        set_masks(layer, mask, inputs[1])
    check(stock, STOCK, *inputs, patched=patched)
    for layer in (stock, patched):
        clear_masks(layer)
    check(stock, AGGREGATION, *inputs, patched=patched)


@expect_fallback()
def test_an_explainer_finds_the_same_mask():
    model, x, edges = pyg.GIN(4, 4, 2), torch.randn(9, 4), random_edges(9, 9, 30)
    task = {"mode": "regression", "task_level": "node"}
    masks = []
    for each in (copy.deepcopy(model), patch(model)):
        torch.manual_seed(1)
        explainer = Explainer(each, GNNExplainer(epochs=3), "model", task, edge_mask_type="object")
        masks.append(explainer(x, edges).edge_mask)
    torch.testing.assert_close(*masks, rtol=0, atol=1e-3)
    assert masks[0].std() > 0


@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize("gine", [False, True])
def test_torchscript_gets_stock_code(how, gine):
    layer = pyg.GINEConv(mlp()) if gine else pyg.GINConv(mlp())
    inputs = torch.randn(9, 4), random_edges(9, 9, 30), *[torch.randn(30, 4)] * gine
    expected = layer(*inputs)
    patch(layer)
    with expect_fallback(when=how == "trace"):  # a script runs no Python
        module = torch.jit.script(layer) if how == "script" else torch.jit.trace(layer, inputs)
    torch.jit.save(module, io.BytesIO())
    assert "fused_ops::" not in str(module.inlined_graph)
    torch.testing.assert_close(module(*inputs), expected)
    assert explain(layer, *inputs)[0].path == AGGREGATION


@expect_fallback()
def test_onnx_export_gets_stock_code(monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    layer, inputs = patch(pyg.GINConv(mlp())), (torch.randn(9, 4), random_edges(9, 9, 30))
    program = torch.export.export(layer, inputs)
    assert "fused_ops" not in str(program.graph)
    torch.testing.assert_close(program.module()(*inputs), layer(*inputs))


def hooked(module):
    module.register_forward_hook(doubled)
    return module


NETWORKS = {
    "plain": (LAYER, mlp),
    "last relu": (LAYER, lambda: mlp(last=[nn.ReLU()])),
    "norms": (LAYER, lambda: mlp(trained_norm(6), nn.Dropout(), last=[trained_norm(3), nn.ReLU()])),
    "pyg": (LAYER, lambda: pyg.MLP([4, 6, 3], dropout=0.5)),
    "pyg, bare": (LAYER, lambda: pyg.MLP([4, 6, 3], norm=None, bias=False, plain_last=False)),
    "act first": (AGGREGATION, lambda: pyg.MLP([4, 6, 3], act_first=True)),
    "three layers": (AGGREGATION, lambda: pyg.MLP([4, 6, 6, 3])),
    "layer norm": (AGGREGATION, lambda: mlp(nn.LayerNorm(6))),
    "gelu": (AGGREGATION, lambda: pyg.MLP([4, 6, 3], act="gelu")),
    "no relu": (AGGREGATION, lambda: nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3))),
    "hook": (AGGREGATION, lambda: mlp(hooked(nn.Identity()))),
    "outer hook": (AGGREGATION, lambda: hooked(mlp())),
    "parametrised": (
        AGGREGATION,
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 6)), *mlp()[1:]),
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_which_networks_fuse_whole(device, name, autocast):
    path, network = NETWORKS[name]
    layer = pyg.GINConv(nn.Identity(), eps=0.1)
    layer.nn = network()  # the constructor would reset it
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        inputs = torch.randn(9, 4).to(device), random_edges(9, 9, 30, device)
        check(layer.to(device).eval(), path, *inputs, tolerance=2e-2 if autocast else 1e-5)


@torch.no_grad()
def test_a_wide_network_runs_itself_and_no_norm_is_folded_in_vain(device):
    layer = pyg.GINConv(pyg.MLP([4, 70_000, 4])).to(device).eval()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        (row,) = explain(patch(layer), torch.randn(9, 4).to(device), random_edges(9, 9, 30, device))
    assert row.reason.endswith("torch's matrix product is faster at this size")
    assert "aten::addcmul" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("step", [nn.Dropout(), nn.BatchNorm1d(6)], ids=["dropout", "norm"])
@torch.no_grad()
def test_a_network_in_training_mode_runs_itself(step):
    check(pyg.GINConv(mlp(step)), AGGREGATION, torch.randn(9, 4), random_edges(9, 9, 30))


@torch.no_grad()
def test_weights_written_through_data_are_seen():
    stock, inputs = pyg.GINConv(mlp()), (torch.randn(9, 4), random_edges(9, 9, 30))
    patched = patch(copy.deepcopy(stock))
    for _ in range(2):
        check(stock, LAYER, *inputs, patched=patched)
        for tensor in (*stock.parameters(), stock.eps, *patched.parameters(), patched.eps):
            tensor.data.add_(0.25)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("cast_model", [False, True])
@pytest.mark.parametrize("own_term", [False, True])
def test_nn_receives_the_stock_dtype(device, inputs, dtype, autocast, cast_model, own_term):
    layer = pyg.GINConv(nn.Identity()).to(device, dtype if cast_model else None)
    x = inputs[0].detach().to(dtype)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        check(layer, AGGREGATION, x if own_term else (x, None), inputs[1], tolerance=5e-2)


NORMED = {
    "sequential": lambda: mlp(nn.BatchNorm1d(6), last=[nn.BatchNorm1d(3), nn.Dropout()]),
    "cumulative": lambda: mlp(
        nn.BatchNorm1d(6, momentum=None), last=[nn.BatchNorm1d(3, affine=False)]
    ),
    "untracked": lambda: mlp(*(nn.BatchNorm1d(6, track_running_stats=False) for _ in range(2))),
    "hooked": lambda: mlp(
        nn.BatchNorm1d(6), hooked(nn.ReLU()), hooked(nn.BatchNorm1d(6)), nn.BatchNorm1d(6)
    ),
    "pyg": lambda: pyg.MLP([4, 6, 6, 3], dropout=[0.5, 0.0, 0.2]),
    "act first": lambda: pyg.MLP([4, 6, 3], act_first=True, plain_last=False),
}


@pytest.mark.parametrize("name", NORMED)
def test_batch_norms_inside_nn_are_ours(device, name, monkeypatch):
    monkeypatch.setattr("fused_ops.pyg.mlp._LEAST_ON_A_CPU", 20)
    monkeypatch.setattr("fused_ops.pyg.mlp._LEAST_ON_A_GPU", 20)
    stock = pyg.GINConv(NORMED[name](), aggr="max").to(device, torch.float64)
    ours, edges = patch(copy.deepcopy(stock)), random_edges(9, 9, 30, device)
    for training in (True, True, False):
        x = torch.randn(9, 4, dtype=torch.float64, device=device).requires_grad_()
        check(
            stock.train(training),
            AGGREGATION,
            x,
            edges,
            patched=ours.train(training),
            tolerance=1e-9,
        )
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    with operator_calls() as calls:
        ours(x, edges)
        ours(x[:2], edges % 2)  # too small to gain
    assert calls["batch_norm"] + calls["batch_norm_eval"] == 2
