"""The user's DeepSpeed config, with a prediction's changes made in it."""

from __future__ import annotations

import copy
import logging
from pathlib import Path
from typing import Any, NamedTuple

from tracekit.errors import TracekitError
from tracekit.evidence.job import JobFacts
from tracekit.scenario import Scenario
from tracekit.settings import SETTINGS, Changes
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.vocabulary.note import Importance, Note, NoteKind
from tracekit.whatif.configs.batch import BATCH_KEYS, keep_global_batch
from tracekit.whatif.configs.draft import Draft, TrainingLoop, training_loop_of
from tracekit.whatif.configs.origin import restore_own_config
from tracekit.whatif.configs.zero import edit_optimizer, edit_zero
from tracekit.whatif.estimate import PeakEstimate

logger = logging.getLogger(__name__)

# These are the settings that a change can make in a config.
IN_CONFIG = frozenset(BATCH_KEYS) | {key for key, setting in SETTINGS.items() if DEEPSPEED in setting.spellings}

OLD_CHECKPOINTS = NoteKind(
    "DeepSpeed cannot resume from the job's earlier checkpoints as they are, since they are sharded otherwise.",
    Importance.TO_DO,
)
_OPTIMIZER_REMOVED = NoteKind("The config's optimizer block was removed, since it would overrule the script's choice.")


class ChangedConfig(NamedTuple):
    document: dict[str, Any]
    source: Path  # This is the user's own config if that is at hand, or else the log or the sidecar that holds it.
    notes: list[Note]  # They say what else was changed in it, and what to know before it is used.
    elsewhere: Changes  # The script or the environment has to make these, or to agree with them.
    loop: TrainingLoop


def changed_config(facts: JobFacts, now: Scenario, estimate: PeakEstimate) -> ChangedConfig:
    """Makes the changes of any estimate, or refuses where DeepSpeed would not run the same job with them."""
    config = facts.config
    if not config or not config.document:
        remedy = "Give the job's config beside the capture"
        raise TracekitError("--write-config", "there is no DeepSpeed config to change", remedy)
    if estimate.scenario.fsdp:
        raise TracekitError("--write-config", "a job under FSDP has no DeepSpeed config", "Leave out one of the two")
    loop = training_loop_of(facts, config.document)
    logger.debug("the config to edit is from %s, and its driver is %s", config.path.name, loop.name)
    draft = Draft(copy.deepcopy(config.document), config, facts, loop, now, estimate.scenario, estimate.changes)
    source = restore_own_config(draft)
    edit_zero(draft)
    edit_optimizer(draft)
    keep_global_batch(draft)
    if draft.after.optimizer != now.optimizer and draft.document.pop("optimizer", None):
        draft.notes.append(_OPTIMIZER_REMOVED())
    if _changes_checkpoint_layout(draft):
        draft.notes.append(OLD_CHECKPOINTS())
    outside = {key: value for key, value in draft.changes.items() if key not in IN_CONFIG}
    return ChangedConfig(draft.document, source, draft.notes, draft.batch | outside, loop)


def _changes_checkpoint_layout(draft: Draft) -> bool:
    now, after = draft.now, draft.after
    # Stages 1 and 2 share their checkpoints' layout.
    if now.zero_stage != after.zero_stage and {now.zero_stage, after.zero_stage} != {1, 2}:
        return True
    return now.zero_stage > 0 and now.world_size_known and now.world_size != after.world_size
