"""What is said and advised where a log's message, and no capture, shows a failure."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tracekit.evidence.job import JobFacts
from tracekit.evidence.log import Form, OomMessage
from tracekit.evidence.stacks import call_test
from tracekit.fix_catalogue import for_evidence, for_logs, for_room
from tracekit.fix_catalogue.fix import Fix, FixKind
from tracekit.fixes import advice
from tracekit.frameworks import registry
from tracekit.frameworks.names import DEEPSPEED, FSDP
from tracekit.measured_device import MeasuredDevice
from tracekit.oom.accounting import is_unreached
from tracekit.oom.verdict import Verdict
from tracekit.vocabulary import causes, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, Activity
from tracekit.vocabulary.notes import on_culprits, on_logs
from tracekit.vocabulary.notes.note import Note, NoteKind

_Advice = Callable[[OomMessage, JobFacts], tuple[FixKind, ...]]


@dataclass(frozen=True)
class _Answer:
    reason: NoteKind
    fixes: _Advice
    evidence: NoteKind | None = None  # It is given where the message has figures of its own.


def _always(*fixes: FixKind) -> _Advice:
    return lambda _message, _facts: fixes


def _for_a_library(message: OomMessage, _: JobFacts) -> tuple[FixKind, ...]:
    if message.library == "NCCL":
        return for_logs.EMPTY_CACHE_FIRST, for_logs.WARM_UP_COLLECTIVES, for_room.ROOM_OUTSIDE_THE_ALLOCATOR
    return for_room.ROOM_OUTSIDE_THE_ALLOCATOR, for_logs.SMALLER_INPUTS, for_room.SET_DEVICE_IF_OWN_RANKS


def _for_pinning(message: OomMessage, facts: JobFacts) -> tuple[FixKind, ...]:
    in_loader = message.traceback is not None and message.traceback.has(lambda frame: "utils/data/" in frame.file)
    if facts.strategy == DEEPSPEED and not in_loader:
        return for_logs.UNPIN_OFFLOAD, for_logs.ALLOW_MORE_PINNING
    return for_logs.UNPIN, for_logs.RULE_OUT_A_FULL_GPU, for_logs.ALLOW_MORE_PINNING


_ANSWERS = {
    Form.ABSURD_REQUEST: _Answer(on_logs.ABSURD_REQUEST, _always(for_room.SAME_COLLECTIVES)),
    Form.OUTSIDE_ALLOCATOR: _Answer(on_logs.OUTSIDE_ALLOCATOR, _for_a_library),
    Form.REJECTED_UNDER_CAP: _Answer(on_logs.REJECTED_UNDER_CAP, _always(for_room.LIFT_CAP, for_logs.SMALLER_INPUTS)),
    Form.BUFFER_TOO_LARGE: _Answer(
        on_logs.BUFFER_TOO_LARGE, _always(for_logs.SMALLER_INPUTS, for_room.CHECK_THE_SHAPE)
    ),
    Form.PINNED_MEMORY: _Answer(on_logs.PINNED_MEMORY, _for_pinning),
    Form.SHARED_MEMORY: _Answer(on_logs.SHARED_MEMORY, _always(for_logs.MORE_SHARED_MEMORY, for_logs.FEWER_WORKERS)),
    Form.BUS_ERROR: _Answer(on_logs.BUS_ERROR, _always(for_logs.MORE_SHARED_MEMORY, for_logs.FEWER_WORKERS)),
    Form.PAGING_FILE: _Answer(on_logs.PAGING_FILE, _always(for_logs.FEWER_WORKERS, for_logs.LARGER_PAGING_FILE)),
    Form.VLLM_CACHE: _Answer(
        on_logs.VLLM_CACHE,
        _always(for_logs.SHORTER_CONTEXT, for_logs.RAISE_VLLMS_SHARE, for_logs.SPREAD_VLLM),
        on_logs.CACHE_IN_TOKENS,
    ),
    Form.VLLM_START: _Answer(
        on_logs.VLLM_START,
        _always(for_logs.LOWER_VLLMS_SHARE, for_evidence.LOOK_IN_NVIDIA_SMI),
        on_logs.FREE_AT_THE_START,
    ),
    Form.VLLM_WAKE: _Answer(
        on_logs.VLLM_WAKE, _always(for_logs.EMPTY_CACHE_FIRST, for_logs.LOWER_VLLMS_SHARE, for_logs.OFFLOAD_THE_TRAINER)
    ),
}


def reason(verdict: Verdict) -> Note | None:
    """Returns the end of the verdict's title, where the message's wording gives it."""
    message = _lone_message(verdict)
    if message and message.form:
        return _ANSWERS[message.form].reason(library=message.library)
    if message and message.accelerator == "mps" and verdict.cause == causes.UNDETERMINED:
        return on_logs.UNIFIED_MEMORY()
    return None


def evidence(verdict: Verdict) -> Note | None:
    """Returns a library's own figures in words."""
    message = _lone_message(verdict)
    if message and message.form and message.details and (kind := _ANSWERS[message.form].evidence):
        return kind(**dict(message.details))
    return None


def proof(device: MeasuredDevice, verdict: Verdict) -> list[Note]:
    """Says what would prove a culprit that was inferred, on a device that can be recorded."""
    if _lone_message(verdict) and verdict.culprit and for_evidence.RECORD_THE_FAILURE().holds_for(device.facts):
        return [on_culprits.RECORDING_WOULD_PROVE_IT()]
    return []


def fixes(device: MeasuredDevice, verdict: Verdict) -> list[Fix]:
    """Returns the fixes that follow from the wording or the phase, or none where the general ones apply."""
    message, facts, moment = _lone_message(verdict), device.facts, verdict.moment
    if message is None:
        return []
    is_unplaced = moment.activity is Activity.UNKNOWN and moment.phase is None
    if verdict.culprit:
        return [for_logs.SMALLER_INPUTS()] if is_unplaced else []
    if message.form:
        kinds = _ANSWERS[message.form].fixes(message, facts)
        return [kind(library=message.library, line=moment.call, **dict(message.details)) for kind in kinds]
    if not device.is_gpu:
        return []
    if verdict.cause == causes.MODEL_STATE and facts.strategy == DEEPSPEED and facts.zero_stage is None:
        return [for_room.OFFLOAD_OPTIMIZER(), for_room.MORE_GPUS(), for_evidence.RECORD_THE_FAILURE()]
    if verdict.cause == causes.FRAGMENTATION:
        # No earlier step is known to have got this far, so the cache may not be enough.
        return [*advice.for_fragmentation(facts, message.old_wording), for_logs.SMALLER_INPUTS()]
    if verdict.cause == causes.LARGE_ALLOCATION and is_unplaced:
        return [for_logs.SMALLER_INPUTS(), for_room.CHECK_THE_SHAPE(), for_evidence.RECORD_THE_FAILURE()]
    if verdict.cause == causes.UNDETERMINED and not is_unreached(verdict.account):
        return [*_worth_a_try(device, verdict), for_evidence.RECORD_THE_FAILURE()]
    return []


def wont_help(verdict: Verdict) -> list[Note]:
    is_outside_the_passes = verdict.moment.phase in (phases.SETUP, phases.OPTIMIZER)
    if _lone_message(verdict) and verdict.cause == causes.MODEL_STATE and is_outside_the_passes:
        return [on_culprits.NOT_THE_BATCH()]
    return []


def _worth_a_try(device: MeasuredDevice, verdict: Verdict) -> list[Fix]:
    """Returns what makes room in the part of the job that failed, whatever it is that fills the device."""
    moment = verdict.moment
    if moment.activity is Activity.SAVING:
        return [for_logs.ROOM_FOR_SAVING()]
    if moment.activity in OUTSIDE_TRAINING:
        return advice.for_group(causes.ACTIVATIONS, device, moment)
    if moment.phase in (phases.FORWARD, phases.BACKWARD) and moment.activity is Activity.TRAINING:
        return [*advice.for_activations(device.facts)[::-1], *_if_gathering(device, verdict)]
    if moment.phase in (phases.SETUP, phases.OPTIMIZER):
        return advice.for_model_state(device.facts, moment)
    return [for_logs.SMALLER_INPUTS()]


def _if_gathering(device: MeasuredDevice, verdict: Verdict) -> list[Fix]:
    stacks = verdict.message.traceback if verdict.message else None
    is_gathering = stacks is not None and stacks.has(call_test(registry.patterns().weight_handling_calls))
    is_sharded = device.facts.zero_stage == 3 or device.facts.strategy == FSDP
    return advice.for_gathered(device.facts)[:1] if is_gathering and is_sharded else []


def _lone_message(verdict: Verdict) -> OomMessage | None:
    return verdict.message if verdict.composition is None else None
