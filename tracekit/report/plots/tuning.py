"""The candidates of `tune`: step time against the GPU's peak."""

from __future__ import annotations

from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from tracekit.report.palette import INK, MUTED
from tracekit.report.plots.style import SMALL, label_axes, mark_if_simulated, safe_text
from tracekit.runs.tuning import TuneAnswer, label
from tracekit.units import GIB
from tracekit.whatif.estimate import VERDICTS

HEIGHT = 4.6
_MARKERS_BY_FIT = {True: ("o", "#2a7f62"), None: ("s", "#c98a1b"), False: ("X", "#b3403a")}
_LABEL_CHARACTERS = 52
# Times further apart than this ratio get a logarithmic axis.
_WIDE_SPAN = 12


def draw(axes: Axes, answer: TuneAnswer) -> None:
    """Draws a point for each candidate, with its likely ranges.

    Without a trace no step time is known, so the y axis is the assumed cost relative to the job as it was recorded.
    """
    is_timed = answer.best.step is not None
    unit = 1 if is_timed else answer.present.cost
    for number, candidate in enumerate(answer.candidates, 1):
        estimate, step = candidate.estimate, candidate.step
        x, y = estimate.peak / GIB, candidate.cost / unit
        marker, colour = _MARKERS_BY_FIT[estimate.fits]
        axes.plot([estimate.low / GIB, estimate.high / GIB], [y, y], color=colour, linewidth=0.8)
        if step:
            axes.plot([x, x], [step.low, step.high], color=colour, linewidth=0.8)
        name = safe_text(f"{number}. {label(candidate)}: {VERDICTS[estimate.fits]}", _LABEL_CHARACTERS)
        axes.plot(x, y, marker, color=colour, label=name)
        axes.annotate(str(number), (x, y), (5, 5), textcoords="offset points", fontsize=SMALL, color=INK)
    if room := answer.best.estimate.room:
        axes.axvline(room.least / GIB, color=MUTED, linestyle="--", linewidth=1, label="room on the GPU")
    costs = [candidate.cost for candidate in answer.candidates]
    axes.margins(0.15)
    if max(costs) > _WIDE_SPAN * min(costs):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(bottom=0)
    axes.set_xlim(left=0)
    height = "step, ms" if is_timed else "stated cost, as a multiple of the present"
    label_axes(axes, "Step time against memory, each with its likely range", "GPU peak, GiB", height)
    mark_if_simulated(axes, answer.device)
    axes.legend(loc="upper left", bbox_to_anchor=(1.005, 1), frameon=False, fontsize=SMALL, borderaxespad=0)
