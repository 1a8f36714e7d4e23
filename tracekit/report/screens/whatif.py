"""The report on a prediction."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tracekit.fixes.instructions import instructions
from tracekit.report.blocks import LEAST_SHOWN, Advice, Block, Headline, Notes, Row, Table, ms_places, unit_for
from tracekit.settings import SETTINGS
from tracekit.units import GIB, format_bytes
from tracekit.whatif.estimate import VERDICTS, PeakEstimate, StepEstimate
from tracekit.whatif.host import HostMemory

if TYPE_CHECKING:
    from tracekit.runs.predict import WhatIfAnswer

_MIN_SHARE = 0.002  # A smaller category is summed with the rest.
VERDICT_SEVERITIES = {True: "good", None: "warning", False: "error"}


def blocks(answer: WhatIfAnswer) -> Iterator[Block]:
    yield _headline(answer)
    yield from body(answer)


def body(answer: WhatIfAnswer) -> Iterator[Block]:
    """Yields all that follows the headline."""
    before, after, compared = answer.before, answer.after, bool(answer.after.changes)
    header = ("now", "then", "change") if compared else ()
    yield Table(_gpu_rows(before, after, compared), header)
    if before.host and after.host:
        yield Table(list(_host_rows(before.host, after.host, compared)), header)
    if answer.step_before and answer.step_after:
        yield Table(list(_step_rows(answer.step_before, answer.step_after, compared)), header)
    yield Advice(instructions(answer.fixes, answer.device.facts))
    yield Notes([str(note) for note in answer.notes])


def _headline(answer: WhatIfAnswer) -> Headline:
    after = answer.after
    title = f"Predicted peak {format_bytes(after.peak)}"
    if after.fits != after.fits_gpu and after.host:
        title += f": the job {VERDICTS[after.fits]} in the host's {format_bytes(after.host.ram or 0)} of RAM"
    elif after.room:
        title += f": the job {VERDICTS[after.fits]} in the {after.room} that PyTorch can have"
    changed = [
        f"{key} {_shown(key, answer.now.known_value(key))} -> {_shown(key, value)}"
        for key, value in after.changes.items()
    ]
    lines = [", ".join(changed) or "with no change", f"estimated, likely {after.range()}; in the {after.phase} phase"]
    lines += fragmentation(after)
    if answer.largest_micro_batch is not None:
        lines.append(
            f"the largest micro-batch sure to fit is {answer.largest_micro_batch}"
            if answer.largest_micro_batch
            else "no micro-batch is sure to fit"
        )
    return Headline(title + (" (simulated)" if answer.now.is_simulated else ""), severity_of(after), lines)


def severity_of(estimate: PeakEstimate) -> str:
    return VERDICT_SEVERITIES[estimate.fits] if estimate.room or estimate.fits is False else "info"


def fragmentation(estimate: PeakEstimate) -> list[str]:
    """Returns a line if only the allocator's placement keeps the job from fitting."""
    if estimate.fits_gpu is False and estimate.room and estimate.peak <= estimate.room.most and estimate.reserved:
        return [f"the bytes would fit, but the allocator needs {format_bytes(estimate.reserved)} to place them"]
    return []


def _shown(key: str, value: Any) -> str:
    # No limit on splitting is a value, where any other None is a setting that the input does not show.
    return "?" if value is None and key != "max_split_size_mb" else SETTINGS[key].text(value)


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
    rows = [row(key, *pair) for key, pair in large.items()]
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
            name, _cells(before.by_category.get(name, 0) / GIB, after.by_category.get(name, 0) / GIB, 2, compared)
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
            yield Row(part, _cells(before.by_part[part], length, places, compared))
    remark = f"likely {after.low:.{places}f} to {after.high:.{places}f}, with no profiler"
    yield Row("step, in ms", _cells(before.ms, after.ms, places, compared), remark, strong=True)


def _cells(before: float, after: float, places: int, compared: bool) -> tuple[str, ...]:
    """Returns the cells for now, then and the change, or only the first if nothing is `compared`."""
    change = round(after - before, places)
    cells = f"{before:.{places}f}", f"{after:.{places}f}", f"{change:+.{places}f}" if change else "0"
    return cells if compared else cells[:1]
