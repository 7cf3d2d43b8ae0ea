"""An `x_j` that notes what a `message` does to it, for as long as that is something we compute.

Any other use makes each of its values the real tensor, in place, and so does outliving the call.
"""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops import _torch
from fused_ops._checks import check_floats
from fused_ops._torch import dispatcher
from fused_ops.ops import message as messages
from fused_ops.ops.message import PLAIN, Message

Function = Callable[..., object]
_SPELLINGS: dict[Function, Function] = {
    **dict.fromkeys(
        (torch.mul, torch.multiply, Tensor.mul, Tensor.multiply, Tensor.mul_), torch.mul
    ),
    **dict.fromkeys((torch.add, Tensor.add, Tensor.add_), torch.add),
    **dict.fromkeys(
        (torch.relu, torch.relu_, functional.relu, Tensor.relu, Tensor.relu_), torch.relu
    ),
}
_NAMES: dict[Function, messages.Function] = {torch.mul: "mul", torch.add: "add", torch.relu: "relu"}
_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "requires_grad"
_QUERIES = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point} | {
    getattr(Tensor, name).__get__ for name in _PROPERTIES
}


class Step:
    """One value: `function(parent, operand)`, which as a whole is `message`."""

    dtype: torch.dtype
    real: Tensor | None = None
    lazy: "weakref.ref[Lazy] | None" = None
    link: "weakref.ref[dispatcher.Context] | None" = None  # its node in autograd's graph

    def __init__(
        self, function: Function, parent: "Step | Tensor", operand: Tensor | None, message: Message
    ) -> None:
        self.function, self.parent, self.message = function, parent, message
        self.operands = () if operand is None else (operand,)

    def compute(self, reuse: bool) -> Tensor:
        parent = self.parent
        if isinstance(parent, Step):
            parent = parent.real if reuse and parent.real is not None else parent.compute(False)
        return self.function(parent, *self.operands)  # type: ignore[return-value]

    def is_held(self) -> bool:
        """Tells whether anything still refers to its lazy value, or to that value's gradient."""
        return any(held is not None and held() is not None for held in (self.lazy, self.link))

    def save_for_link(self) -> None:
        """Gives a link that is in use copies of its inputs, which no later write can reach."""
        link, self.link = self.link and self.link(), None
        if link is not None:
            parent = self.parent.real if isinstance(self.parent, Step) else self.parent
            assert parent is not None
            vars(link)["inputs"] = [tensor.clone() for tensor in (parent, *self.operands)]


class Tape:
    """The values of one call of `message`, from `x.index_select(-2, index)` on.

    With `has_heads`, x is [N, H, C] and is gathered along its first dimension.
    """

    def __init__(self, x: Tensor, index: Tensor, has_heads: bool = False) -> None:
        self.x, self.index, self.has_heads, self.is_real = x, index, has_heads, False
        # That of the messages, and of their weights.
        if has_heads:
            self._shape = (index.shape[0], *x.shape[1:])
        else:
            self._shape = (*x.shape[:-2], index.shape[0], x.shape[-1])
        self._weights = self._shape[:2] if has_heads else self._shape[-2:-1]
        self._steps: list[Step] = []
        self._grad_mode, self._versions = torch.is_grad_enabled(), [(x, _torch.version(x))]
        self._saving_hooks = dispatcher.saved_tensors_hooks()

    def play(self, message: Callable[[Tensor], Tensor]) -> Step | Tensor:
        """Returns the step that `message` returns, if nothing but that ever needed a real value."""
        gather = Step(_gather_heads if self.has_heads else _gather, self.x, self.index, PLAIN)
        out = message(self._wrap(gather, self.x, self.x.dtype))
        result = out.step if isinstance(out, Lazy) and out.tape is self else out
        del out
        if self.is_real or any(step.is_held() for step in self._steps):
            self.realise()
            return result.real if isinstance(result, Step) and result.real is not None else result
        self._check_versions()
        return result

    def extend(self, lazy: "Lazy", function: Function, operand: object) -> "Lazy | None":
        """Returns `function(lazy, operand)` as a lazy value, if that is still a message."""
        if self.is_real or torch.is_grad_enabled() != self._grad_mode:
            return None
        tensor = operand if function is not torch.relu and self._is_usable(operand) else None
        name = _NAMES[function]
        message = messages.extend(lazy.step.message, name, tensor, self._is_weight, self._is_attr)
        if message is None:
            return None
        dtype = lazy.step.dtype
        if tensor is not None:
            self._versions.append((tensor, _torch.version(tensor)))
            dtype = torch.promote_types(dtype, tensor.dtype)
        if message.weight is not None:
            message = Message(message.weight.reshape(self._weights), *message[1:])
        return self._wrap(Step(function, lazy.step, tensor, message), lazy, dtype)

    def _is_usable(self, operand: object) -> TypeGuard[Tensor]:
        return (
            isinstance(operand, Tensor)
            and _torch.is_ordinary(operand)
            and not check_floats("", operand, self.x.device)
            and not (self._grad_mode and operand.is_inference())
        )

    def _is_weight(self, operand: Tensor) -> bool:
        given, shape = operand.shape, self._shape
        if self.has_heads:
            return given == (*self._weights, 1)
        return given[-2:] == (shape[-2], 1) and given[:-2].numel() == 1 and len(given) <= len(shape)

    def _is_attr(self, operand: Tensor) -> bool:
        given = operand.shape
        return given == self._shape or (given == self._shape[-2:] and not self.has_heads)

    def realise(self) -> None:
        if not self.is_real:
            self._check_versions()
        self.is_real = True
        with torch.set_grad_enabled(self._grad_mode), self._saving_as_at_first():
            for step in self._steps:
                _realise(step)
            # Only now have the links died that nothing but a lazy value held.
            for step in self._steps:
                step.save_for_link()

    def _wrap(self, step: Step, parent: Tensor, dtype: torch.dtype) -> "Lazy":
        def make() -> Lazy:
            return _torch.tensor_without_data(Lazy, self._shape, dtype, self.x.device)

        linked = dispatcher.records_gradient((parent, *step.operands))
        lazy: Lazy = _Link.apply(make, step, parent, *step.operands) if linked else make()  # type: ignore[assignment]
        lazy.tape, lazy.step, step.lazy = self, step, weakref.ref(lazy)
        step.dtype = dtype
        self._steps.append(step)
        return lazy

    def _saving_as_at_first(self) -> contextlib.AbstractContextManager[object]:
        """Saves tensors under the hooks that held when `message` began.

        A checkpoint inside `message` must not count what the steps before it save.
        """
        if dispatcher.saved_tensors_hooks() == self._saving_hooks:
            return contextlib.nullcontext()
        hooks = self._saving_hooks or (Tensor.detach, lambda tensor: tensor)
        return torch.autograd.graph.saved_tensors_hooks(*hooks)

    def _check_versions(self) -> None:
        if any(_torch.version(tensor) != version for tensor, version in self._versions):
            raise RuntimeError(
                "message wrote in place to a tensor that it had already combined with x_j, which "
                "a patched layer reads only afterwards; write to a copy, or unpatch the layer"
            )


def _gather(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(-2, index)


def _gather_heads(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(0, index)


def _realise(step: Step) -> None:
    is_new = step.real is None
    real = step.real = step.compute(reuse=True) if step.real is None else step.real
    if step.lazy is not None and (lazy := step.lazy()) is not None:
        step.lazy = None
        # Later steps must build on the very tensor that the user may hold.
        if not _become(lazy, real if is_new else real.view_as(real)):
            step.lazy = weakref.ref(lazy)
        elif is_new:
            step.real = lazy


class _Link(dispatcher.Function):
    """Ties a lazy value into autograd's graph, for a custom Function that takes it unannounced."""

    @staticmethod
    def forward(
        ctx: dispatcher.Context, make: Callable[[], Tensor], step: Step, *_: Tensor
    ) -> Tensor:
        vars(ctx)["function"], step.link = step.function, weakref.ref(ctx)
        return make()

    @staticmethod
    def backward(ctx: dispatcher.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        function, (parent, *operands) = vars(ctx)["function"], vars(ctx)["inputs"]
        if function in (_gather, _gather_heads):
            axis = -2 if function is _gather else 0
            return None, None, torch.zeros_like(parent).index_add(axis, operands[0], grad), None
        if function is torch.relu:
            return None, None, grad.masked_fill(parent <= 0, 0)
        # Autograd sums each gradient to its input's shape, and casts it.
        if function is torch.mul:
            return None, None, grad * operands[0], grad * parent
        return None, None, grad, grad


class Lazy(Tensor):
    tape: Tape
    step: Step

    @classmethod
    def __torch_function__(
        cls,
        function: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if function in _QUERIES:
            with _torch.plain_functions():
                return function(*args, **kwargs)
        if function in _SPELLINGS and args and kwargs.keys() <= {"inplace"}:
            in_place = function.__name__.endswith("_") or kwargs.get("inplace")
            lazy, operand = args[0], args[1] if len(args) > 1 else None
            if not isinstance(lazy, Lazy) and not in_place:
                lazy, operand = operand, lazy
            if isinstance(lazy, Lazy) and len(args) <= 2:
                result = lazy.tape.extend(lazy, _SPELLINGS[function], operand)
                if result is not None and not in_place:
                    return result
                if result is not None and result.dtype == lazy.dtype and _overwrite(lazy, result):
                    return lazy
        return _call_with_real(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Function, types: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """Passes a call on to the real tensors.

        C++ callers arrive here, below autograd, so they must not decide what is recorded.
        """
        with dispatcher.above_autograd():
            _torch.pytree.tree_map_only(Lazy, lambda lazy: lazy.tape.realise(), (args, kwargs))
        return _call_with_real(function, args, kwargs)


def _call_with_real(
    function: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    def real(lazy: Tensor) -> Tensor | None:
        if isinstance(lazy, Lazy):
            lazy.tape.realise()
        return lazy.step.real if isinstance(lazy, Lazy) else lazy

    args, kwargs = _torch.pytree.tree_map_only(Lazy, real, (args, kwargs))
    return function(*args, **kwargs)


def _overwrite(lazy: Lazy, result: Lazy) -> bool:
    """Gives `lazy` the value of `result`, as an operation in place must."""
    lazy.step.lazy = result.step.lazy = None
    swapped = _become(lazy, result)
    lazy.step.lazy = weakref.ref(lazy)
    return swapped


def _become(lazy: Tensor, other: Tensor) -> bool:
    """Turns the lazy tensor into the real one, in place.

    That is not possible while C++ code holds it; it then goes on passing each use to the real one.
    """
    with contextlib.suppress(RuntimeError), _torch.plain_functions():
        torch.utils.swap_tensors(lazy, other)
        return True
    return False
