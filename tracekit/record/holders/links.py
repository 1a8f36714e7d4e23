"""Writes each reference as Python source, such as `.weight` or `[3]`, without calling any method of the object."""

from __future__ import annotations

import gc
import re
from collections import deque
from collections.abc import Collection, Iterator
from enum import Enum, auto
from functools import cache, lru_cache
from types import (
    AsyncGeneratorType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
)
from typing import Any, NamedTuple

from tracekit.privacy import masked
from tracekit.record.holders.frames import unwound_frames
from tracekit.record.holders.heap import Heap

ANY_ITEM = "[*]"
CACHED_FUNCTION = type(lru_cache(len))
# A key is stored only if it looks like a name. Any other string may be the user's data.
_SHORT_NAME = re.compile(r"[\w.-]{1,40}", re.ASCII)
_LONGEST_IDENTIFIER = 100
# A tuple or a dictionary with up to so many items that lead to tensors is a record, and each item is a holder.
_FIELDS_OF_A_RECORD = 4
_SUSPENDED_FRAMES = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
_MRO, _CLASS_DICT, _CLASS_NAME, _CLASS_FLAGS = (
    vars(type)[name].__get__ for name in ("__mro__", "__dict__", "__name__", "__flags__")
)
_IS_BUILT_IN = 1 << 8  # This is Py_TPFLAGS_IMMUTABLETYPE, which only a class written in C has.


class Via(Enum):
    """The way in which one object refers to another."""

    ATTRIBUTE = auto()
    FIELD = auto()  # A named item of a small record.
    ITEM = auto()  # One of any number of items.
    SUBMODULE = auto()
    PARAMETER = auto()
    BUFFER = auto()
    GRADIENT = auto()
    GRAPH = auto()
    CLOSURE = auto()
    TRACEBACK = auto()
    HIDDEN = auto()  # C code keeps it, under no name.


_MODULE_DICTS = {"_modules": Via.SUBMODULE, "_parameters": Via.PARAMETER, "_buffers": Via.BUFFER}


class Link(NamedTuple):
    """One step of a path."""

    via: Via
    text: str  # Such as ".weight" or "[3]".


DICT_KEY = Link(Via.ITEM, f".keys(){ANY_ITEM}")
VIEW_BASE = Link(Via.HIDDEN, "._base")
Reference = tuple[Link, object]  # A link, and the object that it leads to.


def class_name(thing: object) -> str:
    return str(_CLASS_NAME(type(thing)))


def instance_dict(thing: object) -> dict[Any, Any]:
    """Returns an object's or a class's own `__dict__`, whatever its class overrides."""
    if issubclass(type(thing), type):
        namespace: dict[str, Any] = gc.get_referents(_CLASS_DICT(thing))[0]
        return namespace
    for base in _MRO(type(thing)):
        descriptor = _CLASS_DICT(base).get("__dict__")
        if type(descriptor) is GetSetDescriptorType or type(descriptor) is MemberDescriptorType:
            found = descriptor.__get__(thing)
            return found if issubclass(type(found), dict) else {}
    return {}


def attributes_of(thing: object) -> dict[str, Any]:
    """Returns what an object stores in its slots and its `__dict__`. Properties and `__getattr__` are not asked."""
    found = {name: value for name, value in list(dict.items(instance_dict(thing))) if type(name) is str}
    for base in () if issubclass(type(thing), type) else _MRO(type(thing)):
        for name, slot in _slots_of(base):
            try:
                found.setdefault(name, slot.__get__(thing))
            except (AttributeError, TypeError):  # The slot is empty, or was borrowed from another class.
                continue
    return found


def _slots_of(kind: type) -> list[tuple[str, Any]]:
    """Returns a class's slots. A built-in class's are cached, since a tensor's has a thousand attributes to search."""
    if _CLASS_FLAGS(kind) & _IS_BUILT_IN:
        return _remembered_slots(kind)
    return _search_for_slots(kind) if "__slots__" in _CLASS_DICT(kind) else []


def _search_for_slots(kind: type) -> list[tuple[str, Any]]:
    return [(name, slot) for name, slot in list(_CLASS_DICT(kind).items()) if type(slot) is MemberDescriptorType]


# A class of the user's is never remembered, since that would hash it and keep it alive.
_remembered_slots = cache(_search_for_slots)


def members_of(thing: object) -> dict[str, Any]:
    """Returns an object's attributes, with a module's weights, buffers and submodules among them."""
    found = attributes_of(thing)
    for module_dict in _MODULE_DICTS:
        if issubclass(type(found.get(module_dict)), dict):
            found.update(item for item in list(dict.items(found[module_dict])) if type(item[0]) is str)
    return found


def links_of(thing: Any, heap: Heap, leads_on: Collection[int], native: list[Reference]) -> list[Reference]:
    """Returns an object's references to those in `leads_on`. `native` has the ones that torch keeps in C++."""
    kind = type(thing)
    # These only stand between an object and what it holds, and get no place in a path.
    passed_over = {id(kind), id(instance_dict(thing))}
    is_short = heap.is_short(thing)
    links = [*native, *(_items(thing, leads_on) if is_short else ()), *_captured_variables(thing, heap, passed_over)]
    for name, value in attributes_of(thing).items():
        if name in _MODULE_DICTS and issubclass(type(value), dict):
            passed_over.add(id(value))
            links += [(Link(_MODULE_DICTS[name], _member(key)), one) for key, one in list(dict.items(value))]
        elif id(value) in leads_on and id(value) not in passed_over:
            links.append((Link(Via.ATTRIBUTE, _member(name)), value))
    passed_over.update(id(child) for _, child in links)
    unnamed = Link(Via.HIDDEN, "") if is_short and kind is not CACHED_FUNCTION else Link(Via.ITEM, ANY_ITEM)
    rest = gc.get_referents(thing) if is_short else heap.long_containers.get(id(thing), [])
    links += [(unnamed, child) for child in rest if id(child) in leads_on and id(child) not in passed_over]
    return [(link, child) for link, child in links if id(child) in leads_on]


def is_name(text: object) -> bool:
    """Tells whether a variable's or an attribute's name may be stored. `setattr` takes any string for one."""
    if type(text) is str and text.isidentifier():
        return len(text) <= _LONGEST_IDENTIFIER and masked(text) == text
    return _is_short_key(text)


def _is_short_key(key: object) -> bool:
    return type(key) is str and bool(_SHORT_NAME.fullmatch(key)) and masked(key) == key


def _member(name: Any) -> str:
    if not is_name(name):
        return ANY_ITEM
    return f"[{name}]" if name.isdecimal() else f".{name}"


def _items(thing: Any, leads_on: Collection[int]) -> Iterator[Reference]:
    kind = type(thing)
    if issubclass(kind, dict):
        pairs = list(dict.items(thing))
        yield from ((DICT_KEY, key) for key, _ in pairs if id(key) in leads_on)
        entries = [(key, value) for key, value in pairs if id(value) in leads_on]
        for key, value in entries:
            if _is_short_key(key):
                yield Link(Via.FIELD if len(entries) <= _FIELDS_OF_A_RECORD else Via.ITEM, f"[{key!r}]"), value
            else:
                yield Link(Via.ITEM, ANY_ITEM), value
        return
    base: Any = next((base for base in (list, tuple, deque, set, frozenset) if issubclass(kind, base)), None)
    entries = [entry for entry in enumerate(list(base.__iter__(thing)) if base else ()) if id(entry[1]) in leads_on]
    via = Via.FIELD if base is tuple and len(entries) <= _FIELDS_OF_A_RECORD else Via.ITEM
    for index, value in entries:
        yield Link(via, ANY_ITEM if base in (set, frozenset) else f"[{index}]"), value


def _captured_variables(thing: Any, heap: Heap, passed_over: set[int]) -> Iterator[Reference]:
    """Yields the variables that a function, a paused generator, a frame or an error's traceback keeps."""
    kind = type(thing)
    if kind is FunctionType:
        passed_over.add(id(thing.__closure__))
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            yield from ((Link(Via.CLOSURE, f".__closure__[{name!r}]"), value) for value in gc.get_referents(cell))
        yield Link(Via.CLOSURE, ".__defaults__"), thing.__defaults__
        yield Link(Via.CLOSURE, ".__kwdefaults__"), thing.__kwdefaults__
    elif issubclass(kind, BaseException):
        for frame, _ in unwound_frames(thing):
            yield from _variables(Via.TRACEBACK, ".__traceback__", heap.variables_in(frame))
        for name in ("__cause__", "__context__"):
            yield Link(Via.TRACEBACK, f".{name}"), vars(BaseException)[name].__get__(thing)
        yield Link(Via.ATTRIBUTE, ".args"), vars(BaseException)["args"].__get__(thing)
    elif kind is FrameType:
        yield from _variables(Via.TRACEBACK, "", heap.variables_in(thing))
    elif type(kind) is type and kind in _SUSPENDED_FRAMES and (frame := getattr(thing, _SUSPENDED_FRAMES[kind])):
        yield from _variables(Via.CLOSURE, f".{_SUSPENDED_FRAMES[kind]}", heap.variables_in(frame))


def _variables(via: Via, prefix: str, variables: dict[str, object]) -> Iterator[Reference]:
    for name, value in variables.items():
        if is_name(name):
            yield Link(via, f"{prefix}.f_locals[{name!r}]"), value
