"""DistributedDataParallel."""

from __future__ import annotations

import polars as pl

from tracekit.frameworks.framework import Framework, Patterns, Signature
from tracekit.frameworks.predicates import LASTS, OUTLIVES_PHASE, OWN_OPERATOR
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.scenario import StateModel
from tracekit.vocabulary.categories import COMM_BUFFER
from tracekit.vocabulary.edits import script, worded
from tracekit.vocabulary.frameworks import DDP
from tracekit.vocabulary.labels import Scaling

_FILE = r"torch/nn/parallel/distributed\.py"
_FORWARD_ANNOTATION = r"DistributedDataParallel\.forward"


def _bucket(evidence: Evidence) -> pl.Expr:
    # Buckets are built once with the wrapper and again before the second forward pass.
    rebuilt = (
        evidence.under(_FORWARD_ANNOTATION)
        & ~evidence.within("")
        & (OWN_OPERATOR == "aten::empty")
        & (LASTS | OUTLIVES_PHASE)
    )
    return (
        evidence.under(r"c10d::Reducer::initialize_buckets.*")
        | evidence.at(_FILE, "_ddp_init_helper|_pre_forward|forward")
        | rebuilt
    )


_RULES = (
    CategoryRule(
        "ddp.bucket",
        COMM_BUFFER,
        "A gradient bucket, made by the wrapper and not by the model.",
        _bucket,
        scaling=Scaling.BUCKETS,
    ),
    CategoryRule(
        "distributed.staging",
        COMM_BUFFER,
        "Made by torch.distributed for a broadcast or another collective.",
        lambda evidence: (
            evidence.at(_FILE + r"|torch/distributed/(utils|distributed_c10d)\.py", r"(?!_recursive_to|to_map).*")
            & ~OUTLIVES_PHASE
        ),
    ),
)


FRAMEWORK = Framework(
    name=DDP,
    signature=Signature(file=_FILE, operator=_FORWARD_ANNOTATION),
    is_strategy=True,
    state_model=StateModel(DDP, "DistributedDataParallel", has_whole_buckets=True),
    patterns=Patterns(forward_annotations=_FORWARD_ANNOTATION),
    rules=_RULES,
    spellings={
        "fewer-reductions": worded(
            "accumulate gradients, for more compute with each reduction",
            script("with model.no_sync():", "around each pass but a step's last"),
        ),
    },
)
