"""What only a GPU has: streams, graph capture, device assertions, very large launches."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fallbacks import expect_fallback
from patch_samples import STOCK, check
from samples import assert_rounded_once, dyadic, operator_calls, random_edges, run_python
from torch_geometric.nn import GCN, GIN

import fused_ops
from fused_ops import Graph, _library, col_sum, gin_aggregate, gine_aggregate, reference
from fused_ops.pyg import aggregation, gin, propagate
from fused_ops.pyg.decisions import Decisions

pytestmark = pytest.mark.cuda


def everything(m, x, edges, attr, weight):
    out = m.gine_aggregate(x, edges, attr) + m.gin_aggregate(x, edges, edge_weight=weight)
    return m.col_sum(out), *torch.autograd.grad(out, (x, attr, weight), x.detach().sign())


def operands(nodes=500, edges=9000, width=16):
    shapes = (nodes, width), (edges, width), (edges,)
    x, attr, weight = (dyadic(*shape, device="cuda") for shape in shapes)
    edge_index = random_edges(nodes, nodes, edges, "cuda")
    return x.requires_grad_(), edge_index, attr.requires_grad_(), weight.requires_grad_()


def test_nothing_waits_for_the_device():
    model, inputs = fused_ops.patch(GIN(16, 16, 3, train_eps=True).cuda()), operands()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with operator_calls() as calls:
            everything(fused_ops, *inputs)
            model(*inputs[:2]).sum().backward()
            torch.no_grad()(model)(*inputs[:2])
        with pytest.raises(RuntimeError, match="synchroniz"):
            Graph(inputs[1], 500)  # which does wait, to name a bad index
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (calls["aggregate"], calls["aggregate_with_messages"], calls["gin_layer"]) == (9, 1, 3)


@pytest.mark.parametrize("num_edges", [9000, 900_000])
def test_a_replay_sees_new_edges(num_edges):
    stock, inputs = GIN(16, 16, 2).cuda(), operands(edges=num_edges)
    model, graph = fused_ops.patch(copy.deepcopy(stock)), torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model(*inputs[:2]).detach(), everything(fused_ops, *inputs)[0].detach()
    with torch.cuda.graph(graph, stream=stream):
        results = model(*inputs[:2]), *everything(fused_ops, *inputs)
    for _ in range(3):
        inputs[1].random_(500)
        graph.replay()
        expected = stock(*inputs[:2]), *everything(reference, *inputs)
        for ours, theirs in zip(results, expected, strict=True):
            assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@torch.no_grad()
def test_a_replayed_layer_sees_new_hubs_and_weights():
    stock, (x, edges, _, _) = GIN(16, 16, 3).cuda(), operands()
    model, graph = fused_ops.patch(copy.deepcopy(stock)), torch.cuda.CUDAGraph()
    model(x, edges)
    with operator_calls() as calls, torch.cuda.graph(graph):
        out = model(x, edges)
    assert calls["gin_layer"] == 3
    for hub in range(3):
        edges.random_(500)[1, :4000] = hub
        for parameter in (*stock.parameters(), *model.parameters()):
            parameter.add_(0.01)
        graph.replay()
        expected = stock(x, edges)
        assert (out - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.usefixtures("fresh_compiler")
def test_reduce_overhead():
    stock, (x, edges, _, _) = GIN(16, 16, 2).cuda(), operands()
    model = torch.compile(fused_ops.patch(copy.deepcopy(stock)), mode="reduce-overhead")
    for _ in range(5):
        edges.random_(500)
        with operator_calls() as calls:
            out = model(x, edges)
            ours = out.detach().clone(), *torch.autograd.grad(out.mean(), x)
        out = stock(x, edges)
        torch.testing.assert_close(
            ours, (out, *torch.autograd.grad(out.mean(), x)), rtol=1e-3, atol=1e-3
        )
    assert not calls  # the last steps were replays


def test_several_streams_at_once():
    inputs = [operands(20_000, 300_000) for _ in range(4)]
    expected = [everything(fused_ops, *each) for each in inputs]
    torch.cuda.synchronize()
    results = []
    for each, stream in [(each, torch.cuda.Stream()) for each in inputs] * 3:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(5_000_000)  # a kernel on another stream would now read too early
            x = each[0].detach().clone().requires_grad_()
            results.append(everything(fused_ops, x, each[1].clone(), *each[2:]))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected * 3, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_device():
    x, edges = dyadic(9, 4, device="cuda:1"), random_edges(9, 9, 30, "cuda:1")
    assert_rounded_once(gin_aggregate(x, edges), reference.gin_aggregate(x, edges))


def test_a_graph_moves_between_devices():
    x, edges = dyadic(9, 4), random_edges(9, 9, 300)
    expected = gin_aggregate(x, edges)
    assert torch.equal(
        gin_aggregate(x.cuda(), Graph(edges, 9).pin_memory().to("cuda")).cpu(), expected
    )
    assert torch.equal(gin_aggregate(x, Graph(edges.cuda(), 9).to("cpu")), expected)


def test_features_of_more_than_two_to_the_31_elements():
    nodes = 2**22 + 3  # also more than 65,535 programs
    x = torch.zeros(nodes, 512, dtype=torch.bfloat16, device="cuda")
    x[-1], x[-2] = 1, 2
    edges = torch.tensor([[nodes - 1, nodes - 2] * 128, [0, nodes - 1] * 128], device="cuda")
    out = gin_aggregate(x, edges, 1.0)
    assert out[[0, 1, -2, -1], -1].tolist() == [128, 0, 4, 258]
    assert col_sum(out, dtype=torch.float32).eq(390).all()

    attr = x.requires_grad_()  # now as many edges
    edges = torch.zeros(2, nodes, dtype=torch.int32, device="cuda")
    out = gine_aggregate(attr.new_zeros(1, 512), edges, attr)
    (grad,) = torch.autograd.grad(out.sum(), attr)
    assert out.eq(3).all()
    assert grad[-3:, -1].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        ("edges[0, 7] = -1", "edge_index has a node index outside the valid range"),
        ("edges[1, 7] = 2**32 + 1", "4294967297"),
        ("edges = edges.repeat(1, 9000); edges[1, -1] = 9", "outside the valid range"),
        ("edges = fused_ops.Graph(edges, 9); edges._by_target[-101] = 9", "csr is damaged"),
        ("edges = fused_ops.Graph(edges, 9); edges._by_target[3] = 2**30", "csr is damaged"),
    ],
)
@pytest.mark.parametrize(
    "call", ["gin_aggregate(x, edges)", "gin_layer(x, edges, w, None, w, None)"]
)
def test_a_bad_index_ends_in_a_device_assertion(spoil, message, call):
    done = run_python(
        f"""
        import torch, fused_ops
        edges = torch.randint(9, (2, 100), device="cuda")
        {spoil}
        x, w = torch.ones(9, 4, device="cuda"), torch.ones(4, 4, device="cuda")
        fused_ops.{call}.cpu()
        """,
        check=False,
    )
    assert "device-side assert" in done.stderr
    assert message in done.stdout + done.stderr


def test_kernels_need_no_c_compiler(tmp_path):
    run_python(
        """
        import torch, fused_ops
        assert fused_ops.col_sum(torch.ones(9, 4, device="cuda")).tolist() == [9] * 4
        """,
        CC=str(tmp_path / "absent"),
        TRITON_CACHE_DIR=str(tmp_path),
    )


def test_new_threads_have_no_context_yet():
    inputs = [operands(width=4 * n) for n in range(5, 9)]  # whose kernels they also compile
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: everything(fused_ops, *each), inputs))
    expected = [everything(reference, *each) for each in inputs]
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-2)


def test_a_kernel_may_be_compiled_during_a_recording():
    run_python(
        """
        import torch, fused_ops
        x, edges = torch.ones(9, 4, device="cuda"), torch.randint(9, (2, 30), device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = fused_ops.col_sum(fused_ops.gin_aggregate(x, edges))
        graph.replay()
        assert out.tolist() == [39] * 4
        """
    )


def test_running_out_of_memory_raises_torchs_error():
    x = torch.ones(1, 1, device="cuda").expand(2, 2**40)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        col_sum(x)
    assert col_sum(x[:, :3]).tolist() == [2] * 3


def test_a_patched_model_runs_stock_code_on_an_old_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(aggregation, "check_gpu", _library.check_gpu.__wrapped__)
    for module, name in ((gin, "_reductions"), (propagate, "_decisions")):
        monkeypatch.setattr(module, name, Decisions())
    x, edges, _, _ = operands()
    for stock in (GIN(16, 16, 2).cuda(), GCN(16, 16, 2).cuda()):
        check(stock, STOCK, x, edges, tolerance=1e-2)
        with expect_fallback():
            report = fused_ops.explain(fused_ops.patch(stock), x, edges)
        assert all("compute capability 8.0" in row.reason for row in report)


def test_an_operand_on_the_cpu_is_named():
    x, on_cpu = torch.ones(9, 4, device="cuda"), torch.ones(4)
    with pytest.raises(ValueError, match="weight is on cpu, but x is on cuda:0"):
        fused_ops.batch_norm(x, None, None, on_cpu, training=True)
    with pytest.raises(ValueError, match="batch is on cuda:0, but x is on cpu"):
        fused_ops.pool(x.cpu(), x[:, 0].long(), 2)


@pytest.mark.parametrize("moved", [False, True])
def test_another_stream_waits_for_the_reversed_edges(moved):
    x, edges, _, _ = operands()
    graph, expected = Graph(edges, 500), torch.autograd.grad(gin_aggregate(x, edges).sum(), x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        graph.prepare_backward()
        graph = graph.to("cuda") if moved else graph
    torch.testing.assert_close(torch.autograd.grad(gin_aggregate(x, graph).sum(), x), expected)
