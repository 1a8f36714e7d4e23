"""One run: its ranks' summaries, its logs and its config brought together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tracekit.detail import Detail
from tracekit.device import Device
from tracekit.errors import EmptyFileError, TracekitError, UnrelatedFileError
from tracekit.from_graphs import devices_from_graphs
from tracekit.from_logs import with_logs
from tracekit.inputs import Inputs, rank_in_name, sort_inputs
from tracekit.parsers import Progress
from tracekit.parsers.bounds import Bounds
from tracekit.rules.categories.custom import Rule, compile_rule
from tracekit.rules.findings import raise_findings
from tracekit.rules.findings.finding import Raised
from tracekit.summary import Summary, Task, examine
from tracekit.units import listed, plural
from tracekit.workers import Workers

_MESSAGES_PER_TASK = 64
_ERRORS_TOLD = 8
_LOGS = (".log", ".out", ".err", ".txt")  # an empty file has only its name to go by


@dataclass(frozen=True, eq=False)
class Run:
    name: str  # the paths, as they were given
    devices: list[Device]
    findings: list[Raised]
    notes: list[str]
    files: list[Path]
    tasks: dict[Task, list[tuple[int | None, str]]]  # with the devices that each one gave
    kept: list[Detail] | None  # only for a single rank; otherwise memory would grow with their number
    lost: dict[int, TracekitError]  # ranks of which no capture could be read

    def details(self) -> Iterator[Detail]:
        """Rank by rank, reading each one's files again if they were not kept."""
        if self.kept is not None:
            yield from self.kept
            return
        for task, devices in self.tasks.items():
            yield from _again(task) if devices else ()

    def summarised(self) -> Run:
        return replace(self, kept=None)

    def detail_of(self, device: Device) -> Detail | None:
        key = device.rank, device.name
        task = next((task for task, devices in self.tasks.items() if key in devices), None)
        found = self.kept if self.kept is not None else _again(task) if task else []
        return next((detail for detail in found if (detail.rank, detail.name) == key), None)


def _again(task: Task) -> list[Detail]:
    summary, details = examine(task)
    if not details:
        raise summary.errors[0]
    return details


def load_run(
    paths: Sequence[Path], rules: Sequence[Rule] = (), workers: Workers | None = None, progress: Progress | None = None
) -> Run:
    bounds = Bounds.from_environment()
    inputs = sort_inputs(paths, bounds, progress)
    _raise_if_unusable(inputs.errors, inputs)
    summaries, kept = _summarise(inputs, tuple(rules), bounds, workers or Workers(), progress)
    errors = [*inputs.errors, *(error for summary in summaries.values() for error in summary.errors)]
    devices = [device for summary in summaries.values() for device in summary.devices]
    _raise_if_unusable(errors, inputs, len({device.rank for device in devices}))
    if inputs.graphs and devices:
        inputs.notes.append("Graph profiles were left aside, since there are captures. Give them alone to see them.")
    devices = devices or devices_from_graphs(inputs.graphs, inputs.job)
    if not devices and not inputs.logs:
        raise next((error for error in errors if not isinstance(error, UnrelatedFileError)), _nothing(inputs))
    notes = [*inputs.notes, *_file_notes(errors, summaries, len(inputs.captures) > 1)]
    devices = sorted(with_logs(devices, inputs.logs, inputs.job, notes), key=_importance)
    notes += [note for device in devices for note in device.notes]
    used = {name for summary in summaries.values() for name in summary.rules_used}
    notes += [
        f"The rule {name} matched no allocation." for rule in rules if (name := compile_rule(rule).name) not in used
    ]
    tasks = {task: [(device.rank, device.name) for device in summary.devices] for task, summary in summaries.items()}
    name, lost = listed([str(path) for path in paths]), _lost_ranks(errors, inputs, tasks)
    return Run(name, devices, raise_findings(devices), list(dict.fromkeys(notes)), inputs.files, tasks, kept, lost)


def _lost_ranks(
    errors: Sequence[TracekitError], inputs: Inputs, tasks: dict[Task, list[tuple[int | None, str]]]
) -> dict[int, TracekitError]:
    read = {rank for devices in tasks.values() for rank, _ in devices}
    broken = {Path(error.path): error for error in errors if not isinstance(error, UnrelatedFileError)}
    captures = {path: error for path, error in broken.items() if path in inputs.captures or path.suffix not in _LOGS}
    ranks = {inputs.captures.get(path, rank_in_name(path)): error for path, error in captures.items()}
    return {rank: error for rank, error in ranks.items() if rank is not None and rank not in read and read}


def _summarise(
    inputs: Inputs, rules: tuple[Rule, ...], bounds: Bounds, workers: Workers, progress: Progress | None
) -> tuple[dict[Task, Summary], list[Detail] | None]:
    messages = [message for log in inputs.logs for message in log.messages]
    groups = inputs.groups()
    job = replace(inputs.job, ranks_seen=max((rank or 0 for rank, _ in groups), default=0) + 1)

    def task(rank: int | None, files: tuple[Path, ...]) -> Task:
        own = [message for message in messages if None in (rank, message.rank) or message.rank == rank]
        return Task(files, rank, Path.cwd(), job, tuple(own[-_MESSAGES_PER_TASK:]), rules, bounds)

    def done(finished: Task) -> None:
        for path in finished.files:
            if progress:
                with suppress(OSError):
                    progress(path, path.stat().st_size)

    tasks = [task(*group) for group in groups]
    if len(tasks) == 1 and not workers.scheduler:
        summary, details = examine(tasks[0], progress)
        return {tasks[0]: summary}, details
    summaries = dict(zip(tasks, workers.summarise(tasks, done), strict=True)) if tasks else {}
    # Files that gave no rank at a glance may have turned out to share one.
    by_rank: dict[int | None, list[Task]] = {}
    for one, summary in summaries.items():
        if summary.devices:
            by_rank.setdefault(summary.devices[0].rank, []).append(one)
    shared = {rank: found for rank, found in by_rank.items() if len(found) > 1}
    if any(sum(one.rank is None for one in found) > 1 for found in shared.values()):
        inputs.notes.append(
            "Files that name no rank were taken for one rank where they use the same GPU. "
            "If they are of different ranks, put rankN in their names."
        )
    again = [task(rank, tuple(path for one in found for path in one.files)) for rank, found in shared.items()]
    summaries = {
        one: summary for one, summary in summaries.items() if not any(one in found for found in shared.values())
    }
    return summaries | dict(zip(again, workers.summarise(again, done) if again else [], strict=True)), None


def _raise_if_unusable(errors: Sequence[TracekitError], inputs: Inputs, ranks_read: int | None = None) -> None:
    """A named file must be usable, unless it is one rank among others. In a folder it costs a note."""
    for error in errors:
        path = Path(error.path)
        one_rank = path.is_file() and (path in inputs.captures or rank_in_name(path) is not None)
        if isinstance(error, EmptyFileError) and inputs.files:  # a pattern may well catch a log with nothing in it
            continue
        if path in inputs.named and not (
            one_rank and len(inputs.named) > 1 and ranks_read != 0 and _has_peers(path, inputs)
        ):
            raise error


def _has_peers(path: Path, inputs: Inputs) -> bool:
    own = inputs.captures.get(path, rank_in_name(path))
    others = [rank for other, rank in inputs.captures.items() if other != path]
    return len(others) > 1 if own is None else any(rank not in (own, None) for rank in others)


def _file_notes(errors: Sequence[TracekitError], summaries: dict[Task, Summary], several: bool) -> Iterator[str]:
    broken = [error for error in errors if not isinstance(error, UnrelatedFileError)]
    yield from (f"Left out {error}" for error in broken[:_ERRORS_TOLD])
    if more := [Path(error.path).name for error in broken[_ERRORS_TOLD:]]:
        yield f"Left out {plural(len(more), 'more unreadable file')}: {listed(more)}."
    if other := [Path(error.path).name for error in errors if isinstance(error, UnrelatedFileError)]:
        yield f"Passed over {plural(len(other), 'file')} of other kinds: {listed(other)}."
    files_of: dict[str, list[str]] = {}
    for path, note in (entry for summary in summaries.values() for entry in summary.notes):
        files_of.setdefault(note, []).append(path.name)
    yield from (f"{listed(names)}: {note}" if several and names[0] else note for note, names in files_of.items())


def _nothing(inputs: Inputs) -> TracekitError:
    path, config = inputs.paths[0], inputs.job.config
    remedy = "Give a torch profiler trace, a memory snapshot, or the job's log"
    if path.is_dir():
        remedy = "Give a folder with a torch profiler trace or a memory snapshot"
        return TracekitError(path, "the folder holds no trace or snapshot, and no log with figures", remedy)
    if config:
        return TracekitError(config.path, "a DeepSpeed config says nothing about memory by itself", remedy)
    return TracekitError(path, "neither a capture nor a log with an out-of-memory message or other figures", remedy)


def _importance(device: Device) -> tuple[bool, bool, bool, int, int, str]:
    peak = device.peak.size if device.peak else 0
    return not device.failed, device.oom is None, not device.is_gpu, -peak, device.rank or 0, device.name
