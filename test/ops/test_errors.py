"""Bad input: the error names its cause, and nothing outside the tensors is touched."""

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from samples import messages, random_edges, threads

import fused_ops
from fused_ops import Graph, col_sum, gin_aggregate, gin_layer, gine_aggregate
from fused_ops.ops.gate import NO_GATE, Gate
from fused_ops.ops.pool import pool

ops = torch.ops.fused_ops


def test_wrong_arguments(device):
    x, edges = torch.ones(5, 3, device=device), random_edges(5, 5, 4)
    edges, weight = edges.to(x.device), x.new_ones(2, 3)
    huge = edges[:, :1].expand(2, 2**31)
    calls = [
        lambda: ops.col_sum(x, 0),
        lambda: ops.col_sum(x[0, 0]),
        lambda: ops.col_sum(x.cfloat()),
        lambda: ops.col_sum(x, None, torch.complex64),
        lambda: col_sum([1, 2]),
        lambda: ops.gin_aggregate(x, edges.t()),
        lambda: ops.gin_aggregate(x, edges[0]),
        lambda: ops.gin_aggregate(x, edges.float()),
        lambda: ops.gin_aggregate(x[0], edges),
        lambda: ops.gin_aggregate(x.long(), edges),
        lambda: ops.gin_aggregate(x, edges, x[0]),
        lambda: ops.gin_aggregate(x, edges, 0.0, torch.int32),
        lambda: ops.gin_aggregate(x, huge),
        lambda: ops.gin_aggregate(x[:1].expand(2**31, 3), edges),
        lambda: gin_aggregate(x, edges.tolist()),
        lambda: gin_aggregate(x, edges, "0"),
        lambda: gin_aggregate(x, edges, reduce="prod"),
        lambda: gin_aggregate(x, edges, edge_weight=x[:4, :2]),
        lambda: gin_aggregate(x, edges, size=(5, 6)),
        lambda: gin_aggregate(x, edges, size="5"),
        lambda: gin_aggregate((x, x[:, :2]), edges),
        lambda: gin_aggregate((x, x, x), edges),
        lambda: gin_aggregate(x, Graph(edges, 6)),
        lambda: gine_aggregate(x, edges, x),
        lambda: gine_aggregate(x, edges, None),
        lambda: gin_layer(x, edges, weight, None, weight, None),
        lambda: gin_layer(x, edges, weight, x[0], weight.t(), None),
        lambda: Graph(edges, -1),
        lambda: Graph(edges, 2**31),
        lambda: Graph(edges, 5.0),
        lambda: fused_ops.patch(len),
    ]
    assert_expected_inline(
        messages(calls),
        """\
ValueError: ks must be at least 1, got 0
ValueError: x must have at least one dimension
ValueError: x must be float64, float32, bfloat16, float16, an integer or bool
ValueError: dtype must be float64, float32, bfloat16, float16, a signed integer, uint8 or bool
TypeError: x must be a tensor, got list
ValueError: edge_index must have shape [2, E], got [4, 2]; pass `edge_index.t()`
ValueError: edge_index must have shape [2, E], got [4]
ValueError: edge_index must be int64 or int32, got torch.float32
ValueError: x must have shape [N, F] or [..., N, F], got [3]
ValueError: x must be float64, float32, bfloat16 or float16, got torch.int64
ValueError: eps must have one element, got shape [3]
ValueError: out_dtype must be float64, float32, bfloat16 or float16, got torch.int32
ValueError: the number of edges must be in [0, 2^31 - 1], got 2147483648
ValueError: the number of nodes must be in [0, 2^31 - 1], got 2147483648
TypeError: edge_index must be a tensor, got list
TypeError: eps must be a number or a one-element tensor, got str
ValueError: reduce must be 'sum', 'mean', 'max' or 'min', got 'prod'
ValueError: edge_weight must have shape [4], got [4, 2]
ValueError: size has 6 target nodes, but x has 5
TypeError: size must be an integer or a pair (N_src, N_dst), got '5'
ValueError: x_dst has shape [5, 2] and x_src [5, 3]; they may differ only in the number of nodes
TypeError: x must be a tensor or a pair (x_src, x_dst), got 3 items
ValueError: graph has 6 source nodes, but x has 5
ValueError: edge_attr must have shape [4, 3], got [5, 3]
TypeError: edge_attr must be a tensor, got NoneType
ValueError: weight2 must have shape [out, 2], got [2, 3]
ValueError: bias1 must have shape [2], got [3]
ValueError: the number of nodes must be in [0, 2^31 - 1], got -1
ValueError: the number of nodes must be in [0, 2^31 - 1], got 2147483648
TypeError: size must be an integer or a pair of integers, got 5.0
TypeError: model must be a torch.nn.Module, got builtin_function_or_method""",
    )


def test_wrong_arguments_to_pool(device):
    x = torch.ones(5, 3, device=device)
    batch = x.new_zeros(5, dtype=torch.int64)
    calls = [
        lambda: pool(x, None),
        lambda: pool(x.long(), batch),
        lambda: pool(x[0, 0], batch),
        lambda: pool(x, batch.float()),
        lambda: pool(x, batch[:4]),
        lambda: pool(x, batch[None]),
        lambda: pool(x, batch, 2.0),
        lambda: pool(x, batch, -1),
        lambda: pool(x, batch, 1, "prod"),
    ]
    assert_expected_inline(
        messages(calls),
        """\
TypeError: batch must be a tensor, got NoneType
ValueError: x must be float64, float32, bfloat16 or float16, got torch.int64
ValueError: x must have shape [N, F] or [..., N, F], got []
ValueError: batch must be int64 or int32, got torch.float32
ValueError: batch must have shape [5], got [4]
ValueError: batch must have shape [N], got [1, 5]
TypeError: size must be an integer, got 2.0
ValueError: the number of graphs must be in [0, 2^31 - 1], got -1
ValueError: reduce must be 'sum', 'mean', 'max' or 'min', got 'prod'""",
    )


def test_a_bad_graph_id_or_live_count_is_named():
    x, batch = torch.ones(3, 2), torch.tensor([0, 2**32, -1])
    calls = [
        lambda: pool(x, batch, 4),
        lambda: pool(x[::2], batch[::2]),
        lambda: ops.unpool(x, batch, None, None, None, None),
        lambda: ops.pool(x, batch, 4, "sum", torch.tensor(4)),
        lambda: ops.pool(x, batch, 4, "sum", torch.tensor(-1)),
        lambda: ops.pool(x, batch, 4, "sum", torch.tensor(1.0)),
        lambda: ops.pool(x, batch, 4, "sum", batch),
    ]
    assert_expected_inline(
        messages(calls),
        """\
IndexError: batch[1] is 4294967296, but graphs must be in [0, 4)
IndexError: batch[1] is -1, but graphs must be in [0, 1)
IndexError: batch[1] is 4294967296, but graphs must be in [0, 3)
ValueError: live_rows must be in [0, 3], got 4
ValueError: live_rows must be in [0, 3], got -1
ValueError: live_rows must be int64 or int32, got torch.float32
ValueError: live_rows must have one element""",
    )


def test_mixed_devices_and_layouts():
    x, edges = torch.ones(5, 3), random_edges(5, 5, 4)
    calls = [
        lambda: ops.gin_aggregate(x, edges.to("meta")),
        lambda: ops.gin_aggregate(x, edges, torch.zeros(1, device="meta")),
        lambda: gin_aggregate(x, Graph(edges, 5).to("meta")),
        lambda: gine_aggregate(x, edges, x[:4].to("meta")),
        lambda: pool(x, edges[0].to("meta"), 5),
        lambda: fused_ops.lookup(edges.t(), [x, x.to("meta")]),
        lambda: gin_aggregate(x.to_sparse(), edges),
        lambda: col_sum(x.to_sparse()),
    ]
    assert_expected_inline(
        messages(calls),
        """\
ValueError: edge_index is on meta, but x is on cpu
ValueError: eps is on meta, but x is on cpu
ValueError: graph is on meta, but x is on cpu; use graph.to()
ValueError: edge_attr is on meta, but x is on cpu
ValueError: graph_ids is on meta, but x is on cpu
ValueError: tables is on meta, but codes is on cpu
ValueError: x must be a dense tensor, got layout torch.sparse_coo
ValueError: x must be a dense tensor, got layout torch.sparse_coo""",
    )


@pytest.mark.kernel
@pytest.mark.big
@pytest.mark.parametrize("value", [-1, 5000, 2**32 + 1])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("num_edges", [10, 600_000])
def test_a_bad_index_is_named(device, value, axis, num_edges):
    edges = random_edges(5000, 5000, num_edges, device)
    edges[axis, -3], edges[1 - axis, -1] = value, -7
    calls = [lambda: Graph(edges, 5000)]
    if device == "cpu":
        calls.append(lambda: ops.gin_aggregate(torch.ones(5000, 2), edges))
    expected = f"edge_index[{axis}, {num_edges - 3}] is {value}, outside the valid range [0, 5000)"
    with threads(4):
        assert messages(calls).splitlines() == [f"IndexError: {expected}"] * len(calls)


@pytest.mark.parametrize("value", [5, 2**32 + 1])  # the second is 1 as an int32
@pytest.mark.parametrize("axis", [0, 1])
def test_a_graph_refuses_its_only_bad_index(value, axis):
    edges = random_edges(5, 5, 100)
    edges[axis, 40] = value
    with pytest.raises(IndexError, match=rf"edge_index\[{axis}, 40\] is {value}, outside"):
        Graph(edges, 5)


def test_a_bad_index_raises_in_compiled_code():
    compiled = torch.compile(gin_aggregate, backend="aot_eager", fullgraph=True)
    with pytest.raises(IndexError, match=r"edge_index\[0, 0\] is -1"):
        compiled(torch.ones(5, 2), torch.tensor([[-1], [0]]))


@pytest.mark.kernel
@pytest.mark.big
def test_edges_that_only_claim_to_be_sorted():
    with pytest.raises(ValueError, match="marked as sorted, but is out of order at edge 2"):
        ops.sort_edges(torch.tensor([[0, 0, 0], [0, 2, 1]]), 3, 3, False, False, True)


def with_csr(x, edges, csr, attr):
    rest = 0.0, None, None, False, None, attr, False, None, None, False
    return ops.aggregate(x, edges, csr, None, len(x), False, "float32", *rest)


@pytest.mark.kernel
@pytest.mark.big
@given(st.sampled_from([200, 20_000]), st.data(), st.sampled_from([-1, -(2**31), 2**31 - 1, 10**6]))
def test_any_damaged_entry_of_a_csr_is_an_error_or_unused(num_edges, data, value):
    x, attr, edges = torch.ones(30, 5), torch.ones(num_edges, 5), random_edges(30, 30, num_edges)
    edges[1, num_edges // 3 :] = 7
    csr = ops.sort_edges(edges, 30, 30, False, True, False)
    expected = with_csr(x, edges, csr, attr)
    place = data.draw(st.integers(0, 40) | st.integers(0, len(csr) - 1))
    csr[place] = value
    is_mark = 31 <= place < len(csr) - 2 * num_edges
    if is_mark and (place - 31) % 128:  # the CPU reads only some marks
        assert torch.equal(with_csr(x, edges, csr, attr), expected)
    else:
        with pytest.raises(ValueError, match="csr is damaged"):
            with_csr(x, edges, csr, attr)


@pytest.mark.kernel
@pytest.mark.big
def test_hand_made_arguments_to_the_inner_operators():
    x, edges = torch.ones(5, 3), random_edges(5, 5, 4)
    csr, bad = ops.sort_edges(edges, 5, 5, False, False, False), torch.tensor([0, 5])
    calls = [
        lambda: with_csr(x[:4], edges, csr, None),
        lambda: with_csr(x, edges, csr.long(), None),
        lambda: with_csr(x, edges, csr[:0], None),
        lambda: with_csr(x, edges, csr, x[:4]),
        lambda: ops.row_dot(x, x[:4]),
        lambda: ops.weight_grad(x, bad, bad, x, None, *NO_GATE),
        lambda: ops.weight_grad(x, bad, bad[:1], x, None, *NO_GATE),
        lambda: ops.attr_grad(x, bad, bad, None, *NO_GATE, 0, "float32"),
        lambda: ops.attr_grad(x, bad // 2, -bad, None, *Gate(x, x[:2], relu=True), 0, "float32"),
        lambda: ops.attr_grad(x, bad // 2, bad, None, *Gate(x, x[:1], relu=True), 0, "float32"),
        lambda: ops.attr_grad(x, bad // 2, bad, None, *NO_GATE, 1, "float32"),
        lambda: ops.weight_grad(x, bad // 2, bad, x, None, x, None, None, False, x, False),
        lambda: ops.weight_grad(x, bad // 2, bad // 2, x, None, x, None, None, True, x, False),
        lambda: ops.weight_grad(x, bad // 2, bad // 2, x, None, x, None, None, False, x[:2], False),
        lambda: ops.attr_grad(x, bad // 2, bad, None, x, None, None, False, x, True, 0, "float32"),
        lambda: ops.attr_grad(x, bad // 2, bad, None, x, None, None, False, x, True, 0, "float64"),
    ]
    assert_expected_inline(
        messages(calls),
        """\
ValueError: csr is damaged, or was sorted for a graph of another size
ValueError: csr is damaged, or was sorted for a graph of another size
ValueError: csr is damaged, or was sorted for a graph of another size
ValueError: edge weights and features need a csr that was sorted with ids
ValueError: b must have shape [5, 3], got [4, 3]
IndexError: an edge names a node that is not a row of the features
ValueError: cols must have shape [2], got [1]
IndexError: an edge names a node that is not a row of the features
IndexError: an edge names a node that is not a row of the features
ValueError: gate_attr must have shape [2, 3], got [1, 3]
ValueError: summed_dims must count leading dimensions of grad
IndexError: an edge names a node that is not a row of the features
ValueError: a gate needs gate_x, and gate_best or gate_relu; gate_relu needs gate_attr
ValueError: gate_best must have shape [5, 3], got [2, 3]
IndexError: an edge names a node that is not a row of the features
ValueError: gate_best must be float64 if any operand is, and otherwise float32""",
    )


@pytest.mark.kernel
@pytest.mark.big
def test_freed_storage_is_not_taken_for_an_absent_operand():
    x, freed, edges = torch.ones(3, 1), torch.ones(4, 1)[1:], random_edges(3, 3, 5)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x_dst has elements, but its storage has been freed"):
        gin_aggregate((x, freed), edges)
    with pytest.raises(ValueError, match="x has elements, but its storage has been freed"):
        col_sum(freed)


def test_a_failed_allocation_says_so():
    with pytest.raises(RuntimeError, match="can't allocate memory for 1125899906842624 elements"):
        col_sum(torch.ones(1, 1).expand(2, 2**50))
