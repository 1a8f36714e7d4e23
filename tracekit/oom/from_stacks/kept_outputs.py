"""Results that are collected on the GPU, batch after batch."""

from __future__ import annotations

import re
from dataclasses import replace

import polars as pl

from tracekit.fix_catalogue import for_culprits, wont_help
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import IN_BACKWARD, SIZE, has_role
from tracekit.lifetimes.replay import bytes_of
from tracekit.oom.captured import CapturedOom
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.oom.tracebacks import Traceback
from tracekit.vocabulary import causes, culprits
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, Activity
from tracekit.vocabulary.labels import Role
from tracekit.vocabulary.note import NoteKind

# From a traceback, a torch.cat outside the model must ask for this share of all memory. It is chosen: concatenating
# results asks for as much again as they hold.
_LEAST_REQUEST_SHARE = 0.15
_JOINS = re.compile(r"\btorch\.(cat|concat|stack|vstack)\(")

_KEPT_OUTPUTS = NoteKind("results are kept on the GPU, batch after batch")
_COLLECTED_OUTPUTS = NoteKind("every batch's outputs are kept on the GPU, to compute metrics at the end")
_LEFT_BEHIND = NoteKind("{count:plural batch} left {size:bytes} behind, {each:bytes} each<, from {line}>")
_CONCATENATED = NoteKind("each batch joins them anew, which needs room for two copies")


def concatenated(oom: CapturedOom) -> Culprit | None:
    """Finds results that are gathered with torch.cat, so that each batch makes a larger copy of them all."""
    held, made = (rows.filter(has_role(Role.COLLECTED)) for rows in (oom.blocks, oom.history))
    if held.is_empty():
        return None
    joins = made.filter(stack=held.sort("size")["stack"][-1])["size"]
    each = int(joins[-1] - joins[-2]) if len(joins) > 1 else int(joins[-1]) // 2
    size = bytes_of(held.filter(~pl.col("failed"))) or bytes_of(held) - each
    in_library = held.select(oom.in_call(registry.patterns().collecting_calls).any()).item()
    line = None if in_library else oom.line_of(held)
    left_behind = _LEFT_BEHIND(count=max(1, round(size / max(each, 1))), size=size, each=each, line=line)
    culprit = _culprit(oom.moment.activity, in_library, line, each)
    culprit = replace(culprit, evidence=(left_behind, _CONCATENATED()))
    return culprit.with_blocks(held, FixEffect.REMOVED, made=made)


def appended(oom: CapturedOom) -> Culprit | None:
    """Guesses from their growth that results are kept one by one, as in a list."""
    growth = oom.growth
    if growth is None:
        return None
    held = oom.blocks.filter(pl.col("row").is_in(growth.rows))
    line = oom.common_call_of(held)
    culprit = replace(_culprit(oom.moment.activity, False, line, growth.per_pass), is_inferred=True)
    left_behind = _LEFT_BEHIND(count=growth.passes, size=growth.kept, each=growth.per_pass, line=line)
    # A failed request that is large enough to be their concatenation counts with them.
    joining = oom.blocks.filter("failed", ~IN_BACKWARD, growth.kept / 2 <= SIZE)
    culprit = replace(culprit, evidence=(left_behind,))
    return culprit.with_blocks(pl.concat([held, joining]), FixEffect.REMOVED)


def in_traceback(traceback: Traceback) -> Culprit | None:
    """Finds a failure where a library collects predictions, or in a large torch.cat outside the model."""
    if traceback.has_call(registry.patterns().collecting_calls):
        return _culprit(traceback.activity, True, None, None)
    if not traceback.code or not _JOINS.search(traceback.code[0]):
        return None
    if traceback.has_call(registry.patterns().model_calls) or traceback.activity is Activity.SETUP:
        return None
    if traceback.request_share >= _LEAST_REQUEST_SHARE:
        return _culprit(traceback.activity, False, traceback.line, None)
    return None


def _culprit(activity: Activity, in_library: bool, line: str | None, each: int | None) -> Culprit:
    reason, fixes = _KEPT_OUTPUTS(), [for_culprits.KEEP_SMALL_RESULTS(line=line)]
    if in_library:
        reason = _COLLECTED_OUTPUTS()
        fixes = [for_culprits.REDUCE_COLLECTED(), for_culprits.MOVE_COLLECTED(each=each)]
    useless = wont_help.PILE_STILL_GROWS() if activity in OUTSIDE_TRAINING else wont_help.ONLY_DELAYS()
    return Culprit(culprits.KEPT_OUTPUTS, reason, tuple(fixes), wont_help=(useless,), cause=causes.LEAK)
