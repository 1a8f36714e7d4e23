"""A report as a list of blocks, which the terminal, Markdown and HTML each draw in their own way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tracekit.rules.findings.finding import Claim
from tracekit.units import GIB, KIB, MIB


@dataclass(frozen=True)
class Headline:
    title: str
    severity: str
    lines: Sequence[str] = ()
    code: str | None = None


@dataclass(frozen=True)
class Row:
    label: str
    cells: Sequence[str]
    remark: str = ""
    strong: bool = False


@dataclass(frozen=True)
class Table:
    """Labels on the left, figures aligned on the right, remarks after them."""

    rows: Sequence[Row]
    header: Sequence[str] = ()  # of the cells
    title: str = ""


@dataclass(frozen=True)
class Advice:
    lines: Sequence[tuple[str, str]]  # "Do", "Or", "Won't help"; and the text


@dataclass(frozen=True)
class Notes:
    lines: Sequence[str]


Block = Headline | Table | Advice | Notes


def advice_of(claim: Claim, lead: str = "Do") -> Advice:
    lines = [("Or" if index else lead, fix) for index, fix in enumerate(claim.fixes)]
    return Advice([*lines, *([("Won't help", "; ".join(claim.wont_help))] if claim.wont_help else [])])


def unit_for(size: float) -> tuple[int, str]:
    return next(
        ((unit, name) for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")) if abs(size) >= unit), (1, "B")
    )


def ms_places(step: float) -> int:
    return 0 if step >= 200 else 1 if step >= 10 else 2
