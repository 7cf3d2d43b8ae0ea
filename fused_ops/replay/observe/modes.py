"""The torch function modes under which calls are observed. A mode acts on one thread alone."""

import inspect
import types
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from fused_ops._torch import dispatcher, tracers
from fused_ops.replay.trace import Function

Keywords = Mapping[str, object]


class Mode(tracers.CaptureMode):
    def __torch_function__(
        self,
        function: Function,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Keywords | None = None,
    ) -> object:
        return self.call(
            function, types, args, _with_omitted_arguments(function, args, kwargs or {})
        )

    def call(
        self, function: Function, kinds: Sequence[type], args: Sequence[object], kwargs: Keywords
    ) -> object:
        raise NotImplementedError


def _with_omitted_arguments(
    function: Function, args: Sequence[object], kwargs: Keywords
) -> Keywords:
    """Adds the arguments that torch forgets to hand to a mode, as `l1_loss` does its `weight`."""
    if not isinstance(function, types.FunctionType):
        return kwargs
    code, frame = function.__code__, inspect.currentframe()
    names = code.co_varnames[len(args) : code.co_argcount + code.co_kwonlyargcount]
    missing = [name for name in names if name not in kwargs]
    for _ in range(4):  # up through the mode and `handle_torch_function`
        if missing and frame is not None and frame.f_code is code:
            return {**kwargs, **{name: frame.f_locals[name] for name in missing}}
        frame = frame and frame.f_back
    return kwargs


class Repeatable(Mode):
    """Keeps atomics out of the sums that a replay leaves to our operators.

    The observed calls are part of the training run, so they too must give the same bits each time.
    """

    def __init__(self) -> None:
        super().__init__()
        self.work = 0  # the number of functions that have returned a tensor

    def call(
        self, function: Function, kinds: Sequence[type], args: Sequence[object], kwargs: Keywords
    ) -> object:
        is_candidate = function in _USE_ATOMICS and not kwargs and _are_plain(args)
        # A checkpoint would run the stock function the second time, and save other tensors.
        is_candidate = is_candidate and dispatcher.saved_tensors_hooks() is None
        is_on_a_gpu = is_candidate and cast("Tensor", args[0]).is_cuda
        in_order = sorted_form(function, args) if is_on_a_gpu else None
        result = function(*args, **kwargs) if in_order is None else in_order
        self.work += isinstance(result, Tensor)
        return result


_SCATTERS = Tensor.scatter_add_, Tensor.index_add_
_GATHERS = Tensor.index_select, torch.index_select
_USE_ATOMICS: set[Function] = {*_SCATTERS, *_GATHERS}


def _are_plain(args: Sequence[object]) -> bool:
    return all(type(each) in (Tensor, torch.nn.Parameter, int) for each in args)


def sorted_form(function: Function, args: Sequence[object]) -> Tensor | None:
    """Does a gather or a scatter of whole rows by indexing, whose sums sort on a GPU.

    Returns None for any other arguments, and so for all that the function would refuse.
    """
    match args:
        case [Tensor() as x, int(axis), Tensor() as index, *rest] if x.is_floating_point():
            if not x.dim() or axis not in (0, -x.dim()) or index.device != x.device:
                return None
        case _:
            return None
    if function is Tensor.scatter_add_:
        is_of_rows = index.dim() == x.dim() and index.shape[1:] == x.shape[1:] and index.numel()
        if not is_of_rows or any(index.stride()[1:]):
            return None
        index = index.as_strided(index.shape[:1], index.stride()[:1])
    if index.dim() != 1 or index.dtype is not torch.int64:
        return None
    rows = index.masked_fill(index < 0, len(x))  # indexing would count those from the end
    match rest:
        case [] if function in _GATHERS and x.requires_grad:
            return x[rows]
        case [Tensor() as source] if function in _SCATTERS and source.dtype is x.dtype:
            fits = source.shape == (len(rows), *x.shape[1:]) and source.device == x.device
            return x.index_put_((rows,), source, accumulate=True) if fits else None
    return None
