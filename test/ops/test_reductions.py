"""Max and min aggregation, and weighted or averaged GINE messages."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import (
    FLOATS,
    INTERPRETED,
    Call,
    aggregations,
    assert_rounded_once,
    dyadic,
    operator_calls,
    random_edges,
    star,
    threads,
)

import fused_ops
from fused_ops import gin_aggregate, gine_aggregate, reference

pytestmark = pytest.mark.kernel
MESSAGES = ["x", "w*x", "x+e", "relu(x+e)", "w*(x+e)", "w*relu(x+e)"]
CASES = [(message, reduce) for message in MESSAGES for reduce in ("max", "min")]
CASES += [("w*(x+e)", "sum"), ("w*relu(x+e)", "sum"), ("w*relu(x+e)", "mean"), ("x+e", "mean")]
if INTERPRETED:  # which takes seconds for each
    CASES = [("x", "min"), ("w*relu(x+e)", "max"), ("w*relu(x+e)", "mean")]


def aggregate(message, reduce, x, edges, weight, attr, namespace=fused_ops, **options):
    options |= {"edge_weight": weight if "w" in message else None, "reduce": reduce}
    if "+e" not in message:
        return namespace.gin_aggregate(x, edges, **options)
    return namespace.gine_aggregate(x, edges, attr, relu="relu" in message, **options)


def assert_matches_reference(call, dtype, slack):
    call, leaves = call.with_leaves()
    wide, wide_leaves = call.with_leaves(torch.float64)
    wide.kwargs["out_dtype"] = torch.float64
    out, exact = call.run(), wide.run(reference)
    is_mean = call.kwargs["reduce"] == "mean"
    assert_rounded_once(out, exact, call.kwargs.get("out_dtype") or dtype, slack * is_mean)
    grad = torch.randint_like(out, -2, 3)
    grads = torch.autograd.grad(out, leaves, grad, materialize_grads=True)
    wanted = torch.autograd.grad(exact, wide_leaves, grad.double(), materialize_grads=True)
    for leaf, ours, theirs in zip(leaves, grads, wanted, strict=True):
        assert_rounded_once(ours, theirs, leaf.dtype, slack * (call.kwargs["reduce"] != "sum"))


@pytest.mark.parametrize(("message", "reduce"), CASES)
@given(data=st.data())
def test_values_and_gradients(device, message, reduce, data):
    dtype = data.draw(st.sampled_from(FLOATS))
    variant = "gine" if "relu" in message else "gine without relu" if "+e" in message else "sum"
    name, kwargs = data.draw(aggregations(variant, dtype, device))
    if "w" in message:
        graph = kwargs["graph"]
        count = graph.shape[1] if torch.is_tensor(graph) else graph.num_edges
        kwargs["edge_weight"] = dyadic(count, dtype=dtype, device=device)
    assert_matches_reference(Call(name, kwargs | {"reduce": reduce}), dtype, 2e-4)


@pytest.mark.big
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_width(device, dtype):
    edges = random_edges(20, 20, 90, device)
    for width in [*range(1, 70 if device == "cpu" else 5), 128, 300, 600]:
        kwargs = {"x": dyadic(20, width, dtype=dtype, device=device), "graph": edges}
        assert_matches_reference(Call("gin_aggregate", kwargs | {"reduce": "max"}), dtype, 1e-5)


@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
@pytest.mark.parametrize(
    ("values", "result", "shares"),
    [
        ([3, 3], 3, [0.5, 0.5]),
        ([0, -1], 0, [1, 0]),
        ([-2, -3], -2, [1, 0]),
        ([0.0, -0.0], 0, [0.5, 0.5]),
        ([-torch.inf, -torch.inf], -torch.inf, [0.5, 0.5]),
        ([1, torch.inf], torch.inf, [0, 1]),
        ([torch.inf, torch.nan, 1, torch.nan], torch.nan, [0, 0.5, 0, 0.5]),
    ],
)
def test_ties_infinities_and_nan(device, reduce, sign, values, result, shares):
    x = (sign * torch.tensor([9.0, *values], device=device))[:, None].requires_grad_()
    out = gin_aggregate((x, None), star(len(values), device), reduce=reduce)
    assert_rounded_once(out[:, 0], x.new_tensor([sign * result] + [0] * len(values)))
    assert torch.autograd.grad(out.sum(), x)[0][:, 0].tolist() == [0, *shares]


def test_ties_are_found_before_rounding(device):
    x = torch.full((3, 4), 256.0, dtype=torch.bfloat16, device=device)
    attr = x.new_tensor([[0.25], [0.5]]).repeat(1, 4).requires_grad_()
    out = gine_aggregate((x, None), star(2, device), attr, reduce="max")
    assert out[0].tolist() == [256] * 4
    assert torch.autograd.grad(out.sum(), attr)[0].tolist() == [[0] * 4, [1] * 4]


def test_a_weighted_mean_divides_by_the_number_of_edges(device):
    x, weight = torch.ones(3, 1, device=device), torch.tensor([[2.0], [4]], device=device)
    out = gine_aggregate((x, None), star(2, device), x[:2] * 0, edge_weight=weight, reduce="mean")
    assert out.tolist() == [[3], [0], [0]]


@pytest.mark.parametrize(("message", "reduce"), [("x", "max"), ("w*relu(x+e)", "min")])
def test_hubs_in_both_directions_and_the_same_bits_on_any_threads(device, message, reduce):
    count = 400 if INTERPRETED else 60_000
    edges = (torch.rand(2, count, device=device) ** 8 * 9).long()
    inputs = [dyadic(*shape, device=device) for shape in ((9, 6), (count,), (count, 6))]
    grad = torch.randn_like(inputs[0])

    def run(namespace, dtype):
        x, weight, attr = leaves = [
            tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs
        ]
        out = aggregate(message, reduce, x, edges, weight, attr, namespace)
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype), materialize_grads=True)

    first = run(fused_ops, torch.float32)
    for ours, exact in zip(first, run(reference, torch.float64), strict=True):
        assert_rounded_once(ours, exact, torch.float32, 1e-4)
    for workers in [] if INTERPRETED else [2, 7]:
        with threads(workers):
            torch.testing.assert_close(run(fused_ops, torch.float32), first, rtol=0, atol=0)


@pytest.mark.big
def test_nothing_the_size_of_the_messages_is_made(device):
    x = torch.randn(50, 64, device=device, requires_grad=True)
    edges, attr = random_edges(50, 50, 4000, device), torch.randn(4000, 64, device=device)
    weight = torch.randn(4000, device=device, requires_grad=True)
    with torch.autograd.profiler.profile(profile_memory=True, use_device=None) as profile:
        gine_aggregate(x, edges, attr, edge_weight=weight, reduce="max").sum().backward()
    largest = max(
        max(event.cpu_memory_usage, event.device_memory_usage) for event in profile.function_events
    )
    assert 0 < largest < attr.nbytes / 4


@pytest.mark.big
def test_the_operators_of_a_step(device):
    x = torch.randn(9, 4, device=device, requires_grad=True)
    with operator_calls() as calls:
        gin_aggregate(x, random_edges(9, 9, 20, device), reduce="max").sum().backward()
    assert calls == {"sort_edges": 2, "aggregate_extreme": 1, "aggregate_winners": 1}


@pytest.mark.parametrize(("message", "reduce"), [("x+e", "sum"), ("w*relu(x+e)", "max")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_call_gives_the_gradients_of_nodes_and_edges(device, message, reduce, dtype):
    edges = (torch.rand(2, 300, device=device) ** 4 * 9).long()  # with long rows
    x = torch.randn(9, 8, dtype=dtype, device=device, requires_grad=True)
    attr = torch.randn(300, 8, device=device, requires_grad=True)
    weight = torch.randn(300, device=device)
    out = aggregate(message, reduce, x, fused_ops.Graph(edges, 9), weight, attr)
    grad = torch.randn_like(out)
    apart = [torch.autograd.grad(out, leaf, grad, retain_graph=True)[0] for leaf in (x, attr)]
    with operator_calls() as calls:
        together = torch.autograd.grad(out, (x, attr), grad)
    assert calls == {"aggregate_with_messages": 1}
    torch.testing.assert_close(list(together), apart, rtol=0, atol=0)
