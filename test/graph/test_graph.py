import io
import pickle
from copy import deepcopy
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import dyadic, operator_calls, random_edges
from torch.utils._pytree import tree_map

from fused_ops import Graph, gin_aggregate


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_is_a_snapshot(device, dtype):
    x, edges = dyadic(9, 4, device=device).requires_grad_(), random_edges(9, 9, 30, device)
    mine = edges.to(dtype, copy=True)
    graph = Graph(mine, 9)
    mine.zero_()
    graph.edge_index.zero_()
    results = [
        (out := gin_aggregate(x, form), torch.autograd.grad(out, x, x)) for form in (graph, edges)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert torch.equal(graph.edge_index, edges)


COPIES = {
    "pickle": lambda graph: pickle.loads(pickle.dumps(graph)),
    "torch.save": lambda graph: torch.load(io.BytesIO(saved_by_torch(graph)), weights_only=True),
    "pytree": lambda graph: tree_map(torch.clone, graph),
    "to": lambda graph: graph.to("cpu").to(graph.device),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_needs_no_sort(device, how):
    x, edges = dyadic(9, 4, device=device), random_edges(9, 5, 30, device)
    graph = Graph(edges, (9, 5))
    with operator_calls() as calls:
        copy = COPIES[how](graph)
        out = gin_aggregate((x, None), copy)
    assert calls.keys() - {"col_sum"} == {"aggregate"}
    assert torch.equal(out, gin_aggregate((x, None), edges, size=(9, 5)))
    assert repr(copy) == f"Graph(size=(9, 5), num_edges=30, device='{x.device}')"


def test_one_made_in_inference_mode_can_be_trained_on(device):
    edges = random_edges(9, 9, 30, device)
    with torch.inference_mode():
        graph = Graph(edges, 9).prepare_backward()
    x = torch.ones(9, 1, device=device, requires_grad=True)
    gin_aggregate(x, graph).sum().backward()
    assert torch.equal(x.grad.flatten().long(), 1 + edges[0].bincount(minlength=9))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_uses_a_prepared_reverse(device):
    graph = Graph(random_edges(9, 9, 30, device), 9).prepare_backward()
    x = torch.ones(9, 2, device=device, requires_grad=True)
    compiled = torch.compile(gin_aggregate, backend="aot_eager", fullgraph=True)
    compiled(x, graph).sum().backward()
    with operator_calls() as calls:
        compiled(x, graph).sum().backward()
    assert calls == {"aggregate": 2}


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="saved in format 2, and this release reads format 1"):
        Graph.__new__(Graph).__setstate__({"format": 2})


def test_a_graph_copied_or_moved_in_inference_mode_can_be_trained_on(device):
    graph, x = Graph(torch.tensor([[0], [1]]), 2), torch.ones(2, 1, device=device).requires_grad_()
    with torch.inference_mode():
        graph = pickle.loads(pickle.dumps(graph)).to(device)
    assert torch.autograd.grad(gin_aggregate(x, graph).sum(), x)[0].tolist() == [[2], [1]]


@pytest.mark.parametrize("how", ["pickle", "to"])
def test_a_copy_stays_prepared(device, how):
    graph = COPIES[how](Graph(random_edges(9, 9, 30, device), 9).prepare_backward())
    with operator_calls() as calls:
        gin_aggregate(torch.ones(9, 1, device=device).requires_grad_(), graph).sum().backward()
    assert calls == {"aggregate": 2}


def saved_by_torch(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def saved_in_the_oldest_format(value):
    return saved_by_torch(value, _use_new_zipfile_serialization=False)


def loaded_by_torch(**options):
    return lambda saved: torch.load(io.BytesIO(saved), **options)


def loaded_in_inference_mode(saved):
    with torch.inference_mode():
        return torch.load(io.BytesIO(saved))


ROUTES = {
    "pickle": (pickle.dumps, pickle.loads),
    "torch.load": (saved_by_torch, loaded_by_torch()),
    "any object": (saved_by_torch, loaded_by_torch(weights_only=False)),
    "oldest format": (saved_in_the_oldest_format, loaded_by_torch()),
    "oldest format, to the host": (saved_in_the_oldest_format, loaded_by_torch(map_location="cpu")),
    "oldest format, inference mode": (saved_in_the_oldest_format, loaded_in_inference_mode),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("num_edges", [0, 30])
def test_an_intact_graph_loads_by_every_route(device, route, num_edges):
    (save, load), edges = ROUTES[route], random_edges(9, 9, num_edges, device)
    graph = Graph(edges, 9).prepare_backward()
    for loaded in load(save([graph, graph.to(device)])):  # the two share their arrays
        x = dyadic(9, 4, device=device).requires_grad_()
        results = [
            (out := gin_aggregate(x, each), torch.autograd.grad(out, x, x))
            for each in (loaded.to(device), edges)
        ]
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("route", ROUTES)
@given(data=st.data(), bit=st.integers(0, 7))
def test_a_flipped_bit_in_the_file_is_found_on_loading(device, route, data, bit):
    (save, load), graph = ROUTES[route], Graph(random_edges(9, 9, 100, device), 9)
    saved = bytearray(save(graph.prepare_backward()))
    arrays = [value for value in graph.__getstate__().values() if torch.is_tensor(value)]
    array = data.draw(st.sampled_from(arrays)).cpu().numpy().tobytes()
    saved[saved.index(array) + data.draw(st.integers(0, len(array) - 1))] ^= 1 << bit
    with pytest.raises(ValueError, match="this saved Graph is damaged"):
        load(bytes(saved))


@pytest.mark.parametrize("route", ["deepcopy", "mmap", "worker"])
def test_the_other_routes_check_too(route, tmp_path, monkeypatch):
    graph = Graph(random_edges(9, 9, 30), 9)
    state = graph.__getstate__()
    state["by_target"][-1] ^= 1
    monkeypatch.setattr(Graph, "__getstate__", lambda _: state)
    torch.save(graph, tmp_path / "graph.pt")
    load = {
        "deepcopy": lambda: deepcopy(graph),
        "mmap": lambda: torch.load(tmp_path / "graph.pt", mmap=True),
        "worker": lambda: pickle.loads(ForkingPickler.dumps(graph)),
    }[route]
    with pytest.raises(ValueError, match="this saved Graph is damaged"):
        load()


@given(st.data(), st.integers(0, 30))
def test_a_flipped_bit_is_found_without_checksums(device, data, bit):
    state = Graph(random_edges(9, 9, 100, device), 9).__getstate__()
    del state["by_source"], state["checksums"]  # as format 0.1 has it
    Graph.__new__(Graph).__setstate__(state)
    array = state[data.draw(st.sampled_from(["edge_index", "by_target"]))]
    array.view(-1)[data.draw(st.integers(0, array.numel() - 1))] ^= 1 << bit
    with pytest.raises(ValueError, match="this saved Graph is damaged"):
        Graph.__new__(Graph).__setstate__(state)
