"""The answer to `whatif`: a run's fullest GPU before and after a change, and the config to write for it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.evidence.model import Model
from tracekit.fixes.by_settings import largest_micro_batch, price_settings
from tracekit.fixes.cheapest import cheapest_changes
from tracekit.fixes.instructions import Instruction, as_predicted, instructions
from tracekit.fixes.priced import PredictedFix
from tracekit.frameworks.deepspeed.config_keys import ACCUMULATION
from tracekit.gpus import usable_bytes
from tracekit.parsers.bounds import IMPOSSIBLE_BYTES
from tracekit.runs.making_changes import by_hand
from tracekit.runs.run import Run
from tracekit.scenario import Scenario
from tracekit.settings import Changes, Times, Written, parse_changes
from tracekit.units import GIB, parse_bytes
from tracekit.vocabulary.note import Importance, Note, NoteKind
from tracekit.whatif.configs import batch
from tracekit.whatif.configs.writer import IN_CONFIG, ChangedConfig, changed_config
from tracekit.whatif.estimate import PeakEstimate, StepEstimate
from tracekit.whatif.predictor import Predictor
from tracekit.whatif.step_time.predictor import NOT_TIMED, StepTimePredictor, step_time_predictor, untimed_key

logger = logging.getLogger(__name__)

# A smaller GPU or host is taken for a size given without its unit.
_SMALLEST_MEMORY = GIB
# With no change asked for, a fix is written only if it sets nothing but these. More GPUs are the user's to choose.
_WRITTEN_UNASKED = IN_CONFIG - {"world_size"}

_OTHER_GPU = NoteKind("Step time is for the GPU that was traced<, an {model}>.")
_ALREADY_SET = NoteKind("{key} has that value already.")
_FAILED_ELSEWHERE = NoteKind(
    "The failure was on {failed}, which has no capture. This is {device}, which ran on.", Importance.DECISIVE
)
_FULLEST_DEVICE = NoteKind("The prediction is for the fullest device, {device}.", Importance.ROUTINE)
_NO_CAPACITY = NoteKind("The GPU's size is not in the input. Give its capacity to learn whether the job fits.")
VALUE_INFERRED = NoteKind(
    "The present {key}, {value}, is inferred from the sizes of blocks.< If it is wrong, give a multiple: "
    "{scalable}=2x.>",
    Importance.DECISIVE,
)


@dataclass(frozen=True, eq=False)
class WhatIfAnswer:
    device: Device
    now: Scenario
    before: PeakEstimate
    after: PeakEstimate
    largest_micro_batch: int | None
    fixes: tuple[PredictedFix, ...]  # only when no change was asked for
    notes: list[Note]
    step_before: StepEstimate | None = None
    step_after: StepEstimate | None = None
    fix: Instruction | None = None  # It makes the change that was asked for, or the one that a config was written for.


class PredictionTarget(NamedTuple):
    """The device that a run's predictions are about, with the models of its memory and its time."""

    device: Device
    predictor: Predictor
    step_time: StepTimePredictor | None
    notes: list[Note]  # These hold whatever the change.


def predict_run(
    run: Run, settings: Mapping[str, Written], capacity: int | None, host_ram: int | None = None, gpu: str | None = None
) -> WhatIfAnswer:
    """Predicts the run with the `settings` as a user wrote them, on a GPU and a host of the given bytes if any."""
    return predict_with(run, prediction_target(run, capacity, host_ram, gpu), parse_changes(settings), capacity)


def predict_with(run: Run, target: PredictionTarget, changes: Changes, capacity: int | None) -> WhatIfAnswer:
    device, predictor, step_time, target_notes = target
    before, after = predictor.unchanged, predictor.predict(changes)
    if step_time and (untimed := untimed_key(predictor.now, after.scenario)):
        step_time, target_notes = None, [*target_notes, NOT_TIMED(key=untimed)]
    others = {key: value for key, value in changes.items() if key != "micro_batch"}
    step_before, step_after = (
        step_time.predict(estimate.scenario) if step_time else None for estimate in (before, after)
    )
    notes = [*run.notes, *predictor.notes, *after.notes, *(step_after.notes if step_after else ()), *target_notes]
    notes += [
        _ALREADY_SET(key=key) for key in changes if after.changes and _is_unchanged(key, predictor.now, after.scenario)
    ]
    notes += [
        VALUE_INFERRED(key=key, value=getattr(predictor.now, key), scalable=None if key == "world_size" else key)
        for key, value in changes.items()
        if key in predictor.now.inferred and not isinstance(value, Times)
    ]
    if after.room is None:
        notes.append(_NO_CAPACITY())
    fixes: tuple[PredictedFix, ...] = ()
    if not changes and predictor.now.is_simulated:
        fixes = cheapest_changes(predictor, device)
    elif not changes and capacity is None and device.ranked_fixes and device.ranked_fixes.ranked:
        fixes = device.ranked_fixes.ranked  # These are the ones that `analyze` gives, the culprit's among them.
    elif not changes and after.fits_gpu is False:
        fixes = price_settings(predictor, device).ranked
    largest = largest_micro_batch(predictor, others)
    fix = None
    if after.changes:
        claim = "make this change only with another that saves memory" if after.fits is False else "make this change"
        fix = as_predicted(by_hand(claim, after.changes, device.facts, predictor.now), after)
    return WhatIfAnswer(device, predictor.now, before, after, largest, fixes, notes, step_before, step_after, fix)


def prediction_target(
    run: Run,
    capacity: int | None,
    host_ram: int | None,
    gpu: str | None = None,
    model: Model | None = None,
    may_dry_run: bool = True,
) -> PredictionTarget:
    """Picks the run's first device with a history of allocations, and builds its predictors.

    Dry runs are of the `model`, or else of the config that the run has.
    """
    device = next((device for device in run.devices if device.footprint), run.devices[0])
    tables = run.tables_of(device)
    if tables is None or tables.memory is None:
        remedy = "Give a memory snapshot, or a trace made with profile_memory=True"
        raise TracekitError(run.name, "there is no history of allocations to predict from", remedy)
    dry_model = (model or device.facts.model_config) if may_dry_run else None
    predictor = Predictor(device, tables.memory.built_in, capacity, host_ram, dry_model, gpu)
    step_time = step_time_predictor(device, tables.trace, predictor.now)
    notes = [*predictor.allocator_notes()]
    if isinstance(step_time, Note):
        notes.append(step_time)
    elif capacity and abs(capacity - (device.capacity or 0)) > GIB:
        notes.append(_OTHER_GPU(model=device.gpu_model))
    if (lead := run.devices[0]) is not device and lead.failed:
        notes.append(_FAILED_ELSEWHERE(failed=lead.label(), device=device.label()))
    elif sum(one.is_gpu for one in run.devices) > 1:
        notes.append(_FULLEST_DEVICE(device=device.label()))
    return PredictionTarget(device, predictor, None if isinstance(step_time, Note) else step_time, notes)


def _is_unchanged(key: str, now: Scenario, after: Scenario) -> bool:
    factor = {"micro_batch": after.batch_factor, "sequence_length": after.length_factor}.get(key, 1)
    return factor == 1 and now.value(key) == after.value(key) and (key != "world_size" or now.world_size_known)


def predicted_config(
    answer: WhatIfAnswer, name: str, with_more: Callable[[Mapping[str, int]], WhatIfAnswer]
) -> tuple[WhatIfAnswer, ChangedConfig]:
    """Returns the config to write, and the answer that holds for it. `with_more` predicts with further settings.

    Keeping the global batch may bring in accumulation, which takes memory that the user did not ask about.
    """
    answer, config = _config_for(answer, name)
    for note in config.notes:
        steps = dict(note.details).get("steps")
        if note.kind == batch.ACCUMULATION_NOT_PREDICTED and isinstance(steps, int):
            with suppress(TracekitError):  # The predictor has no model of a pipeline's, and then the note stands.
                return _config_for(with_more({ACCUMULATION: steps}), name)
    return answer, config


def _config_for(answer: WhatIfAnswer, name: str) -> tuple[WhatIfAnswer, ChangedConfig]:
    """Returns the config with the change asked for, or else with the best fix that a config can hold.

    The answer that comes with it has that as its `fix`.
    """
    facts = answer.device.facts
    has_config = facts.config is not None and facts.config.document
    if answer.after.changes or not has_config:
        return answer, changed_config(facts, answer.now, answer.after)
    refusals = []
    for fix in answer.fixes:
        keys = fix.estimate.changes.keys()  # A fix that lies in the script alone has none.
        if fix.estimate.fits is False or not keys or not keys <= _WRITTEN_UNASKED:
            continue
        try:
            config = changed_config(facts, answer.now, fix.estimate)
        except TracekitError as refusal:
            logger.debug("%s cannot be written: %s", fix.estimate.changes, refusal.cause)
            refusals.append(refusal)
            continue
        return replace(answer, fix=instructions([fix], facts)[0]), config
    if refusals:
        raise refusals[0]
    raise TracekitError(name, "no change was chosen, and no fix lies in the config alone", "Choose one with --set")


def capacity_of(given: int | str | None, gpu: str | None = None) -> int | None:
    """Returns the bytes of the GPU that the user names, by its size or by its model."""
    if gpu is not None and given is not None:
        raise TracekitError(gpu, "both a GPU and a capacity are given", "Give one of them")
    if gpu is not None:
        return usable_bytes(gpu)
    try:
        size = None if given is None else parse_bytes(str(given))
    except ValueError as error:
        raise TracekitError("capacity", str(error), "Give the GPU's memory, such as 80GiB") from None
    if size is not None and not _SMALLEST_MEMORY <= size < IMPOSSIBLE_BYTES:
        raise TracekitError("capacity", f"no GPU has {size:,} bytes", "Give it with its unit, such as 80GiB")
    return size


def host_ram_of(given: int | str | None) -> int | None:
    """Returns the bytes of the machine's RAM that the user names."""
    remedy = "Give one machine's RAM with its unit, such as 120GiB"
    try:
        size = None if given is None else parse_bytes(str(given))
    except ValueError as error:
        raise TracekitError("host RAM", str(error), remedy) from None
    if size is not None and not _SMALLEST_MEMORY <= size < IMPOSSIBLE_BYTES:
        raise TracekitError("host RAM", f"no machine with a GPU has {size:,} bytes", remedy)
    return size
