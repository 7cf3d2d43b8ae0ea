"""Things that a stock model allows and a fused one could easily break."""

import copy
import functools

import pytest
import torch
import torch_geometric.nn as pyg
from fallbacks import expect_fallback
from patch_samples import AGGREGATION, STOCK, check, mlp
from samples import operator_calls, random_edges
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric import EdgeIndex

from fused_ops import Graph, patch, unpatch

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def both(layer):
    return patch(copy.deepcopy(layer)), layer


def test_a_reversed_flow_with_two_sides():
    layer, x = pyg.GINConv(mlp(), flow="target_to_source"), torch.randn(9, 4)
    check(layer, AGGREGATION, (x, torch.randn(9, 4)), random_edges(9, 9, 30))
    check(layer, AGGREGATION, (x, x), random_edges(9, 9, 30))


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo], ids=str)
def test_a_sparse_adj_t_under_compile(layout):
    ours, stock = both(pyg.GINConv(mlp()))
    inputs = torch.randn(9, 4), torch.randn(9, 9).relu().to_sparse(layout=layout)
    with operator_calls() as calls:
        torch.testing.assert_close(
            torch.compile(ours, backend="aot_eager")(*inputs), stock(*inputs)
        )
    assert calls["aggregate"]


def test_a_sparse_adj_t_follows_aggr_and_exports():
    layer, inputs = (
        pyg.GINConv(mlp()),
        (torch.randn(9, 4), torch.randn(9, 9).relu().to_sparse_csr()),
    )
    ours, _ = both(layer)
    with expect_fallback():
        program = torch.export.export(ours, inputs)
    torch.testing.assert_close(program.module()(*inputs), layer(*inputs))
    layer.aggr = "mean"
    check(layer, STOCK, *inputs)


def test_a_size_that_varies_under_compile():
    ours, stock = both(pyg.GINConv(mlp()))
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for n in (9, 10, 11):
        inputs = (torch.randn(n, 4), torch.randn(n + 2, 4)), random_edges(n, n + 2, 30), (n, n + 2)
        with operator_calls() as calls:
            torch.testing.assert_close(compiled(*inputs), stock(*inputs))
        assert calls["aggregate"]


def test_lazy_linears_under_compile():
    layer = patch(pyg.GINConv(nn.Sequential(nn.LazyLinear(4))))
    inputs = torch.randn(9, 4), random_edges(9, 9, 30)
    with operator_calls() as calls:
        out = torch.compile(layer, backend="aot_eager")(*inputs)
    assert calls["aggregate"]
    torch.testing.assert_close(out, unpatch(layer)(*inputs))


def test_a_residual_added_in_place_after_gine(device):
    x, attr = (torch.randn(rows, 4, device=device, requires_grad=True) for rows in (9, 30))
    edges, grads = random_edges(9, 9, 30, device), []
    with operator_calls() as calls:
        for layer in both(pyg.GINEConv(nn.Linear(4, 4)).to(device)):
            hidden = x * 1
            hidden += layer(hidden, edges, attr)
            grads.append(torch.autograd.grad(hidden.sum(), (x, attr)))
    torch.testing.assert_close(*grads)
    assert calls["aggregate"] == calls["aggregate_with_messages"] == 1


def test_checkpointing_only_some_calls():
    ours, stock = both(pyg.GINConv(nn.Linear(4, 4)))
    x, edges = torch.randn(9, 4, requires_grad=True), random_edges(9, 9, 30)
    expected = torch.autograd.grad(stock(stock(x, edges), edges).sum(), x)
    selective = functools.partial(create_selective_checkpoint_contexts, [])
    graph = Graph(edges, 9)
    with operator_calls() as calls:
        hidden = checkpoint(ours, x, graph, use_reentrant=False, context_fn=selective)
    assert calls["aggregate"]
    torch.testing.assert_close(torch.autograd.grad(ours(hidden, graph).sum(), x), expected)
    with operator_calls() as calls, FlopCounterMode(display=False):
        hidden = checkpoint(ours, x * 1, edges, use_reentrant=False)
    assert calls["aggregate"]
    torch.testing.assert_close(torch.autograd.grad(ours(hidden, edges).sum(), x), expected)


def test_an_edge_index_overwritten_before_the_backward_pass(device):
    ours, stock = both(pyg.GINConv(nn.Linear(4, 4)).to(device))
    x, edges = torch.randn(9, 4, device=device).requires_grad_(), random_edges(9, 9, 30, device)
    wrapped = EdgeIndex(edges.clone(), sparse_size=(9, 9))
    first = ours(x, wrapped)
    wrapped.copy_(random_edges(9, 9, 30, device))
    ours(x, wrapped)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.sum(), x) for out in (first, stock(x, edges)))
    )


def test_unpatch_after_a_parametrisation():
    layer = patch(pyg.GINConv(mlp(), train_eps=True))
    parametrize.register_parametrization(layer, "eps", nn.Tanh())
    assert type(unpatch(layer)).__bases__ == (pyg.GINConv,)
    with operator_calls() as calls:
        layer(torch.randn(9, 4), random_edges(9, 9, 30))
    assert not calls
