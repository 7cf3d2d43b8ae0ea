"""Higher derivatives, forward mode, torch.func and checkpointing."""

import pytest
import torch
from samples import operator_calls, random_edges
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import GINEConv
from torch_geometric.nn.models import GIN

import fused_ops
from fused_ops import Graph, reference
from fused_ops.ops.pool import pool
from fused_ops.reference.pool import pool as reference_pool

ops = torch.ops.fused_ops
# Each takes a namespace, a graph of 5 nodes and 12 edges, and tensors of the shapes beside it.
CASES = {
    "col_sum": (lambda m, g, x: m.col_sum(x, 2), [(5, 3)]),
    "sum": (lambda m, g, x, eps: m.gin_aggregate(x, g, eps), [(5, 3), ()]),
    "mean": (lambda m, g, x, eps: m.gin_aggregate(x, g, eps, reduce="mean"), [(2, 5, 3), (1,)]),
    "weighted": (lambda m, g, x, w: m.gin_aggregate(x, g, 0.3, edge_weight=w), [(2, 5, 3), (12,)]),
    "bipartite": (lambda m, g, x, y, eps: m.gin_aggregate((x, y), g, eps), [(5, 3), (5, 3), (1,)]),
    "gine": (lambda m, g, x, e, eps: m.gine_aggregate(x, g, e, eps), [(5, 3), (12, 3), ()]),
    "batched gine": (lambda m, g, x, e: m.gine_aggregate((x, None), g, e), [(2, 5, 3), (12, 3)]),
    "max": (lambda m, g, x, eps: m.gin_aggregate(x, g, eps, reduce="max"), [(5, 3), ()]),
    "weighted gine mean": (
        lambda m, g, x, e, w: m.gine_aggregate(x, g, e, edge_weight=w, reduce="mean"),
        [(2, 5, 3), (12, 3), (12,)],
    ),
    "weighted gine min": (
        lambda m, g, x, e, w: m.gine_aggregate(x, g, e, edge_weight=w, reduce="min"),
        [(2, 5, 3), (12, 3), (12,)],
    ),
    "mean pool": (lambda m, g, x: pooled(m, g, x, "mean"), [(12, 3)]),
    "max pool": (lambda m, g, x: pooled(m, g, x, "max"), [(2, 12, 3)]),
    "layer": (lambda m, g, x, a, b: m.gin_layer(x, g, a, None, b, None), [(5, 3), (4, 3), (2, 4)]),
    "gat": (lambda m, g, x, y, e: m.gat_scores((x, y), g, e), [(5, 2), (5, 2), (12, 2)]),
    "gatv2": (
        lambda m, g, x, att, e: m.gatv2_scores((x, x.cos()), g, att, e),
        [(5, 2, 2), (2, 2), (12, 2, 2)],
    ),
    "dot": (lambda m, g, q, k, e: m.dot_scores(q, k, g, e), [(5, 2, 1), (5, 2, 1), (12, 2, 1)]),
    "softmax": (lambda m, g, scores: m.edge_softmax(scores, g, 5), [(12, 2)]),
    "heads": (
        lambda m, g, x, w, e: m.aggregate_heads(x, g, w, e),
        [(5, 2, 1), (12, 2), (12, 2, 1)],
    ),
}


def pooled(namespace, edges, x, reduce):
    return (pool if namespace is fused_ops else reference_pool)(x, edges[1], 6, reduce)


FORMS = [(name, "tensor") for name in CASES] + [
    (case, "Graph") for case in CASES if "pool" not in case
]


@pytest.fixture(params=FORMS, ids=str)
def case(request, device):
    name, form = request.param
    function, shapes = CASES[name]
    edges = random_edges(5, 5, 12, device)
    graph = Graph(edges, 5) if form == "Graph" else edges
    inputs = tuple(torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes)
    return (
        lambda *args: function(fused_ops, graph, *args),
        lambda *args: function(reference, edges, *args),
        inputs,
    )


def test_gradcheck(case):
    ours, _, inputs = case
    inputs = [tensor.requires_grad_() for tensor in inputs]
    options = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(ours, inputs, check_forward_ad=True, **options)
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True, **options)


def test_torch_func(case):
    ours, theirs, inputs = case
    every = tuple(range(len(inputs)))

    def results(function):
        def loss(*args):
            return function(*args).sin().sum()

        yield func.grad(loss, every)(*inputs)
        yield func.jvp(function, inputs, tuple(tensor.cos() for tensor in inputs))
        yield func.hessian(loss, every)(*inputs)
        yield func.jacfwd(func.jacfwd(loss, every), every)(*inputs)
        yield func.jacrev(func.jacrev(loss, every), every)(*inputs)
        for batched in [every, *((tensor,) for tensor in every)]:
            dims = tuple(-1 if place in batched else None for place in every)
            args = [
                torch.stack([x, x.cos()], -1) if d else x for x, d in zip(inputs, dims, strict=True)
            ]
            yield func.vmap(function, dims)(*args)
            yield func.vmap(func.grad(loss, every), dims)(*args)

    torch.testing.assert_close(list(results(ours)), list(results(theirs)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(case, reentrant):
    ours, theirs, inputs = case
    inputs = [tensor.requires_grad_() for tensor in inputs]
    checkpoint(ours, *inputs, use_reentrant=reentrant).square().sum().backward()
    expected = torch.autograd.grad(theirs(*inputs).square().sum(), inputs)
    torch.testing.assert_close([tensor.grad for tensor in inputs], list(expected))


def test_inference_mode(case):
    ours, theirs, inputs = case
    with torch.inference_mode():
        torch.testing.assert_close(ours(*(tensor.clone() for tensor in inputs)), theirs(*inputs))


def test_a_direct_call_keeps_every_derivative(device):
    x, edges = torch.randn(5, 3, device=device), random_edges(5, 5, 12, device)
    eps = torch.tensor([0.5], device=device)

    def results(function):
        yield func.jvp(lambda x, eps: function(x, edges, eps), (x, eps), (x.cos(), eps))
        yield func.grad(lambda eps: function(x, edges, eps).sum())(eps)
        yield func.vmap(lambda x: function(x, edges, 2))(torch.stack([x, -x]))
        yield func.vmap(lambda edges: function(x, edges))(torch.stack([edges, edges.flip(0)]))
        with forward_ad.dual_level():
            yield forward_ad.unpack_dual(function(forward_ad.make_dual(x, x), edges)).tangent

    torch.testing.assert_close(
        list(results(ops.gin_aggregate)), list(results(reference.gin_aggregate))
    )


def test_vmap_makes_one_call(device):
    x, edges = torch.randn(7, 5, 3, device=device), random_edges(5, 5, 12, device)
    with operator_calls() as calls:
        func.vmap(lambda x: fused_ops.col_sum(fused_ops.gin_aggregate(x, edges)))(x)
    assert calls == {"sort_edges": 1, "aggregate": 1, "col_sum": 1}


def test_the_reverse_is_sorted_once_and_only_for_a_gradient(device):
    graph, x = Graph(random_edges(5, 5, 12, device), 5), torch.randn(5, 3, device=device)
    eps = torch.zeros((), device=device, requires_grad=True)
    with operator_calls() as calls:
        fused_ops.gin_aggregate(x, graph, eps).sum().backward()
    assert calls["sort_edges"] == 0
    with operator_calls() as calls:
        for _ in range(3):
            fused_ops.gin_aggregate(x.requires_grad_(), graph).sum().backward()
    assert (calls["sort_edges"], calls["aggregate"]) == (1, 6)


@pytest.mark.parametrize("learn_eps", [False, True])
def test_features_are_saved_only_for_the_gradient_of_eps(learn_eps):
    x, eps = torch.randn(5, 3, requires_grad=True), torch.zeros(1, requires_grad=learn_eps)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        fused_ops.gin_aggregate(x, random_edges(5, 5, 12), eps)
    assert any(tensor.shape == x.shape for tensor in saved) == learn_eps


@pytest.mark.parametrize("gine", [False, True])
def test_a_patched_model_under_torch_func(device, gine):
    model = (
        GINEConv(torch.nn.Linear(3, 2), train_eps=True) if gine else GIN(3, 4, 2, train_eps=True)
    )
    model = model.to(device, torch.float64)
    x = torch.randn(5, 3, dtype=torch.float64, device=device)
    rest = random_edges(5, 5, 12, device), *([x.new_empty(12, 3).normal_()] if gine else [])
    parameters = {name: value.detach() for name, value in model.named_parameters()}

    def loss(parameters, x):
        return func.functional_call(model, parameters, (x, *rest)).sin().sum()

    def results():
        yield func.vmap(func.grad(loss), (None, 0))(parameters, torch.stack([x, -x]))
        yield func.hessian(loss, 1)(parameters, x)
        yield func.jvp(loss, (parameters, x), (parameters, x))
        with torch.no_grad(), forward_ad.dual_level():
            yield forward_ad.unpack_dual(loss(parameters, forward_ad.make_dual(x, x))).tangent

    expected = list(results())
    fused_ops.patch(model)
    with operator_calls() as calls:
        torch.testing.assert_close(list(results()), expected)
    assert calls["aggregate"] >= 4


def test_vmap_does_not_copy_edge_features_for_each_sample():
    xs, edges, attr = (
        torch.randn(8, 2, 10, 16),
        random_edges(10, 10, 2000),
        torch.randn(2, 2000, 16),
    )
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        out = torch.vmap(lambda x: fused_ops.gine_aggregate(x, edges, attr))(xs)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.function_events) < attr.nbytes
    torch.testing.assert_close(out, reference.gine_aggregate(xs, edges, attr), rtol=1e-4, atol=1e-4)
