"""Pins the behaviour of PyG's private interfaces, as fused_ops._pyg relies on it."""

import copy
from unittest import mock

import pytest
import torch
import torch_geometric.nn as pyg
from attention_samples import LAYERS, inputs
from samples import random_edges
from torch import nn
from torch_geometric import utils
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.datasets import FakeDataset

from fused_ops import _pyg
from fused_ops._pyg import data as pyg_data


def test_layers():
    class Layer(pyg.MessagePassing):
        def message(self, x_j, w_i, e, size_i):
            return x_j

        def update(self, sums, w):
            return sums

    layer = Layer()
    assert sorted(_pyg.gathered_arguments(layer)) == ["w_i", "x_j"]
    assert _pyg.update_arguments(layer) == ["w"]
    assert (vars(layer)[_pyg.EXPLAINS], vars(layer)[_pyg.DECOMPOSED_LAYERS]) == (None, 1)
    assert getattr(layer, _pyg.GATHER)(torch.eye(2), torch.tensor([1])).tolist() == [[0, 1]]
    hooks = {name for name in vars(layer) if name.endswith("hooks")} - vars(nn.Module()).keys()
    assert {name for name in hooks if "edge_update" not in name} == {*_pyg.PROPAGATE_HOOKS}
    assert all(map(_pyg.is_stock_method, (pyg.MessagePassing.propagate, Layer.propagate)))
    assert not _pyg.is_stock_method(Layer.message)
    assert _pyg.stated_size(layer, random_edges(3, 4, 5), (3, 4)) == (3, 4)


def test_attention_layers():
    layer = pyg.GATConv(4, 3)
    layer.register_edge_update_forward_pre_hook(print)
    layer.register_edge_update_forward_hook(print)
    assert [len(vars(layer)[name]) for name in _pyg.EDGE_UPDATE_HOOKS] == [1, 1]
    assert _pyg.is_stock_method(pyg.GATConv.edge_updater)
    assert _pyg.is_generated(pyg.GATConv.edge_updater.__module__)
    for kind in LAYERS:
        out = kind(4, 3).double()(*inputs(), return_attention_weights=False)
        assert _pyg.returns_weights_for_false(kind) == isinstance(out, tuple)


@pytest.mark.parametrize(
    ("home", "function"),
    [
        (_pyg.SCATTER, utils.scatter),
        (_pyg.AGGREGATION, pyg.Aggregation.__call__),
        (_pyg.MAYBE_NUM_NODES, utils.num_nodes.maybe_num_nodes),
        (_pyg.TO_DENSE_BATCH, utils.to_dense_batch),
        (_pyg.TO_DENSE_ADJ, utils.to_dense_adj),
    ],
)
def test_the_homes_of_functions(home, function):
    assert f"{function.__module__}.{function.__name__}" == f"torch_geometric.{home}"


def test_a_graph_holds_its_attributes_in_stores():
    plain, mixed = Data(x=(x := torch.eye(2))), HeteroData(atom={"x": x})
    for graph, key in ((plain, None), (mixed, "atom")):
        store = _pyg.stores_of(graph)[-1]
        assert _pyg.is_store(vars(store))
        assert _pyg.mapping_of(store) == {"x": x}
        assert pyg_data.attributes_in(store) is _pyg.mapping_of(store)
        assert _pyg.key_of(store) == pyg_data.key_of(store) == key
        assert vars(store).keys() <= _pyg.LINKS
        assert vars(graph).keys() <= _pyg.DATA_LINKS
    assert pyg_data.attributes_of(plain) == {"x": x}
    assert _pyg.stores_of(x) == []


def test_a_shallow_copy_shares_only_the_values():
    graph = Data(x=torch.eye(2))
    ours, stock = pyg_data.shallow_copy(graph), copy.copy(graph)
    assert vars(ours.stores[0]).keys() == vars(stock.stores[0]).keys()
    ours.y = 1
    assert (ours.x is graph.x, "y" in graph, ours.stores[0]._parent() is ours) == (
        True,
        False,
        True,
    )


def test_a_batch_is_told_how_to_take_itself_apart():
    graphs = [Data(x=torch.ones(count), num_nodes=count) for count in (2, 3)]
    stock, ours = Batch.from_data_list(graphs), pyg_data.batch_maker(graphs[0])()
    ours.x = stock.x
    pyg_data.set_node_counts(ours.stores[0], [2, 3])
    pyg_data.set_parts(ours, 2, *pyg_data.parts_of(stock))
    assert type(ours) is type(stock)
    assert [(len(graph.x), graph.num_nodes) for graph in ours.to_data_list()] == [(2, 2), (3, 3)]


def test_a_data_set_in_memory_keeps_its_whole_and_a_cache():
    dataset = FakeDataset(3, avg_num_nodes=4)
    assert len(pyg_data.whole_of(dataset[:1]).x) == sum(len(dataset.get(at).x) for at in range(3))
    assert pyg_data.cache_of(dataset)[1].x is dataset[1].x


def test_the_function_that_moves_a_graphs_attributes():
    with mock.patch(f"{_pyg.STORAGE}.{_pyg.APPLY}") as apply:
        Data(name="water").to("cpu")
    value, function = apply.call_args.args
    assert (value, function.__module__.startswith("torch_geometric.data.")) == ("water", True)
