"""Attention's operators against float64."""

import math

import pytest
import torch
from attention_samples import KINDS, attend
from hypothesis import given
from hypothesis import strategies as st
from samples import (
    FLOATS,
    INTERPRETED,
    LAYOUTS,
    Call,
    assert_rounded_once,
    dyadic,
    edge_lists,
    laid_out,
    one_of,
    random_edges,
    star,
    threads,
)

import fused_ops
from fused_ops import reference

pytestmark = pytest.mark.kernel
LINEAR = ["gat_scores", "gatv2_scores", "dot_scores", "aggregate_heads"]
FUNCTIONS = [*LINEAR, "edge_softmax"]


def call_of(name, graph, size, heads, width, features, with_attr=True):
    """`features(*shape)` makes each operand. With dyadic ones, all but a softmax is exact."""
    (num_src, num_dst), row = size, (heads,) if name == "gat_scores" else (heads, width)
    count = graph.num_edges if isinstance(graph, fused_ops.Graph) else graph.shape[1]
    if name == "edge_softmax":
        return Call(name, {"scores": features(count, heads), "graph": graph, "num_nodes": num_dst})
    x_src, x_dst = features(num_src, *row), features(num_dst, *row)
    kwargs = {
        "gat_scores": {"x": (x_src, x_dst), "negative_slope": 0.25},
        "gatv2_scores": {"x": (x_src, x_dst), "att": features(1, *row), "negative_slope": 0.25},
        "dot_scores": {"query": x_dst, "key": x_src, "scale": 0.5},
        "aggregate_heads": {"x": x_src, "weights": features(count, heads), "num_nodes": num_dst},
    }[name]
    attr = features(count, *row) if with_attr else None
    return Call(name, kwargs | {"graph": graph, "edge_attr": attr})


@st.composite
def calls(draw, name, dtype, device):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    size = [draw(one_of(9, 0, 1, 2, 40, 130, interpreted_up_to=9)) for _ in range(2)]
    # Each new tile shape is a compilation on a GPU.
    shapes = [(4, 32), (1, 7), (3, 75), (8, 8), (2, 0), (0, 4), (40, 1), (1, 260), (2, 2)]
    heads, width = draw(st.sampled_from([(2, 4), (3, 3), (1, 1)] if INTERPRETED else shapes))

    def features(*shape):
        layout = draw(st.sampled_from(["dense", *LAYOUTS]))
        return laid_out(dyadic(*shape, dtype=dtype, device=device), layout)

    edges = draw(edge_lists(*size, device))
    graph = fused_ops.Graph(edges, size) if draw(st.booleans()) else edges
    return call_of(name, graph, size, heads, width, features, draw(st.booleans()))


def assert_right_in_both_passes(call, slack=0.0):
    (ours, leaves), (wide, wide_leaves) = call.with_leaves(), call.with_leaves(torch.float64)
    out, exact = ours.run(), wide.run(reference)
    assert_rounded_once(out, exact, call.run(reference).dtype, slack)
    grad = dyadic(*out.shape, dtype=out.dtype, device=out.device)
    grads = torch.autograd.grad(out, leaves, grad)
    exact_grads = torch.autograd.grad(exact, wide_leaves, grad.double())
    for leaf, found, expected in zip(leaves, grads, exact_grads, strict=True):
        assert_rounded_once(found, expected, leaf.dtype, slack)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
@given(data=st.data())
def test_values_and_gradients_are_rounded_once(name, dtype, device, data):
    slack = 0.0 if name in LINEAR else 1e-13 if dtype == torch.float64 else 2e-6
    assert_right_in_both_passes(data.draw(calls(name, dtype, device)), slack)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@given(
    rows=one_of(70, 0, 1, 64, 200, interpreted_up_to=70),
    row=st.sampled_from([(2, 4), (3, 3)] if INTERPRETED else [(4, 32), (1, 7), (2, 260), (2, 0)]),
    layout=st.sampled_from(LAYOUTS),
)
def test_the_terms_of_gat_are_rounded_once(dtype, rows, row, layout, device):
    operands = [laid_out(dyadic(n, *row, dtype=dtype, device=device), layout) for n in (rows, 1, 1)]
    leaves = [x.detach().requires_grad_() for x in operands]
    x, *vectors = wide = [x.detach().double().requires_grad_() for x in operands]
    terms = torch.stack(torch.ops.fused_ops.head_terms(*leaves))
    exact = torch.stack([(x * vector).sum(-1) for vector in vectors])
    assert_rounded_once(terms, exact, torch.promote_types(dtype, torch.float32))
    grad = dyadic(*terms.shape, dtype=terms.dtype, device=device)
    grads = (
        torch.autograd.grad(terms, leaves, grad),
        torch.autograd.grad(exact, wide, grad.double()),
    )
    for found, expected in zip(*grads, strict=True):
        assert_rounded_once(found, expected, dtype)


def hubs(device, count):
    """Two hubs in each order of the edges, between short rows and empty ones."""
    edges = random_edges(30, 30, count, device)
    edges[1, : count // 2], edges[1, count // 2 : count * 7 // 8] = 3, 33
    edges[0, ::2] = 5
    return edges[:, torch.randperm(count, device=device)]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_hubs_are_split_and_put_together(name, device):
    def features(*shape):
        return torch.randint(-2, 3, shape, device=device) / 2

    edges = hubs(device, 400 if INTERPRETED else 70_000)
    call = call_of(name, edges, (40, 40), 3, 4, features)
    assert_right_in_both_passes(call, 0.0 if name in LINEAR else 1e-9 * (1 + 100 * INTERPRETED))


@pytest.mark.big
@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_layer_is_accurate_and_the_same_with_any_threads(kind, device):
    graph = fused_ops.Graph(torch.cat([hubs(device, 70_000), star(899, device)], 1), 900)
    x, grad = torch.randn(2, 900, 4, 32, device=device)

    def both_passes(x, att, namespace=fused_ops):
        att = att if kind == "gatv2" else att.expand_as(x)  # torch's own sums vary with threads
        x, att = x.clone().requires_grad_(), att.clone().requires_grad_()
        out = attend(kind, x, att, graph, namespace)
        return out, *torch.autograd.grad(out, [x, att], grad.to(out.dtype))

    att, results = torch.randn(1, 4, 32, device=device) / 4, []
    for count in (1, 3):
        with threads(count):
            results.append(both_passes(x, att))
    exact = both_passes(x.double(), att.double(), reference)
    for first, second, expected in zip(*results, exact, strict=True):
        assert torch.equal(first, second)
        assert (first - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.big
def test_the_weights_of_a_vast_hub_sum_to_one(device):
    count = 3_000_000
    weights = fused_ops.edge_softmax(torch.rand(count, device=device), star(count, device), 1)
    assert abs(weights.double().sum().item() - 1) < 5e-7


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the interpreter
@pytest.mark.parametrize("padding", [0, 200 if INTERPRETED else 20_000])
def test_extreme_scores_give_what_torch_gives(padding, device):
    """With `padding` they lie in one piece of a hub, whose others hold nothing but -inf."""
    inf, nan = math.inf, math.nan
    rows = [
        [1e4, -1e4, 1e4],
        [-1e4, -1e4, -1e4],
        [-inf, 0, 1],
        [-inf] * 3,
        [inf, 0, 1],
        [0, nan, 1],
    ]
    scores = torch.cat([torch.full((padding, len(rows)), -inf), torch.tensor(rows).t()]).to(device)
    weights = fused_ops.edge_softmax(scores, star(len(scores), device), 1)
    torch.testing.assert_close(weights, scores.softmax(0), equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_node_with_no_edges_gets_zeros_and_spoils_nothing(kind, device):
    x, att = torch.randn(5, 2, 4, device=device), torch.randn(1, 2, 4, device=device)
    x[4] = math.nan
    x.requires_grad_(), att.requires_grad_(kind == "gatv2")
    out = attend(kind, x, att, star(3, device))
    out.sum().backward()
    assert out[0].isfinite().all()
    assert not out[1:].any()
    assert x.grad.isfinite().all()
    assert kind != "gatv2" or att.grad.isfinite().all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operands_may_differ_in_dtype(name, device):
    dtypes = iter([torch.bfloat16, torch.float32, torch.float16] * 3)

    def features(*shape):
        return dyadic(*shape, dtype=next(dtypes), device=device)

    call = call_of(name, random_edges(9, 7, 50, device), (9, 7), 2, 8, features)
    assert_right_in_both_passes(call, 0.0 if name in LINEAR else 2e-6)


def test_defaults(device):
    x, edges = dyadic(9, 2, 4, device=device), random_edges(9, 9, 50, device)
    keys, queries = x[edges[0]], x[edges[1]]
    assert torch.equal(fused_ops.dot_scores(x, x, edges), (keys * queries).sum(-1) / 2)
    leaked = torch.nn.functional.leaky_relu(keys + queries, 0.2)
    torch.testing.assert_close(fused_ops.gatv2_scores(x, edges, x[0]), (leaked * x[0]).sum(-1))
    with torch.autocast(device, torch.bfloat16):
        assert fused_ops.aggregate_heads(x, edges, keys[..., 0]).dtype == torch.bfloat16
        assert fused_ops.dot_scores(x, x, edges).dtype == torch.float32
