"""DistributedDataParallel."""

from __future__ import annotations

import polars as pl

from tracekit.categories import COMM_BUFFER
from tracekit.rules.categories import rule as r
from tracekit.rules.categories.rule import CategoryRule, Evidence

FILE = r"torch/nn/parallel/distributed\.py"
ANNOTATION = r"DistributedDataParallel\.forward"


def _bucket(e: Evidence) -> pl.Expr:
    # Buckets are built once with the wrapper and again before the second forward pass.
    rebuilt = e.under(ANNOTATION) & ~e.within("") & (r.OPERATOR == "aten::empty") & (r.LASTS | r.OUTLIVES_PHASE)
    return (
        e.under(r"c10d::Reducer::initialize_buckets.*") | e.at(FILE, "_ddp_init_helper|_pre_forward|forward") | rebuilt
    )


RULES = (
    CategoryRule("ddp.bucket", COMM_BUFFER, "A gradient bucket, made by the wrapper and not by the model.", _bucket),
    CategoryRule(
        "distributed.staging",
        COMM_BUFFER,
        "Made by torch.distributed for a broadcast or another collective.",
        lambda e: (
            e.at(FILE + r"|torch/distributed/(utils|distributed_c10d)\.py", r"(?!_recursive_to|to_map).*")
            & ~r.OUTLIVES_PHASE
        ),
    ),
)
