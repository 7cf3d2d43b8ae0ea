"""An epoch of `DataLoader` is PyG's for the data as it then stands, whatever was done to it."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from hypothesis import given
from hypothesis import strategies as st
from samples import threads
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import Data, HeteroData

from fused_ops.pyg.loader import DataLoader, packer
from pyg.loader.samples import InMemory, assert_same, assert_same_epoch, molecule, packed, stock

ops = torch.ops.fused_ops
pytestmark = pytest.mark.filterwarnings("ignore:fused_ops.DataLoader cannot pack")


class Stepped(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return self._step if key == "edge_index" else 0


def rich(number, kind=Data):
    extras = {"label": 1, "tags": ["a"], "array": np.zeros(2), "views": [torch.ones(2)], "_step": 9}
    return kind(**molecule(number).to_dict(), **extras, extra={"deep": {"w": torch.ones(1)}})


@pytest.fixture
def packings(monkeypatch):
    """Grows by one each time that a loader packs."""
    made, original = [], packer.Pack
    monkeypatch.setattr(packer, "Pack", lambda *arguments: made.append(1) or original(*arguments))
    return made


def rename(graph):
    graph.other = graph.extra
    del graph.extra


EDITS = {
    "in place": lambda graph: graph.x.mul_(2),
    "through NumPy": lambda graph: np.copyto(graph.y.numpy(), 77),
    "through data": lambda graph: graph.x.data[-1, -1:].add_(1),
    "new data": lambda graph: setattr(graph.y, "data", graph.y + 1),
    "shorter data": lambda graph: setattr(graph.edge_index, "data", graph.edge_index[:, :1]),
    "another dtype": lambda graph: setattr(graph.x, "data", graph.x.view(torch.int32)),
    "another shape": lambda graph: graph.y.unsqueeze_(0),
    "requires a gradient": lambda graph: graph.x.requires_grad_(),
    "relabelled": lambda graph: setattr(graph, "y", torch.tensor([77])),
    "an equal number": lambda graph: setattr(graph, "label", 1.0),
    "a new attribute": lambda graph: setattr(graph, "z", 1),
    "one less": lambda graph: delattr(graph, "x"),
    "renamed": rename,
    "a list": lambda graph: graph.tags.append("b"),
    "an array": lambda graph: graph.array.fill(5),
    "a tensor in a list": lambda graph: graph.views[0].zero_(),
    "an entry of a dict": lambda graph: graph.extra["deep"].update(w=torch.zeros(3)),
}


@pytest.mark.parametrize("kind", [Data, Stepped])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_the_graphs(edit, kind, device):
    graphs = [rich(number, kind) for number in range(2, 6)]
    loader = packed(graphs, batch_size=3, device=device)
    list(loader)
    for graph in graphs:
        EDITS[edit](graph)
    assert_same_epoch(loader)
    assert (loader.why_not_packed is None) == (edit != "requires a gradient")


def test_what_a_classes_own_rules_read_and_a_store_of_a_heterogeneous_graph():
    stepped, hetero = [rich(3, Stepped), rich(4, Stepped)], [HeteroData(a={"x": torch.ones(2)})]
    loaders = packed(stepped, batch_size=2), packed(hetero)
    stepped[0]._step, hetero[0]["b"].x = 100, torch.ones(3)
    assert_same_epoch(*loaders)


def test_graphs_that_are_on_the_device(device, packings):
    graphs = [molecule(number).to(device) for number in range(4)]
    loader = packed(graphs, batch_size=4)
    list(loader)
    assert len(packings) == 1
    graphs[2].x.data[1, 1] += 1
    assert_same_epoch(loader)


def graphs():
    return [molecule(number) for number in range(8)]


def uncached(dataset, **attributes):
    dataset._data.update(attributes)
    dataset._data_list = None


# A data set, and a change to it.
CHANGES = {
    "shuffled": (graphs, random.Random(0).shuffle),
    "an item replaced": (graphs, lambda items: items.__setitem__(3, molecule(20))),
    "grown": (graphs, lambda items: items.append(molecule(20))),
    "filled": (list, lambda items: items.append(molecule(20))),
    "new indices": (
        lambda: Subset(graphs(), [0, 1]),
        lambda subset: vars(subset).update(indices=[4, 5]),
    ),
    "indices written": (
        lambda: Subset(graphs(), torch.arange(3)),
        lambda subset: subset.indices.add_(2),
    ),
    "under a subset": (lambda: Subset(graphs(), [6]), lambda subset: subset.dataset.reverse()),
    "a part": (
        lambda: ConcatDataset([graphs(), graphs()]),
        lambda both: both.datasets[1].reverse(),
    ),
    "the parts": (
        lambda: ConcatDataset([graphs(), graphs()]),
        lambda both: both.datasets.reverse(),
    ),
    "targets normalised": (lambda: InMemory(graphs()), lambda whole: whole.y.sub_(4)),
    "through a graph": (lambda: InMemory(graphs())[2:], lambda split: split[0].x.zero_()),
    "new targets": (lambda: InMemory(graphs()), lambda whole: uncached(whole, y=torch.rand(8))),
    "a cached graph": (
        lambda: InMemory(graphs()),
        lambda whole: whole[1].y.set_(torch.tensor([9])),
    ),
    "a split's order": (
        lambda: InMemory(graphs()).shuffle(),
        lambda split: split._indices.reverse(),
    ),
    "a transform set": (
        lambda: InMemory(graphs()),
        lambda whole: setattr(whole, "transform", T.Constant()),
    ),
    "its setting": (
        lambda: InMemory(graphs(), T.Constant()),
        lambda whole: setattr(whole.transform, "value", 2),
    ),
    "a transform cleared": (
        lambda: InMemory(graphs(), copy.copy),
        lambda whole: setattr(whole, "transform", None),
    ),
    "a misfit mended": (lambda: [*graphs(), Data(y=1)], list.pop),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_the_data_set_packs_again_and_nothing_else_does(name, packings):
    make, change = CHANGES[name]
    loader = DataLoader(dataset := make(), batch_size=4)
    packings.clear()
    list(loader)
    assert not packings
    change(dataset)
    epochs = [list(loader) for _ in range(3)]
    assert (loader.why_not_packed, len(packings)) == (None, 1)
    assert_same(epochs, [list(stock(loader))] * 3)


def test_a_random_transform_that_is_set_later():
    loader = packed(dataset := InMemory(graphs()), batch_size=2)
    dataset.transform = lambda graph: graph.update({"x": torch.randn_like(graph.x)})
    assert_same_epoch(loader)
    assert "has a transform" in loader.why_not_packed


@pytest.mark.filterwarnings("error:fused_ops.DataLoader was rebuilt")
def test_a_collate_fn_that_is_set_later():
    loader = packed(graphs(), batch_size=3, exclude_keys=(excluded := []))
    own, loader.collate_fn = loader.collate_fn, lambda items: own(items).y.sum()
    assert (list(loader), loader.why_not_packed) == ([3, 12, 13], "collate_fn was replaced")
    loader.collate_fn = own
    excluded.append("y")
    assert_same_epoch(loader)
    assert loader.why_not_packed is None


def test_a_replay_buffer_is_not_packed_for_each_batch_that_is_drawn(packings):
    buffer = [molecule(number) for number in range(40)]
    loader = packed(buffer, batch_size=2)
    for step in range(64):
        buffer[step % 2] = molecule(step)
        assert_same(next(iter(loader)), next(iter(stock(loader))))
    assert len(packings) <= 8
    packings.clear()
    for _ in range(3):
        assert_same_epoch(loader)
    assert len(packings) == 1


def test_a_loader_that_is_dropped_lets_its_data_go():
    loader = packed(graphs())
    tensor = weakref.ref(loader.dataset[0].x)
    del loader
    gc.collect()
    assert tensor() is None


VIEWS = {
    "whole": lambda base: base,
    "transposed": lambda base: base.T,
    "columns": lambda base: base[:, 1:],
    "strided": lambda base: base[::2, ::2],
    "expanded": lambda base: base[:, :1].expand(-1, 4),
    "scalar": lambda base: base[0, 0],
}


@pytest.mark.kernel
@pytest.mark.parametrize("view", VIEWS)
@given(data=st.data())
def test_a_digest_changes_with_any_one_element_and_with_no_other(view, data):
    shape = data.draw(st.sampled_from([(1, 2), (5, 13), (3, 70_001), (301, 1000)]))
    base = torch.zeros(shape, dtype=data.draw(st.sampled_from([torch.uint8, torch.float64])))
    watched = VIEWS[view](base)
    watch = ops.watch_tensors([torch.empty(0), *[torch.ones(3)] * 300, watched])
    before = ops.digest_watched(watch)
    base.view(-1)[data.draw(st.sampled_from([0, -1]) | st.integers(0, base.numel() - 1))] = 1
    with threads(3):
        assert (ops.digest_watched(watch) != before) == bool(watched.any())
    ops.end_watch(watch)
    with pytest.raises((ValueError, RuntimeError), match="no such watch"):
        ops.digest_watched(watch)
