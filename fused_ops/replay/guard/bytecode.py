"""Lists the names that each line of a function uses. Python reaches no object but by a name."""

import dataclasses
import dis
import functools
import re
import types
from collections import defaultdict

_GLOBAL = ["LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"]
_STORES = {f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in ("GLOBAL", "ATTR", "DEREF")}
_FIELDS = re.compile(r"\.(\w+)")  # of a format, such as "{0.kind}"
_PLAIN_LOADS = "LOAD_CONST", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF"
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_METHODS_BY_NAME = {"__getattr__", "__setattr__", "__delattr__"}
_EVERY_ATTRIBUTE = {
    *("vars", "dir", "attrgetter", "methodcaller"),
    *("__dict__", "__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__"),
}
# What follows `getattr` in `getattr(a.b, "name")` or `getattr(a.b, "name", default)`.
_VARIABLE = r"LOAD_(FAST|FAST_CHECK|FAST_BORROW|DEREF|GLOBAL) (LOAD_ATTR )*"
_LITERAL_NAME = re.compile(
    rf"{_VARIABLE}STRING ({_VARIABLE}|STRING |LOAD_CONST |LOAD_SMALL_INT )?(PRE)?CALL(_FUNCTION)? "
)


@dataclasses.dataclass
class Names:
    globals: set[str] = dataclasses.field(default_factory=set)
    # String constants count too, since `getattr` may be given them.
    attributes: set[str] = dataclasses.field(default_factory=set)
    # The attributes whose values it may use: as `self.name`, and in any other way.
    loaded_from_self: set[str] = dataclasses.field(default_factory=set)
    loaded: set[str] = dataclasses.field(default_factory=set)
    imports: set[str] = dataclasses.field(default_factory=set)
    cells: set[str] = dataclasses.field(default_factory=set)
    stored: set[str] = dataclasses.field(default_factory=set)  # of all those kinds
    is_reflective: bool = False  # it may use an attribute that it does not name
    reflects_on_self: bool = False  # but only one of `self`


@functools.lru_cache(maxsize=4096)
def names_by_line(code: types.CodeType, file: str) -> dict[int | None, Names]:
    """Returns the names of each line. `file` tells apart code objects that compare equal."""
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    found = defaultdict[int | None, Names](Names)
    for at, instruction in enumerate(instructions):
        names, value = found[lines.get(instruction.offset)], instruction.argval
        if instruction.opname in _STORES:
            names.stored.add(value)
        if instruction.opcode in dis.hasfree:
            names.cells.add(value)
        elif instruction.opcode in dis.hasconst:
            constants = value if isinstance(value, (tuple, frozenset)) else [value]
            strings = {each for each in constants if isinstance(each, str)}
            strings.update(*[_FIELDS.findall(each) for each in strings if "{" in each])
            names.attributes |= strings
            names.loaded |= strings
        elif instruction.opname == "MATCH_CLASS":  # `case Point(x, y)` names no attribute
            names.is_reflective |= value > 0
        elif instruction.opname == "IMPORT_NAME":
            names.imports.add(value)
        elif instruction.opcode in dis.hasname:
            (names.globals if instruction.opname in _GLOBAL else names.attributes).add(value)
            following = instructions[at + 1 : at + 17]
            if instruction.opname not in (*_GLOBAL, *_STORES) and not _tests_for_none(following):
                is_of_self = _loads_self(instructions[at - 1], instruction)
                (names.loaded_from_self if is_of_self else names.loaded).add(value)
            if value in ("setattr", "delattr"):
                names.stored.update(each.argval for each in following if type(each.argval) is str)
            is_computed = value in _BY_NAME and not _takes_a_literal_name(following)
            is_computed |= value in _METHODS_BY_NAME - {code.co_name}  # or it calls `super`'s
            if is_computed and value in ("getattr", "hasattr") and _takes_self(following):
                names.reflects_on_self = True
            else:
                names.is_reflective |= is_computed or value in _EVERY_ATTRIBUTE
    return dict(found)


def _loads_self(previous: dis.Instruction, instruction: dis.Instruction) -> bool:
    *_, last = (None, *previous.argval) if type(previous.argval) is tuple else [previous.argval]
    is_a_variable = "LOAD_FAST" in previous.opname or previous.opname == "LOAD_DEREF"
    return is_a_variable and last == "self" and not instruction.is_jump_target


def _takes_self(following: list[dis.Instruction]) -> bool:
    """Tells whether `self` itself is the first argument, and a string or a variable comes next."""
    first, second, *_ = *following, following[0]
    return _loads_self(first, second) and second.opname in _PLAIN_LOADS


def _tests_for_none(following: list[dis.Instruction]) -> bool:
    first, *rest = following
    is_none = first.opname == "LOAD_CONST" and first.argval is None
    return first.opname.endswith("_NONE") or (is_none and rest[0].opname == "IS_OP")


def _takes_a_literal_name(following: list[dis.Instruction]) -> bool:
    kinds = (
        "STRING" if each.opname == "LOAD_CONST" and isinstance(each.argval, str) else each.opname
        for each in following
    )
    return _LITERAL_NAME.match(" ".join(kinds) + " ") is not None
