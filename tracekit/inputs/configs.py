"""Which of several configs is the job's, and what its log and accelerate's config add to DeepSpeed's."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.evidence.arguments import Dimensions
from tracekit.evidence.job import ArgumentFile, FactSource, JobFacts, LaunchConfig
from tracekit.evidence.model import ModelConfig
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.inputs.folders import is_clearly_later
from tracekit.parsers.arguments import is_same_model
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.vocabulary.note import Importance, Note, NoteKind

logger = logging.getLogger(__name__)

_CONFIG_CHOSEN = NoteKind("Used the DeepSpeed config {chosen}, not {other}<, which has another {key}>.")
_CONFIG_NOT_THE_JOBS = NoteKind(
    "{name} was not used, since the job ran with another {key}. If it is the job's config all the same, name it too."
)
_CONFIG_IS_LATER = NoteKind("{name} was not used, since it was written after the job had run.")
_CONFIG_DIFFERS_FROM_LOG = NoteKind("The job ran with another {key} than {name} has. The log's was used.")
_CONFIG_FILE_MISSING = NoteKind(
    "{name} takes DeepSpeed's settings from {file}. Give that file too.", Importance.DECISIVE
)
_LAUNCH_CONFIGS_DIFFER = NoteKind("The accelerate configs {names:list} differ, and none was used. Name the job's too.")
_ARGUMENT_FILES_DIFFER = NoteKind("The arguments in {names:list} differ, and none was used. Name the job's file too.")
_MODEL_CONFIGS_DIFFER = NoteKind("The model configs {names:list} differ, and none was used. Name the job's too.")


def choose_config(
    configs: Sequence[DeepSpeedConfig],
    named: Collection[Path],
    ran: DeepSpeedConfig | None,
    evidence: Sequence[Path],
    notes: list[Note],
) -> DeepSpeedConfig | None:
    """Returns the job's config file, and adds to `notes` which were not used. It refuses to guess between two.

    `ran` is the config that the job itself reported, in its log or to the recorder. The file closest to it is taken.
    Among equals, a file that the user named goes before one that was found in a folder. With nothing else to go by,
    a file that was written after all the `evidence` is passed over, unless all were.
    """
    if not configs:
        return None
    candidates = _closest(configs, ran) if ran else list(configs)
    if named_candidates := [config for config in candidates if config.path in named]:
        candidates = named_candidates
    elif ran:
        if keys := _differing(candidates[0], ran, config_keys.KEYS_THAT_MATTER):
            notes += [_CONFIG_NOT_THE_JOBS(name=config.path.name, key=keys[0]) for config in candidates]
            return None
    elif in_time := [config for config in configs if not _is_later(config.path, evidence)]:
        notes += [_CONFIG_IS_LATER(name=config.path.name) for config in configs if config not in in_time]
        configs = candidates = in_time
    chosen = candidates[0]
    logger.debug("the DeepSpeed config is %s, of %d given", chosen.path.name, len(configs))
    for other in configs:
        key = next((key for key in config_keys.KEYS_THAT_MATTER if chosen.get(key) != other.get(key)), None)
        if key and other in candidates and (ran is None or ran.get(key) is None):
            raise _disagreement(chosen, other, key)
        if other.given != chosen.given:
            names = _distinct_names(chosen.path, other.path)
            notes.append(_CONFIG_CHOSEN(chosen=names[0], other=names[1], key=key))
    return chosen


def _closest(configs: Sequence[DeepSpeedConfig], ran: DeepSpeedConfig) -> list[DeepSpeedConfig]:
    """Returns the configs that differ from the job's own report in the fewest keys."""
    keys = {*ran.given, *config_keys.KEYS_THAT_MATTER}
    counts = [len(_differing(config, ran, keys)) for config in configs]
    fewest = min(counts)
    return [config for config, count in zip(configs, counts, strict=True) if count == fewest]


def _differing(config: DeepSpeedConfig, other: DeepSpeedConfig, keys: Iterable[str]) -> list[str]:
    """Returns those of the keys for which both configs have a value, and not the same one."""
    known_to_both = [key for key in keys if None not in (config.get(key), other.get(key))]
    return [key for key in known_to_both if config.get(key) != other.get(key)]


def _is_later(config: Path, evidence: Sequence[Path]) -> bool:
    return bool(evidence) and all(is_clearly_later(config, path) for path in evidence)


def _distinct_names(first: Path, second: Path) -> tuple[str, str]:
    if first.name != second.name:
        return first.name, second.name
    return str(Path(*first.parts[-2:])), str(Path(*second.parts[-2:]))


def _disagreement(first: DeepSpeedConfig, second: DeepSpeedConfig, key: str) -> TracekitError:
    ours, theirs = (_shown_value(config, key) for config in (first, second))
    return TracekitError(
        first.path,
        f"{key} is {ours} here and {theirs} in {second.path}, and nothing shows which config the job ran with",
        "Name that one as well as its folder, or move the other away",
    )


def _shown_value(config: DeepSpeedConfig, key: str) -> str:
    return str(config.given.get(key, "unset")).lower()


def with_deepspeed_config(facts: JobFacts, file: DeepSpeedConfig | None, notes: list[Note]) -> JobFacts:
    """Returns the facts with the user's config file, completed and corrected by the config that the log prints."""
    printed = facts.config
    chosen = file or printed
    if chosen is None:
        return facts
    config = chosen.completed(printed, facts.deepspeed_version, facts.hidden_size)
    if printed and file:
        ran = printed.completed(None, facts.deepspeed_version, None)
        if differing := _differing(config, ran, ran.given):
            notes.append(_CONFIG_DIFFERS_FROM_LOG(key=differing[0], name=config.path.name))
            config = replace(config, given=config.given | {key: ran.given[key] for key in differing})
    source = FactSource.CONFIG if file else FactSource.LOG
    return facts.with_overrides(source, config=config).with_defaults(source, world_size=config.world_size)


def with_launch_config(
    facts: JobFacts, configs: Sequence[LaunchConfig], named: Collection[Path], notes: list[Note]
) -> JobFacts:
    """Fills gaps in the facts from accelerate's config. The command line and the script may have overridden it."""
    candidates = [config for config in configs if config.path in named] or list(configs)
    if not candidates:
        return facts
    chosen = candidates[0]
    if any(_without_paths(other) != _without_paths(chosen) for other in candidates):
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


def _without_paths(config: LaunchConfig) -> object:
    """Returns what an accelerate config says, in a form that is equal for two files that say the same."""
    facts = config.facts
    return replace(facts, config=None), facts.config and facts.config.given, config.deepspeed_file


def with_argument_file(
    facts: JobFacts, files: Sequence[ArgumentFile], named: Collection[Path], notes: list[Note]
) -> JobFacts:
    """Fills gaps in the facts from the training script's YAML or JSON, unless that names another model than the log."""
    candidates = [file for file in files if file.path in named] or [
        file for file in files if is_same_model(file.facts.given.model_name, facts.given.model_name)
    ]
    if any(other.facts != candidates[0].facts for other in candidates):
        notes.append(_ARGUMENT_FILES_DIFFER(names=tuple(file.path.name for file in candidates)))
        return facts
    return facts.completed_by(candidates[0].facts) if candidates else facts


def with_model_config(
    facts: JobFacts, configs: Mapping[Path, ModelConfig], named: Collection[Path], notes: list[Note]
) -> JobFacts:
    """Adds the model's config.json. One that the user named goes before one that the log prints."""
    paths = [path for path in configs if path in named] or list(configs)
    if any(configs[path] != configs[paths[0]] for path in paths):
        notes.append(_MODEL_CONFIGS_DIFFER(names=tuple(path.name for path in paths)))
        return facts
    if not paths or (facts.model_config and paths[0] not in named):
        return facts
    model = configs[paths[0]]
    return facts.with_overrides(FactSource.CONFIG, model_config=model, dimensions=Dimensions.of(model.document))
