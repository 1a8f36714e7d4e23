"""From the user's paths to a `Run`: the ranks are analysed, and joined with the logs and the config."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tracekit.device import Device
from tracekit.errors import EmptyFileError, TracekitError, UnrelatedFileError
from tracekit.findings import raise_findings
from tracekit.inputs import subfolders
from tracekit.inputs.by_rank import Inputs, sort_inputs
from tracekit.inputs.folders import rank_in_name
from tracekit.inputs.sources import PathOrUrl
from tracekit.inputs.workspace import ARCHIVE_TRUNCATED, Workspace, name_of
from tracekit.memory.device_tables import DeviceTables
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.signatures import NotEvidenceError
from tracekit.parsers.source import Progress
from tracekit.prose import listed
from tracekit.rules.custom import Rule, compile_rule
from tracekit.runs import missing_ranks
from tracekit.runs.graph_devices import devices_from_graphs
from tracekit.runs.log_devices import with_logs
from tracekit.runs.missing_ranks import as_damage, coverage_of, lost_ranks, notes_on_missing
from tracekit.runs.per_rank import RankSummary, RankTask, analyze_rank
from tracekit.runs.run import Run
from tracekit.runs.workers import Workers
from tracekit.vocabulary import causes
from tracekit.vocabulary.note import Importance, Note, NoteKind

_MESSAGES_PER_TASK = 64
_ERRORS_SHOWN = 8

_LEFT_OUT = NoteKind("Left out {error}", Importance.DECISIVE)
_MORE_LEFT_OUT = NoteKind("Left out {count:plural more unreadable file}: {names:list}.", Importance.DECISIVE)
_PASSED_OVER = NoteKind(
    "Passed over {count:plural file} of other kinds: {names:list}.", Importance.ROUTINE, shown_in_diff=False
)
_RANKS_GUESSED = NoteKind(
    "Files that name no rank were taken for one rank where they use the same GPU. If they are of different ranks,"
    " put rankN in their names.",
    Importance.DECISIVE,
)
_GRAPHS_LEFT_ASIDE = NoteKind("Graph profiles were left aside, since there are captures. Give them alone to see them.")
_RULES_NOT_APPLIED = NoteKind("It keeps the categories that it was stored with. Store it with the same --rules.")
_UNUSED_RULE = NoteKind("The rule {name} matched no allocation.")


def load_run(
    paths: Sequence[PathOrUrl],
    rules: Sequence[Rule] = (),
    workers: Workers | None = None,
    progress: Progress | None = None,
    workspace: Workspace | None = None,
    for_diff: bool = False,
) -> Run:
    """Reads a run from files, folders, archives, URLs and standard input. The run keeps the workspace.

    With `for_diff`, a stored analysis is read too. That run has only what a diff and its gates need.
    """
    workspace = workspace or Workspace()
    try:
        with workspace.naming():
            return _load(paths, rules, workers or Workers(), progress, workspace, for_diff)
    except BaseException:
        workspace.close()  # A traceback that is kept, as in a notebook, would keep the folder too.
        raise


def _load(
    paths: Sequence[PathOrUrl],
    rules: Sequence[Rule],
    workers: Workers,
    progress: Progress | None,
    workspace: Workspace,
    for_diff: bool,
) -> Run:
    bounds = Bounds.from_environment()
    located = [workspace.locate(path, bounds) for path in paths]
    inputs = sort_inputs([one.path for one in located], bounds, progress, workspace.unreadable)
    inputs.notes[:0] = [note for one in located for note in one.notes]
    name, archives = listed([name_of(path) for path in paths]), [one.archive for one in located if one.archive]
    if for_diff:
        from tracekit.runs.stored import load_stored, stored_file

        if (path := stored_file(inputs)) and not subfolders.with_captures(inputs, bounds):
            stored = load_stored(path, name, [path, *archives], bounds, workspace)
            return replace(stored, notes=[*stored.notes, _RULES_NOT_APPLIED()]) if rules else stored
    _raise_if_unusable(inputs.errors, inputs)
    workers = replace(workers, temporary_folder=workspace.folder)
    summaries, kept_tables = _analyze_ranks(inputs, tuple(rules), bounds, workers, progress)
    errors = [as_damage(error, inputs) for error in inputs.errors]
    errors += [error for summary in summaries.values() for error in summary.errors]
    devices = [device for summary in summaries.values() for device in summary.devices]
    _raise_if_unusable(errors, inputs, len({device.rank for device in devices}))
    lost = {rank: workspace.renamed(error) for rank, error in lost_ranks(errors, inputs, devices).items()}
    if devices:
        inputs.notes += notes_on_missing(inputs, devices, list(lost))
    unread = subfolders.with_captures(inputs, bounds)
    inputs.notes += subfolders.notes_on_subfolders(inputs, unread, bounds, workspace.shown)
    if inputs.graphs and devices:
        inputs.notes.append(_GRAPHS_LEFT_ASIDE())
    devices = devices or devices_from_graphs(inputs.graphs, inputs.facts)
    if not devices and not inputs.logs:
        broken = (error for error in errors if not isinstance(error, UnrelatedFileError))
        raise next(broken, _nothing_usable(inputs, unread))
    errors = [workspace.renamed(error) for error in errors]
    coverage = coverage_of(inputs, devices, errors, [note for one in summaries.values() for note in one.notes])
    notes = [*inputs.notes, *_file_notes(errors, summaries, len(inputs.captures) > 1)]
    devices = sorted(with_logs(devices, inputs.logs, inputs.facts, notes), key=_importance)
    notes += [note for device in devices for note in device.notes]
    used = {name for summary in summaries.values() for name in summary.rules_used}
    notes += [_UNUSED_RULE(name=name) for rule in rules if (name := compile_rule(rule).name) not in used]
    tasks = {task: [(device.rank, device.name) for device in summary.devices] for task, summary in summaries.items()}
    files = [*inputs.files, *archives]
    findings = raise_findings(devices)
    notes = list(dict.fromkeys(notes))
    return Run(name, devices, findings, notes, files, tasks, kept_tables, lost, coverage, workspace)


def _analyze_ranks(
    inputs: Inputs, rules: tuple[Rule, ...], bounds: Bounds, workers: Workers, progress: Progress | None
) -> tuple[dict[RankTask, RankSummary], list[DeviceTables] | None]:
    """Returns each task's summary. A single rank is analysed in this process, and its tables are returned too."""
    messages = [message for log in inputs.logs for message in log.messages]
    groups = inputs.groups()
    facts = replace(inputs.facts, ranks_seen=max((rank or 0 for rank, _ in groups), default=0) + 1)

    def task(rank: int | None, files: tuple[Path, ...]) -> RankTask:
        own = [message for message in messages if None in (rank, message.rank) or message.rank == rank]
        return RankTask(files, rank, Path.cwd(), facts, tuple(own[-_MESSAGES_PER_TASK:]), rules, bounds)

    def done(finished: RankTask) -> None:
        for path in finished.files:
            if progress:
                with suppress(OSError):
                    progress(path, path.stat().st_size)

    tasks = [task(*group) for group in groups]
    if len(tasks) == 1 and not workers.scheduler:
        summary, tables = analyze_rank(tasks[0], progress)
        return {tasks[0]: summary}, tables
    summaries = dict(zip(tasks, workers.summarise(tasks, done), strict=True)) if tasks else {}
    # Files that gave no rank at a glance may have turned out to share one.
    by_rank: dict[int | None, list[RankTask]] = {}
    for one, summary in summaries.items():
        if summary.devices:
            by_rank.setdefault(summary.devices[0].rank, []).append(one)
    shared = {rank: found for rank, found in by_rank.items() if len(found) > 1}
    if any(sum(one.rank is None for one in found) > 1 for found in shared.values()):
        inputs.notes.append(_RANKS_GUESSED())
    again = [task(rank, tuple(path for one in found for path in one.files)) for rank, found in shared.items()]
    summaries = {
        one: summary for one, summary in summaries.items() if not any(one in found for found in shared.values())
    }
    return summaries | dict(zip(again, workers.summarise(again, done) if again else [], strict=True)), None


def _raise_if_unusable(errors: Sequence[TracekitError], inputs: Inputs, ranks_read: int | None = None) -> None:
    """Raises the error of a file that the user named, unless it is one rank among others.

    A bad file that was only found in a folder gets a note instead.
    """
    for error in errors:
        path = Path(error.path)
        one_rank = os.path.lexists(path) and (path in inputs.captures or rank_in_name(path) is not None)
        # A pattern may well catch a script, a report, or a log with nothing in it.
        if isinstance(error, EmptyFileError | NotEvidenceError) and inputs.files:
            continue
        if path in inputs.named and not (
            one_rank and len(inputs.named) > 1 and ranks_read != 0 and _has_other_ranks(path, inputs)
        ):
            raise error


def _has_other_ranks(path: Path, inputs: Inputs) -> bool:
    own = inputs.captures.get(path, rank_in_name(path))
    others = [rank for other, rank in inputs.captures.items() if other != path]
    return len(others) > 1 if own is None else any(rank not in (own, None) for rank in others)


def _file_notes(
    errors: Sequence[TracekitError], summaries: dict[RankTask, RankSummary], several: bool
) -> Iterator[Note]:
    """Yields the notes on files that were left out or repaired. With `several` captures, each names its files."""
    broken = [error for error in errors if not isinstance(error, UnrelatedFileError)]
    yield from (_LEFT_OUT(error=str(error)) for error in broken[:_ERRORS_SHOWN])
    if more := tuple(Path(error.path).name for error in broken[_ERRORS_SHOWN:]):
        yield _MORE_LEFT_OUT(count=len(more), names=more)
    if other := tuple(Path(error.path).name for error in errors if isinstance(error, UnrelatedFileError)):
        yield _PASSED_OVER(count=len(other), names=other)
    files_of: dict[Note, list[str]] = {}
    for summary in summaries.values():
        for path, note in summary.notes:
            files_of.setdefault(note, []).extend([path.name] if path else [])
    for note, names in files_of.items():
        yield missing_ranks.NOTE_ABOUT_FILES(names=tuple(names), note=note) if several and names else note


def _nothing_usable(inputs: Inputs, unread: Sequence[Path]) -> TracekitError:
    """Returns the error for input that holds no capture, and no log with figures."""
    path, config = inputs.paths[0], inputs.facts.config
    remedy = "Give a torch profiler trace, a memory snapshot, or the job's log"
    if inputs.cut_logs:
        cause = "the file is truncated, and what is left says nothing about memory or step time"
        return TracekitError(inputs.cut_logs[0], cause, "Copy it again, unless the job was killed or is still running")
    if any(note.kind is ARCHIVE_TRUNCATED for note in inputs.notes):
        return TracekitError(path, "the archive is truncated before any capture or log", "Copy it again")
    if inputs.facts.model_config:
        cause = "there is a model's config, and no capture or log of a run"
        return TracekitError(path, cause, "Give it to tracekit plan, to predict a job that has not run")
    if path.is_dir():
        remedy = "Give a folder with a torch profiler trace or a memory snapshot"
        if unread:
            remedy += f", such as {listed([str(folder) for folder in unread])}"
        elif inputs.errors:
            other = inputs.errors[0]
            remedy += f" ({Path(other.path).name} is {other.cause})"
        return TracekitError(path, "the folder holds no trace or snapshot, and no log with figures", remedy)
    if config:
        return TracekitError(config.path, "a DeepSpeed config says nothing about memory by itself", remedy)
    return TracekitError(path, "neither a capture nor a log with an out-of-memory message or other figures", remedy)


def _importance(device: Device) -> tuple[bool, bool, bool, int, bool, int, str]:
    """Sorts devices: a failure first, then an error that was caught, then GPUs by their peaks."""
    peak = device.peak.size if device.peak else 0
    says_less = device.oom is not None and device.oom.cause == causes.UNDETERMINED
    return not device.failed, device.oom is None, not device.is_gpu, -peak, says_less, device.rank or 0, device.name
