"""Two devices' bytes by allocation site. A line that moved, or another install path, is no change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracekit.footprint import SiteBytes


class SiteChange(NamedTuple):
    category: str
    site: str
    before: int
    after: int

    @property
    def delta(self) -> int:
        return self.after - self.before


def compare_sites(before: Sequence[SiteBytes], after: Sequence[SiteBytes]) -> list[SiteChange]:
    """The sites whose bytes differ, largest change first."""
    functions: defaultdict[tuple[str, str, str], tuple[list[SiteBytes], list[SiteBytes]]] = defaultdict(
        lambda: ([], [])
    )
    for side, sites in enumerate((before, after)):
        for site in sorted(sites, key=lambda site: site.line):
            functions[site.category, site.file, site.function][side].append(site)
    changes = [change for a, b in functions.values() for change in _within_function(a, b) if change.delta]
    return sorted(changes, key=lambda change: (-abs(change.delta), change.category, change.site))


def _within_function(a: list[SiteBytes], b: list[SiteBytes]) -> Iterator[SiteChange]:
    first = (a or b)[0]
    by_line = [{site.line: site for site in sites} for sites in (a, b)]
    if by_line[0].keys() <= by_line[1].keys() or by_line[1].keys() <= by_line[0].keys():
        for line, site in (by_line[0] | by_line[1]).items():
            before, after = (side[line].size if line in side else 0 for side in by_line)
            yield SiteChange(first.category, site.label, before, after)
    elif len(a) == len(b):  # the same lines, moved
        yield from (SiteChange(first.category, y.label, x.size, y.size) for x, y in zip(a, b, strict=True))
    else:
        before, after = (sum(site.size for site in sites) for sites in (a, b))
        yield SiteChange(first.category, f"{first.file}, {first.function}()", before, after)
