"""A call's arguments: its tensors, and a key that stands for all the rest."""

import contextlib
import functools
import numbers
import sys
from collections.abc import Callable, Iterator, MutableMapping

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops.graph import Graph

PLAIN = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device))
Attribute = tuple[int, str]  # the number of one of PyG's stores, and a name in it
Store = MutableMapping[str, object]


class Arguments:
    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.args, self.kwargs = args, kwargs
        self.key: list[object] = []
        self.tensors: list[Tensor] = []
        self.objects: list[object] = []  # known by identity alone, such as a model
        self.containers: list[object] = []  # that can be changed
        self._stores: list[object] = []
        self._node_counts: dict[int, Tensor] = {}
        for name, value in (*enumerate(args), *kwargs.items()):
            self.key.append(name)
            self._read(value)

    def attribute(self, place: Attribute) -> object:
        return contents(self._stores[place[0]]).get(place[1])

    def _read(self, value: object) -> None:
        kind = type(value)
        if kind is Tensor:
            assert isinstance(value, Tensor)
            self.tensors.append(value)
            self.key += value.dtype, value.dim(), value.device, value.layout, value.requires_grad
        elif kind in PLAIN or isinstance(value, numbers.Number):
            self.key += kind, value
        elif isinstance(value, (tuple, list, dict)):
            self.key += kind, tuple(value) if isinstance(value, dict) else len(value)
            if not isinstance(value, tuple):
                self._add_container(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._read(item)
        elif kind is Graph:
            self.key.append(kind)
            self._read(tuple(_torch.pytree.tree_leaves(value)))
        elif stores := stores_of(value):
            self.key += kind, vars(stores[0]).get("_num_graphs")
            self._add_container(value)
            for store in stores:
                self._read_store(store)
        else:
            self.objects.append(value)
            self.key.append(id(value))

    def _add_container(self, value: object) -> None:
        """One that is given twice is lent once, so the key says which are the same."""
        self.containers.append(value)
        self.key.append([*map(id, self.containers)].index(id(value)))

    def _read_store(self, store: object) -> None:
        """Other attributes than these, such as a list of names, count only if they are read."""
        self.key.append(vars(store).get("_key"))
        for name, value in contents(store).items():
            self.key.append(name)
            if name == "num_nodes" and type(value) is int:  # a size, so it travels as a shape
                value = self._node_counts[len(self._stores)] = torch.empty(value, device="meta")
            if type(value) in (Tensor, Graph):
                self._read(value)
        self._stores.append(store)

    @contextlib.contextmanager
    def lent(
        self, alias: Callable[[Tensor], Tensor], reads: dict[Attribute, object]
    ) -> Iterator[tuple[tuple[object, ...], dict[str, object]]]:
        """The arguments with each tensor's `alias` in its place, in the order of `tensors`.

        So a tensor that the code also reaches by another way is not mistaken for the argument.
        Containers are changed in place and changed back, which keeps what the call does to them.
        """
        originals: dict[int, tuple[object, object]] = {}
        stores = enumerate(self._stores)

        def lend(value: object) -> object:
            if type(value) is Tensor:
                return remember(alias(value), value)
            if isinstance(value, tuple):
                return remember(getattr(value, "_make", type(value))(map(lend, value)), value)
            if type(value) is Graph:
                return remember(_torch.pytree.tree_map(alias, value), value)
            if isinstance(value, (list, dict)):
                _replace_items(value, lend)
                stack.callback(_replace_items, value, take_back)
            for _ in stores_of(value):
                lend_store(*next(stores))
            return value

        def lend_store(number: int, store: object) -> None:
            own, noting = contents(store), _NotingReads()
            for name, value in own.items():
                if name == "num_nodes" and number in self._node_counts:
                    value = remember(alias(self._node_counts[number]).shape[0], value)
                elif type(value) in (Tensor, Graph):
                    value = lend(value)
                else:
                    noting.notes[name] = functools.partial(reads.setdefault, (number, name))
                noting[name] = value
            vars(store)["_mapping"] = noting

            def restore() -> None:
                own.clear()
                own.update({name: take_back(it) for name, it in dict.items(noting)})
                vars(store)["_mapping"] = own

            stack.callback(restore)

        def remember(stand_in: object, original: object) -> object:
            originals[id(stand_in)] = stand_in, original
            return stand_in

        def take_back(value: object) -> object:
            return originals.get(id(value), (None, value))[1]

        with contextlib.ExitStack() as stack:
            yield tuple(map(lend, self.args)), {name: lend(it) for name, it in self.kwargs.items()}

    def are_unchanged(self) -> bool:
        now = Arguments(self.args, self.kwargs)
        return now.key == self.key and all(
            new is old or new.is_meta for new, old in zip(now.tensors, self.tensors, strict=True)
        )


class _NotingReads(dict[str, object]):
    def __init__(self) -> None:
        self.notes: dict[str, Callable[[object], object]] = {}

    def __getitem__(self, name: str) -> object:
        value = super().__getitem__(name)
        if name in self.notes:
            self.notes[name](value)
        return value


def _replace_items(items: list[object] | dict[object, object], new: Callable[..., object]) -> None:
    for place in list(items) if isinstance(items, dict) else range(len(items)):
        items[place] = new(items[place])  # type: ignore[call-overload]


def stores_of(value: object) -> list[object]:
    """Of a `Data` or a `HeteroData`, which cannot exist unless PyG has been imported."""
    data = sys.modules.get("torch_geometric.data.data")
    return value.stores if data is not None and isinstance(value, data.BaseData) else []


def contents(store: object) -> Store:
    return vars(store)["_mapping"]
