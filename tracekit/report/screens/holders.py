"""The Python references that hold the memory: the table under a verdict, and the report of `tracekit.holders()`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracekit.evidence.walk import Walk
from tracekit.memory.holders import Holder
from tracekit.oom.request import spelled_tensor
from tracekit.prose import plural
from tracekit.report.blocks import LEAST_SHOWN, Block, Headline, Notes, Row, Table, unit_for
from tracekit.runs import caveats
from tracekit.units import format_bytes
from tracekit.vocabulary import holder_kinds
from tracekit.vocabulary.note import NoteKind

# At most this many holders get a row, and only with at least this share of the total. Both are chosen by eye.
_SHOWN = 5
_LEAST_SHARE = 0.02
# `tracekit.holders()` shows more of them than a verdict does.
_SHOWN_WHEN_ASKED = 15
_LEAST_SHARE_WHEN_ASKED = 0.002
_NOUNS = {
    holder_kinds.WEIGHTS: "weight",
    holder_kinds.BUFFERS: "buffer",
    holder_kinds.GRADIENTS: "gradient",
}

_COLLECTING_FREES = NoteKind("garbage is in a reference cycle that no variable leads to, and gc.collect() frees it")
_LAST_ERROR_HOLDS = NoteKind(
    "the last error keeps the variables of the calls that it ended; to let go of them, run a cell that divides by "
    "zero, and then gc.collect()"
)


def blocks(walk: Walk, holders: Sequence[Holder]) -> Iterator[Block]:
    total = sum(holder.size for holder in holders)
    yield Headline(f"{format_bytes(total)} of tensors are alive on {walk.device}", "info")
    yield holders_table(holders, _SHOWN_WHEN_ASKED, _LEAST_SHARE_WHEN_ASKED)
    found = [holder.found for holder in holders[:_SHOWN_WHEN_ASKED] if holder.found]
    notes = []
    if any(one.reach == holder_kinds.GARBAGE for one in found):
        notes.append(_COLLECTING_FREES())
    if any(one.path.startswith("sys.last_") for one in found):
        notes.append(_LAST_ERROR_HOLDS())
    if walk.stopped_by:
        notes.append(caveats.STOPPED_EARLY(limit=walk.stopped_by, count=walk.objects))
    yield Notes([str(note) for note in notes])


def holders_table(holders: Sequence[Holder], most: int = _SHOWN, least_share: float = _LEAST_SHARE) -> Table:
    total = sum(holder.size for holder in holders)
    unit, name = unit_for(total)
    units = iter([name])  # Only the first row names the unit.

    def row(label: str, size: int, remark: str = "") -> Row:
        return Row(label, (f"{size / unit:.2f} {next(units, ''):<{len(name)}}",), remark)

    shown = [holder for holder in holders[:most] if holder.size >= least_share * total]
    rows = [row(holder.path or "(no Python reference)", holder.size, _remark(holder)) for holder in shown]
    if (rest := total - sum(holder.size for holder in shown)) >= LEAST_SHOWN * unit:
        rows.append(row("everything else", rest))
    return Table(rows)


def _remark(holder: Holder) -> str:
    """Describes a holder's tensors, such as how many there are and their shape."""
    found = holder.found
    if found is None:
        return "" if holder.path else "torch's own, such as workspaces and gradients in flight"
    noun = "view" if holder.used is not None else _NOUNS.get(found.holds, "tensor")
    what = plural(holder.count, noun) + (" saved for backward" if found.holds == holder_kinds.GRAPH else "")
    if holder.shape is not None and found.holds != holder_kinds.GRAPH:
        what += f", {spelled_tensor(holder.shape, holder.dtype)}"
    if holder.used is not None:
        what += f", which need only {format_bytes(holder.used)}"
    if found.role == holder_kinds.FROZEN:
        what += ", frozen"
    if found.also and 2 * holder.shared > holder.size and found.holds not in holder_kinds.OF_A_MODEL:
        what += f", also held by {found.also}"
    if holder.per_pass:
        what += f", {format_bytes(holder.per_pass)} more each pass"
    return f"in {found.function}(): {what}" if found.function else what
