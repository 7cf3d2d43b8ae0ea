"""`patch` on GATConv, GATv2Conv, TransformerConv and hand-written attention, against stock."""

import copy
import pickle
import weakref

import pytest
import torch
import torch_geometric.nn as pyg
from attention_samples import LAYERS, OldGat, check, each_layer, features, inputs, results
from fallbacks import expect_fallback
from hypothesis import given
from hypothesis import strategies as st
from samples import operator_calls, random_edges
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_geometric import EdgeIndex
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer
from torch_geometric.utils import softmax, to_torch_csr_tensor

from fused_ops import Graph, explain, patch, unpatch
from fused_ops.graph import sharing
from fused_ops.pyg import attention_inputs, edge_features


@each_layer
@pytest.mark.parametrize("form", ["tensor", "Graph", "EdgeIndex"])
@given(data=st.data())
def test_every_option_matches_stock(kind, form, device, data):
    def either(*options):
        return data.draw(st.sampled_from(options))

    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    sides = either("one", "one", "two", "sources only" if kind is pyg.GATConv else "two")
    size, count = (9, 9 if sides == "one" else either(6, 12)), either(40, 40, 1, 0)
    heads, width = either((2, 4), (1, 7), (3, 1))
    options = {
        "heads": heads,
        "concat": either(True, False),
        "dropout": either(0.0, 0.4),
        "edge_dim": either(None, 1, 3, 9),
        "bias": either(True, False),
    }
    if kind is pyg.TransformerConv:
        options |= {"beta": either(False, True), "root_weight": either(True, False)}
    else:
        options |= {"add_self_loops": either(True, False), "negative_slope": either(0.2, 0, 1.5)}
        options |= {"fill_value": either("mean", 0.5, "max"), "residual": either(False, True)}
    if kind is pyg.GATv2Conv:
        options["share_weights"] = either(False, True)
    stock = kind(either(4, (4, 4)), width, **options).to(device).double().train(either(True, False))

    x = features(9, 4, device=device)
    if sides != "one":
        x = x, features(size[1], 4, device=device) if sides == "two" else None
    edges, attr = random_edges(*size, count, device), None
    if options["edge_dim"]:
        edges[1] %= min(size)  # as stock's fill_value needs
        attr = features(count, options["edge_dim"], device=device).requires_grad_(
            either(True, False)
        )
    keywords = {"return_attention_weights": either(None, True, False)}
    keywords |= {"size": size} if sides == "sources only" else {}
    if form == "EdgeIndex":
        edges = EdgeIndex(edges, sparse_size=size).sort_by("col")[0]
    check(stock, x, edges, attr, graph=Graph(edges, size) if form == "Graph" else None, **keywords)


@pytest.mark.parametrize("kind", LAYERS[:2])
@pytest.mark.parametrize("fill_value", ["mean", "add"])
def test_the_features_of_self_loops_are_summed_without_atomics(kind, fill_value, device):
    stock = kind(4, 3, heads=2, edge_dim=3, fill_value=fill_value).to(device).double()
    check(stock, *inputs(device, 3))
    with operator_calls() as calls:
        patch(stock)(*inputs(device, 3))
    assert calls["aggregate"] == 1


@each_layer
def test_explain_says_so(kind):
    (row,) = explain(patch(kind(4, 3, heads=2).double()), *inputs())
    assert (row.path, row.message) == ("fused attention", "sum(w * x_j)")


def test_a_bipartite_graph_tells_its_size():
    edges, stock = random_edges(9, 5, 30), pyg.GATConv(4, 3).double()
    x = features(9, 4), None
    out = patch(copy.deepcopy(stock))(x, edge_index=Graph(edges, (9, 5)))
    torch.testing.assert_close(out, stock(x, edges, size=(9, 5)))


def test_the_stock_code_gets_the_edges_of_a_graph():
    (x, edges), stock = inputs(), pyg.GATConv(4, 3, aggr="max").double()
    with expect_fallback():
        check(stock, x, edges, graph=Graph(edges, 9), fused=(0, 0), return_attention_weights=True)


@each_layer
@pytest.mark.parametrize("form", ["tensor", "Graph"])
def test_many_edges_are_renumbered_unless_their_order_shows(kind, form, device, monkeypatch):
    monkeypatch.setattr(attention_inputs, "LEAST_TO_RENUMBER", 1)
    stock, (x, edges) = kind(4, 3, heads=2, dropout=0.5).to(device).double(), inputs(device)
    graph = Graph(edges, 9) if form == "Graph" else None
    ours = patch(copy.deepcopy(stock))
    with operator_calls() as calls, torch.no_grad():
        ours.eval()(x, graph or edges)
    assert calls["sort_edges"] == calls["snapshot_edges"] == 1
    check(stock.eval(), x, edges, graph=graph)
    check(stock, x, edges, graph=graph, return_attention_weights=True)
    check(stock.train(), x, edges, graph=graph)


def test_edges_that_are_written_unseen_get_their_loops_again(device):
    stock, (x, edges) = pyg.GATConv(4, 3).to(device).double(), inputs(device)
    ours = patch(copy.deepcopy(stock))
    check(stock, x, edges, ours=ours)
    edges.data[1, :5] = edges[0, :5]
    check(stock, x, edges, ours=ours)


def test_the_edges_with_loops_are_freed_with_the_given_ones():
    layer, (x, edges) = patch(pyg.GATConv(4, 3).double()), inputs()
    layer(x, edges)
    (held,) = sharing._by_layer[layer].held
    graph = weakref.ref(held[1])
    del held, edges
    assert graph() is None


@each_layer
def test_hooks_on_the_layer_and_its_linears_see_what_they_see_in_stock(kind):
    stock, seen = kind(4, 3, heads=2).double(), []
    ours = patch(copy.deepcopy(stock))
    for layer in (ours, stock):
        seen.append(log := [])
        for module in layer.modules():
            if module is not layer.aggr_module:
                module.register_forward_hook(lambda _, args, out, log=log: log.append((args, out)))
    given = inputs()
    ours(*given), stock(*given)
    torch.testing.assert_close(*seen)


@each_layer
def test_torch_func_and_second_derivatives(kind):
    stock, (x, edges) = kind(4, 3, heads=2).double(), inputs()

    def derivatives(layer):
        def loss(x, parameters):
            return torch.func.functional_call(layer, parameters, (x, edges)).sin().sum()

        point = x.detach(), {name: value.detach() for name, value in layer.named_parameters()}
        slopes = torch.func.grad(loss, (0, 1))
        return torch.func.jvp(slopes, point, point), torch.func.vjp(slopes, *point)[1](point)

    torch.testing.assert_close(derivatives(patch(copy.deepcopy(stock))), derivatives(stock))


@each_layer
@pytest.mark.parametrize("edge_dim", [None, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_sixteen_bits_give_stocks_dtypes_and_mask(kind, edge_dim, dtype, autocast, device):
    own = torch.float32 if autocast else dtype
    stock = kind(4, 8, heads=2, dropout=0.5, edge_dim=edge_dim).to(device, own)
    given = [x.detach().to(own) if x.is_floating_point() else x for x in inputs(device, edge_dim)]
    with torch.autocast(device, dtype, enabled=autocast):
        found, expected = (
            results(layer, *given, return_attention_weights=True)
            for layer in (patch(copy.deepcopy(stock)), stock)
        )
    torch.testing.assert_close(found[0], expected[0], rtol=0.05, atol=0.05)
    for ours, theirs in zip(found[1], expected[1], strict=True):
        assert (ours - theirs).norm() <= 0.1 * theirs.norm() + 0.1


class Largest(TorchDispatchMode):
    """Notes the most elements that a new tensor has."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        for x in filter(torch.is_tensor, tree_leaves(out)):
            self.elements = max(self.elements, x.untyped_storage().nbytes() // x.element_size())
        return out


@each_layer
@pytest.mark.parametrize("edge_dim", [None, 3])
def test_nothing_holds_edges_times_features(kind, edge_dim, monkeypatch):
    monkeypatch.setattr(edge_features, "LEAST_CHUNK", 6400)
    stock = kind(4, 32, heads=2, dropout=0.1, edge_dim=edge_dim).double()
    given = features(9, 4), random_edges(9, 9, 1000), edge_dim and features(1000, 3).detach()
    check(stock, *given)
    with Largest() as largest:
        results(patch(stock), *given)
    assert 0 < largest.elements <= 6400


def test_chunks_give_the_gradient_of_edge_features(device, monkeypatch):
    monkeypatch.setattr(edge_features, "LEAST_CHUNK", 1)
    stock = pyg.GATv2Conv(4, 4, heads=2, edge_dim=3).to(device).double()
    with operator_calls() as calls:
        patch(copy.deepcopy(stock))(*inputs(device, 3))
    assert calls["leaky_scores"] == 3
    check(stock, *inputs(device, 3))


@each_layer
def test_a_hook_on_lin_edge_sees_what_it_sees_in_stock(kind):
    stock = kind(4, 8, heads=2, edge_dim=3).double()
    ours = patch(copy.deepcopy(stock))
    for layer in (stock, ours):  # before PyG 2.7, a copy of its Linear loses the hooks
        layer.lin_edge.register_forward_hook(lambda module, args, out: out.cumsum(0).sin())
    check(stock, *inputs(edge_dim=3), ours=ours)


@each_layer
@pytest.mark.parametrize("stage", ["propagate", "message", "aggregate", "edge_update"])
def test_a_hook_gets_the_stock_code(kind, stage):
    stock = kind(4, 3, heads=2).double()
    ours, given = patch(copy.deepcopy(stock)), inputs()
    check(stock, *given, ours=ours)
    for layer in (stock, ours):
        getattr(layer, f"register_{stage}_forward_hook")(lambda layer, args, out: out * 2)
    is_unused = stage == "edge_update" and kind is pyg.TransformerConv
    with expect_fallback(when=not is_unused):
        check(stock, *given, ours=ours, fused=(int(is_unused), int(stage == "edge_update")))


@each_layer
@pytest.mark.parametrize("algorithm", [AttentionExplainer, lambda: GNNExplainer(epochs=2)])
def test_explainers_find_what_they_find_in_stock(kind, algorithm):
    stock, masks = kind(4, 3, heads=2), []
    x, edges = torch.randn(9, 4), random_edges(9, 9, 40)
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    with expect_fallback():
        for layer in (patch(copy.deepcopy(stock)), stock):
            torch.manual_seed(0)
            explainer = Explainer(layer, algorithm(), "model", config, edge_mask_type="object")
            masks.append(explainer(x, edges, index=1).edge_mask)
    torch.testing.assert_close(*masks)


class Sharper(pyg.GATConv):
    def edge_update(self, alpha_j, alpha_i, edge_attr, index, ptr, dim_size):
        return softmax(3 * (alpha_j + alpha_i), index, ptr, dim_size)


class WritesAfterwards(pyg.GATv2Conv):
    def forward(self, x, edge_index):
        h = self.lin_l(x).view(-1, self.heads, self.out_channels)
        alpha = self.edge_updater(edge_index, x=(h, h), edge_attr=None)
        return h.add_(self.propagate(edge_index, x=(h, h), alpha=alpha))


class Wrapped(pyg.TransformerConv):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index).tanh()


def test_subclasses_are_fused_as_far_as_their_methods_are_stock():
    check(Wrapped(4, 3, heads=2).double(), *inputs())
    check(WritesAfterwards(4, 3, heads=2).double(), *inputs(), fused=(0, 1))
    with expect_fallback():
        check(Sharper(4, 3, heads=2).double(), *inputs(), fused=(0, 1))


@each_layer
@pytest.mark.parametrize("case", ["flow", "mean", "sparse"])
def test_what_is_not_fused_runs_the_stock_code(kind, case):
    options = {"flow": {"flow": "target_to_source"}, "mean": {"aggr": "mean"}}.get(case, {})
    stock, (x, edges) = kind(4, 3, heads=2, **options).double(), inputs()
    if case == "sparse" and kind is pyg.TransformerConv:
        pytest.skip("stock takes the matrix's values for edge features")
    edges = to_torch_csr_tensor(edges, size=9) if case == "sparse" else edges
    with expect_fallback():
        check(stock, x, edges, fused=(0, int(case == "flow" and kind is not pyg.TransformerConv)))


class Weighted(pyg.MessagePassing):
    def __init__(self, formula):
        super().__init__(node_dim=0)
        self.formula, self.lin = formula, nn.Linear(4, 6)

    def forward(self, x, edge_index, edge_attr):
        h, alpha = self.lin(x).view(-1, 2, 3), edge_attr[:, :2]
        out = self.propagate(edge_index, x=h, alpha=alpha, e=edge_attr.view(-1, 2, 3))
        return h.add_(out)

    def message(self, x_j, alpha, e):
        return self.formula(x_j, alpha, e)


FORMULAS = {
    "unsqueeze": (1, lambda x_j, alpha, e: alpha.unsqueeze(-1) * x_j),
    "view": (1, lambda x_j, alpha, e: x_j * alpha.reshape(-1, 2, 1)),
    "edge features": (1, lambda x_j, alpha, e: (x_j + e) * alpha[..., None]),
    "relu": (0, lambda x_j, alpha, e: (x_j + e).relu() * alpha[..., None]),
    "no weights": (0, lambda x_j, alpha, e: x_j + e),
    "a weight for each head": (0, lambda x_j, alpha, e: x_j * alpha[0].unsqueeze(-1)),
    "a weight for each feature": (0, lambda x_j, alpha, e: x_j * e),
    "used twice": (0, lambda x_j, alpha, e: x_j * x_j.sum(-1, keepdim=True)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_hand_written_layers_fuse_by_their_message(name, device):
    sums, formula = FORMULAS[name]
    with expect_fallback(when=not sums):
        check(Weighted(formula).to(device).double(), *inputs(device, 6), fused=(0, sums))


def test_a_hand_written_layer_may_gather_terms_of_its_scores(device):
    check(OldGat().to(device).double(), *inputs(device), fused=(0, 1))


@pytest.mark.slow
@each_layer
@pytest.mark.parametrize("edge_dim", [None, 2])
def test_a_patched_layer_compiles(kind, edge_dim, device, fresh_compiler):
    stock = kind(4, 3, heads=2, edge_dim=edge_dim).to(device).double()
    whole = kind is pyg.TransformerConv  # the others remove self loops by a mask
    ours = torch.compile(patch(copy.deepcopy(stock)), backend="aot_eager", fullgraph=whole)
    with torch.no_grad():
        ours(*(given := inputs(device, edge_dim)))  # tracing calls the operators too
    check(stock, *given, ours=ours)


@each_layer
def test_a_patched_layer_exports(kind):
    options = {} if kind is pyg.TransformerConv else {"add_self_loops": False}
    stock, given = kind(4, 3, heads=2, **options).double(), inputs()
    program = torch.export.export(patch(copy.deepcopy(stock)), given)
    assert "fused_ops.row_softmax" in str(program.graph)
    torch.testing.assert_close(program.module()(*given), stock(*given))


@each_layer
def test_pickling_and_unpatching(kind):
    stock, given = kind(4, 3, heads=2).double(), inputs()
    ours = pickle.loads(pickle.dumps(patch(copy.deepcopy(stock))))
    check(stock, *given, ours=ours)
    check(stock, *given, ours=unpatch(ours), fused=(0, 0))


def test_three_layers_share_two_sorts():
    model = patch(pyg.GAT(4, 6, 3, heads=2).double())
    with operator_calls() as calls:
        model(*inputs()).sum().backward()
    assert (calls["row_softmax"], calls["snapshot_edges"], calls["sort_edges"]) == (3, 1, 1)
