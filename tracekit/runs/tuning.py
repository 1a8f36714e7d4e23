"""The answer to `tune`: a run's settings at the same global batch, ranked."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import polars as pl

from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.runs.predict import VALUE_INFERRED, prediction_target
from tracekit.runs.run import Run
from tracekit.scenario import Scenario
from tracekit.vocabulary import causes
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.note import Note, NoteKind
from tracekit.whatif.configs.writer import ChangedConfig, changed_config
from tracekit.whatif.coverage import SEE_THE_ANALYSIS, activity_peaks, not_modelled
from tracekit.whatif.tuning.search import Candidate, Search

logger = logging.getLogger(__name__)

_RANKED_BY_USUAL_COSTS = NoteKind("The order follows what each setting usually costs. `tracekit record` gives times.")
_NOT_TRIED = NoteKind("Some settings were not tried ({what}: {cause}).")
_SAME_GRADIENTS = NoteKind(
    "Another micro-batch gives the same gradients, unless samples affect each other, as under batch normalisation or"
    " a contrastive loss."
)
_HAS_A_CULPRIT = NoteKind("It failed as {reason}. `tracekit analyze` gives the fix for that, which may cost less.")


@dataclass(frozen=True, eq=False)
class TuneAnswer:
    device: Device
    now: Scenario
    candidates: list[Candidate]  # The best comes first.
    present: Candidate  # This is the job as it was recorded, and is among the candidates.
    notes: list[Note]

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    @property
    def is_short(self) -> bool:
        """Tells whether even the best candidate lacks room."""
        best = self.best
        return best.estimate.fits is False or bool(best.gpu_shortage or best.host_shortage)


def tune_run(run: Run, capacity: int | None, host_ram: int | None) -> TuneAnswer:
    _check_settings_can_help(run, capacity)
    device, predictor, step_time, target_notes = prediction_target(run, capacity, host_ram)
    if predictor.unchanged.room is None:
        remedy = "Name the GPU, such as --gpu H100, or give its --capacity"
        raise TracekitError(run.name, "the GPU's size is not in the input", remedy)
    if not (device.failed or Activity.TRAINING in activity_peaks(device)):
        raise TracekitError(run.name, "it holds no training, and only that is tuned", "Record a training step")
    search = Search(device, predictor, step_time)
    candidates = search.ranked()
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
    if step_time is None:
        notes.append(_RANKED_BY_USUAL_COSTS())
    notes += [_NOT_TRIED(what=error.path, cause=error.cause) for error in search.refusals.values()]
    if "micro_batch" in best.estimate.changes:
        notes.append(_SAME_GRADIENTS())
        if "micro_batch" in predictor.now.inferred:
            notes.append(VALUE_INFERRED(key="micro_batch", value=predictor.now.micro_batch))
    return TuneAnswer(device, predictor.now, candidates, search.present, notes)


def tune_if_possible(run: Run) -> TuneAnswer | None:
    """Tunes a run for its own machine, for the HTML page. It returns None where `tune` would give an error."""
    try:
        return tune_run(run, None, None)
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
