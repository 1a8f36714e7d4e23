"""A config while it is being edited, with what is known of the job that reads it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from tracekit.errors import TracekitError
from tracekit.evidence.job import JobFacts
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.frameworks.deepspeed.config_keys import ConfigValue
from tracekit.parsers.deepspeed_config import settings_of
from tracekit.scenario import Scenario
from tracekit.settings import Changes
from tracekit.vocabulary.frameworks import ACCELERATE, LIGHTNING, TRAINER
from tracekit.vocabulary.note import Note


class TrainingLoop(Enum):
    """The library that runs the training loop and hands the config to DeepSpeed. Each decides some settings itself."""

    TRAINER = auto()
    ACCELERATE = auto()
    LIGHTNING = auto()
    SCRIPT = auto()
    UNKNOWN = auto()


def training_loop_of(facts: JobFacts, document: dict[str, Any]) -> TrainingLoop:
    if TRAINER in facts.frameworks:
        return TrainingLoop.TRAINER
    if LIGHTNING in facts.frameworks:
        return TrainingLoop.LIGHTNING
    if ACCELERATE in facts.frameworks:
        return TrainingLoop.ACCELERATE
    # DeepSpeed itself does not take "auto" for the batch, and of the two libraries that do, the Trainer is the usual.
    if any(document.get(key) == config_keys.AUTO for key in config_keys.BATCH_KEYS):
        return TrainingLoop.TRAINER
    return TrainingLoop.SCRIPT if facts.shows_libraries else TrainingLoop.UNKNOWN


@dataclass
class Draft:
    """A copy of the config's `document` that is edited in place, and the notes that the edits give rise to."""

    document: dict[str, Any]
    config: DeepSpeedConfig  # The settings that the job ran with.
    facts: JobFacts
    loop: TrainingLoop
    now: Scenario
    after: Scenario
    changes: Changes
    notes: list[Note] = field(default_factory=list)
    batch: Changes = field(default_factory=dict)  # This micro-batch and accumulation keep the global batch.

    @property
    def settings(self) -> dict[str, ConfigValue]:
        """The document's values as they stand, under dotted keys and today's names."""
        return settings_of(self.document)

    @property
    def zero(self) -> dict[str, Any]:
        """The ZeRO block, which is made if the config has none, or only the oldest releases' boolean."""
        if not isinstance(self.document.get("zero_optimization"), dict):
            self.document["zero_optimization"] = {"stage": self.now.zero_stage}
        block: dict[str, Any] = self.document["zero_optimization"]
        return block

    def has(self, key: str) -> bool:
        block, name = self._place_of(key)
        return block.get(name) is not None

    def replace(self, key: str, value: ConfigValue) -> None:
        """Gives a dotted key a new value, if the document has the key."""
        block, name = self._place_of(key)
        if name in block:
            block[name] = value

    def remove(self, key: str) -> None:
        block, name = self._place_of(key)
        block.pop(name, None)

    def refusal(self, cause: str, remedy: str) -> TracekitError:
        return TracekitError(self.config.path, cause, remedy)

    def _place_of(self, key: str) -> tuple[dict[str, Any], str]:
        """Returns the block that a dotted key lies in, which is empty if there is none, and the key's name there."""
        *outer_names, name = key.split(".")
        block = self.document
        for outer in outer_names:
            inner = block.get(outer)
            block = inner if isinstance(inner, dict) else {}
        return block, name
