"""What patching leaves unchanged, and that a remembered sort is never stale and never kept."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_geometric.nn as pyg
from expecttest import assert_expected_inline
from fallbacks import expect_fallback
from samples import operator_calls, random_edges, run_python
from torch import nn

from fused_ops import Graph, explain, patch, unpatch


@pytest.fixture
def models(device):
    stock = pyg.GIN(4, 8, 3, train_eps=True).to(device)
    return patch(copy.deepcopy(stock)), stock


@pytest.fixture
def x(device):
    return torch.randn(20, 4, device=device)


def agree(models, *inputs):
    with operator_calls() as calls:
        ours = models[0](*inputs)
    assert calls["aggregate"] + calls["gin_layer"] > 0
    torch.testing.assert_close(ours, models[1](*inputs), rtol=1e-4, atol=1e-4)
    return calls


def test_a_patched_model_looks_the_same(device, x):
    model, edges = pyg.GIN(4, 8, 2).to(device), random_edges(20, 20, 60, device)

    def appearance():
        attributes = [sorted(vars(module)) for module in model.modules()]
        return repr(model), list(model.state_dict()), list(map(id, model.parameters())), attributes

    before = appearance()
    assert patch(patch(model)) is model
    model(x, edges).sum().backward()
    model.reset_parameters()
    assert appearance() == before
    assert all(isinstance(layer, pyg.GINConv) for layer in model.convs)

    assert unpatch(model) is model
    assert appearance() == before
    assert b"fused_ops" not in pickle.dumps(model)
    with operator_calls() as calls:
        model(x, edges)
    assert not calls


@pytest.mark.parametrize("linear", [nn.LazyLinear, lambda out: pyg.Linear(-1, out)])
@torch.no_grad()
def test_lazy_linears(linear):
    layer = patch(pyg.GINConv(nn.Sequential(linear(5), nn.ReLU(), linear(3))))
    inputs = torch.randn(9, 4), random_edges(9, 9, 30)
    first = layer(*inputs)
    assert explain(layer, *inputs)[0].path == "fused layer"
    torch.testing.assert_close([first, layer(*inputs)], [unpatch(layer)(*inputs)] * 2)


def test_copies_stay_patched_and_have_their_own_weights(models, x):
    edges = random_edges(20, 20, 60, x.device)
    copies = [copy.deepcopy(models[0]), pickle.loads(pickle.dumps(models[0]))]
    models[0].reset_parameters()
    for each in copies:
        agree((each, models[1]), x, edges)


def test_a_saved_model_runs_in_a_new_process(tmp_path):
    model, inputs = pyg.GIN(4, 8, 2), (torch.randn(9, 4), random_edges(9, 9, 30))
    torch.save((model(*inputs), patch(model), inputs), tmp_path / "saved.pt")
    run_python(
        """
        import torch
        expected, model, inputs = torch.load("saved.pt", weights_only=False)
        torch.testing.assert_close(model(*inputs), expected)
        import fused_ops
        assert {row.path for row in fused_ops.explain(model, *inputs)} == {"fused aggregation"}
        """,
        cwd=tmp_path,
    )


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.GINConv(nn.Linear(4, 4)), pyg.GINConv(nn.Linear(4, 4))

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


@pytest.mark.parametrize("how", ["patch, to_hetero", "to_hetero, patch", "HeteroConv", "bases"])
def test_heterogeneous_models(device, how):
    counts, relations = {"a": 9, "b": 5}, [("a", "to", "b"), ("b", "to", "a"), ("a", "to", "a")]
    x = {kind: torch.randn(count, 4, device=device) for kind, count in counts.items()}
    edges = {
        relation: random_edges(counts[relation[0]], counts[relation[2]], 20, device)
        for relation in relations
    }

    def build(before, after):
        torch.manual_seed(1)
        if how == "HeteroConv":
            return after(
                pyg.HeteroConv({relation: pyg.GINConv(nn.Linear(4, 4)) for relation in relations})
            )
        if how == "bases":
            return after(pyg.to_hetero_with_bases(TwoLayers(), (list(counts), relations), 2))
        return after(pyg.to_hetero(before(TwoLayers()), (list(counts), relations)))

    def keep(model):
        return model

    patched = build(*((patch, keep) if how == "patch, to_hetero" else (keep, patch))).to(device)
    with expect_fallback(when=how == "bases"):
        torch.testing.assert_close(patched(x, edges), build(keep, keep).to(device)(x, edges))
        paths = {row.path for row in explain(patched, x, edges)}
    assert paths == {"stock" if how == "bases" else "fused aggregation"}


@expect_fallback()
def test_explain_prints_a_table():
    model = pyg.Sequential(
        "x, edges",
        [(layer, "x, edges -> x") for layer in (*pyg.GIN(4, 4, 2).convs, pyg.GCNConv(4, 4))],
    )
    model[1].register_message_forward_hook(lambda *_: None)
    model.add_module("odd\nname\x1b", pyg.GINConv(nn.Identity()))
    with torch.no_grad():
        report = explain(patch(model), torch.randn(9, 4), random_edges(9, 9, 30))
    assert_expected_inline(
        str(report),
        """\
name           layer                                     path               message       note
module_0       torch_geometric.nn.conv.gin_conv.GINConv  fused layer        sum(x_j)
module_1       torch_geometric.nn.conv.gin_conv.GINConv  stock                            it has a propagate, message or aggregate hook
module_2       torch_geometric.nn.conv.gcn_conv.GCNConv  fused aggregation  sum(w * x_j)
odd\\nname\\x1b  torch_geometric.nn.conv.gin_conv.GINConv  not called""",  # noqa: E501
    )


def test_a_step_sorts_each_direction_once(models, x):
    with operator_calls() as calls:
        models[0](x, random_edges(20, 20, 60, x.device)).sum().backward()
    assert (calls["snapshot_edges"], calls["sort_edges"], calls["aggregate"]) == (1, 1, 5)
    with torch.inference_mode():
        assert agree(models, x, random_edges(20, 20, 60, x.device))["snapshot_edges"] == 1


def test_graphs_of_equal_size_made_and_freed_in_turn(models, x):
    for _ in range(10):
        agree(models, x, random_edges(20, 20, 60, x.device))


@pytest.mark.parametrize("write", ["in place", "data", "numpy", "inference mode"])
def test_edges_changed_between_calls(models, x, write):
    if write == "numpy" and x.is_cuda:
        pytest.skip("NumPy cannot reach a GPU")
    with torch.inference_mode(write == "inference mode"):
        edges = random_edges(20, 20, 60, x.device)
        for step in range(3):
            agree(models, x, edges)
            if write != "inference mode":
                grads = [torch.autograd.grad(m(x, edges).sum(), m.convs[0].eps) for m in models]
                torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)
            target = edges.numpy() if write == "numpy" else edges.data if write == "data" else edges
            target[step % 2, -1] = (target[step % 2, -1] + 1) % 20


@pytest.mark.parametrize("in_place", [False, True])
@torch.no_grad()
def test_a_different_graph_for_each_layer(models, x, in_place):
    def change(_, arguments):
        edges = arguments[1].data if in_place else arguments[1].clone()
        edges[0] = edges[0].roll(1)
        return arguments if in_place else (arguments[0], edges)

    for model in models:
        for layer in model.convs:
            layer.register_forward_pre_hook(change)
    edges = random_edges(20, 20, 60, x.device)
    ours, theirs = (model(x, edges.clone()) for model in models)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_autograd_after_an_eager_forward_pass(models, x):
    edges = random_edges(20, 20, 60, x.device)
    ours, theirs = (model(x, edges).square().mean() for model in models)
    with operator_calls() as calls, torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: ours.backward(), backend="aot_eager")()
    assert calls["aggregate"] >= 2  # tracing counts too
    theirs.backward()
    grads = ([parameter.grad for parameter in model.parameters()] for model in models)
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)


def test_an_exception_in_mid_forward(models, x):
    edges = random_edges(20, 20, 60, x.device)
    failing = models[0].convs[1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        models[0](x, edges)
    failing.remove()
    edges.data.copy_(edges.flip(0))
    agree(models, x, edges)


def test_threads_share_a_model(models, x):
    graphs = [random_edges(20, 20, 60, x.device) for _ in range(4)]
    expected = [models[0](x, edges) for edges in graphs]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda edges: models[0](x, edges), graphs * 20))
    torch.testing.assert_close(results, expected * 20, rtol=0, atol=0)


@pytest.mark.parametrize("dropped", ["the edges", "the patch", "the model"])
def test_nothing_keeps_a_graph_alive(x, dropped):
    def sorted_graphs():
        return [weakref.ref(found) for found in gc.get_objects() if issubclass(type(found), Graph)]

    held = {"the model": patch(pyg.GIN(4, 4, 2).to(x.device))}
    held["the edges"] = random_edges(20, 20, 60, x.device)
    gc.collect()
    others = sorted_graphs()
    held["the model"](x, held["the edges"]).sum().backward()
    (graph,) = [graph for graph in sorted_graphs() if graph not in others]
    unpatch(held["the model"]) if dropped == "the patch" else held.pop(dropped)
    if dropped == "the model":
        gc.collect()  # PyG's layers refer to themselves
    assert graph() is None
