"""A hand-written layer, once patched, is copied, stored, traced and explained as before."""

import copy
import io
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from fallbacks import expect_fallback
from patch_samples import AGGREGATION, STOCK, E, F, N, check, operands
from samples import operator_calls, random_edges, run_python
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

from fused_ops import Graph, explain, patch, unpatch


class OgbGcn(pyg.MessagePassing):
    """Like the tutorials', it takes its weights from `edge_index` and has an `update`."""

    def __init__(self):
        super().__init__(aggr="add")
        self.linear, self.bonds = nn.Linear(F, F), nn.Linear(F, F)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        # propagate_type: (x: Tensor, edge_attr: Tensor)
        return self.propagate(edge_index, x=self.linear(x), edge_attr=edge_attr)

    def message(self, x_j: Tensor, edge_attr: Tensor, edge_index_i: Tensor) -> Tensor:
        norm = (1.0 + edge_index_i).rsqrt()
        return norm.view(-1, 1) * functional.relu(x_j + self.bonds(edge_attr))

    def update(self, aggr_out: Tensor, x: Tensor) -> Tensor:
        return aggr_out + x


@pytest.fixture
def ogb():
    x, edges, _, e = operands()
    stock = OgbGcn().double()
    return patch(copy.deepcopy(stock)), stock, (x, edges, e)


def test_a_patched_layer_looks_the_same_and_copies_stay_patched(ogb):
    ours, stock, inputs = ogb
    assert (repr(ours), list(ours.state_dict())) == (repr(stock), list(stock.state_dict()))
    for each in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        check(stock, AGGREGATION, *inputs, patched=each, graph=Graph(inputs[1], N))
    assert explain(ours, *inputs)[0].qualified_layer == "pyg.test_patched_objects.OgbGcn"
    assert type(unpatch(ours)) is OgbGcn
    assert b"fused_ops" not in pickle.dumps(ours)


def test_it_loads_in_a_new_process(tmp_path):
    model, inputs = pyg.GCN(F, F, 2), (torch.randn(N, F), random_edges(N, N, E))
    torch.save((model(*inputs), patch(model), inputs), tmp_path / "saved.pt")
    run_python(
        """
        import torch
        expected, model, inputs = torch.load("saved.pt", weights_only=False)
        torch.testing.assert_close(model(*inputs), expected)
        import fused_ops
        assert {row.message for row in fused_ops.explain(model, *inputs)} == {"sum(w * x_j)"}
        """,
        cwd=tmp_path,
    )


def saved_script(module, inputs):
    torch.jit.save(scripted := torch.jit.script(module), io.BytesIO())
    return scripted


def onnx(module, inputs):
    program = torch.onnx.export(module.float().eval(), inputs, dynamo=True, verbose=False)
    return lambda *inputs: program(*inputs)[0]


TOOLS = {
    "script": saved_script,
    "trace": torch.jit.trace,
    "compile": lambda module, _: torch.compile(module, backend="aot_eager", fullgraph=True),
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
    "strict export": lambda model, inputs: torch.export.export(model, inputs, strict=True).module(),
    "onnx": onnx,
    "vmap": lambda model, _: lambda x, *rest: torch.vmap(lambda x: model(x, *rest))(x[None])[0],
}


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("tool", TOOLS)
def test_other_tools_get_the_stock_code(ogb, tool):
    ours, stock, inputs = ogb
    inputs = tuple(
        tensor.detach().float() if tensor.is_floating_point() else tensor for tensor in inputs
    )
    with operator_calls() as calls, expect_fallback(when=tool != "script"):  # which runs no Python
        out = TOOLS[tool](ours.float(), inputs)(*inputs)
    torch.testing.assert_close(out, stock.float()(*inputs))
    assert tool == "trace" or not calls  # a trace is checked against an eager call
    assert explain(ours, *inputs)[0].path == AGGREGATION


def test_explainer_masks_come_and_go(ogb):
    ours, stock, inputs = ogb
    mask = torch.randn(E, dtype=torch.float64)
    for layer in (ours, stock):
        set_masks(layer, mask, inputs[1])
    check(stock, STOCK, *inputs, patched=ours)
    for layer in (ours, stock):
        clear_masks(layer)
    check(stock, AGGREGATION, *inputs, patched=ours)


@pytest.mark.parametrize("training", [False, True])
def test_layers_that_each_add_self_loops_share_a_sort(device, training):
    stock, (x, edges, _, _) = pyg.GCN(F, F, 3).to(device).double(), operands(device)
    with torch.set_grad_enabled(training), operator_calls() as calls:
        out = patch(copy.deepcopy(stock))(x, edges)
    torch.testing.assert_close(out, stock(x, edges))
    assert (calls["snapshot_edges"], calls["sort_edges"], calls["aggregate"]) == (1, training, 3)


def test_to_hetero(device):
    counts, relations = {"a": 9, "b": 5}, [("a", "to", "b"), ("b", "to", "a")]
    x = {kind: torch.randn(count, F, device=device) for kind, count in counts.items()}
    edges = {
        relation: random_edges(counts[relation[0]], counts[relation[2]], 20, device)
        for relation in relations
    }
    model = pyg.to_hetero(patch(pyg.GraphSAGE(F, F, 2)), (list(counts), relations)).to(device)
    assert {row.message for row in explain(model, x, edges)} == {"mean(x_j)"}
    torch.testing.assert_close(model(x, edges), unpatch(model)(x, edges))
