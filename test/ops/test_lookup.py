"""lookup against float64, and its corners."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import (
    FLOATS,
    LAYOUTS,
    assert_rounded_once,
    dyadic,
    laid_out,
    one_of,
    operator_calls,
    threads,
)

from fused_ops.ops.lookup import lookup
from fused_ops.reference.lookup import lookup as reference

pytestmark = pytest.mark.kernel


def skewed_codes(rows, sizes, device):
    return (torch.rand(rows, len(sizes)) ** 3 * torch.tensor(sizes)).long().to(device)


def run(function, codes, tables, grad, dtype=None):
    leaves = [table.detach().to(dtype or table.dtype).requires_grad_() for table in tables]
    out = function(codes, leaves)
    return out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))


def assert_exact(codes, tables, grad):
    exact = run(reference, codes, tables, grad, torch.float64)
    for ours, theirs in zip(run(lookup, codes, tables, grad), exact, strict=True):
        assert_rounded_once(ours, theirs, grad.dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@given(data=st.data())
def test_values_and_gradients_are_rounded_once(dtype, device, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    rows = data.draw(one_of(40, 0, 1, 129, 3000, interpreted_up_to=40))
    width = data.draw(one_of(20, 0, 1, 3, 8, 17, 64, 300, interpreted_up_to=20))
    sizes = data.draw(st.sampled_from([(70, 5, 2), (5, 6, 2), (1,), (33,), (2000, 3)]))
    codes = skewed_codes(rows, sizes, device)
    codes = codes.to(data.draw(st.sampled_from([torch.int64, torch.int32, torch.int16])))
    layouts = st.sampled_from(["dense", *LAYOUTS])
    *tables, grad = (
        laid_out(dyadic(size, width, dtype=dtype, device=device), data.draw(layouts))
        for size in (*sizes, rows)
    )
    assert_exact(laid_out(codes, data.draw(layouts)), tables, grad)


@pytest.mark.parametrize(
    ("rows", "sizes", "width"),
    [
        (300, (119, 5, 12), 68),
        (9, (3,) * 35, 4),
        (30, (900, 3), 4),
        pytest.param(5000, (100_000, 7), 32, marks=pytest.mark.big),
    ],
)
def test_many_rows_many_tables_and_large_ones(rows, sizes, width, device):
    *tables, grad = (dyadic(size, width, device=device).half() for size in (*sizes, rows))
    assert_exact(skewed_codes(rows, sizes, device), tables, grad)


def test_float32_gradients_keep_all_their_bits(device):
    codes = torch.randperm(50, device=device)[:, None]
    grad = torch.randn(50, 20, device=device) * 10.0 ** torch.arange(-10, 10, device=device)
    assert_exact(codes, [torch.zeros_like(grad)], grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nan_and_infinity_reach_only_the_rows_that_were_looked_up(dtype, device):
    codes, sizes = skewed_codes(40, (9, 4), device), (9, 4)
    *tables, grad = (dyadic(size, 5, dtype=dtype, device=device) for size in (*sizes, 40))
    grad[3, 1], grad[20, 2], tables[0][8] = torch.nan, torch.inf, torch.nan
    assert_exact(codes, tables, grad)
    assert [gradient.isnan().sum() for gradient in run(lookup, codes, tables, grad)[1:]] == [1, 1]


@pytest.mark.big
def test_a_long_sum_does_not_drift(device):
    codes, grad = torch.zeros(1 << 20, 1, device=device).int(), torch.full((1 << 20, 2), 0.1)
    _, total = run(lookup, codes, [torch.zeros(3, 2, device=device)], grad.to(device))
    assert total[0].tolist() == pytest.approx([0.1 * (1 << 20)] * 2, rel=3e-6)


@pytest.mark.big
@pytest.mark.parametrize(("rows", "sizes"), [(20_000, (5, 6, 2)), (3000, (4000, 3))])
def test_the_bits_do_not_depend_on_the_threads(rows, sizes, device):
    codes, results = skewed_codes(rows, sizes, device), []
    *tables, grad = (torch.randn(size, 100, device=device) for size in (*sizes, rows))
    for count in (1, 2, 5):
        with threads(count):
            results.append(run(lookup, codes, tables, grad))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_parameters_train_with_one_call_each_way_and_keep_their_dtype_under_autocast(device):
    tables = torch.nn.ParameterList(dyadic(size, 4) for size in (3, 2)).to(device)
    tables[1].requires_grad_(False)
    codes = torch.tensor([[2, 1], [2, 0], [0, 0]], device=device)
    with operator_calls() as calls, torch.autocast(device, torch.bfloat16):
        out = lookup(codes, tables)
        out.sum().backward()
    assert calls == {"lookup": 1, "lookup_backward": 1}
    assert out.dtype == torch.float32
    assert tables[0].grad[:, 0].tolist() == [1, 0, 2]
    assert tables[1].grad is None
