"""`gather_batch`, the operator that makes all the tensors of a loader's batch."""

from array import array

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import INTERPRETED, threads

from fused_ops.ops.gather_segments import INTEGERS
from fused_ops.pyg.loader.gatherer import Gatherer, Recipes

DTYPES = [*sorted(INTEGERS, key=str), torch.float32, torch.bfloat16, torch.bool, torch.complex128]


def check(source, dim, sizes, steps, chosen, device):
    """`steps` is [graphs, n], for n of 0, 1 or the elements of a slice across `dim`."""
    recipes = Recipes(len(sizes))
    column, added = recipes.column_of(np.array(sizes)), [*map(recipes.column_of, steps.numpy().T)]
    recipes.values(source, column, dim, added)
    recipes.owners(column), recipes.pointers(column), recipes.slices(column)
    recipes.increments(added)
    results = Gatherer(recipes, device)(array("q", chosen), None)

    incs = (steps[chosen].cumsum(0) - steps[chosen]).squeeze(1)
    parts = [source.cpu().split(sizes, dim)[graph] for graph in chosen]
    if added:
        shape = [*source.shape[:dim], 1, *source.shape[dim + 1 :]] if len(added) > 1 else []
        pairs = zip(parts, incs.to(source.dtype), strict=True)
        parts = [part + inc.reshape(shape) for part, inc in pairs]
    counts = torch.tensor([0, *(sizes[graph] for graph in chosen)])
    on_device = torch.cat(parts, dim), torch.repeat_interleave(counts[1:]), counts.cumsum(0)
    expected = [*(tensor.to(device) for tensor in on_device), counts.cumsum(0), incs]
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data())
def test_against_split_and_cat(dtype, device, data):
    before, after = (data.draw(st.sampled_from([(2,), (), (3, 2), (5,), (0,)])) for _ in "ab")
    sizes = data.draw(st.lists(st.integers(0, 9), min_size=1, max_size=4))
    chosen = data.draw(st.lists(st.integers(-len(sizes), len(sizes) - 1), min_size=1, max_size=4))
    shape, skipped = torch.Size((*before, sum(sizes), *after)), data.draw(st.integers(0, 1))
    source = torch.randint(-99, 99, (shape.numel() + skipped,), device=device).to(dtype)
    columns = [0, 1, torch.Size(before + after).numel()] if dtype in INTEGERS else [0]
    steps = torch.randint(-(2**40), 2**40, (len(sizes), data.draw(st.sampled_from(columns))))
    check(source[skipped:].view(shape), len(before), sizes, steps, chosen, device)


@pytest.mark.kernel
@pytest.mark.parametrize("columns", [0, 1, 6])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int8], ids=str)
def test_a_long_graph_is_cut_into_pieces(dtype, columns, device):
    sizes = [1, 0, 4097 if INTERPRETED else 200_000, 7]
    source = torch.randint(99, (2, sum(sizes), 3), dtype=dtype, device=device)
    with threads(3):
        check(source, 1, sizes, torch.randint(999, (4, columns)), [3, 2, 1, 0], device)


@pytest.mark.cuda
def test_a_gpu_reads_pinned_memory_and_refuses_other_host_memory():
    arguments = 0, [4, 0, 9], torch.zeros(3, 0, dtype=torch.int64), [2, 0], "cuda"
    check(torch.randn(13, 3).pin_memory(), *arguments)
    with pytest.raises(ValueError, match="contiguous in pinned memory"):
        check(torch.randn(13, 3), *arguments)


@pytest.mark.cuda
def test_offsets_past_two_to_the_31():
    source = torch.zeros(2**21 + 1, 1024, dtype=torch.int8, device="cuda")
    source[-1] = 7
    recipes = Recipes(2)
    recipes.values(source, recipes.column_of(np.array([2**21, 1])), 0, [])
    (out,) = Gatherer(recipes, "cuda")(array("q", [0, 1, 1]), None)
    assert out[-3:, -1].tolist() == [0, 7, 7]


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipes": [0, 0, 0]}, "cut short"),
        ({"recipes": [0, 0, 0, 1]}, "cut short"),
        ({"recipes": [5, 0, 0, 0]}, "unknown kind or column"),
        ({"recipes": [0, 0, 0, 1, 1]}, "unknown kind or column"),
        ({"recipes": [0, 0, 1, 0]}, "dim must be in"),
        ({"recipes": [0, 0, 0, 2, 0, 0]}, "one increment, or one for each"),
        ({"recipes": [0, 0, 0, 1, 0]}, "must hold integers"),
        ({"recipes": [0, 0, 0, 0] * 2}, "needs a contiguous source"),
        ({"totals": [[0], [2], [6]]}, "lies outside source"),
        ({"totals": [[-1], [2], [5]]}, "lies outside source"),
        ({"totals": [[0], [2], [1]]}, "a size is negative"),
        ({"graphs": [0.0]}, "graphs must be a contiguous int64"),
    ],
)
def test_bad_arguments(changes, message, device):
    tables = {"totals": [[0], [2], [5]], "recipes": [0, 0, 0, 0], "graphs": [1, 0]} | changes
    source = torch.ones(5, device=device)
    with pytest.raises((ValueError, RuntimeError), match=message):
        torch.ops.fused_ops.gather_batch(
            source, [source], *map(torch.tensor, tables.values()), None
        )
