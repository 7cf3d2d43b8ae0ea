"""The public functions under TorchScript's tracer, torch.fx, ONNX export and FlopCounterMode."""

import pytest
import torch
import torch_geometric.nn as pyg
from samples import dyadic, operator_calls, random_edges
from torch import nn
from torch.export import Dim
from torch.utils.flop_counter import FlopCounterMode

import fused_ops
from fused_ops import Graph, reference

ops = torch.ops.fused_ops
W = torch.arange(16.0).view(4, 4) / 16
CALLS = {
    "col_sum": lambda m, x, edges, e: m.col_sum(x),
    "sum": lambda m, x, edges, e: m.gin_aggregate(x, edges, 0.5),
    "no self term": lambda m, x, edges, e: m.gin_aggregate((x, None), edges, reduce="add"),
    "a Graph": lambda m, x, edges, e: m.gin_aggregate((x, None), Graph(edges, x.shape[0])),
    "mean": lambda m, x, edges, e: m.gin_aggregate(x, edges, edge_weight=e[:, 0], reduce="mean"),
    "gine": lambda m, x, edges, e: m.gine_aggregate(x, edges, e, x[0, 0]),
    "max": lambda m, x, edges, e: m.gin_aggregate(x + 9, edges, reduce="max"),
    "pool": lambda m, x, edges, e: m.pool(e + x[0], edges[0] % 3, 3, "mean"),
    "lookup": lambda m, x, edges, e: m.lookup(edges.T % 2, [x, 2 * x]),
    "norm": lambda m, x, edges, e: m.batch_norm(x, W[0], W[1], W[2], W[3], relu=True),
    "layer": lambda m, x, edges, e: m.gin_layer(x, edges, W, None, W, W[0]),
}


def inputs(nodes, edges):
    return dyadic(nodes, 4).requires_grad_(), random_edges(nodes, nodes, edges), dyadic(edges, 4)


class Everything(nn.Module):
    def __init__(self, namespace):
        super().__init__()
        self.namespace = namespace

    def forward(self, x, edges, e):
        direct = ops if self.namespace is fused_ops else reference
        results = [call(self.namespace, x, edges, e) for call in CALLS.values()]
        return *results, direct.col_sum(x), direct.gin_aggregate(x, edges, 0.5)


@pytest.mark.parametrize("name", CALLS)
def test_a_trace_serves_other_sizes_and_gradients(name):
    traced = torch.jit.trace(lambda *args: CALLS[name](fused_ops, *args), inputs(3, 5))
    other = inputs(7, 20)
    outs = traced(*other), CALLS[name](reference, *other)
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), other[0])) for out in outs))


def test_symbolic_trace_keeps_each_function_whole(monkeypatch):
    monkeypatch.delitem(CALLS, "a Graph")  # which must be made outside, and passed in
    traced, given = torch.fx.symbolic_trace(Everything(fused_ops)), inputs(7, 20)
    assert {fused_ops.col_sum, fused_ops.gin_layer} <= {node.target for node in traced.graph.nodes}
    with operator_calls() as calls:
        torch.testing.assert_close(traced(*given), Everything(reference)(*given))
    assert calls["aggregate"] >= 6


def test_to_hetero_takes_a_model_that_calls_them():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = pyg.SAGEConv(4, 4)

        def forward(self, x, edge_index):
            return fused_ops.col_sum(self.layer(x, edge_index))

    (x, edges, _), relation = inputs(7, 20), ("a", "to", "a")
    model = pyg.to_hetero(Model(), (["a"], [relation]))
    expected = model.layer["a__to__a"](x, edges).sum(0)
    torch.testing.assert_close(model({"a": x}, {relation: edges})["a"], expected)


@pytest.mark.parametrize("grad", [False, True])
def test_onnx(grad):
    nodes, edges = Dim("nodes"), Dim("edges")
    with torch.set_grad_enabled(grad):
        program = torch.onnx.export(
            Everything(fused_ops).eval(),
            tuple(tensor.detach() for tensor in inputs(5, 9)),
            dynamic_shapes=({0: nodes}, {1: edges}, {0: edges}),
            dynamo=True,
            verbose=False,
        )
    other = [tensor.detach() for tensor in inputs(7, 20)]
    torch.testing.assert_close(tuple(program(*other)), Everything(reference)(*other))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_products_of_a_layer_are_counted(mode):
    given = inputs(7, 20)
    with mode(), operator_calls() as calls, FlopCounterMode(display=False) as counter:
        CALLS["layer"](fused_ops, *given)
    assert counter.get_total_flops() == 2 * 2 * 7 * 4 * 4
    assert bool(calls["gin_layer"]) == (mode is not torch.enable_grad)
