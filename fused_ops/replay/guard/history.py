"""Learns from recent calls which sizes vary, and so are to be padded."""

import collections
from collections.abc import Sequence

from fused_ops.replay.trace import Dim

Pattern = list[int | Dim]  # for each of `Arguments.sizes`, its fixed value or its dim
_RECENT, _REMEMBERED = 6, 64


class SizeHistory:
    """The sizes of the calls that had one key."""

    def __init__(self) -> None:
        self._recent = collections.deque[Sequence[int]](maxlen=_RECENT)
        self._missed = collections.deque[Sequence[int]](maxlen=_REMEMBERED)
        self._varying: set[int] = set()
        self.add = self._recent.append

    def pattern_for(self, sizes: Sequence[int]) -> Pattern | None:
        """Returns the pattern for a call that nothing could replay, if it is likely to come again.

        It is likely if an earlier such call had the same fixed sizes, so a first call gets None.
        A size that takes a second value only now and then, as the number of graphs does in an
        epoch's last batch, stays fixed: it gets a recording of its own when it comes back.
        """
        columns = list(zip(*self._recent, strict=True))
        # A size varies once it has had three values, or two in the first two calls.
        enough = min(len(self._recent), 3)
        self._varying.update(at for at, seen in enumerate(columns) if len({*seen}) >= enough > 1)
        fixed = [at for at in range(len(sizes)) if at not in self._varying]
        was_missed_before = any(all(old[at] == sizes[at] for at in fixed) for old in self._missed)
        self._missed.append(sizes)
        if not was_missed_before:
            return None
        dims: dict[tuple[int, ...], Dim] = {}  # sizes that have been equal throughout are one dim
        return [
            dims.setdefault(seen, Dim(len(dims))) if at in self._varying else sizes[at]
            for at, seen in enumerate(columns)
        ]
