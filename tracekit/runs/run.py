"""A run once it is analysed: its devices, findings and notes, and the way back to each device's tables."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tracekit.device import Device, shown_devices
from tracekit.errors import TracekitError
from tracekit.findings import host_oom_kill, job_error, raised_by
from tracekit.findings.finding import Check, Finding
from tracekit.inputs.workspace import Workspace
from tracekit.memory.device_tables import DeviceTables
from tracekit.prose import listed
from tracekit.runs.missing_ranks import Coverage
from tracekit.runs.per_rank import RankTask, analyze_rank
from tracekit.runs.timeline import MemoryTimeline
from tracekit.vocabulary.note import Note

# The findings, besides an out-of-memory error, that say how a job ended, each with the words for that ending.
ENDINGS = {host_oom_kill.CHECK.code: "a kill by signal 9", job_error.CHECK.code: "another error"}


@dataclass(frozen=True, eq=False)
class Run:
    name: str  # the paths, as they were given
    devices: list[Device]  # the most important first: one that failed, or else the fullest GPU
    findings: list[Finding]
    notes: list[Note]
    files: list[Path]
    tasks: dict[RankTask, list[tuple[int | None, str]]]  # with the devices that each one gave
    kept_tables: list[DeviceTables] | None  # only for a single rank, or memory would grow with the number of ranks
    lost: dict[int, TracekitError]  # ranks of which no capture could be read
    coverage: Coverage
    workspace: Workspace  # It holds the files of archives and streams, for as long as the run lives.

    @property
    def ending(self) -> str | None:
        """Names the failure that the run ends in, if it does."""
        if self.devices[0].failed:
            return "an out-of-memory error"
        errors = [finding.code for finding in self.findings if finding.claim.severity == "error"]
        return next((ENDINGS[code] for code in errors if code in ENDINGS), None)

    def raised_by(self, check: Check) -> list[Finding]:
        """Returns all that one check finds, even what the report drops beside another finding."""
        return raised_by(check, self.devices)

    def was_checked_by(self, check: Check) -> bool:
        """Tells whether the lack of a check's finding means anything. A stored run may be older than the check."""
        return True

    def all_tables(self) -> Iterator[DeviceTables]:
        """Yields the tables rank by rank, and reads each one's files again if they were not kept."""
        if self.kept_tables is not None:
            yield from self.kept_tables
            return
        for task, devices in self.tasks.items():
            yield from self._read_again(task) if devices else ()

    def without_tables(self) -> Run:
        """Returns the run without its large tables, which are then read again if they are needed."""
        return replace(self, kept_tables=None)

    def tables_of(self, device: Device) -> DeviceTables | None:
        """Returns one device's tables, or None if it has no capture. Its files may be read again."""
        key = device.rank, device.name
        task = next((task for task, devices in self.tasks.items() if key in devices), None)
        found = self.kept_tables if self.kept_tables is not None else self._read_again(task) if task else []
        return next((tables for tables in found if (tables.rank, tables.name) == key), None)

    def _read_again(self, task: RankTask) -> list[DeviceTables]:
        summary, tables = analyze_rank(task)
        if not tables:
            raise self.workspace.renamed(summary.errors[0])
        return tables


def timeline_of(run: Run, device: Device) -> MemoryTimeline | None:
    """Returns the device's timeline, or None if no capture holds its memory."""
    tables = run.tables_of(device) if device.footprint else None
    return MemoryTimeline(device, tables, tables.memory) if tables and tables.memory else None


def main_timeline(run: Run) -> MemoryTimeline | None:
    """Returns the timeline of the most important device that has one."""
    return next((found for device in shown_devices(run.devices) if (found := timeline_of(run, device))), None)


def choose_devices(run: Run, rank: int | None, name: str | None) -> list[Device]:
    """Returns the devices that match, most important first."""
    found = [device for device in run.devices if rank in (None, device.rank) and name in (None, device.name)]
    if not found:
        wanted = ", ".join(
            f"{noun} {value!r}" for noun, value in (("rank", rank), ("device", name)) if value is not None
        )
        known = listed([f"({device.label()})" for device in run.devices], 8)
        raise TracekitError(run.name, f"the run has no {wanted}", f"Choose from {known}")
    return found
