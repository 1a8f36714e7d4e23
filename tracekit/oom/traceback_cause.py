"""What a traceback's phase and a request's size say of the cause, where no culprit is found.

The line that fails is often only the last straw. So a forward or backward pass proves nothing without more evidence.
"""

from __future__ import annotations

from typing import NamedTuple

from tracekit.frameworks import registry
from tracekit.frameworks.deepspeed import sizing
from tracekit.frameworks.names import DEEPSPEED
from tracekit.memory.model_state import expect
from tracekit.oom.scene import Traceback
from tracekit.vocabulary import causes, phases
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.notes import on_logs
from tracekit.vocabulary.notes.note import Note

# All of these are chosen. A bucket is the cause from this share of what was held and wanted.
_BUCKET_SHARE = 0.15
# A pass keeps dozens of tensors like the one that it asks for, so from this share they outweigh everything else.
_ACTIVATION_SHARE = 0.02
# Model state that the facts call for is the cause from this share of the device.
_MUCH_STATE = 0.9
# A job that has made so many steps has made all of its state, which therefore fits.
SETTLED_STEPS = 3


class Inference(NamedTuple):
    cause: str
    evidence: Note


def cause_in(traceback: Traceback) -> Inference | None:
    return _bucket(traceback) or _model_state(traceback) or _in_a_pass(traceback)


def _bucket(traceback: Traceback) -> Inference | None:
    facts = traceback.facts
    if facts.strategy != DEEPSPEED or traceback.request_share < _BUCKET_SHARE or traceback.phase == phases.FORWARD:
        return None
    elements = facts.config.reduce_bucket_size if facts.config else None
    if elements and traceback.width_for(elements):
        return Inference(causes.COMM_BUFFERS, on_logs.SIZE_OF_A_BUCKET(elements=elements))
    if traceback.quotes("reduce_bucket_size|ipg_bu"):
        return Inference(causes.COMM_BUFFERS, on_logs.MAKING_A_BUCKET())
    return None


def _model_state(traceback: Traceback) -> Inference | None:
    patterns = registry.patterns()
    if traceback.phase == phases.OPTIMIZER and traceback.may_be_a_bucket:
        return None
    if traceback.phase == phases.SETUP and traceback.passes(patterns.state_calls):
        return Inference(causes.MODEL_STATE, on_logs.BEFORE_ANY_BATCH())
    if traceback.phase != phases.OPTIMIZER or (traceback.steps_before or 0) >= SETTLED_STEPS:
        return None
    if traceback.passes(patterns.state_calls) or traceback.quotes(r"\bstate\w*\[.*(zeros|empty|full)"):
        return Inference(causes.MODEL_STATE, on_logs.MAKING_OPTIMIZER_STATE())
    return Inference(causes.MODEL_STATE, on_logs.IN_THE_OPTIMIZER())


def _in_a_pass(traceback: Traceback) -> Inference | None:
    held = traceback.account.allocated
    if traceback.phase not in (phases.FORWARD, phases.BACKWARD) or not held:
        return None
    if traceback.activity is Activity.TRAINING and (expected := expect(traceback.facts, None)):
        state = sum(sizing.on_gpu(expected.plan).values())
        if traceback.facts.world_size and state > _MUCH_STATE * (traceback.account.capacity or held):
            return Inference(causes.MODEL_STATE, on_logs.STATE_BY_THE_CONFIG(size=state))
    moves_weights = traceback.passes(registry.patterns().weight_handling_calls)
    if traceback.phase == phases.FORWARD and traceback.request_share >= _ACTIVATION_SHARE and not moves_weights:
        return Inference(causes.ACTIVATIONS, on_logs.LARGE_ACTIVATION(share=traceback.request_share))
    return None
