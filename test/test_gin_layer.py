import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import (
    FLOATS,
    LAYOUTS,
    ROUNDING,
    Call,
    aggregations,
    dyadic,
    laid_out,
    operator_calls,
    random_edges,
    threads,
)
from torch.nn.functional import linear

from fused_ops import cpu_capability, gin_aggregate, gin_layer, reference

pytestmark = [pytest.mark.kernel, pytest.mark.big]
HAS_AMX = torch.cpu.get_capabilities().get("amx_bf16") and cpu_capability() == "avx512"


def parameters(width, hidden, out, dtype=torch.float32):
    shapes = (hidden, width), (hidden,), (out, hidden), (out,)
    return [(torch.randn(shape) / shape[-1] ** 0.5).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@given(data=st.data())
def test_matches_the_reference_in_one_pass(dtype, data):
    kwargs = data.draw(
        aggregations(data.draw(st.sampled_from(["sum", "mean"])), dtype, "cpu")
    ).kwargs
    width = (kwargs["x"][0] if isinstance(kwargs["x"], tuple) else kwargs["x"]).shape[-1]
    if (kwargs["out_dtype"] == torch.float64) != (dtype == torch.float64):
        kwargs["out_dtype"] = None
    for number in (1, 2):
        out = data.draw(st.sampled_from([1, 5, 16, 24, 70]))
        weight = dyadic(out, width, dtype=dtype) / 8
        kwargs[f"weight{number}"] = laid_out(weight, data.draw(st.sampled_from(LAYOUTS)))
        kwargs[f"bias{number}"] = dyadic(out, dtype=dtype) if data.draw(st.booleans()) else None
        if data.draw(st.booleans()):
            kwargs[f"norm{number}"] = dyadic(out, dtype=dtype), dyadic(out, dtype=dtype)
        width = out
    call = Call("gin_layer", kwargs | {"final_relu": data.draw(st.booleans())})

    with operator_calls() as calls:
        out = call.run()
    assert (calls["gin_layer"], calls["aggregate"]) == (1, 0)
    expected = call.run(reference)
    assert (out.dtype, out.shape) == (expected.dtype, expected.shape)
    error = (out.double() - expected.double()).nan_to_num(0, 0, 0).norm()
    assert error <= 2 * ROUNDING[out.dtype] * expected.double().nan_to_num(0, 0, 0).norm()
    assert torch.equal(out.isfinite(), expected.isfinite())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("hidden", [16, 64, 100])
def test_no_less_accurate_than_torch_and_the_same_bits_on_any_threads(autocast, hidden):
    x, edges = torch.randn(1001, 64), (torch.rand(2, 40000) ** 6 * 1001).long()
    w1, b1, w2, b2 = weights = parameters(64, hidden, 40)
    exact = reference.gin_layer(x.double(), edges, *weights)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        summed = x.index_add(0, edges[1], x[edges[0]])
        stock = linear(linear(summed, w1, b1).relu(), w2, b2)
        first = gin_layer(x, edges, *weights)
        for count in (1, 2, 5):
            with threads(count), operator_calls() as calls:
                assert torch.equal(gin_layer(x, edges, *weights), first)
            assert calls["gin_layer"] == 1
    assert first.dtype == stock.dtype
    assert (first - exact).norm() <= 1.1 * (stock - exact).norm()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_stays_in_its_rows(dtype):
    x = torch.randn(100, 9, dtype=dtype)
    x[7, 2] = torch.nan
    out = gin_layer(x, torch.tensor([[7], [50]]), *parameters(9, 20, 5, dtype), final_relu=True)
    assert out.isnan().sum(1).nonzero().flatten().tolist() == [7, 50]
    assert out[[7, 50]].isnan().all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_an_infinity_does_not_reach_the_padding(dtype):
    x, weight = torch.full((3, 5), torch.inf, dtype=dtype), torch.ones(5, 5, dtype=dtype)
    out = gin_layer(x, torch.tensor([[0], [1]]), -weight, None, weight, weight[0])
    assert out.eq(1).all()


@pytest.mark.skipif(not HAS_AMX, reason="needs AMX")
def test_bfloat16_products_run_on_tiles():
    """AMX alone takes a subnormal number for zero."""
    x, one = torch.tensor([[2.0**-130], [3.0]]).bfloat16(), torch.ones(1, 1)
    out = gin_layer(x, torch.zeros(2, 0).long(), one, None, one, None)
    assert out.flatten().tolist() == [0, 3]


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


def test_composes_the_other_operators_for_a_gradient(device):
    leaves = [torch.randn(9, 4), *parameters(4, 5, 3)]
    x, w1, b1, w2, b2 = leaves = [it.to(device).double().requires_grad_() for it in leaves]
    edges = random_edges(9, 9, 30, device)
    expected = linear(linear(gin_aggregate(x, edges), w1, b1).relu(), w2, b2)
    assert torch.equal(gin_layer(x, edges, w1, b1, w2, b2), expected)
    assert torch.autograd.gradcheck(
        lambda x, *rest: gin_layer(x, edges, *rest), leaves, check_forward_ad=True
    )
