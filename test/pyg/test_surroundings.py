"""What other code does around a patched model: it must go on as it would around the stock one."""

import copy
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_geometric.nn as pyg
from fallbacks import expect_fallback
from samples import operator_calls, random_edges, run_python
from torch import nn
from torch.nn.utils import parametrize
from torch_geometric.data import Batch, Data

from fused_ops import Graph, explain, gin_aggregate, patch, unpatch

SMALL = torch.tensor([[1.0], [10], [100]]), torch.tensor([[0, 1, 1, 2], [1, 2, 2, 2]])


def doubling(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((kind, "forward") for kind in (pyg.GINConv, pyg.SumAggregation, nn.Linear, nn.ReLU)),
        *((kind, "forward") for kind in (nn.Sequential, nn.BatchNorm1d, nn.Dropout)),
        *((pyg.GINConv, method) for method in ("propagate", "message", "aggregate", "update")),
        (pyg.aggr.Aggregation, "reduce"),
    ],
)
@torch.no_grad()
def test_a_method_replaced_on_its_class(monkeypatch, owner, name, compiled):
    steps = nn.Linear(1, 1), nn.BatchNorm1d(1), nn.ReLU(), nn.Dropout(), nn.Linear(1, 1)
    stock = pyg.GINConv(nn.Sequential(*steps)).eval()
    for parameter in stock.parameters():
        parameter.fill_(1)
    ours, before = patch(copy.deepcopy(stock)), stock(*SMALL)
    assert explain(ours, *SMALL)[0].path == "fused layer"
    monkeypatch.setattr(owner, name, doubling(getattr(owner, name)))
    # Under the compiler only the layer's own forward is fused, and eagerly its messages too.
    in_the_layer = compiled and owner is pyg.GINConv
    in_the_sum = name in ("propagate", "message", "aggregate") or issubclass(owner, pyg.Aggregation)
    with expect_fallback(when=in_the_layer or in_the_sum):
        out = (torch.compile(ours, backend="eager") if compiled else ours)(*SMALL)
    torch.testing.assert_close(out, stock(*SMALL))
    assert (out[1:] > before[1:]).all()


@torch.no_grad()
def test_a_function_mode_sees_the_linears():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (doubling(function) if function is nn.functional.linear else function)(
                *args, **kwargs or {}
            )

    stock = pyg.GINConv(nn.Sequential(nn.Linear(1, 9), nn.ReLU(), nn.Linear(9, 1)))
    ours = patch(copy.deepcopy(stock))
    with Doubling():
        torch.testing.assert_close(ours(*SMALL), stock(*SMALL))
    with torch.device("cpu"):
        assert explain(ours, *SMALL)[0].path == "fused layer"


@pytest.mark.parametrize("wrapped_first", [False, True])
@pytest.mark.parametrize("name", ["forward", "propagate"])
def test_a_method_wrapped_on_the_instance(name, wrapped_first):
    layer = pyg.GINConv(nn.Identity())
    setattr(layer, name, doubling(getattr(layer if wrapped_first else patch(layer), name)))
    path = "fused aggregation" if name == "forward" else "stock"
    expected = [2, 22, 440] if name == "forward" else [1, 12, 340]
    with expect_fallback(when=path == "stock"):
        assert [row.path for row in explain(patch(layer), *SMALL)] == [path]
        assert layer(*SMALL).flatten().tolist() == expected
    with operator_calls() as calls:
        assert unpatch(layer)(*SMALL).flatten().tolist() == expected
    assert not calls


def test_patching_a_parametrised_layer():
    layer = pyg.GINConv(nn.Identity(), train_eps=True)
    parametrize.register_parametrization(layer, "eps", nn.Tanh())
    assert explain(patch(layer), *SMALL)[0].path == "fused aggregation"
    parametrize.remove_parametrizations(layer, "eps")
    assert explain(layer, *SMALL)[0].path == "fused aggregation"
    assert type(unpatch(layer)) is pyg.GINConv


def test_fully_shard_before_and_after_patching(tmp_path):
    run_python(
        f"""
        import torch, fused_ops, torch_geometric.nn as pyg
        from samples import operator_calls, random_edges
        from torch.distributed import device_mesh, fsdp

        store = {f"file://{tmp_path}/store"!r}
        torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
        mesh = device_mesh.init_device_mesh("cpu", (1,))
        def shard(layer):
            return fsdp.fully_shard(layer, mesh=mesh)
        def is_fused(layer):
            assert isinstance(layer, fsdp.FSDPModule)
            with operator_calls() as calls:
                layer(torch.ones(9, 2), random_edges(9, 9, 30)).sum().backward()
            return bool(calls["aggregate"])
        for make in (lambda: pyg.GINConv(torch.nn.Linear(2, 2)), lambda: pyg.SAGEConv(2, 2)):
            layers = [shard(fused_ops.patch(make())) for _ in range(2)]
            layers.append(fused_ops.patch(shard(make())))
            for layer in layers:
                assert is_fused(layer)
                assert not is_fused(fused_ops.unpatch(layer))
        torch.distributed.destroy_process_group()
        """,
        GLOO_SOCKET_IFNAME="lo",
    )


@pytest.mark.parametrize("train_eps", [False, True])
def test_eps_written_before_the_backward_pass(device, train_eps):
    layer, (x, edges) = (
        patch(pyg.GINConv(nn.Identity(), train_eps=train_eps)).to(device),
        (tensor.to(device) for tensor in SMALL),
    )
    x = x.clone().requires_grad_()
    with operator_calls() as calls:
        out = layer(x, edges)
    layer.load_state_dict({"eps": torch.ones(1)})
    assert torch.autograd.grad(out.sum(), x)[0].flatten().tolist() == [2, 3, 2]
    assert calls["aggregate"] == 1


@pytest.mark.parametrize(("rows", "path"), [(4, "fused aggregation"), (1, "stock")])
def test_the_edge_network_of_gine_runs_once(rows, path):
    layer = patch(pyg.GINEConv(nn.Linear(1, 1), edge_dim=2))
    for _ in range(2):
        with torch.autograd.profiler.profile() as profile, expect_fallback(when=path == "stock"):
            assert explain(layer, *SMALL, torch.ones(rows, 2))[0].path == path
        assert [event.name for event in profile.function_events].count("aten::linear") == 2
        layer.lin.register_forward_hook(lambda *_: None)


def test_explain_leaves_no_trace(device):
    model = patch(pyg.GCN(4, 4, 3, dropout=0.5, norm="batch_norm", cached=True)).to(device)
    x, edges = torch.randn(9, 4, device=device), random_edges(9, 9, 30, device)
    model.register_forward_hook(lambda module, *_: setattr(module, "drawn", random.random()))
    pending = copy.deepcopy(model)

    def step(model, before):
        torch.manual_seed(1), random.seed(1)
        before(model, x.flip(0), edges.flip(0))
        out = model(x, edges)
        before(model, x, edges)
        out.sum().backward()
        return out, model.state_dict(), random.random(), torch.rand(1, device=device)

    torch.testing.assert_close(step(model, explain), step(pending, lambda *_: None))


@pytest.mark.usefixtures("fresh_compiler")
def test_explain_in_two_threads_leaves_the_compiler_on():
    both_inside = threading.Barrier(2)

    def run(delay):
        def meet(*_):
            try:
                both_inside.wait(0.2)
            except threading.BrokenBarrierError:
                return
            threading.Event().wait(delay)

        threading.Event().wait(delay)  # so the first to enter is the first to leave
        layer = patch(pyg.GINConv(nn.Identity()))
        layer.register_forward_hook(meet)
        return explain(layer, *SMALL)[0].path

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [0, 0.05])) == ["fused aggregation"] * 2
    assert (
        torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(SMALL[0])[0]
        == 2
    )


def test_graphs_stored_in_data_are_named():
    batch = Batch.from_data_list([Data(SMALL[0], Graph(SMALL[1], 3))] * 2)
    for function in (gin_aggregate, patch(pyg.GINConv(nn.Identity())), patch(pyg.SAGEConv(1, 1))):
        with pytest.raises(TypeError, match=r"Graph stored in Data.edge_index. Keep a tensor"):
            function(batch.x, batch.edge_index)
