"""Tries each finder on a failure, and chooses the one culprit that the verdict blames."""

from __future__ import annotations

import logging
from dataclasses import replace

from tracekit.lifetimes.replay import bytes_of
from tracekit.oom.captured import CapturedOom
from tracekit.oom.culprit import Culprit
from tracekit.oom.from_holders import growing, too_large, unneeded
from tracekit.oom.from_stacks import (
    attention_scores,
    caches,
    extra_models,
    kept_outputs,
    logits,
    pairs,
    unused_graph,
    weights,
    whole_model_gathered,
)
from tracekit.oom.tracebacks import Traceback
from tracekit.units import format_bytes
from tracekit.vocabulary.note import Importance, NoteKind

logger = logging.getLogger(__name__)

# In each list, what the job is surest not to need comes first. An earlier one wins unless a later is clearly larger.
# These are for a recording, which says which variable holds each block.
_WITH_HOLDERS = (
    unneeded.garbage,
    unneeded.caught_error,
    too_large.broadcast,
    caches.graph_pools,
    extra_models.checkpoint_copy,
    whole_model_gathered.in_capture,
    unneeded.no_backward_follows,
    unneeded.untrained_weights,
    caches.kv_cache,
    kept_outputs.concatenated,
    growing.growing_variable,
    too_large.checkpointing_in_eval_mode,
    too_large.outsized_batch,
    unneeded.forgotten_variable,
    too_large.one_weight,
    weights.optimizer_scratch,
    attention_scores.in_capture,
    too_large.own_attention,
    extra_models.frozen_model,
    logits.in_capture,
    too_large.one_request,
    too_large.resident_data,
    weights.weights_alone,
    too_large.double_precision,
)
# These are for any other snapshot or trace.
_WITHOUT_HOLDERS = (
    extra_models.stale_model,
    caches.graph_pools,
    extra_models.checkpoint_copy,
    whole_model_gathered.in_capture,
    unused_graph.in_capture,
    caches.kv_cache,
    kept_outputs.concatenated,
    kept_outputs.appended,
    too_large.outsized_batch,
    weights.optimizer_scratch,
    attention_scores.in_capture,
    extra_models.frozen_model,
    weights.weights_alone,
    logits.in_capture,
)
# These are for a log alone. It has no sizes to compare, so the first that finds something wins.
_IN_TRACEBACK = (
    caches.graph_pools_in_traceback,
    extra_models.checkpoint_copy_in_traceback,
    whole_model_gathered.in_traceback,
    caches.kv_cache_in_traceback,
    kept_outputs.in_traceback,
    weights.optimizer_scratch_in_traceback,
    attention_scores.in_traceback,
    weights.weights_alone_in_traceback,
    logits.in_traceback,
    pairs.in_traceback,
)

# Both are chosen, not measured. A culprit must explain this share of the live bytes and the failed request together.
CULPRIT_SHARE = 0.15
# A later culprit replaces an earlier one if it explains more than this many times as much.
CLEARLY_LARGER = 2

FROM_TRACEBACK = NoteKind(
    "this is inferred from the log, which shows only the failing line and the totals", Importance.DECISIVE
)
_IS_A_GUESS = NoteKind(
    "this is a guess from sizes and lifetimes: `tracekit record` would name the holder", Importance.DECISIVE
)


def culprit_in_capture(oom: CapturedOom) -> Culprit | None:
    total = bytes_of(oom.blocks) + oom.account.private_idle
    chosen = None
    for find in _WITH_HOLDERS if oom.walk else _WITHOUT_HOLDERS:
        if (culprit := find(oom)) is None:
            continue
        size = _explained_bytes(culprit)
        logger.debug("%s explains %s of %s", culprit.reason, format_bytes(size), format_bytes(total))
        if size >= CULPRIT_SHARE * total and (chosen is None or size > CLEARLY_LARGER * _explained_bytes(chosen)):
            chosen = culprit
    if chosen and chosen.is_inferred and not oom.walk:
        return replace(chosen, evidence=(*chosen.evidence, _IS_A_GUESS()))
    return chosen


def _explained_bytes(culprit: Culprit) -> int:
    return max(culprit.size, culprit.explained)


def culprit_in_traceback(traceback: Traceback) -> Culprit | None:
    culprit = next(filter(None, (find(traceback) for find in _IN_TRACEBACK)), None)
    return culprit and replace(culprit, is_inferred=True, evidence=(*culprit.evidence, FROM_TRACEBACK()))
