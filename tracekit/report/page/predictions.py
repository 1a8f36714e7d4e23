"""The sections of a run's page that rest on estimates: the host's memory, and the settings that `tune` ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tracekit.fixes.for_host import offloaded_job
from tracekit.memory.levels import in_stacking_order
from tracekit.prose import plural
from tracekit.report.page.bars import BETTER, NEUTRAL, WORSE, Bar, Chart, Piece, stacked
from tracekit.report.page.sections import Charts, Section, chart_section
from tracekit.report.palette import themed_colour_of
from tracekit.report.screens import tune as tune_screen
from tracekit.runs.run import Run
from tracekit.runs.tuning import TuneAnswer
from tracekit.scenario import LOADING
from tracekit.units import GIB, format_bytes, format_ms
from tracekit.vocabulary import categories
from tracekit.whatif.estimate import VERDICTS
from tracekit.whatif.host import OTHER_PINNED, PINNED_ROUNDING, PROCESS, HostMemory

_HOST_ONLY_MEANINGS = {
    PROCESS: "Python, the libraries and the data",
    PINNED_ROUNDING: "pinned blocks, rounded up to a power of two",
    OTHER_PINNED: "a loader's batches, and the like",
    LOADING: "an earlier peak, such as loading the model",
}
_COLOURS_BY_FIT = {True: BETTER, None: NEUTRAL, False: WORSE}
_VISIBLE_SHARE = 1 / 200  # A smaller category would only lengthen the legend.


def host_section(run: Run, tuning: TuneAnswer | None) -> Iterator[Section]:
    """Yields the host's memory by category, where the job offloads or its process was measured."""
    device = run.devices[0]
    # The first estimate needs no memory history. It is preferred, since the verdict and the details quote it too.
    if job := offloaded_job(device):
        yield chart_section("Host memory", _host_chart(job.need, device.facts.host_resident))
    elif tuning and (host := tuning.present.estimate.host) and (host.offloaded or host.is_measured):
        yield chart_section("Host memory", _host_chart(host, tuning.device.facts.host_resident))


def _host_chart(host: HostMemory, measured: int | None) -> Chart:
    bars = [Bar("one rank", [Piece(0, host.peak, NEUTRAL)], format_bytes(host.peak))]
    for name, piece in zip(host.by_category, stacked(host.by_category, _host_colour), strict=True):
        bars.append(Bar(name, [piece], format_bytes(piece.length), is_part=True))
    sentences = [f"Estimated, and likely {format_bytes(host.low)} to {format_bytes(host.high)} a rank."]
    if measured:
        sentences.append(f"The process was measured at {format_bytes(measured)}, with any recorder in it.")
    if host.ranks > 1:
        sentences.append(f"A machine's {plural(host.ranks, 'rank')} need {format_bytes(host.machine_peak)}.")
    if host.ram:
        sentences.append(f"The machine has {format_bytes(host.ram)}, so a step {VERDICTS[host.fits]} in RAM.")
    legend = {
        f"{name}: {meaning}": NEUTRAL for name, meaning in _HOST_ONLY_MEANINGS.items() if name in host.by_category
    }
    return Chart(bars, " ".join(sentences), legend)


def _host_colour(name: str) -> str:
    return themed_colour_of(name) if name in categories.MEANINGS else NEUTRAL


def tuning_section(run: Run, tuning: TuneAnswer) -> Section:
    """Returns the report of `tune`, with its candidates as bars. The run's own notes are on the page already."""
    own_notes = [note for note in tuning.notes if note not in run.notes]
    charts = {"peak": _peak_chart(tuning)}
    if tuning.best.step:
        charts = {"step": _step_time_chart(tuning), **charts}
    remark = "What `tracekit tune` predicts for settings that keep the global batch."
    opening = list(tune_screen.blocks(replace(tuning, notes=own_notes)))
    return Section("Settings to try", "bars", Charts(charts), remark, opening=opening)


def _step_time_chart(tuning: TuneAnswer) -> Chart:
    bars = [
        Bar(
            tune_screen.label(candidate),
            [Piece(0, step.ms, _COLOURS_BY_FIT[candidate.estimate.fits])],
            f"{format_ms(step.ms)} ({format_ms(step.low)} to {format_ms(step.high)})",
        )
        for candidate in tuning.candidates
        if (step := candidate.step)
    ]
    verdicts = {VERDICTS[one.estimate.fits]: _COLOURS_BY_FIT[one.estimate.fits] for one in tuning.candidates}
    return Chart(bars, "The step with no profiler running, and its likely range:", verdicts)


def _peak_chart(tuning: TuneAnswer) -> Chart:
    bars, visible = [], set()
    for candidate in tuning.candidates:
        estimate = candidate.estimate
        sizes = {name: estimate.by_category[name] for name in in_stacking_order(estimate.by_category)}
        figure = f"{estimate.peak / GIB:.1f} GiB ({estimate.range()})"
        bars.append(Bar(tune_screen.label(candidate), stacked(sizes, themed_colour_of), figure))
        visible |= {name for name, size in sizes.items() if size > _VISIBLE_SHARE * estimate.peak}
    if room := tuning.best.estimate.room:
        bars.append(Bar("room on the GPU", [Piece(0, room.least, NEUTRAL)], str(room)))
    legend = {name: themed_colour_of(name) for name in in_stacking_order(visible)}
    return Chart(bars, "The GPU's peak, and its likely range:", legend)
