"""Finds values that are equal because the same calls made them, and computes each once.

The three layers of a GCN, for example, each add self loops and normalise the same edges.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence

from fused_ops.replay.trace import Call, Selected, Trace, Value, map_leaves, substitute, values_in


class Numbering:
    """Gives two values one number if they hold the same now, after all the calls that it was told.

    A value is known by the call that made it, and by the writes to its memory since.
    """

    def __init__(self, pure: Collection[str]) -> None:
        self._pure = pure
        self._numbers: dict[Hashable, int] = {}
        self._origins: dict[Value, int] = {}
        self._writes: dict[int, int] = {}
        self._gradients: set[int] = set()  # memories that backward passes write unseen

    def number(self, value: Value) -> int:
        """Returns the number of what `value` holds now."""
        if value.memory in self._gradients:
            return self._intern(object())
        origin = self._origins.get(value, value)
        return self._intern((origin, value.shape, self._writes.get(value.memory)))

    def add(self, call: Call) -> None:
        """Follows the next call."""
        key = self._intern(self._describe(call) if call.name in self._pure else object())
        for place, value in enumerate(call.writes):
            self._writes[value.memory] = self._intern((key, place, self._writes.get(value.memory)))
        for place, value in enumerate(call.results):
            self._origins[value] = self._intern((key, place))
        if call.name in ("grad", "set_grad"):
            self._gradients.update(x.memory for x in values_in((call.results, call.args[1:])))

    def _describe(self, call: Call) -> Hashable:
        def describe(leaf: object) -> object:
            return f"#{self.number(leaf)}" if isinstance(leaf, Value) else repr(leaf)

        return call.function, repr(map_leaves(call.given(), describe)), call.modes

    def _intern(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def merge(calls: Sequence[Call], pure: Collection[str]) -> Iterator[Call]:
    """Makes each call read the first of equal values. That leaves the others' makers dead.

    Values with gradients stay apart, since a backward pass through one would free the other's.
    """
    last_write = {}
    for at, call in enumerate(calls):
        for value in call.operands() if call.name == "set_requires_grad" else call.writes:
            last_write[value.memory] = at
    for call in calls:
        last_write |= {value.memory: len(calls) for value in given_as_gradients(call)}
    numbering, first = Numbering(pure), dict[int, Value]()
    for at, call in enumerate(calls):
        settled = (
            value
            for value in call.operands()
            if last_write.get(value.memory, -1) < at and not value.requires_grad
        )
        equals = {value: first.setdefault(numbering.number(value), value) for value in settled}
        numbering.add(call)
        yield substitute(call, equals)


def given_as_gradients(call: Call) -> list[Value]:
    """Returns the operands that may become a tensor's `grad`, and then be written unseen."""
    is_given = call.name in ("set_grad", "backward", "autograd.grad")
    return [x for x in call.operands()[1:] if is_given and not x.requires_grad]


def selections(calls: Sequence[Call]) -> list[Value]:
    """Returns the first value of each selection. Its count may be needed without its entries."""
    first: dict[Selected, Value] = {}
    for value in (value for call in reversed(calls) for value in call.results):
        first |= {size: value for size in value.shape if isinstance(size, Selected)}
    return [*first.values()]


def without_dead(
    calls: Sequence[Call], trace: Trace, results: Sequence[Value], pure: Collection[str]
) -> list[Call]:
    """Drops the pure calls whose results nothing needs, and whose writes nothing reads."""
    read = {value.memory for value in (*results, *trace.state, *trace.inputs)}
    for call in calls:  # autograd holds gradients, and what a backward pass will need
        if call.name in ("grad", "set_grad") or any(x.requires_grad for x in call.results):
            read.update(value.memory for value in (*call.operands(), *call.results))
    needed, kept = {*results}, []
    for call in reversed(calls):
        is_felt = needed.intersection(call.results) or any(x.memory in read for x in call.writes)
        if is_felt or call.name not in pure:
            kept.append(call)
            needed.update(operands := call.operands())
            read.update(value.memory for value in operands)
    return kept[::-1]
