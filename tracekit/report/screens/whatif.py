"""The report on a prediction."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tracekit.fixes.instructions import instructions
from tracekit.report.blocks import (
    LEAST_SHOWN,
    Advice,
    Headline,
    Row,
    Screen,
    Table,
    category_row,
    ms_places,
    unit_for,
)
from tracekit.settings import SETTINGS, Value
from tracekit.units import GIB, format_bytes, format_ms
from tracekit.vocabulary import step_parts
from tracekit.whatif import host
from tracekit.whatif.estimate import VERDICTS, PeakEstimate, StepEstimate
from tracekit.whatif.host import HostMemory

if TYPE_CHECKING:
    from tracekit.runs.predict import WhatIfAnswer

_MIN_SHARE = 0.005  # A smaller category is summed with the rest.
VERDICT_SEVERITIES = {True: "good", None: "warning", False: "error"}


def screen(answer: WhatIfAnswer) -> Screen:
    return under(_headline(answer), answer)


def under(headline: Headline, answer: WhatIfAnswer) -> Screen:
    """Returns the screen of a prediction, under its headline."""
    before, after, compared = answer.before, answer.after, bool(answer.after.changes)
    header = ("now", "then", "change") if compared else ()
    tables = [Table(_gpu_rows(before, after, compared), header)]
    details: list[Table] = []
    if before.host and after.host:
        on_host = Table(list(_host_rows(before.host, after.host, compared)), header)
        (tables if before.host.offloaded or after.host.offloaded or after.host.shortage else details).append(on_host)
    if answer.step_before and answer.step_after:
        details.append(Table(list(_step_rows(answer.step_before, answer.step_after, compared)), header))
    fixes = instructions(answer.fixes, answer.device.facts)
    if answer.fix and answer.fix.edits:
        fixes = [answer.fix, *(fix for fix in fixes if fix.changes != answer.fix.changes)]
    return Screen([headline, *tables, Advice(fixes)], details).with_notes(answer.notes)


def _headline(answer: WhatIfAnswer) -> Headline:
    after = answer.after
    peak = f"a peak of {format_bytes(after.peak)}"
    title = f"The job would have {peak}"
    if after.fits != after.fits_gpu and after.host:
        ram = format_bytes(after.host.ram or 0)
        title = f"The job {VERDICTS[after.fits]} in the host's {ram} of RAM, with {peak} on the GPU"
    elif after.room:
        title = f"The job {VERDICTS[after.fits]}, with {peak}"
    changed = [_change(key, answer.now.known_value(key), value) for key, value in after.changes.items()]
    lines = [f"with {', '.join(changed) or 'no change'}", where_it_peaks(after)]
    if (before := answer.step_before) and (step := answer.step_after):
        likely = f"a step takes {format_ms(step.ms)} (likely {format_ms(step.low)} to {format_ms(step.high)})"
        lines.append(f"{likely}, against {format_ms(before.ms)} now" if changed else likely)
    lines += fragmentation(after)
    if answer.largest_micro_batch is not None:
        lines.append(
            f"the largest micro-batch sure to fit is {answer.largest_micro_batch}"
            if answer.largest_micro_batch
            else "no micro-batch is sure to fit"
        )
    return Headline(title + (" (simulated)" if answer.now.is_simulated else " (predicted)"), severity_of(after), lines)


def severity_of(estimate: PeakEstimate) -> str:
    return VERDICT_SEVERITIES[estimate.fits] if estimate.room or estimate.fits is False else "info"


def fragmentation(estimate: PeakEstimate) -> list[str]:
    """Returns a line if only the allocator's placement keeps the job from fitting."""
    if estimate.fits_gpu is False and estimate.room and estimate.peak <= estimate.room.most and estimate.reserved:
        return [f"the bytes would fit, but the allocator needs {format_bytes(estimate.reserved)} to place them"]
    return []


def where_it_peaks(estimate: PeakEstimate) -> str:
    line = f"the peak is likely {estimate.range()}, in the {estimate.phase} phase"
    return f"{line}; PyTorch can have {estimate.room} of the GPU" if estimate.room else line


def _change(key: str, present: Value, value: Value) -> str:
    setting = SETTINGS[key]
    # No limit on splitting is a value, where any other None is a setting that the input does not show.
    is_known = present is not None or key == "max_split_size_mb"
    return f"{key}={setting.text(value)}" + (f" (now {setting.text(present)})" if is_known else "")


def _gpu_rows(before: PeakEstimate, after: PeakEstimate, compared: bool) -> list[Row]:
    unit, name = unit_for(max(before.peak, after.peak))

    def row(label: str, old: int | None, new: int | None, strong: bool = False) -> Row:
        return Row(label, _cells((old or 0) / unit, (new or 0) / unit, 2, compared), strong=strong)

    sizes = {
        key: (before.by_category.get(key, 0), after.by_category.get(key, 0))
        for key in after.by_category | before.by_category
    }
    large = {key: pair for key, pair in sizes.items() if max(pair) >= _MIN_SHARE * max(before.peak, after.peak)}
    rest = [total - sum(pair[side] for pair in large.values()) for side, total in enumerate((before.peak, after.peak))]
    rows = [category_row(key, row(key, *pair).cells) for key, pair in large.items()]
    if max(rest) >= LEAST_SHOWN * unit:
        rows.append(row("everything else", rest[0], rest[1]))
    rows.append(row(f"allocated, in {name}", before.peak, after.peak, strong=True))
    if after.reserved is not None:
        rows.append(row("reserved", before.reserved, after.reserved))
    return rows


def _host_rows(before: HostMemory, after: HostMemory, compared: bool) -> Iterator[Row]:
    names = after.by_category | before.by_category
    for name in names if len(names) > 1 else ():
        yield Row(
            host.in_words(name),
            _cells(before.by_category.get(name, 0) / GIB, after.by_category.get(name, 0) / GIB, 2, compared),
        )
    remark = f"likely {after.low / GIB:.1f} to {after.high / GIB:.1f}"
    if after.ram and after.ranks == 1:
        remark += f", of {after.ram / GIB:.1f}"
    yield Row("host RAM, in GiB", _cells(before.peak / GIB, after.peak / GIB, 2, compared), remark, strong=True)
    if after.ranks > 1:
        cells = _cells(before.machine_peak / GIB, after.machine_peak / GIB, 2, compared)
        yield Row(f"for {after.ranks} ranks", cells, f"of {after.ram / GIB:.1f}" if after.ram else "")


def _step_rows(before: StepEstimate, after: StepEstimate, compared: bool) -> Iterator[Row]:
    longer = max(before.ms, after.ms)
    places = ms_places(longer)
    for part, length in after.by_part.items():
        if max(length, before.by_part[part]) >= _MIN_SHARE * longer:
            yield Row(step_parts.in_words(part), _cells(before.by_part[part], length, places, compared))
    remark = f"likely {after.low:.{places}f} to {after.high:.{places}f}, with no profiler"
    yield Row("step, in ms", _cells(before.ms, after.ms, places, compared), remark, strong=True)


def _cells(before: float, after: float, places: int, compared: bool) -> tuple[str, ...]:
    """Returns the cells for now, then and the change, or only the first if nothing is `compared`."""
    change = round(after - before, places)
    cells = f"{before:.{places}f}", f"{after:.{places}f}", f"{change:+.{places}f}" if change else "0"
    return cells if compared else cells[:1]
