"""What PyG keeps private about how a graph, a batch and a data set are held, for the loader."""

import copy
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.data.collate import _batch_and_ptr as batch_and_ptr
from torch_geometric.data.collate import _collate as collate_attribute
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import N_KEYS as NODE_KEYS
from torch_geometric.data.storage import BaseStorage

__all__ = ["NODE_KEYS", "batch_and_ptr", "collate_attribute"]

Attributes = dict[str, object]
ByKey = dict[Hashable, object]  # PyG's slices or increments

attributes_of: Callable[[Data], Attributes] = operator.attrgetter("_store._mapping")
# Setting an item of the store itself looks for a cache, at the cost of an exception.
attributes_in: Callable[[BaseStorage], Attributes] = operator.attrgetter("_mapping")
key_of: Callable[[BaseStorage], Hashable] = operator.attrgetter("_key")  # a type of node or edge


def is_dense(tensor: Tensor) -> bool:
    """Tells whether a tensor is no more than its values, held in memory."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def has_stock_rules(kind: type[BaseData]) -> bool:
    """Tells whether a class joins and increments its attributes as `Data` does."""
    rules = "__inc__", "__cat_dim__", "num_nodes", "stores", "node_stores"
    return all(getattr(kind, rule) is getattr(Data, rule) for rule in rules)


def batch_maker(graph: BaseData) -> Callable[[], Batch]:
    """Returns a maker of empty batches for graphs like this one.

    PyG's way, which defines a class each time, takes longer than all the rest of a batch.
    """
    kind = graph.__class__
    if kind.__init__ is Data.__init__ and kind.stores_as is Data.stores_as:
        return functools.partial(shallow_copy, _blank(kind))
    construct = _constructor(kind)

    def make(like: BaseData) -> Batch:
        batch = construct()
        batch.stores_as(like)
        return batch

    # Another constructor may make things that two batches must not share.
    copies = kind.__init__ is HeteroData.__init__
    return functools.partial(copy.copy if copies else make, make(graph))


@functools.cache
def _blank(kind: type) -> Batch:
    return Batch(_base_cls=kind)


@functools.cache
def _constructor(kind: type) -> Callable[[], Batch]:
    """Returns a maker of batches that gives None to each required parameter, as PyG does."""
    _, *parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    required = {each.name for each in parameters if each.default is each.empty} - {"args", "kwargs"}
    batch_class = type(_blank(kind))
    call = super(type(Batch), batch_class).__call__
    return functools.partial(call, **dict.fromkeys(required))


def shallow_copy(graph: BaseData) -> BaseData:
    """Returns `copy.copy(graph)`, for a `Data` in a third of the time."""
    if type(graph).__copy__ is not Data.__copy__:
        return copy.copy(graph)
    twin, store = object.__new__(type(graph)), object.__new__(type(graph._store))
    vars(twin).update(vars(graph), _store=store)
    own = vars(store)
    own.update(vars(graph._store), _mapping=attributes_of(graph).copy(), _parent=weakref.ref(twin))
    own.pop("_cached_attr", None)
    return twin


def set_parts(batch: Batch, graphs: int, slices: ByKey, incs: ByKey) -> None:
    """Tells a batch how to take itself apart."""
    vars(batch.stores[0]).update(_num_graphs=graphs, _slice_dict=slices, _inc_dict=incs)


def parts_of(batch: Batch) -> tuple[dict, dict]:
    return batch._slice_dict, batch._inc_dict


def set_node_counts(store: BaseStorage, counts: list[int]) -> None:
    """Stores each graph's `num_nodes` as well as their sum, as PyG does."""
    vars(store)["_num_nodes"] = counts
    attributes_in(store)["num_nodes"] = sum(counts)


def whole_of(dataset: InMemoryDataset) -> BaseData:
    """Returns all the data set's graphs end to end, those of other splits included."""
    return dataset._data


def cache_of(dataset: InMemoryDataset) -> list[BaseData | None] | None:
    """Returns the graphs that the data set has given before, which it prefers to its whole."""
    return getattr(dataset, "_data_list", None)
