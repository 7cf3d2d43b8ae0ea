"""What a pattern may ask about the calls before the one that it looks at."""

import collections
from collections.abc import Iterator

from fused_ops import _torch
from fused_ops.replay.trace import Call, Trace, Value, values_in


class Lookback:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.calls = trace, list[Call]()
        self._uses = collections.Counter(values_in(_torch.pytree.tree_leaves(trace.result)))
        self._uses.update(it for call in trace.calls for it in call.operands())
        self._writes = collections.defaultdict[int, list[int]](list)  # when, for each memory
        for at, call in enumerate(trace.calls):
            for value in call.writes:
                self._writes[value.memory].append(at)
        self._made: dict[Value, tuple[int, Call]] = {}
        self._now = 0

    def __iter__(self) -> Iterator[Call]:
        for at, call in enumerate(self.trace.calls):
            self._now = at
            yield call

    def keep(self, call: Call) -> None:
        self.calls.append(call)
        self._made.update(dict.fromkeys(call.results, (self._now, call)))

    def absorb(self, earlier: Call) -> None:
        self.calls = [it for it in self.calls if it is not earlier]

    def replace(self, earlier: Call, call: Call) -> None:
        self.calls = [call if it is earlier else it for it in self.calls]

    def maker(self, value: object, *names: str, alone: bool = True) -> Call | None:
        """The call that made `value`, if it could as well be made now, and for one user `alone`."""
        if not isinstance(value, Value) or value not in self._made:
            return None
        since, call = self._made[value]
        if (
            call.name not in names
            or value is not call.results[0]
            or call.modes != self.trace.calls[self._now].modes
            or (alone and self._uses[value] != 1)
        ):
            return None
        memories = {it.memory for it in (value, *call.operands())}
        is_stale = any(since < at < self._now for it in memories for at in self._writes[it])
        return None if is_stale else call

    def is_fresh_from(self, value: object, name: str) -> bool:
        """Whether such a call made it for its one user, who may have written it since."""
        if not isinstance(value, Value) or value not in self._made:
            return False
        return self._made[value][1].name == name and self._uses[value] == 1

    def stays(self, value: Value) -> bool:
        """Whether nothing writes it from now on."""
        return max(self._writes[value.memory], default=-1) < self._now
