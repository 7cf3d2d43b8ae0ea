import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import (
    FLOATS,
    INTERPRETED,
    LAYOUTS,
    assert_rounded_once,
    dyadic,
    laid_out,
    one_of,
    threads,
)

from fused_ops import col_sum, reference
from fused_ops._torch import dispatcher

pytestmark = pytest.mark.kernel
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
ROWS = one_of(129, 0, 1, 2, 7, 64, 1000, 1024, interpreted_up_to=129)
COLUMNS = st.lists(one_of(3, 0, 1, 2, 8, 17, interpreted_up_to=8), max_size=3) | one_of(
    [64], [100], [257], interpreted_up_to=[100]
)
CHUNKS = st.sampled_from([None, None, 40, 100, 10**6, 2**40] + ([] if INTERPRETED else [1, 3, 8]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@given(rows=ROWS, columns=COLUMNS, ks=CHUNKS)
def test_is_the_exact_sum_rounded_once(device, dtype, layout, rows, columns, ks):
    x = laid_out(dyadic(rows, *columns, dtype=dtype, device=device), layout)
    out = torch.ops.fused_ops.col_sum(x, ks)
    assert_rounded_once(out, reference.col_sum(x))
    assert out.is_contiguous()


@given(st.sampled_from(FLOATS + INTEGERS), st.sampled_from([None, *FLOATS, *INTEGERS]), CHUNKS)
def test_casts_as_torch_does(device, source, dtype, ks):
    x = (dyadic(300, 5).abs() * 20).to(device, source)
    out = col_sum(x, ks, dtype)
    assert out.dtype == x.sum(0, dtype=dtype).dtype
    assert_rounded_once(out, reference.col_sum(x, dtype=dtype))


def test_integers_are_exact_and_wrap(device):
    x = torch.tensor([[2**62, 2**53], [2**62, 1], [5, 1]], device=device)
    assert col_sum(x, 2).tolist() == [-(2**63) + 5, 2**53 + 2]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_wide_unsigned_integers_give_int64(device, dtype):
    out = col_sum(torch.full((3, 1), 65535).to(device, dtype))
    assert (out.dtype, out.item()) == (torch.int64, 3 * 65535)


def test_storage_that_starts_misaligned(device):
    x = torch.from_dlpack(torch.ones(131 * 3 + 1, device=device)[1:].view(131, 3))
    assert col_sum(x).tolist() == [131] * 3


def test_a_column_keeps_its_own_nan_and_infinity(device):
    x = torch.ones(500, 6, device=device)
    x[3, 1], x[499, 2], x[0, 4], x[1, 4] = torch.nan, torch.inf, torch.inf, -torch.inf
    assert_rounded_once(col_sum(x), x.double().sum(0), torch.float32)


def test_float16_may_pass_its_largest_value_on_the_way(device):
    x = torch.tensor([60000.0] * 4 + [-60000.0] * 4 + [3], dtype=torch.float16, device=device)
    assert [col_sum(x, ks).item() for ks in (None, 1, 4)] == [3, 3, 3]


@pytest.mark.big
@pytest.mark.parametrize("shape", [(), (3,), (8,)])
@pytest.mark.parametrize("ks", [None, 1, 10**7])
def test_ten_million_tenths_do_not_drift(device, shape, ks):
    x = torch.full((10**7, *shape), 0.1, device=device)
    exact = x[0].double() * 10**7
    torch.testing.assert_close(col_sum(x, ks).double(), exact, rtol=1e-6, atol=0)


@pytest.mark.big
@pytest.mark.parametrize("shape", [(70001, 3), (4096, 512), (300, 9001), (5, 100003)])
def test_accurate_and_the_same_bits_on_any_threads(device, shape):
    x = torch.randn(shape, device=device) + 1
    exact, first = x.double().sum(0), col_sum(x)
    assert (first - exact).norm() <= 1.5 * (x.sum(0) - exact).norm()
    for count in (1, 2, 5):
        with threads(count):
            assert torch.equal(col_sum(x), first)


@pytest.mark.big
@pytest.mark.parametrize("count", [2, 3, 16])
@pytest.mark.parametrize("ks", [None, 7, 200])
@pytest.mark.parametrize("shape", [(700, 3, 1100), (300, 5, 4, 90), (1000, 1, 4500)])
def test_threads_share_chunks_lines_and_panels(shape, ks, count):
    x = dyadic(*shape)[..., 1:]  # so that the axes cannot be merged
    with threads(count):
        assert_rounded_once(col_sum(x, ks), reference.col_sum(x))
        swapped = x.transpose(1, -1)
        assert_rounded_once(col_sum(swapped, ks), reference.col_sum(swapped))


@pytest.mark.big
@pytest.mark.parametrize("layout", ["dense", "transposed", "misaligned"])
@pytest.mark.parametrize("shape", [(21, 191203), (4096, 1024), (5000, 3201), (40, 300000)])
def test_each_kind_of_tile(device, shape, layout):
    x = laid_out(dyadic(*shape, dtype=torch.bfloat16, device=device), layout)
    assert torch.equal(col_sum(x, dtype=torch.float32), x.sum(0, dtype=torch.float32))


@pytest.mark.big
def test_ks_decides_the_chunks(device):
    x = torch.randn(5000, 64, device=device)
    assert not torch.equal(col_sum(x, 7), col_sum(x, 5000))
    assert torch.equal(col_sum(x, 5000), col_sum(x, 5001))


@pytest.mark.big
def test_more_than_two_to_the_31_elements(device):
    x = torch.zeros(2**21 + 1, 1024, dtype=torch.uint8, device=device)
    x[-1], x[0, 5] = 3, 1
    assert col_sum(x).tolist() == [3] * 5 + [4] + [3] * 1018
    assert col_sum(x.view(-1)).item() == 3 * 1024 + 1


@pytest.mark.big
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_plain_call_skips_the_python_autograd_kernel(requires_grad, monkeypatch):
    if dispatcher.LOSES_VALUE_ERRORS:
        pytest.skip("every call passes through Python, to restore its errors")
    routes, route_of = [], dispatcher.route_of
    monkeypatch.setattr(dispatcher, "route_of", lambda keys: routes.append(keys) or route_of(keys))
    out = col_sum(torch.ones(3, 2, requires_grad=requires_grad))
    assert (out.tolist(), out.requires_grad, len(routes)) == ([3, 3], requires_grad, 0)
    torch.ops.fused_ops.col_sum(out)
    assert len(routes) == 1
