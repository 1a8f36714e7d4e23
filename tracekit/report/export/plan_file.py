"""Saves a plan in a folder, where the other commands take it as they take a recording."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from tracekit.errors import TracekitError
from tracekit.evidence.plan import Plan
from tracekit.inputs.folders import list_files
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.recognition import peek
from tracekit.report.files import PLAN, check_destination, writing
from tracekit.runs.planning import PLAN_FILE


def check_folder(folder: Path, inputs: Iterable[Path]) -> None:
    """Refuses a folder in which the plan would replace another file, or be mixed with a real run's captures."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise TracekitError(folder, "it is not a folder", "Give a new folder")
    check_destination(folder / PLAN_FILE, inputs, PLAN)
    for path in list_files([folder]):
        capture = None
        with suppress(TracekitError):
            capture = peek(path, Bounds()).capture
        if capture and path.name != PLAN_FILE:
            raise TracekitError(folder, f"it holds a capture already ({path.name})", "Give a new folder")


def save(plan: Plan, folder: Path) -> Path:
    check_folder(folder, ())
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TracekitError(folder, f"it cannot be made ({error.strerror})", "Choose another folder") from error
    with writing(folder / PLAN_FILE) as file:
        file.write(msgspec.json.encode(plan))
    return folder / PLAN_FILE
