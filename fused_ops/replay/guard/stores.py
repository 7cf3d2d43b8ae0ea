"""Finds the attributes that a call overwrites without reading, as `self.scores = scores` does.

A replay can make such a store itself, so it is no graph break.
"""

import collections
import types

from fused_ops.replay.guard.bytecode import Names


class Stores:
    def __init__(self) -> None:
        self._stored: set[str] = set()  # by code that is not trusted
        self._loaded: set[str] = set()  # from an object that is not known
        self._seen = collections.defaultdict[str, list[object]](list)  # in `self.name`

    def add_line(self, names: Names, frame: types.FrameType, is_trusted: bool) -> None:
        """Notes a line that is about to run."""
        self._loaded |= names.loaded
        if not is_trusted:
            self._stored |= names.stored
        if names.loaded_from_self:
            owner = frame.f_locals.get("self")
            attributes = vars(owner) if type(owner).__dictoffset__ else {}
            for name in names.loaded_from_self:
                if name in attributes and name not in names.stored:
                    self._seen[name].append(attributes[name])
                else:
                    self._loaded.add(name)

    def add_loads(self, names: set[str]) -> None:
        self._loaded |= names

    def is_overwritten(self, name: str, old: object) -> bool:
        """Tells whether the call can have learnt no more of `old` than whether it is None."""
        is_read = name in self._loaded or any(seen is old for seen in self._seen.get(name, ()))
        return name in self._stored and not is_read
