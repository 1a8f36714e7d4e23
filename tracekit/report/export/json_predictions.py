"""Fills in the JSON of `plan`, `whatif` and `tune`, and that of a fix. json_schema.py gives its shape."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgspec

from tracekit.fixes.instructions import Instruction, instructions
from tracekit.frameworks.deepspeed import sizing
from tracekit.report.export import json_schema as schema
from tracekit.settings import written
from tracekit.whatif.estimate import StepEstimate
from tracekit.whatif.host import HostMemory

if TYPE_CHECKING:
    from tracekit.runs.planning import PlanAnswer
    from tracekit.runs.predict import WhatIfAnswer
    from tracekit.runs.tuning import TuneAnswer
    from tracekit.whatif.tuning.search import Candidate


def whatif_document(answer: WhatIfAnswer) -> dict[str, Any]:
    return schema.to_dict(_prediction(answer))


def plan_document(answer: PlanAnswer) -> dict[str, Any]:
    sizes, is_unproven = answer.plan.job.sizes, answer.prediction.after.is_unprovable
    return schema.to_dict(
        schema.Plan(
            **msgspec.structs.asdict(_prediction(answer.prediction)),
            model=sizes.name,
            parameters=sizes.all_parameters,
            trained_parameters=sizes.parameters,
            largest_sequence_length=0 if is_unproven and answer.longest_sequence else answer.longest_sequence,
        )
    )


def _prediction(answer: WhatIfAnswer) -> schema.Prediction:
    after = answer.after
    return schema.Prediction(
        schema=schema.VERSION,
        peak_bytes=after.peak,
        range_bytes=[after.low, after.high],
        reserved_bytes=after.reserved,
        host_bytes=sum(sizing.on_host(after.scenario).values()) or None,
        **_host_and_step(after.host, answer.step_after),
        available_bytes=after.room.least if after.room else None,
        available_range_bytes=[after.room.least, after.room.most] if after.room else None,
        fits=after.fits,
        largest_micro_batch=answer.largest_micro_batch,
        by_category=dict(after.by_category),
        phase=after.phase,
        present=written(answer.now.known_values()),
        fixes=[fix_entry(one) for one in instructions(answer.fixes, answer.device.facts)],
        notes=[str(note) for note in answer.notes],
        simulated=answer.now.is_simulated,
    )


def tune_document(answer: TuneAnswer) -> dict[str, Any]:
    room = answer.best.estimate.room
    return schema.to_dict(
        schema.Tuning(
            schema=schema.VERSION,
            candidates=[_candidate(candidate, answer) for candidate in answer.candidates],
            available_bytes=room.least if room else None,
            present=written(answer.now.known_values()),
            notes=[str(note) for note in answer.notes],
            simulated=answer.now.is_simulated,
        )
    )


def fix_entry(fix: Instruction) -> schema.Fix:
    return schema.Fix(
        fix=fix.text,
        claim=fix.claim,
        gain=fix.gain,
        cost=fix.cost,
        edits=[schema.Edit(edit.place.value, edit.code, edit.detail or None) for edit in fix.edits],
        source=fix.source,
        caveats=list(fix.caveats),
        set=written(fix.changes),
        saves_bytes=fix.saves_bytes,
        saves_ms=fix.saves_ms,
        peak_bytes=fix.peak,
        fits=fix.fits,
    )


def _candidate(candidate: Candidate, answer: TuneAnswer) -> schema.Candidate:
    estimate = candidate.estimate
    fix = answer.fix if answer.fix and candidate is answer.best else answer.instruction_for(candidate)
    return schema.Candidate(
        set=written(estimate.changes),
        fits=estimate.fits,
        peak_bytes=estimate.peak,
        range_bytes=[estimate.low, estimate.high],
        reserved_bytes=estimate.reserved,
        **_host_and_step(estimate.host, candidate.step),
        short_bytes=schema.Shortage(gpu=candidate.gpu_shortage, host=candidate.host_shortage),
        fix=fix_entry(fix) if fix else None,
    )


def _host_and_step(host: HostMemory | None, step: StepEstimate | None) -> dict[str, Any]:
    """Returns the keys that a prediction and a candidate of `tune` share."""
    return {
        "host_peak_bytes": host.peak if host else None,
        "host_range_bytes": [host.low, host.high] if host else None,
        "host_by_category": dict(host.by_category) if host else None,
        "machine": _machine(host) if host else None,
        "step_ms": step.ms if step else None,
        "step_ms_range": [step.low, step.high] if step else None,
        "step_by_part": dict(step.by_part) if step else None,
    }


def _machine(host: HostMemory) -> schema.Machine:
    return schema.Machine(ranks=host.ranks, peak_bytes=host.machine_peak, ram_bytes=host.ram, fits=host.fits)
