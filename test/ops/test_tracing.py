"""Schemas, fake kernels, torch.compile and torch.export."""

import pytest
import torch
from expecttest import assert_expected_inline
from samples import dyadic, laid_out, operator_calls, random_edges, run_python
from torch.export import Dim
from torch_geometric.nn import GINEConv
from torch_geometric.nn.models import GIN

import fused_ops
from fused_ops import Graph, reference

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ops = torch.ops.fused_ops


def test_schemas():
    """Exported programs store these: they may only gain trailing arguments with defaults."""
    names = torch._C._dispatch_get_all_op_names()
    ours = [name.removeprefix("fused_ops::") for name in names if name.startswith("fused_ops::")]
    schemas = [torch._C._get_schema(*f"fused_ops::{name}.".split(".")[:2]) for name in sorted(ours)]
    assert_expected_inline(
        "\n".join(map(str, schemas)),
        """\
fused_ops::aggregate(Tensor x, Tensor edge_index, Tensor csr, Tensor? csr_t, SymInt num_rows, bool transposed, str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, bool mean, Tensor? weight, Tensor? attr, bool relu, Tensor? gate_x, Tensor? gate_attr, bool gate_by_row) -> Tensor
fused_ops::aggregate_extreme(Tensor x, Tensor edge_index, Tensor csr, Tensor? csr_t, SymInt num_rows, bool transposed, str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, Tensor? weight, Tensor? attr, bool relu, bool smallest, bool with_ties) -> (Tensor, Tensor, Tensor)
fused_ops::aggregate_heads(Tensor x, Tensor edge_index, Tensor weights, Tensor? edge_attr=None, SymInt? num_nodes=None) -> Tensor
fused_ops::aggregate_lookup(Tensor x, Tensor edge_index, Tensor csr, SymInt num_rows, bool transposed, str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, bool relu, Tensor table, Tensor[] codes) -> Tensor
fused_ops::aggregate_winners(Tensor x, Tensor edge_index, Tensor csr, Tensor? csr_t, SymInt num_rows, bool transposed, str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, Tensor? weight, Tensor? attr, Tensor gate_x, Tensor? gate_attr, Tensor? gate_weight, bool gate_relu, Tensor gate_best, bool gate_by_row) -> Tensor
fused_ops::aggregate_with_messages(Tensor x, Tensor edge_index, Tensor csr, Tensor? csr_t, SymInt num_rows, bool transposed, str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, Tensor? weight, Tensor? gate_x, Tensor? gate_attr, Tensor? gate_weight, bool gate_relu, Tensor? gate_best, bool gate_by_row, str messages_type) -> (Tensor, Tensor)
fused_ops::attr_grad(Tensor grad, Tensor rows, Tensor cols, Tensor? weight, Tensor? gate_x, Tensor? gate_attr, Tensor? gate_weight, bool gate_relu, Tensor? gate_best, bool gate_by_row, int summed_dims, str out_type) -> Tensor
fused_ops::batch_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? live_rows, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? num_batches_tracked, float momentum, float eps, bool relu) -> (Tensor, Tensor)
fused_ops::batch_norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor? live_rows, Tensor statistics, bool training, bool relu) -> (Tensor, Tensor, Tensor)
fused_ops::batch_norm_eval(Tensor x, Tensor? weight, Tensor? bias, Tensor? live_rows, Tensor running_mean, Tensor running_var, float eps, bool relu) -> (Tensor, Tensor)
fused_ops::col_sum(Tensor x, SymInt? ks=None, ScalarType? dtype=None) -> Tensor
fused_ops::copy_into_padded(Tensor(a!)[] buffers, Tensor[] sources, Tensor(b!)[] counts, int[] values) -> ()
fused_ops::cpu_capability() -> str
fused_ops::digest_watched(int watch) -> int
fused_ops::dot_scores(Tensor query, Tensor key, Tensor edge_index, Tensor? edge_attr=None, float? scale=None) -> Tensor
fused_ops::edge_softmax(Tensor scores, Tensor edge_index, SymInt num_nodes) -> Tensor
fused_ops::end_watch(int watch) -> ()
fused_ops::gat_scores(Tensor x_src, Tensor x_dst, Tensor edge_index, Tensor? edge_attr=None, float negative_slope=0.20000000000000001) -> Tensor
fused_ops::gather_batch(Tensor like, Tensor[] sources, Tensor totals, Tensor recipes, Tensor graphs, int? pinned_from) -> Tensor[]
fused_ops::gather_segments(Tensor source, int dim, Tensor starts, Tensor offsets, Tensor? increments, SymInt size) -> Tensor
fused_ops::gatv2_scores(Tensor x_src, Tensor x_dst, Tensor edge_index, Tensor att, Tensor? edge_attr=None, float negative_slope=0.20000000000000001) -> Tensor
fused_ops::gin_aggregate(Tensor x, Tensor edge_index, Tensor? eps=None, ScalarType? out_dtype=None) -> Tensor
fused_ops::gin_aggregate.float(Tensor x, Tensor edge_index, float eps, ScalarType? out_dtype=None) -> Tensor
fused_ops::gin_layer(Tensor x, Tensor edge_index, Tensor csr, SymInt num_rows, bool transposed, str out_type, float? self_eps, Tensor? eps, Tensor? x_dst, bool mean, Tensor weight1, Tensor? bias1, Tensor? scale1, Tensor? shift1, Tensor weight2, Tensor? bias2, Tensor? scale2, Tensor? shift2, bool final_relu, bool tf32=False) -> Tensor
fused_ops::head_dots(Tensor own, Tensor other, Tensor? attr, Tensor edge_index, Tensor csr, Tensor? csr_t, bool transposed, float factor) -> Tensor
fused_ops::head_sums(Tensor x, Tensor weights, Tensor? attr, Tensor edge_index, Tensor csr, Tensor? csr_t, bool transposed, SymInt num_rows, str out_type) -> Tensor
fused_ops::head_terms(Tensor x, Tensor att_src, Tensor att_dst) -> (Tensor, Tensor)
fused_ops::head_terms_backward(Tensor grad_src, Tensor grad_dst, Tensor x, Tensor att_src, Tensor att_dst) -> (Tensor, Tensor)
fused_ops::leaky_scores(Tensor own, Tensor other, Tensor? attr, Tensor? att, Tensor edge_index, Tensor csr, Tensor? csr_t, bool transposed, float slope) -> Tensor
fused_ops::leaky_scores_backward(Tensor grad, Tensor own, Tensor other, Tensor? attr, Tensor? att, Tensor edge_index, Tensor csr, Tensor? csr_t, bool transposed, float slope, bool with_attr, bool with_att) -> (Tensor, Tensor, Tensor)
fused_ops::lookup(Tensor codes, Tensor[] tables) -> Tensor
fused_ops::lookup_backward(Tensor grad, Tensor codes, SymInt[] sizes) -> Tensor
fused_ops::pool(Tensor x, Tensor graph_ids, SymInt size, str reduce, Tensor? live_rows=None) -> (Tensor, Tensor)
fused_ops::refresh_edges(Tensor edge_index, Tensor snapshot, Tensor csr, Tensor? csr_t, SymInt num_src, SymInt num_dst) -> (Tensor, Tensor, Tensor)
fused_ops::refresh_edges_(Tensor edge_index, Tensor(a!) snapshot, Tensor(b!) csr, Tensor(c!)? csr_t, SymInt num_src, SymInt num_dst) -> ()
fused_ops::row_dot(Tensor a, Tensor b) -> Tensor
fused_ops::row_softmax(Tensor scores, Tensor edge_index, Tensor csr, SymInt num_rows, SymInt num_cols) -> Tensor
fused_ops::row_softmax_backward(Tensor grad, Tensor weights, Tensor edge_index, Tensor csr, SymInt num_rows, SymInt num_cols) -> Tensor
fused_ops::same_edges(Tensor edge_index, Tensor snapshot) -> bool
fused_ops::snapshot_edges(Tensor edge_index, SymInt num_src, SymInt num_dst, bool with_ids, bool presorted) -> (Tensor, Tensor)
fused_ops::sort_edges(Tensor edge_index, SymInt num_rows, SymInt num_cols, bool transposed, bool with_ids, bool presorted) -> Tensor
fused_ops::unpool(Tensor grad, Tensor graph_ids, Tensor? counts, Tensor? gate_x, Tensor? gate_best, Tensor? live_rows) -> Tensor
fused_ops::watch_tensors(Tensor[] tensors) -> int
fused_ops::weight_grad(Tensor grad, Tensor rows, Tensor cols, Tensor x, Tensor? attr, Tensor? gate_x, Tensor? gate_attr, Tensor? gate_weight, bool gate_relu, Tensor? gate_best, bool gate_by_row) -> Tensor""",  # noqa: E501
    )


def operator_samples(device, layout):
    def floats(*shape):
        return laid_out(dyadic(*shape, device=device), layout).requires_grad_()

    edges = laid_out(random_edges(6, 6, 20, device), layout)
    csr = ops.sort_edges(edges, 6, 6, False, True, False)
    x, attr, eps = floats(6, 4), floats(20, 4), floats(1)
    graph = edges, csr, None, 6, False, "float32"
    gate = x.detach(), attr.detach(), None, True, None, False
    linears = floats(5, 4), floats(5), None, None, floats(3, 5), None, floats(3), floats(3)
    layer = x, edges, csr, 6, False, "float32", 0.0, eps, None, False, *linears, True
    return {
        "col_sum": (ops.col_sum.default, floats(9, 2, 3), 4, torch.float64),
        "gin_aggregate": (ops.gin_aggregate.default, x, edges, eps),
        "gin_aggregate.float": (ops.gin_aggregate.float, x, edges, 0.5, torch.float64),
        "sort_edges": (ops.sort_edges.default, edges, 6, 7, True, True, False),
        "weighted": (
            ops.aggregate.default,
            x,
            *graph,
            0.0,
            eps,
            floats(6, 4),
            True,
            floats(20),
            None,
            False,
            None,
            None,
            False,
        ),
        "gine": (
            ops.aggregate.default,
            x,
            *graph,
            None,
            None,
            None,
            False,
            None,
            attr,
            True,
            None,
            None,
            False,
        ),
        "row_dot": (ops.row_dot.default, x, floats(6, 4)),
        "weight_grad": (ops.weight_grad.default, x, *edges, floats(6, 4), attr, *gate),
        "attr_grad": (ops.attr_grad.default, x, *edges, None, *gate, 0, "float32"),
        "gin_layer": (ops.gin_layer.default, *layer),
        "gin_layer in inference": (
            ops.gin_layer.default,
            *(argument.detach() if torch.is_tensor(argument) else argument for argument in layer),
        ),
    }


@pytest.mark.parametrize("name", operator_samples("cpu", "dense"))
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_opcheck_and_meta(device, layout, name):
    op, *args = operator_samples(device, layout)[name]
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
    real, meta = (
        op(*args),
        op(*(argument.to("meta") if torch.is_tensor(argument) else argument for argument in args)),
    )
    assert (meta.shape, meta.stride(), meta.dtype) == (real.shape, real.stride(), real.dtype)


def every_operator(m, x, graph, eps, weight, attr):
    x = m.gin_aggregate(x, graph, eps) + m.gin_aggregate(
        x, graph, 0.5, edge_weight=weight, reduce="mean"
    )
    return m.col_sum(m.gine_aggregate(x, graph, attr, eps).sin())


def batch(nodes, edges, device, width=4):
    return torch.randn(nodes, width, device=device), random_edges(nodes, nodes, edges, device)


def compiled_once(function):
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    return torch._dynamo.config.patch(error_on_recompile=True)(lambda *args: compiled(*args))


@pytest.mark.parametrize("prepared", [False, True])
def test_fifty_sizes_compile_once_forward_and_backward(device, prepared):
    compiled = compiled_once(every_operator)
    for size in range(50):
        x, edges = batch(10 + size, 101 + 7 * size, device)
        rest = [
            torch.randn(shape, device=device) for shape in (1, edges.shape[1], (edges.shape[1], 4))
        ]
        leaves = [leaf.double().requires_grad_() for leaf in (x, *rest)]
        out = compiled(
            fused_ops, leaves[0], Graph(edges, len(x)) if prepared else edges, *leaves[1:]
        )
        expected = every_operator(reference, leaves[0], edges, *leaves[1:])
        grads = [torch.autograd.grad(result.sum(), leaves) for result in (out, expected)]
        torch.testing.assert_close((out, grads[0]), (expected, grads[1]))


@pytest.mark.parametrize("mode", ["training", "inference", "frozen", "autocast"])
def test_a_compiled_model_sorts_once(device, mode):
    model = GIN(4, 8, 3, train_eps=True).to(device).train(mode == "training")
    inputs = [batch(10 + size, 101 + 7 * size, device) for size in range(50)]
    compiled = compiled_once(model)

    def results(function, inputs):
        outs = [function(*given) for given in inputs]
        if mode == "training":
            outs += torch.autograd.grad(sum(out.mean() for out in outs), list(model.parameters()))
        return outs

    with (
        torch.set_grad_enabled(mode == "training"),
        torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"),
        torch._inductor.config.patch(freezing=mode == "frozen"),
    ):
        expected = results(model, inputs)
        fused_ops.patch(model)
        tolerance = 5e-2 if mode == "autocast" else 1e-3
        torch.testing.assert_close(
            results(compiled, inputs), expected, rtol=tolerance, atol=tolerance
        )
        with operator_calls() as calls:
            results(compiled, inputs[:1])
    assert calls["sort_edges"] == (2 if mode == "training" else 1)
    assert calls["aggregate"] + calls["gin_layer"] == (5 if mode == "training" else 3)


@pytest.mark.parametrize("through", ["itself", "a view"])
def test_edges_written_between_compiled_calls_are_sorted_again(device, through):
    def run(m, x, edges):
        x = m.gin_aggregate(x, edges)
        (edges if through == "itself" else edges[0]).floor_divide_(2)
        return m.gin_aggregate(x, edges)

    x, edges = batch(9, 30, device)
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(fused_ops, x, edges.clone()), run(reference, x, edges))


def test_a_graph_made_in_compiled_code_and_a_compiled_jvp(device):
    def run(m, x, edges):
        graph = Graph(edges, len(x))
        return torch.func.jvp(lambda x: m.col_sum(m.gin_aggregate(x, graph).sin()), (x,), (x,))

    inputs = batch(9, 30, device)
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(fused_ops, *inputs), run(reference, *inputs))


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gin, self.gine = GIN(4, 4, 2), GINEConv(torch.nn.Linear(4, 3), edge_dim=2)

    def forward(self, x, edges, attr):
        return ops.col_sum(self.gine(self.gin(x, edges), edges, attr))


def network_inputs(nodes, edges, device):
    return *batch(nodes, edges, device), torch.randn(edges, 2, device=device)


def export(device, strict=False, grad=True):
    """The program, and inputs of another size with the stock model's result."""
    model, other = Network().to(device).eval(), network_inputs(33, 200, device)
    expected = model(*other).detach()
    nodes, edges = Dim("nodes"), Dim("edges")
    with torch.set_grad_enabled(grad):
        program = torch.export.export(
            fused_ops.patch(model),
            network_inputs(9, 30, device),
            dynamic_shapes=({0: nodes}, {1: edges}, {0: edges}),
            strict=strict,
        )
    return program, other, expected


def our_operators(program):
    targets = (str(node.target) for node in program.graph.nodes)
    return " ".join(target.split(".")[1] for target in targets if target.startswith("fused_ops"))


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    program, inputs, expected = export(device, strict)
    torch.testing.assert_close(program.module()(*inputs), expected)
    assert_expected_inline(
        our_operators(program.run_decompositions()),
        """sort_edges aggregate aggregate sort_edges aggregate col_sum""",
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_public_operator_is_one_call_eagerly_and_two_when_traced(device, mode):
    class Direct(torch.nn.Module):
        def forward(self, x, edge_index):
            return ops.gin_aggregate(x, edge_index, 0.5)

    x, edges = batch(9, 30, device)
    with mode():
        with operator_calls() as calls:
            out = Direct()(x := x.detach(), edges)
        program = torch.export.export(Direct(), (x, edges)).run_decompositions()
        with torch.autocast(device, torch.bfloat16):
            assert Direct()(x, edges).dtype == torch.bfloat16
    assert calls == {"gin_aggregate": 1}
    assert our_operators(program) == "sort_edges aggregate"
    assert torch.equal(out, program.module()(x, edges))


def test_export_with_a_graph_argument(device):
    model, (x, edges) = GIN(4, 4, 2).to(device), batch(33, 200, device)
    expected, example = model(x, edges), batch(9, 30, device)
    shapes = torch.export.AdditionalInputs()
    for features, edge_index in (example, batch(12, 100, device)):
        shapes.add((features, Graph(edge_index, len(features))))
    arguments = example[0], Graph(example[1], 9)
    program = torch.export.export(fused_ops.patch(model), arguments, dynamic_shapes=shapes)
    assert our_operators(program) == "aggregate aggregate"
    torch.testing.assert_close(program.module()(x, Graph(edges, 33)), expected)


@pytest.mark.slow
def test_a_saved_program_runs_in_a_new_process(device, tmp_path):
    program, inputs, expected = export(device, grad=False)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((inputs, expected), tmp_path / "data.pt")
    run_python(
        """
        import sys, torch, fused_ops
        inputs, expected = torch.load("data.pt")
        torch.testing.assert_close(torch.export.load("model.pt2").module()(*inputs), expected)
        assert "torch_geometric" not in sys.modules
        """,
        cwd=tmp_path,
    )


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.slow
def test_aotinductor(device, grad, tmp_path):
    program, inputs, expected = export(device, grad=grad)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    loaded = torch._inductor.aoti_load_package(path)
    with operator_calls() as calls:
        torch.testing.assert_close(loaded(*inputs), expected, rtol=1e-4, atol=1e-4)
    assert calls["aggregate"] + calls["gin_layer"] == 3


@pytest.mark.skipif(not torch.__version__.startswith("2.11"), reason="later releases are right")
def test_aotinductor_is_not_given_a_dtype_to_garble(tmp_path):
    class Widening(torch.nn.Module):
        def forward(self, x):
            return ops.col_sum(x, None, torch.float32)

    program = torch.export.export(Widening(), (torch.ones(3, 2).half(),))
    with pytest.raises(Exception, match="cannot pass col_sum a dtype"):
        torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
