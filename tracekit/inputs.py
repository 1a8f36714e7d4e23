"""The paths that a user gives, read and sorted into captures, logs and a config."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tracekit.capture import Capture, DeepSpeedConfig, Log, OomMessage
from tracekit.errors import TracekitError, UnrelatedFileError
from tracekit.parsers import Progress, read
from tracekit.units import listed, plural

_RANK_IN_NAME = re.compile(r"(?i)rank[-_ ]?(\d{1,7})")


@dataclass
class Inputs:
    captures: list[Capture] = field(default_factory=list)
    messages: list[OomMessage] = field(default_factory=list)
    config: DeepSpeedConfig | None = None
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # those that contributed


def list_files(paths: Iterable[Path]) -> dict[Path, bool]:
    """Each file once, and whether it was named itself. A folder stands for the files directly in it."""
    files: dict[Path, tuple[Path, bool]] = {}
    for path in paths:
        try:
            if not path.is_dir():
                files[path.absolute()] = (path, True)
                continue
            inside = sorted(entry for entry in path.iterdir() if entry.is_file() and not entry.name.startswith("."))
        except OSError as error:
            raise TracekitError(
                path, f"cannot be read ({error.strerror})", "Check the path and its permissions"
            ) from error
        if not inside:
            raise TracekitError(
                path, "the folder holds no files", "Give the folder that the captures themselves are in"
            )
        for entry in inside:
            files.setdefault(entry.absolute(), (entry, False))
    return dict(files.values())


def read_inputs(paths: Sequence[Path], progress: Progress | None = None) -> Inputs:
    """A named file must be usable. In a folder, what is not is passed over with a note."""
    inputs, broken, unrelated = Inputs(), [], []
    for path, named in list_files(paths).items():
        try:
            _add(inputs, read(path, progress), named)
        except TracekitError as error:
            if named:
                raise
            if isinstance(error, UnrelatedFileError):
                unrelated.append(path.name)
            else:
                broken.append(error)
    if not inputs.captures and not inputs.messages:
        raise broken[0] if broken else _nothing_to_analyse(paths[0], inputs)
    inputs.notes += [f"Left out {error}" for error in broken]
    if unrelated:
        inputs.notes.append(f"Passed over {plural(len(unrelated), 'file')} of other kinds: {listed(unrelated)}.")
    return inputs


def _add(inputs: Inputs, content: Capture | Log | DeepSpeedConfig, named: bool) -> None:
    match = _RANK_IN_NAME.search(content.path.name)
    named_rank = int(match[1]) if match else None
    if not isinstance(content, Log) or content.messages:
        inputs.files.append(content.path)
    if isinstance(content, Capture):
        inputs.captures.append(content if content.rank is not None else replace(content, rank=named_rank))
    elif isinstance(content, Log):
        inputs.messages += [m if m.rank is not None else replace(m, rank=named_rank) for m in content.messages]
        if named and not content.messages:
            inputs.notes.append(
                f"{content.path.name} was read as a log, and holds no out-of-memory message with figures."
            )
    elif inputs.config is None:
        inputs.config = content
    else:
        inputs.notes.append(f"Used the DeepSpeed config {inputs.config.path.name}, not {content.path.name}.")


def _nothing_to_analyse(path: Path, inputs: Inputs) -> TracekitError:
    remedy = "Give a torch profiler trace, a memory snapshot, or a log with torch's out-of-memory message"
    if path.is_dir():
        return TracekitError(path, "the folder holds no trace, snapshot or out-of-memory message", remedy)
    if inputs.config:
        return TracekitError(inputs.config.path, "a DeepSpeed config says nothing about memory by itself", remedy)
    return TracekitError(path, "neither a capture nor a log with an out-of-memory message", remedy)
