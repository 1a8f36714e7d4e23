"""What `tracekit record` notes beside a rank's captures, because no capture holds it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from tracekit import capture as c
from tracekit.logged import Job, OomMessage


@dataclass(frozen=True, eq=False)
class Sidecar:
    path: Path
    rank: int
    job: Job
    owners: pl.DataFrame
    device: str
    gpu_model: str | None
    capacity: int | None
    failure: OomMessage | None  # the device's account at the out-of-memory error, if there was one


def job_with(job: Job, sidecar: Sidecar | None) -> Job:
    """The running job's own word outranks a log's or a config file's. The user's file is still the one to rewrite."""
    if sidecar is None:
        return job
    merged = replace(sidecar.job, ranks_seen=job.ranks_seen)
    if merged.config and job.config and job.config.document:
        merged.config = replace(merged.config, document=job.config.document)
    merged.fill_from(job)
    return merged


def capture_with(capture: c.Capture, sidecar: Sidecar | None) -> c.Capture:
    if sidecar is None:
        return capture
    capacities = {sidecar.device: sidecar.capacity} if sidecar.capacity else {}
    capture = replace(capture, rank=sidecar.rank, capacities=capture.capacities | capacities)
    capture = replace(capture, owners=sidecar.owners)
    if sidecar.device != "cpu":
        return capture
    # The host's allocator reports nothing older than the trace, so the owners stand in for its blocks.
    touched = capture.events.filter(device="cpu")["address"].implode()
    older = sidecar.owners.filter(~pl.col("address").is_in(touched)).with_columns(stack=0)
    events = capture.events.with_columns(total_allocated=pl.when(pl.col("device") != "cpu").then("total_allocated"))
    return replace(capture, events=events, blocks=older.select(*c.BLOCKS).cast(c.BLOCKS))
