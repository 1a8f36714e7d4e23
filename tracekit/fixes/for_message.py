"""The reason, evidence and fixes for a failure that only a log's error message shows, with no capture."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass

from tracekit.evidence.job import JobFacts
from tracekit.evidence.log import FailureForm, OomMessage
from tracekit.evidence.stacks import call_test
from tracekit.fix_catalogue import for_culprits, for_evidence, for_logs, for_room
from tracekit.fix_catalogue.fix import Fix, FixKind
from tracekit.fix_catalogue.wont_help import NOT_THE_BATCH
from tracekit.fixes import candidates
from tracekit.frameworks import registry
from tracekit.measured_device import MeasuredDevice
from tracekit.oom.accounting import failed_far_below_capacity, was_refused_with_room
from tracekit.oom.from_figures.cause import WEIGHTS_LEAVE_NO_ROOM
from tracekit.oom.from_log import LONGER_BATCH
from tracekit.oom.verdict import Verdict
from tracekit.vocabulary import causes, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, Activity
from tracekit.vocabulary.frameworks import DEEPSPEED, FSDP, MEGATRON
from tracekit.vocabulary.note import Importance, Note, NoteKind

_SEVERAL_GPUS = 8  # This is chosen.

_RECORDING_WOULD_PROVE_IT = NoteKind(
    "only a recording would prove it: `tracekit record` keeps what holds the memory", Importance.DECISIVE
)

# These end the title of a verdict.
_ABSURD_REQUEST = NoteKind("a request for more than 1 EB, which is a corrupt size and not a full GPU")
_OUTSIDE_ALLOCATOR = NoteKind("{library} found no room outside PyTorch's allocator")
_REJECTED_UNDER_CAP = NoteKind("the request would have passed the cap that per_process_memory_fraction sets")
_BUFFER_TOO_LARGE = NoteKind("one tensor is larger than any buffer that MPS can make")
_PINNED_MEMORY = NoteKind("pinning host memory failed, which is no sign of a full GPU")
_SHARED_MEMORY = NoteKind("the host's shared memory, /dev/shm, is full")
_BUS_ERROR = NoteKind("probably the host's shared memory, /dev/shm, is full: a process died of a bus error")
_PAGING_FILE = NoteKind("the host's RAM and Windows' paging file are used up")
_VLLM_CACHE = NoteKind("vLLM has too little left for its KV cache")
_VLLM_START = NoteKind("vLLM asks for more of the GPU than is free")
_VLLM_WAKE = NoteKind("vLLM could not map its memory, since something else holds the GPU")
_NVML_ASSERTION = NoteKind(
    "probably the GPU was full, and torch failed as it worded that, as it does on MIG and Jetson"
)
_WEIGHTS_NOT_PLACED = NoteKind("the quantised weights do not fit the GPU's free memory, so some were sent to the host")
_COMMIT_LIMIT = NoteKind(
    "the GPU has room, so probably Windows' commit limit is reached, which GPU memory counts against"
)
_REFUSED_WITH_ROOM = NoteKind("the GPU is not full, and yet the driver refused")
_HELD_OUTSIDE = NoteKind("other processes or libraries hold {size:bytes} of the GPU, and PyTorch only {own:bytes}")
_UNIFIED_MEMORY = NoteKind("MPS's limit on unified memory is reached")

# These restate the figures in vLLM's messages.
_CACHE_IN_TOKENS = NoteKind("one request of the longest length needs {needed} tokens<, and the cache holds {held}>")
_FREE_AT_THE_START = NoteKind("it wants {wanted} GiB, and {free} GiB is free")

_ChooseFixes = Callable[[OomMessage, JobFacts], tuple[FixKind, ...]]


@dataclass(frozen=True)
class _Advice:
    """What to say about one form of error message."""

    reason: NoteKind
    fixes: _ChooseFixes
    evidence: NoteKind | None = None  # It is given where the message has figures of its own.


def _always(*fixes: FixKind) -> _ChooseFixes:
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


_ADVICE_BY_FORM = {
    FailureForm.ABSURD_REQUEST: _Advice(_ABSURD_REQUEST, _always(for_room.SAME_COLLECTIVES)),
    FailureForm.OUTSIDE_ALLOCATOR: _Advice(_OUTSIDE_ALLOCATOR, _for_a_library),
    FailureForm.REJECTED_UNDER_CAP: _Advice(_REJECTED_UNDER_CAP, _always(for_room.LIFT_CAP, for_logs.SMALLER_INPUTS)),
    FailureForm.BUFFER_TOO_LARGE: _Advice(
        _BUFFER_TOO_LARGE, _always(for_logs.SMALLER_INPUTS, for_room.CHECK_THE_SHAPE)
    ),
    FailureForm.PINNED_MEMORY: _Advice(_PINNED_MEMORY, _for_pinning),
    FailureForm.SHARED_MEMORY: _Advice(_SHARED_MEMORY, _always(for_logs.MORE_SHARED_MEMORY, for_logs.FEWER_WORKERS)),
    FailureForm.BUS_ERROR: _Advice(_BUS_ERROR, _always(for_logs.MORE_SHARED_MEMORY, for_logs.FEWER_WORKERS)),
    FailureForm.PAGING_FILE: _Advice(_PAGING_FILE, _always(for_logs.FEWER_WORKERS, for_logs.LARGER_PAGING_FILE)),
    FailureForm.NVML_ASSERTION: _Advice(_NVML_ASSERTION, _always(for_logs.SMALLER_INPUTS, for_logs.SMALLER_MODEL)),
    FailureForm.WEIGHTS_NOT_PLACED: _Advice(
        _WEIGHTS_NOT_PLACED, _always(for_logs.FREE_THE_GPU_FIRST, for_logs.SMALLER_MODEL)
    ),
    FailureForm.VLLM_CACHE: _Advice(
        _VLLM_CACHE,
        _always(for_logs.SHORTER_CONTEXT, for_logs.RAISE_VLLMS_SHARE, for_logs.SPREAD_VLLM),
        _CACHE_IN_TOKENS,
    ),
    FailureForm.VLLM_START: _Advice(
        _VLLM_START,
        _always(for_logs.LOWER_VLLMS_SHARE, for_evidence.LOOK_IN_NVIDIA_SMI),
        _FREE_AT_THE_START,
    ),
    FailureForm.VLLM_WAKE: _Advice(
        _VLLM_WAKE, _always(for_logs.EMPTY_CACHE_FIRST, for_logs.LOWER_VLLMS_SHARE, for_logs.OFFLOAD_THE_TRAINER)
    ),
}


def is_not_the_gpu(verdict: Verdict) -> bool:
    """Tells whether a log alone shows a request that was refused with room on the GPU."""
    return _message_without_capture(verdict) is not None and was_refused_with_room(verdict.account)


def reason(device: MeasuredDevice, verdict: Verdict) -> Note | None:
    """Returns the end of the verdict's title, where the message's wording gives it."""
    message = _message_without_capture(verdict)
    if is_not_the_gpu(verdict):
        return _COMMIT_LIMIT() if device.facts.platform == "win32" else _REFUSED_WITH_ROOM()
    if (
        message
        and message.free is not None
        and verdict.cause == causes.UNDETERMINED
        and failed_far_below_capacity(verdict.account)
    ):
        return _HELD_OUTSIDE(size=verdict.account.unaccounted, own=verdict.account.reserved)
    if message and message.form:
        return _ADVICE_BY_FORM[message.form].reason(library=message.library)
    if message and message.accelerator == "mps" and verdict.cause == causes.UNDETERMINED:
        return _UNIFIED_MEMORY()
    return None


def evidence(verdict: Verdict) -> Note | None:
    """Returns a sentence with the figures that a library such as vLLM gave in its message."""
    message = _message_without_capture(verdict)
    if message and message.form and message.details and (kind := _ADVICE_BY_FORM[message.form].evidence):
        return kind(**dict(message.details))
    return None


def proof(device: MeasuredDevice, verdict: Verdict) -> list[Note]:
    """Returns the advice to record the job, if its culprit is only a guess from a traceback and it can be recorded."""
    if (
        _message_without_capture(verdict)
        and verdict.culprit
        and for_evidence.RECORD_THE_FAILURE().applies_to(device.facts)
    ):
        return [_RECORDING_WOULD_PROVE_IT()]
    return []


def fixes(device: MeasuredDevice, verdict: Verdict) -> list[Fix]:
    """Returns the fixes that follow from the wording or the phase, or none where the general ones apply."""
    message, facts, moment = _message_without_capture(verdict), device.facts, verdict.moment
    if message is None:
        return []
    is_phase_unknown = moment.activity is Activity.UNKNOWN and moment.phase is None
    if is_not_the_gpu(verdict) and facts.platform == "win32":
        return [for_logs.FEWER_WORKERS(), for_logs.LARGER_PAGING_FILE()]
    if is_not_the_gpu(verdict):
        return [for_logs.LOOK_AT_THE_HOST(), for_room.LIFT_CAP()]
    if verdict.culprit:
        return [for_logs.SMALLER_INPUTS()] if is_phase_unknown else []
    if message.form:
        kinds = _ADVICE_BY_FORM[message.form].fixes(message, facts)
        return [kind(library=message.library, line=moment.call, **dict(message.details)) for kind in kinds]
    if not device.is_gpu:
        return []
    if verdict.reason == LONGER_BATCH():
        return [
            for_room.CAP_LONG_BATCHES(),
            *candidates.for_activations(facts)[::-1],
            for_evidence.RECORD_THE_FAILURE(),
        ]
    if verdict.reason == WEIGHTS_LEAVE_NO_ROOM():
        return [*_for_weights(facts, moment.activity), for_logs.SMALLER_MODEL()]
    if verdict.cause == causes.MODEL_STATE and facts.strategy == DEEPSPEED and facts.zero_stage is None:
        return [for_room.OFFLOAD_OPTIMIZER(), for_room.MORE_GPUS(), for_evidence.RECORD_THE_FAILURE()]
    if verdict.cause == causes.FRAGMENTATION:
        # No earlier step is known to have got this far, so the cache may not be enough.
        return [*candidates.for_fragmentation(facts, message.old_wording), for_logs.SMALLER_INPUTS()]
    if verdict.cause == causes.LARGE_ALLOCATION and (is_phase_unknown or message.request > (message.allocated or 0)):
        own = [for_logs.SMALLER_INPUTS(), for_room.CHECK_THE_SHAPE()]
        # No smaller batch makes up for a request of several times the GPU.
        is_absurd = message.capacity is not None and message.request > _SEVERAL_GPUS * message.capacity
        return [*(own[::-1] if is_absurd else own), for_evidence.RECORD_THE_FAILURE()]
    if verdict.cause == causes.UNDETERMINED and not failed_far_below_capacity(verdict.account):
        return [*_for_failed_phase(device, verdict), for_evidence.RECORD_THE_FAILURE()]
    return []


def offer_of_a_plan(device: MeasuredDevice, verdict: Verdict) -> list[Fix]:
    """Returns the command that simulates the job, where its log states the model, the batch and the length."""
    facts, message = device.facts, _message_without_capture(verdict)
    given, is_training = facts.arguments, verdict.moment.activity not in OUTSIDE_TRAINING
    if not (message and message.capacity and device.log and given and given.lengths and facts.micro_batch):
        return []
    if not is_training or verdict.cause in (causes.OTHER_PROCESS, causes.LEAK) or MEGATRON in facts.frameworks:
        return []
    inputs = [] if facts.model_config else [given.model_name]
    if None in inputs:
        return []
    return [for_evidence.PLAN_THE_JOB(inputs=shlex.join([*filter(None, inputs), device.log.path.name]))]


def wont_help(verdict: Verdict) -> list[Note]:
    is_outside_the_passes = verdict.moment.phase in (phases.SETUP, phases.OPTIMIZER)
    if _message_without_capture(verdict) and verdict.cause == causes.MODEL_STATE and is_outside_the_passes:
        return [NOT_THE_BATCH()]
    return []


def _for_weights(facts: JobFacts, activity: Activity) -> list[Fix]:
    if facts.strategy == DEEPSPEED:
        return [for_room.ZERO_STAGE_3(), for_room.OFFLOAD_WEIGHTS(), for_room.MORE_GPUS()]
    if facts.strategy == FSDP:
        return [for_room.MORE_GPUS()]
    if facts.adapters and activity not in OUTSIDE_TRAINING:
        return [for_room.QUANTISE_FROZEN(), *candidates.for_activations(facts), for_room.SHARD_OR_OFFLOAD()]
    return [for_culprits.QUANTISE_OR_SPREAD()]


def _for_failed_phase(device: MeasuredDevice, verdict: Verdict) -> list[Fix]:
    """Returns the fixes that free memory in the part of the job that failed, when the cause is unknown."""
    moment = verdict.moment
    if moment.activity is Activity.SAVING:
        return [for_logs.ROOM_FOR_SAVING()]
    if moment.activity in OUTSIDE_TRAINING:
        return candidates.for_group(causes.ACTIVATIONS, device, moment)
    if moment.phase in (phases.FORWARD, phases.BACKWARD) and moment.activity is Activity.TRAINING:
        return [*candidates.for_activations(device.facts)[::-1], *_if_gathering(device, verdict)]
    if moment.phase in (phases.SETUP, phases.OPTIMIZER):
        return candidates.for_model_state(device.facts, moment)
    return [for_logs.SMALLER_INPUTS()]


def _if_gathering(device: MeasuredDevice, verdict: Verdict) -> list[Fix]:
    """Returns a fix for gathered weights, if the traceback shows a sharded job failing as it gathers them."""
    stacks = verdict.message.traceback if verdict.message else None
    is_gathering = stacks is not None and stacks.has(call_test(registry.patterns().weight_handling_calls))
    return candidates.for_gathered(device.facts)[:1] if is_gathering and device.facts.shards_weights else []


def _message_without_capture(verdict: Verdict) -> OomMessage | None:
    return verdict.message if verdict.composition is None else None
