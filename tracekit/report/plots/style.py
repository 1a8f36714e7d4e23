"""What the plots share. Nothing here touches matplotlib's global settings."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from tracekit.report.palette import INK, MUTED, colour_of
from tracekit.report.text import printable

WIDTH = 11.0  # inches
SMALL = 8.5  # points


def plain(text: str, width: int = 120) -> str:
    """Wrapped, and safe from matplotlib's reading of $...$ as mathematics."""
    return textwrap.fill(printable(text), width, max_lines=3, placeholder=" ...").replace("$", r"\$")


def new_axes(height: float) -> Axes:
    """Through pyplot, so that a notebook shows it."""
    from matplotlib import pyplot

    axes: Axes = pyplot.subplots(figsize=(WIDTH, height), layout="constrained")[1]
    return axes


def dress(ax: Axes, title: str, x: str = "", y: str = "") -> None:
    ax.set_title(plain(title), loc="left", fontsize=10.5, color=INK)
    ax.set_xlabel(x, fontsize=9.5)
    ax.set_ylabel(y, fontsize=9.5)
    ax.tick_params(labelsize=9, color=MUTED)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(MUTED)


def swatches(categories: Iterable[str]) -> list[Artist]:
    return [Patch(color=colour_of(name), label=plain(name)) for name in categories]


def legend(ax: Axes, handles: Sequence[Artist]) -> None:
    """Beside the axes, where it covers nothing."""
    ax.legend(
        handles=handles, loc="upper left", bbox_to_anchor=(1.005, 1), frameon=False, fontsize=SMALL, borderaxespad=0
    )
