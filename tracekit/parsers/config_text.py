"""Edits the text of a JSON or HJSON config, so that its comments, its layout and its spelling of numbers stay."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from hjson.decoder import HjsonDecoder, getNext, scanKeyName

_INDENT = "  "
_LINE_END = re.compile(r"\r\n?|\n")
_Keys = tuple[str, ...]


class _Member(NamedTuple):
    """The offsets in the text of one key, of its value, and of the comma after that."""

    start: int
    value_start: int
    value_end: int
    comma: int | None


@dataclass
class _Block:
    """The offsets in the text of one object and its members. HJSON's outermost object may have no braces."""

    members: dict[str, _Member]
    inside: int  # This is just after the opening brace.
    end: int  # This is at the closing brace.


def with_changes(text: str, before: dict[str, Any], after: dict[str, Any]) -> str:
    """Returns `text`, which reads as `before`, edited to read as `after`."""
    line_end = _LINE_END.search(text)
    edited = _changed(_LINE_END.sub("\n", text), (), before, after)
    return edited.replace("\n", line_end[0]) if line_end else edited


def _changed(text: str, keys: _Keys, before: dict[str, Any], after: dict[str, Any]) -> str:
    """Returns the text with the object under `keys` edited from `before` to `after`."""
    # The offsets are found anew for each edit, since the one before has moved them.
    for key, value in after.items():
        if key not in before:
            text = _inserted(text, _block_at(text, keys), key, value)
        elif isinstance(value, dict) and isinstance(before[key], dict):
            text = _changed(text, (*keys, key), before[key], value)
        elif json.dumps(value) != json.dumps(before[key]):  # Python takes true for 1.
            member = _block_at(text, keys).members[key]
            written = _as_json(value, _indent_at(text, member.start))
            text = text[: member.value_start] + written + text[member.value_end :]
    for key in before:
        if key not in after:
            text = _removed(text, _block_at(text, keys), key)
    return text


def _block_at(text: str, keys: _Keys) -> _Block:
    """Finds the object that lies under these nested keys."""
    block = _block_from(text, 0)
    for key in keys:
        block = _block_from(text, block.members[key].value_start)
    return block


def _block_from(text: str, start: int) -> _Block:
    """Finds the members of the object that begins at `start`."""
    character, position = getNext(text, start)
    inside = position + 1 if character == "{" else position
    members, read_value = {}, HjsonDecoder().scan_once
    character, position = getNext(text, inside)
    while character not in ("}", ""):
        key, after_key = scanKeyName(text, position)
        _, colon = getNext(text, after_key)
        _, value_start = getNext(text, colon + 1)
        value_end = len(text[: read_value(text, value_start)[1]].rstrip())
        character, following = getNext(text, value_end)
        members[key] = _Member(position, value_start, value_end, following if character == "," else None)
        character, position = getNext(text, following + (character == ","))
    return _Block(members, inside, position)


def _inserted(text: str, block: _Block, key: str, value: object) -> str:
    """Adds a member after the last, and after any comment on that one's line."""
    if not block.members:
        return f"{text[: block.inside]}{json.dumps(key)}: {json.dumps(value)}{text[block.inside :]}"
    last = list(block.members.values())[-1]
    place, indent = len(text[: block.end].rstrip()), _indent_at(text, last.start)
    if "\n" not in text[block.inside : block.end]:
        member = f" {json.dumps(key)}: {json.dumps(value)}"
    else:
        member = f"\n{indent}{json.dumps(key)}: {_as_json(value, indent)}"
    # In HJSON a line's end separates members too, and a comma would become part of a string without quotes.
    needs_comma = last.comma is None and not _is_unquoted_string(text, last)
    comma = "," if needs_comma else ""
    return text[: last.value_end] + comma + text[last.value_end : place] + member + text[place:]


def _removed(text: str, block: _Block, key: str) -> str:
    """Takes a member out, with its line if nothing else is on that. Comments around it stay."""
    member, members = block.members[key], list(block.members.values())
    comma = member.comma
    if comma is None and len(members) > 1 and member is members[-1]:
        comma = members[-2].comma
    start, end = member.start, member.value_end
    if comma is not None:
        text = text[:comma] + text[comma + 1 :]
        if comma < start:
            start, end = start - 1, end - 1
    above, below = text[:start], text[end:].lstrip(" \t")
    if below.startswith("\n") and re.search(r"(^|\n)[ \t]*\Z", above):
        return above.rstrip(" \t") + below[1:]
    return above + below


def _is_unquoted_string(text: str, member: _Member) -> bool:
    value, _ = HjsonDecoder().scan_once(text, member.value_start)
    return isinstance(value, str) and text[member.value_start] not in "\"'"


def _indent_at(text: str, position: int) -> str:
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return line[: len(line) - len(line.lstrip())]


def _as_json(value: object, indent: str) -> str:
    return json.dumps(value, indent=_INDENT).replace("\n", "\n" + indent)
