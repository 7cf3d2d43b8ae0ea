"""The private interfaces of PyG's data objects that `capture` uses. Importing it imports no PyG."""

import sys

# The attributes by which a `Data` and its stores hold each other, and a cache.
LINKS = frozenset(("_mapping", "_parent", "_key", "_cached_attr"))
DATA_LINKS = frozenset(
    (
        *("_store", "_global_store", "_node_store_dict", "_edge_store_dict"),
        *("_edge_attr_cls", "_tensor_attr_cls"),
    )
)


def stores_of(value: object) -> list[object]:
    """Returns the stores of a `Data` or a `HeteroData`, and none for anything else."""
    data = sys.modules.get("torch_geometric.data.data")
    return value.stores if data is not None and isinstance(value, data.BaseData) else []


def mapping_of(store: object) -> dict[str, object]:
    """Returns the dict that holds a store's public attributes."""
    return vars(store)["_mapping"]


def key_of(store: object) -> object:
    """Returns a store's type of node or edge, or None."""
    return vars(store).get("_key")
