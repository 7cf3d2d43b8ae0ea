"""A subclass of `Operator` states the rules of one operator, and `@register` hands them to torch.

An instance is one call, and its fields are the arguments of the schema that C++ defines.
"""

import importlib
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import ClassVar, Literal, NamedTuple, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from typing_extensions import Self

from fused_ops import _torch
from fused_ops._torch import Results, tracers
from fused_ops._torch.dispatcher import call_kernel, is_intercepted

# Gradients or tangents, by the name of their argument. Those of a `Tensor[]` are a list.
Derivatives = dict[str, Tensor]
# Of a DTensor: sharded along that dimension, a partial sum, or replicated.
Placement = int | Literal["partial"] | None


class Sharding(NamedTuple):
    """A way to run on DTensors with no communication. Arguments left out are replicated."""

    results: Sequence[Placement]
    arguments: Mapping[str, Placement]


class Operator:
    op: ClassVar[_torch.Overload]
    names: ClassVar[tuple[str, ...]]
    tensor_places: ClassVar[tuple[int, ...]]
    # A faster `values`, which Dynamo cannot trace.
    read_values: ClassVar["attrgetter[tuple[object, ...]]"]
    # Arguments that may be at hand in one run and not in the next. Checkpointing needs both runs
    # to save the same tensors, so these are held directly.
    caches: ClassVar[Collection[str]] = ()
    result_names: ClassVar[Sequence[str]] = ("out",)
    constant_results: ClassVar[Collection[str]] = ()  # which have no derivative
    results: Mapping[str, Tensor]  # in `backward` and `jvp`, those that `saved` named

    # Optional: `backward(wanted, *grads)` takes a gradient for each result. Of several results, one
    # that nothing used has None for its own.
    backward: ClassVar[Callable[..., Derivatives]]
    # Runs a call on plain tensors, of which one wants a gradient. `register` provides it.
    record: ClassVar[Callable[..., Results]]

    def allocate(self) -> Results | None:
        """Returns empty results for a tracer. The arguments are checked in C++, when it runs."""
        raise NotImplementedError

    def decompose(self) -> Results:
        """Computes the same by other operators, where `cannot_hold_our_operators`.

        It also gives the derivatives of an operator that has no `backward`.
        """
        return self.op(*self.values())

    def saved(self, wanted: set[str]) -> Collection[str]:
        """Names the arguments and results that `backward` reads. Other tensors are `Unsaved`."""
        return ()

    def jvp(self, tangents: Derivatives) -> Tensor | tuple[Tensor | None, ...] | None:
        raise NotImplementedError

    def batch(self, size: int, batched: Collection[str]) -> Results:
        """Runs under vmap, whose dimension is first in the `batched` arguments and the results."""
        if not size:
            raise ValueError(f"vmap over {', '.join(batched)} needs at least one sample")
        tree_map, batches = _torch.pytree.tree_map, {name: getattr(self, name) for name in batched}
        calls = (self.replace(**tree_map(itemgetter(i), batches)) for i in range(size))
        return tree_map(lambda *each: torch.stack(each), *(call.dispatch() for call in calls))

    def batch_as_leading(
        self, size: int, batched: Collection[str], trailing_dims: Mapping[str, int], *large: str
    ) -> Results:
        """Runs under vmap as one call, where those in `trailing_dims` take leading dimensions.

        The first of them has those that the others have or leave out. The `large` ones must not
        be half broadcast, which would copy them for each sample.
        """
        if not trailing_dims.keys() >= set(batched):
            return Operator.batch(self, size, batched)
        leading, changes = None, {}
        for name, trailing in trailing_dims.items():
            if (tensor := getattr(self, name)) is None:
                continue
            tensor = tensor if name in batched else tensor.unsqueeze(0)
            if leading is None:
                leading = (size, *tensor.shape[1:-trailing])
            elif name not in batched and tensor.dim() == trailing + 1 and len(leading) > 1:
                continue  # shared by every batch as it is, where expanding could mean a copy
            while tensor.dim() < len(leading) + trailing:
                tensor = tensor.unsqueeze(1)
            if name in large and len(leading) > 1 and tensor.shape[:-trailing] != leading:
                return Operator.batch(self, size, batched)
            changes[name] = tensor.expand(*leading, *tensor.shape[-trailing:])
        return self.replace(**changes).dispatch()

    def shardings(self) -> list[Sharding]:
        """Besides replicating everything. Here a tensor argument has only `ndim` and `shape`."""
        return []

    def by_feature(self, result: Placement, *names: str) -> list[Sharding]:
        """Returns the `shardings` in which those arguments are split along their last dimension."""
        given = [name for name in names if getattr(self, name) is not None]
        return [Sharding([result], {name: getattr(self, name).ndim - 1 for name in given})]

    def flops(self) -> int:
        """Counts the FLOPs of matrix products, which are all that FlopCounterMode counts."""
        return 0

    def values(self) -> Sequence[object]:
        return [getattr(self, name) for name in self.names]

    def replace(self, **changes: object) -> Self:
        return type(self)(**{name: getattr(self, name) for name in self.names} | changes)

    @classmethod
    def call(cls, *values: object) -> Results:
        """Runs the operator on the schema's arguments."""
        if not (is_dynamo_compiling() or is_intercepted()):
            requires_grad = False
            for place in cls.tensor_places:
                if (tensor := values[place]) is not None:
                    if type(tensor) is not Tensor and type(tensor) is not Parameter:
                        break  # a subclass, or a list
                    requires_grad = requires_grad or tensor.requires_grad
            else:
                if requires_grad and is_grad_enabled():
                    return cls.record(*values)
                return call_kernel(cls.op, values)
        if tracers.cannot_hold_our_operators():
            return cls(*values).decompose()
        if torch.compiler.is_compiling():
            return cls.op(*values)
        return cls.op(*apply_late_rules(cls, values))  # inference mode skips the Autograd kernel

    def dispatch(self) -> Results:
        return self.call(*(self.values() if is_dynamo_compiling() else self.read_values(self)))

    run = cast("Callable[[Operator], Tensor]", dispatch)  # for an operator with one result


OPERATORS: list[type[Operator]] = []
# By class name, for operators that are each other's derivatives and so cannot import each other.
BY_NAME: dict[str, type[Operator]] = {}


def apply_late_rules(kind: type[Operator], values: Sequence[object]) -> list[object]:
    """Registers the FLOP and DTensor rules, whose parts of torch are too slow to import ahead.

    Returns the arguments, with plain tensors replicated if they stand beside a DTensor.
    """
    if kind.flops is not Operator.flops:
        tracers.count_flops(kind.op, lambda *args, out_val: kind(*args).flops())
    if "torch.distributed.tensor" not in sys.modules:
        return list(values)
    sharding = importlib.import_module("fused_ops.ops.sharding")
    for each in OPERATORS:
        sharding.register(each.op, len(each.result_names), each)
    return sharding.replicate_the_rest(values)


def accumulator(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32
