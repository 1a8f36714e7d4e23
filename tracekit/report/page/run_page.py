"""The pages of `analyze` and `tune`: which picture backs the verdict, and in what order the sections come."""

from __future__ import annotations

from collections.abc import Sequence

from tracekit.device import shown_devices
from tracekit.findings import leading, memory_growth, rank_imbalance
from tracekit.findings.finding import Finding
from tracekit.fixes.for_host import offloaded_job
from tracekit.report.page import bars, gauge, header, predictions
from tracekit.report.page.recorded_panels import (
    EACH_PEAK,
    EACH_STEP,
    MOST_DEVICES,
    RecordedPanels,
    curve_panels,
    has_parts,
)
from tracekit.report.page.sections import Page, Panel, Section
from tracekit.report.screens import run as run_screen
from tracekit.report.screens import tune as tune_screen
from tracekit.runs.run import Run
from tracekit.runs.timeline import MemoryTimeline
from tracekit.runs.tuning import TuneAnswer


def of_run(run: Run, history: MemoryTimeline | None, tuning: TuneAnswer | None) -> Page:
    """Returns the page of `analyze`. `history` is the main device's timeline, which the caller has built already."""
    finding = leading(run.findings)
    recorded = RecordedPanels(run, history, finding.device if finding else run.devices[0])
    is_about_time = bool(finding.claim.ms) if finding else any(device.steady_time for device in run.devices)
    picture = _time_picture(run, finding) if is_about_time else _memory_picture(run, finding)
    memory = Section("Memory", _without(picture, recorded.memory(_host_panels(run, tuning))))
    time = Section("Time", _without(picture, recorded.time()))
    asides = predictions.other_settings(tuning) if tuning else []
    order = [time, memory] if is_about_time else [memory, time]
    return Page(header.of_run(run), run_screen.screen(run), picture, order, asides, recorded.in_menu)


def of_tuning(run: Run, history: MemoryTimeline | None, tuning: TuneAnswer) -> Page:
    """Returns the page of `tune`. Its limits are those of the machine that the job is tuned for."""
    best = None if tuning.is_short else tuning.best
    recorded = RecordedPanels(run, history, tuning.device, predictions.room_of(tuning))
    picture = Panel("Predicted peak of each candidate", "bars", predictions.peak_chart(tuning, best))
    memory = recorded.memory(_estimated_host(tuning))
    time = recorded.time()
    if tuning.best.step:
        time.insert(0, Panel("Predicted step of each candidate", "bars", predictions.step_time_chart(tuning, best)))
    remark = "Whatever is not called a prediction shows the job as it was recorded."
    order = [Section("Time", time, remark), Section("Memory", memory, remark)]
    return Page(header.of_tuning(run, tuning), tune_screen.screen(tuning), picture, order, devices=recorded.in_menu)


def _without(picture: Panel | None, panels: Sequence[Panel]) -> list[Panel]:
    """Leaves out the panel that stands under the verdict already."""
    return [panel for panel in panels if picture is None or panel.name != picture.name]


def _memory_picture(run: Run, finding: Finding | None) -> Panel | None:
    device = finding.device if finding else run.devices[0]
    where = f" on {device.label()}" if len(shown_devices(run.devices)) > 1 else ""
    if device.oom and (device.failed or not device.peak):
        drawn = gauge.at_failure(device)
        return Panel(f"Memory at the failure{where}", "gauge", drawn) if drawn else None
    # A job that ended in another way is not explained by its memory.
    if run.ending:
        return None
    code = finding.code if finding else None
    if code == rank_imbalance.CHECK.code:
        return Panel(EACH_PEAK, "bars", bars.peaks(shown_devices(run.devices)))
    if (code == memory_growth.CHECK.code or not device.footprint) and (curves := curve_panels([device], of_time=False)):
        return curves[0]
    if device.peak and device.peak.size and not device.has_only_setup_readings:
        instant = "at the dump" if device.lacks_history and device.footprint else "at the peak"
        name = "Simulated memory" if device.facts.simulation else "Memory"
        return Panel(f"{name} {instant}{where}", "gauge", gauge.at_peak(device, device.peak))
    return None


def _time_picture(run: Run, finding: Finding | None) -> Panel | None:
    devices = shown_devices(run.devices)
    timed = [device for device in devices if has_parts(device)]
    curves = curve_panels(devices, of_time=True)
    if curves and (not timed or (finding and finding.claim.is_over_the_run)):
        return curves[0]
    if len(timed) > 1:
        name = EACH_STEP if len(timed) <= MOST_DEVICES else "A step on some of the devices"
        return Panel(name, "bars", bars.steps_by_rank(timed, finding.device if finding else None, MOST_DEVICES))
    if timed and (time := timed[0].steady_time):
        return Panel("Where a step goes", "gauge", gauge.of_step(time))
    return None


def _host_panels(run: Run, tuning: TuneAnswer | None) -> list[Panel]:
    """Returns the host's memory, where the job offloads or its process was measured."""
    device = run.devices[0]
    # This estimate needs no memory history. It is preferred, since the verdict and the details quote it too.
    if job := offloaded_job(device):
        return [predictions.host_panel(job.need, device.facts.host_resident)]
    return _estimated_host(tuning) if tuning else []


def _estimated_host(tuning: TuneAnswer) -> list[Panel]:
    host = tuning.present.estimate.host
    if host and (host.offloaded or host.is_measured):
        return [predictions.host_panel(host, tuning.device.facts.host_resident)]
    return []
