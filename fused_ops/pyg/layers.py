"""The classes that `patch` gives to layers: subclasses with no state, and the same name.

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

from fused_ops._checks import INDICES, Refusal
from fused_ops.graph import sharing
from fused_ops.pyg import gin
from fused_ops.pyg.plan import stock_edges
from fused_ops.pyg.propagate import propagate
from fused_ops.pyg.report import record_call

Method = Callable[..., Tensor]


class _Propagate:
    """Ours on an instance. On the class, where PyG and TorchScript look, it is the stock one."""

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
    layer: nn.Module, stock: Method, /, *args: Tensor, **kwargs: object
) -> Tensor:
    """A method of ours that was kept outlasts `unpatch`."""
    chosen = functools.partial(propagate, layer, stock) if isinstance(layer, Patched) else stock
    return chosen(*args, **kwargs)


class Patched:
    # TorchScript reads the annotations of the first base that has any, which must be the layer's.
    if TYPE_CHECKING:
        stock_class: ClassVar[type[pyg.MessagePassing]]
    propagate = _Propagate()

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """PyG generates `propagate` for each class; one for ours would ignore Explainer masks."""
        stock = object.__new__(self.stock_class)
        stock.__dict__ = self.__dict__
        stock._set_jittable_templates(raise_on_error)


class _AnyLayer(Patched):
    def __call__(self, *args: object, **kwargs: object) -> object:
        call = super().__call__  # type: ignore[misc]
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        record_call(self, "it does not pass messages")
        # Edges that the layer builds for itself die with the call; their sort is for the next.
        given = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        token = sharing.origin.set(next(filter(_is_edge_index, given), None))
        try:
            return call(*args, **kwargs)
        finally:
            sharing.origin.reset(token)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """This class is made at run time, so pickle could not find it by name."""
        return new_patched, (self.stock_class,), *super().__reduce_ex__(2)[2:]


def _is_edge_index(tensor: Tensor) -> bool:
    return tensor.dtype in INDICES and tensor.dim() == 2 and tensor.layout is torch.strided


def _renamed(forward: types.FunctionType) -> Method:
    """TorchScript knows no `super()`, and files a method under its function's own name."""
    copy = types.FunctionType(
        forward.__code__, forward.__globals__, "_stock_forward", forward.__defaults__
    )
    copy.__annotations__ = forward.__annotations__
    return copy


_UNPATCHED = Refusal("it is not patched")


class GINConv(Patched, pyg.GINConv):
    stock_class = pyg.GINConv
    _stock_forward = _renamed(pyg.GINConv.forward)

    def forward(self, x: Tensor | OptPairTensor, edge_index: Adj, size: Size = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._stock_forward(x, edge_index, size)
        planned = (
            gin.plan_gin(self, x, edge_index, size) if isinstance(self, Patched) else _UNPATCHED
        )
        if not isinstance(planned, Refusal):
            return gin.run(self, *planned)
        record_call(self, planned.reason)
        return pyg.GINConv.forward(self, x, *stock_edges(edge_index, size))


class GINEConv(Patched, pyg.GINEConv):
    stock_class = pyg.GINEConv
    _stock_forward = _renamed(pyg.GINEConv.forward)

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
        planned = gin.plan_gine(self, x, edge_index, edge_attr, size) if patched else _UNPATCHED
        if not isinstance(planned, Refusal):
            return gin.run(self, *planned)
        record_call(self, planned.reason)
        edge_index, size = stock_edges(edge_index, size)
        return pyg.GINEConv.forward(self, x, edge_index, edge_attr, size)


_ORIGIN = "__module__", "__firstlineno__", "__doc__"
# It grows with each class that is patched.
FUSED: dict[type, type] = {pyg.GINConv: GINConv, pyg.GINEConv: GINEConv}


def patched_class(kind: type) -> type:
    if _is_wrapper(kind):
        return _rebased(kind, patched_class)
    if issubclass(kind, Patched) or not issubclass(kind, pyg.MessagePassing):
        return kind
    if kind not in FUSED:
        # TorchScript finds a layer's overloads of `forward` in the source that these lead to.
        origin = {name: vars(kind)[name] for name in _ORIGIN if name in vars(kind)}
        namespace = {"stock_class": kind, "__qualname__": kind.__qualname__, **origin}
        FUSED[kind] = type(kind.__name__, (_AnyLayer, kind), namespace)
    return FUSED[kind]


def stock_class(kind: type) -> type:
    return _rebased(kind, stock_class) if _is_wrapper(kind) else vars(kind).get("stock_class", kind)


def new_patched(kind: type[pyg.MessagePassing]) -> object:
    return object.__new__(patched_class(kind))


def _is_wrapper(kind: type) -> bool:
    """`fully_shard` and parametrisations swap the class too, and need theirs to stay outermost."""
    made_by_torch = kind.__module__.startswith(("torch.", "abc"))
    return made_by_torch and issubclass(kind, pyg.MessagePassing)


def _rebased(kind: type, change: Callable[[type], type]) -> type:
    """A copy, since other models may share the class."""
    bases = tuple(map(change, kind.__bases__))
    return kind if bases == kind.__bases__ else type(kind.__name__, bases, dict(vars(kind)))
