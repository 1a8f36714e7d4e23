"""One device's trace, ready to be asked how long a changed step would take."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

from tracekit.evidence.capture import Capture
from tracekit.measured_device import MeasuredDevice
from tracekit.vocabulary import step_parts
from tracekit.vocabulary.notes import on_predictions
from tracekit.vocabulary.notes.note import Note
from tracekit.whatif.estimate import StepEstimate
from tracekit.whatif.scenario import Scenario
from tracekit.whatif.step_time.profile import StepProfile, step_profile
from tracekit.whatif.step_time.reckoning import Reckoning

logger = logging.getLogger(__name__)

# Where the GPU waits for the host for more than this share of a step, the host's speed decides. It is chosen.
_HOST_BOUND_SHARE = 0.2


@dataclass(frozen=True)
class StepClock:
    profile: StepProfile
    device: MeasuredDevice
    now: Scenario

    def predict(self, after: Scenario) -> StepEstimate:
        """Returns one optimizer step of the changed job, with no profiler running."""
        likely = Reckoning(self.profile, self.device.facts, self.device.gpu_model, self.now, after, lean=0)
        by_part = likely.by_part()
        low, high = (sum(replace(likely, lean=lean).by_part().values()) for lean in (-1, 1))
        if by_part[step_parts.COMPUTE] >= replace(likely, after=self.now, stated=set()).by_part()[step_parts.COMPUTE]:
            # The kernels were measured, and the change takes none of their work away.
            low = max(low, min(self.profile.timing.of(step_parts.COMPUTE), sum(by_part.values())))
        notes = []
        if likely.stated:
            notes.append(on_predictions.RATES_STATED(names=tuple(sorted(likely.stated))))
        if likely.wait_for_the_host() > _HOST_BOUND_SHARE * sum(by_part.values()):
            notes.append(on_predictions.HOST_DECIDES())
        return StepEstimate(by_part, low, high, tuple(notes))


def step_clock(device: MeasuredDevice, trace: Capture | None, now: Scenario) -> StepClock | Note:
    """Returns the device's clock, or else a note on why it has none."""
    timing = device.steady_time
    if trace is None or timing is None or timing.from_log:
        return on_predictions.NO_TRACE()
    profile = step_profile(trace, device.name, timing)
    if profile is None:
        return on_predictions.NO_TRACED_STEP()
    logger.debug("%s: the traced step is %s", device.label(), profile)
    return StepClock(profile, device, now)
