"""What accelerate's config adds to the facts that the other files give."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from tracekit.evidence.job import FactSource, JobFacts
from tracekit.evidence.launch_config import LaunchConfig
from tracekit.frameworks.names import DEEPSPEED
from tracekit.vocabulary.notes import on_logs
from tracekit.vocabulary.notes.note import Note


def with_launch_config(
    facts: JobFacts, configs: Sequence[LaunchConfig], named: Collection[Path], notes: list[Note]
) -> JobFacts:
    """Fills gaps only, since the command line and the script can overrule the file."""
    candidates = [config for config in configs if config.path in named] or list(configs)
    if not candidates:
        return facts
    chosen = candidates[0]
    if any(_settings(other) != _settings(chosen) for other in candidates):
        notes.append(on_logs.LAUNCH_CONFIGS_DIFFER(names=tuple(config.path.name for config in candidates)))
        return facts
    if chosen.deepspeed_file and facts.config is None:
        notes.append(on_logs.CONFIG_FILE_MISSING(name=chosen.path.name, file=chosen.deepspeed_file))
    stated = chosen.facts
    if stated.config:
        stated = replace(stated, config=stated.config.completed(None, facts.deepspeed_version, None))
    # A script that starts DeepSpeed by itself is launched as a plain job of several processes.
    frameworks = (DEEPSPEED, *stated.frameworks) if facts.config or facts.deepspeed_version else stated.frameworks
    return facts.completed_by(stated).using(FactSource.CONFIG, *frameworks)


def _settings(config: LaunchConfig) -> object:
    facts = config.facts
    return replace(facts, config=None), facts.config and facts.config.given, config.deepspeed_file
