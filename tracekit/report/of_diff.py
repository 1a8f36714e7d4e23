"""The report on two runs: what changed and why, the parts that add up to it, and what to do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from tracekit import ds_config as ds
from tracekit.changes import MemoryChange, TimeChange
from tracekit.comparison import Comparison
from tracekit.report.layout import Block, Headline, Notes, Row, Table, advice_of, ms_places, unit_for
from tracekit.rules.findings import wording
from tracekit.timing import model as m
from tracekit.units import format_bytes, scientific, signed

_HEADER = ("before", "after", "change")
_DETAILS_SHOWN = 5
_SETTINGS_SHOWN = 20


def blocks(comparison: Comparison) -> Iterator[Block]:
    memory, time, findings = comparison.change.memory, comparison.change.time, comparison.findings
    first = findings[0].claim if findings else None
    memory_moved = memory is not None and abs(memory.delta) > memory.noise
    time_leads = time is not None and (
        memory is None or (bool(first.ms) if first else time.significant or not memory_moved)
    )
    opening = _time_line(time) if time and time_leads else _memory_line(memory) if memory else ""
    trade = comparison.trade[0].upper() + comparison.trade[1:]
    if first:
        cause = first.title if first.title[1:2].isupper() else first.title[0].lower() + first.title[1:]
        title = f"{opening}: {cause}" if opening and first.severity != "error" else first.title
        yield Headline(title, first.severity, [trade, *first.evidence])
    else:
        verdict, severity = _verdict(comparison)
        yield Headline(f"{opening}: {verdict}" if opening else verdict.capitalize(), severity, [trade])
    tables = [
        *([_time_table(time, not time_leads)] if time else []),
        *([_memory_table(memory, time_leads)] if memory else []),
    ]
    tables = tables if time_leads else tables[::-1]
    yield from tables[:1]
    if first:
        yield advice_of(first)
    yield from tables[1:]
    for finding in findings[1:]:
        yield Headline(finding.claim.title, finding.claim.severity, finding.claim.evidence, finding.code)
        yield advice_of(finding.claim)
    yield _settings(comparison)
    if time and abs(time.delta) > time.floor:
        yield _operators(time)
    if memory:
        yield _sites(memory)
    yield Notes(comparison.notes)


def _verdict(comparison: Comparison) -> tuple[str, str]:
    """Where no finding leads."""
    change = comparison.change
    if change.a.failed and change.b.failed:
        return "both runs fail", "info"
    if not comparison.comparable:
        return "the runs are not alike", "info"
    if comparison.rate and comparison.rate.worse:
        return "throughput fell", "warning"
    measured = (change.memory or change.time or comparison.rate) and not change.b.failed
    return "no regression", "good" if measured else "info"


def for_pull_request(comparison: Comparison, tripped: Sequence[str]) -> Iterator[Block]:
    """Its reader sees neither the command nor its exit status."""
    if tripped:
        yield Headline("Failed the gate", "error", tripped)
    yield from blocks(comparison)
    yield Notes([sides(comparison)])


def sides(comparison: Comparison) -> str:
    return f"A, before: {comparison.runs[0].name}. B, after: {comparison.runs[1].name}."


def _time_line(time: TimeChange) -> str:
    places = ms_places(max(time.before.step, time.after.step))
    return f"Step time {time.before.step:.{places}f} -> {time.after.step:.{places}f} ms ({time.delta:+.{places}f})"


def _memory_line(memory: MemoryChange) -> str:
    unit, name = unit_for(max(memory.before.size, memory.after.size))
    return (
        f"{'Memory at the dump' if memory.at_dump else 'Peak memory'} {memory.before.size / unit:.2f} -> "
        f"{memory.after.size / unit:.2f} {name} ({round(memory.delta / unit, 2) + 0.0:+.2f})"
    )


def _cells(before: float, after: float, places: int) -> tuple[str, str, str]:
    change = round(after - before, places)
    return f"{before:.{places}f}", f"{after:.{places}f}", f"{change:+.{places}f}" if change else "0"


def _parts(
    before: Mapping[str, float], after: Mapping[str, float], least: float, places: int, remark: Callable[[str], str]
) -> list[Row]:
    """Those that changed by `least` or more, and one row for the others."""
    deltas = {name: after.get(name, 0) - before.get(name, 0) for name in (*before, *after)}
    shown = sorted((name for name in deltas if abs(deltas[name]) >= least > 0), key=lambda name: -abs(deltas[name]))
    rest = [sum(size for name, size in side.items() if name not in shown) for side in (before, after)]
    rows = [Row(name, _cells(before.get(name, 0), after.get(name, 0), places), remark(name)) for name in shown]
    return rows + [Row("everything else", _cells(rest[0], rest[1], places))] * bool(
        rows and any(round(one, places) for one in rest)
    )


def _time_table(time: TimeChange, titled: bool) -> Table:
    places = ms_places(max(time.before.step, time.after.step))

    def remark(part: str) -> str:
        was, now = time.before.moved(part), time.after.moved(part)
        if part == m.COMMUNICATION or not now.size:
            return ""
        if abs(was.size - now.size) < 0.05 * now.size:
            return f"{wording.volume(now)} per step, {was.gb_per_second or 0:.1f} -> {wording.rate(now)}"
        return f"{wording.volume(was)} -> {wording.volume(now)} per step, at {wording.rate(now)}"

    rows = _parts(time.before.by_part, time.after.by_part, max(time.floor / 2, abs(time.delta) / 12), places, remark)
    noise = f"noise is {time.noise:.{places}f}, from {len(time.before.steps)} and {len(time.after.steps)} steps"
    total = Row("step, in ms", _cells(time.before.step, time.after.step, places), noise, strong=True)
    return Table([*rows, total], _HEADER, _time_line(time) * titled)


def _memory_table(memory: MemoryChange, titled: bool) -> Table:
    unit, name = unit_for(max(memory.before.size, memory.after.size))
    before, after = ({c: size / unit for c, size in one.by_category.items()} for one in (memory.before, memory.after))
    rows = _parts(before, after, max(memory.noise, abs(memory.delta) / 30) / unit, 2, lambda _: "")
    moved = memory.before.phase != memory.after.phase and memory.before.phase and memory.after.phase
    remark = f"the peak moved from {memory.before.phase} to {memory.after.phase}" if moved else ""
    rows.append(
        Row(f"allocated, in {name}", _cells(memory.before.size / unit, memory.after.size / unit, 2), remark, True)
    )
    if memory.a.peak_reserved is not None and memory.b.peak_reserved is not None:
        rows.append(Row("reserved", _cells(memory.a.peak_reserved / unit, memory.b.peak_reserved / unit, 2)))
    return Table(rows, _HEADER, _memory_line(memory) * titled)


def _settings(comparison: Comparison) -> Table:
    def shown(value: ds.Value | None) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        return (
            "-" if value is None else scientific(value) if isinstance(value, int) and value < 2**63 else str(value)[:40]
        )

    rows = [
        Row(
            one.key.removeprefix(ds.ZERO), (shown(one.before), shown(one.after)), "inferred" * (one.source == "capture")
        )
        for one in comparison.settings[:_SETTINGS_SHOWN]
    ]
    if (more := len(comparison.settings) - len(rows)) > 0:
        rows.append(Row(f"and {more} more", (), "--json lists them"))
    return Table(rows, _HEADER[:2], "Settings that differ")


def _operators(time: TimeChange) -> Table:
    largest = [item for item in time.by_operator.items() if abs(item[1]) >= abs(time.delta) / 25][:_DETAILS_SHOWN]
    rows = [Row(part, (f"{delta:+.1f} ms",), operator) for (part, operator), delta in largest]
    return Table(rows, title=f"Largest changes by {'timer' if time.after.from_log else 'operator'}")


def _sites(memory: MemoryChange) -> Table:
    largest = [site for site in memory.sites if abs(site.delta) > memory.noise and site.site][:_DETAILS_SHOWN]
    rows = [Row(site.category, (signed(format_bytes(site.delta)),), site.site) for site in largest]
    return Table(rows, title="Largest changes by allocation site")
