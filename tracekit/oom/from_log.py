"""The verdict on an out-of-memory error that only a log shows. All of it beyond torch's figures is inferred."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tracekit.evidence.job import JobFacts
from tracekit.evidence.log import FailureForm, OomMessage
from tracekit.evidence.stacks import call_test
from tracekit.frameworks import registry
from tracekit.frameworks.deepspeed import sizing
from tracekit.memory.job_facts import facts_from_failure
from tracekit.memory.labelled import Moment
from tracekit.memory.leaks import Growth
from tracekit.memory.model_state import expected_state
from tracekit.oom import search
from tracekit.oom.accounting import Account, failed_far_below_capacity, with_message
from tracekit.oom.culprit import Culprit
from tracekit.oom.search import culprit_in_traceback
from tracekit.oom.tracebacks import Traceback, activity_in, frames_of, phase_in
from tracekit.oom.verdict import Verdict, judge_cause
from tracekit.vocabulary import categories, causes, culprits, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, WHEN, Activity
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.vocabulary.note import Note, NoteKind

_WHEN_IN_TRAINING = {
    phases.FORWARD: "in a forward pass",
    phases.BACKWARD: "in a backward pass",
    phases.OPTIMIZER: "in the optimizer's step",
}
_CAUSES_BY_FORM = {
    FailureForm.BUFFER_TOO_LARGE: causes.LARGE_ALLOCATION,
    FailureForm.VLLM_CACHE: causes.KV_CACHE,
}
# The loss copies the logits, and softmax the scores. So these fail of fragmentation only if the copy would fit too.
_COPIED_NEXT = (culprits.LOGITS, culprits.ATTENTION_SCORES)
# A 32-bit copy is this many times a request of 16 bits.
_COPY_RATIO = 2

# All of these are chosen, not measured. A bucket is the cause from this `Traceback.request_share`.
_BUCKET_SHARE = 0.15
# A pass keeps dozens of tensors like the one that it asks for, so from this share they outweigh everything else.
_ACTIVATION_SHARE = 0.02
# The model state that the config and the parameter count imply is the cause from this share of the device.
_STATE_SHARE = 0.9
# A job that has made so many steps has made all of its state, which therefore fits.
_SETTLED_STEPS = 3

_ALL_RANKS_LOAD_HERE = NoteKind("probably every rank is loading the checkpoint onto this one GPU")
_SIZE_OF_A_BUCKET = NoteKind("the request is the size of reduce_bucket_size, {elements:elements} elements")
_MAKING_A_BUCKET = NoteKind("the line that failed makes DeepSpeed's reduction bucket")
_BEFORE_ANY_BATCH = NoteKind("it failed while the model's state was being made, before any batch")
_MAKING_OPTIMIZER_STATE = NoteKind("the optimizer was making its state, such as Adam's moments, for the first step")
_IN_THE_OPTIMIZER = NoteKind("backward has freed the activations by then, so what is held is the model's state")
_STATE_BY_THE_CONFIG = NoteKind("by the config and the parameter count, the model's state alone needs {size:bytes}")
_LARGE_ACTIVATION = NoteKind("this one tensor is {share:.0%} of the memory, and a pass makes many like it")
_STEPS_BEFORE = NoteKind("the log shows {count:plural step} before it: a longer batch came, or something is piling up")


def verdict_from_message(message: OomMessage, facts: JobFacts, growth: Growth | None = None) -> Verdict:
    """Judges a failure from a library's message and the traceback above it, which name none of the memory."""
    account = with_message(Account(message.request), message)
    traceback = Traceback(
        frames=frames_of(message),
        code=message.code,
        account=account,
        activity=activity_in(message),
        facts=facts_from_failure(facts, message),
        phase=phase_in(message),
        steps_before=message.steps_before,
    )
    cause = _CAUSES_BY_FORM.get(message.form) if message.form else None
    verdict = Verdict(
        cause=cause or judge_cause(account, None, growth),
        account=account,
        moment=_moment(message, traceback),
        growth=growth,
        message=message,
        survived=message.survived,
    )
    if message.device == "cpu" or message.form not in (None, FailureForm.BUFFER_TOO_LARGE):
        return verdict
    verdict = _with_traceback(verdict, traceback)
    is_open = verdict.cause in (causes.UNDETERMINED, causes.ACTIVATIONS, causes.LARGE_ALLOCATION)
    if (message.steps_before or 0) >= _SETTLED_STEPS and is_open and traceback.activity not in OUTSIDE_TRAINING:
        return replace(verdict, evidence=(*verdict.evidence, _STEPS_BEFORE(count=message.steps_before)))
    return verdict


def with_pinning_on_host(message: OomMessage) -> OomMessage:
    """Returns the message as a host failure if pinning memory raised it. The driver words that as a full GPU."""
    if message.form is not FailureForm.OUTSIDE_ALLOCATOR or message.request:
        return message
    innermost = frames_of(message)[:1]
    if any(map(call_test(registry.patterns().pinning_calls), innermost)) or "pin_memory" in "".join(message.code[:1]):
        return replace(message, form=FailureForm.PINNED_MEMORY, device="cpu")
    return message


def _moment(message: OomMessage, traceback: Traceback) -> Moment:
    size, stacks, when = traceback.account.allocated or 0, message.traceback, WHEN[traceback.activity]
    if traceback.activity in (Activity.TRAINING, Activity.UNKNOWN):
        when = _WHEN_IN_TRAINING.get(traceback.phase or "", when)
    return Moment(
        size=size,
        by_category={categories.UNKNOWN: size} if size else {},
        inferred={},
        phase=traceback.phase,
        activity=traceback.activity,
        when=when,
        site=stacks.site(1) if stacks else None,
        call=stacks.call(1) if stacks else None,
    )


def _with_traceback(verdict: Verdict, traceback: Traceback) -> Verdict:
    """Adds the traceback's culprit or cause, unless torch's figures show that the job itself is not at fault."""
    culprit = culprit_in_traceback(traceback)
    others_hold_it = verdict.cause == causes.OTHER_PROCESS or failed_far_below_capacity(verdict.account)
    if culprit and others_hold_it and culprit.name == culprits.CHECKPOINT_COPY:
        # torch.load restores a tensor to the GPU that it was saved from, whichever rank calls it.
        culprit = replace(culprit, reason=_ALL_RANKS_LOAD_HERE(), wont_help=(), cause=causes.OTHER_PROCESS)
    elif others_hold_it or _figures_decide(verdict, culprit, traceback):
        return verdict
    if culprit:
        return replace(verdict, culprit=culprit, cause=culprit.cause or verdict.cause)
    inferred = _infer_cause(traceback)
    if inferred is None or (verdict.cause == causes.LARGE_ALLOCATION and inferred.cause == causes.ACTIVATIONS):
        return verdict
    return replace(verdict, cause=inferred.cause, evidence=(inferred.evidence, search.FROM_TRACEBACK()))


def _figures_decide(verdict: Verdict, culprit: Culprit | None, traceback: Traceback) -> bool:
    """Tells whether a measured leak or fragmentation should stand as the cause, whatever the traceback shows."""
    if verdict.cause == causes.LEAK:
        return culprit is None or culprit.cause != causes.LEAK
    if verdict.cause != causes.FRAGMENTATION or culprit is None:
        return verdict.cause == causes.FRAGMENTATION
    account = verdict.account
    spare = account.usable_cache + (account.headroom or 0) - account.request
    if culprit.name in _COPIED_NEXT and not traceback.has_call(registry.patterns().loss_calls):
        return spare >= _COPY_RATIO * account.request
    return culprit.name not in culprits.GROWING


class _InferredCause(NamedTuple):
    cause: str
    evidence: Note


def _infer_cause(traceback: Traceback) -> _InferredCause | None:
    """Infers the cause from a traceback's phase and the request's size, where no culprit is found.

    Any line may be the first to find the GPU full, so failing in forward or backward proves nothing by itself.
    """
    return _bucket(traceback) or _model_state(traceback) or _in_a_pass(traceback)


def _bucket(traceback: Traceback) -> _InferredCause | None:
    facts = traceback.facts
    if facts.strategy != DEEPSPEED or traceback.request_share < _BUCKET_SHARE or traceback.phase == phases.FORWARD:
        return None
    elements = facts.config.reduce_bucket_size if facts.config else None
    if elements and traceback.element_size_for(elements):
        return _InferredCause(causes.COMM_BUFFERS, _SIZE_OF_A_BUCKET(elements=elements))
    if traceback.code_matches("reduce_bucket_size|ipg_bu"):
        return _InferredCause(causes.COMM_BUFFERS, _MAKING_A_BUCKET())
    return None


def _model_state(traceback: Traceback) -> _InferredCause | None:
    patterns = registry.patterns()
    if traceback.phase == phases.OPTIMIZER and traceback.bucket_may_be_large:
        return None
    if traceback.phase == phases.SETUP and traceback.has_call(patterns.state_calls):
        return _InferredCause(causes.MODEL_STATE, _BEFORE_ANY_BATCH())
    if traceback.phase != phases.OPTIMIZER or (traceback.steps_before or 0) >= _SETTLED_STEPS:
        return None
    if traceback.has_call(patterns.state_calls) or traceback.code_matches(r"\bstate\w*\[.*(zeros|empty|full)"):
        return _InferredCause(causes.MODEL_STATE, _MAKING_OPTIMIZER_STATE())
    return _InferredCause(causes.MODEL_STATE, _IN_THE_OPTIMIZER())


def _in_a_pass(traceback: Traceback) -> _InferredCause | None:
    held = traceback.account.allocated
    if traceback.phase not in (phases.FORWARD, phases.BACKWARD) or not held:
        return None
    if traceback.activity is Activity.TRAINING and (expected := expected_state(traceback.facts, None)):
        state = sum(sizing.on_gpu(expected.scenario).values())
        if traceback.facts.world_size and state > _STATE_SHARE * (traceback.account.capacity or held):
            return _InferredCause(causes.MODEL_STATE, _STATE_BY_THE_CONFIG(size=state))
    moves_weights = traceback.has_call(registry.patterns().weight_handling_calls)
    if traceback.phase == phases.FORWARD and traceback.request_share >= _ACTIVATION_SHARE and not moves_weights:
        return _InferredCause(causes.ACTIVATIONS, _LARGE_ACTIVATION(share=traceback.request_share))
    return None
