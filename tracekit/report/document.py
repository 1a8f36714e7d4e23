"""The JSON forms of a run and of a comparison."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tracekit import sizing
from tracekit.changes import MemoryChange, TimeChange
from tracekit.device import Device
from tracekit.expected import BucketSetting, Expectation
from tracekit.memory import Moment
from tracekit.oom import Verdict
from tracekit.report.of_whatif import remedy_document
from tracekit.rules.findings.finding import Raised
from tracekit.run import Run
from tracekit.timing import model as m
from tracekit.whatif.estimate import Remedies

if TYPE_CHECKING:
    from tracekit.comparison import Comparison

SCHEMA = 1
_LISTED = 20


def run_document(run: Run) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "devices": [_device(device) for device in run.devices],
        "findings": [_finding(finding) for finding in run.findings],
        "notes": list(run.notes),
    }


def diff_document(comparison: Comparison) -> dict[str, Any]:
    change = comparison.change
    return {
        "schema": SCHEMA,
        "summary": comparison.trade,
        "memory": change.memory and _memory_change(change.memory),
        "time": change.time and _time_change(change.time),
        "regression": comparison.regression,
        "settings": [setting._asdict() for setting in comparison.settings],
        "findings": [_finding(finding) for finding in comparison.findings],
        "notes": list(comparison.notes),
    }


def _ms(length: float) -> float:
    return round(float(length), 6) + 0.0  # nanoseconds, and no negative zero


def _device(device: Device) -> dict[str, Any]:
    peak, footprint = device.peak, device.footprint
    return {
        "rank": device.rank,
        "device": device.name,
        "peak": peak and {"bytes": peak.size, "reserved_bytes": device.peak_reserved, **_moment(peak)},
        "oom": device.oom and _oom(device.oom) | _remedies(device.remedies),
        "time": device.time and _time(device.time),
        "micro_steps": footprint and footprint.micro_steps,
        "optimizer_steps": footprint and footprint.optimizer_steps,
        "buckets": device.buckets and _buckets(device.buckets),
        "model_state": device.expectation and _model_state(device.expectation),
    }


def _moment(moment: Moment) -> dict[str, Any]:
    return {
        "by_category": dict(moment.by_category),
        "inferred_by_category": {name: moment.inferred[name] for name in moment.by_category if name in moment.inferred},
        "phase": moment.phase,
        "layer": moment.layer,
        "site": moment.site,
    }


def _oom(verdict: Verdict) -> dict[str, Any]:
    account = verdict.account
    return {
        "cause": verdict.cause,
        "request_bytes": account.request or None,
        "live_bytes": verdict.moment.size,
        **_moment(verdict.moment),
        "survived": verdict.survived,
        "account": {
            "cached_bytes": account.cached,
            "largest_hole_bytes": account.largest_hole,
            "outside_torch_bytes": account.outside_torch,
            "other_processes_bytes": account.other_processes,
            "free_bytes": account.free,
            "cap_bytes": account.cap,
            "capacity_bytes": account.capacity,
        },
    }


def _remedies(remedies: Remedies | None) -> dict[str, Any]:
    need = remedies.need if remedies else None
    return {
        "need": need and {"bytes": need.peak, "range_bytes": [need.low, need.high]},
        "largest_micro_batch": remedies and remedies.largest_micro_batch,
        "fixes": [remedy_document(remedy) for remedy in (remedies.ranked if remedies else ())],
    }


def _time(time: m.Timing) -> dict[str, Any]:
    copies = [time.moved(part, pinned=pinned) for part in (m.TO_DEVICE, m.TO_HOST) for pinned in (True, False)]
    copies += [one for one in time.traffic if one.part != m.COMMUNICATION and one.pinned is None]
    collectives = time.moved(m.COMMUNICATION)
    return {
        "steps": len(time.steps),
        "step_ms": _ms(time.step),
        "by_part": {part: _ms(length) for part, length in time.by_part.items()},
        "left_out": [{"name": step.name, "reason": step.reason, "ms": _ms(step.length)} for step in time.left_out],
        "copies": [
            {
                "direction": one.part,
                "pinned": one.pinned,
                "bytes": round(one.size),
                "gb_per_s": one.gb_per_second and round(one.gb_per_second, 3),
            }
            | _overlap(one)
            for one in copies
            if one.count
        ],
        "collectives": _overlap(collectives),
    }


def _overlap(traffic: m.Traffic) -> dict[str, float]:
    return {"exposed_ms": _ms(traffic.exposed), "overlapped_ms": _ms(max(0, traffic.busy - traffic.exposed))}


def _buckets(buckets: BucketSetting) -> dict[str, Any]:
    return {
        "bytes": buckets.size,
        "elements": buckets.elements,
        "element_bytes": buckets.element_bytes,
        "count": buckets.count,
        "measured": buckets.measured,
    }


def _model_state(found: Expectation) -> dict[str, Any]:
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
        "fix": "\n".join(claim.fixes),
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
        "by_site": [
            {"site": s.site or None, "category": s.category, "delta_bytes": s.delta} for s in memory.sites[:_LISTED]
        ],
    }


def _time_change(time: TimeChange) -> dict[str, Any]:
    operators = list(time.by_operator.items())[:_LISTED]
    return {
        "step_delta_ms": _ms(time.delta),
        "before_ms": _ms(time.before.step),
        "after_ms": _ms(time.after.step),
        "noise_ms": _ms(time.noise),
        "by_part": {part: _ms(delta) for part, delta in time.by_part.items()},
        "by_operator": [{"operator": name, "part": part, "delta_ms": _ms(delta)} for (part, name), delta in operators],
    }
