"""The panels that rest on estimates: the host's memory, and the settings that `tune` ranks."""

from __future__ import annotations

from typing import Literal

from tracekit.prose import plural
from tracekit.report.limits import ROOM, Limit
from tracekit.report.page.bars import (
    BETTER,
    NEUTRAL,
    WORSE,
    Bar,
    Chart,
    Part,
    Piece,
    category_parts,
    legend_of,
    stacked,
)
from tracekit.report.page.sections import Panel
from tracekit.report.palette import themed_colour_of
from tracekit.runs.tuning import TuneAnswer, label
from tracekit.scenario import LOADING
from tracekit.units import GIB, format_bytes, format_ms
from tracekit.vocabulary import categories
from tracekit.whatif.estimate import VERDICTS
from tracekit.whatif.host import OTHER_PINNED, PINNED_ROUNDING, PROCESS, HostMemory
from tracekit.whatif.tuning.search import Candidate

_ONLY_ON_THE_HOST = {
    PROCESS: "Python, the libraries and the data",
    PINNED_ROUNDING: "rounding of pinned blocks",
    OTHER_PINNED: "other pinned memory, such as batches",
    LOADING: "an earlier peak, such as loading the model",
}
_COLOURS_BY_FIT = {True: BETTER, None: NEUTRAL, False: WORSE}
_RANGE = "var(--ink)"
# Room that is more than this many times the largest peak would flatten the bars. It is chosen by eye.
_ROOM_IN_VIEW = 4


def host_panel(host: HostMemory, measured: int | None) -> Panel:
    """Returns the host's memory by category. `measured` is what the process was seen to hold."""
    parts = [_host_part(name, size) for name, size in host.by_category.items() if size > 0]
    bars = [Bar("one rank", [Piece(0, host.peak, NEUTRAL)], format_bytes(host.peak), "strong")]
    bars += [Bar(part.name, [piece], part.figure, "part") for part, piece in zip(parts, stacked(parts), strict=True)]
    sentences = [f"Estimated, and likely {format_bytes(host.low)} to {format_bytes(host.high)} a rank."]
    if measured:
        sentences.append(f"The process was measured at {format_bytes(measured)}, with any recorder in it.")
    if host.ranks > 1:
        sentences.append(f"A machine's {plural(host.ranks, 'rank')} need {format_bytes(host.machine_peak)}.")
    if host.ram:
        sentences.append(f"The machine has {format_bytes(host.ram)}, so a step {VERDICTS[host.fits]} in RAM.")
    return Panel("Host memory", "bars", Chart(bars, " ".join(sentences)))


def _host_part(name: str, size: int) -> Part:
    if name in _ONLY_ON_THE_HOST:
        return Part(_ONLY_ON_THE_HOST[name], size, NEUTRAL, format_bytes(size))
    return Part(categories.in_words(name), size, themed_colour_of(name), format_bytes(size))


def room_of(tuning: TuneAnswer) -> Limit | None:
    """Returns what PyTorch can have of the GPU that the job is tuned for."""
    room = tuning.best.estimate.room
    return Limit(ROOM, room.least) if room else None


def peak_chart(tuning: TuneAnswer, best: Candidate | None = None) -> Chart:
    """Returns each candidate's peak against the room on the GPU. The `best` stands out, if one is given."""
    bars, stacks = [], []
    for candidate in tuning.candidates:
        estimate = candidate.estimate
        stacks.append(category_parts(estimate.by_category))
        likely = Piece(estimate.low, estimate.high - estimate.low, _RANGE, f"likely {estimate.range()}", "range")
        figure = f"{estimate.peak / GIB:.1f} GiB, {VERDICTS[estimate.fits]}"
        if estimate.fits is not True and candidate.host_shortage and not candidate.gpu_shortage:
            figure += " in RAM"
        bars.append(Bar(label(candidate), [*stacked(stacks[-1]), likely], figure, _style(candidate, best)))
    room, caption = room_of(tuning), "The thin line across the end of a bar is its likely range."
    if room and room.size > _ROOM_IN_VIEW * max(candidate.estimate.high for candidate in tuning.candidates):
        caption += f" The {room.name}, {format_bytes(room.size)}, is off the scale."
        room = None
    return Chart(bars, caption, legend_of(stacks), room)


def step_time_chart(tuning: TuneAnswer, best: Candidate | None = None) -> Chart:
    bars = []
    for candidate in tuning.candidates:
        if step := candidate.step:
            words = f"likely {format_ms(step.low)} to {format_ms(step.high)}"
            pieces = [
                Piece(0, step.ms, _COLOURS_BY_FIT[candidate.estimate.fits]),
                Piece(step.low, step.high - step.low, _RANGE, words, "range"),
            ]
            bars.append(Bar(label(candidate), pieces, format_ms(step.ms), _style(candidate, best)))
    verdicts = {VERDICTS[one.estimate.fits]: _COLOURS_BY_FIT[one.estimate.fits] for one in tuning.candidates}
    return Chart(bars, "A step with no profiler running. The thin line is its likely range.", verdicts)


def _style(candidate: Candidate, best: Candidate | None) -> Literal["", "strong"]:
    return "strong" if candidate is best else ""


def other_settings(tuning: TuneAnswer) -> list[Panel]:
    """Returns what `tune` predicts, for the page of `analyze`. That page has its own fix, so this advises nothing."""
    if tuning.best is tuning.present:
        return []
    remark = "For comparison only: the fix at the top comes first. `tracekit tune` explains these, and how to set them."
    panels = [Panel("Predicted peak with other settings", "bars", peak_chart(tuning), remark)]
    if tuning.best.step:
        panels.append(Panel("Predicted step with other settings", "bars", step_time_chart(tuning), remark))
    return panels
