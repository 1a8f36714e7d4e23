"""What the predictor covers. It models the training of one model, and says so wherever a job does more."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import polars as pl

from tracekit.errors import TracekitError
from tracekit.frameworks import registry
from tracekit.frameworks.predicates import during
from tracekit.lifetimes.steps.intervals import INTERVALS
from tracekit.measured_device import MeasuredDevice
from tracekit.memory.labelled import Memory
from tracekit.memory.models import ModelRole
from tracekit.scenario import Scenario
from tracekit.settings import Affects, Changes, keys_that_affect
from tracekit.vocabulary import culprits, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, WHEN, Activity
from tracekit.vocabulary.note import Importance, Note, NoteKind

# The predictor would take these for part of the step, and scale or repeat them.
_NOT_PART_OF_A_STEP = (culprits.STALE_MODEL, culprits.UNUSED_GRAPH, culprits.GRAPH_POOLS, culprits.KEPT_OUTPUTS)
# These settings change the framework's own blocks, so predicting them takes a model of its state.
STATE_KEYS = keys_that_affect(Affects.PLACEMENT, Affects.BUFFERS, Affects.OPTIMIZER)

SEE_THE_ANALYSIS = "`tracekit analyze` gives the fixes for that"
_FAILURE_LEFT_OUT = NoteKind(
    "This predicts a training step only, and {gap}. `tracekit analyze` gives the fixes for that.", Importance.DECISIVE
)
_ACTIVITY_LEFT_OUT = NoteKind(
    "This predicts a training step only. The job also peaks at {peak:bytes} {when}.", Importance.DECISIVE
)
_GENERATION_VARIES = NoteKind(
    "Longer generations than the recorded ones need more, so no fit is promised.", Importance.DECISIVE
)
_SEVERAL_MODELS = NoteKind(
    "The job holds {count:plural model}, and this treats them as one, so no fit is promised.", Importance.DECISIVE
)


def not_modelled(device: MeasuredDevice) -> str | None:
    """Says why no change of settings can be predicted to cure the device's failure, if that is so."""
    if device.oom is None or not device.failed:
        return None
    if device.oom.moment.activity in OUTSIDE_TRAINING:
        return f"it failed {WHEN[device.oom.moment.activity]}"
    if device.oom.culprit and device.oom.culprit.name in _NOT_PART_OF_A_STEP:
        return f"it failed as {device.oom.culprit.reason}"
    return None


def training_of(memory: Memory) -> Memory:
    """Returns the memory of training alone, without evaluation, saving and the like, or a failure in them.

    The memory of a job that never trains is returned as it is.
    """
    activities = {stretch.activity for stretch in memory.activities.stretches}
    if Activity.TRAINING not in activities or activities.isdisjoint(OUTSIDE_TRAINING):
        return memory
    steps, at = memory.steps, memory.activities.at
    passes = steps.intervals.filter(phase=phases.FORWARD).select("start", "micro_step").iter_rows()
    others = [micro_step for start, micro_step in passes if at(start) in OUTSIDE_TRAINING]
    intervals = steps.intervals.with_columns(
        phase=pl.when(pl.col("micro_step").is_in(others))
        .then(pl.lit(phases.BETWEEN))
        .otherwise("phase")
        .cast(INTERVALS["phase"])
    )
    fatal_oom = None if steps.fatal_oom is None or at(steps.fatal_oom) in OUTSIDE_TRAINING else steps.fatal_oom
    # What they leave behind for training, such as a loaded checkpoint, is still there.
    trained_at = pl.lit(
        pl.Series([stretch.start for stretch in memory.activities.stretches if stretch.activity is Activity.TRAINING])
    )
    reaches_training = trained_at.search_sorted(pl.col("freed")) > trained_at.search_sorted(pl.col("born"))
    table = memory.table.filter(~during(*OUTSIDE_TRAINING) | reaches_training)
    return replace(memory, table=table, steps=replace(steps, intervals=intervals, fatal_oom=fatal_oom))


def activity_peaks(device: MeasuredDevice) -> Mapping[Activity, int]:
    return device.footprint.activity_peaks if device.footprint else {}


def check_covered(device: MeasuredDevice, changed: Collection[str]) -> None:
    """Refuses a change that the predictor has no model of for this job."""
    peaks = activity_peaks(device)
    if (reason := not_modelled(device)) and Activity.TRAINING not in peaks:
        raise TracekitError(device.label(), f"{reason}, and the predictor has no model of that", SEE_THE_ANALYSIS)
    for framework in registry.frameworks_named(device.facts.frameworks):
        if key := next((key for key in framework.unmodelled_keys if key in changed), None):
            raise _no_model(key, framework.name)


def check_strategy_is_modelled(device: MeasuredDevice, now: Scenario, changes: Changes) -> None:
    """Refuses to change the state of a strategy that has no `StateModel`. Another's would give a wrong answer."""
    changed = [key for key in changes if key in STATE_KEYS and changes[key] != now.value(key)]
    for framework in registry.frameworks_named(device.facts.frameworks):
        if changed and framework.is_strategy and framework.state_model is None:
            raise _no_model(changed[0], framework.name)


def _no_model(key: str, framework: str) -> TracekitError:
    cause = f"the job uses {framework}, and the predictor has no model of what this does then"
    return TracekitError(key, cause, "Record a short run with the change")


def left_out(device: MeasuredDevice, changed: Collection[str]) -> tuple[list[Note], bool]:
    """Returns notes on what a prediction leaves out, and whether that could be what decides if the job fits."""
    peaks = activity_peaks(device)
    models = device.footprint.models if device.footprint else ()
    notes, may_decide = [], False
    if reason := not_modelled(device):
        notes.append(_FAILURE_LEFT_OUT(gap=reason))
        may_decide = True
    elif Activity.TRAINING in peaks:
        for activity in (activity for activity in OUTSIDE_TRAINING if activity in peaks):
            notes.append(_ACTIVITY_LEFT_OUT(when=WHEN[activity], peak=peaks[activity]))
            may_decide = may_decide or peaks[activity] > peaks[Activity.TRAINING]
    if Activity.GENERATION in peaks:
        notes.append(_GENERATION_VARIES())
        may_decide = True
    # Adapters are built by a call of their own, and make one model with the frozen weights under them.
    is_adapted = device.facts.adapters and [model.role for model in models] == [ModelRole.UNKNOWN, ModelRole.TRAINED]
    changes_models = not keys_that_affect(Affects.PLACEMENT, Affects.OPTIMIZER, Affects.MODEL).isdisjoint(changed)
    if len(models) > 1 and changes_models and not is_adapted:
        notes.append(_SEVERAL_MODELS(count=len(models)))
        may_decide = True
    return notes, may_decide
