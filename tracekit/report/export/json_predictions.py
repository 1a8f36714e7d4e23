"""The JSON forms of predictions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue.fix import Fix
from tracekit.fix_catalogue.wording import worded
from tracekit.fixes.priced import PredictedFix, cost_of, how_to
from tracekit.frameworks.deepspeed import sizing
from tracekit.report.export.json_text import SCHEMA
from tracekit.settings import KEYS, spelled
from tracekit.whatif.estimate import StepEstimate
from tracekit.whatif.host import HostMemory

if TYPE_CHECKING:
    from tracekit.runs.predict import WhatIfAnswer
    from tracekit.runs.tuning import TuneAnswer
    from tracekit.whatif.tuning.search import Candidate


def remedy_document(remedy: Fix | PredictedFix, facts: JobFacts) -> dict[str, Any]:
    if isinstance(remedy, Fix):
        figures = dict.fromkeys(("saves_bytes", "peak_bytes", "fits"))
        return {"fix": worded(remedy, facts), "set": {}, "cost": remedy.kind.cost, **figures}
    found = remedy.estimate
    return {
        "fix": how_to(remedy, facts),
        "set": {key: spelled(key, value) for key, value in found.changes.items()},
        "cost": cost_of(remedy),
        "saves_bytes": remedy.saving,
        "peak_bytes": found.peak,
        "fits": found.fits,
    }


def host_document(host: HostMemory | None) -> dict[str, Any]:
    return {
        "host_peak_bytes": host and host.peak,
        "host_range_bytes": host and [host.low, host.high],
        "host_by_category": host and dict(host.by_category),
        "machine": host
        and {"ranks": host.ranks, "peak_bytes": host.machine_peak, "ram_bytes": host.ram, "fits": host.fits},
    }


def step_document(step: StepEstimate | None) -> dict[str, Any]:
    return {
        "step_ms": step and step.ms,
        "step_ms_range": step and [step.low, step.high],
        "step_by_part": step and dict(step.by_part),
    }


def tune_document(answer: TuneAnswer) -> dict[str, Any]:
    room = answer.best.estimate.room
    return {
        "schema": SCHEMA,
        "candidates": [_candidate_document(candidate) for candidate in answer.candidates],
        "available_bytes": room and room.least,
        "present": {key: spelled(key, answer.now.known_value(key)) for key in KEYS},
        "notes": [str(note) for note in answer.notes],
    }


def _candidate_document(candidate: Candidate) -> dict[str, Any]:
    estimate = candidate.estimate
    return {
        "set": {key: spelled(key, value) for key, value in estimate.changes.items()},
        "fits": estimate.fits,
        "peak_bytes": estimate.peak,
        "range_bytes": [estimate.low, estimate.high],
        "reserved_bytes": estimate.reserved,
        **host_document(estimate.host),
        **step_document(candidate.step),
        "short_bytes": {"gpu": candidate.gpu_shortage, "host": candidate.host_shortage},
    }


def whatif_document(outlook: WhatIfAnswer) -> dict[str, Any]:
    after, now = outlook.after, outlook.now
    return {
        "schema": SCHEMA,
        "peak_bytes": after.peak,
        "range_bytes": [after.low, after.high],
        "reserved_bytes": after.reserved,
        "host_bytes": sum(sizing.on_host(after.setup.plan).values()) or None,
        **host_document(after.host),
        **step_document(outlook.step_after),
        "available_bytes": after.room and after.room.least,
        "available_range_bytes": after.room and [after.room.least, after.room.most],
        "fits": after.fits,
        "largest_micro_batch": outlook.largest_micro_batch,
        "by_category": dict(after.by_category),
        "phase": after.phase,
        "present": {key: spelled(key, now.known_value(key)) for key in KEYS},
        "fixes": [remedy_document(remedy, outlook.device.facts) for remedy in outlook.remedies],
        "notes": [str(note) for note in outlook.notes],
    }
