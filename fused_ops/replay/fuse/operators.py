"""Calls of our own operators in a program."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from fused_ops.ops.lookup import Lookup
from fused_ops.ops.operator import OPERATORS, Operator
from fused_ops.replay.observe.names import name_of
from fused_ops.replay.trace import Call

_KINDS = {name_of(kind.op): kind for kind in OPERATORS}


def fields(call: Call) -> dict[str, object]:
    """Returns the arguments by name. Those that were left at their defaults are absent."""
    return dict(zip(_KINDS[call.name].names, call.args, strict=False), **call.kwargs)


def calling(call: Call, kind: type[Operator], given: Mapping[str, object]) -> Call:
    """Returns a call of the operator `kind`, with the results of `call`."""
    return call._replace(name=name_of(kind.op), function=kind.op, args=(), kwargs=given)


def with_fields(call: Call, **changes: object) -> Call:
    """Returns a call of an operator with some of its arguments changed."""
    return calling(call, _KINDS[call.name], fields(call) | changes)


def lookup_columns(codes: Tensor, first: int, tables: Sequence[Tensor]) -> Tensor:
    """Sums the rows of `tables` that the columns of `codes` name, from column `first` on."""
    columns = codes.unsqueeze(1) if codes.dim() == 1 else codes.narrow(1, first, len(tables))
    return Lookup(columns, list(tables)).run()
