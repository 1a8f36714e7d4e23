"""The instruction that makes a predicted change of settings in the user's job, by hand or with a written config."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from tracekit.evidence.job import FactSource, JobFacts
from tracekit.fixes.by_edits import fixes_that_make
from tracekit.fixes.instructions import Instruction, with_edits_of
from tracekit.scenario import Scenario
from tracekit.settings import Changes
from tracekit.vocabulary.edits import Place, config
from tracekit.vocabulary.frameworks import TRAINER
from tracekit.whatif.configs.draft import TrainingLoop
from tracekit.whatif.configs.writer import ChangedConfig


def by_hand(claim: str, changes: Changes, facts: JobFacts, now: Scenario) -> Instruction:
    return with_edits_of(fixes_that_make(changes, facts, now), facts, claim)


def with_written_config(
    fix: Instruction | None, written: ChangedConfig, path: Path, facts: JobFacts, now: Scenario
) -> Instruction:
    """Returns the fix with the file in place of its edits of the config, and with the edits that no config can make."""
    fix = fix or Instruction("keep the settings as they are")
    if written.loop is TrainingLoop.TRAINER:  # The config's "auto" may be all that shows it.
        facts = facts.using(FactSource.CONFIG, TRAINER)
    rest = by_hand(fix.claim, written.elsewhere, facts, now)
    edits = [edit for edit in rest.edits if edit.place is not Place.CONFIG]
    the_file = config(str(path), "in place of the whole file, use the one that was just written")
    return replace(fix, edits=(the_file, *edits), caveats=rest.caveats)
