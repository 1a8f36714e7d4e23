"""Which of several DeepSpeed configs is the job's, and what accelerate's config adds to it."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.evidence.job import FactSource, JobFacts, LaunchConfig
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.inputs.folders import is_clearly_later
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.vocabulary.note import Note, NoteKind

logger = logging.getLogger(__name__)

_CONFIG_CHOSEN = NoteKind("Used the DeepSpeed config {chosen}, not {other}<, which has another {key}>.")
_CONFIG_NOT_THE_JOBS = NoteKind(
    "{name} was not used, since the job ran with another {key}. If it is the job's config all the same, name it too."
)
_CONFIG_IS_LATER = NoteKind("{name} was not used, since it was written after the job had run.")
_CONFIG_FILE_MISSING = NoteKind("{name} takes DeepSpeed's settings from {file}. Give that file too.")
_LAUNCH_CONFIGS_DIFFER = NoteKind("The accelerate configs {names:list} differ, and none was used. Name the job's too.")


def choose_config(
    configs: Sequence[DeepSpeedConfig],
    named: Collection[Path],
    ran: DeepSpeedConfig | None,
    evidence: Sequence[Path],
    notes: list[Note],
) -> DeepSpeedConfig | None:
    """Returns the job's config file, and adds to `notes` which were not used. It refuses to guess between two.

    `ran` is the config that the job itself reported, in its log or to the recorder. The file closest to it is taken.
    Failing that, a file that was named goes before one that was found in a folder, and one that the job can have
    read before one that is later than its `evidence`.
    """
    candidates = list(configs)
    if ran and candidates:
        fewest = min(len(_contradictions(config, ran)) for config in candidates)
        candidates = [config for config in candidates if len(_contradictions(config, ran)) == fewest]
    candidates = [config for config in candidates if config.path in named] or candidates
    if ran and candidates and candidates[0].path not in named and (keys := _that_matter(candidates[0], ran)):
        notes += [_CONFIG_NOT_THE_JOBS(name=config.path.name, key=keys[0]) for config in candidates]
        return None
    if not ran and (in_time := [one for one in candidates if one.path in named or not _is_later(one.path, evidence)]):
        notes += [_CONFIG_IS_LATER(name=one.path.name) for one in candidates if one not in in_time]
        candidates, configs = in_time, [one for one in configs if one in in_time or one not in candidates]
    chosen = candidates[0] if candidates else None
    if chosen is None:
        return None
    logger.debug("the DeepSpeed config is %s, of %d given", chosen.path.name, len(configs))
    for other in configs:
        key = next((key for key in config_keys.KEYS_THAT_MATTER if chosen.get(key) != other.get(key)), None)
        if key and other in candidates and (ran is None or ran.get(key) is None):
            raise _disagreement(chosen, other, key)
        if other.given != chosen.given:
            names = _names(chosen.path, other.path)
            notes.append(_CONFIG_CHOSEN(chosen=names[0], other=names[1], key=key))
    return chosen


def _contradictions(config: DeepSpeedConfig, ran: DeepSpeedConfig) -> list[str]:
    known_to_both = [
        key for key in {*ran.given, *config_keys.KEYS_THAT_MATTER} if None not in (ran.get(key), config.get(key))
    ]
    return [key for key in known_to_both if ran.get(key) != config.get(key)]


def _that_matter(config: DeepSpeedConfig, ran: DeepSpeedConfig) -> list[str]:
    contradictions = _contradictions(config, ran)
    return [key for key in config_keys.KEYS_THAT_MATTER if key in contradictions]


def _is_later(config: Path, evidence: Sequence[Path]) -> bool:
    return bool(evidence) and all(is_clearly_later(config, path) for path in evidence)


def _names(first: Path, second: Path) -> tuple[str, str]:
    if first.name != second.name:
        return first.name, second.name
    return str(Path(*first.parts[-2:])), str(Path(*second.parts[-2:]))


def _disagreement(first: DeepSpeedConfig, second: DeepSpeedConfig, key: str) -> TracekitError:
    ours, theirs = (_setting(config, key) for config in (first, second))
    return TracekitError(
        first.path,
        f"{key} is {ours} here and {theirs} in {second.path}, and nothing shows which config the job ran with",
        "Name that one as well as its folder, or move the other away",
    )


def _setting(config: DeepSpeedConfig, key: str) -> str:
    return str(config.given.get(key, "unset")).lower()


def with_launch_config(
    facts: JobFacts, configs: Sequence[LaunchConfig], named: Collection[Path], notes: list[Note]
) -> JobFacts:
    """Fills gaps only, since the command line and the script can overrule the file."""
    candidates = [config for config in configs if config.path in named] or list(configs)
    if not candidates:
        return facts
    chosen = candidates[0]
    if any(_settings(other) != _settings(chosen) for other in candidates):
        notes.append(_LAUNCH_CONFIGS_DIFFER(names=tuple(config.path.name for config in candidates)))
        return facts
    if chosen.deepspeed_file and facts.config is None:
        notes.append(_CONFIG_FILE_MISSING(name=chosen.path.name, file=chosen.deepspeed_file))
    stated = chosen.facts
    if stated.config:
        stated = replace(stated, config=stated.config.completed(None, facts.deepspeed_version, None))
    # A script that starts DeepSpeed by itself is launched as a plain job of several processes.
    frameworks = (DEEPSPEED, *stated.frameworks) if facts.config or facts.deepspeed_version else stated.frameworks
    return facts.completed_by(stated).using(FactSource.CONFIG, *frameworks)


def _settings(config: LaunchConfig) -> object:
    facts = config.facts
    return replace(facts, config=None), facts.config and facts.config.given, config.deepspeed_file
