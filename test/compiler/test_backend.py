"""The backend: each spelling and each near miss against eager, and whether it was fused."""

import logging

import pytest
import torch
import torch_geometric.nn as pyg
from samples import random_edges, run_python, star, threads
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from compiler.samples import E, F, N, OgbLayer, compare, compare_all, summed
from fused_ops import explain
from fused_ops._torch.inductor import uses_cuda_graphs
from fused_ops.compiler import rewrite
from fused_ops.compiler.nodes import aten

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_compiler")]


def spread(index):
    return index.view(-1, 1).expand(-1, F)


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


@pytest.mark.parametrize(("cuda_graphs", "least_work"), [(True, 2**23), (False, 2**24)])
def test_a_gpu_fuses_smaller_sums_under_cuda_graphs(monkeypatch, cuda_graphs, least_work):
    def run(x, src, dst):
        zeros = aten.full([N, 64], 0.0, device=x.device)
        return aten.index_put(zeros, [dst], aten.index(x, [src]), True)

    def operators(count):
        with FakeTensorMode():
            ends = [torch.empty(count, dtype=torch.long, device="cuda") for _ in range(2)]
            traced = make_fx(run, tracing_mode="fake")(torch.empty(N, 64, device="cuda"), *ends)
        with torch._inductor.config.patch({"triton.cudagraphs": cuda_graphs}):
            return [decision.operator for decision in rewrite.rewrite(traced.graph)]

    monkeypatch.setattr(rewrite, "_why_no_kernel", lambda _: None)
    assert operators(least_work // 64 - 1) == [""]
    assert operators(least_work // 64) == ["aggregate(x)"]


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
    with config.patch(joint_custom_pre_pass=lambda _: seen.append(uses_cuda_graphs())):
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
