"""Layers, inputs and assertions that the tests of attention share."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from samples import operator_calls, random_edges
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch_geometric import EdgeIndex
from torch_geometric.utils import softmax

import fused_ops
from fused_ops import patch

KINDS = ["gat", "gatv2", "dot"]
LAYERS = pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv
each_layer = pytest.mark.parametrize("kind", LAYERS, ids=lambda kind: kind.__name__)


def results(layer, *inputs, **keywords):
    """The results from one seed, the gradients of all of them, and the next random number."""
    torch.manual_seed(1)
    outs = tree_leaves(layer(*inputs, **keywords))
    tensors = [x for x in (*tree_leaves(inputs), *layer.parameters()) if torch.is_tensor(x)]
    loss = sum(out.sin().sum() for out in outs if out.is_floating_point())
    leaves = [x for x in tensors if x.requires_grad]
    grads = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return (
        [x.as_tensor() if type(x) is EdgeIndex else x for x in outs],
        grads,
        torch.rand(1, device=loss.device),
    )


def check(stock, *inputs, ours=None, graph=None, fused=(1, 1), tolerance=1e-9, **keywords):
    """`fused` counts the softmaxes and the weighted sums that must run in the forward pass."""
    ours = patch(copy.deepcopy(stock)) if ours is None else ours
    our_inputs = inputs if graph is None else (inputs[0], graph, *inputs[2:])
    with operator_calls() as calls, torch.no_grad():
        ours(*our_inputs, **keywords)
    assert (calls["row_softmax"], min(calls["head_sums"], 1)) == fused
    found, expected = results(ours, *our_inputs, **keywords), results(stock, *inputs, **keywords)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def features(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device).requires_grad_()


def inputs(device="cpu", edge_dim=None):
    attr = () if edge_dim is None else (features(40, edge_dim, device=device),)
    return features(9, 4, device=device), random_edges(9, 9, 40, device), *attr


class OldGat(pyg.MessagePassing):
    """Finds its weights inside `message`, as PyG's own layer once did."""

    def __init__(self):
        super().__init__(node_dim=0)
        self.lin = nn.Linear(4, 6)

    def forward(self, x, edge_index):
        h = self.lin(x).view(-1, 2, 3)
        return self.propagate(edge_index, x=(h, h), alpha=(h[..., 0], h[..., 1]))

    def message(self, x_j, alpha_j, alpha_i, index, ptr, size_i):
        alpha = softmax(functional.leaky_relu(alpha_j + alpha_i), index, ptr, size_i)
        return x_j * functional.dropout(alpha, 0.3, self.training).unsqueeze(-1)


def attend(kind, x, att, graph, namespace=fused_ops):
    if kind == "gat":
        scores = namespace.gat_scores((x * att).sum(-1), graph)
    elif kind == "gatv2":
        scores = namespace.gatv2_scores(x, graph, att)
    else:
        scores = namespace.dot_scores(x * att, x, graph)
    return namespace.aggregate_heads(x, graph, namespace.edge_softmax(scores, graph, x.shape[0]))
