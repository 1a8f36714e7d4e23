"""The answer to `tune`: a run's settings at the same global batch, ranked."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

import polars as pl

from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.fixes import candidates as fixes
from tracekit.fixes.instructions import Instruction, as_predicted, usual_costs
from tracekit.fixes.setting_edits import fixes_that_make, with_relative_accumulation
from tracekit.frameworks.deepspeed.config_keys import ACCUMULATION
from tracekit.prose import plural
from tracekit.runs.making_changes import by_hand
from tracekit.runs.predict import VALUE_INFERRED, PredictionTarget, prediction_target
from tracekit.runs.run import Run
from tracekit.scenario import Scenario
from tracekit.settings import SETTINGS, Changes, Times, Value, Written, assignments, parse_changes
from tracekit.units import format_bytes, format_ms
from tracekit.vocabulary import causes
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.note import Importance, Note, NoteKind
from tracekit.whatif.configs.writer import ChangedConfig, changed_config
from tracekit.whatif.coverage import SEE_THE_ANALYSIS, activity_peaks, not_modelled
from tracekit.whatif.estimate import VERDICTS
from tracekit.whatif.step_time.predictor import NOT_TIMED, untimed_key
from tracekit.whatif.tuning.search import Candidate, Search

logger = logging.getLogger(__name__)

_RANKED_BY_USUAL_COSTS = NoteKind(
    "No step was timed, so the order follows what each setting usually costs. `tracekit record` gives times.",
    Importance.DECISIVE,
)
_NOT_TRIED = NoteKind("Some settings were not tried ({what}: {cause}).", Importance.ROUTINE)
_SAME_GRADIENTS = NoteKind(
    "Another micro-batch gives the same gradients, unless samples affect each other, as under batch normalisation or"
    " a contrastive loss.",
    Importance.TO_DO,
)
_LEARNS_OTHERWISE = NoteKind(
    "Nothing else fits, so the candidates set {settings}. That changes what the model learns.", Importance.DECISIVE
)
_HAS_A_CULPRIT = NoteKind(
    "It failed as {reason}. `tracekit analyze` gives the fix for that, which may cost less.", Importance.DECISIVE
)


@dataclass(frozen=True, eq=False)
class TuneAnswer:
    device: Device
    now: Scenario
    candidates: list[Candidate]  # The best comes first.
    present: Candidate  # This is the job as it was recorded, and is among the candidates.
    notes: list[Note]
    fix: Instruction | None = None  # It makes the best candidate, unless that is the job as it is, or lacks room.

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    @property
    def is_short(self) -> bool:
        """Tells whether even the best candidate lacks room."""
        return self.best.is_short

    def instruction_for(self, candidate: Candidate) -> Instruction | None:
        """Returns the edits that make a candidate, and what it gains and costs. The job as it is has none."""
        estimate, present = candidate.estimate, self.present
        if not estimate.changes:
            return None
        gains, costs = [f"{VERDICTS[estimate.fits]}, with a peak of {format_bytes(estimate.peak)}"], []
        saves_ms = present.step.ms - candidate.step.ms if present.step and candidate.step else None
        if saves_ms is not None and saves_ms > 0:
            gains.insert(0, f"wins back {format_ms(saves_ms)} a step")
        elif saves_ms:
            costs.append(f"{format_ms(-saves_ms)} a step")
        saving = present.estimate.peak - estimate.peak
        if saving < 0:
            costs.append(f"{format_bytes(-saving)} more of the GPU")
        changes = with_relative_accumulation(estimate.changes, self.device, self.now)
        fix = by_hand(f"run with {label(candidate)}", changes, self.device.facts, self.now)
        if saves_ms is None:  # Nothing was timed, so the fixes' usual costs are all that is known.
            costs += usual_costs(fixes_that_make(changes, self.device.facts, self.now), self.device.facts)
        fix = replace(
            fix, gain=" and ".join(gains), cost=" and ".join(costs) or None, saves_ms=saves_ms, saves_bytes=saving
        )
        return as_predicted(fix, estimate)


def label(candidate: Candidate) -> str:
    """Names a candidate's changes in a few words."""
    changes, job = candidate.estimate.changes, candidate.estimate.scenario
    words = [
        _words(key, value, job.gradient_accumulation_steps) for key, value in changes.items() if key != ACCUMULATION
    ]
    return ", ".join(words) or ("as planned" if job.is_simulated else "as recorded")


def _words(key: str, value: Value, steps: int) -> str:
    if key != "micro_batch":
        return SETTINGS[key].label(value)
    size = f"a micro-batch {value.factor:g}x as large" if isinstance(value, Times) else f"micro-batch {value}"
    return f"{size} in {plural(steps, 'pass')}"


def tune_run(
    run: Run,
    capacity: int | None,
    host_ram: int | None,
    settings: Mapping[str, Written],
    gpu: str | None = None,
    may_dry_run: bool = True,
) -> TuneAnswer:
    """Ranks the run's configurations that have the `settings`."""
    fixed = parse_changes(settings)
    _check_settings_can_help(run, capacity)
    target = prediction_target(run, capacity, host_ram, gpu, may_dry_run=may_dry_run)
    device, predictor, step_time, target_notes = target
    if predictor.unchanged.room is None:
        remedy = "Name the GPU, such as --gpu H100, or give its --capacity"
        raise TracekitError(run.name, "the GPU's size is not in the input", remedy)
    if not (device.failed or Activity.TRAINING in activity_peaks(device)):
        raise TracekitError(run.name, "it holds no training, and only that is tuned", "Record a training step")
    search, candidates = _searched(target, fixed)
    refusals = search.refusals
    if candidates[0].is_short:
        search, candidates = _last_resort(target, fixed, refusals) or (search, candidates)
    best = candidates[0]
    notes = [
        *run.notes,
        *predictor.notes,
        *best.estimate.notes,
        *(best.step.notes if best.step else ()),
        *target_notes,
    ]
    if device.oom and device.failed and device.oom.culprit:
        notes.insert(0, _HAS_A_CULPRIT(reason=device.oom.culprit.reason))
    unasked = {key: value for key, value in best.estimate.changes.items() if key not in fixed}
    if learned := {key: value for key, value in unasked.items() if SETTINGS[key].changes_learning}:
        notes.insert(0, _LEARNS_OTHERWISE(settings=assignments(learned)))
    if step_time and best.step is None:
        notes.append(NOT_TIMED(key=untimed_key(predictor.now, best.estimate.scenario)))
    if best.step is None:
        notes.append(_RANKED_BY_USUAL_COSTS())
    notes += [_NOT_TRIED(what=error.path, cause=error.cause) for error in refusals.values()]
    if "micro_batch" in best.estimate.changes:
        notes.append(_SAME_GRADIENTS())
        if "micro_batch" in predictor.now.inferred:
            notes.append(VALUE_INFERRED(key="micro_batch", value=predictor.now.micro_batch))
    answer = TuneAnswer(device, predictor.now, candidates, search.present, notes)
    return answer if answer.is_short else replace(answer, fix=answer.instruction_for(best))


def _searched(target: PredictionTarget, fixed: Changes) -> tuple[Search, list[Candidate]]:
    predictor = target.predictor
    predictor.peak_of(fixed)  # A setting that cannot be predicted is the user's to hear of, and no candidate to skip.
    is_timed = untimed_key(predictor.now, predictor.check(fixed)) is None
    search = Search(target.device, predictor, target.step_time if is_timed else None, fixed)
    return search, search.ranked()


def _last_resort(
    target: PredictionTarget, fixed: Changes, refusals: dict[str, TracekitError]
) -> tuple[Search, list[Candidate]] | None:
    """Tries a fused loss, and then what changes what the model learns, mildest first. It adds to the `refusals`."""
    facts, start = target.device.facts, target.predictor.check(fixed)
    fused = tuple(fixes.fused_loss(facts, start))
    ladder = [fused, *((fix,) for fix in fixes.smaller_optimizers(facts, start)), *fixes.adapters(start)]
    kept: Changes = {}
    for parts in filter(None, ladder):
        more = {key: value for part in parts for key, value in part.changes.items()}
        if more.keys() & fixed.keys():
            continue
        try:
            search, candidates = _searched(target, fixed | kept | more)
        except TracekitError as error:
            refusals.setdefault(error.cause, error)
            continue
        if not candidates[0].is_short:
            return search, candidates
        if parts is fused:
            kept = more
    return None


def tune_if_possible(run: Run) -> TuneAnswer | None:
    """Tunes a run for its own machine, for the HTML page. It returns None where `tune` would give an error.

    `analyze` writes that page, so this makes no dry run.
    """
    try:
        return tune_run(run, None, None, {}, may_dry_run=False)
    # A history of a shape that the model did not foresee must not cost the page.
    except (TracekitError, ArithmeticError, LookupError, pl.exceptions.PolarsError) as error:
        logger.debug("the run is not tuned: %s", error)
        return None


def config_of_the_best(answer: TuneAnswer, name: str) -> ChangedConfig:
    if answer.is_short:
        raise TracekitError(name, "no candidate fits, so no config is written", "Leave out --write-config to see why")
    return changed_config(answer.device.facts, answer.now, answer.best.estimate)


def _check_settings_can_help(run: Run, capacity: int | None) -> None:
    """Refuses a job whose trouble lies outside the settings that are searched."""
    for device in run.devices:
        cause = device.oom.cause if device.oom and device.failed else None
        if reason := not_modelled(device):
            raise TracekitError(run.name, f"{reason}, and no setting cures that", SEE_THE_ANALYSIS)
        if cause == causes.LEAK or device.growth:
            raise TracekitError(run.name, "its memory grows step after step, so no setting fits", SEE_THE_ANALYSIS)
        if cause == causes.OTHER_PROCESS and capacity is None:
            remedy = "To tune it for a GPU of its own, name that GPU or give its capacity"
            raise TracekitError(run.name, "it failed because another process held the GPU", remedy)
