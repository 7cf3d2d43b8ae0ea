"""Every private interface of PyG that the package uses. test/test_private_pyg.py pins them.

This module serves `patch` and `capture`, and imports no PyG. `data` serves the loader.
"""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from torch_geometric.nn import MessagePassing

# Attributes of a `MessagePassing` layer, and its method that gathers `x_j`.
EXPLAINS, DECOMPOSED_LAYERS, GATHER = "_explain", "_decomposed_layers", "_index_select"
PROPAGATE_HOOKS = tuple(
    f"_{stage}_forward_{when}"
    for stage in ("propagate", "message", "aggregate", "message_and_aggregate")
    for when in ("pre_hooks", "hooks")
)
EDGE_UPDATE_HOOKS = "_edge_update_forward_pre_hooks", "_edge_update_forward_hooks"

# The attributes by which a `Data` and its stores hold each other, and a cache.
LINKS = frozenset(("_mapping", "_parent", "_key", "_cached_attr"))
DATA_LINKS = frozenset(
    (
        *("_store", "_global_store", "_node_store_dict", "_edge_store_dict"),
        *("_edge_attr_cls", "_tensor_attr_cls"),
    )
)

# The function by which `Data.to` and its like go through a store's attributes.
STORAGE, APPLY = "torch_geometric.data.storage", "recursive_apply"

# The homes of PyG's functions that work out a size for themselves, under `torch_geometric`.
SCATTER, AGGREGATION = "utils._scatter.scatter", "nn.aggr.base.__call__"
MAYBE_NUM_NODES = "utils.num_nodes.maybe_num_nodes"
TO_DENSE_BATCH = "utils._to_dense_batch.to_dense_batch"
TO_DENSE_ADJ = "utils._to_dense_adj.to_dense_adj"


def stores_of(value: object) -> list[object]:
    """Returns the stores of a `Data` or a `HeteroData`, and none for anything else."""
    data = sys.modules.get("torch_geometric.data.data")
    return value.stores if data is not None and isinstance(value, data.BaseData) else []


def mapping_of(store: object) -> dict[str, object]:
    """Returns the dict that holds a store's public attributes."""
    return vars(store)["_mapping"]


def is_store(attributes: Mapping[object, object]) -> bool:
    """Tells whether this is the `__dict__` of a store."""
    return "_mapping" in attributes


def key_of(store: object) -> object:
    """Returns a store's type of node or edge, or None."""
    return vars(store).get("_key")


def is_generated(module: str) -> bool:
    """Tells whether PyG wrote the module of this name from a template, for a class of layer."""
    return module.endswith(("_propagate", "_edge_updater"))


def is_stock_method(method: object) -> bool:
    """Tells whether this is a `propagate` or an `edge_updater` that PyG wrote or generated."""
    home = getattr(method, "__globals__", {}).get("__name__", "")
    return is_generated(home) or home == "torch_geometric.nn.conv.message_passing"


def gathered_arguments(layer: "MessagePassing") -> list[str]:
    """Returns the names, such as `x_j`, for which `propagate` gathers rows."""
    return [name for name in layer._user_args if name.endswith(("_i", "_j"))]


def update_arguments(layer: "MessagePassing") -> list[str]:
    """Returns the names that `update` takes after the aggregate."""
    return layer.inspector.get_param_names("update")


def stated_size(
    layer: "MessagePassing", edge_index: "Tensor", size: object
) -> tuple[int | None, int | None]:
    """Returns the size that `propagate` starts from. An `EdgeIndex` states it, since PyG 2.6."""
    rows, cols = layer._check_input(edge_index, size)
    return rows, cols


def returns_weights_for_false(kind: type["MessagePassing"]) -> bool:
    """Tells whether any bool asks an attention layer for its weights, as in some releases."""
    return "bool" in kind.forward.__code__.co_names


class GeneratesForStockClass:
    """Makes PyG generate `propagate` for a patched layer's `stock_class`.

    One that was generated for our subclass would ignore Explainer masks.
    """

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        stock = object.__new__(self.stock_class)  # type: ignore[attr-defined]
        stock.__dict__ = self.__dict__
        stock._set_jittable_templates(raise_on_error)
