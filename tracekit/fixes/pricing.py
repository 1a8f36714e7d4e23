"""Prices the fixes of a failed job: first the culprit's own, then the changes of settings.

The culprit's fix is predicted by editing its blocks out of the job's history.
"""

from __future__ import annotations

import logging
from dataclasses import replace

import polars as pl

from tracekit.errors import TracekitError
from tracekit.evidence.job import FactSource
from tracekit.fixes.by_settings import price_settings
from tracekit.fixes.priced import PredictedFix, RankedFixes
from tracekit.frameworks import notebooks
from tracekit.frameworks.predicates import SIZE
from tracekit.lifetimes.replay import live_at
from tracekit.measured_device import MeasuredDevice
from tracekit.memory.footprint import size_changes, take_footprint
from tracekit.memory.labelled import Memory
from tracekit.memory.model_size import measure_weights
from tracekit.oom.culprit import Culprit, FixEffect
from tracekit.vocabulary import categories, causes, culprits, phases
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.instants import NEVER
from tracekit.whatif.coverage import not_modelled
from tracekit.whatif.estimate import PeakEstimate
from tracekit.whatif.predictor import Predictor
from tracekit.whatif.present_job import present_scenario
from tracekit.whatif.room import GpuRoom
from tracekit.whatif.shape import model_shape

logger = logging.getLogger(__name__)

# Where the predictor cannot complete the step, the real peak is taken to lie within these factors of the peak of the
# edited history. They are chosen, not measured.
_LOW_FACTOR, _HIGH_FACTOR = 0.95, 1.15
# With autograd off, a layer's input and its last few results are alive at once, so a block lives for so many events.
_EVENTS_UNTIL_FREED = 4
# Once these culprits are gone, the job does nothing that its history has not shown: the next batch, trial or weight
# is like the last. After any other culprit it may need more later on.
_CAN_PROMISE_A_FIT = (culprits.KEPT_OUTPUTS, culprits.UNUSED_GRAPH, culprits.STALE_MODEL, culprits.WHOLE_MODEL_GATHERED)


def ranked_fixes(device: MeasuredDevice, memory: Memory) -> RankedFixes | None:
    """Returns the priced fixes, or None where the capture supports no prediction."""
    for_culprit, by_settings = _for_culprit(device, memory), _by_settings(device, memory)
    if by_settings is None:
        return RankedFixes(None, tuple(for_culprit), None) if for_culprit else None
    if for_culprit and by_settings.need:
        # The whole step is predicted, so the saving can count the blocks that would have come after the failure.
        for_culprit = [
            replace(fix, saving=max(fix.saving, by_settings.need.peak - fix.estimate.peak)) for fix in for_culprit
        ]
    # A fix that cannot be enough never goes before one that can.
    ranked = sorted((*for_culprit, *by_settings.ranked), key=lambda fix: fix.estimate.fits is False)
    return replace(by_settings, ranked=tuple(ranked))


def _by_settings(device: MeasuredDevice, memory: Memory) -> RankedFixes | None:
    if gap := not_modelled(device):
        logger.debug("%s: no change of settings is tried, because %s", device.label(), gap)
        return None
    try:
        return price_settings(Predictor(device, memory), device)
    except TracekitError as error:
        logger.debug("%s: no change of settings is tried, because %s", device.label(), error.cause)
        return None


def _for_culprit(device: MeasuredDevice, memory: Memory) -> list[PredictedFix]:
    """Prices the culprit's first fix. If that is not enough alone, the best change of settings is added to it."""
    culprit = device.oom.culprit if device.oom else None
    if culprit is None or culprit.fix_effect is None or not culprit.fixes[0].applies_to(device.facts):
        return []
    edited = _edited_memory(memory, culprit)
    job, alone = _edited_device(device, edited, culprit), _estimate_from_history(device, edited, culprit)
    further: tuple[PredictedFix, ...] = ()
    if device.oom and device.oom.moment.activity is Activity.TRAINING and culprit.name != culprits.STALE_MODEL:
        try:
            predictor = Predictor(job, edited)
            alone = predictor.unchanged
            further = price_settings(predictor, job).ranked[:1] if alone.fits is False else ()
            if further and not device.facts.strategy and "zero_stage" in further[0].estimate.changes:
                # Adopting DeepSpeed is too large a step to add to a fix. If only fragmentation may keep the job from
                # fitting, the fix is worth trying alone.
                further = ()
                alone = replace(alone, fits=None) if alone.room and alone.peak <= alone.room.least else alone
        except TracekitError as error:
            logger.debug("without %s the step cannot be completed: %s", culprit.name, error.cause)
            if device.oom.moment.phase == phases.FORWARD and not _has_ended_a_pass(edited):
                return []  # The peak of half a forward pass says nothing of the step's.
    # A notebook may hold on to one trial whatever its user deletes, as IPython does with a process's first optimizer.
    may_stay = culprit.name == culprits.STALE_MODEL and notebooks.FRAMEWORK.name in device.facts.frameworks
    if (culprit.is_inferred or may_stay) and alone.fits:
        alone = replace(alone, fits=None)
    saving = culprit.size // 2 if culprit.fix_effect is FixEffect.HALVED else culprit.size
    first = culprit.fixes[0]
    together = [replace(fix, parts=(first, *fix.parts), saving=saving + fix.saving) for fix in further]
    return [fix for fix in together if fix.estimate.fits is not False] or [PredictedFix((first,), saving, alone)]


def _edited_memory(memory: Memory, culprit: Culprit) -> Memory:
    """Returns the job's allocations as they would be after the culprit's first fix."""
    is_blamed = pl.col("row").is_in(culprit.rows)
    if culprit.fix_effect is FixEffect.REMOVED:
        table = memory.table.filter(~is_blamed)
    elif culprit.fix_effect is FixEffect.HALVED:
        table = memory.table.with_columns(size=pl.when(is_blamed).then(SIZE // 2).otherwise(SIZE))
    else:
        end = (
            pl.col("born") + _EVENTS_UNTIL_FREED
            if culprit.fix_effect is FixEffect.FREED_AFTER_USE
            else _next_model_start(memory)
        )
        table = memory.table.with_columns(
            pl.when(is_blamed).then(pl.min_horizontal(end, name)).otherwise(name).alias(name)
            for name in ("freed", "released")
        )
        if culprit.fix_effect is FixEffect.FREED_AFTER_USE:
            table = table.with_columns(
                category=pl.when(is_blamed).then(pl.lit(categories.TEMPORARY)).otherwise("category")
            )
    weights = measure_weights(table, memory.capture.spans, memory.capture.stacks)
    return replace(memory, table=table, weights=weights)


def _next_model_start(memory: Memory) -> pl.Expr:
    """Returns, for each block, the first instant after its allocation at which the job begins to build a model."""
    starts = [stretch.start for stretch in memory.activities.stretches if stretch.activity is Activity.SETUP]
    instants = pl.lit(pl.Series([*starts, NEVER], dtype=pl.Int64))
    return instants.gather(instants.search_sorted(pl.col("born"), "right"))


def _edited_device(device: MeasuredDevice, edited: Memory, culprit: Culprit) -> MeasuredDevice:
    """Returns the device as it would have been at the failure, with the same room."""
    assert device.oom and edited.steps.fatal_oom is not None
    by_category = dict(edited.live(edited.steps.fatal_oom).group_by("category").agg(SIZE.sum()).iter_rows())
    moment = replace(device.oom.moment, size=sum(by_category.values()), by_category=by_category)
    account = device.oom.account
    if edited.request_at(edited.steps.fatal_oom).is_empty():
        # The request was the culprit's own. A cap holds the room as it was, since the request no longer bounds it.
        account = replace(account, request=0, cap=account.reserved + (account.headroom or 0))
    verdict = replace(device.oom, moment=moment, account=account, cause=causes.ACTIVATIONS, culprit=None, growth=None)
    facts = device.facts.with_overrides(
        FactSource.CHANGE, fused_optimizer=culprit.name == culprits.OPTIMIZER_SCRATCH or None
    )
    return replace(device, oom=verdict, footprint=take_footprint(edited), growth=None, facts=facts)


def _estimate_from_history(device: MeasuredDevice, edited: Memory, culprit: Culprit) -> PeakEstimate:
    """Estimates the peak from the edited history alone, up to and including the request that failed."""
    failure = edited.steps.fatal_oom
    assert failure is not None
    rows = edited.table.filter(pl.col("born") <= failure, ~pl.col("failed") | (pl.col("born") == failure))
    rows = rows.with_columns(released=pl.when("failed").then(NEVER).otherwise("released"))
    levels = size_changes(rows).select("at", level=pl.col("change").cum_sum()).collect()
    instant = levels["at"][levels["level"].arg_max() or 0]
    by_category = dict(
        rows.filter(live_at(instant)).group_by("category").agg(SIZE.sum()).sort(-SIZE, "category").rows()
    )
    peak = sum(by_category.values())
    now = present_scenario(device, edited, model_shape(edited))
    room, high = GpuRoom(device, now, None).of(now), round(_HIGH_FACTOR * peak)
    fits = None
    if room and peak > room.most:
        fits = False
    elif room and high <= room.least and culprit.name in _CAN_PROMISE_A_FIT and _has_ended_a_pass(edited):
        fits = True
    phase = edited.steps.at(instant)[0]
    return PeakEstimate({}, now, peak, by_category, phase, round(_LOW_FACTOR * peak), high, None, room, fits, None)


def _has_ended_a_pass(memory: Memory) -> bool:
    """Tells whether the job had finished a forward pass: of evaluation if it failed there, or else of training."""
    assert memory.steps.fatal_oom is not None
    activity = memory.activities.at(memory.steps.fatal_oom)
    if activity is Activity.GENERATION:  # Each of its passes needs more than the last, so none counts.
        return False
    activity = activity if activity is Activity.EVALUATION else Activity.TRAINING
    return sum(memory.activities.at(start) is activity for start in memory.steps.starts(phases.FORWARD)) > 1
