"""Makes a public function one node for `torch.fx.symbolic_trace`, and so for `to_hetero`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from fused_ops.graph import Graph

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# An argument of one of these types is no Proxy and holds none, so most calls skip the search.
_CONCRETE = {Tensor, Graph, torch.nn.Parameter, type(None), bool, int, float, str, torch.dtype}
_are_concrete = _CONCRETE.issuperset


def traceable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        given = (*args, *kwargs.values()) if kwargs else args
        if not (is_dynamo_compiling() or _are_concrete(map(type, given))):
            for proxy in map(_find_proxy, given):
                if proxy is not None:
                    node = proxy.tracer.create_proxy("call_function", call, args, kwargs)
                    return cast("Result", node)
        return function(*args, **kwargs)

    return call


def _find_proxy(value: object) -> Proxy | None:
    if isinstance(value, (tuple, list)):
        return next((item for item in value if isinstance(item, Proxy)), None)
    return value if isinstance(value, Proxy) else None
