"""What `tracekit record` notes beside a rank's captures, because no capture holds it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from tracekit.evidence.capture import BLOCKS, Capture
from tracekit.evidence.job import FactSource, JobFacts
from tracekit.evidence.log import OomMessage
from tracekit.evidence.walk import Walk
from tracekit.frameworks.deepspeed.config import Origin


@dataclass(frozen=True, eq=False)
class Sidecar:
    """One rank's sidecar file. docs/sidecar.md describes what it stores."""

    path: Path
    rank: int
    facts: JobFacts
    owners: pl.DataFrame
    device: str
    gpu_model: str | None
    capacity: int | None
    failure: OomMessage | None  # the device's memory figures at the out-of-memory error, if there was one
    # These are torch's own counters, or 0 where the recording has none.
    peak: int = 0
    peak_reserved: int = 0
    walks: tuple[Walk, ...] = ()


def facts_with_sidecar(facts: JobFacts, sidecar: Sidecar | None) -> JobFacts:
    """Returns the job's facts with the sidecar's merged in. Those outrank a log's or a config file's."""
    if sidecar is None:
        return facts
    merged = replace(sidecar.facts, ranks_seen=facts.ranks_seen).completed_by(facts)
    recorded, other = sidecar.facts.config, facts.config
    if not (recorded and other and other.document):
        return merged
    # The settings are those that the job ran with, but the document to edit is the nearest to the user's own.
    origin = Origin.LOG if facts.sources.get("config") is FactSource.LOG else Origin.FILE
    if origin is Origin.LOG and recorded.origin is Origin.RECORDED_COPY:
        return merged
    return replace(merged, config=replace(recorded, path=other.path, document=other.document, origin=origin))


def capture_with_sidecar(capture: Capture, sidecar: Sidecar | None) -> Capture:
    """Returns the capture with the rank, the capacity, the owners and the holders that the recorder noted."""
    if sidecar is None:
        return capture
    capacities = {sidecar.device: sidecar.capacity} if sidecar.capacity else {}
    capture = replace(capture, rank=sidecar.rank, capacities=capture.capacities | capacities)
    capture = replace(capture, owners=sidecar.owners, walks=sidecar.walks)
    if sidecar.device != "cpu":
        return capture
    # The host's allocator reports nothing older than the trace, so the owners stand in for its blocks.
    touched = capture.events.filter(device="cpu")["address"].implode()
    older = sidecar.owners.filter(~pl.col("address").is_in(touched)).with_columns(stack=0)
    events = capture.events.with_columns(total_allocated=pl.when(pl.col("device") != "cpu").then("total_allocated"))
    return replace(capture, events=events, blocks=older.select(*BLOCKS).cast(BLOCKS))
