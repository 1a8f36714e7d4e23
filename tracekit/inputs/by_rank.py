"""The paths that a user gives, sorted into each rank's captures, logs and a config. No capture is read here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tracekit.errors import EmptyFileError, TracekitError, UnrelatedFileError
from tracekit.evidence.capture import Capture
from tracekit.evidence.graph_profile import Graph
from tracekit.evidence.job import FactSource, JobFacts, LaunchConfig
from tracekit.evidence.log import Log
from tracekit.evidence.sidecar import Sidecar
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.inputs.configs import choose_config, with_launch_config
from tracekit.inputs.folders import has_a_logs_name, list_files, rank_in_name
from tracekit.inputs.logs import choose_run, doubts_on, run_in
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.recognition import SIDECAR, peek, read
from tracekit.parsers.signatures import NotEvidenceError
from tracekit.parsers.source import Progress
from tracekit.vocabulary.note import Note, NoteKind

_LOG_TRUNCATED = NoteKind(
    "The log {name} is truncated: it was read as far as it goes, and an error may be missing.", hides_evidence=True
)
_CONFIG_OVERRULED = NoteKind("The job ran with another {key} than {name} has. The log's was used.")
_SILENT_LOG = NoteKind("{name} was read as a log, and says nothing about memory or step time.")


@dataclass
class Inputs:
    paths: Sequence[Path]
    named: set[Path] = field(default_factory=set)  # given themselves, not by their folder
    captures: dict[Path, int | None] = field(default_factory=dict)  # with the rank, where a glance shows it
    kinds: set[str | None] = field(default_factory=set)
    logs: list[Log] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)
    facts: JobFacts = field(default_factory=JobFacts)
    errors: list[TracekitError] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    doubts: list[Note] = field(default_factory=list)  # These keep a gate from passing, and are no news otherwise.
    files: list[Path] = field(default_factory=list)
    quiet_logs: list[Log] = field(default_factory=list)  # These are a job's output, with no failure and no figures.
    cut_logs: list[Path] = field(default_factory=list)
    ranks_with_an_ending: set[int | None] = field(default_factory=set)  # None stands for a log of the whole job.

    def groups(self) -> list[tuple[int | None, tuple[Path, ...]]]:
        """Captures by rank. One whose rank is not known yet stands alone, unless it is a lone other's twin."""
        ranks = sorted({rank for rank in self.captures.values() if rank is not None})
        if len(self.captures) == len(self.kinds) == 2 and len(ranks) < 2:
            return [(min(ranks, default=None), tuple(self.captures))]
        by_rank: dict[int | None, list[Path]] = {rank: [] for rank in (*ranks, None)}
        for path, rank in self.captures.items():
            by_rank[rank].append(path)
        unranked = by_rank.pop(None)
        return [*((rank, tuple(files)) for rank, files in by_rank.items()), *((None, (path,)) for path in unranked)]


def sort_inputs(
    paths: Sequence[Path],
    bounds: Bounds,
    progress: Progress | None = None,
    unreadable: Mapping[Path, TracekitError] | None = None,
) -> Inputs:
    """Sorts local files and folders. `unreadable` has the files that are known to be of no use, and why."""
    inputs, configs = Inputs(paths), []
    sidecars, launch_configs = [], []
    runs = {path.parent: run for path in paths if (run := run_in(path)) is not None}
    for path, named in list_files(path if run_in(path) is None else path.parent for path in paths).items():
        if named:
            inputs.named.add(path)
        if unreadable and path in unreadable:
            inputs.errors.append(unreadable[path])
            continue
        try:
            glance = peek(path, bounds)
            content = None if glance.capture else read(path, bounds, progress)
        except TracekitError as error:
            inputs.errors.append(error)
            continue
        if glance.capture == SIDECAR:
            sidecars.append(path)
        if glance.is_export and list(paths) != [path]:
            inputs.errors.append(NotEvidenceError(path, "tracekit's own export for Perfetto", "Give it alone"))
            continue
        if path in runs and not isinstance(content, Log):
            raise TracekitError(path, "it is not a log, and only a log holds several runs", "Give the file itself")
        if isinstance(content, Log):
            inputs.doubts += doubts_on(content, runs.get(path))
        if content is None or isinstance(content, Capture | Sidecar):
            inputs.captures[path] = rank_in_name(path) if glance.rank is None else glance.rank
            inputs.kinds.add(glance.capture)
        elif isinstance(content, DeepSpeedConfig):
            configs.append(content)
            continue
        elif isinstance(content, LaunchConfig):
            launch_configs.append(content)
        elif isinstance(content, Graph):
            inputs.graphs.append(content)
        elif not _add_log(inputs, choose_run(content, runs.get(path), inputs.notes), named):
            continue
        inputs.files.append(path)
    recorded = _recorded_config(sidecars[0], bounds) if configs and sidecars else None
    chosen = choose_config(configs, inputs.named, recorded or inputs.facts.config, inputs.files, inputs.notes)
    # A config that merely lies in the folder, as one from --write-config may, is no input and can be written again.
    inputs.files += [config.path for config in configs if config is chosen or config.path in inputs.named]
    _add_config(inputs, chosen)
    inputs.facts = with_launch_config(inputs.facts, launch_configs, inputs.named, inputs.notes)
    if not (inputs.logs or inputs.captures or inputs.graphs or inputs.cut_logs):
        _answer_for_quiet_logs(inputs)
    return inputs


def _recorded_config(sidecar: Path, bounds: Bounds) -> DeepSpeedConfig | None:
    with suppress(TracekitError):  # The rank's own task reports a damaged sidecar.
        content = read(sidecar, bounds)
        if isinstance(content, Sidecar):
            return content.facts.config
    return None


def _add_log(inputs: Inputs, log: Log, named: bool) -> bool:
    if log.is_cut_short:
        inputs.cut_logs.append(log.path)
        inputs.notes.append(_LOG_TRUNCATED(name=log.path.name))
    inputs.facts = inputs.facts.completed_by(log.facts)
    # Notes and tables of metrics mention a loss too, so a quiet file counts only by its name or the user's word.
    if log.shows_how_it_ended and (log.says_anything or named or has_a_logs_name(log.path) or "log" in log.path.stem):
        inputs.ranks_with_an_ending.add(rank_in_name(log.path))
    if not log.says_anything:
        if log.is_job_output:
            inputs.quiet_logs.append(log)
        if named:
            inputs.notes.append(_SILENT_LOG(name=log.path.name))
        return False
    rank = rank_in_name(log.path)
    messages = tuple(message if message.rank is not None else replace(message, rank=rank) for message in log.messages)
    error = replace(log.error, rank=rank) if log.error and log.error.rank is None else log.error
    inputs.logs.append(replace(log, rank=rank, messages=messages, error=error, facts=JobFacts()))
    return True


def _answer_for_quiet_logs(inputs: Inputs) -> None:
    """With nothing else to go by, that a job's output shows no failure is itself the answer."""
    damaged = [error for error in inputs.errors if not isinstance(error, UnrelatedFileError | EmptyFileError)]
    if inputs.quiet_logs and not damaged:
        inputs.logs = inputs.quiet_logs[:1]
        inputs.files += [log.path for log in inputs.quiet_logs]
        inputs.notes = [note for note in inputs.notes if note.kind is not _SILENT_LOG]


def _add_config(inputs: Inputs, own_file: DeepSpeedConfig | None) -> None:
    """Takes the user's file, completed and corrected by what the engine printed in the log."""
    facts, printed = inputs.facts, inputs.facts.config
    chosen = own_file or printed
    if chosen is None:
        return
    config = chosen.completed(printed, facts.deepspeed_version, facts.hidden_size)
    if printed and own_file:
        ran = printed.completed(None, facts.deepspeed_version, None)
        known_to_both = [key for key in ran.given if None not in (ran.get(key), config.get(key))]
        if differing := [key for key in known_to_both if ran.get(key) != config.get(key)]:
            inputs.notes.append(_CONFIG_OVERRULED(key=differing[0], name=config.path.name))
            config = replace(config, given=config.given | {key: ran.given[key] for key in differing})
    source = FactSource.CONFIG if own_file else FactSource.LOG
    inputs.facts = facts.with_overrides(source, config=config).with_defaults(source, world_size=config.world_size)
