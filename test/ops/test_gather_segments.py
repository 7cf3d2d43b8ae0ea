"""`gather_segments`, the operator that makes the loader's batches."""

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from samples import INTERPRETED, laid_out, one_of, threads

from fused_ops.ops.gather_segments import INTEGERS, GatherSegments

gather_segments = torch.ops.fused_ops.gather_segments.default
DTYPES = [
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
    *(torch.float32, torch.bfloat16, torch.float64, torch.bool, torch.complex128),
]


def reference(source, dim, starts, offsets, increments, size):
    lengths = offsets.diff(append=offsets.new_tensor([size])).tolist()
    parts = [source.narrow(dim, *segment) for segment in zip(starts.tolist(), lengths, strict=True)]
    if increments is not None:
        shape = [*source.shape[:dim], 1, *source.shape[dim + 1 :]] if increments.dim() > 1 else []
        steps = [increment.reshape(shape).to(source.dtype) for increment in increments]
        parts = [part + step for part, step in zip(parts, steps, strict=True)]
    return torch.cat([source.narrow(dim, 0, 0), *parts], dim)


def arguments_for(source, dim, lengths, increments=None):
    lengths = torch.tensor(lengths, dtype=torch.int64)
    starts = ((source.size(dim) + 1 - lengths) * torch.rand(len(lengths))).long()
    tables = [index.to(source.device) for index in (starts, lengths.cumsum(0) - lengths)]
    return [source, dim, *tables, increments, int(lengths.sum())]


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data())
def test_against_narrow_and_cat(dtype, device, data):
    before, after = (data.draw(st.sampled_from([(2,), (), (3, 2), (37,), (0,)])) for _ in "ab")
    length = data.draw(one_of(9, 0, 1, 300, interpreted_up_to=9))
    source = torch.randint(-99, 99, (*before, length, *after), device=device).to(dtype)
    source = laid_out(source, data.draw(st.sampled_from(["dense", "transposed", "misaligned"])))
    lengths = data.draw(st.lists(st.integers(0, length), max_size=6))
    shapes = [None]
    if dtype in INTEGERS:
        shapes += [(len(lengths),), (len(lengths), torch.Size(before + after).numel())]
    if (increments := data.draw(st.sampled_from(shapes))) is not None:
        increments = torch.randint(-(2**40), 2**40, increments, device=device)
        increments = laid_out(increments, data.draw(st.sampled_from(["dense", "sliced"])))
    arguments = arguments_for(source, len(before), lengths, increments)
    arguments[2:4] = (
        laid_out(argument, data.draw(st.sampled_from(["dense", "sliced"])))
        for argument in arguments[2:4]
    )
    out = gather_segments(*arguments)
    assert out.is_contiguous()
    for result in (out, GatherSegments(*arguments).decompose()):
        torch.testing.assert_close(result, reference(*arguments), rtol=0, atol=0)


@pytest.mark.kernel
@pytest.mark.parametrize("increments", [None, (5,), (5, 6)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int8], ids=str)
def test_one_long_segment_among_short_ones(dtype, increments, device):
    """Threads cut segments in the middle, and GPU programs take several steps."""
    length = 2500 if INTERPRETED else 200_000
    source = torch.randint(99, (2, length, 3), dtype=dtype, device=device)
    increments = increments and torch.randint(999, increments, device=device)
    arguments = arguments_for(source, 1, [1, 0, length - 1, 7, 0], increments)
    with threads(3):
        assert torch.equal(gather_segments(*arguments), reference(*arguments))


@pytest.mark.cuda
def test_offsets_past_two_to_the_31():
    source = torch.zeros(2**21 + 2, 1024, dtype=torch.int8, device="cuda")
    source[-1] = 7
    starts, offsets = torch.tensor([[0, len(source) - 1], [0, len(source)]], device="cuda")
    out = gather_segments(source, 0, starts, offsets, None, len(source) + 1)
    assert out[-3:, -1].tolist() == [0, 7, 7]


@pytest.mark.cuda
def test_a_gpu_reads_pinned_memory_and_refuses_other_host_memory():
    arguments = arguments_for(torch.randn(50, 3, device="cuda"), 0, [4, 9])
    host = arguments[0].cpu()
    assert torch.equal(gather_segments(host.pin_memory(), *arguments[1:]), reference(*arguments))
    with pytest.raises(ValueError, match="source"):
        gather_segments(host, *arguments[1:])


def sample(device="cpu", **changes):
    starts, offsets, increments = torch.tensor([[3, 0], [0, 2], [10, 20]], device=device)
    source = torch.arange(10, device=device).view(2, 5)
    arguments = {"source": source, "dim": 1, "starts": starts, "offsets": offsets}
    arguments |= {"increments": increments, "size": 3} | changes
    return [
        argument.to(device) if torch.is_tensor(argument) else argument
        for argument in arguments.values()
    ]


def test_the_schema():
    assert_expected_inline(
        str(gather_segments._schema).replace(" Tensor?", "\nTensor?"),
        """\
fused_ops::gather_segments(Tensor source, int dim, Tensor starts, Tensor offsets,
Tensor? increments, SymInt size) -> Tensor""",
    )
    assert gather_segments(*sample()).tolist() == [[13, 14, 20], [18, 19, 25]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dim": 2}, "dim must be in"),
        ({"dim": -1}, "dim must be in"),
        ({"starts": torch.tensor([0])}, "starts and offsets must be"),
        ({"offsets": torch.tensor([0, 1]).int()}, "starts and offsets must be"),
        ({"increments": torch.tensor([1])}, "increments must be"),
        ({"increments": torch.ones(2)}, "increments must be"),
        ({"increments": torch.ones(2, 3).long()}, "increments must be"),
        ({"source": torch.ones(2, 5)}, "source must hold integers"),
        ({"size": -1}, "offsets must rise"),
        (dict.fromkeys(["starts", "offsets", "increments"], torch.arange(0)), "offsets must rise"),
    ],
)
def test_bad_arguments(changes, message, device):
    with pytest.raises((ValueError, RuntimeError), match=message):
        gather_segments(*sample(device, **changes))


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("name", "values"),
    [
        *[("starts", starts) for starts in ([4, 0], [0, -1], [0, 2**63 - 1])],
        *[("offsets", offsets) for offsets in ([1, 2], [0, 4], [0, -(2**63)])],
    ],
)
def test_a_segment_out_of_bounds_is_an_error(name, values):
    # The interpreter has an error class of its own.
    with pytest.raises(Exception if INTERPRETED else ValueError, match=r"offsets must|starts puts"):
        gather_segments(*sample(**{name: torch.tensor(values)}))


def test_opcheck_compile_and_export(device, fresh_compiler):
    arguments = sample(device, source=torch.arange(10).view(5, 2).T)
    torch.library.opcheck(gather_segments, arguments)

    class Gather(torch.nn.Module):
        def forward(self, source, starts, offsets, increments):
            return gather_segments(source, 1, starts, offsets, increments, 3) + 1

    tensors = tuple(filter(torch.is_tensor, arguments))
    compiled = torch.compile(Gather(), fullgraph=True, backend="aot_eager", dynamic=True)
    for program in (compiled, torch.export.export(Gather(), tensors).module()):
        assert torch.equal(program(*tensors), reference(*arguments) + 1)


def test_gradients(device):
    source, *rest = sample(device, source=torch.randn(2, 5).double(), increments=None)
    gather = lambda source: gather_segments(source, *rest)  # noqa: E731
    assert torch.autograd.gradcheck(gather, source.requires_grad_(), check_forward_ad=True)
