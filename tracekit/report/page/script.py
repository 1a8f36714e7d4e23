"""The page's script: D3 and the modules under `assets/script`, joined, since a page of one file imports nothing."""

from __future__ import annotations

import re

from tracekit.report.html import asset

_D3 = "vendor/d3-7.9.2"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";\n', re.MULTILINE)


def bundled() -> str:
    """Returns D3 under its licence, and then each module after those that it imports.

    The modules then share one scope, so their top-level names must differ.
    """
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in sources:
            source = asset(f"script/{name}")
            for imported in _IMPORT.findall(source):
                add(imported)
            sources[name] = _IMPORT.sub("", source)

    add("main.js")
    licence = asset(f"{_D3}.LICENSE.txt")
    return "\n".join([f"/* D3\n\n{licence}\n*/", asset(f"{_D3}.min.js"), *sources.values()])
