"""Files that released versions wrote, on the oldest torch that they supported, still open."""

import pytest
import torch
from samples import ROOT, operator_calls

from fused_ops import reference

pytestmark = pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("test/stored/*/")), ids=lambda path: path.name
)


def test_a_graph_and_patched_layers(folder):
    x, edge_index, graph, attr, out = torch.load(folder / "data.pt").values()
    layers = torch.load(folder / "layers.pt", weights_only=False)
    assert torch.equal(graph.edge_index, edge_index)
    with operator_calls() as calls:
        torch.testing.assert_close(layers.gine(layers.gin(x, graph), graph, attr), out)
    assert calls["aggregate"] == 2


def test_an_exported_program(folder):
    *inputs, out = torch.load(folder / "data.pt").values()
    expected = reference.gin_aggregate(out, inputs[1], 0.5).sum(0)
    torch.testing.assert_close(
        torch.export.load(folder / "program.pt2").module()(*inputs), expected
    )
