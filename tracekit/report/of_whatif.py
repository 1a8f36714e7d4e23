"""The report on a prediction, as blocks and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tracekit.report.layout import Advice, Block, Headline, Notes, Row, Table, unit_for
from tracekit.units import format_bytes, scientific
from tracekit.whatif.estimate import VERDICTS, Remedy
from tracekit.whatif.keys import KEYS, spelled

if TYPE_CHECKING:
    from tracekit.whatif.outlook import Outlook
    from tracekit.whatif.setup import Setup

_SEVERITIES = {True: "good", None: "warning", False: "error"}


def _shown(key: str, value: Any) -> str:
    text = spelled(key, value)
    return (
        "?"
        if text is None and key != "max_split_size_mb"
        else scientific(text)
        if type(text) is int
        else str(text).lower()
    )


def _present(now: Setup, key: str) -> Any:
    return None if key == "world_size" and not now.world_size_known else getattr(now, key)


def blocks(outlook: Outlook) -> Iterator[Block]:
    before, after = outlook.before, outlook.after
    title = f"Predicted peak {format_bytes(after.peak)}"
    if after.room:
        title += f": the job {VERDICTS[after.fits]} in the {format_bytes(after.room)} that PyTorch can have"
    changed = [
        f"{key} {_shown(key, _present(outlook.now, key))} -> {_shown(key, value)}"
        for key, value in after.changes.items()
    ]
    lines = [", ".join(changed) or "with no change", f"estimated, likely {after.range()}; in the {after.phase} phase"]
    if after.fits is False and after.room and after.peak <= after.room and after.reserved:
        lines.append(f"the bytes would fit, but the allocator needs {format_bytes(after.reserved)} to place them")
    if outlook.largest_micro_batch is not None:
        lines.append(
            f"the largest micro-batch sure to fit is {outlook.largest_micro_batch}"
            if outlook.largest_micro_batch
            else "no micro-batch is sure to fit"
        )
    yield Headline(title, _SEVERITIES[after.fits] if after.room else "info", lines)
    unit, name = unit_for(max(before.peak, after.peak))

    def row(label: str, was: int | None, now: int | None, strong: bool = False) -> Row:
        sizes = [(size or 0) / unit for size in (was, now)]
        change = round(sizes[1] - sizes[0], 2)
        cells = f"{sizes[0]:.2f}", f"{sizes[1]:.2f}", f"{change:+.2f}" if change else "0"
        return Row(label, cells if after.changes else cells[:1], strong=strong)

    sizes = {
        key: (before.by_category.get(key, 0), after.by_category.get(key, 0))
        for key in after.by_category | before.by_category
    }
    large = {key: pair for key, pair in sizes.items() if max(pair) >= 0.002 * max(before.peak, after.peak)}
    rest = [total - sum(pair[side] for pair in large.values()) for side, total in enumerate((before.peak, after.peak))]
    rows = [row(key, *pair) for key, pair in large.items()] + [row("everything else", rest[0], rest[1])] * (
        max(rest) >= 0.005 * unit
    )
    rows.append(row(f"allocated, in {name}", before.peak, after.peak, strong=True))
    rows += [row("reserved", before.reserved, after.reserved)] * (after.reserved is not None)
    rows += [row("on the host", before.host, after.host)] * bool(before.host or after.host)
    yield Table(rows, ("now", "then", "change") if after.changes else ())
    yield Advice([("Or" if index else "Do", str(remedy)) for index, remedy in enumerate(outlook.remedies)])
    yield Notes(outlook.notes)


def remedy_document(remedy: Remedy) -> dict[str, Any]:
    found = remedy.estimate
    return {
        "fix": remedy.how,
        "set": {key: spelled(key, value) for key, value in found.changes.items()},
        "cost": remedy.cost,
        "saves_bytes": remedy.saving,
        "peak_bytes": found.peak,
        "fits": found.fits,
    }


def document(outlook: Outlook) -> dict[str, Any]:
    after, now = outlook.after, outlook.now
    return {
        "schema": 1,
        "peak_bytes": after.peak,
        "range_bytes": [after.low, after.high],
        "reserved_bytes": after.reserved,
        "host_bytes": after.host,
        "available_bytes": after.room,
        "fits": after.fits,
        "largest_micro_batch": outlook.largest_micro_batch,
        "by_category": dict(after.by_category),
        "phase": after.phase,
        "present": {key: spelled(key, _present(now, key)) for key in KEYS},
        "fixes": [remedy_document(remedy) for remedy in outlook.remedies],
        "notes": list(outlook.notes),
    }
