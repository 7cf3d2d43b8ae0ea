"""A patched layer's shortcut on a GPU, held against the way through the dispatcher."""

import contextlib
from unittest import mock

import pytest
import torch
from samples import INTERPRETED, dyadic, laid_out, random_edges
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.nn import GINConv

from fused_ops import Graph, patch, reference
from fused_ops.ops import shortcut

pytestmark = [pytest.mark.kernel, *([] if INTERPRETED else [pytest.mark.cuda])]
DEVICE = "cpu" if INTERPRETED else "cuda"


@pytest.fixture
def launches():
    with mock.patch.object(shortcut, "_launch", wraps=shortcut._launch) as spy:
        yield spy


def the_long_way():
    return torch.device("cpu")  # any mode will do


def make(train_eps=False):
    layer = patch(GINConv(nn.Identity(), eps=0.25, train_eps=train_eps)).to(DEVICE)
    return layer, torch.randn(9, 4, device=DEVICE).requires_grad_(), random_edges(9, 9, 150, DEVICE)


@pytest.mark.parametrize(
    ("dtype", "layout", "train_eps", "prepared"),
    [
        (torch.float32, "dense", False, False),
        (torch.bfloat16, "misaligned", True, False),
        (torch.float16, "transposed", False, True),
        (torch.float64, "padded", True, True),
    ],
)
def test_gives_the_bits_of_the_operator(launches, dtype, layout, train_eps, prepared):
    layer, x, edges = make(train_eps)
    x = laid_out(x.detach().to(dtype), layout).requires_grad_()
    graph = Graph(edges, 9) if prepared else laid_out(edges.int(), "sliced")

    def step():
        out = layer(x, graph)
        return out, *torch.autograd.grad(out, (x, *layer.parameters()), out.detach())

    with the_long_way():
        expected = step()
    assert not launches.called
    torch.testing.assert_close(step(), expected, rtol=0, atol=0)
    assert launches.call_count == 2


def test_follows_an_unseen_write_in_both_directions(launches):
    layer, _, edges = make()
    x = dyadic(300, 4, device=DEVICE).requires_grad_()
    for axis in (0, 1, 0):
        outs = layer(x, edges), reference.gin_aggregate(x, edges, 0.25)
        results = [(out, *torch.autograd.grad(out, x, x.detach())) for out in outs]
        torch.testing.assert_close(*results, rtol=0, atol=0)
        edges.data[axis, -1] += 100
    assert launches.call_count == 6


def test_other_derivatives_are_left_to_the_operator(launches):
    layer, x, edges = make(train_eps=True)
    stock = GINConv(nn.Identity(), eps=0.25, train_eps=True).to(DEVICE)

    def derivatives(layer):
        out = layer(x, edges)
        batch = torch.stack([x, x * x]).detach()
        (batched,) = torch.autograd.grad(out, x, batch, is_grads_batched=True, retain_graph=True)
        (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        second = torch.autograd.grad(first.square().mean(), (x, layer.eps))
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, batch[1]), edges))[1]
        return (
            batched,
            second,
            tangent,
            torch.autograd.grad(layer(x.detach(), edges).sum(), layer.eps),
        )

    torch.testing.assert_close(derivatives(layer), derivatives(stock), rtol=1e-4, atol=1e-2)
    assert launches.called


@pytest.mark.parametrize("train_eps", [False, True])
def test_a_checkpoint_may_recompute_the_other_way(launches, train_eps):
    layer, x, edges = make(train_eps)
    leaves = x, *layer.parameters()
    expected = torch.autograd.grad(layer(x, edges).sum(), leaves)
    ways = contextlib.nullcontext(), FlopCounterMode(display=False)
    for contexts, expected_launches in ((ways, 2), (ways[::-1], 1)):
        launches.reset_mock()
        out = checkpoint(layer, x, edges, use_reentrant=False, context_fn=lambda it=contexts: it)
        torch.testing.assert_close(torch.autograd.grad(out.sum(), leaves), expected, rtol=0, atol=0)
        assert launches.call_count == expected_launches


def test_no_gradient_stays_no_gradient(launches):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda *_: None)

    layer, x, edges = make(train_eps=True)
    Stop.apply(layer(x, edges)).sum().backward()
    assert (x.grad, layer.eps.grad, launches.call_count) == (None, None, 1)


def test_a_write_to_eps_before_the_backward_pass_is_an_error(launches):
    layer, x, edges = make()
    out = layer(x, edges)
    assert launches.called
    layer.eps += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_graph_that_does_not_fit_is_refused(launches):
    layer, x, edges = make()
    with pytest.raises(ValueError, match="size 10"):
        layer(x, Graph(edges, 10))
    graph = Graph(edges, 9)
    graph._by_target = graph._by_target[:-1]
    with pytest.raises(ValueError, match="csr is damaged"):
        layer(x, graph)
    assert not launches.called
