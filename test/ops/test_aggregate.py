"""Values of gin_aggregate and gine_aggregate, and of their gradients."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import (
    FLOATS,
    INTERPRETED,
    VARIANTS,
    aggregations,
    assert_rounded_once,
    dyadic,
    random_edges,
    star,
    threads,
)

from fused_ops import Graph, gin_aggregate, gine_aggregate, reference

pytestmark = pytest.mark.kernel
op = torch.ops.fused_ops.gin_aggregate


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
@given(data=st.data())
def test_values_and_gradients_are_exact_sums_rounded_once(device, variant, dtype, data):
    call, leaves = data.draw(aggregations(variant, dtype, device)).with_leaves()
    wide, wide_leaves = call.with_leaves(torch.float64)
    wide.kwargs["out_dtype"] = torch.float64
    out, exact = call.run(), wide.run(reference)
    slack = 1e-4 if variant == "mean" else 0.0  # a quotient is not exact
    assert_rounded_once(out, exact, call.kwargs["out_dtype"] or dtype, slack)
    assert out.is_contiguous()

    grad = torch.randint_like(out, -2, 3)
    grads = torch.autograd.grad(out, leaves, grad, materialize_grads=True)
    wanted = torch.autograd.grad(exact, wide_leaves, grad.double(), materialize_grads=True)
    for leaf, ours, theirs in zip(leaves, grads, wanted, strict=True):
        assert_rounded_once(ours, theirs, leaf.dtype, slack)


@pytest.mark.big
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_width(device, dtype):
    edges = random_edges(30, 30, 200, device)
    narrow = [*range(1, 140), *range(145, 255, 15)] if device == "cpu" else range(1, 10)
    for width in [*narrow, 255, 256, 300, 512, 1433]:
        x = dyadic(30, width, dtype=dtype, device=device)
        assert_rounded_once(op(x, edges, 0.5), reference.gin_aggregate(x, edges, 0.5))


@pytest.mark.big
@pytest.mark.parametrize("sizes", [(300, 9000, 1433), (3000, 6000, 300), (70_000, 300_000, 128)])
def test_each_kind_of_tile(device, sizes):
    nodes, count, width = sizes
    x, edges = dyadic(nodes, width, device=device), random_edges(nodes, nodes, count, device)
    edges[1, :1000] = 7
    assert_rounded_once(op(x, edges), reference.gin_aggregate(x, edges))


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize("width", [1, 5, 64])
def test_duplicates_and_self_loops_count_each_time(device, index_dtype, width):
    x = torch.tensor([[1.0], [10], [100]], device=device).repeat(1, width)
    edges = torch.tensor([[0, 1, 1, 2], [1, 2, 2, 2]], dtype=index_dtype, device=device)
    assert op(x, edges).t().tolist() == [[1, 11, 220]] * width


@pytest.mark.parametrize("shape", [(4, 3), (0, 3), (4, 0), (1, 1), (0, 4, 3)])
def test_no_edges(device, shape):
    x = dyadic(*shape, device=device)
    assert torch.equal(op(x, random_edges(0, 0, 0, device), 0.5), 1.5 * x)


@pytest.mark.big
@pytest.mark.parametrize(("dtype", "total"), [(torch.bfloat16, 49920), (torch.float16, 49984)])
def test_a_hub_is_rounded_once_forward_and_backward(device, dtype, total):
    x = torch.full((100_001, 8), 0.5, dtype=dtype, device=device)
    x[0] = 0
    edges = star(100_000, device)
    assert op(x, edges)[0].tolist() == [total] * 8

    leaf = torch.zeros_like(x, requires_grad=True)
    (to_hub,) = torch.autograd.grad(op(leaf, edges.flip(0)), leaf, x)
    (from_hub,) = torch.autograd.grad(op(leaf, edges), leaf, x + 1)
    assert to_hub[0].tolist() == [total] * 8
    assert from_hub[0].eq(1).all()
    assert from_hub[1:].eq(2.5).all()


@pytest.mark.big
def test_a_long_sum_does_not_stall(device):
    edges = torch.tensor([[0], [1]], device=device).expand(2, 17_000_000)
    assert op(torch.tensor([[1.0], [0]], device=device), edges).tolist() == [[1], [17_000_000]]


@pytest.mark.big
def test_the_gradient_of_shared_edge_features_does_not_drift(device):
    attr, edge = torch.zeros(1, 1, device=device, requires_grad=True), torch.zeros(2, 1).long()
    out = gine_aggregate(attr.new_ones(10**5, 1, 1), edge.to(device), attr)
    (grad,) = torch.autograd.grad(out, attr, torch.full_like(out, 0.1))
    assert grad.item() == pytest.approx(1e4, rel=1e-6)


@pytest.mark.parametrize("out_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_reach_only_out_neighbours(device, value, out_dtype):
    x = torch.ones(6, 9, device=device)
    x[0] = value
    edges = torch.tensor([[0, 1, 2, 5, 5], [3, 2, 4, 4, 3]], device=device)
    out = op(x, edges, 0.0, out_dtype)
    expected = torch.tensor([value, 1, 2, value, 3, 1], device=device)
    assert_rounded_once(out, expected[:, None].expand(6, 9), out_dtype)


@pytest.mark.big
def test_every_nan_stays_nan_in_bfloat16(device):
    bits = torch.tensor([[0x7F800001, 0x7FFFFFFF, -1, 0x7F808000]], dtype=torch.int32)
    x = bits.view(torch.float32).repeat(1, 5).to(device)
    assert op(x, random_edges(0, 0, 0, device), 0.0, torch.bfloat16).isnan().all()


@pytest.mark.big
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_conversions_match_torch_on_every_value(device, dtype):
    none = random_edges(0, 0, 0, device)
    every = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(-1, 64)
    assert_rounded_once(op(every, none, 0.0, torch.float32), every.float())
    for factor in (1 + 2**-8, 1 + 2**-11, 1.37):  # ties, and the ground between them
        x = every.float() * factor
        assert_rounded_once(op(x, none, 0.0, dtype), x, dtype)


def test_float16_may_pass_its_largest_value_on_the_way(device):
    x = torch.tensor([[2.0], [60000], [60000], [-60000], [-60000]], device=device).half()
    assert op(x, star(4, device))[0].item() == 2


@pytest.mark.parametrize("as_tensor", [False, True])
def test_one_plus_eps_is_formed_in_float32(device, as_tensor):
    eps = torch.tensor(0.003, device=device) if as_tensor else 0.003
    x = torch.full((1, 4), 128.0, dtype=torch.bfloat16, device=device)
    out = op(x, random_edges(0, 0, 0, device), eps, torch.float32)
    torch.testing.assert_close(out, torch.full_like(out, 128.384))


def test_relu_has_gradient_zero_at_zero_and_passes_nan(device):
    x = torch.tensor([[1.0, 1, 1, 1], [0, 0, 0, 0]], device=device, requires_grad=True)
    attr = torch.tensor([[-1, -2, 1, torch.nan]], device=device, requires_grad=True)
    edges = torch.tensor([[0], [1]], device=device)
    out = gine_aggregate(x, edges, attr)
    assert_rounded_once(out[1], torch.tensor([0, 0, 2, torch.nan], device=device))
    ours = torch.autograd.grad(out.sum(), (x, attr))
    theirs = torch.autograd.grad(reference.gine_aggregate(x, edges, attr).sum(), (x, attr))
    assert ours[1].tolist() == [[0, 0, 1, 1]]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.big
@pytest.mark.parametrize("variant", ["sum", "weighted", "gine"])
def test_accurate_and_the_same_bits_on_any_threads(device, variant):
    edges = (torch.rand(2, 150_000, device=device) ** 5 * 3000).long()  # with several hubs
    x, eps = torch.randn(3000, 24, device=device), torch.tensor([0.1], device=device)
    extra = torch.randn(150_000, *([24] if variant == "gine" else []), device=device)
    grad = torch.randn_like(x)

    def run(namespace, graph, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in (x.clone(), eps, extra.clone())]
        if variant == "gine":
            out = namespace["gine_aggregate"](leaves[0], graph, leaves[2], leaves[1])
        else:
            weight = leaves[2] if variant == "weighted" else None
            out = namespace["gin_aggregate"](leaves[0], graph, leaves[1], edge_weight=weight)
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype), materialize_grads=True)

    ours = {"gin_aggregate": gin_aggregate, "gine_aggregate": gine_aggregate}
    first = run(ours, edges, torch.float32)
    for actual, exact in zip(first, run(vars(reference), edges, torch.float64), strict=True):
        assert (actual - exact).norm() <= 2e-6 * exact.norm()
    for count in (1, 2, 7):
        with threads(count):
            again = run(ours, Graph(edges, 3000) if count > 1 else edges, torch.float32)
        torch.testing.assert_close(again, first, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_autocast_sets_the_default_dtype(device, dtype):
    x, edges = dyadic(5, 4, dtype=dtype, device=device), random_edges(5, 5, 9, device)
    with torch.autocast(device, torch.bfloat16):
        assert op(x, edges).dtype == (dtype if dtype == torch.float64 else torch.bfloat16)
        assert op(x, edges, 0.0, torch.float32).dtype == torch.float32


@pytest.mark.skipif(not INTERPRETED, reason="on a GPU it would spoil the context; see test_cuda.py")
@pytest.mark.parametrize(("place", "value"), [(3, 2**30), (10, 9), (-101, 9), (-1, 100), (-1, -1)])
def test_the_gpu_kernels_assert_on_a_damaged_rowptr_mark_col_or_id(place, value):
    x, graph, weight = torch.ones(9, 4), Graph(random_edges(9, 9, 100), 9), torch.ones(100)
    assert gin_aggregate(x, graph, edge_weight=weight).sum() == 4 * 109
    graph._by_target[place] = value
    with pytest.raises(Exception, match="csr is damaged"):
        gin_aggregate(x, graph, edge_weight=weight)
