"""Memory that a job sets aside to run faster: generation's key-value cache, and the private pools of CUDA graphs."""

from __future__ import annotations

from dataclasses import replace

import polars as pl

from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue import for_culprits, wont_help
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import RECORDED, SIZE, during, labelled, scales_with
from tracekit.lifetimes.replay import bytes_of
from tracekit.oom.captured import CapturedOom
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.oom.tracebacks import Traceback
from tracekit.vocabulary import categories, causes, culprits
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.frameworks import CUDA_GRAPHS
from tracekit.vocabulary.labels import Scaling
from tracekit.vocabulary.note import NoteKind

# In a log, private pools must be this share of the reserved bytes. It is chosen.
_LEAST_POOL_SHARE = 0.3

KV_CACHE = NoteKind("the key-value cache fills the GPU")
_CACHE_HELD = NoteKind("it holds {size:bytes}<, and gains {each:bytes} with each token>")
_GRAPH_POOLS = NoteKind("CUDA graphs' private pools hold {size:bytes}")
_POOLS_HELD = NoteKind(
    "there are {count:plural pool}, and {idle:bytes} of them lies idle where nothing else can use it"
)


def kv_cache(oom: CapturedOom) -> Culprit | None:
    """Finds the keys and values that generation keeps. The first fix halves the number of prompts."""
    held = oom.blocks.filter(labelled(categories.KV_CACHE))
    if held.is_empty():
        return None
    made = oom.history.filter(labelled(categories.KV_CACHE))
    # The first pass may lack its start, and the last its end.
    totals = made.filter(RECORDED).group_by("micro_step", maintain_order=True).agg(SIZE.sum())["size"][1:-1]
    each = int(totals[-1] - totals[-2]) if len(totals) > 1 and totals[-1] > totals[-2] else None
    evidence = _CACHE_HELD(size=bytes_of(held.filter(~pl.col("failed"))), each=each)
    # Everything else in a pass follows the number of prompts too.
    follows = oom.history.filter(scales_with(Scaling.BATCH), during(oom.moment.activity))
    culprit = replace(_cache_culprit(oom.common_call_of(held)), evidence=(evidence,))
    return culprit.with_blocks(held, FixEffect.HALVED, made=follows)


def kv_cache_in_traceback(traceback: Traceback) -> Culprit | None:
    if traceback.activity is Activity.TRAINING or not traceback.has_call(registry.patterns().cache_calls):
        return None
    return _cache_culprit(traceback.line)


def _cache_culprit(line: str | None) -> Culprit:
    fixes = for_culprits.FEWER_PROMPTS(line=line), for_culprits.SHORTER_GENERATIONS(), for_culprits.SMALLER_CACHE()
    useless = (wont_help.CACHE_STILL_GROWS(),)
    return Culprit(culprits.KV_CACHE, KV_CACHE(), fixes, wont_help=useless, cause=causes.KV_CACHE)


def graph_pools(oom: CapturedOom) -> Culprit | None:
    """Finds idle memory in private pools, which only their own CUDA graphs can use."""
    account = oom.account
    if not account.private_idle:
        return None
    count = oom.memory.capture.segments.filter("private", device=oom.memory.device)["pool"].n_unique()
    evidence = _POOLS_HELD(count=count, idle=account.private_idle)
    culprit = _pools_culprit(account.private, oom.memory.facts, may_share=count > 1)
    # The live blocks in a pool are the graphs' outputs, which sharing it would not remove.
    return replace(culprit, evidence=(evidence,), size=account.private_idle)


def graph_pools_in_traceback(traceback: Traceback) -> Culprit | None:
    account = traceback.account
    if account.private and account.private >= _LEAST_POOL_SHARE * account.reserved:
        return _pools_culprit(account.private, traceback.facts, may_share=True)
    return None


def _pools_culprit(size: int, facts: JobFacts, may_share: bool) -> Culprit:
    fixes = [for_culprits.FEWER_GRAPHS()]
    # torch.compile's own graphs share a pool already.
    if may_share and CUDA_GRAPHS not in facts.frameworks:
        fixes.insert(0, for_culprits.SHARE_A_POOL())
    reason, useless = _GRAPH_POOLS(size=size), (wont_help.POOLS_ARE_PRIVATE(),)
    return Culprit(culprits.GRAPH_POOLS, reason, tuple(fixes), wont_help=useless, cause=causes.PRIVATE_POOLS)
