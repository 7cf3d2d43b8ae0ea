"""`DataLoader` against PyG's loader: the batches themselves, for attributes of every kind."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import operator_calls, random_edges
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import Batch, Data, HeteroData, TemporalData

from fused_ops._pyg import data as pyg_data
from fused_ops.pyg.loader import pack
from pyg.loader.samples import (
    Fetched,
    InMemory,
    assert_same,
    assert_same_epoch,
    both_ways,
    molecules,
    packed,
    stock,
    unpacked,
)

# Each makes an attribute for a graph of n nodes and e edges.
ATTRIBUTES = {
    "x": lambda n, e: torch.randn(n, 3),
    "pos": lambda n, e: torch.randn(2, n, dtype=torch.float64).T,
    "edge_index": lambda n, e: random_edges(n, n, e),
    "short_index": lambda n, e: random_edges(n, n, e).int(),
    "byte_index": lambda n, e: torch.full((e,), 250, dtype=torch.uint8),
    "edge_attr": lambda n, e: torch.randn(e, 2, 2).bfloat16(),
    "face": lambda n, e: torch.randint(max(n, 1), (3, e // 2)),
    "y": lambda n, e: torch.tensor([e]),
    "energy": lambda n, e: torch.randn(()),
    "root_index": lambda n, e: torch.tensor(n // 2),
    "mask": lambda n, e: torch.rand(n) < 0.5,
    "phase": lambda n, e: torch.randn(n, dtype=torch.complex128),
    "nothing": lambda n, e: torch.empty(n, 0),
    "cluster_batch": lambda n, e: torch.randint(3, (n + 1,)),
    "label": lambda n, e: e,
    "mol_index": lambda n, e: 5,
    "weight": lambda n, e: e / 7,
    "precise": lambda n, e: np.float64(e / 7),
    "flag": lambda n, e: e > 2,
    "smiles": lambda n, e: "C" * n,
    "tags": lambda n, e: [f"atom {index}" for index in range(n)],
    "rings": lambda n, e: [[n, e], (e,)],
    "array": lambda n, e: np.arange(n),
    "views": lambda n, e: [torch.randn(n), torch.randn(e, 2), "text"],
    "hop_index": lambda n, e: (random_edges(n, n, e), random_edges(n, n, e // 2)),
    "extra": lambda n, e: {"sub_index": random_edges(n, n, e), "deep": {"n": n, "s": str(e)}},
    "named": lambda n, e: ["name", torch.randn(n)],
}
SIZES = st.lists(st.tuples(st.integers(0, 6), st.integers(0, 9)), min_size=1, max_size=12)
CONTAINERS = {
    "list": lambda graphs: graphs,
    "in memory": InMemory,
    "split": lambda graphs: InMemory(graphs + graphs).shuffle()[1:],
    "subset": lambda graphs: Subset(InMemory(graphs + graphs), range(0, 2 * len(graphs), 2)),
    "joined": lambda graphs: ConcatDataset([tuple(graphs), graphs[::-1]]),
    "not packed": Fetched,
}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(pack, "_CHUNK", 5)


@pytest.mark.parametrize("container", CONTAINERS)
@given(data=st.data())
def test_batches_are_those_of_pyg(container, device, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    keys = data.draw(st.lists(st.sampled_from([*ATTRIBUTES]), unique=True, min_size=1))
    if not {"x", "pos"} & {*keys} or data.draw(st.booleans()):
        keys.insert(data.draw(st.integers(0, len(keys))), "num_nodes")
    makers = ATTRIBUTES | {"num_nodes": lambda n, e: n}
    graphs = [
        Data.from_dict({key: makers[key](n, e * (n > 0)) for key in keys})
        for n, e in data.draw(SIZES)
    ]
    some_keys = st.none() | st.lists(st.sampled_from([*keys, "absent"]))
    assert_same_epoch(
        (unpacked if container == "not packed" else packed)(
            CONTAINERS[container](graphs),
            batch_size=data.draw(st.integers(1, 7)),
            shuffle=data.draw(st.booleans()),
            follow_batch=data.draw(some_keys),
            exclude_keys=data.draw(some_keys),
            device=data.draw(st.sampled_from([device, None])),
        )
    )


def test_every_attribute_at_once_and_the_graphs_come_back(device):
    sizes = [(3, 4), (1, 0), (5, 9), (2, 2), (4, 1), (6, 6), (2, 3)]
    graphs = [Data(**{key: make(*size) for key, make in ATTRIBUTES.items()}) for size in sizes]
    loader = packed(graphs, batch_size=4, follow_batch=[*ATTRIBUTES], device=device)
    assert_same_epoch(loader)
    for ours, theirs in zip(loader, stock(loader), strict=True):
        theirs = theirs.to(device)
        assert ours.num_graphs == len(ours) == theirs.num_graphs
        assert_same(ours.to_data_list(), theirs.to_data_list())
        assert_same(ours[1], theirs[1])
        assert_same(ours[1:], theirs[1:])
        for change in (Data.clone, copy.deepcopy):
            assert_same(change(ours), change(theirs))
        assert_same(pickle.loads(pickle.dumps(ours)), pickle.loads(pickle.dumps(theirs)))
        assert_same(ours.to("cpu"), theirs.to("cpu"))


def test_a_batch_takes_one_operator_and_no_collation(device):
    loader = packed(molecules(64), batch_size=32, device=device)
    with operator_calls() as calls, pytest.MonkeyPatch.context() as patch:
        patch.delattr(Batch, "from_data_list")
        assert len(list(loader)) == 2
    assert calls == {
        "digest_watched": 1,
        "gather_batch": 2,
    }


def test_unpacked_graphs_need_none_of_pygs_work_for_each_graph(monkeypatch):
    loader = unpacked(Fetched(molecules(9)), batch_size=4)
    expected = list(stock(loader))
    monkeypatch.delattr(Batch, "from_data_list")
    monkeypatch.delattr(pyg_data, "collate_attribute")
    assert_same(list(loader), expected)


def test_a_batchs_tensors_share_no_memory_and_no_version(device):
    """A script may keep `batch.y` alone, or write to it while autograd holds `batch.x`."""
    batch = next(iter(packed(molecules(8), batch_size=8, device=device)))
    batch.y += 1
    assert batch.x._version == 0
    assert all(value.untyped_storage().nbytes() == value.nbytes for _, value in batch)


def test_the_examples_of_pygs_rules():
    graphs = [Data(mol_index=torch.tensor([5]), name=name, y=1.5, num_nodes=2) for name in "ab"]
    (batch,) = packed(graphs, batch_size=2)
    assert (batch.mol_index.tolist(), batch.batch.tolist()) == ([5, 7], [0, 0, 1, 1])
    assert (batch.name, batch.y.tolist(), batch.num_nodes) == (["a", "b"], [1.5, 1.5], 4)


class Pair(Data):
    def __inc__(self, key, value, *args, **kwargs):
        left, right = len(self.left), len(self.right)
        own = {
            "edge_index": torch.tensor([[left], [right]]),
            "pairs": torch.tensor([left, right]),
            "cube": torch.tensor([[[left]], [[-right]]]),
            "into_right": right,
            "constant": torch.tensor([0]),
        }
        return own.get(key, 0)

    def __cat_dim__(self, key, value, *args, **kwargs):
        own = {"stacked": None, "cube": 1, "wide": -1}
        return own.get(key, super().__cat_dim__(key, value, *args, **kwargs))


@given(sizes=SIZES, batch_size=st.integers(1, 5))
def test_a_classes_own_rules(device, sizes, batch_size):
    graphs = [
        Pair(
            left=torch.randn(n, 2),
            right=torch.randn(e),
            edge_index=random_edges(n, e, n * e).int(),
            pairs=random_edges(n, e, n).T,
            cube=torch.randint(9, (2, e, 3)),
            into_right=torch.arange(e),
            constant=torch.arange(n),
            stacked=torch.randn(2, 3),
            wide=torch.randn(3, 2, n),
            num_nodes=n + e,
        )
        for n, e in sizes
    ]
    options = {"shuffle": True, "follow_batch": ["left", "wide"], "device": device}
    assert_same_epoch(*both_ways(graphs, batch_size=batch_size, **options))
    first = next(iter(packed(graphs, batch_size=batch_size, device=device)))[0]
    assert first.pairs.tolist() == graphs[0].pairs.tolist()


class Noted(Data):
    def __init__(self, x, **kwargs):
        super().__init__(x=x, **kwargs)
        self._notes = []


def test_batches_share_nothing_that_a_constructor_makes():
    for loader in both_ways([Noted(torch.randn(n, 2)) for n in range(1, 5)], batch_size=2):
        assert_same_epoch(loader)
        first, second = loader
        first._notes.append(1)
        assert second._notes == []


def hetero(n, e):
    graph = HeteroData(y=torch.tensor([e]), title=str(n))
    graph["paper"].x = torch.randn(n + 1, 2)
    graph["author"].num_nodes = e + 1
    graph["venue"].code = torch.arange(2)
    graph["author", "writes", "paper"].edge_index = random_edges(e + 1, n + 1, n * e)
    graph["author", "writes", "paper"].edge_attr = torch.randn(n * e)
    graph["paper", "cites", "paper"].edge_index = random_edges(n + 1, n + 1, e)
    return graph


@given(sizes=SIZES, batch_size=st.integers(1, 5), exclude=st.sampled_from([None, ["code", "y"]]))
def test_heterogeneous_graphs(device, sizes, batch_size, exclude):
    options = {"follow_batch": ["edge_attr"], "exclude_keys": exclude, "device": device}
    graphs = [hetero(*size) for size in sizes]
    assert_same_epoch(*both_ways(graphs, batch_size=batch_size, shuffle=True, **options))


def test_events_and_batches_of_batches(device):
    events = [
        TemporalData(src=torch.arange(count), dst=torch.arange(count) + 1, t=torch.rand(count))
        for count in range(1, 8)
    ]
    batches = [Batch.from_data_list(molecules(count)) for count in range(1, 8)]
    for dataset in (events, batches):
        assert_same_epoch(*both_ways(dataset, batch_size=3, shuffle=True, device=device))


def test_excluded_attributes_may_be_irregular():
    graphs = molecules(9)
    graphs[0].note, graphs[7].other = torch.ones(2), "text"
    assert_same_epoch(packed(graphs, batch_size=2, exclude_keys=["note", "other"]))


def test_data_that_is_on_the_device_stays_there(device):
    loader = packed([graph.to(device) for graph in molecules(9)], batch_size=4)
    assert loader.packed_on.type == device
    assert_same_epoch(loader)


def test_a_device_without_our_operators_gets_batches_from_the_host():
    loader = packed(molecules(9), batch_size=4, device="meta")
    assert loader.packed_on.type == "cpu"
    assert all(value.is_meta for batch in loader for _, value in batch)


def spoil(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        value[...] = 1
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            spoil(item)
        if not isinstance(value, tuple):
            value.clear()


@pytest.mark.parametrize("batch_size", [1, 3])
def test_writing_to_a_batch_or_to_the_data_set_changes_nothing_else(device, batch_size):
    graphs = [Data(**{key: make(3, 4) for key, make in ATTRIBUTES.items()}) for _ in range(3)]
    before = copy.deepcopy(graphs)
    loader = packed(graphs, batch_size=batch_size, follow_batch=["x", "pos"], device=device)
    kept, expected = list(loader), copy.deepcopy(list(loader))
    for batch, untouched in zip(loader, expected, strict=True):
        for key, value in batch:
            assert_same(value, untouched[key])  # whatever was done to the attributes before it
            spoil(value)
        assert_same(batch._slice_dict, untouched._slice_dict)
        spoil([batch._slice_dict, batch._inc_dict])
    assert_same(graphs, before)
    assert_same(list(loader), expected)
    for graph in graphs:
        spoil(graph.to_dict())
    assert_same(kept, expected)
