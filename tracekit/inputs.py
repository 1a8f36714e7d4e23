"""The paths that a user gives, sorted into each rank's captures, logs and a config. No capture is read here."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tracekit.capture import Capture
from tracekit.ds_config import DeepSpeedConfig
from tracekit.errors import TracekitError
from tracekit.graph import Graph
from tracekit.logged import Job, Log
from tracekit.parsers import Progress, peek, read
from tracekit.parsers.bounds import Bounds
from tracekit.sidecar import Sidecar

_RANK_IN_NAME = re.compile(r"(?i)(?<!lora)(?<!lora[-_ ])(local[-_ ]?)?rank[-_ =]?(\d{1,7})(?!\d)")


@dataclass
class Inputs:
    paths: Sequence[Path]
    named: set[Path] = field(default_factory=set)  # given themselves, not by their folder
    captures: dict[Path, int | None] = field(default_factory=dict)  # with the rank, where a glance shows it
    kinds: set[str | None] = field(default_factory=set)
    logs: list[Log] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)
    job: Job = field(default_factory=Job)
    errors: list[TracekitError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)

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


def rank_in_name(path: Path) -> int | None:
    """A global rank goes before a local one. LoRA's rank is none."""
    matches = [*_RANK_IN_NAME.finditer(path.name), *filter(None, [_RANK_IN_NAME.fullmatch(path.parent.name)])]
    return int(min(matches, key=lambda match: bool(match[1]))[2]) if matches else None


def list_files(paths: Iterable[Path]) -> dict[Path, bool]:
    """Each file once, and whether it was named itself. A folder stands for its files and its rankN folders'."""
    files: dict[Path, tuple[Path, bool]] = {}
    for path in paths:
        try:
            if not path.is_dir():
                files[path.absolute()] = (path, True)
                continue
            folders = [
                path,
                *(entry for entry in path.iterdir() if _RANK_IN_NAME.fullmatch(entry.name) and entry.is_dir()),
            ]
            inside = sorted(entry for folder in folders for entry in folder.iterdir() if entry.is_file())
        except OSError as error:
            raise TracekitError(
                path, f"cannot be read ({error.strerror})", "Check the path and its permissions"
            ) from error
        if not (inside := [entry for entry in inside if not entry.name.startswith(".")]):
            raise TracekitError(
                path, "the folder itself holds no files", "Give the folder that the captures themselves are in"
            )
        for entry in inside:
            files.setdefault(entry.absolute(), (entry, False))
    return dict(files.values())


def sort_inputs(paths: Sequence[Path], bounds: Bounds, progress: Progress | None = None) -> Inputs:
    inputs, configs = Inputs(paths), []
    for path, named in list_files(paths).items():
        inputs.named |= {path} if named else set()
        try:
            glance = peek(path, bounds)
            content = None if glance.capture else read(path, bounds, progress)
        except TracekitError as error:
            inputs.errors.append(error)
            continue
        if content is None or isinstance(content, Capture | Sidecar):
            inputs.captures[path] = rank_in_name(path) if glance.rank is None else glance.rank
            inputs.kinds.add(glance.capture)
        elif isinstance(content, DeepSpeedConfig):
            configs.append(content)
        elif isinstance(content, Graph):
            inputs.graphs.append(content)
        elif not _add_log(inputs, content, named):
            continue
        inputs.files.append(path)
    _choose_config(inputs, configs)
    return inputs


def _add_log(inputs: Inputs, log: Log, named: bool) -> bool:
    inputs.job.fill_from(log.job)
    if not log.says_anything:
        if named:
            inputs.notes.append(f"{log.path.name} was read as a log, and says nothing about memory or step time.")
        return False
    rank = rank_in_name(log.path)
    messages = tuple(message if message.rank is not None else replace(message, rank=rank) for message in log.messages)
    inputs.logs.append(replace(log, rank=rank, messages=messages, job=Job()))
    return True


def _choose_config(inputs: Inputs, configs: Sequence[DeepSpeedConfig]) -> None:
    job, printed = inputs.job, inputs.job.config
    config = configs[0] if configs else printed
    if config is None:
        return
    inputs.notes += [f"Used the DeepSpeed config {config.path.name}, not {other.path.name}." for other in configs[1:]]
    job.config = config.completed(printed, job.deepspeed, job.hidden_size)
    if printed and configs:
        ran, filed = printed.completed(None, job.deepspeed, None), job.config
        differing = [
            key for key in ran.given if None not in (ran.get(key), filed.get(key)) and ran.get(key) != filed.get(key)
        ]
        if differing:
            inputs.notes.append(
                f"The job ran with another {differing[0]} than {config.path.name} has. The log's was used."
            )
            job.config = replace(filed, given=filed.given | {key: ran.given[key] for key in differing})
    job.world_size = job.world_size or job.config.world_size
