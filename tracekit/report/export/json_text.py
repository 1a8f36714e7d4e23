"""The text of the JSON that tracekit prints and writes."""

from __future__ import annotations

import json

# Only a diff reads this key, so it comes last and takes one line.
_FOR_PROGRAMS = "baseline"


def to_json(document: object) -> str:
    """Returns indented JSON in printable ASCII, which is safe on a terminal of any encoding.

    Everything else is escaped: control characters, and the lone surrogates of a file name that is not UTF-8.
    """
    if not (isinstance(document, dict) and _FOR_PROGRAMS in document):
        return json.dumps(document, indent=2, ensure_ascii=True)
    others = to_json({key: value for key, value in document.items() if key != _FOR_PROGRAMS}).removesuffix("\n}")
    line = json.dumps(document[_FOR_PROGRAMS], separators=(",", ":"), ensure_ascii=True)
    return f'{others},\n  "{_FOR_PROGRAMS}": {line}\n}}'
