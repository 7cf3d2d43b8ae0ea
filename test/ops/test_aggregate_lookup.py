"""aggregate_lookup against float64, its derivatives, and its errors."""

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from samples import (
    FLOATS,
    LAYOUTS,
    assert_rounded_once,
    dyadic,
    edge_lists,
    laid_out,
    messages,
    operator_calls,
    random_edges,
    star,
    threads,
)

from fused_ops._checks import TYPE_NAMES

ops = torch.ops.fused_ops


def arguments(x, edges, sizes, num_rows=None, transposed=False):
    """Returns those of a GINE layer's call, whose table has these leading sizes."""
    num_cols, width = x.shape[-2:]
    num_rows = num_cols if num_rows is None else num_rows
    return {
        "x": x,
        "edge_index": edges,
        "csr": ops.sort_edges(edges, num_rows, num_cols, transposed, True, False),
        "num_rows": num_rows,
        "transposed": transposed,
        "out_type": TYPE_NAMES[x.dtype],
        "self_eps": 0.25,
        "eps": torch.tensor([0.5], dtype=x.dtype),
        "x_dst": dyadic(*x.shape[:-2], num_rows, width, dtype=x.dtype),
        "relu": True,
        "table": dyadic(*sizes, width, dtype=x.dtype),
        "codes": [torch.randint(size, edges.shape[1:]) for size in sizes],
    }


def reference(x, edge_index, transposed, self_eps, eps, x_dst, relu, table, codes, **_):
    src, dst = edge_index.flip(0) if transposed else edge_index
    sent = x.double()[..., src, :] + table.double()[tuple(codes)]
    own = (1 + self_eps + eps.double()) * x_dst.double()
    return own.index_add(-2, dst, sent.relu() if relu else sent)


def assert_exact(call):
    assert_rounded_once(ops.aggregate_lookup(**call), reference(**call), call["x"].dtype)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", FLOATS)
@given(data=st.data())
def test_values_are_rounded_once(dtype, data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    num_src, num_dst = one_of((9, 9), (40, 7), (0, 3), (3, 0))
    x = dyadic(*one_of((), (2,), (2, 3)), num_src, one_of(8, 0, 1, 17, 130), dtype=dtype)
    edges = data.draw(edge_lists(num_src, num_dst, "cpu"))
    call = arguments(x, edges, one_of((5,), (1,), (5, 6, 2), (1000,)), num_dst)
    call["table"] = laid_out(call["table"].to(one_of(dtype, *FLOATS)), one_of(*LAYOUTS))
    call["codes"] = [
        laid_out(code.to(one_of(torch.int64, torch.int32)), one_of(*LAYOUTS))
        for code in call["codes"]
    ]
    assert_exact(call | {"relu": one_of(True, False)})


@pytest.mark.kernel
@pytest.mark.parametrize("rows", [19, 20, 21])
def test_the_last_row_of_a_table_about_as_long_as_the_edges(rows):
    call = arguments(dyadic(6, 4), random_edges(6, 6, 20), [rows])
    assert_exact(call | {"codes": [torch.full((20,), rows - 1)]})


@pytest.mark.kernel
@pytest.mark.parametrize("count", [1, 3])
def test_a_hub(count):
    with threads(count):
        assert_exact(arguments(dyadic(40_001, 4), star(40_000), [5, 3]))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["x", "eps", "x_dst", "table"])
def test_derivatives_come_from_aggregate(name, transposed):
    call = arguments(torch.randn(6, 3).double(), random_edges(6, 6, 20), [3, 2], 6, transposed)

    def run(leaf):
        return ops.aggregate_lookup(**call | {name: leaf})

    leaf = call[name].clone().requires_grad_()
    with operator_calls() as calls:
        torch.testing.assert_close(run(leaf), reference(**call))
    assert calls["aggregate"] == 1
    torch.autograd.gradcheck(run, leaf, check_forward_ad=True)
    exact = torch.func.jacrev(lambda leaf: reference(**call | {name: leaf}))(call[name])
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(run)(call[name]), exact)


@pytest.mark.parametrize("training", [False, True])
def test_opcheck(training):
    call = arguments(dyadic(6, 4), random_edges(6, 6, 20), [3, 2])
    call["table"].requires_grad_(training)
    torch.library.opcheck(ops.aggregate_lookup.default, tuple(call.values()))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("count", [2, 20], ids=["stored", "in place"])
@pytest.mark.parametrize("pair", [(0, 2), (1, -1), (-1, 0), (3, 0), (2**32, 0), (-(2**63), 0)])
def test_a_bad_code_never_names_another_row(pair, count, training):
    call = arguments(dyadic(6, 4).requires_grad_(training), random_edges(6, 6, count), [3, 2])
    call["codes"][0][-1], call["codes"][1][-1] = pair
    with pytest.raises(IndexError):
        ops.aggregate_lookup(**call)


def test_errors():
    call = arguments(dyadic(6, 4), edges := random_edges(6, 6, 20), [3])
    damaged, (code,) = call["csr"].clone(), call["codes"]
    damaged[-1] = 20
    changes = [
        {"codes": [code.index_fill(0, torch.tensor(7), -1)]},
        {"codes": []},
        {"codes": [code, code]},
        {"codes": [code[1:]]},
        {"codes": [code.float()]},
        {"table": dyadic(3, 5)},
        {"table": dyadic(3, 4).long()},
        {"table": dyadic(0, 4), "codes": [code * 0]},
        {"csr": ops.sort_edges(edges, 6, 6, False, False, False)},
        {"csr": damaged},
    ]
    assert_expected_inline(
        messages(lambda new=new: ops.aggregate_lookup(**call | new) for new in changes),
        """\
IndexError: codes[0][7] is -1, outside the valid range [0, 3)
ValueError: codes must hold at least one tensor
ValueError: table must have a dimension for each tensor in codes, and then 4 columns, got [3, 4]
ValueError: codes[0] must have shape [20], got [19]
ValueError: codes[0] must be int64 or int32, got torch.float32
ValueError: table must have a dimension for each tensor in codes, and then 4 columns, got [3, 5]
ValueError: table must be float64, float32, bfloat16 or float16, got torch.int64
IndexError: codes[0][0] is 0, outside the valid range [0, 0)
ValueError: codes need a csr that was sorted with ids
ValueError: csr is damaged, or was sorted for a graph of another size""",
    )
