"""Attention's operators under torch's compiler and exporter, and with bad input."""

import io

import pytest
import torch
from attention_samples import KINDS, attend
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from samples import dyadic, laid_out, messages, operator_calls, random_edges
from torch.export import Dim

import fused_ops
from fused_ops import (
    Graph,
    aggregate_heads,
    dot_scores,
    edge_softmax,
    gat_scores,
    gatv2_scores,
    reference,
)

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ops = torch.ops.fused_ops


def operator_samples(device, layout):
    def floats(*shape):
        return laid_out(dyadic(*shape, device=device), layout).requires_grad_()

    edges = laid_out(random_edges(6, 5, 20, device), layout)
    csr = ops.sort_edges(edges, 5, 6, False, True, False)
    graph, scores, att = (edges, csr, None, False), floats(20, 2), floats(1, 2, 4)
    x_src, x_dst, attr = floats(6, 2, 4), floats(5, 2, 4), floats(20, 2, 4)
    leaky = [x.detach() for x in (scores, x_dst, x_src, attr, att)]
    return {
        "gat_scores": (floats(6, 2), floats(5, 2), edges, scores),
        "gatv2_scores": (x_src, x_dst, edges, att, attr),
        "dot_scores": (x_dst, x_src, edges, attr),
        "edge_softmax": (scores, edges, 5),
        "aggregate_heads": (x_src, edges, scores, attr, 5),
        "head_terms": (x_src, att, floats(1, 2, 4)),
        "head_terms_backward": (floats(6, 2), floats(6, 2), x_src, att, floats(1, 2, 4)),
        "head_sums": (x_src, scores, attr, *graph, 5, "float64"),
        "head_dots": (x_dst, x_src, attr, *graph, 0.5),
        "leaky_scores": (x_dst, x_src, attr, att, *graph, 0.2),
        "leaky_scores_backward": (*leaky, *graph, 0.2, True, False),
        "row_softmax": (scores, edges, csr, 5, 6),
        "row_softmax_backward": (scores, floats(20, 2), edges, csr, 5, 6),
    }


@pytest.mark.parametrize("name", operator_samples("cpu", "dense"))
def test_opcheck_and_meta(device, name):
    op, args = getattr(ops, name).default, operator_samples(device, "transposed")[name]
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
    real, meta = op(*args), op(*(x.to("meta") if torch.is_tensor(x) else x for x in args))
    for ours, fake in zip(*map(torch.utils._pytree.tree_leaves, (real, meta)), strict=True):
        assert (fake.shape, fake.stride(), fake.dtype) == (ours.shape, ours.stride(), ours.dtype)


class EveryKind(torch.nn.Module):
    def forward(self, x, att, graph, namespace=fused_ops):
        return sum(attend(kind, x, att, graph, namespace) for kind in KINDS)


def inputs(nodes, device):
    x, att = torch.randn(nodes, 2, 4, device=device), torch.randn(1, 2, 4, device=device)
    return x.requires_grad_(), att.requires_grad_(), random_edges(nodes, nodes, 5 * nodes, device)


def with_gradients(function, x, att, *rest):
    out = function(x, att, *rest)
    return out, *torch.autograd.grad(out.sin().sum(), (x, att))


@pytest.mark.parametrize("prepared", [False, True])
def test_many_sizes_compile_once_forward_and_backward(device, prepared):
    compiled = torch.compile(EveryKind(), fullgraph=True, dynamic=True, backend="aot_eager")
    for nodes in (9, 30, 17):
        x, att, edges = inputs(nodes, device)
        with torch._dynamo.config.patch(error_on_recompile=True), operator_calls() as calls:
            ours = with_gradients(compiled, x, att, Graph(edges, nodes) if prepared else edges)
        exact = with_gradients(EveryKind(), x, att, edges, reference)
        torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-4)
    assert calls["row_softmax"] == calls["row_softmax_backward"] == len(KINDS)


def test_an_exported_program_is_stored_and_takes_other_sizes(device):
    shapes = {0: Dim("nodes")}, None, {1: Dim("edges")}
    torch.export.save(
        torch.export.export(EveryKind(), inputs(9, device), dynamic_shapes=shapes),
        file := io.BytesIO(),
    )
    other = inputs(30, device)
    with operator_calls() as calls:
        out = torch.export.load(file).module()(*other)
    assert calls["row_softmax"] == len(KINDS)
    torch.testing.assert_close(out, EveryKind()(*other), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs TorchScript")
def test_a_torchscript_trace_holds_torchs_own_operators():
    traced, other = torch.jit.trace(EveryKind(), inputs(9, "cpu")), inputs(30, "cpu")
    assert "fused_ops::" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(*other), EveryKind()(*other), rtol=1e-4, atol=1e-4)


def test_wrong_arguments(device):
    x, edges = torch.ones(5, 2, 3, device=device), random_edges(5, 5, 4, device)
    scores, csr = x[:4, :, 0], ops.sort_edges(edges, 5, 5, False, True, False)
    without_ids = ops.sort_edges(edges, 5, 5, False, False, False)
    calls = [
        lambda: gat_scores(x, edges),
        lambda: gat_scores((scores,) * 3, edges),
        lambda: gat_scores((scores, None), edges),
        lambda: gat_scores(x[..., 0], edges, x[..., 0]),
        lambda: gat_scores(x[..., 0], edges, negative_slope=x[0, 0, 0]),
        lambda: gatv2_scores((x, x[:, :1]), edges, x[0]),
        lambda: gatv2_scores(x, edges, x),
        lambda: gatv2_scores(x, edges, None),
        lambda: dot_scores(x, x.long(), edges),
        lambda: dot_scores(x, x, edges.t()),
        lambda: dot_scores(x[:4], x, Graph(edges, 5)),
        lambda: edge_softmax(scores, edges),
        lambda: edge_softmax(scores, edges, 5.0),
        lambda: edge_softmax(x, edges, 5),
        lambda: aggregate_heads(x[0], edges, scores),
        lambda: aggregate_heads(x, edges, scores[:, 0]),
        lambda: aggregate_heads(x, edges, scores, out_dtype=torch.int32),
        lambda: ops.head_sums(x, scores, x, edges, csr, None, False, 5, "float32"),
        lambda: ops.head_dots(x, scores, None, edges, csr, None, False, 1.0),
        lambda: ops.leaky_scores(x, x, None, None, edges, csr, None, False, 0.2),
        lambda: ops.row_softmax(scores, edges, without_ids, 5, 5),
        lambda: ops.row_softmax(scores, edges, csr, 6, 5),
        lambda: ops.row_softmax_backward(scores, scores[:3], edges, csr, 5, 5),
    ]
    assert_expected_inline(
        messages(calls),
        """\
ValueError: x_src must have shape [N, H], got [5, 2, 3]
TypeError: x must be a tensor or a pair (x_src, x_dst), got 3 items
TypeError: x_dst must be a tensor, got NoneType
ValueError: edge_attr must have shape [4, 2], got [5, 2]
TypeError: negative_slope must be a number, got Tensor
ValueError: x_dst must have shape [5, 2, 3], got [5, 1, 3]
ValueError: att must have shape [1, 2, 3], got [5, 2, 3]
TypeError: att must be a tensor, got NoneType
ValueError: key must be float64, float32, bfloat16 or float16, got torch.int64
ValueError: edge_index must have shape [2, E], got [4, 2]; pass `edge_index.t()`
ValueError: graph has 5 target nodes, but the other arguments have 4
TypeError: edge_softmax needs num_nodes, or a Graph in place of edge_index
TypeError: num_nodes must be an integer, got 5.0
ValueError: scores must have shape [4, H] or [4], got [5, 2, 3]
ValueError: x must have shape [N, H, C], got [2, 3]
ValueError: weights must have shape [4, 2], got [4]
ValueError: out_dtype must be float64, float32, bfloat16 or float16, got torch.int32
ValueError: attr must have shape [4, 2, 3], got [5, 2, 3]
ValueError: other must have as many dimensions as own
ValueError: own must have 2 dimensions, got shape [5, 2, 3]
ValueError: attention needs a csr that was sorted with ids
ValueError: csr is damaged, or was sorted for a graph of another size
ValueError: weights must have shape [4, 2], got [3, 2]""",
    )


def test_an_operand_on_another_device_is_named():
    x, edges = torch.ones(5, 2, 3), random_edges(5, 5, 4)
    with pytest.raises(ValueError, match="weights is on meta, but the other operands are on cpu"):
        aggregate_heads(x, edges, torch.ones(4, 2, device="meta"))


@pytest.mark.kernel
@pytest.mark.big
@given(st.sampled_from([200, 20_000]), st.data(), st.sampled_from([-1, -(2**31), 2**31 - 1, 10**6]))
def test_any_damaged_entry_of_a_csr_is_an_error_or_unused(num_edges, data, value):
    x, scores, edges = dyadic(30, 2, 3), dyadic(num_edges, 2), random_edges(30, 30, num_edges)
    edges[1, num_edges // 3 :] = 7
    csr = ops.sort_edges(edges, 30, 30, False, True, False)
    graph = edges, csr, None, False
    calls = [
        lambda: ops.head_dots(x, x, None, *graph, 1.0),
        lambda: ops.leaky_scores_backward(scores, x, x, None, x[:1], *graph, 0.5, False, True),
        lambda: ops.row_softmax(scores, edges, csr, 30, 30),
    ]
    expected = [call() for call in calls]
    csr[data.draw(st.integers(0, 40) | st.integers(0, len(csr) - 1))] = value
    for call, right in zip(calls, expected, strict=True):
        try:
            torch.testing.assert_close(call(), right, rtol=0, atol=0)
        except ValueError as error:
            assert "csr is damaged" in str(error)  # noqa: PT017 (either outcome is right)
