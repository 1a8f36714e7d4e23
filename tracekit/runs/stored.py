"""A run made from the JSON that `tracekit analyze` printed for it, to be one side of a diff."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.findings import no_memory_events
from tracekit.findings.finding import Check, Claim, Finding
from tracekit.findings.stored import StoredDevice
from tracekit.fixes.instructions import Instruction
from tracekit.inputs.by_rank import Inputs
from tracekit.inputs.workspace import Workspace
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.signatures import StoredAnalysisError
from tracekit.parsers.stored import shape
from tracekit.parsers.stored.reader import damaged, read_analysis
from tracekit.prose import listed
from tracekit.runs.missing_ranks import REMARKS, Coverage, may_be_evidence
from tracekit.runs.run import Run
from tracekit.runs.stored_devices import devices_of
from tracekit.settings import parse_changes
from tracekit.vocabulary.edits import Edit
from tracekit.vocabulary.note import Importance, Note, NoteKind

_ONLY_TOTALS = NoteKind(
    "An earlier tracekit stored only its totals. They are taken to be measured as the other run's are, and with as"
    " much noise. For causes, settings and gates, store it again.",
    Importance.DECISIVE,
)
_NOTHING_KNOWN = shape.Coverage(checks=[], lost=[], damaged=[], partial=[], logged_ranks=[], remarks=[])


@dataclass(frozen=True, eq=False)
class StoredRun(Run):
    """A run whose captures are gone. It has no tables, and its findings are those that were stored."""

    raised: Sequence[Finding]  # These include the ones that its report left out.
    checks: frozenset[str]  # The tracekit that stored it looked for the findings with these codes.

    def raised_by(self, check: Check) -> list[Finding]:
        return [finding for finding in self.raised if finding.code == check.code]

    def was_checked_by(self, check: Check) -> bool:
        return check.code in self.checks


def stored_file(inputs: Inputs) -> Path | None:
    """Returns the stored analysis among the inputs, unless there is other evidence. Beside that it may be stale."""
    has_evidence = inputs.captures or inputs.graphs or inputs.logs or inputs.quiet_logs or inputs.cut_logs
    found = [Path(error.path) for error in inputs.errors if isinstance(error, StoredAnalysisError)]
    if not found or has_evidence or any(map(may_be_evidence, inputs.errors)):
        return None
    if len(found) > 1:
        cause = f"it holds several stored analyses: {listed([path.name for path in found])}"
        raise TracekitError(inputs.paths[0], cause, "Name the one to compare")
    return found[0]


def load_stored(path: Path, name: str, files: list[Path], bounds: Bounds, workspace: Workspace) -> StoredRun:
    analysis = read_analysis(path, bounds)
    baseline = analysis.baseline
    stored = baseline.raised if baseline else _of_first_device(analysis.findings)
    try:
        claims = [_claim(one, analysis.findings) for one in stored]
    except TracekitError as error:
        raise damaged(path, f"a fix sets {error.path}: {error.cause}") from error
    devices = _with_claims(devices_of(path, analysis), stored, claims)
    if not baseline:
        devices[0] = replace(devices[0], lacks_history=no_memory_events.CHECK.code in devices[0].claims)
    raised = [Finding(one.code, devices[one.device], claim) for one, claim in zip(stored, claims, strict=True)]
    reported = {one.finding: found for one, found in zip(stored, raised, strict=True) if isinstance(one.finding, int)}
    if devices[0].failed and not reported:
        raise damaged(path, "no finding explains its failure")
    importances = dict(enumerate(baseline.note_importance if baseline else ()))
    notes = [_as_stored(text, importances.get(position)) for position, text in enumerate((baseline or analysis).notes)]
    coverage = baseline.coverage if baseline else _NOTHING_KNOWN
    return StoredRun(
        name=name,
        devices=list(devices),
        findings=[reported[position] for position in sorted(reported)],
        notes=notes if baseline else [_ONLY_TOTALS(), *notes],
        files=files,
        tasks={},
        kept_tables=None,
        lost={one.rank or 0: _error(one) for one in coverage.lost},
        coverage=Coverage(
            damaged=tuple(map(_error, coverage.damaged)),
            partial=tuple(_as_stored(text, "decisive") for text in coverage.partial),
            logged_ranks=frozenset(coverage.logged_ranks),
            remarks=frozenset(REMARKS[remark] for remark in coverage.remarks),
        ),
        workspace=workspace,
        raised=raised,
        checks=frozenset(coverage.checks),
    )


def _as_stored(text: str, importance: str | None) -> Note:
    return NoteKind("{text}", Importance[importance.upper()] if importance else Importance.USUAL)(text=text)


def _of_first_device(findings: Sequence[shape.Finding]) -> list[shape.Raised]:
    return [shape.Raised(finding.code, 0, 0, 0, position) for position, finding in enumerate(findings)]


def _with_claims(
    devices: Sequence[StoredDevice], stored: Sequence[shape.Raised], claims: Sequence[Claim]
) -> list[StoredDevice]:
    by_device: defaultdict[int, dict[str, Claim]] = defaultdict(dict)
    for one, claim in zip(stored, claims, strict=True):
        by_device[one.device].setdefault(one.code, claim)
    return [replace(device, claims=by_device[position]) for position, device in enumerate(devices)]


def _claim(raised: shape.Raised, reported: Sequence[shape.Finding]) -> Claim:
    finding = reported[raised.finding] if isinstance(raised.finding, int) else raised.finding
    lines = _lines(finding.fix)
    instructions = map(Instruction, lines) if finding.fixes is None else map(_instruction, finding.fixes)
    return Claim(
        finding.severity,
        finding.title,
        _lines(finding.evidence),
        fixes=(),
        wont_help=_lines(finding.wont_help),
        ms=raised.ms,
        size=raised.size,
        rank=finding.rank,
        doubts=tuple(raised.doubts),
        worded=tuple(instructions),
    )


def _lines(text: str) -> tuple[str, ...]:
    return tuple(text.split("\n")) if text else ()


def _instruction(fix: shape.Fix) -> Instruction:
    return Instruction(
        claim=fix.claim,
        edits=tuple(Edit(edit.where, edit.code, edit.detail or "") for edit in fix.edits),
        source=fix.source,
        caveats=tuple(fix.caveats),
        gain=fix.gain,
        cost=fix.cost,
        changes=parse_changes(fix.set),
        saves_bytes=fix.saves_bytes,
        saves_ms=fix.saves_ms,
        peak=fix.peak_bytes,
        fits=fix.fits,
    )


def _error(damage: shape.Damage) -> TracekitError:
    return TracekitError(damage.path, damage.cause, damage.remedy)
