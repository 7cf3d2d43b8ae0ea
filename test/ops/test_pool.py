"""Values of pool, and of its gradient."""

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
    operator_calls,
    threads,
)

from fused_ops.ops.pool import pool
from fused_ops.reference.pool import pool as reference_pool

pytestmark = pytest.mark.kernel
REDUCTIONS = ["sum", "mean", "max", "min"]


def assert_matches_reference(x, batch, size, reduce, live=None):
    x = x.detach().requires_grad_()
    wide = x.detach().double().requires_grad_()
    if live is None:
        out = pool(x, batch, size, reduce)
    else:
        out, _ = torch.ops.fused_ops.pool(x, batch, size, reduce, batch.new_tensor([live]))
    exact = reference_pool(wide[..., :live, :], batch[:live], size, reduce)
    assert_rounded_once(out, exact, x.dtype, 1e-6 * (reduce == "mean"))
    grad = torch.randint_like(out, -2, 3)
    (ours,), (wanted,) = torch.autograd.grad(out, x, grad), torch.autograd.grad(exact, wide, grad)
    assert_rounded_once(ours, wanted, x.dtype, 1e-7 * (reduce != "sum"))


@pytest.mark.parametrize("ascending", [True, False])
@pytest.mark.parametrize("reduce", REDUCTIONS)
@given(data=st.data())
def test_values_and_gradients(device, reduce, ascending, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    rows = data.draw(one_of(300, 0, 1, 40, 129, 3000, interpreted_up_to=300))
    size = data.draw(one_of(4, 1, 50, 700, interpreted_up_to=4))
    width = data.draw(one_of(8, 0, 1, 3, 17, 64, 300, interpreted_up_to=17))
    leading = data.draw(one_of((), (), (2,), (2, 3), interpreted_up_to=(2,)))
    x = dyadic(*leading, rows, width, dtype=data.draw(st.sampled_from(FLOATS)), device=device)
    batch = (torch.rand(rows, device=device) ** data.draw(st.sampled_from([4, 1])) * size).long()
    batch = batch.sort().values if ascending else batch
    batch = batch.to(data.draw(st.sampled_from([torch.int64, torch.int32])))
    live = data.draw(st.none() | st.integers(0, rows))
    if live is not None:
        x[..., live:, :], batch[live:] = torch.nan, data.draw(st.sampled_from([-1, 0, 2**30]))
    layout = data.draw(st.sampled_from(LAYOUTS[:-1] if live is not None else LAYOUTS))
    batch = laid_out(batch, data.draw(st.sampled_from(["dense", "sliced"])))
    assert_matches_reference(laid_out(x, layout), batch, size, reduce, live)


@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("lengths", [(128, 129, 0, 1), (5, 251, 256), (127, 130, 3)])
def test_graphs_that_begin_and_end_around_a_piece(device, lengths, reduce):
    batch = torch.repeat_interleave(torch.tensor(lengths, device=device))
    assert_matches_reference(dyadic(len(batch), 4, device=device), batch, len(lengths), reduce)


@pytest.mark.parametrize("place", [127, 128, 199])
def test_one_row_out_of_order(device, place):
    batch = torch.ones(200, dtype=torch.int64, device=device)
    batch[place] = 0
    assert_matches_reference(dyadic(200, 4, device=device), batch, 2, "sum")


@pytest.mark.parametrize("reduce", ["mean", "min"])
def test_a_batch_that_a_gpu_sorts_first(device, reduce):
    rows, size = (4100, 3) if INTERPRETED else (300_000, 40)
    batch = (torch.rand(rows, device=device) ** 6 * size).long()
    batch[-5:] = -7
    assert_matches_reference(dyadic(rows, 2, device=device), batch, size, reduce, rows - 5)


def test_empty_graphs_ties_and_nan(device):
    x = torch.tensor([-2, -3, 0, -1, 3, 3, torch.nan, torch.inf], device=device).requires_grad_()
    out = pool(x, torch.tensor([2, 0, 3, 3, 4, 4, 5, 5], device=device), 7, "max")
    assert_rounded_once(out, x.new_tensor([-3, 0, -2, 0, 3, torch.nan, 0]))
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [1, 1, 1, 0, 0.5, 0.5, 1, 0]


def test_the_default_size(device):
    x, batch = torch.ones(3, 1, device=device), torch.tensor([2, 0, 2], device=device)
    assert pool(x, batch, reduce="add").tolist() == [[1], [0], [2]]
    assert pool(x[:0], batch[:0]).shape == (0, 1)


@pytest.mark.big
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_a_huge_graph_is_accurate_and_the_same_on_any_threads(device, reduce):
    x = torch.rand(200_000, 8, device=device)
    batch = (torch.arange(200_000, device=device) >= 77).long()
    first = pool(x, batch, 2, reduce)
    assert_rounded_once(first, reference_pool(x.double(), batch, 2, reduce), x.dtype, 1e-9)
    for workers in (2, 7):
        with threads(workers):
            assert torch.equal(pool(x, batch, 2, reduce), first)


@pytest.mark.big
def test_a_step_is_two_operators_and_keeps_its_dtype_under_autocast(device):
    x = torch.ones(6, 4, device=device, requires_grad=True)
    with operator_calls() as calls, torch.autocast(device, torch.bfloat16):
        out = pool(x, torch.arange(6, device=device) // 2, 3, "mean")
        out.add_(1).sum().backward()
    assert (calls, out.dtype) == ({"pool": 1, "unpool": 1}, torch.float32)
