"""Where the memory of two runs differs: by the line that allocated it, and by the variable that holds it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracekit.memory.footprint import BytesByLine
from tracekit.memory.holders import Holder


class SiteChange(NamedTuple):
    """The change at one allocation site. A line that moved, or another install path, is no change."""

    category: str
    site: str
    before: int
    after: int

    @property
    def delta(self) -> int:
        return self.after - self.before


class HolderChange(NamedTuple):
    """The change in the bytes that one variable holds."""

    path: str
    before: int
    after: int

    @property
    def delta(self) -> int:
        return self.after - self.before


def compare_sites(before: Sequence[BytesByLine], after: Sequence[BytesByLine]) -> list[SiteChange]:
    """Returns the sites whose bytes differ, largest change first."""
    functions: defaultdict[tuple[str, str, str], tuple[list[BytesByLine], list[BytesByLine]]] = defaultdict(
        lambda: ([], [])
    )
    for side, sites in enumerate((before, after)):
        for site in sorted(sites, key=lambda site: site.line):
            functions[site.category, site.file, site.function][side].append(site)
    changes = [change for a, b in functions.values() for change in _compare_function(a, b) if change.delta]
    return sorted(changes, key=lambda change: (-abs(change.delta), change.category, change.site))


def _compare_function(a: list[BytesByLine], b: list[BytesByLine]) -> Iterator[SiteChange]:
    """Compares one function's sites: by line if the lines agree, in order if they moved, and else as a whole."""
    first = (a or b)[0]
    lines_a, lines_b = ({site.line: site for site in sites} for sites in (a, b))
    if lines_a.keys() <= lines_b.keys() or lines_b.keys() <= lines_a.keys():
        for line, site in (lines_a | lines_b).items():
            before, after = (lines[line].size if line in lines else 0 for lines in (lines_a, lines_b))
            yield SiteChange(first.category, site.label, before, after)
    elif len(a) == len(b):
        for old, new in zip(a, b, strict=True):
            yield SiteChange(first.category, new.label, old.size, new.size)
    else:
        before, after = (sum(site.size for site in sites) for sites in (a, b))
        yield SiteChange(first.category, f"{first.file}, {first.function}()", before, after)


def compare_holders(before: Sequence[Holder], after: Sequence[Holder]) -> list[HolderChange]:
    """Returns the holders whose bytes differ, largest change first. Those with the same path are summed."""
    sides: tuple[Counter[str], Counter[str]] = Counter(), Counter()
    for sizes, holders in zip(sides, (before, after), strict=True):
        for holder in holders:
            if holder.found:
                sizes[holder.found.path] += holder.size
    changes = (HolderChange(path, sides[0][path], sides[1][path]) for path in sides[0] | sides[1])
    return sorted((change for change in changes if change.delta), key=lambda change: (-abs(change.delta), change.path))
