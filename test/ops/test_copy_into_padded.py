"""The operator that copies a batch into the buffers of a recording."""

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from stand_in_gpu import recorded_launches

import fused_ops  # noqa: F401

copy_into_padded = torch.ops.fused_ops.copy_into_padded
DTYPES = torch.float32, torch.int64, torch.bfloat16, torch.bool, torch.complex128
AXIS = st.tuples(st.sampled_from([0, 1, 2, 7, 60]), st.sampled_from([0, 0, 3]))  # size and padding
TENSOR = st.tuples(st.lists(AXIS, max_size=3), st.sampled_from(DTYPES), st.booleans())


@pytest.mark.kernel
@given(st.lists(TENSOR, min_size=1, max_size=8), st.lists(st.integers(0, 2**40), max_size=5))
def test_it_fills_the_live_corner_of_each_buffer_and_nothing_else(device, tensors, values):
    buffers, sources, expected = [], [], []
    for axes, dtype, is_strided in tensors:
        shape, padded = [size for size, _ in axes], [*map(sum, axes)]
        source = torch.randint(100, (*shape, 1 + is_strided), device=device).to(dtype)[..., 0]
        buffer = torch.randint(2, padded, device=device).to(dtype)
        expected.append(buffer.clone())
        expected[-1][tuple(map(slice, shape))] = source
        buffers.append(buffer), sources.append(source)
    counts = [torch.zeros((), dtype=torch.int64, device=device) for _ in values]
    copy_into_padded(buffers, sources, counts, values)
    assert all(map(torch.equal, buffers, expected))
    assert [count.item() for count in counts] == values


def test_a_batch_and_its_sizes_take_one_launch():
    sources = [torch.ones(30, 8), torch.ones(2, 50).long(), torch.ones(30).long()]
    buffers = [torch.ones(64, 8), torch.ones(2, 64).long(), torch.ones(64).long()]
    with recorded_launches() as launches:
        copy_into_padded(buffers, sources, [*torch.zeros(2).long()], [30, 50])
    assert len(launches) == 1


def test_a_source_that_does_not_fit_is_an_error():
    with pytest.raises((ValueError, RuntimeError)) as caught:
        copy_into_padded([torch.ones(4, 2)], [torch.ones(3, 3)], [], [])
    assert_expected_inline(
        str(caught.value), """a source of shape [3, 3] does not fit a buffer of shape [4, 2]"""
    )
