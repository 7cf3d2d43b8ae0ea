"""Every message-passing layer that PyG ships, patched against stock, and the path that it takes."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from fallbacks import expect_fallback
from samples import operator_calls, random_edges
from torch import nn
from torch.utils._pytree import tree_leaves

from fused_ops import explain, patch

N, E, F = 12, 40, 4
PLAIN, WEIGHTED = "sum(x_j)", "sum(w * x_j)"
METADATA = ["a"], [("a", "to", "a")]


def linear(width=F, out=F):
    return nn.Linear(width, out)


# The message that is recognised or "", the constructor's arguments, and those of a call.
LAYERS = {
    "AGNNConv": ("", (), "x edges"),
    "APPNP": (WEIGHTED, (2, 0.1), "x edges"),
    "ARMAConv": (WEIGHTED, (F, F, 2, 2), "x edges"),
    "CGConv": ("", (F,), "x edges"),
    "ChebConv": (WEIGHTED, (F, F, 3), "x edges"),
    "ClusterGCNConv": (WEIGHTED, (F, F), "x edges"),
    "DNAConv": ("", (F,), "stacked edges"),
    "EGConv": ("", (F, 8), "x edges"),
    "EdgeConv": ("", (linear(2 * F),), "x edges"),
    "FAConv": ("", (F,), "x x edges"),
    "FastRGCNConv": ("", (F, F, 2), "x edges types"),
    "FeaStConv": ("", (F, F), "x edges"),
    "FiLMConv": ("", (F, F), "x edges"),
    "GATConv": ("sum(w * x_j)", (F, F), "x edges"),
    "GATv2Conv": ("sum(w * x_j)", (F, F), "x edges"),
    "GCN2Conv": (WEIGHTED, (F, 0.1), "x x edges"),
    "GCNConv": (WEIGHTED, (F, F), "x edges weight"),
    "GENConv": ("", (F, F), "x edges attr"),
    "GINConv": (PLAIN, (linear(),), "x edges"),
    "GINEConv": ("sum(relu(x_j + e))", (linear(),), "x edges attr"),
    "GMMConv": ("", (F, F, F, 2), "x edges attr"),
    "GatedGraphConv": (WEIGHTED, (F, 2), "x edges weight"),
    "GeneralConv": ("", (F, F), "x edges"),
    "GraphConv": (WEIGHTED, (F, F), "x edges weight"),
    "HANConv": ("", (F, F, METADATA), "x_dict edges_dict"),
    "HEATConv": ("", (F, F, 1, 2, 2, F, 2), "x edges kinds types attr"),
    "HGTConv": ("", (F, F, METADATA), "x_dict edges_dict"),
    "HypergraphConv": ("", (F, F), "x edges"),
    "LEConv": ("", (F, F), "x edges"),
    "LGConv": (WEIGHTED, (), "x edges"),
    "LabelPropagation": (WEIGHTED, (2, 0.5), "x edges"),
    "MFConv": (PLAIN, (F, F), "x edges"),
    "MeshCNNConv": ("", (F, F), "x mesh"),
    "MixHopConv": (WEIGHTED, (F, F), "x edges"),
    "NNConv": ("", (F, F, linear(F, F * F)), "x edges attr"),
    "PDNConv": (WEIGHTED, (F, F, F, F), "x edges attr"),
    "PNAConv": ("", (F, F, ["sum"], ["identity"], torch.ones(3)), "x edges"),
    "PPFConv": ("", (), "x pos pos edges"),
    "PointGNNConv": ("", (linear(F, 3), linear(F + 3), linear()), "x pos edges"),
    "PointNetConv": ("", (), "x pos edges"),
    "PointTransformerConv": ("", (F, F), "x pos edges"),
    "RGATConv": ("", (F, F, 2), "x edges types"),
    "RGCNConv": ("mean(x_j)", (F, F, 2), "x edges types"),
    "ResGatedGraphConv": ("", (F, F), "x edges"),
    "SAGEConv": ("mean(x_j)", (F, F), "x edges"),
    "SGConv": (WEIGHTED, (F, F, 2), "x edges"),
    "SSGConv": (WEIGHTED, (F, F, 0.1, 2), "x edges"),
    "SignedConv": ("mean(x_j)", (F, F, True), "x edges edges"),
    "SimpleConv": (PLAIN, (), "x edges"),
    "SuperGATConv": ("", (F, F), "x edges"),
    "TAGConv": (WEIGHTED, (F, F), "x edges"),
    "TransformerConv": ("sum(w * x_j)", (F, F), "x edges"),
    "WLConvContinuous": (WEIGHTED, (), "x edges weight"),
}
NEED_OTHER_PACKAGES = {"DynamicEdgeConv", "FusedGATConv", "GravNetConv", "PANConv", "SplineConv"}


def test_the_table_has_every_layer():
    shipped = {value for value in vars(pyg).values() if isinstance(value, type)} - {
        pyg.MessagePassing
    }
    names = {kind.__name__ for kind in shipped if issubclass(kind, pyg.MessagePassing)}
    assert names - NEED_OTHER_PACKAGES <= LAYERS.keys()


SHIPPED = [name for name in LAYERS if hasattr(pyg, name)]


def layer_and_inputs(name, device):
    def floats(*shape):
        return torch.rand(shape, device=device).requires_grad_()

    _, arguments, signature = LAYERS[name]
    x, edges = floats(N, F), random_edges(N, N, E, device)
    given = {"x": x, "edges": edges, "weight": floats(E), "attr": floats(E, F), "pos": floats(N, 3)}
    given |= {"stacked": floats(N, 2, F), "types": edges[0] % 2, "kinds": edges.new_zeros(N)}
    given |= {"x_dict": {"a": x}, "edges_dict": {METADATA[1][0]: edges}}
    given["mesh"] = torch.stack([torch.randint(N, (4 * N,)), torch.arange(4 * N) // 4]).to(device)
    layer = getattr(pyg, name)(*copy.deepcopy(arguments)).to(device).eval()
    return layer, [given[key] for key in signature.split()]


@pytest.mark.parametrize("name", SHIPPED)
def test_patched_against_stock(device, name):
    if (name, device) == ("MeshCNNConv", "cuda"):
        pytest.skip("PyG makes this layer's messages on the CPU")
    message, (stock, inputs) = LAYERS[name][0], layer_and_inputs(name, device)
    ours = patch(copy.deepcopy(stock))

    def results(layer):
        (out,) = tree_leaves(layer(*inputs))
        leaves = [
            leaf for leaf in (*tree_leaves(inputs), *layer.parameters()) if leaf.requires_grad
        ]
        if not out.requires_grad:
            return [out]
        return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)

    with operator_calls() as calls, expect_fallback(when=not message):
        torch.testing.assert_close(results(ours), results(stock), rtol=1e-4, atol=1e-4)
        rows = explain(ours, *inputs)
    attends = name in ("GATConv", "GATv2Conv", "TransformerConv")
    path = "fused attention" if attends else "fused aggregation" if message else "stock"
    assert {(row.path, row.message) for row in rows} == {(path, message)}
    assert bool(calls["aggregate"] + calls["head_sums"]) == bool(message)


class Caller(nn.Module):
    """TorchScript chooses among a layer's overloads of `forward` only where it is called."""

    def __init__(self, layer, inputs):
        super().__init__()
        self.layer, self.inputs = layer, tuple(inputs)

    def forward(self):
        return self.layer(*self.inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_a_layer_that_scripts_still_does(name):
    stock, inputs = layer_and_inputs(name, "cpu")
    ours = patch(copy.deepcopy(stock))
    try:
        expected = torch.jit.script(Caller(stock, inputs))()
    except Exception:
        assert name not in ("GCNConv", "GCN2Conv", "SGConv", "SSGConv", "FAConv", "TransformerConv")
        pytest.skip("PyG's own layer does not script")
    torch.testing.assert_close(torch.jit.script(Caller(ours, inputs))(), expected)
