"""The classes that `patch` gives to layers. Each has its base's name, and adds no state.

Pickled models refer to `GINConv`, `GINEConv` and `new_patched` here, so these must not move.
"""

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, SupportsIndex

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, Size

from fused_ops import _pyg
from fused_ops._checks import INDICES, Refusal
from fused_ops._subclasses import SkipsInitSubclass, subclass_like
from fused_ops.graph import Graph, sharing
from fused_ops.pyg import attention, gin
from fused_ops.pyg.aggregation import stock_edges
from fused_ops.pyg.propagate import propagate
from fused_ops.pyg.report import record, record_call

Method = Callable[..., Tensor]


class _Propagate:
    """A descriptor that gives our `propagate` on an instance, and the stock one on the class.

    PyG and TorchScript look it up on the class.
    """

    def __get__(self, layer: "pyg.MessagePassing | None", kind: "type[Patched]") -> Method:
        if layer is None:
            return kind.stock_class.propagate
        stock = layer.stock_class.propagate  # the Dynamo of torch 2.11 cannot follow `kind`
        own = layer.__dict__.get("propagate") or functools.partial(stock, layer)
        return functools.partial(_propagate_if_patched, layer, own)

    def __set__(self, layer: pyg.MessagePassing, method: Method) -> None:
        layer.__dict__["propagate"] = method

    def __delete__(self, layer: pyg.MessagePassing) -> None:
        del layer.__dict__["propagate"]


def _propagate_if_patched(
    layer: nn.Module, stock: Method, /, edge_index: Tensor, *args: object, **kwargs: object
) -> Tensor:
    """Runs our `propagate`, or the stock one if a caller kept this method after `unpatch`."""
    if isinstance(layer, Patched):
        return propagate(layer, stock, edge_index, args, kwargs)
    return stock(edge_index, *args, **kwargs)


class Patched(_pyg.GeneratesForStockClass):
    """The base of every patched layer. `stock_class` is the class that it had before."""

    # TorchScript reads the annotations of the first base that has any, which must be the layer's.
    if TYPE_CHECKING:
        stock_class: ClassVar[type[pyg.MessagePassing]]
    propagate = _Propagate()


class _AnyLayer(Patched, SkipsInitSubclass):
    """The base of the classes that `patched_class` makes at run time."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        call = super().__call__  # type: ignore[misc]
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        record_call(self, "it does not pass messages")
        # Edges that the layer builds for itself are freed after the call. The next call can reuse
        # their sort, so that is kept for as long as the caller's edges are.
        token = sharing.origin.set(_find_edge_index((*args, *kwargs.values())))
        try:
            return call(*args, **kwargs)
        finally:
            sharing.origin.reset(token)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """Pickles by the stock class, since pickle cannot find one that is made at run time."""
        return new_patched, (self.stock_class,), *super().__reduce_ex__(2)[2:]


def _find_edge_index(values: tuple[object, ...]) -> Tensor | None:
    for value in values:
        is_index = isinstance(value, Tensor) and value.dtype in INDICES
        if is_index and value.ndim == 2 and value.layout is torch.strided:  # type: ignore[attr-defined]
            return value  # type: ignore[return-value]
    return None


def _as_stock_forward(forward: types.FunctionType) -> Method:
    """Returns a copy of `forward` that is named `_stock_forward`.

    TorchScript does not support `super()`, and registers a method under its function's own name.
    """
    copy = types.FunctionType(
        forward.__code__, forward.__globals__, "_stock_forward", forward.__defaults__
    )
    copy.__annotations__ = forward.__annotations__
    return copy


# For a caller that kept a bound `forward`, and calls it after `unpatch`.
_UNPATCHED = Refusal("it is not patched")


class GINConv(Patched, pyg.GINConv):
    stock_class = pyg.GINConv
    _stock_forward = _as_stock_forward(pyg.GINConv.forward)

    def forward(self, x: Tensor | OptPairTensor, edge_index: Adj, size: Size = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._stock_forward(x, edge_index, size)
        out = gin.run_gin(self, x, edge_index, size) if isinstance(self, Patched) else _UNPATCHED
        if isinstance(out, Tensor):
            return out
        record_call(self, out.reason)
        # This calls our `propagate`, which may still fuse the messages.
        return pyg.GINConv.forward(self, x, *stock_edges(edge_index, size))


class GINEConv(Patched, pyg.GINEConv):
    stock_class = pyg.GINEConv
    _stock_forward = _as_stock_forward(pyg.GINEConv.forward)

    def forward(
        self,
        x: Tensor | OptPairTensor,
        edge_index: Adj,
        edge_attr: OptTensor = None,
        size: Size = None,
    ) -> Tensor:
        if torch.jit.is_scripting():
            return self._stock_forward(x, edge_index, edge_attr, size)
        patched = isinstance(self, Patched)
        out = gin.run_gine(self, x, edge_index, edge_attr, size) if patched else _UNPATCHED
        if isinstance(out, Tensor):
            return out
        record_call(self, out.reason)
        edge_index, size = stock_edges(edge_index, size)
        return pyg.GINEConv.forward(self, x, edge_index, edge_attr, size)


def _attention_base(stock: type[pyg.MessagePassing], run: Callable[..., object]) -> type:
    """Returns a subclass whose `forward` tries `run`. To TorchScript it is still the stock one."""
    own = stock.forward

    def try_ours(
        layer: nn.Module, x: object, edges: object, *args: object, **kwargs: object
    ) -> object:
        out = run(layer, x, edges, *args, **kwargs) if isinstance(layer, Patched) else _UNPATCHED
        if not isinstance(out, Refusal):
            return out
        record(layer, "stock", out.reason)
        if isinstance(edges, (Graph, list)):
            edges, size = stock_edges(edges, kwargs.get("size"))  # type: ignore[arg-type]
            kwargs |= {"size": size} if stock is pyg.GATConv and len(args) < 2 else {}
        return stock.forward(layer, x, edges, *args, **kwargs)

    def forward(
        self: nn.Module, x: object, edge_index: object, *args: object, **kwargs: object
    ) -> object:
        return try_ours(self, x, edge_index, *args, **kwargs)

    # TorchScript compiles the source that `__wrapped__` leads to, with the globals of the wrapper.
    wrapper = types.FunctionType(forward.__code__, own.__globals__, closure=forward.__closure__)
    return type(stock.__name__, (stock,), {"forward": functools.update_wrapper(wrapper, own)})


_ATTENTION = {
    stock: _attention_base(stock, run)
    for stock, run in (
        (pyg.GATConv, attention.run_gat),
        (pyg.GATv2Conv, attention.run_gatv2),
        (pyg.TransformerConv, attention.run_transformer),
    )
}
# The patched class for each stock class. `patched_class` adds those that it makes.
_PATCHED_CLASSES: dict[type, type] = {pyg.GINConv: GINConv, pyg.GINEConv: GINEConv}


def patched_class(kind: type) -> type:
    """Returns the patched class for `kind`, or `kind` if it is patched already or is no layer."""
    if _is_wrapper(kind):
        return _rebased(kind, patched_class)
    if issubclass(kind, Patched) or not issubclass(kind, pyg.MessagePassing):
        return kind
    if kind not in _PATCHED_CLASSES:
        # An attention base comes just before PyG's class, where a subclass's `super()` finds it.
        ours = [base for stock, base in _ATTENTION.items() if issubclass(kind, stock)]
        bases = ours if kind in _ATTENTION else (kind, *ours)
        _PATCHED_CLASSES[kind] = subclass_like(kind, (_AnyLayer, *bases), {"stock_class": kind})
    return _PATCHED_CLASSES[kind]


def stock_class(kind: type) -> type:
    """Returns the class that a patched class replaced, and any other class as it is."""
    return _rebased(kind, stock_class) if _is_wrapper(kind) else vars(kind).get("stock_class", kind)


def new_patched(kind: type[pyg.MessagePassing]) -> object:
    """Returns an empty patched layer, for pickle to fill in."""
    return object.__new__(patched_class(kind))


def _is_wrapper(kind: type) -> bool:
    """Tells whether torch has put this class around a layer's own.

    `fully_shard` and parametrisations swap the class too, and need theirs to stay outermost.
    """
    made_by_torch = kind.__module__.startswith(("torch.", "abc"))
    return made_by_torch and issubclass(kind, pyg.MessagePassing)


def _rebased(kind: type, change: Callable[[type], type]) -> type:
    """Copies a wrapper class onto other bases, since other models may share the original."""
    bases = tuple(map(change, kind.__bases__))
    return kind if bases == kind.__bases__ else type(kind.__name__, bases, dict(vars(kind)))
