"""The --write-config option."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tracekit.errors import TracekitError
from tracekit.vocabulary.note import Importance, NoteKind

if TYPE_CHECKING:
    from tracekit.runs.predict import WhatIfAnswer
    from tracekit.runs.tuning import TuneAnswer
    from tracekit.whatif.configs.writer import ChangedConfig

_Answer = TypeVar("_Answer", "WhatIfAnswer", "TuneAnswer")
_WROTE = NoteKind("Wrote {path}.", Importance.ROUTINE)


def with_config_written(
    answer: WhatIfAnswer, path: Path, inputs: Sequence[Path], predict_with: Callable[[Mapping[str, int]], WhatIfAnswer]
) -> WhatIfAnswer:
    """Writes the config for a `whatif` answer, and returns the answer that holds for it, with its notes added.

    The config may need further settings, and `predict_with` predicts again with those.
    """
    from tracekit.runs.predict import predicted_config

    answer, config = predicted_config(answer, str(path), predict_with)
    return write_config(answer, config, path, inputs)


def write_config(answer: _Answer, config: ChangedConfig, path: Path, inputs: Sequence[Path]) -> _Answer:
    """Writes a changed config, never over an input or the job's own, and returns the answer that uses it."""
    from tracekit.evidence.job import FactSource
    from tracekit.report.files import CONFIG, check_destination, writing
    from tracekit.runs.making_changes import with_written_config
    from tracekit.whatif.configs.origin import original_file, text_of

    facts = answer.device.facts
    original = original_file(facts.config)
    check_destination(path, [*inputs, original] if original else inputs, CONFIG)
    if facts.sources.get("config") is FactSource.CONFIG:
        _refuse_beside_captures(path, config.source, inputs)
    with writing(path, made_from=config.source) as file:
        file.write(text_of(config.document, config.source).encode())
    fix = with_written_config(answer.fix, config, path, facts, answer.now)
    return replace(answer, fix=fix, notes=[*answer.notes, _WROTE(path=path), *config.notes])


def _refuse_beside_captures(path: Path, own_config: Path, inputs: Sequence[Path]) -> None:
    """Refuses the captures' folder, unless the job's own config is there too.

    A later analysis would take the only config in that folder for the one that the job ran with.
    """
    folder = path.resolve().parent
    if own_config.resolve().parent != folder and any(given.resolve().parent == folder for given in inputs):
        cause = "there it would be taken for the config that the job ran with"
        raise TracekitError(path, cause, f"Write it to another folder, such as the one that holds {own_config.name}")
