"""Layers, inputs and assertions that the tests of `patch` share."""

import copy

import torch
from fallbacks import expect_fallback
from samples import operator_calls, random_edges
from torch import nn

from fused_ops import explain, patch

LAYER, AGGREGATION, STOCK = "fused layer", "fused aggregation", "stock"
N, E, F = 9, 30, 4


def mlp(*middle, last=()):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.ReLU(), nn.Linear(6, 3), *last)


def check(stock, path, *inputs, **options):
    """A patched copy of `stock` takes `path`, and gives the same values and gradients."""
    with expect_fallback(when=path == STOCK):
        compare(stock, path, *inputs, **options)


def compare(stock, path, *inputs, patched=None, graph=None, tolerance=1e-4, **keywords):
    patched = patched or patch(copy.deepcopy(stock))
    ours = inputs if graph is None else (inputs[0], graph, *inputs[2:])
    with operator_calls() as calls:
        assert {row.path for row in explain(patched, *ours, **keywords)} == {path}
    ran = bool(calls["gin_layer"]), bool(calls["aggregate"] + calls["aggregate_extreme"])
    assert ran == (path == LAYER, path == AGGREGATION)

    results = []
    for model, arguments in ((patched, ours), (stock, inputs)):
        torch.manual_seed(1)
        results.append([out := model(*arguments, **keywords)])
        tensors = [*torch.utils._pytree.tree_leaves(inputs), *model.parameters()]
        if out.requires_grad:
            leaves = [leaf for leaf in tensors if torch.is_tensor(leaf) and leaf.requires_grad]
            results[-1] += torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def doubled(_, inputs, output):
    return 2 * output


def trained_norm(width):
    norm = nn.BatchNorm1d(width)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return norm


def operands(device="cpu", leading=(), edges=E):
    shapes = (*leading, N, F), (edges,), (edges, F)
    x, w, e = (
        torch.randn(shape, dtype=torch.float64, device=device).requires_grad_() for shape in shapes
    )
    return x, random_edges(N, N, edges, device), w, e
