"""Keeps the global batch through a change of the micro-batch or of the ranks.

DeepSpeed holds that global batch = micro-batch * accumulation * ranks, and derives what a config leaves out. So only
the keys that the config gives are rewritten, and the number of ranks is relied on only where the change is to it.
Here `size` is the micro-batch, `steps` the accumulation, and `total` the global batch.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tracekit.frameworks.deepspeed.config_keys import ACCUMULATION, AUTO, GLOBAL_BATCH, MICRO_BATCH
from tracekit.settings import Times
from tracekit.vocabulary.note import Importance, NoteKind
from tracekit.whatif.configs.draft import Draft, TrainingLoop

BATCH_KEYS = ("micro_batch", "world_size", ACCUMULATION)
# Multiples such as 0.333x are typed with few digits, so this much of a difference still counts as none. It is chosen.
_TOLERANCE = 2e-3

_STEPS_CHANGE = NoteKind(
    "The accumulation changes: scale any limit or schedule that counts micro-batches.", Importance.TO_DO
)
STEPS_MAY_NOT_DIVIDE = NoteKind(
    "The capture shows an accumulation of {seen}. If that is the job's, no whole number keeps the global batch.",
    Importance.DECISIVE,
)
_LAUNCH_ON = NoteKind("Launch the job on {ranks:plural rank}.", Importance.TO_DO)
_RANKS_TAKEN_AS_PRESENT = NoteKind(
    "The input does not show how many ranks the job ran on. The global batch is kept only if that was {ranks} too.",
    Importance.DECISIVE,
)
_RANKS_INFERRED = NoteKind(
    "The global batch is kept only if the job ran on {ranks:plural rank}, which is inferred.", Importance.DECISIVE
)
ACCUMULATION_NOT_PREDICTED = NoteKind(
    "Keeping the global batch takes accumulation, which holds gradients through the passes, and the prediction "
    "leaves out an accumulation of {steps}.",
    Importance.DECISIVE,
)


@dataclass(frozen=True)
class _Scaled:
    """A number that changes by a known factor. Its present value may not be known."""

    present: int | None
    factor: float

    @property
    def changes(self) -> bool:
        return not math.isclose(self.factor, 1)

    @property
    def exact(self) -> float | None:
        return None if self.present is None else self.present * self.factor

    @property
    def value(self) -> int | None:
        return None if self.exact is None else round(self.exact)

    @property
    def is_whole(self) -> bool:
        return self.exact is None or math.isclose(self.exact, round(self.exact), rel_tol=_TOLERANCE)


def keep_global_batch(draft: Draft) -> None:
    if not any(key in draft.changes for key in BATCH_KEYS):
        return
    size = _Scaled(draft.config.micro_batch or draft.now.micro_batch, draft.after.batch_factor)
    present_steps = _present_steps(draft)
    steps = _Scaled(present_steps, 1 / (size.factor * _ranks_factor(draft, size.present, present_steps)))
    _check_global_batch_is_kept(draft, size, steps)
    if size.changes and size.value and draft.document.get(MICRO_BATCH, AUTO) != AUTO:
        draft.document[MICRO_BATCH] = size.value
    if steps.changes and steps.value and _config_holds_steps(draft) and not _deepspeed_derives_steps(draft):
        draft.document[ACCUMULATION] = steps.value
    if size.changes:
        draft.batch["micro_batch"] = size.value or Times(size.factor)
    if steps.changes:
        draft.batch[ACCUMULATION] = steps.value or Times(steps.factor)
        _note_the_accumulation(draft, steps)


def _deepspeed_derives_steps(draft: Draft) -> bool:
    """Tells whether an accumulation that is left out follows from the other keys. Otherwise it is 1."""
    # accelerate fills in 1 before DeepSpeed sees the config.
    if ACCUMULATION in draft.document or draft.loop in (
        TrainingLoop.TRAINER,
        TrainingLoop.ACCELERATE,
        TrainingLoop.LIGHTNING,
    ):
        return False
    return GLOBAL_BATCH in draft.document and MICRO_BATCH in draft.document


def _ranks_by_sizes(draft: Draft) -> int | None:
    # Without ZeRO the predictor works with one rank, since any number would hold the same. That is no evidence.
    return draft.now.world_size if "world_size" in draft.now.inferred else None


def _present_steps(draft: Draft) -> int | None:
    """Returns the micro-batches in a step, if the input states them. A capture may end before its first step does."""
    config = draft.config
    if stated := config.count(ACCUMULATION):
        return stated
    if ACCUMULATION in draft.document or draft.loop is TrainingLoop.LIGHTNING:
        return None
    total = config.count(GLOBAL_BATCH)
    if not (total and config.micro_batch and _deepspeed_derives_steps(draft)):
        return 1
    ranks = draft.facts.certain.world_size or _ranks_by_sizes(draft)
    # Ranks that split the model share a micro-batch, and then the division need not come out even.
    if ranks and total % (config.micro_batch * ranks) == 0:
        return total // (config.micro_batch * ranks)
    return None


def _ranks_factor(draft: Draft, size: int | None, steps: int | None) -> float:
    """Returns how many times their present number the ranks become, and notes what that rests on."""
    if "world_size" not in draft.changes:
        return 1
    ranks, total = draft.after.world_size, draft.config.count(GLOBAL_BATCH)
    present = draft.facts.certain.world_size
    if present is None:
        present = _inferred_ranks(draft, total, size, steps)
        if present and not _deepspeed_derives_steps(draft):
            draft.notes.append(_RANKS_INFERRED(ranks=present))
    if present is None and _deepspeed_derives_steps(draft):
        draft.notes.append(_LAUNCH_ON(ranks=ranks))
        return 1
    if present is None:
        if draft.changes.keys() <= set(BATCH_KEYS):
            cause = "the present number of ranks is unknown, and so is the global batch"
            raise draft.refusal(cause, f"Give {GLOBAL_BATCH}, {MICRO_BATCH} and {ACCUMULATION} in it, as numbers")
        # A change of stage or of offload is predicted only with world_size given, even where that stays the same.
        draft.notes.append(_RANKS_TAKEN_AS_PRESENT(ranks=ranks))
        return 1
    if ranks != present:
        draft.notes.append(_LAUNCH_ON(ranks=ranks))
    return ranks / present


def _inferred_ranks(draft: Draft, total: int | None, size: int | None, steps: int | None) -> int | None:
    if total and size and steps and total % (size * steps) == 0:
        return total // (size * steps)
    return _ranks_by_sizes(draft)


def _check_global_batch_is_kept(draft: Draft, size: _Scaled, steps: _Scaled) -> None:
    if ACCUMULATION in draft.changes:
        chosen = draft.after.gradient_accumulation_steps
        # The predictor may have seen only part of a step, and a fix that it ranks multiplies what it saw.
        counts = {draft.now.gradient_accumulation_steps, steps.present or draft.now.gradient_accumulation_steps}
        if not any(math.isclose(chosen, count * steps.factor, rel_tol=_TOLERANCE) for count in counts):
            raise draft.refusal(
                f"that {ACCUMULATION} would change the global batch", "Leave it out, or change micro_batch to match"
            )
    total = draft.config.count(GLOBAL_BATCH)
    ranks = draft.after.world_size if "world_size" in draft.changes and draft.facts.certain.world_size is None else 1
    divides_total = not total or total % ((size.value or 1) * (steps.value or 1) * ranks) == 0
    if size.is_whole and steps.is_whole and divides_total:
        return
    if not total and size.present and steps.present and draft.now.world_size_known and draft.now.zero_stage:
        total = size.present * steps.present * draft.now.world_size
    cause = f"the global batch of {total} cannot be kept" if total else "the global batch cannot be kept"
    if size.exact and steps.exact:
        cause += f": it would take {steps.exact:.3g} micro-batches of {size.exact:.3g}"
    raise draft.refusal(cause, "Choose a micro-batch and a world size whose product divides it")


def _config_holds_steps(draft: Draft) -> bool:
    """Tells whether the config is the place for the accumulation."""
    if ACCUMULATION in draft.document:
        return bool(draft.document[ACCUMULATION] != AUTO)
    return draft.loop is not TrainingLoop.LIGHTNING


def _note_the_accumulation(draft: Draft, steps: _Scaled) -> None:
    notes = draft.notes
    if draft.loop in (TrainingLoop.SCRIPT, TrainingLoop.UNKNOWN):
        notes.append(_STEPS_CHANGE())
    seen = draft.now.gradient_accumulation_steps
    if steps.present is None and not _Scaled(seen, steps.factor).is_whole:
        notes.append(STEPS_MAY_NOT_DIVIDE(seen=seen))
    steps_after = steps.value or round(steps.factor)
    if draft.after.gradient_accumulation_steps == 1 and steps_after > 1:
        notes.append(ACCUMULATION_NOT_PREDICTED(steps=steps_after))
