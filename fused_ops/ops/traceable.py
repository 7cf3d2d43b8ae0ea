"""Makes a public function one node for `torch.fx.symbolic_trace`, and so for `to_hetero`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.fx import Proxy

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_SURELY_REAL = frozenset(
    (Tensor, torch.nn.Parameter, type(None), bool, int, float, str, torch.dtype)
)


def traceable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not torch.compiler.is_compiling():
            for value in (*args, *kwargs.values()):
                if type(value) not in _SURELY_REAL and (proxy := _find_proxy(value)) is not None:
                    node = proxy.tracer.create_proxy("call_function", call, args, kwargs)
                    return cast("Result", node)
        return function(*args, **kwargs)

    return call


def _find_proxy(value: object) -> Proxy | None:
    if isinstance(value, (tuple, list)):
        return next((it for it in value if isinstance(it, Proxy)), None)
    return value if isinstance(value, Proxy) else None
