"""Hand-written layers: each spelling of a message, each near miss, and what `message` may do."""

import gc

import pytest
import torch
import torch_geometric.nn as pyg
from fallbacks import expect_fallback
from hypothesis import given
from hypothesis import strategies as st
from patch_samples import AGGREGATION, STOCK, E, F, N, check, operands
from samples import operator_calls
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex

from fused_ops import Graph, explain, patch, unpatch
from fused_ops.pyg import lazy


class Layer(pyg.MessagePassing):
    def __init__(self, function, **options):
        super().__init__(**options)
        self.function = function

    def forward(self, x, edge_index, w, e):
        return self.propagate(edge_index, x=x, w=w, e=e)

    def message(self, x_j, w, e):
        return self.function(x_j, w, e)


def added_in_place(x_j, w, e):
    x_j += e
    x_j.relu_()
    x_j *= w[:, None]
    return x_j


def asks_for_sizes(x_j, w, e):
    assert isinstance(x_j, Tensor)
    assert (x_j.size(-1), x_j.shape[-2], x_j.dtype, x_j.device) == (F, len(e), e.dtype, e.device)
    return x_j + e


SPELLINGS = [
    ("x_j", lambda x_j, w, e: x_j),
    ("w * x_j", lambda x_j, w, e: w.view(-1, 1) * x_j),
    ("w * x_j", lambda x_j, w, e: torch.mul(x_j, w.sigmoid().unsqueeze(-1))),
    ("w * x_j", lambda x_j, w, e: x_j.mul_(w.detach()[:, None])),
    ("x_j + e", lambda x_j, w, e: e.sin() + x_j),
    ("x_j + e", asks_for_sizes),
    ("relu(x_j + e)", lambda x_j, w, e: functional.relu(x_j + e)),
    ("relu(x_j + e)", lambda x_j, w, e: torch.relu(torch.add(x_j, e))),
    ("relu(x_j + e)", lambda x_j, w, e: nn.ReLU(inplace=True)(x_j.add(e))),
    ("w * (x_j + e)", lambda x_j, w, e: (x_j + e) * w[:, None]),
    ("w * relu(x_j + e)", lambda x_j, w, e: w.view(-1, 1) * (x_j + e).relu()),
]


@pytest.mark.parametrize(("formula", "function"), SPELLINGS)
@given(data=st.data())
def test_each_spelling_is_fused(device, formula, function, data):
    def either(*options):
        return data.draw(st.sampled_from(options))

    aggr, flow = either("sum", "mean", "max", "min"), either("source_to_target", "target_to_source")
    x, edges, w, e = inputs = operands(device, either((), (2,)), either(E, 0))
    if aggr in ("max", "min"):  # torch counts its own zero fill among the ties
        inputs = (x.detach().abs() + 9).requires_grad_(), edges, w, e
    layer = Layer(function, aggr=aggr, flow=flow)
    graph = either(None, Graph(edges, N), EdgeIndex(edges, sparse_size=(N, N)))
    with torch.set_grad_enabled(either(True, False)):
        check(layer, AGGREGATION, *inputs, graph=graph, tolerance=1e-9)
    assert explain(patch(layer), *inputs)[0].message == f"{aggr}({formula})"


def test_operations_in_place_change_the_value_itself(device):
    inputs = operands(device)
    with torch.no_grad():  # the stock backward pass could not follow these writes
        check(Layer(added_in_place), AGGREGATION, *inputs)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, grad: -grad)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


def hooked(x_j, w, e):
    out = x_j + e
    x_j.register_hook(lambda grad: 3 * grad)
    return out


def without_gradient(x_j, w, e):
    with torch.no_grad():
        constant = x_j + e
    return constant * w[:, None]


def written_after_use(x_j, w, e):
    out = x_j + e
    x_j.zero_()
    return out + x_j


def scripted(x_j, w, e):
    return torch.jit.CompilationUnit("def f(x):\n    return x.sin() * x\n").f(x_j + e)


NEAR_MISSES = {
    "a weight per feature": lambda x_j, w, e: w[:F] * x_j,
    "a weight per element": lambda x_j, w, e: e * x_j,
    "a number": lambda x_j, w, e: 2 * x_j + 1,
    "a broadcast edge feature": lambda x_j, w, e: x_j + e[0],
    "alpha": lambda x_j, w, e: torch.add(x_j, e, alpha=2),
    "weight, then feature": lambda x_j, w, e: w[:, None] * x_j + e,
    "weight, then relu": lambda x_j, w, e: (w[:, None] * (x_j + e)).relu(),
    "two features": lambda x_j, w, e: (x_j + e).relu() + e,
    "relu alone": lambda x_j, w, e: x_j.relu(),
    "itself": lambda x_j, w, e: x_j + x_j,
    "attention": lambda x_j, w, e: x_j.sum(-1, keepdim=True).sigmoid() * x_j,
    "a list": lambda x_j, w, e: torch.cat([x_j, x_j + e], -1),
    "no x_j": lambda x_j, w, e: e,
    "into the other operand": lambda x_j, w, e: e.clone().add_(x_j),
    "a custom function": lambda x_j, w, e: Reverse.apply(x_j),
    "one that saves": lambda x_j, w, e: Square.apply((x_j + e).relu() * w[:, None]) + x_j,
    "a checkpoint": lambda x_j, w, e: checkpoint(torch.sin, x_j + e, use_reentrant=False),
    "a hook": hooked,
    "no_grad": without_gradient,
    "written after use": written_after_use,
    "TorchScript": scripted,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_stock(device, name):
    check(Layer(NEAR_MISSES[name]), STOCK, *operands(device), tolerance=1e-9)


def test_a_vector_as_long_as_both_edges_and_features_weights_the_features():
    check(Layer(lambda x_j, w, e: w * x_j), STOCK, *operands(edges=F))


@pytest.mark.parametrize("kept", [0, 1, 2])
@expect_fallback()
def test_a_value_that_is_kept_is_the_real_tensor(device, kept):
    def run(change):
        seen = []

        def function(x_j, w, e):
            values = x_j, x_j + e
            values += (values[1].relu(),)
            seen.append(values[kept])
            return values[2]

        out = change(Layer(function))(*inputs)
        assert [type(value) for value in seen] == [Tensor]
        return seen, torch.autograd.grad(out.sin().sum(), [*seen, inputs[0]])

    inputs = operands(device)
    torch.testing.assert_close(run(patch), run(unpatch))


def test_message_runs_once_and_sees_the_layer_as_it_is(device):
    class Counting(Layer):
        def message(self, x_j, w, e):
            self.calls.append(self)
            return x_j + e if self.with_features else x_j.cos()

    layer, inputs = patch(Counting(None)), operands(device)
    for layer.with_features in (True, False, True):
        layer.calls = []
        with operator_calls() as calls, expect_fallback(when=not layer.with_features):
            layer(*inputs)
        assert (layer.calls, calls["aggregate"]) == ([layer], layer.with_features)


def test_a_write_that_would_come_too_early_is_an_error():
    def function(x_j, w, e):
        out = x_j + (scratch := e.clone())
        scratch.zero_()
        return out

    with pytest.raises(RuntimeError, match="wrote in place to a tensor that it had already"):
        patch(Layer(function))(*operands())


@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_x_may_be_written_before_the_backward_pass(device, aggr):
    def gradients(layer):
        hidden = x + 9
        hidden += layer(hidden, edges, w, e)
        return torch.autograd.grad(hidden.sum(), (x, w))

    (x, edges, w, e), layer = operands(device), Layer(SPELLINGS[1][1], aggr=aggr)
    expected = gradients(layer)
    with operator_calls() as calls:
        torch.testing.assert_close(gradients(patch(layer)), expected)
    assert calls


class Identity(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, grad: grad)


class StraightThrough(torch.autograd.Function):
    """It never reads the value to which it passes the gradient."""

    forward = staticmethod(lambda _, unread, value: value.clone())
    backward = staticmethod(lambda _, grad: (grad, None))


@expect_fallback()
def test_a_residual_after_a_custom_function(device):
    layer = patch(Layer(lambda x_j, w, e: Identity.apply(w * x_j)))
    x, w = torch.tensor([[1.0], [10]], device=device), torch.ones(2, 1, device=device)
    x += layer(x, torch.tensor([[0, 1], [1, 0]], device=device), w.requires_grad_(), None)
    x.sum().backward()
    assert w.grad.flatten().tolist() == [1, 10]


CUSTOM_USES = {
    "returned": lambda value, e: Identity.apply(value),
    "saved": lambda value, e: Square.apply(value),
    "never read": lambda value, e: StraightThrough.apply(value, e),
    "also used itself": lambda value, e: value * Identity.apply(value),
}


@pytest.mark.parametrize("use", CUSTOM_USES)
@pytest.mark.parametrize("written", ["x", "w", "e"])
@expect_fallback()
def test_a_write_after_a_custom_function_changes_no_gradient(device, use, written):
    def gradients(layer, write):
        inputs = {"x": x * 1, "edges": edges, "w": w * 1, "e": e * 1}
        out = layer(*inputs.values())
        if write:
            inputs[written].zero_()
        leaves = x, w, e
        first = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        total = sum(grad.square().sum() for grad in first)
        return first, torch.autograd.grad(total, leaves)

    def function(x_j, w, e):
        return CUSTOM_USES[use](w[:, None] * (x_j + e).relu(), e)

    x, edges, w, e = operands(device)
    expected = gradients(Layer(function), write=False)
    try:
        actual = gradients(patch(Layer(function)), write=True)
    except RuntimeError:  # which is right only where the stock layer refuses too
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradients(Layer(function), write=True)
    else:
        torch.testing.assert_close(actual, expected)


def test_a_call_leaves_no_garbage():
    def count_tapes():
        return sum(type(found) in (lazy.Tape, lazy.Step) for found in gc.get_objects())

    layer, inputs = patch(Layer(SPELLINGS[-1][1])), operands()
    gc.collect()
    before = count_tapes()  # other tests may have left some
    gc.disable()
    try:
        layer(*inputs).sum().backward()
        assert count_tapes() == before
    finally:
        gc.enable()
