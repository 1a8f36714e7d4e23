"""The text of the JSON that tracekit prints and writes."""

from __future__ import annotations

import json


def to_json(document: object) -> str:
    """Returns indented JSON in printable ASCII, which is safe on a terminal of any encoding.

    Everything else is escaped: control characters, and the lone surrogates of a file name that is not UTF-8.
    """
    return json.dumps(document, indent=2, ensure_ascii=True)
