import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from samples import (
    FLOATS,
    INTERPRETED,
    LAYOUTS,
    ROUNDING,
    Call,
    aggregations,
    dyadic,
    laid_out,
    one_of,
    operator_calls,
    random_edges,
    threads,
)
from torch.nn.functional import linear

from fused_ops import gin_aggregate, gin_layer, reference

pytestmark = pytest.mark.kernel


def parameters(width, hidden, out, dtype=torch.float32, device="cpu"):
    shapes = (hidden, width), (hidden,), (out, hidden), (out,)
    return [(torch.randn(shape) / shape[-1] ** 0.5).to(device, dtype) for shape in shapes]


def widest(dtype, device):
    """The largest size at which the layer is sure to run in one pass."""
    if device == "cpu" and not INTERPRETED:
        return 130
    return -1 if dtype == torch.float64 else 64


def in_one_pass(*args, **kwargs):
    with operator_calls() as calls:
        out = gin_layer(*args, **kwargs)
    assert (calls["gin_layer"], calls["aggregate"]) == (1, 0)
    return out


@pytest.fixture(params=FLOATS, ids=str)
def dtype(request, device):
    if widest(request.param, device) < 0:
        pytest.skip("runs in parts on a GPU")
    return request.param


@given(data=st.data())
def test_matches_the_reference_in_one_pass(device, dtype, data):
    kwargs = data.draw(
        aggregations(data.draw(st.sampled_from(["sum", "mean"])), dtype, device)
    ).kwargs
    width = (kwargs["x"][0] if isinstance(kwargs["x"], tuple) else kwargs["x"]).shape[-1]
    if (kwargs["out_dtype"] == torch.float64) != (dtype == torch.float64):
        kwargs["out_dtype"] = None
    sizes = [width, *(data.draw(one_of(5, 1, 16, 24, 50, 70, interpreted_up_to=24)) for _ in "12")]

    def values(*shape):
        return laid_out(
            dyadic(*shape, dtype=dtype, device=device) / 8, data.draw(st.sampled_from(LAYOUTS))
        )

    for number in (1, 2):
        out = sizes[number]
        kwargs[f"weight{number}"] = values(out, sizes[number - 1])
        kwargs[f"bias{number}"] = values(out) if data.draw(st.booleans()) else None
        if data.draw(st.booleans()):
            kwargs[f"norm{number}"] = values(out), values(out)
    call = Call("gin_layer", kwargs | {"final_relu": data.draw(st.booleans())})

    expected = call.run(reference)
    assume(max(sizes) <= widest(expected.dtype, device))
    out = in_one_pass(**call.kwargs)
    assert (out.dtype, out.shape) == (expected.dtype, expected.shape)
    assert_near(out, expected)


def assert_near(out, expected):
    truncated = INTERPRETED and out.dtype == torch.bfloat16  # the interpreter does not round
    error = (out.double() - expected.double()).nan_to_num(0, 0, 0).norm()
    size = expected.double().nan_to_num(0, 0, 0).norm()
    assert error <= (16 if truncated else 2) * ROUNDING[out.dtype] * size
    assert torch.equal(out.isfinite(), expected.isfinite())


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("leading", [(), (2,)], ids=str)
def test_long_rows_among_short_ones(device, reduce, leading):
    degrees = torch.tensor([3, 65, 64, 0, 129, 1100, 1, 1200] + [2] * 150 + [130])
    targets = torch.repeat_interleave(degrees)
    edges = torch.stack([torch.randint(len(degrees), targets.shape), targets]).to(device)
    x = dyadic(*leading, len(degrees), 24, device=device)
    arguments = x, edges, *parameters(24, 9, 12, device=device), 0.5
    expected = reference.gin_layer(*arguments, reduce=reduce)
    torch.testing.assert_close(
        in_one_pass(*arguments, reduce=reduce), expected, rtol=1e-5, atol=1e-4
    )


@pytest.mark.big
@pytest.mark.parametrize("width", [16, 32, 37, 64])
def test_many_tiles_of_a_skewed_graph(device, width):
    x = dyadic(30_001, width, dtype=torch.bfloat16, device=device)
    edges = (torch.rand(2, 200_000, device=device) ** 4 * len(x)).long()
    arguments = x, edges, *parameters(width, width, width, device=device)
    out, expected = in_one_pass(*arguments), reference.gin_layer(*arguments).float()
    assert ((out - expected).norm(dim=1) <= 4 * ROUNDING[out.dtype] * expected.norm(dim=1)).all()
    assert torch.equal(gin_layer(*arguments), out)


@pytest.mark.big
def test_a_hub_of_millions_does_not_drift(device):
    one = torch.ones(1, 1, device=device)
    out = in_one_pass(one / 10, random_edges(1, 1, 3_000_000, device), one, None, one, None)
    assert out[0].item() == pytest.approx(300_000.1, rel=5e-6)


@pytest.mark.big
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("hidden", [16, 64, 100])
def test_no_less_accurate_than_torch_and_the_same_bits_on_any_threads(device, autocast, hidden):
    if hidden > widest(torch.float32, device):
        pytest.skip("runs in parts on a GPU")
    x = torch.randn(1001, 64, device=device)
    edges = (torch.rand(2, 40000, device=device) ** 6 * 1001).long()
    w1, b1, w2, b2 = weights = parameters(64, hidden, 40, device=device)
    exact = reference.gin_layer(x.double(), edges, *weights)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        summed = x.index_add(0, edges[1], x[edges[0]])
        stock = linear(linear(summed, w1, b1).relu(), w2, b2)
        first = gin_layer(x, edges, *weights)
        for count in (1, 2, 5):
            with threads(count):
                assert torch.equal(in_one_pass(x, edges, *weights), first)
    assert first.dtype == stock.dtype
    assert (first - exact).norm() <= 1.1 * (stock - exact).norm()


def test_nan_stays_in_its_rows(device, dtype):
    x, edges = torch.randn(100, 9).to(device, dtype), torch.tensor([[7], [50]], device=device)
    x[7, 2] = torch.nan
    out = in_one_pass(x, edges, *parameters(9, 20, 5, dtype, device), final_relu=True)
    assert out.isnan().sum(1).nonzero().flatten().tolist() == [7, 50]
    assert out[[7, 50]].isnan().all()


def test_an_infinity_does_not_reach_the_padding(device, dtype):
    weight = torch.ones(5, 5, dtype=dtype, device=device)
    x, edges = weight[:3] * torch.inf, torch.tensor([[0], [1]], device=device)
    assert in_one_pass(x, edges, -weight, None, weight, weight[0]).eq(1).all()


@pytest.fixture(params=[False, True])
def tf32(request):
    torch.backends.cuda.matmul.allow_tf32 = request.param
    yield request.param
    torch.backends.cuda.matmul.allow_tf32 = False


def test_only_a_gpu_follows_the_tf32_setting(device, tf32):
    x = torch.tensor([[1 + 2**-12], [1 + 3 * 2**-12], [torch.nan]], device=device)
    one, edges = torch.ones(1, 1, device=device), random_edges(3, 3, 0, device)
    rounded = x.new_tensor([[1], [1 + 2**-10], [torch.nan]])
    expected = rounded if tf32 and (device == "cuda" or INTERPRETED) else x
    out = in_one_pass(x, edges, one, None, one, None)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("width", "kind"), [(200, torch.float32), (4, torch.float64)], ids=str)
def test_the_operator_serves_what_a_gpu_would_run_in_parts(device, width, kind):
    """As it must for a program that was exported on the CPU."""
    x, edges = torch.randn(9, width).to(device, kind), random_edges(9, 9, 30, device)
    w1, b1, w2, b2 = weights = parameters(width, 3, 2, kind, device)
    csr = torch.ops.fused_ops.sort_edges(edges, 9, 9, False, False, False)
    sums = x, edges, csr, 9, False, str(kind).removeprefix("torch."), 0.0, None, None, False
    out = torch.ops.fused_ops.gin_layer(*sums, w1, b1, None, None, w2, b2, None, None, False)
    torch.testing.assert_close(out, reference.gin_layer(x, edges, *weights))


@pytest.mark.big
def test_wide_layers_use_the_product_of_torch():
    x, edges, weights = torch.randn(9, 600), random_edges(9, 9, 30), parameters(600, 600, 600)
    with operator_calls() as calls:
        out = gin_layer(x, edges, *weights)
    assert (calls["gin_layer"], calls["aggregate"]) == (0, 1)
    torch.testing.assert_close(out, reference.gin_layer(x, edges, *weights))
    torch.use_deterministic_algorithms(True)
    try:
        with operator_calls() as calls:
            torch.testing.assert_close(gin_layer(x, edges, *weights), out)
    finally:
        torch.use_deterministic_algorithms(False)
    assert calls["gin_layer"] == 1


@pytest.mark.big
def test_composes_the_other_operators_for_a_gradient(device):
    leaves = [torch.randn(9, 4), *parameters(4, 5, 3)]
    x, w1, b1, w2, b2 = leaves = [leaf.to(device).double().requires_grad_() for leaf in leaves]
    edges = random_edges(9, 9, 30, device)
    expected = linear(linear(gin_aggregate(x, edges), w1, b1).relu(), w2, b2)
    assert torch.equal(gin_layer(x, edges, w1, b1, w2, b2), expected)
    assert torch.autograd.gradcheck(
        lambda x, *rest: gin_layer(x, edges, *rest), leaves, check_forward_ad=True
    )
