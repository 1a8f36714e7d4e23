"""The --write-config option."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tracekit.errors import TracekitError
from tracekit.vocabulary.note import NoteKind

if TYPE_CHECKING:
    from tracekit.evidence.job import JobFacts
    from tracekit.runs.predict import WhatIfAnswer
    from tracekit.vocabulary.note import Note
    from tracekit.whatif.configs.writer import ChangedConfig

_WROTE = NoteKind("Wrote {path}.")


def with_config_written(
    answer: WhatIfAnswer, path: Path, inputs: Sequence[Path], predict_with: Callable[[Mapping[str, int]], WhatIfAnswer]
) -> WhatIfAnswer:
    """Writes the config for a `whatif` answer, and returns the answer that holds for it, with its notes added.

    The config may need further settings, and `predict_with` predicts again with those.
    """
    from tracekit.runs.predict import predicted_config

    answer, config = predicted_config(answer, str(path), predict_with)
    notes = write_config(config, answer.device.facts, path, inputs)
    return replace(answer, notes=[*answer.notes, *notes])


def write_config(config: ChangedConfig, facts: JobFacts, path: Path, inputs: Sequence[Path]) -> list[Note]:
    """Writes a changed config, never over an input or the file that the job read, and returns the notes on it."""
    from tracekit.evidence.job import FactSource
    from tracekit.report.files import CONFIG, check_destination, writing
    from tracekit.whatif.configs.origin import original_file, text_of

    original = original_file(facts.config)
    check_destination(path, [*inputs, original] if original else inputs, CONFIG)
    if facts.sources.get("config") is FactSource.CONFIG:
        _refuse_beside_captures(path, config.source, inputs)
    with writing(path, made_from=config.source) as file:
        file.write(text_of(config.document, config.source).encode())
    return [_WROTE(path=path), *config.notes]


def _refuse_beside_captures(path: Path, own_config: Path, inputs: Sequence[Path]) -> None:
    """Refuses the captures' folder, unless the job's own config is there too.

    A later analysis would take the only config in that folder for the one that the job ran with.
    """
    folder = path.resolve().parent
    if own_config.resolve().parent != folder and any(given.resolve().parent == folder for given in inputs):
        cause = "there it would be taken for the config that the job ran with"
        raise TracekitError(path, cause, f"Write it to another folder, such as the one that holds {own_config.name}")
