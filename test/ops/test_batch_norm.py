"""batch_norm against float64, and its corners."""

import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import (
    FLOATS,
    INTERPRETED,
    LAYOUTS,
    ROUNDING,
    dyadic,
    laid_out,
    one_of,
    operator_calls,
    threads,
)
from torch.nn import functional

from fused_ops.ops.batch_norm import batch_norm
from fused_ops.reference.batch_norm import batch_norm as reference

pytestmark = pytest.mark.kernel


def run(function, x, vectors, grad, dtype=None, layout="dense", **options):
    """The result, the running statistics afterwards, and the gradients."""
    x, mean, var, weight, bias = (
        None if tensor is None else tensor.detach().to(dtype or tensor.dtype)
        for tensor in (x, *vectors)
    )
    mean, var = (
        None if statistic is None else laid_out(statistic.clone(), layout)
        for statistic in (mean, var)
    )
    leaves = [leaf.requires_grad_() for leaf in (x, weight, bias) if leaf is not None]
    out = function(x, mean, var, weight, bias, **options)
    grads = torch.autograd.grad(out, leaves, grad.to(out.dtype))
    return [tensor for tensor in (out, mean, var, *grads) if tensor is not None]


def columns(width, dtype, device):
    """Running mean and variance, weight and bias. No column's result is likely to be near 0."""
    mean, var, weight, bias = dyadic(4, width, dtype=dtype, device=device)
    return mean, var.abs() + 0.5, weight, bias + 1 / 32


def assert_near(actual, exact, dtype, rows=1):
    """Within one rounding, and the error of the arithmetic in the accumulator for `dtype`."""
    arithmetic = 1e-13 if dtype == torch.float64 else 2e-6
    for ours, theirs in zip(actual, exact, strict=True):
        size = theirs.abs().max().item() if theirs.numel() else 0
        terms = 16 * (rows**0.5 if theirs.dim() == 1 else 1)
        rtol = ROUNDING[ours.dtype] * (2 if INTERPRETED else 1)  # which does not round bfloat16
        torch.testing.assert_close(
            ours.double(), theirs, rtol=rtol, atol=arithmetic * max(size, terms)
        )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", FLOATS)
@given(data=st.data())
def test_values_statistics_and_gradients(dtype, training, device, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    rows = data.draw(one_of(300, 0, 5, 33, 129, 3000, interpreted_up_to=300))
    width = data.draw(one_of(36, 0, 1, 3, 16, 17, 64, 130, interpreted_up_to=36))
    layout = st.sampled_from(["dense", *LAYOUTS[:-1]])
    x = laid_out(dyadic(rows, width, dtype=dtype, device=device), data.draw(layout))
    grad = laid_out(
        dyadic(rows, width, dtype=dtype, device=device), data.draw(st.sampled_from(LAYOUTS))
    )
    mean, var, weight, bias = columns(
        width, data.draw(st.sampled_from([dtype, torch.float32])), device
    )
    if training and data.draw(st.booleans()):
        mean = var = None
    weight = data.draw(st.sampled_from([weight, laid_out(weight, "sliced"), None]))
    vectors = mean, var, weight, data.draw(st.sampled_from([bias, None]))
    options = {"training": training, "relu": data.draw(st.booleans()), "momentum": 0.25}
    if options["relu"]:  # where its input is nearly 0, rounding decides the mask
        before = run(reference, x, vectors, grad, torch.float64, training=training)[0]
        grad = grad * (before.abs() > 1e-4)

    actual = run(batch_norm, x, vectors, grad, layout=data.draw(layout), **options)
    assert actual[0].dtype == dtype
    assert_near(actual, run(reference, x, vectors, grad, torch.float64, **options), dtype, rows)


@pytest.mark.parametrize("training", [True, False])
def test_the_reference_is_torchs_batch_norm(training):
    x, grad = torch.randn(2, 9, 4, dtype=torch.float64)
    vectors = columns(4, torch.float64, "cpu")
    theirs = run(functional.batch_norm, x, vectors, grad, training=training)
    torch.testing.assert_close(run(reference, x, vectors, grad, training=training), theirs)


def test_one_call_each_way_tracks_the_unbiased_variance(device):
    x = torch.tensor([[1.0], [3.0]], device=device, requires_grad=True)
    mean, var = x.new_zeros(1), x.new_ones(1)
    with operator_calls() as calls:
        out = batch_norm(x, mean, var, training=True, eps=0)
        out.sum().backward()
    assert calls == {"batch_norm": 1, "batch_norm_backward": 1}
    assert out.tolist() == [[-1], [1]]
    assert [mean.item(), var.item()] == pytest.approx([0.2, 1.1])


def test_a_large_mean_does_not_cancel(device):
    x = torch.tensor([[10000.0, 1e7], [10001.0, 1e7]], device=device).repeat(700, 1)
    out = batch_norm(x, None, None, training=True)
    expected = x.new_tensor([[-1, 0], [1, 0]]).repeat(700, 1)
    torch.testing.assert_close(out, expected, rtol=3e-5, atol=0)


@pytest.mark.big
@pytest.mark.parametrize("outlier", [0, 1000])
def test_long_columns_do_not_drift_or_mind_an_outlier_in_the_first_row(outlier, device):
    x = torch.rand(1 << 20, 3, device=device) * 0.01 + 0.1
    x[0] += outlier
    mean, var = x.new_zeros(3), x.new_zeros(3)
    batch_norm(x, mean, var, training=True, momentum=1)
    exact = torch.var_mean(x.double(), 0)
    torch.testing.assert_close((var.double(), mean.double()), exact, rtol=1e-5, atol=0)


@pytest.mark.big
@pytest.mark.parametrize("shape", [(40_000, 20), (700, 300), (40, 9000)])
def test_the_bits_do_not_depend_on_the_threads(shape, device):
    x, grad = torch.randn(2, *shape, device=device)
    vectors, results = columns(shape[1], torch.float32, device), []
    for count in (1, 2, 5):
        with threads(count):
            results.append(run(batch_norm, x, vectors, grad, training=True))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    exact = run(reference, x, vectors, grad, torch.float64, training=True)
    assert_near(results[0], exact, torch.float32, shape[0])


def test_the_result_and_the_statistics_may_be_written_before_the_backward_pass(device):
    x, grad = dyadic(2, 9, 5, device=device)
    vectors = columns(5, torch.float32, device)

    def with_residual(x, mean, var, *rest):
        out = batch_norm(x, mean, var, *rest, relu=True)
        mean += 3
        return out.sub_(100)

    actual = run(with_residual, x, vectors, grad)
    exact = run(reference, x, vectors, grad, torch.float64, relu=True)
    assert_near(actual[3:], exact[3:], torch.float32)


@pytest.mark.parametrize("training", [True, False])
def test_nan_spreads_as_in_torch(training, device):
    x, grad = dyadic(2, 9, 5, device=device)
    x[3, 1], grad[4, 2] = torch.nan, torch.nan
    vectors = columns(5, torch.float32, device)
    actual = run(batch_norm, x, vectors, grad, training=training, relu=True)
    exact = run(reference, x, vectors, grad, training=training, relu=True)
    torch.testing.assert_close(actual, exact, equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("rows", "live"), [(7, 0), (7, 4), (7, 7), (600, 70), (600, 530)])
def test_padding_never_shows(rows, live, training, device):
    x, grad = torch.randn(2, rows, 36, device=device)
    x[live:], grad[live:] = torch.nan, torch.inf
    vectors = columns(36, torch.float32, device)
    live_rows = torch.tensor(live, device=device, dtype=torch.int32 if live % 2 else torch.int64)
    batches = torch.tensor(5, device=device)

    def padded(x, mean, var, weight, bias):
        if not training:
            return torch.ops.fused_ops.batch_norm_eval(
                x, weight, bias, live_rows, mean, var, 1e-5, True
            )[0]
        return torch.ops.fused_ops.batch_norm(
            x, weight, bias, live_rows, mean, var, batches, 0.1, 1e-5, True
        )[0]

    exact = run(
        reference, x[:live], vectors, grad[:live], torch.float64, training=training, relu=True
    )
    exact = [
        functional.pad(tensor, (0, 0, 0, rows - live)) if tensor.dim() == 2 else tensor
        for tensor in exact
    ]
    actual = run(padded, x, vectors, grad)
    assert_near(actual, exact, torch.float32, rows)
    assert not actual[0][live:].any()
    assert not actual[3][live:].any()
    assert batches.item() == 5 + training


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_keeps_the_dtype_of_x(dtype, device):
    x, vectors = dyadic(9, 4, dtype=dtype, device=device), columns(4, torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        assert batch_norm(x, *vectors).dtype == functional.batch_norm(x, *vectors).dtype == dtype


@pytest.mark.cuda
@pytest.mark.skipif(
    "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ, reason="recording needs the caching allocator"
)
def test_one_recording_serves_any_count_of_live_rows():
    x, live_rows = torch.randn(9000, 600, device="cuda"), torch.tensor(9000, device="cuda")
    arguments = x, None, None, live_rows, None, None, None, 0.1, 1e-5, False
    torch.ops.fused_ops.batch_norm(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = torch.ops.fused_ops.batch_norm(*arguments)
    for live in (9000, 20, 4321):
        live_rows.fill_(live)
        graph.replay()
        torch.testing.assert_close(out[:live], reference(x[:live], None, None, training=True))
        assert not out[live:].any()
