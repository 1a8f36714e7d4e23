"""The JSON form of a run."""

from __future__ import annotations

from typing import Any

from tracekit import steps as s
from tracekit.device import Device
from tracekit.memory import Moment
from tracekit.oom import Verdict
from tracekit.rules.findings.finding import Raised
from tracekit.run import Run

SCHEMA = 1


def document(run: Run) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "devices": [_device(device) for device in run.devices],
        "findings": [_finding(finding) for finding in run.findings],
        "notes": list(run.notes),
    }


def _device(device: Device) -> dict[str, Any]:
    peak, steps = device.peak, device.memory.steps if device.memory else None
    return {
        "rank": device.rank,
        "device": device.name,
        "peak": peak and {"bytes": peak.size, "reserved_bytes": device.peak_reserved, **_moment(peak)},
        "oom": device.oom and _oom(device.oom),
        "time": None,
        "micro_steps": steps and len(steps.starts(s.FORWARD)),
        "optimizer_steps": steps and len(steps.starts(s.OPTIMIZER)),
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
        "request_bytes": account.request,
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


def _finding(finding: Raised) -> dict[str, Any]:
    claim = finding.claim
    return {
        "code": finding.code,
        "severity": claim.severity,
        "title": claim.title,
        "rank": finding.device.rank,
        "device": finding.device.name,
        "evidence": "\n".join(claim.evidence),
        "fix": "\n".join(claim.fixes),
        "wont_help": "\n".join(claim.wont_help),
    }
