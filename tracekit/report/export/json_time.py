"""The JSON forms of step time, and of a change in it."""

from __future__ import annotations

from typing import Any

from tracekit.changes.deltas import TimeChange
from tracekit.timing.step_time import Timing, Traffic, summed
from tracekit.vocabulary import step_parts

_OPERATORS_LISTED = 20


def _ms(length: float) -> float:
    return round(float(length), 6) + 0.0  # nanoseconds, and no negative zero


def time_document(time: Timing) -> dict[str, Any]:
    copies = [
        time.moved(part, pinned=pinned)
        for part in (step_parts.TO_DEVICE, step_parts.TO_HOST)
        for pinned in (True, False)
    ]
    copies += [
        summed(part, (one for one in time.traffic if one.part == part and one.pinned is None))
        for part in (step_parts.TO_DEVICE, step_parts.TO_HOST)
    ]
    collectives = time.moved(step_parts.COMMUNICATION)
    return {
        "steps": len(time.steps),
        "step_ms": _ms(time.step),
        "by_part": {part: _ms(length) for part, length in time.by_part.items()},
        "other_by_cause": {cause: _ms(length) for cause, length in time.other_by_cause.items()},
        "by_timer": {timer: _ms(length) for timer, length in time.by_timer.items()},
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


def _overlap(traffic: Traffic) -> dict[str, float]:
    return {"exposed_ms": _ms(traffic.exposed), "overlapped_ms": _ms(max(0, traffic.busy - traffic.exposed))}


def time_change_document(time: TimeChange) -> dict[str, Any]:
    operators = list(time.by_operator.items())[:_OPERATORS_LISTED]
    return {
        "step_delta_ms": _ms(time.delta),
        "before_ms": _ms(time.before.step),
        "after_ms": _ms(time.after.step),
        "noise_ms": _ms(time.noise),
        "by_part": {part: _ms(delta) for part, delta in time.by_part.items()},
        "by_operator": [{"operator": name, "part": part, "delta_ms": _ms(delta)} for (part, name), delta in operators],
        "other_by_cause": {cause: _ms(time.rise_in_gaps(cause)) for cause in step_parts.CAUSES},
        "by_kernel": [
            {
                "kernel": name,
                "before_calls": round(before.calls, 3),
                "after_calls": round(after.calls, 3),
                "delta_ms": _ms(after.ms - before.ms),
            }
            for name, (before, after) in list(time.by_kernel.items())[:_OPERATORS_LISTED]
            if before != after
        ],
    }
