"""The report on two runs: what changed and why, the parts that add up to it, and what to do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from posixpath import commonpath

from tracekit.changes.deltas import STEP_WITH_PAUSES, MemoryChange, TimeChange, differences
from tracekit.changes.lateness import added_waiting
from tracekit.findings import not_proven, wording
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config_keys import ConfigValue
from tracekit.privacy import short_path
from tracekit.prose import plural, signed
from tracekit.report.blocks import (
    Block,
    Headline,
    Row,
    Screen,
    Table,
    advice_of,
    category_row,
    headline_of,
    ms_places,
    unit_for,
)
from tracekit.report.screens.step_time import part_label
from tracekit.runs.compare import ComparedRuns
from tracekit.units import format_bytes, format_ms, scientific
from tracekit.vocabulary import step_parts
from tracekit.vocabulary.frames import NO_SITE

_HEADER = ("before", "after", "change")
# All of these limits are chosen, to keep the report to a screen.
_DETAILS_SHOWN = 5
_SETTINGS_SHOWN = 20
_VALUE_CHARACTERS = 40
# A part, a category or an operator gets a row if it changed by at least the whole change divided by these.
_TIME_ROW_DIVISOR = 12
_MEMORY_ROW_DIVISOR = 30
_OPERATOR_ROW_DIVISOR = 25
# Copies whose volumes differ by less than this share are worded as one volume at two rates.
_SAME_VOLUME_SHARE = 0.05


def screen(comparison: ComparedRuns) -> Screen:
    memory, time, findings = comparison.change.memory, comparison.change.time, comparison.findings
    time_leads = is_about_time(comparison)
    tables = []
    if time:
        tables.append(_time_table(time, titled=not time_leads))
    if memory:
        tables.append(_memory_table(memory, titled=time_leads))
    if not time_leads:
        tables.reverse()
    answer: list[Block] = [_headline(comparison, time_leads), *tables[:1], *map(advice_of, findings[:1])]
    details: list[Block] = [*tables[1:]]
    for finding in findings[1:]:
        details += [headline_of(finding), advice_of(finding)]
    # Where no cause is found, the settings that differ are the best lead.
    is_explained = bool(findings) and findings[0].code != not_proven.CHECK.code
    (details if is_explained else answer).append(_settings_table(comparison))
    if time and abs(time.delta) > time.floor and time.after.is_traced:
        details += [_operators_table(time), _kernels_table(time)]
    if memory:
        details += [_holders_table(memory), _sites_table(memory)]
    also = [*(finding.claim.title for finding in findings[1:]), *(table.title for table in tables[1:])]
    topic = findings[0].code if findings else None
    return Screen(answer, details, also=also, topic=topic).with_notes(comparison.notes)


def is_about_time(comparison: ComparedRuns) -> bool:
    """Tells whether the verdict is about the step, and not about the peak."""
    memory, time = comparison.change.memory, comparison.change.time
    if time is None or memory is None:
        return time is not None
    if comparison.findings:
        return bool(comparison.findings[0].claim.ms)
    return time.overall.significant or abs(memory.delta) <= memory.noise


def _headline(comparison: ComparedRuns, time_leads: bool) -> Headline:
    memory, time = comparison.change.memory, comparison.change.time
    opening = ""
    if time and time_leads:
        opening = _time_line(time)
    elif memory:
        opening = _memory_line(memory)
    simulated = [side for side, run in zip("AB", comparison.runs, strict=True) if run.devices[0].facts.simulation]
    if simulated:
        opening += f" ({' and '.join(simulated)} simulated)"
    if not comparison.findings:
        verdict, severity = _verdict(comparison)
        return Headline(f"{opening}: {verdict}" if opening else verdict.capitalize(), severity, [comparison.trade])
    first = headline_of(comparison.findings[0], [comparison.trade], with_code=False)
    # A title that begins with an acronym, such as GPU, keeps its capital.
    cause = first.title if first.title[1:2].isupper() else first.title[0].lower() + first.title[1:]
    if not opening or first.severity == "error":
        return first
    return replace(first, title=f"{opening}. {first.title}" if ": " in first.title else f"{opening}: {cause}")


def _verdict(comparison: ComparedRuns) -> tuple[str, str]:
    """Returns the headline's words and severity for a comparison without findings."""
    change = comparison.change
    if change.a.failed and change.b.failed:
        return "both runs fail", "info"
    if change.a.failed:
        return "only A fails", "good" if comparison.comparable else "info"
    if not comparison.comparable:
        return "the runs are not alike", "info"
    if comparison.rate and comparison.rate.worse:
        return "throughput fell", "warning"
    measured = (change.memory or change.time or comparison.rate) and not change.b.failed
    return "no regression", "good" if measured else "info"


def run_names(comparison: ComparedRuns) -> str:
    """Says which run is A and which is B, for a page or a pull request.

    Absolute paths are shortened to begin at the folder that holds them both.
    """
    a, b = (run.name for run in comparison.runs)
    if a.startswith("/") and b.startswith("/"):
        shared = commonpath([a, b])
        a, b = short_path(a, shared), short_path(b, shared)
    return f"A, before: {a}. B, after: {b}."


def _time_line(change: TimeChange) -> str:
    time = change.overall
    places = ms_places(max(time.before.step, time.after.step))
    return _went(time.measured_on.capitalize(), time.before.step, time.after.step, places, "ms", time.significant)


def _memory_line(memory: MemoryChange) -> str:
    unit, name = unit_for(max(memory.before.size, memory.after.size))
    subject = "Memory at the dump" if memory.at_dump else "Peak memory"
    return _went(
        subject, memory.before.size / unit, memory.after.size / unit, 2, name, abs(memory.delta) > memory.noise
    )


def _went(subject: str, before: float, after: float, places: int, unit: str, is_beyond_noise: bool) -> str:
    was, now = f"{before:,.{places}f}", f"{after:,.{places}f}"
    if was == now:
        return f"{subject} stayed at {now} {unit}"
    direction = "rose" if after > before else "fell"
    return f"{subject} {direction if is_beyond_noise else 'went'} from {was} to {now} {unit}"


def _cells(before: float, after: float, places: int) -> tuple[str, str, str]:
    change = round(after - before, places)
    return f"{before:.{places}f}", f"{after:.{places}f}", f"{change:+.{places}f}" if change else "0"


def _change_rows(
    before: Mapping[str, float],
    after: Mapping[str, float],
    least: float,
    places: int,
    row: Callable[[str, Sequence[str]], Row],
) -> list[Row]:
    """Returns a row for each part that changed by `least` or more, and one row for the others."""
    deltas = {name: after.get(name, 0) - before.get(name, 0) for name in (*before, *after)}
    shown = sorted((name for name in deltas if abs(deltas[name]) >= least > 0), key=lambda name: -abs(deltas[name]))
    rest = [sum(size for name, size in side.items() if name not in shown) for side in (before, after)]
    rows = [row(name, _cells(before.get(name, 0), after.get(name, 0), places)) for name in shown]
    if rows and any(round(size, places) for size in rest):
        rows.append(Row("everything else", _cells(rest[0], rest[1], places)))
    return rows


def _time_table(time: TimeChange, titled: bool) -> Table:
    places = ms_places(max(time.before.step, time.after.step))

    def remark(part: str) -> str:
        if time.after.from_log:
            return ""
        if part == step_parts.COMMUNICATION and abs(waiting := added_waiting(time)) > time.floor:
            return f"{signed(format_ms(waiting))} of waiting for a later rank"
        if part == step_parts.OTHER and (time.before.idle_by_cause or time.after.idle_by_cause):
            return wording.parts(differences(time.before.other_by_cause, time.after.other_by_cause), 2, change=True)
        was, now = time.before.moved(part), time.after.moved(part)
        if part == step_parts.COMMUNICATION or not now.size:
            return ""
        if abs(was.size - now.size) < _SAME_VOLUME_SHARE * now.size:
            return f"{wording.volume(now)} a step at {wording.rate(now)}, against {was.gb_per_second or 0:.1f} before"
        return f"{wording.volume(now)} a step at {wording.rate(now)}, against {wording.volume(was)} before"

    rows = _change_rows(
        time.before.breakdown,
        time.after.breakdown,
        max(time.floor / 2, abs(time.delta) / _TIME_ROW_DIVISOR),
        places,
        lambda part, cells: Row(part_label(time.after, part), cells, remark(part)),
    )

    def total(name: str, change: TimeChange) -> Row:
        before, after = plural(change.before.count, "step"), plural(change.after.count, "step")
        timed = f"each run has {before}" if before == after else f"A has {before}, and B {after}"
        noise = f"a change under {change.noise:.{places}f} could be chance; {timed}"
        return Row(name, _cells(change.before.step, change.after.step, places), noise, strong=True)

    rows = [] if time.after.only_untraced else [*rows, total("step, in ms", time)]
    if time.untraced:
        rows.append(total("with no profiler", time.untraced))
    if time.overall.measured_on == STEP_WITH_PAUSES:
        rows.append(total("with pauses", time.overall))
    return Table(rows, _HEADER, _time_line(time) if titled else "")


def _memory_table(memory: MemoryChange, titled: bool) -> Table:
    unit, name = unit_for(max(memory.before.size, memory.after.size))
    before, after = (
        {category: size / unit for category, size in side.by_category.items()} for side in (memory.before, memory.after)
    )
    least = max(memory.noise, abs(memory.delta) / _MEMORY_ROW_DIVISOR) / unit
    rows = _change_rows(before, after, least, 2, category_row)
    moved = memory.before.phase != memory.after.phase and memory.before.phase and memory.after.phase
    remark = f"the peak moved from {memory.before.phase} to {memory.after.phase}" if moved else ""
    rows.append(
        Row(f"allocated, in {name}", _cells(memory.before.size / unit, memory.after.size / unit, 2), remark, True)
    )
    if memory.a.peak_reserved is not None and memory.b.peak_reserved is not None:
        rows.append(Row("reserved", _cells(memory.a.peak_reserved / unit, memory.b.peak_reserved / unit, 2)))
    return Table(rows, _HEADER, _memory_line(memory) if titled else "")


def _settings_table(comparison: ComparedRuns) -> Table:
    def shown(value: ConfigValue | None) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        if value is None:
            return "-"
        if isinstance(value, int) and value < 2**63:
            return scientific(value)
        return str(value)[:_VALUE_CHARACTERS]

    rows = [
        Row(
            setting.key.removeprefix(config_keys.ZERO),
            (shown(setting.before), shown(setting.after)),
            "inferred" if setting.source == "capture" else "",
        )
        for setting in comparison.settings[:_SETTINGS_SHOWN]
    ]
    if (more := len(comparison.settings) - len(rows)) > 0:
        rows.append(Row(f"and {more} more", (), "--json lists them"))
    return Table(rows, _HEADER[:2], "Settings that differ")


def _operators_table(time: TimeChange) -> Table:
    least = abs(time.delta) / _OPERATOR_ROW_DIVISOR
    largest = [(key, delta) for key, delta in time.by_operator.items() if abs(delta) >= least][:_DETAILS_SHOWN]
    rows = [Row(step_parts.in_words(part), (f"{delta:+.1f} ms",), operator) for (part, operator), delta in largest]
    return Table(rows, title="Largest changes by operator")


def _kernels_table(time: TimeChange) -> Table:
    least = abs(time.delta) / _OPERATOR_ROW_DIVISOR
    changed = [(name, was, now) for name, (was, now) in time.by_kernel.items() if abs(now.ms - was.ms) >= least]
    rows = [
        Row(f"{now.calls:,.0f} calls, from {was.calls:,.0f}", (f"{now.ms - was.ms:+.1f} ms",), name)
        for name, was, now in changed[:_DETAILS_SHOWN]
    ]
    return Table(rows, title="Largest changes by kernel")


def _holders_table(memory: MemoryChange) -> Table:
    largest = [change for change in memory.holders if abs(change.delta) > memory.noise][:_DETAILS_SHOWN]
    rows = [Row(change.path, (signed(format_bytes(change.delta)),)) for change in largest]
    return Table(rows, title="Largest changes by holder")


def _sites_table(memory: MemoryChange) -> Table:
    largest = [site for site in memory.sites if abs(site.delta) > memory.noise][:_DETAILS_SHOWN]
    rows = [category_row(site.category, (signed(format_bytes(site.delta)),), site.site or NO_SITE) for site in largest]
    return Table(rows, title="Largest changes by allocation site")
