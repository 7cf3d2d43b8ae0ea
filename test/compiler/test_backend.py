"""The backend: each spelling and each near miss against eager, and whether it was fused."""

import logging

import pytest
import torch
import torch_geometric.nn as pyg
from samples import operator_calls, random_edges, run_python, star, threads
from torch import nn

from fused_ops import explain
from fused_ops.compiler import rewrite

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_compiler")]
N, E, F = 12, 40, 6


@pytest.fixture
def any_size(monkeypatch):
    """Lets small graphs be fused."""
    monkeypatch.setattr(rewrite, "_WORTH_SORTING", {"cpu": (2, 0), "cuda": (2, 0)})


def compare(function, *inputs, parameters=(), tolerance=1e-4, **options):
    """Checks values and gradients, and returns the operators that forward and backward ran."""
    leaves = [
        leaf for leaf in (*inputs, *parameters) if torch.is_tensor(leaf) and leaf.requires_grad
    ]
    compiled = torch.compile(function, backend="fused_ops", **options)

    def results(function):
        out = function(*inputs)
        if not out.requires_grad:
            return [out]
        return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)

    torch.testing.assert_close(results(compiled), results(function), rtol=tolerance, atol=tolerance)
    with operator_calls() as calls:
        results(compiled)
    return calls


def spread(index):
    return index.view(-1, 1).expand(-1, F)


def summed(messages, dst):
    return messages.new_zeros(N, messages.shape[1]).index_add(0, dst, messages)


def in_place(x, src, dst, **_):
    out = torch.zeros_like(x)
    out.index_add_(0, dst, x[src])
    out += x
    return out


SPELLINGS = {
    "index_add": lambda x, src, dst, **_: summed(x[src], dst) + x,
    "reversed": lambda x, src, dst, **_: 1.5 * x + summed(x.index_select(0, dst), src),
    "in place": in_place,
    "scatter_add": lambda x, src, dst, eps, **_: (
        (1 + eps) * x + torch.zeros(N, F, device=x.device).scatter_add_(0, spread(dst), x[src])
    ),
    "scatter_reduce": lambda x, src, dst, **_: x.new_zeros(N, F).scatter_reduce(
        0, dst[:, None].repeat(1, F), x[src], "sum", include_self=False
    ),
    "index_put": lambda x, src, dst, **_: x.new_zeros(N + 3, F).index_put_(
        (dst,), x[src], accumulate=True
    ),
    "negative": lambda x, src, dst, **_: torch.zeros_like(x).index_put(
        (dst - N,), x[src - N], True
    ),
    "int32 and a cast": lambda x, src, dst, **_: (summed(x[src.int()], dst.int()) + x).double(),
    "zeros moved and cast": lambda x, src, dst, **_: (
        torch.zeros(N, F).to(x.device).double().index_add(0, dst, x.double()[src])
    ),
    "an expanded weight": lambda x, src, dst, w, **_: summed(x[src] * spread(w), dst),
    "weighted": lambda x, src, dst, w, **_: summed(w.view(-1, 1) * x[src], dst),
    "edge features": lambda x, src, dst, e, **_: summed(e + x[src], dst),
    "relu": lambda x, src, dst, e, eps, **_: summed((x[src] + e).relu(), dst) + x * (1 + eps),
    "a weighted relu": lambda x, src, dst, e, w, **_: summed(w[:, None] * (x[src] + e).relu(), dst),
    "weighted edge features": lambda x, src, dst, e, w, **_: summed((e + x[src]) * spread(w), dst),
    "another consumer": lambda x, src, dst, **_: summed(m := x[src], dst) * m.amax(),
    "a sum with two users": lambda x, src, dst, **_: ((s := summed(x[src], dst)) + x) * s,
    "a scaled self term": lambda x, src, dst, **_: summed(x[src], dst).add(x, alpha=3),
    "a tiny scale": lambda x, src, dst, **_: summed(x[src], dst) + 1e-9 * x,
    "a per-feature scale": lambda x, src, dst, e, **_: summed(x[src], dst) + e[0] * x,
}
NEAR_MISSES = {
    "not zeros": lambda x, src, dst, **_: torch.ones_like(x).index_add(0, dst, x[src]),
    "alpha": lambda x, src, dst, **_: (
        torch.zeros_like(x).bfloat16().index_add(0, dst, x.bfloat16()[src], alpha=2)
    ),
    "overwriting": lambda x, src, **_: torch.zeros_like(x).index_put(
        (torch.arange(N).to(src),), x[src[:N]]
    ),
    "amax": lambda x, src, dst, **_: x.new_zeros(N, F).scatter_reduce(
        0, spread(dst), x[src], "amax"
    ),
    "an index per column": lambda x, src, dst, **_: x.new_zeros(N, F).scatter_add(
        0, (spread(dst) + torch.arange(F).to(dst)) % N, x[src]
    ),
    "fewer columns": lambda x, src, dst, **_: x.new_zeros(N, F).scatter_add(
        0, spread(dst)[:, :2], x[src]
    ),
    "columns": lambda x, src, dst, **_: x.new_zeros(N, N).index_add(1, dst, (x @ x.t())[:, src]),
    "a weight per feature": lambda x, src, dst, e, **_: summed(x[src] * e, dst),
    "a broadcast edge feature": lambda x, src, dst, e, **_: summed(x[src] + e[0], dst),
    "a broadcast message": lambda x, src, dst, **_: torch.zeros_like(x).index_put(
        (dst,), x[src[:1]], True
    ),
    "another activation": lambda x, src, dst, e, **_: summed((x[src] + e).tanh(), dst),
    "weight, then feature": lambda x, src, dst, e, w, **_: summed(w[:, None] * x[src] + e, dst),
    "weight, then relu": lambda x, src, dst, e, w, **_: summed(
        (w[:, None] * (x[src] + e)).relu(), dst
    ),
    "a difference": lambda x, src, dst, e, **_: summed(x[src].add(e, alpha=-1), dst),
    "another mask": lambda x, src, dst, e, **_: summed(
        torch.where((x[src] + e).relu() <= 0, 0, x[src]), dst
    ),
    "integers": lambda x, src, dst, **_: summed((x * 9).long()[src], dst),
}


def compare_all(table, device, training, **options):
    """One compilation serves a whole table: each entry gets its own operands."""

    def operands():
        shapes = {"x": (N, F), "e": (E, F), "w": (E,), "eps": (1,)}
        floats = {
            n: torch.randn(s, device=device, requires_grad=training) for n, s in shapes.items()
        }
        return floats | dict(
            zip(("src", "dst"), random_edges(N, N, E, device).clone(), strict=True)
        )

    given = {name: operands() for name in table}
    return compare(
        lambda: torch.cat([table[name](**given[name]).float().flatten() for name in table]),
        parameters=[tensor for each in given.values() for tensor in each.values()],
        fullgraph=True,
        **options,
    )


@pytest.mark.parametrize("training", [False, True])
def test_spellings_are_fused(device, any_size, training):
    calls = compare_all(SPELLINGS, device, training)
    assert calls["aggregate"] == (1 + training) * len(SPELLINGS)


def test_near_misses_are_left_alone(device, any_size):
    assert not compare_all(NEAR_MISSES, device, False, tolerance=5e-2)


def test_near_misses_have_the_right_gradients(device, any_size):
    differentiable = {
        name: miss for name, miss in NEAR_MISSES.items() if name not in ("fewer columns", "alpha")
    }
    # Some have a gradient that is a plain neighbour sum.
    assert compare_all(differentiable, device, True)["aggregate"] < len(differentiable) / 2


def test_a_column_major_result_keeps_its_strides(device, any_size):
    def run(x, edges):
        out = x + summed(x[edges[0]], edges[1])
        return out.as_strided((N,), (1,)) * 2

    x, edges = torch.randn(F, N, device=device).t(), random_edges(N, N, E, device)
    assert compare(run, x, edges)["aggregate"] == 1


def test_a_small_graph_in_the_cache_does_not_decide_for_a_large_one():
    def run(x, edges):
        return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])

    for count, width, fused in ((100, 32, 0), (5000, 32, 1), (5000, 4, 0)):
        torch.compiler.reset()
        calls = compare(run, torch.randn(500, width), random_edges(500, 500, count), dynamic=True)
        assert calls["aggregate"] == fused


class OgbLayer(pyg.MessagePassing):
    def __init__(self):
        super().__init__(aggr="add")
        self.eps, self.bonds = nn.Parameter(torch.zeros(1)), nn.Embedding(4, F)
        self.mlp = nn.Linear(F, F)

    def forward(self, x, edge_index):
        attr = self.bonds(edge_index.sum(0) % 4)
        return self.mlp((1 + self.eps) * x + self.propagate(edge_index, x=x, edge_attr=attr))

    def message(self, x_j, edge_attr):
        return (x_j + edge_attr).relu()


LAYERS = {
    "GIN": lambda: pyg.GINConv(nn.Linear(F, F), train_eps=True),
    "OGB": OgbLayer,
    "GCN": lambda: pyg.GCNConv(F, F, add_self_loops=False),
    "SAGE": lambda: pyg.SAGEConv(F, F),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_share_one_sort_in_each_direction(device, any_size, name):
    layers = nn.ModuleList(LAYERS[name]() for _ in range(2)).to(device)
    inputs = torch.randn(N, F, device=device, requires_grad=True), random_edges(N, N, E, device)
    calls = compare(
        lambda x, edges: layers[1](layers[0](x, edges).tanh(), edges),
        *inputs,
        parameters=layers.parameters(),
        fullgraph=True,
        dynamic=name in ("GIN", "OGB"),
    )
    assert calls == {"sort_edges": 2, "aggregate": 4}


def look_up(table, codes):
    return nn.functional.embedding(codes % len(table), table)


def bond_encoder(tables, codes):
    return sum(nn.functional.embedding(codes[:, c], table) for c, table in enumerate(tables))


def with_features(make):
    return lambda x, src, dst, e, **_: summed((x[src] + make(e, src, dst)).relu(), dst) + x


LOOKUPS = {
    "one table": with_features(lambda e, a, _: look_up(e[:5], a)),
    "more rows than edges": with_features(lambda e, a, b: look_up(torch.cat([e, -e]), a * b)),
    "int32 and padding": with_features(lambda e, a, _: nn.functional.embedding(a.int(), e, 0)),
    "from zero": with_features(
        lambda e, a, b: bond_encoder(e[:13].split([5, 6, 2]), torch.stack([a % 5, b % 6, a % 2], 1))
    ),
    "from the right": with_features(
        lambda e, a, b: look_up(e[:2], a) + (look_up(e[2:5], b) + look_up(e[5:9], a + b))
    ),
    "one table twice": with_features(lambda e, a, b: look_up(t := e[:3], a) + look_up(t, b)),
    "no relu": lambda x, src, dst, e, eps, **_: (
        summed(look_up(e[:5], dst) + x[src], dst) + (1 + eps) * x
    ),
    "a narrower table": with_features(lambda e, a, _: look_up(e[:5].round().bfloat16(), a)),
    "another consumer": lambda x, src, dst, e, **_: (
        summed(x[src] + (attr := look_up(e[:5], src)), dst) * attr.amax()
    ),
}
STORED_FEATURES = {
    "large tables": with_features(lambda e, a, b: look_up(e, a) + look_up(-e, b)),
    "a constant": with_features(lambda e, a, _: look_up(e[:5], a) + 1),
    "another term": with_features(lambda e, a, _: look_up(e[:5], a) + e),
    "alpha": with_features(lambda e, a, b: look_up(e[:5], a).add(look_up(e[:3], b), alpha=2)),
    "one column": with_features(lambda e, a, b: look_up(e[:5], a) + look_up(e[:3, :1], b)),
    "one code": with_features(lambda e, a, b: look_up(e[:5], a) + look_up(e[:3], b[:1])),
    "a weight": lambda x, src, dst, e, w, **_: summed(w[:, None] * (x[src] + look_up(e, src)), dst),
}


@pytest.mark.parametrize("training", [False, True])
def test_lookups_are_taken_in_by_inference_on_the_cpu(device, any_size, training):
    # In training, the gradient of a bfloat16 table is rounded differently.
    calls = compare_all(LOOKUPS, device, training, tolerance=5e-2 if training else 1e-4)
    assert calls["aggregate_lookup"] == len(LOOKUPS) * (device == "cpu" and not training)
    assert calls["aggregate_lookup"] + calls["aggregate"] == (1 + training) * len(LOOKUPS)


@torch.no_grad()
def test_a_lookup_whose_padding_index_is_symbolic(any_size):
    def run(x, edges, table):
        attr = nn.functional.embedding(edges[0] % 7, table, padding_idx=-1)
        return torch.zeros_like(x).index_add(0, edges[1], (x[edges[0]] + attr).relu())

    calls = compare(run, torch.randn(N, F), random_edges(N, N, E), torch.randn(7, F), dynamic=True)
    assert calls["aggregate_lookup"] == 1


def test_near_misses_of_lookups_are_stored(any_size):
    calls = compare_all(STORED_FEATURES, "cpu", False)
    assert (calls["aggregate"], calls["aggregate_lookup"]) == (len(STORED_FEATURES), 0)


@pytest.mark.parametrize("options", [{}, {"freezing": True}], ids=["plain", "frozen"])
@torch.no_grad()
def test_a_bond_encoder_serves_any_size_and_refuses_bad_codes(any_size, options):
    tables = nn.ParameterList(torch.randn(size, F) for size in (5, 6, 2))

    def run(x, edges, codes):
        attr = bond_encoder(tables, codes)
        for _ in range(2):
            x = torch.zeros_like(x).index_add(0, edges[1], (x[edges[0]] + attr).relu())
        return x

    for count in (E, 200):
        codes = torch.stack([torch.randint(len(table), (count,)) for table in tables], 1)
        inputs = torch.randn(N, F), random_edges(N, N, count), codes
        calls = compare(run, *inputs, dynamic=True, options=options)
        assert calls == {"sort_edges": 1, "aggregate_lookup": 2}
    compiled = torch.compile(run, backend="fused_ops", dynamic=True, options=options)
    for bad in (6, -1):  # either would be a valid row of the joint table
        codes[3] = torch.tensor([1, bad, 0])
        with pytest.raises(IndexError, match=rf"codes\[1\]\[3\] is {bad}, outside .* \[0, 6\)"):
            compiled(*inputs)


@pytest.mark.parametrize(
    ("activation", "count", "outcome"),
    [
        (nn.Identity, (8 << 20) // F + 1, "aggregate_lookup(x, table, codes, relu, self_eps, eps)"),
        (nn.Tanh, (8 << 20) // F + 1, "its edge features would have to be written out"),
        (nn.Tanh, E, "aggregate(x, attr, relu, self_eps, eps)"),
    ],
)
@torch.no_grad()
def test_beyond_32_mb_only_looked_up_features_are_fused(any_size, activation, count, outcome):
    layer, nodes = OgbLayer(), N * count // E
    layer.bonds = nn.Sequential(layer.bonds, activation())
    inputs = torch.randn(nodes, F), random_edges(nodes, nodes, count)
    with threads(1):
        calls = compare(layer, *inputs)
        row = explain(torch.compile(layer, backend="fused_ops"), *inputs)[-1]
    assert (row.message or row.reason) == outcome
    assert set(calls) == ({"sort_edges", outcome.partition("(")[0]} if row.message else set())


@torch.no_grad()
def test_gcn_with_self_loops_and_autocast(device, any_size):
    inputs = torch.randn(N, F, device=device), random_edges(N, N, E, device)
    with torch.autocast(device, torch.bfloat16):
        assert compare(pyg.GCNConv(F, F).to(device), *inputs, tolerance=3e-2)["aggregate"] == 1


def test_edges_that_differ_do_not_share_a_sort(any_size):
    def run(x, edges):
        x = summed(x[edges[0]], edges[1])
        edges = edges.clone()
        edges[0].floor_divide_(2)
        return summed(summed(x[edges[0]], edges[1])[edges[1]], edges[0])

    assert compare(run, torch.randn(N, F), random_edges(N, N, E))["sort_edges"] == 3


def test_a_bad_index_raises(any_size):
    compiled = torch.compile(SPELLINGS["index_add"], backend="fused_ops")
    with pytest.raises(IndexError, match=r"is 12, outside the valid range \[0, 12\)"):
        compiled(torch.randn(N, F), torch.tensor([0, N]), torch.tensor([1, 1]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_a_dynamic_sum_of_an_input_becomes_col_sum(device, dynamic):
    def run(x):
        return x.sum(0) + x.sin().sum(0) + x.sum(0, keepdim=True) + x.sum(1).mean()

    x = torch.randn(50, 7, device=device, requires_grad=True)
    assert compare(run, x, dynamic=dynamic)["col_sum"] == dynamic


def test_small_graphs_are_left_alone_and_the_logger_says_so(device, caplog):
    def run(x, edges):
        wide = x.repeat(1, 8)
        return summed(wide[edges[0]], edges[1])[:, :F] + summed(x[edges[0]], edges[1])

    caplog.set_level(logging.INFO, "fused_ops.compiler")
    inputs = torch.randn(N, F, device=device), random_edges(N, N, 2000, device)
    calls = compare(run, *inputs, tolerance=1e-3)
    ours = [record.message for record in caplog.records if record.name == "fused_ops.compiler"]
    assert calls["aggregate"] == (device == "cpu")
    assert "left index_put_1 alone: it is too small to repay a sort" in ours
    assert ("fused index_put as aggregate(x)" in ours) == (device == "cpu")


@pytest.mark.parametrize(
    ("dtype", "leaf", "total"), [(torch.bfloat16, 0.5, 49920), (torch.float32, 0.1, 10000)]
)
@torch.no_grad()
def test_a_sum_that_is_left_to_inductor_is_as_accurate(device, dtype, leaf, total):
    x = torch.full((100_001, 8), leaf, dtype=dtype, device=device)
    x[0] = 0
    layer = torch.compile(pyg.GINConv(nn.Identity()).to(device, dtype), backend="fused_ops")
    with threads(1):
        assert layer(x, star(100_000, device))[0].tolist() == [total] * 8
        assert explain(layer, x, star(100_000, device))[-1].path == "left to Inductor"


@pytest.mark.parametrize("count", [10, 9000], ids=["left", "fused"])
@torch.no_grad()
def test_a_negative_source_raises_as_in_eager_code(count):
    layer = torch.compile(pyg.GINConv(nn.Identity()), backend="fused_ops")
    x, edges = torch.ones(N, 32), random_edges(N, N, count)
    assert layer(x, edges).sum() == 32 * (N + count)
    edges[0, 3] = -1
    with pytest.raises(RuntimeError, match="a node index is negative"):
        layer(x, edges)


@torch.no_grad()
def test_explain_reports_the_backend_also_from_the_cache():
    model, inputs = pyg.GraphSAGE(4, 32, 2), (torch.randn(N, 4), random_edges(N, N, 9000))
    for _ in range(2):
        torch.compiler.reset()
        rows = explain(torch.compile(model, backend="fused_ops"), *inputs)
        assert [(row.path, row.message or row.reason) for row in rows[2:]] == [
            ("left to Inductor", "it is too small to repay a sort"),
            ("fused by the backend", "aggregate(x)"),
        ]


def test_options_reach_inductor_and_no_setting_changes(any_size):
    seen, config = [], torch._inductor.config
    before = config.get_config_copy()
    options = {"joint_custom_pre_pass": lambda _: seen.append(config.unroll_reductions_threshold)}
    options["unroll-reductions-threshold"] = 5
    inputs = torch.randn(N, F), *random_edges(N, N, E)
    assert compare(SPELLINGS["index_add"], *inputs, options=options)["aggregate"] == 1
    assert config.get_config_copy() == before
    torch.compiler.reset()
    with config.patch(joint_custom_pre_pass=lambda _: seen.append(config.triton.cudagraphs)):
        compare(SPELLINGS["index_add"], *inputs, mode="reduce-overhead")
    assert seen == [5, True]


def test_it_needs_no_import_and_the_cache_tells_it_from_inductor():
    run_python(
        """
        import torch
        def run(x, src, dst):
            return torch.zeros_like(x).index_add(0, dst, x[src])
        inputs = torch.randn(50, 64), *torch.randint(50, (2, 5000))
        for backend in ("inductor", "fused_ops", "inductor", "fused_ops"):
            torch.compiler.reset()
            compiled = torch.compile(run, backend=backend)
            compiled(*inputs)
            with torch.autograd.profiler.profile() as profile:
                compiled(*inputs)
            fused = any(it.name == "fused_ops::aggregate" for it in profile.function_events)
            assert fused == (backend == "fused_ops")
        assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] >= 2
        """
    )
