"""The answer to `plan`: a simulated job, predicted as a recorded one is, and the longest sequences that it fits."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from tracekit.collector import collector_paused
from tracekit.errors import TracekitError
from tracekit.evidence.model import Model
from tracekit.evidence.plan import Plan
from tracekit.fixes.by_settings import largest_micro_batch
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.inputs.workspace import Workspace
from tracekit.runs.load import load_run
from tracekit.runs.predict import WhatIfAnswer, predict_with, prediction_target
from tracekit.runs.run import Run
from tracekit.settings import Written, parse_changes
from tracekit.whatif.planning.capture import Simulated
from tracekit.whatif.planning.job import PlannedJob, planned_job
from tracekit.whatif.predictor import Predictor

PLAN_FILE = "plan.json"
# Lengths are searched in steps of 128, or of 3 to 6% if that is more. These are chosen.
_LENGTH_STEP, _SIGNIFICANT_BITS = 128, 5
_LONGEST_SEARCHED = 1 << 17  # The search also stops at the model's own limit.


@dataclass(frozen=True, eq=False)
class PlanAnswer:
    plan: Plan
    prediction: WhatIfAnswer
    # Each of these has room with the other as planned, and is 0 if none has. Where the prediction `is_unprovable`,
    # they hold only if its assumptions do.
    largest_micro_batch: int | None
    longest_sequence: int | None


@collector_paused()  # Otherwise it scans all of torch's objects again and again.
def plan_job(
    model: Model,
    config: DeepSpeedConfig | None,
    settings: Mapping[str, Written],
    gpu: str | None,
    capacity: int | None,
    host_ram: int | None,
) -> PlanAnswer:
    job = planned_job(model, config, parse_changes(settings), gpu, capacity, host_ram)
    plan = Simulated(job).plan()
    run = _run_without_gpu(plan, model.name)
    target = prediction_target(run, capacity, host_ram, model)
    prediction = predict_with(run, target, {}, capacity)
    batch = prediction.largest_micro_batch
    if prediction.after.is_unprovable:
        batch = largest_micro_batch(target.predictor, {}, despite_unknowns=True)
    return PlanAnswer(plan, prediction, batch, _longest_sequence(job, plan, target.predictor))


def run_of(plan: Plan, name: str) -> Run:
    """Reads a plan as `analyze` would read its file."""
    workspace = Workspace()
    path = workspace.holding(name, Path(PLAN_FILE), msgspec.json.encode(plan))
    return replace(load_run([path], workspace=workspace), name=name)


def _run_without_gpu(plan: Plan, name: str) -> Run:
    """Reads a plan without its GPU, which spares the verdict that an analysis would make and this makes itself."""
    return run_of(msgspec.structs.replace(plan, job=msgspec.structs.replace(plan.job, capacity=None)), name)


def _longest_sequence(job: PlannedJob, plan: Plan, predictor: Predictor) -> int | None:
    """Returns the longest sequence that has room, or None if there is no GPU or no length.

    A model may do more from some length on, as when it needs a mask for its window. So a length is only ever judged by
    shrinking a dry run that was at least as long.
    """
    planned, room = predictor.now.sequence_length, predictor.unchanged.room
    if planned is None or room is None:
        return None
    limit = min(plan.job.sizes.longest_sequence or _LONGEST_SEARCHED, _LONGEST_SEARCHED)
    if not predictor.unchanged.has_room or planned >= limit:
        return _longest_within(predictor, 0, planned)

    margin = predictor.unchanged.high / predictor.unchanged.peak

    def may_fit(length: int) -> bool:
        return predictor.peak_of({"sequence_length": length}) * margin <= room.least

    guess = _highest(planned, limit, may_fit)
    if guess == planned:
        return planned
    longer = replace(job, settings=job.settings | {"sequence_length": guess})
    try:
        simulated = Simulated(replace(longer, scenario=replace(job.scenario, sequence_length=guess)))
    except TracekitError:  # The model may not run at that length at all.
        return planned
    run = _run_without_gpu(simulated.plan(), job.model.name)
    return _longest_within(prediction_target(run, job.capacity, job.host_ram).predictor, planned, guess)


def _longest_within(predictor: Predictor, low: int, high: int) -> int:
    return _highest(low, high, lambda length: predictor.fits({"sequence_length": length}, despite_unknowns=True))


def _highest(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """Returns `high` if the test holds for it, else the highest round length between for which it does, else `low`."""
    if holds(high):
        return high
    lengths = [length for length in range(_LENGTH_STEP, high, _LENGTH_STEP) if low < length and _is_round(length)]
    count = bisect_left(lengths, True, key=lambda length: not holds(length))
    return lengths[count - 1] if count else low


def _is_round(length: int) -> bool:
    """Tells whether a length has only so many significant bits, as 20,480 has and 20,096 has not."""
    return length % (1 << max(0, length.bit_length() - _SIGNIFICANT_BITS)) == 0
