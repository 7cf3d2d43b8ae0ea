import io
import pickle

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
        (out := gin_aggregate(x, it), torch.autograd.grad(out, x, x)) for it in (graph, edges)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert torch.equal(graph.edge_index, edges)


def saved_and_loaded(graph):
    torch.save(graph, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


COPIES = {
    "pickle": lambda graph: pickle.loads(pickle.dumps(graph)),
    "torch.save": saved_and_loaded,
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


@given(st.data(), st.integers(0, 30), st.booleans())
def test_a_flipped_bit_is_found_on_loading(device, data, bit, from_release_0_1):
    state = Graph(random_edges(9, 9, 100, device), 9).prepare_backward().__getstate__()
    if from_release_0_1:
        del state["by_source"], state["checksums"]
    Graph.__new__(Graph).__setstate__(state)
    array = data.draw(st.sampled_from([it for it in state.values() if torch.is_tensor(it)]))
    array.view(-1)[data.draw(st.integers(0, array.numel() - 1))] ^= 1 << bit
    with pytest.raises(ValueError, match="this saved Graph is damaged"):
        Graph.__new__(Graph).__setstate__(state)


def test_the_oldest_file_format_of_torch():
    edges = random_edges(9, 9, 30)
    torch.save(Graph(edges, 9), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded.edge_index, edges)
