"""Inputs and assertions that the tests share.

Sample values are small multiples of 1/16. Their sums are exact in float32 but not in 16 bits, so a
result that was rounded once equals the float64 reference bit for bit, and any other does not.
"""

import contextlib
import os
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

import fused_ops

ROOT = Path(__file__).parent.parent
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_ALL_CAPABILITIES = ["avx512", "avx2", "baseline"]
CAPABILITIES = _ALL_CAPABILITIES[_ALL_CAPABILITIES.index(fused_ops.cpu_capability()) :]
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
LAYOUTS = ["dense", "transposed", "sliced", "padded", "misaligned", "broadcast"]
# Relative error of one rounding, with a little room for the float32 arithmetic before it.
ROUNDING = {
    torch.float64: 1e-14,
    torch.float32: 1e-6,
    torch.float16: 2**-11 + 1e-6,
    torch.bfloat16: 2**-8 + 1e-6,
}


def one_of(*values, interpreted_up_to):
    """Triton's interpreter is slow, so it gets only the smaller values."""
    return st.sampled_from(
        [value for value in values if not INTERPRETED or value <= interpreted_up_to]
    )


def dyadic(*shape, dtype=torch.float32, device="cpu"):
    return (torch.randint(-64, 65, shape) / 16).to(device, dtype)


def laid_out(tensor, layout):
    """The same shape and dtype with other strides; the same values too, unless broadcast."""
    if layout == "dense" or tensor.numel() == 0:
        return tensor
    if layout == "transposed":
        reverse = list(range(tensor.dim()))[::-1]
        return tensor.permute(reverse).contiguous().permute(reverse)
    if layout == "broadcast":
        return tensor[:1].expand_as(tensor)
    # Whatever lies around the view would spoil a sum that read it.
    poison = float("nan") if tensor.is_floating_point() else 99
    *leading, width = tensor.shape
    if layout == "sliced":
        return tensor.new_full((*leading, 2 * width), poison)[..., ::2].copy_(tensor)
    if layout == "padded":
        return tensor.new_full((*leading, width // 8 * 8 + 16), poison)[..., 1:][..., :width].copy_(
            tensor
        )
    return tensor.new_full((tensor.numel() + 2,), poison)[1:-1].view_as(tensor).copy_(tensor)


def random_edges(num_src, num_dst, count, device="cpu"):
    return torch.stack([torch.randint(max(n, 1), (count,)) for n in (num_src, num_dst)]).to(device)


def star(leaves, device="cpu"):
    """Edges from nodes 1, 2, ... to node 0."""
    return torch.stack([torch.arange(1, leaves + 1), torch.zeros(leaves).long()]).to(device)


@st.composite
def edge_lists(draw, num_src, num_dst, device):
    count = draw(one_of(150, 0, 1, 5, 63, 64, 700, interpreted_up_to=150))
    count = count if num_src and num_dst else 0
    edges = random_edges(num_src, num_dst, count, device)
    form = draw(st.sampled_from(["hub", "uniform", "reversed hub", "sorted"]))
    if form == "sorted":
        edges = edges[:, edges[1].argsort()]
    elif form != "uniform" and count:
        axis = int(form == "hub")
        edges[axis, count // 4 :] = edges[axis, 0].item()
    edges = edges.to(draw(st.sampled_from([torch.int64, torch.int32])))
    return laid_out(edges, draw(st.sampled_from(["dense", "transposed", "sliced"])))


class Call(NamedTuple):
    """A call of one of the aggregation functions."""

    name: str
    kwargs: dict

    def run(self, namespace=fused_ops):
        return getattr(namespace, self.name)(**self.kwargs)

    def with_leaves(self, dtype=None):
        """A copy whose floating tensors require gradients, and those tensors."""
        leaves = []

        def leaf(tensor):
            if tensor.is_floating_point():
                leaves.append(tensor := tensor.detach().to(dtype or tensor.dtype).requires_grad_())
            return tensor

        kwargs = {name: value for name, value in self.kwargs.items() if name != "graph"}
        return Call(self.name, self.kwargs | tree_map_only(torch.Tensor, leaf, kwargs)), leaves


VARIANTS = ["sum", "mean", "weighted", "gine", "gine without relu"]


@st.composite
def aggregations(draw, variant, dtype, device):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    num_src = num_dst = draw(one_of(9, 0, 1, 2, 40, 130, interpreted_up_to=9))
    form = draw(st.sampled_from(["own", "own", "bipartite", "no self term"]))
    if form != "own":
        num_dst = draw(one_of(7, 0, 1, 70, interpreted_up_to=7))
    width = draw(one_of(8, 0, 1, 2, 3, 4, 7, 16, 17, 33, 64, 100, 130, interpreted_up_to=8))
    leading = draw(one_of((), (), (), (2,), (2, 3), interpreted_up_to=(2,)))

    def features(*shape):
        layout = draw(st.sampled_from(["dense", *LAYOUTS]))
        return laid_out(dyadic(*shape, dtype=dtype, device=device), layout)

    x = features(*leading, num_src, width)
    if form != "own":
        x = x, features(*leading, num_dst, width) if form == "bipartite" else None
    edges = draw(edge_lists(num_src, num_dst, device))
    kwargs = {
        "x": x,
        "graph": fused_ops.Graph(edges, (num_src, num_dst)) if draw(st.booleans()) else edges,
        "eps": draw(st.sampled_from([0.0, -1.25, torch.tensor([0.5], device=device)])),
        "out_dtype": draw(st.sampled_from([None, None, *FLOATS])),
        "size": (num_src, num_dst),
    }
    if variant.startswith("gine"):
        edge_attr = features(edges.shape[1], width)
        return Call("gine_aggregate", kwargs | {"edge_attr": edge_attr, "relu": variant == "gine"})
    if variant == "weighted":
        kwargs["edge_weight"] = features(edges.shape[1])
    return Call("gin_aggregate", kwargs | {"reduce": "mean" if variant == "mean" else "sum"})


def assert_rounded_once(actual, exact, dtype=None, slack=0.0):
    """`actual` is `exact` rounded to `dtype`; with `slack`, `exact` may be off by that much."""
    dtype = dtype or exact.dtype
    assert (actual.dtype, actual.shape) == (dtype, exact.shape)
    truncated = INTERPRETED and dtype == torch.bfloat16  # the interpreter does not round
    if slack or truncated:
        rtol = ROUNDING[dtype] * (4 if truncated else 1 if exact.dtype == torch.float64 else 2)
        torch.testing.assert_close(
            actual.double(), exact.double(), rtol=rtol, atol=slack, equal_nan=True
        )
    else:
        torch.testing.assert_close(actual, exact.to(dtype), rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def operator_calls():
    """Counts the fused_ops operators that run, without changing which ones do."""
    calls = Counter()
    with torch.autograd.profiler.profile() as profile:
        yield calls
    for event in profile.function_events:
        nested = event.cpu_parent
        while nested and nested.name != event.name:
            nested = nested.cpu_parent
        if event.name.startswith("fused_ops::") and not nested:
            calls[event.name.removeprefix("fused_ops::")] += 1


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_python(*arguments, check=True, cwd=ROOT, **environment):
    """Runs a new interpreter on `arguments`, or on the code that a single argument holds."""
    if len(arguments) == 1:
        arguments = "-c", textwrap.dedent(arguments[0])
    path = os.pathsep.join([str(ROOT), str(ROOT / "test"), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not check or done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done


def messages(calls):
    """Returns the error that each call raises, one to a line."""
    lines = []
    for call in calls:
        with pytest.raises((TypeError, ValueError, IndexError)) as caught:
            call()
        lines.append(f"{caught.type.__name__}: {caught.value}")
    return "\n".join(lines)
