"""The private pools of CUDA graphs."""

from __future__ import annotations

from dataclasses import replace

from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue import for_culprits, wont_help
from tracekit.frameworks.names import CUDA_GRAPHS
from tracekit.oom.culprit import Culprit
from tracekit.oom.scene import Scene, Traceback
from tracekit.vocabulary import causes, culprits
from tracekit.vocabulary.note import NoteKind

# A message's pools must be this share of all memory. It is chosen, since the message shows nothing else to weigh.
_LEAST_SHARE = 0.3

_GRAPH_POOLS = NoteKind("CUDA graphs' private pools hold {size:bytes}")
_POOLS_HELD = NoteKind(
    "there are {count:plural pool}, and {idle:bytes} of them lies idle where nothing else can use it"
)


def in_memory(scene: Scene) -> Culprit | None:
    account = scene.account
    if not account.private_idle:
        return None
    count = scene.memory.capture.segments.filter("private", device=scene.memory.device)["pool"].n_unique()
    evidence = _POOLS_HELD(count=count, idle=account.private_idle)
    culprit = _culprit(account.private, scene.memory.facts, may_share=count > 1)
    # The live blocks in a pool are the graphs' outputs, which sharing it would not remove.
    return replace(culprit, evidence=(evidence,), size=account.private_idle)


def in_traceback(traceback: Traceback) -> Culprit | None:
    account = traceback.account
    if account.private and account.private >= _LEAST_SHARE * account.reserved:
        return _culprit(account.private, traceback.facts, may_share=True)
    return None


def _culprit(size: int, facts: JobFacts, may_share: bool) -> Culprit:
    fixes = [for_culprits.FEWER_GRAPHS()]
    # torch.compile's own graphs share a pool already.
    if may_share and CUDA_GRAPHS not in facts.frameworks:
        fixes.insert(0, for_culprits.SHARE_A_POOL())
    reason, useless = _GRAPH_POOLS(size=size), (wont_help.POOLS_ARE_PRIVATE(),)
    return Culprit(culprits.GRAPH_POOLS, reason, tuple(fixes), wont_help=useless, cause=causes.PRIVATE_POOLS)
