"""The instruction that makes a predicted change of settings in the user's job, by hand or with a written config."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from tracekit.evidence.job import FactSource, JobFacts
from tracekit.fix_catalogue import for_settings
from tracekit.fix_catalogue.wording import word
from tracekit.fixes.instructions import Instruction, with_edits_of
from tracekit.fixes.setting_edits import fixes_that_make
from tracekit.scenario import Scenario
from tracekit.settings import Changes
from tracekit.vocabulary.edits import Place, config
from tracekit.vocabulary.frameworks import TRAINER
from tracekit.whatif.configs.draft import TrainingLoop
from tracekit.whatif.configs.writer import ChangedConfig

# These have no edit where there is nothing to change, as in a config that says "auto".
_OF_THE_BATCH = (for_settings.SET_BATCH, for_settings.SET_BATCH_IN_THE_CONFIG)


def by_hand(claim: str, changes: Changes, facts: JobFacts, now: Scenario) -> Instruction:
    """Returns a claim with the edits that make the changes. A change that has no code to paste is told in words."""
    fixes = fixes_that_make(changes, facts, now)
    in_words = [
        words.claim
        for fix in fixes
        if not (words := word(fix, facts)).edits and not words.caveats and fix.kind not in _OF_THE_BATCH
    ]
    instruction = with_edits_of(fixes, facts, claim)
    return replace(instruction, caveats=(*in_words, *instruction.caveats))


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
