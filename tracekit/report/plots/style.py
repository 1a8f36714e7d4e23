"""What the plots share. Nothing here touches matplotlib's global settings."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from tracekit.device import Device
from tracekit.prose import printable
from tracekit.report.labels import plain
from tracekit.report.palette import INK, MUTED, colour_of
from tracekit.vocabulary.categories import in_words

# Sizes, offsets and thresholds in this package are chosen by eye, for a picture of this width.
WIDTH = 11.0  # This is in inches, as are the panels' heights.
SMALL = 8.5  # Font sizes are in points.
_TITLE_SIZE, _LABEL_SIZE, TICK_SIZE = 10.5, 9.5, 9
_MOST_LINES = 3
_LINE_CHARACTERS = 120
# A part below this share of the whole is thinner than a pixel, and would only lengthen a legend.
VISIBLE_SHARE = 1 / 2000


def safe_text(text: str, width: int = _LINE_CHARACTERS) -> str:
    """Returns the text wrapped, and safe from matplotlib's reading of $...$ as mathematics."""
    return textwrap.fill(plain(printable(text)), width, max_lines=_MOST_LINES, placeholder=" ...").replace("$", r"\$")


def new_axes(height: float) -> Axes:
    """Returns the axes of a new figure. It is made through pyplot, so that a notebook shows it."""
    from matplotlib import pyplot

    axes: Axes = pyplot.subplots(figsize=(WIDTH, height), layout="constrained")[1]
    return axes


def label_axes(axes: Axes, title: str, x_label: str = "", y_label: str = "") -> None:
    """Gives a plot its title, its labels and the frame that all plots share."""
    axes.set_title(safe_text(title), loc="left", fontsize=_TITLE_SIZE, color=INK)
    axes.set_xlabel(x_label, fontsize=_LABEL_SIZE)
    axes.set_ylabel(y_label, fontsize=_LABEL_SIZE)
    axes.tick_params(labelsize=TICK_SIZE, color=MUTED)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED)


def mark_if_simulated(axes: Axes, device: Device) -> None:
    """Stamps the plot of a plan, so that it is not taken for a measurement once it is cut out or has another title."""
    if device.facts.simulation:
        frame = {"facecolor": "white", "edgecolor": MUTED, "alpha": 0.85, "boxstyle": "round"}
        axes.text(0.5, 0.5, "simulated, not measured", transform=axes.transAxes, ha="center", color=INK, bbox=frame)


def category_handles(categories: Iterable[str]) -> list[Artist]:
    """Returns a legend's entry for each category."""
    return [Patch(color=colour_of(name), label=safe_text(in_words(name))) for name in categories]


def legend(axes: Axes, handles: Sequence[Artist]) -> None:
    """Puts the legend beside the axes, where it covers nothing."""
    axes.legend(
        handles=handles, loc="upper left", bbox_to_anchor=(1.005, 1), frameon=False, fontsize=SMALL, borderaxespad=0
    )
