"""Hand-written layers: each spelling of a message, each near miss, and what `message` may do."""

import copy
import gc
import io
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from fallbacks import expect_fallback
from hypothesis import given
from hypothesis import strategies as st
from samples import operator_calls, random_edges, run_python
from test_patch import AGGREGATION, STOCK, check
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

from fused_ops import Graph, explain, patch, unpatch
from fused_ops.pyg import lazy

N, E, F = 9, 30, 4


class Layer(pyg.MessagePassing):
    def __init__(self, function, **options):
        super().__init__(**options)
        self.function = function

    def forward(self, x, edge_index, w, e):
        return self.propagate(edge_index, x=x, w=w, e=e)

    def message(self, x_j, w, e):
        return self.function(x_j, w, e)


def operands(device="cpu", leading=(), edges=E):
    shapes = (*leading, N, F), (edges,), (edges, F)
    x, w, e = (
        torch.randn(it, dtype=torch.float64, device=device).requires_grad_() for it in shapes
    )
    return x, random_edges(N, N, edges, device), w, e


def added_in_place(x_j, w, e):
    x_j += e
    x_j.relu_()
    x_j *= w[:, None]
    return x_j


def asks_for_sizes(x_j, w, e):
    assert isinstance(x_j, Tensor)
    assert (x_j.size(-1), x_j.shape[-2], x_j.dtype, x_j.device) == (F, len(e), e.dtype, e.device)
    return x_j + e


SPELLINGS = [
    ("x_j", lambda x_j, w, e: x_j),
    ("w * x_j", lambda x_j, w, e: w.view(-1, 1) * x_j),
    ("w * x_j", lambda x_j, w, e: torch.mul(x_j, w.sigmoid().unsqueeze(-1))),
    ("w * x_j", lambda x_j, w, e: x_j.mul_(w.detach()[:, None])),
    ("x_j + e", lambda x_j, w, e: e.sin() + x_j),
    ("x_j + e", asks_for_sizes),
    ("relu(x_j + e)", lambda x_j, w, e: functional.relu(x_j + e)),
    ("relu(x_j + e)", lambda x_j, w, e: torch.relu(torch.add(x_j, e))),
    ("relu(x_j + e)", lambda x_j, w, e: nn.ReLU(inplace=True)(x_j.add(e))),
    ("w * (x_j + e)", lambda x_j, w, e: (x_j + e) * w[:, None]),
    ("w * relu(x_j + e)", lambda x_j, w, e: w.view(-1, 1) * (x_j + e).relu()),
]


@pytest.mark.parametrize(("formula", "function"), SPELLINGS)
@given(data=st.data())
def test_each_spelling_is_fused(device, formula, function, data):
    def either(*options):
        return data.draw(st.sampled_from(options))

    aggr, flow = either("sum", "mean", "max", "min"), either("source_to_target", "target_to_source")
    x, edges, w, e = inputs = operands(device, either((), (2,)), either(E, 0))
    if aggr in ("max", "min"):  # torch counts its own zero fill among the ties
        inputs = (x.detach().abs() + 9).requires_grad_(), edges, w, e
    layer = Layer(function, aggr=aggr, flow=flow)
    graph = either(None, Graph(edges, N), EdgeIndex(edges, sparse_size=(N, N)))
    with torch.set_grad_enabled(either(True, False)):
        check(layer, AGGREGATION, *inputs, graph=graph, tolerance=1e-9)
    assert explain(patch(layer), *inputs)[0].message == f"{aggr}({formula})"


def test_operations_in_place_change_the_value_itself(device):
    inputs = operands(device)
    with torch.no_grad():  # the stock backward pass could not follow these writes
        check(Layer(added_in_place), AGGREGATION, *inputs)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, grad: -grad)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


def hooked(x_j, w, e):
    out = x_j + e
    x_j.register_hook(lambda grad: 3 * grad)
    return out


def without_gradient(x_j, w, e):
    with torch.no_grad():
        constant = x_j + e
    return constant * w[:, None]


def written_after_use(x_j, w, e):
    out = x_j + e
    x_j.zero_()
    return out + x_j


def scripted(x_j, w, e):
    return torch.jit.CompilationUnit("def f(x):\n    return x.sin() * x\n").f(x_j + e)


NEAR_MISSES = {
    "a weight per feature": lambda x_j, w, e: w[:F] * x_j,
    "a weight per element": lambda x_j, w, e: e * x_j,
    "a number": lambda x_j, w, e: 2 * x_j + 1,
    "a broadcast edge feature": lambda x_j, w, e: x_j + e[0],
    "alpha": lambda x_j, w, e: torch.add(x_j, e, alpha=2),
    "weight, then feature": lambda x_j, w, e: w[:, None] * x_j + e,
    "weight, then relu": lambda x_j, w, e: (w[:, None] * (x_j + e)).relu(),
    "two features": lambda x_j, w, e: (x_j + e).relu() + e,
    "relu alone": lambda x_j, w, e: x_j.relu(),
    "itself": lambda x_j, w, e: x_j + x_j,
    "attention": lambda x_j, w, e: x_j.sum(-1, keepdim=True).sigmoid() * x_j,
    "a list": lambda x_j, w, e: torch.cat([x_j, x_j + e], -1),
    "no x_j": lambda x_j, w, e: e,
    "into the other operand": lambda x_j, w, e: e.clone().add_(x_j),
    "a custom function": lambda x_j, w, e: Reverse.apply(x_j),
    "one that saves": lambda x_j, w, e: Square.apply((x_j + e).relu() * w[:, None]) + x_j,
    "a checkpoint": lambda x_j, w, e: checkpoint(torch.sin, x_j + e, use_reentrant=False),
    "a hook": hooked,
    "no_grad": without_gradient,
    "written after use": written_after_use,
    "TorchScript": scripted,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_stock(device, name):
    check(Layer(NEAR_MISSES[name]), STOCK, *operands(device), tolerance=1e-9)


def test_a_vector_as_long_as_both_edges_and_features_weights_the_features():
    check(Layer(lambda x_j, w, e: w * x_j), STOCK, *operands(edges=F))


@pytest.mark.parametrize("kept", [0, 1, 2])
@expect_fallback()
def test_a_value_that_is_kept_is_the_real_tensor(device, kept):
    def run(change):
        seen = []

        def function(x_j, w, e):
            values = x_j, x_j + e
            values += (values[1].relu(),)
            seen.append(values[kept])
            return values[2]

        out = change(Layer(function))(*inputs)
        assert [type(it) for it in seen] == [Tensor]
        return seen, torch.autograd.grad(out.sin().sum(), [*seen, inputs[0]])

    inputs = operands(device)
    torch.testing.assert_close(run(patch), run(unpatch))


def test_message_runs_once_and_sees_the_layer_as_it_is(device):
    class Counting(Layer):
        def message(self, x_j, w, e):
            self.calls.append(self)
            return x_j + e if self.with_features else x_j.cos()

    layer, inputs = patch(Counting(None)), operands(device)
    for layer.with_features in (True, False, True):
        layer.calls = []
        with operator_calls() as calls, expect_fallback(when=not layer.with_features):
            layer(*inputs)
        assert (layer.calls, calls["aggregate"]) == ([layer], layer.with_features)


def test_a_write_that_would_come_too_early_is_an_error():
    def function(x_j, w, e):
        out = x_j + (scratch := e.clone())
        scratch.zero_()
        return out

    with pytest.raises(RuntimeError, match="wrote in place to a tensor that it had already"):
        patch(Layer(function))(*operands())


@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_x_may_be_written_before_the_backward_pass(device, aggr):
    def gradients(layer):
        hidden = x + 9
        hidden += layer(hidden, edges, w, e)
        return torch.autograd.grad(hidden.sum(), (x, w))

    (x, edges, w, e), layer = operands(device), Layer(SPELLINGS[1][1], aggr=aggr)
    expected = gradients(layer)
    with operator_calls() as calls:
        torch.testing.assert_close(gradients(patch(layer)), expected)
    assert calls


class Identity(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, grad: grad)


class StraightThrough(torch.autograd.Function):
    """It never reads the value to which it passes the gradient."""

    forward = staticmethod(lambda _, unread, value: value.clone())
    backward = staticmethod(lambda _, grad: (grad, None))


@expect_fallback()
def test_a_residual_after_a_custom_function(device):
    layer = patch(Layer(lambda x_j, w, e: Identity.apply(w * x_j)))
    x, w = torch.tensor([[1.0], [10]], device=device), torch.ones(2, 1, device=device)
    x += layer(x, torch.tensor([[0, 1], [1, 0]], device=device), w.requires_grad_(), None)
    x.sum().backward()
    assert w.grad.flatten().tolist() == [1, 10]


CUSTOM_USES = {
    "returned": lambda value, e: Identity.apply(value),
    "saved": lambda value, e: Square.apply(value),
    "never read": lambda value, e: StraightThrough.apply(value, e),
    "also used itself": lambda value, e: value * Identity.apply(value),
}


@pytest.mark.parametrize("use", CUSTOM_USES)
@pytest.mark.parametrize("written", ["x", "w", "e"])
@expect_fallback()
def test_a_write_after_a_custom_function_changes_no_gradient(device, use, written):
    def gradients(layer, write):
        inputs = {"x": x * 1, "edges": edges, "w": w * 1, "e": e * 1}
        out = layer(*inputs.values())
        if write:
            inputs[written].zero_()
        leaves = x, w, e
        first = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        total = sum(grad.square().sum() for grad in first)
        return first, torch.autograd.grad(total, leaves)

    def function(x_j, w, e):
        return CUSTOM_USES[use](w[:, None] * (x_j + e).relu(), e)

    x, edges, w, e = operands(device)
    expected = gradients(Layer(function), write=False)
    try:
        actual = gradients(patch(Layer(function)), write=True)
    except RuntimeError:  # which is right only where the stock layer refuses too
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradients(Layer(function), write=True)
    else:
        torch.testing.assert_close(actual, expected)


def test_a_call_leaves_no_garbage():
    layer, inputs = patch(Layer(SPELLINGS[-1][1])), operands()
    gc.collect()
    gc.disable()
    try:
        layer(*inputs).sum().backward()
        assert not [it for it in gc.get_objects() if type(it) in (lazy.Tape, lazy.Step)]
    finally:
        gc.enable()


class OgbGcn(pyg.MessagePassing):
    """Like the tutorials', it takes its weights from `edge_index` and has an `update`."""

    def __init__(self):
        super().__init__(aggr="add")
        self.linear, self.bonds = nn.Linear(F, F), nn.Linear(F, F)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        # propagate_type: (x: Tensor, edge_attr: Tensor)
        return self.propagate(edge_index, x=self.linear(x), edge_attr=edge_attr)

    def message(self, x_j: Tensor, edge_attr: Tensor, edge_index_i: Tensor) -> Tensor:
        norm = (1.0 + edge_index_i).rsqrt()
        return norm.view(-1, 1) * functional.relu(x_j + self.bonds(edge_attr))

    def update(self, aggr_out: Tensor, x: Tensor) -> Tensor:
        return aggr_out + x


@pytest.fixture
def ogb():
    x, edges, _, e = operands()
    stock = OgbGcn().double()
    return patch(copy.deepcopy(stock)), stock, (x, edges, e)


def test_a_patched_layer_looks_the_same_and_copies_stay_patched(ogb):
    ours, stock, inputs = ogb
    assert (repr(ours), list(ours.state_dict())) == (repr(stock), list(stock.state_dict()))
    for each in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        check(stock, AGGREGATION, *inputs, patched=each, graph=Graph(inputs[1], N))
    assert explain(ours, *inputs)[0].qualified_layer == "test_messages.OgbGcn"
    assert type(unpatch(ours)) is OgbGcn
    assert b"fused_ops" not in pickle.dumps(ours)


def test_it_loads_in_a_new_process(tmp_path):
    model, inputs = pyg.GCN(F, F, 2), (torch.randn(N, F), random_edges(N, N, E))
    torch.save((model(*inputs), patch(model), inputs), tmp_path / "saved.pt")
    run_python(
        """
        import torch
        expected, model, inputs = torch.load("saved.pt", weights_only=False)
        torch.testing.assert_close(model(*inputs), expected)
        import fused_ops
        assert {row.message for row in fused_ops.explain(model, *inputs)} == {"sum(w * x_j)"}
        """,
        cwd=tmp_path,
    )


def saved_script(module, inputs):
    torch.jit.save(scripted := torch.jit.script(module), io.BytesIO())
    return scripted


def onnx(module, inputs):
    program = torch.onnx.export(module.float().eval(), inputs, dynamo=True, verbose=False)
    return lambda *inputs: program(*inputs)[0]


TOOLS = {
    "script": saved_script,
    "trace": torch.jit.trace,
    "compile": lambda module, _: torch.compile(module, backend="aot_eager", fullgraph=True),
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
    "strict export": lambda it, inputs: torch.export.export(it, inputs, strict=True).module(),
    "onnx": onnx,
    "vmap": lambda it, _: lambda x, *rest: torch.vmap(lambda x: it(x, *rest))(x[None])[0],
}


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("tool", TOOLS)
def test_other_tools_get_the_stock_code(ogb, tool):
    ours, stock, inputs = ogb
    inputs = tuple(it.detach().float() if it.is_floating_point() else it for it in inputs)
    with operator_calls() as calls, expect_fallback(when=tool != "script"):  # which runs no Python
        out = TOOLS[tool](ours.float(), inputs)(*inputs)
    torch.testing.assert_close(out, stock.float()(*inputs))
    assert tool == "trace" or not calls  # a trace is checked against an eager call
    assert explain(ours, *inputs)[0].path == AGGREGATION


def test_explainer_masks_come_and_go(ogb):
    ours, stock, inputs = ogb
    mask = torch.randn(E, dtype=torch.float64)
    for layer in (ours, stock):
        set_masks(layer, mask, inputs[1])
    check(stock, STOCK, *inputs, patched=ours)
    for layer in (ours, stock):
        clear_masks(layer)
    check(stock, AGGREGATION, *inputs, patched=ours)


@pytest.mark.parametrize("training", [False, True])
def test_layers_that_each_add_self_loops_share_a_sort(device, training):
    stock, (x, edges, _, _) = pyg.GCN(F, F, 3).to(device).double(), operands(device)
    with torch.set_grad_enabled(training), operator_calls() as calls:
        out = patch(copy.deepcopy(stock))(x, edges)
    torch.testing.assert_close(out, stock(x, edges))
    assert (calls["snapshot_edges"], calls["sort_edges"], calls["aggregate"]) == (1, training, 3)


def test_to_hetero(device):
    counts, relations = {"a": 9, "b": 5}, [("a", "to", "b"), ("b", "to", "a")]
    x = {kind: torch.randn(count, F, device=device) for kind, count in counts.items()}
    edges = {it: random_edges(counts[it[0]], counts[it[2]], 20, device) for it in relations}
    model = pyg.to_hetero(patch(pyg.GraphSAGE(F, F, 2)), (list(counts), relations)).to(device)
    assert {row.message for row in explain(model, x, edges)} == {"mean(x_j)"}
    torch.testing.assert_close(model(x, edges), unpatch(model)(x, edges))
