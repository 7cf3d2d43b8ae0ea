"""Layers share a sort exactly when their edges are equal, on a GPU without a word to the host."""

import pytest
import torch
from samples import INTERPRETED, dyadic, operator_calls, random_edges
from torch import nn

from fused_ops import Graph, gin_aggregate, patch, reference
from fused_ops import graph as graphs
from fused_ops.graph.sharing import shared_graph

pytestmark = pytest.mark.kernel


def patched_layer(**options):
    from torch_geometric.nn import GINConv  # the other tests run where PyG cannot be imported

    return patch(GINConv(nn.Identity(), **options))


def share(layer, edges):
    return shared_graph(layer, edges, (9, 9), False, None, edges)


@pytest.mark.parametrize("same_tensor", [False, True])
def test_equal_edges_are_not_sorted_again(device, same_tensor):
    """The first sort is tampered with, which a second one would undo."""
    first, second = nn.Identity(), nn.Identity()
    edges, x = torch.tensor([[0, 1], [2, 2]], device=device), torch.arange(9.0, device=device)
    share(first, edges)._by_target[-1] = 7
    with operator_calls() as calls:
        graph = share(second, edges if same_tensor else edges.clone())
    on_a_gpu = "refresh_edges_" if same_tensor else "refresh_edges"
    assert calls == {"same_edges" if device == "cpu" and not INTERPRETED else on_a_gpu: 1}
    assert gin_aggregate(x[:, None], graph)[2].item() == 2 + 0 + 7


def test_other_edges_of_the_same_size_leave_the_first_sort_alone(device):
    layers, x = [nn.Identity(), nn.Identity()], dyadic(9, 4, device=device)
    edges = [random_edges(9, 9, 30, device) for _ in layers]
    shared = list(map(share, layers, edges))
    for graph, each in zip(shared, edges, strict=True):
        assert torch.equal(gin_aggregate(x, graph), reference.gin_aggregate(x, each))


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize(
    ("size", "count"),
    [
        ((9, 7), 700),
        pytest.param((16_000, 7), 700, marks=pytest.mark.big),
        pytest.param((300, 5_000_000), 3_000_000, marks=pytest.mark.big),
    ],
)
def test_a_copy_has_both_directions(device, changed, size, count):
    layers, edges = [nn.Identity(), nn.Identity()], random_edges(*size, count, device)
    other = random_edges(*size, count, device) if changed else edges.clone()
    first = shared_graph(layers[0], edges, size, True, None, edges).prepare_backward()
    second = shared_graph(layers[1], other, size, True, None, other).prepare_backward()
    for graph, each in ((first, edges), (second, other)):
        expected = Graph(each, size).prepare_backward()
        for name in ("_edge_index", "_by_target", "_by_source"):
            assert torch.equal(getattr(graph, name), getattr(expected, name))


def test_a_copy_ignores_reversed_edges_that_are_sorted_meanwhile(device, monkeypatch):
    if device == "cpu" and not INTERPRETED:
        pytest.skip("the CPU compares, and makes no copy")

    def as_another_thread_might(*args, original=graphs.call_kernel):
        monkeypatch.undo()
        first.prepare_backward()
        return original(*args)

    layers, edges = [nn.Identity(), nn.Identity()], random_edges(9, 9, 30, device)
    first = share(layers[0], edges)
    monkeypatch.setattr(graphs, "call_kernel", as_another_thread_might)
    second = share(layers[1], edges.clone()).prepare_backward()
    assert torch.equal(second._by_source, first._by_source)


def test_an_unseen_write_is_followed_in_both_directions(device):
    layer = patched_layer(eps=0.25).to(device)
    x, edges = dyadic(300, 4, device=device).requires_grad_(), random_edges(9, 9, 150, device)
    with operator_calls() as calls:
        for axis in (0, 1, 0):
            outs = layer(x, edges), reference.gin_aggregate(x, edges, 0.25)
            results = [(out, *torch.autograd.grad(out, x, x.detach())) for out in outs]
            torch.testing.assert_close(*results, rtol=0, atol=0)
            edges.data[axis, -1] += 100
    assert calls["aggregate"] == 6


def test_no_gradient_stays_no_gradient(device):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda *_: None)

    layer = patched_layer(train_eps=True).to(device)
    x = dyadic(9, 4, device=device).requires_grad_()
    with operator_calls() as calls:
        Stop.apply(layer(x, random_edges(9, 9, 30, device))).sum().backward()
    assert (x.grad, layer.eps.grad, calls["aggregate"]) == (None, None, 1)
