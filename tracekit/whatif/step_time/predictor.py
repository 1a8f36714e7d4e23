"""Predicts how long a changed step would take, by scaling each piece of a traced one."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import cached_property

from tracekit.evidence.capture import Capture
from tracekit.measured_device import MeasuredDevice
from tracekit.scenario import Scenario
from tracekit.settings import Affects, keys_that_affect
from tracekit.vocabulary import step_parts
from tracekit.vocabulary.note import Importance, Note, NoteKind
from tracekit.whatif.estimate import StepEstimate
from tracekit.whatif.step_time.anchor import anchor_on
from tracekit.whatif.step_time.profile import StepProfile, step_profile
from tracekit.whatif.step_time.step_sum import LEAST, LIKELY, MOST, Anchor, StepSum

logger = logging.getLogger(__name__)

# The model is said to miss the untraced steps if it is left more than this many times off. It is chosen.
_WORTH_A_NOTE = 1.1

_NO_TRACE = NoteKind("Step time is not predicted, because the input has no trace of a whole step.", Importance.ROUTINE)
_NEVER_RUN = NoteKind("Step time is not predicted for a job that has never run.", Importance.ROUTINE)
NOT_TIMED = NoteKind(
    "Step time is not predicted, because the trace does not show the kernels of another {key} setting."
)
NO_TRACED_STEP = NoteKind(
    "Step time is not predicted, because the trace lacks a backward pass, an optimizer step or its kernels' launches."
)
RATES_ASSUMED = NoteKind(
    "The trace does not show the speed of {names:list}. A usual one is assumed, so the range is wide."
)
HOST_DECIDES = NoteKind(
    "The GPU would wait for the host to issue its work. A trace shows the host's speed only roughly, since the"
    " profiler slows it."
)
TIMED_HOST_DECIDES = NoteKind(
    "The GPU would wait for the host to issue its work, so a busier host makes the step longer.", Importance.ROUTINE
)
ANCHORED = NoteKind(
    "Step time starts from the {length:ms} of steps outside the trace, less the recorder's cost.",
    Importance.ROUTINE,
)
UNLIKE_THE_TRACE = NoteKind(
    "Steps outside the trace took {length:ms}, which the traced ones do not account for. Step time is scaled to "
    "them, and its range is wide.",
    Importance.DECISIVE,
)


def step_time_predictor(device: MeasuredDevice, trace: Capture | None, now: Scenario) -> StepTimePredictor | Note:
    """Returns the predictor of the device's step time, or else a note on why the input allows none."""
    if now.is_simulated:
        return _NEVER_RUN()
    timing = device.steady_time
    if trace is None or timing is None or not timing.is_traced:
        return _NO_TRACE()
    profile = step_profile(trace, device.name, timing)
    if profile is None:
        return NO_TRACED_STEP()
    logger.debug("%s: the traced step is %s", device.label(), profile)
    return StepTimePredictor(profile, device, now)


def untimed_key(now: Scenario, after: Scenario) -> str | None:
    """Names a change that runs other kernels than any that a trace of the job has."""
    keys = [*sorted(keys_that_affect(Affects.MODEL, Affects.LOSS, Affects.OPTIMIZER)), "fsdp"]
    if after.fsdp:
        keys.append("offload_optimizer")
    return next((key for key in keys if now.value(key) != after.value(key)), None)


@dataclass(frozen=True)
class StepTimePredictor:
    profile: StepProfile
    device: MeasuredDevice
    now: Scenario

    def predict(self, after: Scenario) -> StepEstimate:
        """Returns one optimizer step of the changed job, with no profiler running."""
        likely = self._sum(after, self._anchor)
        by_part = likely.by_part()
        low, high = (replace(likely, bound=bound).total() for bound in (LEAST, MOST))
        unchanged = self._sum(self.now, self._anchor).by_part()
        if by_part[step_parts.COMPUTE] >= unchanged[step_parts.COMPUTE]:
            # The kernels were measured, and the change takes none of their work away.
            low = max(low, min(self.profile.timing.of(step_parts.COMPUTE), sum(by_part.values())))
        notes = [RATES_ASSUMED(names=tuple(sorted(likely.assumed_rates)))] if likely.assumed_rates else []
        if self._anchor is None:
            return StepEstimate(by_part, low, high, (*notes, *([HOST_DECIDES()] if likely.is_host_bound() else [])))
        # What the model cannot account for may or may not follow the change, so the range allows for both.
        rest = self._anchor.unexplained
        by_part = {part: rest * length for part, length in by_part.items()}
        missing = (rest - 1) * sum(unchanged.values())
        low, high = min(low, rest * low), max(high, rest * high, high + missing)
        is_explained = 1 / _WORTH_A_NOTE < rest < _WORTH_A_NOTE
        notes.append((ANCHORED if is_explained else UNLIKE_THE_TRACE)(length=self.profile.untraced_ms))
        if likely.is_host_bound():
            notes.append(TIMED_HOST_DECIDES() if self._anchor.shows_the_host else HOST_DECIDES())
        return StepEstimate(by_part, low, high, tuple(notes))

    @cached_property
    def _anchor(self) -> Anchor | None:
        if self.profile.untraced_ms is None:
            return None
        anchor = anchor_on(self.profile.untraced_ms, self._sum(self.now, None))
        logger.debug("%s: the untraced steps give %s", self.device.label(), anchor)
        return anchor

    def _sum(self, after: Scenario, anchor: Anchor | None) -> StepSum:
        return StepSum(self.profile, self.device.facts, self.device.gpu_model, self.now, after, LIKELY, anchor)
