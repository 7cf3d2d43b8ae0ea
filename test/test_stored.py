"""Files that released versions wrote, on the oldest torch that they supported, still open."""

import torch
from samples import ROOT, operator_calls

import fused_ops
from fused_ops import reference

FIRST, SECOND = (ROOT / "test/stored" / it for it in ("0.1", "0.2"))


def test_a_graph_and_patched_layers():
    x, edge_index, graph, attr, out = torch.load(FIRST / "data.pt").values()
    layers = torch.load(FIRST / "layers.pt", weights_only=False)
    assert torch.equal(graph.edge_index, edge_index)
    with operator_calls() as calls:
        torch.testing.assert_close(layers.gine(layers.gin(x, graph), graph, attr), out)
    assert calls["aggregate"] == 2


def test_an_exported_program():
    *inputs, out = torch.load(FIRST / "data.pt").values()
    expected = reference.gin_aggregate(out, inputs[1], 0.5).sum(0)
    torch.testing.assert_close(torch.export.load(FIRST / "program.pt2").module()(*inputs), expected)


def test_a_graph_with_checksums_and_patched_or_captured_models():
    data = torch.load(SECOND / "data.pt")
    for name, model in torch.load(SECOND / "objects.pt", weights_only=False)["models"].items():
        torch.testing.assert_close(model(data["x"], data["graph"]), data["outs"][name])
        rows = fused_ops.explain(model, data["x"], data["edge_index"])
        assert rows[0].path == "fused aggregation"
        assert (rows[-1].layer == "capture") == name.startswith("captured")


def test_a_captured_function_and_a_loader():
    x = torch.load(SECOND / "data.pt")["x"]
    _, function, loader = torch.load(SECOND / "objects.pt", weights_only=False).values()
    torch.testing.assert_close(function(x, x), 3 * x)
    assert fused_ops.explain(function)[0].calls == 1
    assert torch.equal(torch.cat([it.x for it in loader]), x.repeat(3, 1))


def test_an_exported_program_of_the_later_operators():
    x, edge_index, batch, codes, *_ = torch.load(SECOND / "data.pt").values()
    h = x + reference.lookup(codes, [x[:3], x[3:]])
    h = reference.gin_aggregate(h, edge_index, reduce="max")
    h = reference.batch_norm(h, None, None, training=True, relu=True)
    expected = reference.pool(reference.batch_norm(h, x[0], x[1].abs()), batch, 2, "mean")
    program = torch.export.load(SECOND / "program.pt2").module()
    with operator_calls() as calls:
        torch.testing.assert_close(program(x, edge_index, batch, codes), expected)
    assert {"lookup", "aggregate_extreme", "batch_norm", "batch_norm_eval", "pool"} <= calls.keys()
