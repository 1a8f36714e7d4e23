"""Why a gate that did not trip cannot pass either: the input is incomplete, or does not show what it is about."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tracekit.device import Detail, Device, main_devices, shown_devices
from tracekit.errors import TracekitError
from tracekit.findings.finding import Check
from tracekit.findings.needs import Need
from tracekit.gates.gate import Gate, Outcome, Result, is_about_one_run
from tracekit.parsers.signatures import STORE_AGAIN
from tracekit.prose import listed, plural
from tracekit.runs import per_rank
from tracekit.runs.run import Run

_GIVE_ALL = "Give the whole run, or name one rank's files to judge that rank alone"
_NAME_THE_FILES = "Give the whole run, or name only the files to judge"


@dataclass(frozen=True)
class Doubt:
    """One such reason, with what the user can do about it."""

    cause: str
    remedy: str
    path: str | None = None  # This is the file that is at fault, if one is.

    def not_judged(self, gate: Gate) -> Outcome:
        if self.path:
            refusal = TracekitError(self.path, self.cause, self.remedy)
            return Outcome(gate, Result.NOT_JUDGED, f"{self.path}: {self.cause}", refusal)
        return Outcome(gate, Result.NOT_JUDGED, self.cause, gate.refusal(self.cause, self.remedy))


def on_files(run: Run) -> Iterator[Doubt]:
    """Yields a doubt for each rank or file that is missing, damaged or cut short."""
    for error in run.lost.values():
        yield Doubt(f"a gate needs every rank, and {error.cause}", error.remedy, error.path)
    for error in run.coverage.damaged:
        yield Doubt(f"a gate needs every file, and {error.cause}", error.remedy, error.path)
    for note in run.coverage.partial:
        yield Doubt(f"a gate needs all of {run.name}. {str(note).removesuffix('.')}", _NAME_THE_FILES)


def on_storage(run: Run, check: Check | None) -> Iterator[Doubt]:
    """Yields a doubt if an earlier tracekit stored the run, without what the gate needs."""
    if run.devices[0].detail is Detail.TOTALS:
        cause = "a gate needs the noise and the settings of a run, and an earlier tracekit stored only its totals"
        yield Doubt(cause, STORE_AGAIN, run.name)
    if check and is_about_one_run(check) and not run.was_checked_by(check):
        yield Doubt(f"the tracekit that stored it did not look for {check.code}", STORE_AGAIN, run.name)


def on_ranks_of_other(run: Run, other: Run) -> Iterator[Doubt]:
    """Yields a doubt if the run lacks a rank that the other one has, unless its world size shows that it had fewer."""
    world_size = max(device.facts.certain.world_size or 0 for device in run.devices)
    ours, theirs = ({device.rank for device in one.devices if device.rank is not None} for one in (run, other))
    # Single captures may be of any rank, or have theirs guessed from the GPU's index.
    if len(theirs) < 2:
        return
    if absent := [str(rank) for rank in sorted(theirs - ours) if not world_size or rank < world_size]:
        cause = f"a gate needs every rank, and {run.name} lacks rank {listed(absent)}, which the other run has"
        yield Doubt(cause, "Give the same ranks of both, or a log or trace that shows that this job had fewer")


def on_failure(run: Run) -> Iterator[Doubt]:
    """Yields a doubt if the run failed, since whatever the gate is about may have been yet to come."""
    if run.ending:
        cause = f"{run.name} ends in {run.ending}, so it shows only how far it got"
        yield Doubt(cause, "Run without --fail-on to see why, or gate on out-of-memory, host-oom-kill and job-error")


def on_log_gaps(run: Run) -> Iterator[Doubt]:
    """Yields a doubt if the run's figures come from a log whose middle was cut out."""
    measured_by_logs = (device.log for device in run.devices if device.logged_time or not device.footprint)
    if any(log and log.has_gap for log in measured_by_logs):
        cause = f"the log of {run.name} lacks its middle, so some steps are unknown"
        yield Doubt(cause, "Give the job's whole output, or name the captures alone to judge only their steps")


def on_evidence(run: Run, needs: Iterable[Need]) -> Iterator[Doubt]:
    """Yields a doubt for each kind of evidence in `needs` that the run, or one of its ranks, lacks."""
    devices = main_devices(run.devices)
    for need in needs:
        showing = {device.rank for device in shown_devices(run.devices) if _meets(run, device, need)}
        lacking = [device for device in devices if device.rank not in showing]
        if per_rank.CAPTURE_NOT_USED in run.coverage.remarks and not need.fullest_is_enough:
            cause = f"{run.name} has several captures of one rank, and only the fullest is read"
            yield Doubt(cause, "Judge them one at a time, by naming their files")
        elif len(lacking) == len(devices):
            yield Doubt(f"{run.name} does not show {need.what}", f"{need.remedy}, or drop this gate")
        elif lacking and not need.one_rank_is_enough:
            yield Doubt(f"{run.name} does not show {need.what} for {lacking[0].label()}", _GIVE_ALL)
        elif len(devices) < need.least_ranks:
            cause = f"this gate compares ranks, and {run.name} has {plural(len(devices), 'rank')}"
            yield Doubt(cause, "Give the captures of every rank, or drop this gate")


def _meets(run: Run, device: Device, need: Need) -> bool:
    """Tells whether the device's captures, or where that is enough its rank's log, give the evidence."""
    logged = run.coverage.logged_ranks
    has_log = None in logged or device.rank in logged or (device.rank is None and bool(logged))
    is_shown = need.is_shown_by(device) and need.ruled_out_by not in run.coverage.remarks
    return is_shown or (need.log_is_enough and has_log)


def one_rank_caveat(run: Run) -> str:
    """Returns the words to add to a pass if only one rank of a larger job was given, and otherwise none."""
    first, *others = main_devices(run.devices)
    world_size = first.facts.certain.world_size or 1
    return f" (judged on 1 of {world_size} ranks)" if world_size > 1 and not others else ""
