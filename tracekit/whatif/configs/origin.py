"""Finds the config to edit: the user's own file if it is at hand, or else the nearest copy, with a note on it."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit.evidence.job import FactSource
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig, Origin
from tracekit.parsers.bounds import Bounds
from tracekit.parsers.config_text import with_changes
from tracekit.parsers.deepspeed_config import MAX_CONFIG_BYTES, read_config, without_fences
from tracekit.parsers.source import open_source
from tracekit.parsers.text import decode_text
from tracekit.vocabulary.note import Importance, NoteKind
from tracekit.whatif.configs.draft import Draft, TrainingLoop

# The Trainer refuses to start unless each of these is "auto" or equals its own argument. So in a job that did start,
# "auto" stands for the same value, and it goes on agreeing when the arguments change.
_FROM_TRAINERS_ARGUMENTS = (
    *config_keys.BATCH_KEYS,
    "gradient_clipping",
    "optimizer.params.lr",
    "optimizer.params.betas",
    "optimizer.params.eps",
    "optimizer.params.weight_decay",
    "scheduler.params.warmup_max_lr",
    "scheduler.params.warmup_num_steps",
    "scheduler.params.total_num_steps",
)
# These libraries can make up a config from their own arguments, and then there is no file for this one to replace.
_HOW_TO_PASS_A_FILE = {
    TrainingLoop.TRAINER: "TrainingArguments(deepspeed=path)",
    TrainingLoop.ACCELERATE: "DeepSpeedPlugin(hf_ds_config=path), or deepspeed_config_file in accelerate's YAML",
    TrainingLoop.LIGHTNING: "DeepSpeedStrategy(config=path)",
}

_FROM_ORIGINAL = NoteKind(
    "The config is made from {path}, which the job read<, and where {key} has been edited since>."
)
_FROM_RECORDED_COPY = NoteKind(
    "The config is made from the recording's copy of {path}, which lacks any key or password that the original has.",
    Importance.TO_DO,
)
_ORIGINAL_DIFFERS = NoteKind("The file at that path now has another {key}, so it is not the one that the job ran with.")
_FROM_RECORDED_DICTIONARY = NoteKind(
    "The script passes its config as a dictionary, not as a file: load this file there. "
    "The recording's copy lacks any key or password that the original has.",
    Importance.TO_DO,
)
_FROM_RECORDED_VALUES = NoteKind(
    'It is made from the values that the job ran with, since the recording lacks your own config. Any "auto" and '
    "the monitor blocks (wandb, tensorboard and the like) were lost: give your file beside the capture to keep them.",
    Importance.TO_DO,
)
_FROM_LOG = NoteKind(
    'It is made from the config that the log prints, where any "auto" is already filled in: give your file beside '
    "the capture to have that edited instead.",
    Importance.TO_DO,
)
HAND_IT_OVER = NoteKind("If the job has no config file yet, give it this one: {how}.", Importance.TO_DO)
_AUTO_RESTORED = NoteKind(
    'The values that the Trainer takes from its arguments are set to "auto" again.', Importance.ROUTINE
)
_RAN_WITH_ANOTHER_VALUE = NoteKind(
    "The job ran with {key} = {ran}, where your config has {given}. If the script sets it, edit the script too.",
    Importance.TO_DO,
)


def original_file(config: DeepSpeedConfig | None) -> Path | None:
    """Returns the file that a recorded job read its config from, if this machine has one at that path."""
    path = config.original_path if config else None
    # A recording may be anyone's, and on Windows a look at a network path would log in to its host.
    if path is None or path.replace("\\", "/").startswith("//"):
        return None
    with suppress(OSError):
        if Path(path).is_absolute() and Path(path).is_file():
            return Path(path)
    return None


def restore_own_config(draft: Draft) -> Path:
    """Brings the draft as near to the user's own config as the input allows, and returns the file that it is from."""
    source = draft.config.path
    origin = Origin.LOG if draft.facts.sources.get("config") is FactSource.LOG else draft.config.origin
    if origin in (Origin.LOG, Origin.RECORDED_VALUES):
        draft.notes.append(_FROM_LOG() if origin is Origin.LOG else _FROM_RECORDED_VALUES())
        _undo_what_libraries_filled_in(draft)
        if draft.loop in _HOW_TO_PASS_A_FILE:
            draft.notes.append(HAND_IT_OVER(how=_HOW_TO_PASS_A_FILE[draft.loop]))
        return source
    if origin is Origin.RECORDED_COPY and draft.config.original_path:
        source = _prefer_the_original(draft) or source
    elif origin is Origin.RECORDED_COPY:
        draft.notes.append(_FROM_RECORDED_DICTIONARY())
    _note_overridden_values(draft)
    return source


def text_of(document: dict[str, Any], source: Path) -> str:
    """Returns a changed config as text. Where `source` is the user's own file, that is its text with the changes."""
    text = _text_in(source)
    with suppress(TracekitError):  # A log or a sidecar is no config.
        if (original := read_config(source, text)) and original.document:
            return with_changes(without_fences(text), original.document, document)
    # Unlike a report, a config keeps an Infinity that the user wrote.
    return json.dumps(document, indent=2) + "\n"


def _prefer_the_original(draft: Draft) -> Path | None:
    """Puts the file that the job read in place of the recording's copy, and returns its path.

    It returns None if that file is gone, or was edited into another job than the predicted one.
    """
    path, recorded = draft.config.original_path, draft.settings
    original = _read_original(draft.config)
    if original is None or original.document is None:
        draft.notes.append(_FROM_RECORDED_COPY(path=path))
        return None
    if key := next((key for key in config_keys.KEYS_THAT_MATTER if original.given.get(key) != recorded.get(key)), None):
        draft.notes += [_FROM_RECORDED_COPY(path=path), _ORIGINAL_DIFFERS(key=key)]
        return None
    edited = next((key for key, value in recorded.items() if original.given.get(key) != value), None)
    draft.document = original.document
    draft.notes.append(_FROM_ORIGINAL(path=path, key=edited))
    return original.path


def _read_original(config: DeepSpeedConfig) -> DeepSpeedConfig | None:
    if path := original_file(config):
        with suppress(TracekitError):
            return read_config(path, _text_in(path))
    return None


def _text_in(path: Path) -> str:
    with open_source(path, Bounds()) as file:
        return decode_text(file.read(MAX_CONFIG_BYTES))


def _undo_what_libraries_filled_in(draft: Draft) -> None:
    # accelerate sets this to infinity, which a log prints as a word and JSON cannot hold.
    if isinstance(draft.settings.get("steps_per_print"), str):
        draft.remove("steps_per_print")
    if draft.loop is TrainingLoop.LIGHTNING:
        draft.remove(config_keys.ACCUMULATION)
    if draft.loop is TrainingLoop.TRAINER:
        for key in _FROM_TRAINERS_ARGUMENTS:
            draft.replace(key, config_keys.AUTO)
        draft.notes.append(_AUTO_RESTORED())


def _note_overridden_values(draft: Draft) -> None:
    """Names the settings that the prediction rests on, and that the job did not take from this document."""
    settings = draft.settings
    for key in (*config_keys.DEFAULTS, config_keys.OVERLAP, config_keys.MICRO_BATCH, config_keys.ACCUMULATION):
        given, ran = settings.get(key, config_keys.AUTO), draft.config.given.get(key)
        if given != config_keys.AUTO and ran is not None and given != ran:
            draft.notes.append(_RAN_WITH_ANOTHER_VALUE(key=key, ran=ran, given=given))
