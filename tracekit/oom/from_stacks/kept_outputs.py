"""Results that are collected on the GPU, batch after batch."""

from __future__ import annotations

import re
from dataclasses import replace

import polars as pl

from tracekit.fix_catalogue import for_culprits, wont_help
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import IN_BACKWARD, SIZE, has_role
from tracekit.lifetimes.replay import bytes_of
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.oom.scene import Scene, Traceback, blaming
from tracekit.vocabulary import causes, culprits
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, Activity
from tracekit.vocabulary.labels import Role
from tracekit.vocabulary.note import NoteKind

# From a traceback, a join outside the model must ask for this share of all memory. It is chosen: joining a pile
# asks for as much again as the pile holds.
_LEAST_REQUEST_SHARE = 0.15
_JOINS = re.compile(r"\btorch\.(cat|concat|stack|vstack)\(")

_KEPT_OUTPUTS = NoteKind("results are kept on the GPU, batch after batch")
_COLLECTED_OUTPUTS = NoteKind("every batch's outputs are kept on the GPU, to compute metrics at the end")
_PILE = NoteKind("{count:plural batch} left {size:bytes} behind, {each:bytes} each<, from {line}>")
_REGROWN = NoteKind("each batch joins them anew, which needs room for two copies")


def regrown(scene: Scene) -> Culprit | None:
    """Finds results that are joined into one tensor, of which each batch makes a larger copy."""
    held, ever = (rows.filter(has_role(Role.COLLECTED)) for rows in (scene.rows, scene.history))
    if held.is_empty():
        return None
    joins = ever.filter(stack=held.sort("size")["stack"][-1])["size"]
    each = int(joins[-1] - joins[-2]) if len(joins) > 1 else int(joins[-1]) // 2
    size = bytes_of(held.filter(~pl.col("failed"))) or bytes_of(held) - each
    in_library = held.select(scene.in_call(registry.patterns().collecting_calls).any()).item()
    line = None if in_library else scene.line_of(held)
    pile = _PILE(count=max(1, round(size / max(each, 1))), size=size, each=each, line=line)
    culprit = _culprit(scene.moment.activity, in_library, line, each)
    return blaming(replace(culprit, evidence=(pile, _REGROWN())), held, FixEffect.REMOVED, ever)


def piled(scene: Scene) -> Culprit | None:
    """Finds results that are kept one by one, as in a list."""
    growth = scene.growth
    if growth is None:
        return None
    held = scene.rows.filter(pl.col("row").is_in(growth.rows))
    line = scene.call_of(held)
    culprit = replace(_culprit(scene.moment.activity, False, line, growth.per_pass), is_inferred=True)
    pile = _PILE(count=growth.passes, size=growth.kept, each=growth.per_pass, line=line)
    # A request to join the pile goes with it.
    joining = scene.rows.filter("failed", ~IN_BACKWARD, growth.kept / 2 <= SIZE)
    return blaming(replace(culprit, evidence=(pile,)), pl.concat([held, joining]), FixEffect.REMOVED)


def in_traceback(traceback: Traceback) -> Culprit | None:
    if traceback.passes(registry.patterns().collecting_calls):
        return _culprit(traceback.activity, True, None, None)
    joins = bool(traceback.code and _JOINS.search(traceback.code[0])) and not traceback.passes(
        registry.patterns().model_calls
    )
    if joins and traceback.request_share >= _LEAST_REQUEST_SHARE and traceback.activity is not Activity.SETUP:
        return _culprit(traceback.activity, False, traceback.line, None)
    return None


def _culprit(activity: Activity, in_library: bool, line: str | None, each: int | None) -> Culprit:
    reason, fixes = _KEPT_OUTPUTS(), [for_culprits.KEEP_SMALL_RESULTS(line=line)]
    if in_library:
        reason, fixes = (
            _COLLECTED_OUTPUTS(),
            [for_culprits.REDUCE_COLLECTED(), for_culprits.MOVE_COLLECTED(each=each)],
        )
    useless = wont_help.PILE_STILL_GROWS() if activity in OUTSIDE_TRAINING else wont_help.ONLY_DELAYS()
    return Culprit(culprits.KEPT_OUTPUTS, reason, tuple(fixes), wont_help=(useless,), cause=causes.LEAK)
