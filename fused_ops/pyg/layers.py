"""The classes that `patch` gives to PyG's layers.

Pickled models refer to them by module and name, so neither may change. They add no state, and
keep the names of PyG's classes for the sake of `repr`.
"""

import types
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, Size

from fused_ops._checks import Refusal
from fused_ops.graph.sharing import forget
from fused_ops.pyg import gin
from fused_ops.pyg.plan import stock_edges
from fused_ops.pyg.report import Row, record

__all__ = ["FUSED", "GINConv", "GINEConv", "describe", "forget"]


def _use_stock_templates(layer: Any, raise_on_error: bool = False) -> None:
    """PyG generates `propagate` for each class; one made for ours would ignore Explainer masks."""
    stock: Any = object.__new__(next(base for base in type(layer).__mro__ if base in FUSED))
    stock.__dict__ = layer.__dict__
    stock._set_jittable_templates(raise_on_error)


def _renamed(forward: Any) -> Any:
    """TorchScript knows no `super()`, and files a method under its function's own name."""
    copy = types.FunctionType(
        forward.__code__, forward.__globals__, "_stock_forward", forward.__defaults__
    )
    copy.__annotations__ = forward.__annotations__
    return copy


class GINConv(pyg.GINConv):
    _set_jittable_templates = _use_stock_templates
    _stock_forward = _renamed(pyg.GINConv.forward)

    def forward(self, x: Tensor | OptPairTensor, edge_index: Adj, size: Size = None) -> Tensor:
        if not torch.jit.is_scripting():
            planned = gin.plan_gin(self, x, edge_index, size)
            if not isinstance(planned, Refusal):
                return gin.run(self, *planned)
            record(self, "stock", planned.reason)
            edge_index, size = stock_edges(edge_index, size)
        return self._stock_forward(x, edge_index, size)


class GINEConv(pyg.GINEConv):
    _set_jittable_templates = _use_stock_templates
    _stock_forward = _renamed(pyg.GINEConv.forward)

    def forward(
        self,
        x: Tensor | OptPairTensor,
        edge_index: Adj,
        edge_attr: OptTensor = None,
        size: Size = None,
    ) -> Tensor:
        if not torch.jit.is_scripting():
            planned = gin.plan_gine(self, x, edge_index, edge_attr, size)
            if not isinstance(planned, Refusal):
                return gin.run(self, *planned)
            record(self, "stock", planned.reason)
            edge_index, size = stock_edges(edge_index, size)
        return self._stock_forward(x, edge_index, edge_attr, size)


FUSED = {pyg.GINConv: GINConv, pyg.GINEConv: GINEConv}


def describe(name: str, module: nn.Module, calls: list[tuple[str, str]]) -> list[Row]:
    """The rows of `explain` for a module, given the ways that its calls went."""
    kind = type(module)
    if calls:
        outcomes = list(dict.fromkeys(calls))
    elif kind in FUSED.values():
        outcomes = [("not called", "")]
    elif kind in FUSED:
        outcomes = [("stock", "it is not patched")]
    elif isinstance(module, tuple(FUSED)):
        outcomes = [("stock", "it is a subclass")]
    elif isinstance(module, pyg.MessagePassing):
        outcomes = [("stock", "it is not PyG's GINConv or GINEConv")]
    else:
        outcomes = []
    return [Row(name, kind.__name__, *outcome) for outcome in outcomes]
