"""Max, min and pooling under torch's tracers, and their Triton kernels without a GPU."""

import pytest
import torch
from expecttest import assert_expected_inline
from samples import (
    dyadic,
    laid_out,
    operator_calls,
    random_edges,
)
from torch.export import Dim

from fused_ops import gin_aggregate, gine_aggregate
from fused_ops.ops.pool import pool

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ops = torch.ops.fused_ops
NAMES = ["aggregate_extreme", "aggregate_winners", "attr_grad", "weight_grad", "pool", "unpool"]


def test_schemas():
    assert_expected_inline(
        "\n".join(str(getattr(ops, name).default._schema) for name in NAMES),
        """\
fused_ops::aggregate_extreme(Tensor x, Tensor edge_index, Tensor csr, Tensor? csr_t, SymInt num_rows, bool transposed, str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, Tensor? weight, Tensor? attr, bool relu, bool smallest, bool with_ties) -> (Tensor, Tensor, Tensor)
fused_ops::aggregate_winners(Tensor x, Tensor edge_index, Tensor csr, Tensor? csr_t, SymInt num_rows, bool transposed, str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, Tensor? weight, Tensor? attr, Tensor gate_x, Tensor? gate_attr, Tensor? gate_weight, bool gate_relu, Tensor gate_best, bool gate_by_row) -> Tensor
fused_ops::attr_grad(Tensor grad, Tensor rows, Tensor cols, Tensor? weight, Tensor? gate_x, Tensor? gate_attr, Tensor? gate_weight, bool gate_relu, Tensor? gate_best, bool gate_by_row, int summed_dims, str out_type) -> Tensor
fused_ops::weight_grad(Tensor grad, Tensor rows, Tensor cols, Tensor x, Tensor? attr, Tensor? gate_x, Tensor? gate_attr, Tensor? gate_weight, bool gate_relu, Tensor? gate_best, bool gate_by_row) -> Tensor
fused_ops::pool(Tensor x, Tensor graph_ids, SymInt size, str reduce, Tensor? live_rows=None) -> (Tensor, Tensor)
fused_ops::unpool(Tensor grad, Tensor graph_ids, Tensor? counts, Tensor? gate_x, Tensor? gate_best, Tensor? live_rows) -> Tensor""",  # noqa: E501
    )


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    def floats(*shape):
        return laid_out(dyadic(*shape, device=device), "transposed").requires_grad_()

    edges, x, weight, attr = random_edges(6, 6, 20, device), floats(6, 4), floats(20), floats(20, 4)
    csr = ops.sort_edges(edges, 6, 6, False, True, False)
    leading = x, edges, csr, None, 6, False, "float32", 0.0, floats(1), None, weight, attr
    best = ops.aggregate_extreme(*leading, True, False, True)[1]
    gate = x.detach(), attr.detach(), weight.detach(), True, best, False
    live = edges.new_tensor([17])
    out, counts = ops.pool(attr.detach(), edges[0], 6, "max", live)
    args = {
        "aggregate_extreme": (*leading, True, False, True),
        "aggregate_winners": (*leading, *gate),
        "attr_grad": (x, edges[1], edges[0], weight, *gate, 0, "float32"),
        "weight_grad": (floats(6, 4), edges[1], edges[0], x, attr, *gate),
        "pool": (attr, edges[0], 7, "mean", live),
        "unpool": (x, edges[0], counts, attr.detach(), out, live),
    }[name]
    assert set(torch.library.opcheck(getattr(ops, name).default, args).values()) == {"SUCCESS"}


class Model(torch.nn.Module):
    def forward(self, x, edges, weight, attr, batch, graphs):
        x = gin_aggregate(x, edges, reduce="max")
        x = gine_aggregate(x, edges, attr, edge_weight=weight, reduce="min")
        x = gine_aggregate(x, edges, attr, edge_weight=weight, reduce="mean")
        return pool(x, batch, graphs.shape[0], "max") + pool(x, batch, graphs.shape[0], "mean")


def inputs(nodes, device):
    count, size = 3 * nodes + 1, nodes // 3
    x, weight, attr = (
        torch.randn(shape, device=device) for shape in ((nodes, 4), count, (count, 4))
    )
    batch = torch.randint(size, (nodes,), device=device)
    return x, random_edges(nodes, nodes, count, device), weight, attr, batch, x.new_empty(size)


def step(model, args):
    leaves = [args[place].requires_grad_() for place in (0, 2, 3)]
    out = model(*args)
    return out, *torch.autograd.grad(out.sin().sum(), leaves)


def test_compiles_once_forward_and_backward(device):
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for nodes in (20, 31, 50):
            args = inputs(nodes, device)
            with operator_calls() as calls:
                results = step(compiled, args)
            assert all(calls[name] for name in NAMES)
            torch.testing.assert_close(results, step(Model(), args))


def test_an_exported_program_takes_other_sizes_and_can_be_trained(device):
    sizes = [{0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}, *[{0: Dim.DYNAMIC}] * 4]
    program = torch.export.export(Model(), inputs(20, device), dynamic_shapes=sizes)
    assert "fused_ops.aggregate_extreme" in program.graph_module.code
    args = inputs(31, device)
    torch.testing.assert_close(step(program.module(), args), step(Model(), args))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_torchscript_traces_other_sizes(device):
    traced, args = torch.jit.trace(Model(), inputs(20, device)), inputs(31, device)
    torch.testing.assert_close(traced(*args), Model()(*args))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", ["export", "jit"])
def test_a_traced_pool_counts_its_graphs_at_each_call(device, tracer):
    class Readout(torch.nn.Module):
        def forward(self, x, batch):
            return pool(x, batch)

    x, batch = torch.ones(3, 1, device=device), torch.tensor([0, 0, 1], device=device)
    if tracer == "jit":
        traced = torch.jit.trace(Readout(), (x, batch))
    else:
        traced = torch.export.export(Readout(), (x, batch)).module()
    assert traced(x, 2 * batch).tolist() == [[2], [0], [1]]
