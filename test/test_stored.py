"""Files that released versions wrote still open.

Those in 0.1 and 0.2 were written on torch 2.11, the oldest that we support, and the later ones on
torch 2.13.
"""

import pytest
import torch
from samples import ROOT, operator_calls
from torch_geometric.loader import DataLoader as StockLoader

import fused_ops
from fused_ops import reference

FIRST, SECOND, THIRD, FOURTH = (
    ROOT / "test/stored" / name for name in ("0.1", "0.2", "0.2.0", "0.3.0")
)
needs_their_torch = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="torch opens no program of a later torch"
)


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
    assert torch.equal(torch.cat([batch.x for batch in loader]), x.repeat(3, 1))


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


def test_models_and_a_function_that_had_been_called():
    data = torch.load(THIRD / "data.pt")
    objects = torch.load(THIRD / "objects.pt", weights_only=False)
    for (how, name), model in objects["models"].items():
        inputs = data["x"], data["edge_index" if name == "gcn" else "graph"]
        torch.testing.assert_close(model(*inputs), data["outs"][name])
        paths = {row.path for row in fused_ops.explain(model, *inputs)}
        assert "fused aggregation" in paths
        assert bool(paths & {"eager", "replayed"}) == (how == "capture")
    pooled = objects["function"](data["x"], torch.zeros(6, dtype=torch.int64))
    torch.testing.assert_close(pooled, data["x"].sum(0, keepdim=True))


@pytest.mark.parametrize("name", ["list", "split", "transform"])
def test_loaders_that_had_run_an_epoch(name):
    ours, copy = (
        torch.load(THIRD / "objects.pt", weights_only=False)["loaders"][name] for _ in "ab"
    )
    options = {key: getattr(copy, key) for key in ("follow_batch", "exclude_keys", "generator")}
    stock = StockLoader(copy.dataset, batch_sampler=copy.batch_sampler, **options)
    for batch, expected in zip(ours, stock, strict=True):
        assert batch.keys() == expected.keys()
        assert batch.get("name") == expected.get("name")
        torch.testing.assert_close(*(each.to_dict() | {"name": 0} for each in (batch, expected)))
    assert name == "transform" or ours.why_not_packed is None


@needs_their_torch
def test_programs_exported_for_inference_and_with_gradients():
    x, edge_index, attr, weight, graph, outs = torch.load(THIRD / "data.pt").values()
    inference = torch.export.load(THIRD / "inference.pt2").module()
    torch.testing.assert_close(inference(x, edge_index), outs["gin"])

    leaves = [tensor.requires_grad_() for tensor in (x, attr, weight)]
    h = reference.gine_aggregate(x, edge_index, attr, 0.5, edge_weight=weight, reduce="mean")
    expected = reference.gin_aggregate(h, edge_index, reduce="min").sum(0)
    out = torch.export.load(THIRD / "trainable.pt2").module()(x, graph, attr, weight)
    results = [(each, torch.autograd.grad(each.sum(), leaves)) for each in (out, expected)]
    torch.testing.assert_close(*results)


def test_attention_layers_and_a_loader():
    x, edge_index, outs = torch.load(FOURTH / "data.pt").values()
    models, loader = torch.load(FOURTH / "objects.pt", weights_only=False).values()
    for (_, name), model in models.items():
        torch.testing.assert_close(model(x, edge_index), outs[name])
        assert fused_ops.explain(model, x, edge_index)[0].path == "fused attention"
    assert torch.equal(torch.cat([batch.x for batch in loader]), torch.cat([x, x + 1, x + 2]))
    assert loader.why_not_packed is None


@needs_their_torch
def test_an_exported_program_of_attention():
    x, edges, _ = torch.load(FOURTH / "data.pt").values()
    h = x.view(6, 2, 2)
    scores = reference.dot_scores(h, h, edges) + reference.gatv2_scores(h, edges, h[0])
    weights = reference.edge_softmax(scores + reference.gat_scores(h[..., 0], edges), edges, 6)
    with operator_calls() as calls:
        out = torch.export.load(FOURTH / "attention.pt2").module()(x, edges)
    torch.testing.assert_close(out, reference.aggregate_heads(h, edges, weights))
    assert {"head_dots", "leaky_scores", "row_softmax", "head_sums"} <= calls.keys()
