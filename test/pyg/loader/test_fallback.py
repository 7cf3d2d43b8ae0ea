"""What `DataLoader` does not pack, why, and the errors of graphs that do not fit."""

import re

import pytest
import torch
import torch_geometric.transforms as T
from expecttest import assert_expected_inline
from samples import ROOT
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, Dataset, HeteroData

from fused_ops.pyg.loader import DataLoader, datasets, pack
from pyg.loader.samples import (
    InMemory,
    assert_same,
    assert_same_epoch,
    molecule,
    molecules,
    packed,
    stock,
    unpacked,
)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(pack, "_CHUNK", 2)


def jitter(graph):
    return graph.update({"x": graph.x + torch.randn(())})


class OnDisk(Dataset):
    def len(self):
        return 6

    def get(self, index):
        return molecule(index)


class Augmented(InMemory):
    def get(self, index):
        return jitter(super().get(index))


class Stream(IterableDataset):
    def __iter__(self):
        return map(molecule, range(6))


class Drawn(list):
    def __getitem__(self, index):
        return molecule(index)


class Ruled(Data):
    """Each graph carries its own rules for the attribute `odd`."""

    def __inc__(self, key, value, *args, **kwargs):
        return self._step if key == "odd" else 0

    def __cat_dim__(self, key, value, *args, **kwargs):
        return self._dim if key == "odd" else 0


def ruled(value, steps=(0,) * 6, dims=(0,) * 6):
    rules = zip(steps, dims, strict=True)
    return [Ruled(odd=value, num_nodes=1, _step=step, _dim=dim) for step, dim in rules]


def ending(usual, last, key="odd"):
    """Six graphs, of which the last two differ from the others."""
    return [Data(num_nodes=2, **{key: value}) for value in [usual] * 4 + [last] * 2]


def always(value, key="odd"):
    return ending(value, value, key)


def typed(kind):
    graph = HeteroData(y=1)
    graph.get_node_store(kind)
    return graph


ONES, EDGE = torch.ones(2), torch.tensor([[0], [1]])
UNPACKABLE = {
    "InMemory has a transform": lambda: InMemory(molecules(6), jitter),
    "has a transform, which": lambda: Subset(InMemory(molecules(6), jitter), [1, 2, 3]),
    "and may be random": lambda: InMemory(molecules(6), T.Compose([T.Constant(), jitter])),
    "OnDisk is not an InMemoryDataset": OnDisk,
    "may be on disk": lambda: ConcatDataset([molecules(2), OnDisk()]),
    "Augmented has its own get": lambda: Augmented(molecules(6)),
    "Drawn has its own __getitem__": lambda: Drawn(range(6)),
    "Stream is a stream": Stream,
    "vary in class: Data and Ruled": lambda: always(ONES) + ruled(ONES),
    "types of nodes and edges": lambda: [typed(kind) for kind in "aabb"],
    "order of their attributes": lambda: [Data(a=1, b=2)] * 2 + [Data(b=2, a=1)] * 2,
    "'odd' is missing from some": lambda: ending(None, ONES),
    "'odd' varies in dtype": lambda: ending(ONES, ONES.double()),
    "'odd' varies in type: float and int": lambda: ending(1, 0.5),
    "'odd' varies in type: str and int": lambda: [Data(odd=value) for value in ("a", 1, 2, 3)],
    "'odd' varies in ndim": lambda: ending(torch.ones(1, 2), torch.ones(0)),
    "'odd' varies in requires_grad": lambda: ending(ONES, ONES.clone().requires_grad_()),
    "'odd' varies in its entries": lambda: [Data(odd=value) for value in ([], [ONES], [ONES])],
    "varies in its entries: keys": lambda: ending({"a": 1, "b": 2}, {"a": 1}),
    "'odd'['a'] varies in dtype": lambda: ending({"a": ONES}, {"a": ONES.int()}),
    "'odd' varies in __cat_dim__": lambda: ruled(torch.ones(2, 2), dims=[0, 0, 0, 0, 1, 1]),
    "'odd' cannot be collated": lambda: ending(torch.ones(1, 2), torch.ones(1, 3)),
    "'odd' requires a gradient": lambda: always(ONES.clone().requires_grad_()),
    "'adj' is not a dense tensor": lambda: always(torch.eye(2).to_sparse(), "adj"),
    "'edge_index' is of type EdgeIndex": lambda: always(EdgeIndex(EDGE), "edge_index"),
    "'a_index' is incremented, but": lambda: always(ONES, "a_index"),
    "'b_index' is incremented, but": lambda: always(ONES.bool(), "b_index"),
    "'odd' has a negative increment": lambda: ruled(EDGE, [1, -1, 2, 1, 1, 1]),
    "'odd' has increments of torch.float32": lambda: ruled(EDGE, [0.5] * 6),
    "'odd' has increments that vary along": lambda: ruled(EDGE, [EDGE] * 6),
    "'batch' has the name of one that PyG adds": lambda: always(EDGE[:, 0], "batch"),
}


@pytest.mark.parametrize("reason", UNPACKABLE)
def test_what_cannot_be_packed_goes_through_pyg(reason, device):
    loader = unpacked(UNPACKABLE[reason](), batch_size=2, device=device)
    assert reason in loader.why_not_packed
    assert loader.packed_on is None
    assert_same_epoch(loader)


def test_items_that_are_not_graphs(device):
    items = [(graph, {"twin": graph, "number": 1.5, "name": "a"}) for graph in molecules(4)]
    loader = unpacked(items, batch_size=4, device=device)
    assert loader.why_not_packed == "the data set holds items of type tuple, not graphs"
    ((batch, rest),) = stock(loader)
    rest |= {key: rest[key].to(device) for key in ("twin", "number")}
    assert_same(list(loader), [[batch.to(device), rest]])


def test_without_batching():
    loader = DataLoader([molecules(2), molecules(3)], batch_size=None)
    assert loader.why_not_packed == "batch_size is None"
    assert_same_epoch(loader)


def test_an_empty_data_set():
    loader = DataLoader([], batch_size=2)
    assert (loader.why_not_packed, list(loader)) == ("the data set is empty", [])


@pytest.mark.filterwarnings("error:fused_ops")
def test_it_says_once_that_it_cannot_pack_and_the_remedy_works():
    dataset = InMemory(molecules(6), Data.clone)
    with pytest.warns(UserWarning, match="cannot pack") as caught:
        loader = DataLoader(dataset, batch_size=2)
    (warning,) = caught
    assert warning.filename == __file__
    assert_expected_inline(
        str(warning.message),
        """fused_ops.DataLoader cannot pack this data, so its batches take several times as long: InMemory has a transform, which runs at every access and may be random. If the graphs are the same in every epoch and fit in memory, pass list(dataset).""",  # noqa: E501
    )
    assert_same([*loader, *loader], [*packed(list(dataset), batch_size=2)] * 2)


@pytest.mark.parametrize("is_typed", [False, True])
def test_a_random_transform_gets_a_copy_of_each_graph_and_pygs_random_numbers(
    is_typed, monkeypatch
):
    def marked(graph):
        assert "mark" not in graph
        graph.mark = torch.rand(1)
        return graph

    graphs = [HeteroData(a={"x": graph.x}) if is_typed else graph for graph in molecules(9)]
    dataset = Subset(InMemory(graphs, marked).shuffle()[1:], torch.tensor([5, 0, 3, 2, 7]))
    loader = unpacked(dataset, batch_size=2, shuffle=True)
    for _ in range(2):  # before and after the data set has cached its graphs
        assert_same_epoch(loader)
    monkeypatch.delattr(Dataset, "__getitem__")
    assert len(list(loader)) == 3


def ring(nodes, dimensions):
    around = torch.arange(nodes)
    edges = torch.stack([around, around.roll(1)]).repeat(1, 2)
    graph = Data(torch.randn(nodes, 3), edges, torch.rand(2 * nodes, 1))
    return graph.update({"pos": torch.randn(nodes, dimensions), "face": around[:3, None]})


@pytest.mark.parametrize("kind", sorted(datasets.PURE_TRANSFORMS, key=str))
def test_a_transform_that_is_known_to_be_pure_is_packed(kind):
    arguments = {T.OneHotDegree: [9], T.AddRandomWalkPE: [3]}.get(kind, [])
    rings = [ring(nodes, 2 if kind is T.Polar else 3) for nodes in range(4, 10)]
    dataset = InMemory(rings, T.Compose([kind(*arguments)]))
    before, random_state = dataset._data.clone(), torch.get_rng_state()
    loader = packed(dataset[1:], batch_size=2)
    assert_same([dataset._data, torch.get_rng_state()], [before, random_state])
    assert_same_epoch(loader)


def test_the_pure_transforms_are_those_that_the_manual_lists():
    page = (ROOT / "docs/loader.md").read_text()
    listed = re.findall(r"`(\w+)`", page.split("in a `Compose`:")[1].split("If another")[0])
    assert {kind.__name__ for kind in datasets.PURE_TRANSFORMS} == set(listed) & set(vars(T))


def test_a_transform_whose_results_are_huge_is_not_packed(monkeypatch):
    monkeypatch.setattr(pack, "_MOST_TRANSFORMED", 1000)
    packed(molecules(60))
    loader = unpacked(InMemory(molecules(6), T.OneHotDegree(99)), batch_size=2)
    assert "the results of its transform" in loader.why_not_packed
    assert_same_epoch(loader)


@pytest.mark.filterwarnings("error:fused_ops")
def test_workers_collate_what_is_not_packed(device):
    loader = unpacked(InMemory(molecules(6), Data.clone), 2, num_workers=1, device=device)
    assert_same_epoch(loader)


def error_of(graphs):
    loader = unpacked(graphs, batch_size=6)
    with pytest.raises(ValueError, match="cannot be collated") as caught:
        list(loader)
    return str(caught.value)


def test_errors_name_the_attribute():
    assert_expected_inline(
        error_of(ending(ONES, None)),
        """attribute 'odd' cannot be collated: some graphs lack 'odd'""",
    )
    assert_expected_inline(
        error_of(ending({"a": 1}, {"b": 1})),
        """attribute 'odd' cannot be collated: some graphs lack 'a'""",
    )
    assert error_of(ending(ONES[None], EDGE)).startswith(
        "attribute 'odd' cannot be collated: Sizes"
    )
    assert error_of(ending(ONES, "text")).startswith("attribute 'odd' cannot be collated: ")
    without_nodes = [Data(y=1, pair_index=EDGE)] * 2
    with pytest.warns(UserWarning, match="num_nodes"):
        assert error_of(without_nodes).startswith("attribute 'pair_index' cannot be collated: ")
