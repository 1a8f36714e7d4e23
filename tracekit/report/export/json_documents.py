"""The JSON forms of a run and of a comparison."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tracekit.changes.deltas import MemoryChange
from tracekit.device import Device
from tracekit.findings.finding import Raised
from tracekit.fixes.for_failure import fixes_for
from tracekit.frameworks.deepspeed import sizing
from tracekit.memory.holders import Holder
from tracekit.memory.labelled import Moment
from tracekit.memory.model_state import BucketSetting, ExpectedState
from tracekit.memory.models import Model
from tracekit.oom.verdict import Verdict
from tracekit.report.export.json_predictions import remedy_document
from tracekit.report.export.json_text import SCHEMA
from tracekit.report.export.json_time import time_change_document, time_document
from tracekit.runs.run import Run

if TYPE_CHECKING:
    from tracekit.runs.compare import ComparedRuns

_LISTED = 20


def run_document(run: Run) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "devices": [_device(device) for device in run.devices],
        "findings": [_finding(finding) for finding in run.findings],
        "notes": [str(note) for note in run.notes],
    }


def diff_document(comparison: ComparedRuns) -> dict[str, Any]:
    change = comparison.change
    return {
        "schema": SCHEMA,
        "summary": comparison.trade,
        "memory": change.memory and _memory_change(change.memory),
        "time": change.time and time_change_document(change.time),
        "regression": comparison.regression,
        "settings": [setting._asdict() for setting in comparison.settings],
        "findings": [_finding(finding) for finding in comparison.findings],
        "notes": [str(note) for note in comparison.notes],
    }


def _device(device: Device) -> dict[str, Any]:
    peak, footprint = device.peak, device.footprint
    return {
        "rank": device.rank,
        "device": device.name,
        "peak": peak
        and {
            "bytes": peak.size,
            "reserved_bytes": device.peak_reserved,
            "setup_only": device.has_only_setup_readings,
            **_moment(peak),
        },
        "oom": device.oom and _oom(device.oom) | _remedies(device, device.oom),
        "time": device.time and time_document(device.time),
        "activities": footprint and {activity.value: peak for activity, peak in footprint.activity_peaks.items()},
        "models": footprint and [_model(model) for model in footprint.models],
        "micro_steps": footprint and footprint.micro_steps,
        "optimizer_steps": footprint and footprint.optimizer_steps,
        "buckets": device.buckets and _buckets(device.buckets),
        "model_state": device.expectation and _model_state(device.expectation),
    }


def _model(model: Model) -> dict[str, Any]:
    return {"role": model.role.value, "bytes": model.size, "site": model.line}


def _moment(moment: Moment) -> dict[str, Any]:
    return {
        "by_category": dict(moment.by_category),
        "inferred_by_category": {name: moment.inferred[name] for name in moment.by_category if name in moment.inferred},
        "phase": moment.phase,
        "layer": moment.layer,
        "site": moment.site,
    }


def _oom(verdict: Verdict) -> dict[str, Any]:
    account, request = verdict.account, verdict.request
    return {
        "cause": verdict.cause,
        "during": verdict.moment.activity.value,
        "culprit": verdict.culprit and verdict.culprit.name,
        "inferred": verdict.composition is None or bool(verdict.culprit and verdict.culprit.is_inferred),
        "form": verdict.message.form.value if verdict.message and verdict.message.form else None,
        "request_bytes": account.request or None,
        "live_bytes": verdict.moment.size,
        **_moment(verdict.moment),
        "holders": holder_documents(verdict.moment.holders),
        "request_shape": None if not request or request.shape is None else list(request.shape),
        "request_dtype": request and request.dtype,
        "statement": request.own and {"site": request.own.place, "text": request.own.text} if request else None,
        "survived": verdict.survived,
        "account": {
            "cached_bytes": account.cached,
            "rounding_bytes": account.rounding,
            "largest_hole_bytes": account.largest_hole,
            "outside_torch_bytes": account.outside_torch,
            "other_processes_bytes": account.other_processes,
            "free_bytes": account.free,
            "cap_bytes": account.cap,
            "capacity_bytes": account.capacity,
        },
    }


def holder_documents(holders: Iterable[Holder]) -> list[dict[str, Any]]:
    """Returns the rows of an account. They are the rows of the table `holders` too."""
    return [
        {
            "path": holder.path,
            "bytes": holder.size,
            "count": holder.count,
            "shape": None if holder.shape is None else list(holder.shape),
            "dtype": holder.dtype,
            "function": holder.found and holder.found.function,
            "holds": holder.found and holder.found.holds,
            "reach": holder.found and holder.found.reach,
            "viewed_bytes": holder.used,
            "shared_bytes": holder.shared,
            "also": holder.found and holder.found.also,
            "bytes_per_pass": holder.per_pass,
        }
        for holder in holders
    ]


def _remedies(device: Device, verdict: Verdict) -> dict[str, Any]:
    remedies = device.ranked_fixes
    need = remedies.need if remedies else None
    return {
        "need": need and {"bytes": need.peak, "range_bytes": [need.low, need.high]},
        "largest_micro_batch": remedies and remedies.largest_micro_batch,
        "fixes": [remedy_document(fix, device.facts) for fix in fixes_for(device, verdict, device.ranked_fixes)],
    }


def _buckets(buckets: BucketSetting) -> dict[str, Any]:
    return {
        "bytes": buckets.size,
        "elements": buckets.elements,
        "element_bytes": buckets.element_bytes,
        "count": buckets.count,
        "measured": buckets.measured,
    }


def _model_state(found: ExpectedState) -> dict[str, Any]:
    return {
        "parameters": found.plan.parameters,
        "world_size": found.plan.world_size,
        "zero_stage": found.plan.stage,
        "expected_gpu": sizing.on_gpu(found.plan),
        "expected_host": sizing.on_host(found.plan),
        "measured_gpu": dict(found.measured) or None,
        "deepspeed_estimate_bytes": found.deepspeeds_estimate,
        "assumptions": list(found.assumptions),
    }


def _finding(finding: Raised) -> dict[str, Any]:
    claim = finding.claim
    return {
        "code": finding.code,
        "severity": claim.severity,
        "title": claim.title,
        "rank": finding.rank,
        "device": finding.device.name,
        "evidence": "\n".join(claim.evidence),
        "fix": "\n".join(finding.fixes),
        "wont_help": "\n".join(claim.wont_help),
    }


def _memory_change(memory: MemoryChange) -> dict[str, Any]:
    return {
        "peak_delta_bytes": memory.delta,
        "reserved_delta_bytes": memory.reserved_delta,
        "before_bytes": memory.before.size,
        "after_bytes": memory.after.size,
        "noise_bytes": memory.noise,
        "by_category": memory.by_category,
        "by_holder": [{"path": change.path, "delta_bytes": change.delta} for change in memory.holders[:_LISTED]],
        "by_site": [
            {"site": site.site or None, "category": site.category, "delta_bytes": site.delta}
            for site in memory.sites[:_LISTED]
        ],
    }
