"""Caches a patched layer's decision to fuse, which costs much more to make than to look up.

The decision depends on the layer's hooks, methods and settings, and on everything about its inputs
but their sizes. `describe` gathers those facts into a cache key, by a few loops that run in C. The
decision holds for any layer and call with that description, so only the sizes are left to check.
"""

from collections.abc import Hashable
from operator import attrgetter, itemgetter
from typing import TypeVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fused_ops import _pyg
from fused_ops._torch import dispatcher, nn_modules
from fused_ops.graph import Graph

Decision = TypeVar("Decision")
_METHODS = "propagate", "message", "aggregate", "update", _pyg.GATHER
_read_hooks = itemgetter(*_pyg.PROPAGATE_HOOKS)
_read_settings = itemgetter("flow", "node_dim", _pyg.EXPLAINS, _pyg.DECOMPOSED_LAYERS)
_read_methods = attrgetter(*_METHODS, "stock_class.forward")
_read_aggregation = attrgetter("__class__", "__class__.forward", "__class__.reduce")
_read_tensor = attrgetter("__class__", "dtype", "layout", "device", "ndim")
_MOST_DECISIONS = 256  # programs have few, unless they keep making classes


class Decisions(dict[Hashable, Decision]):
    """A cache of decisions, keyed by their descriptions. It keeps no layer or tensor alive."""

    def keep(self, description: Hashable | None, decision: Decision) -> Decision:
        if len(self) >= _MOST_DECISIONS:
            self.clear()
        if description is not None:
            self[description] = decision
        return decision


def describe(layer: nn.Module, *inputs: object) -> tuple[object, ...] | None:
    """Returns a key of all that a decision depends on, or None if it must not be cached."""
    if is_dynamo_compiling() or dispatcher.is_intercepted():
        return None
    state, kind = layer.__dict__, type(layer)
    aggregation = nn_modules.unhooked_child(state, "aggr_module")
    if aggregation is None or any(_read_hooks(state)) or not state.keys().isdisjoint(_METHODS):
        return None
    kinds = [
        _read_tensor(value) if type(value) is Tensor else _describe_input(value) for value in inputs
    ]
    return kind, _read_methods(kind), _read_settings(state), _read_aggregation(aggregation), *kinds


def _describe_input(value: object) -> object:
    if value is None:
        return None
    if isinstance(value, (tuple, list)):
        return tuple(map(_describe_input, value)) if len(value) == 2 else type(value)
    if isinstance(value, Graph):
        return Graph, value.device
    return _read_tensor(value) if isinstance(value, Tensor) else type(value)
