"""Chooses what a verdict blames: by the account of holders where there is one, and else by a guess."""

from __future__ import annotations

import logging
from dataclasses import replace

from tracekit.lifetimes.replay import bytes_of
from tracekit.oom.culprit import Culprit
from tracekit.oom.from_holders import graphs, kept, large, step
from tracekit.oom.from_stacks import (
    attention_scores,
    extra_models,
    graph_pools,
    kept_outputs,
    kv_cache,
    logits,
    optimizer_scratch,
    unused_graph,
    weights,
    whole_model_gathered,
)
from tracekit.oom.scene import Scene, Traceback
from tracekit.units import format_bytes
from tracekit.vocabulary.note import NoteKind

logger = logging.getLogger(__name__)

# In each list, what the job is surest not to need comes first. An earlier one wins unless a later is clearly larger.
# The kinds read the account. The finders among them know a library's own code, which its stacks prove.
_WITH_HOLDERS = (
    kept.garbage,
    kept.caught_error,
    large.broadcast,
    graph_pools.in_memory,
    extra_models.checkpoint_copy,
    whole_model_gathered.in_memory,
    graphs.no_backward_follows,
    graphs.untrained_weights,
    kv_cache.in_memory,
    kept_outputs.regrown,
    kept.pile,
    step.idle_checkpointing,
    step.outsized_batch,
    kept.forgotten_variable,
    large.one_weight,
    optimizer_scratch.in_memory,
    attention_scores.in_memory,
    large.own_attention,
    extra_models.frozen_model,
    logits.in_memory,
    large.one_request,
    large.resident_data,
    weights.in_memory,
    step.double_precision,
)
_WITHOUT_HOLDERS = (
    extra_models.stale_model,
    graph_pools.in_memory,
    extra_models.checkpoint_copy,
    whole_model_gathered.in_memory,
    unused_graph.in_memory,
    kv_cache.in_memory,
    kept_outputs.regrown,
    kept_outputs.piled,
    step.outsized_batch,
    optimizer_scratch.in_memory,
    attention_scores.in_memory,
    extra_models.frozen_model,
    weights.in_memory,
    logits.in_memory,
)
# A traceback shows nothing of the others.
_IN_TRACEBACK = (
    graph_pools.in_traceback,
    extra_models.checkpoint_copy_in_traceback,
    whole_model_gathered.in_traceback,
    kv_cache.in_traceback,
    kept_outputs.in_traceback,
    optimizer_scratch.in_traceback,
    attention_scores.in_traceback,
    weights.in_traceback,
    logits.in_traceback,
)

# Both are chosen. A culprit holds this share of all that was held and wanted, and "clearly larger" is this ratio.
_LEAST_SHARE = 0.15
_CLEARLY_LARGER = 2

FROM_TRACEBACK = NoteKind("this is inferred from the traceback")
_FROM_PATTERN = NoteKind("this is a guess from sizes and lifetimes: `tracekit record` would name the holder")


def culprit_in_memory(scene: Scene) -> Culprit | None:
    total = bytes_of(scene.rows) + scene.account.private_idle
    chosen = None
    for find in _WITH_HOLDERS if scene.walk else _WITHOUT_HOLDERS:
        if (culprit := find(scene)) is None:
            continue
        logger.debug("%s explains %s of %s", culprit.reason, format_bytes(_weight(culprit)), format_bytes(total))
        is_large = _weight(culprit) >= _LEAST_SHARE * total
        if is_large and (chosen is None or _weight(culprit) > _CLEARLY_LARGER * _weight(chosen)):
            chosen = culprit
    if chosen and chosen.is_inferred and not scene.walk:
        return replace(chosen, evidence=(*chosen.evidence, _FROM_PATTERN()))
    return chosen


def _weight(culprit: Culprit) -> int:
    return max(culprit.size, culprit.weight)


def culprit_in_traceback(traceback: Traceback) -> Culprit | None:
    culprit = next(filter(None, (find(traceback) for find in _IN_TRACEBACK)), None)
    return culprit and replace(culprit, is_inferred=True, evidence=(*culprit.evidence, FROM_TRACEBACK()))
