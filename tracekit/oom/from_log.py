"""The verdict on an out-of-memory error that only a log shows. All of it beyond torch's figures is inferred."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from tracekit.evidence.job import JobFacts
from tracekit.evidence.log import FailureForm, OomMessage
from tracekit.evidence.stacks import call_test, is_user_code
from tracekit.frameworks import registry
from tracekit.frameworks.deepspeed import sizing
from tracekit.frameworks.names import DEEPSPEED
from tracekit.lifetimes.steps import activities
from tracekit.lifetimes.steps.hints import Hint, read_hints
from tracekit.memory.job_facts import facts_from_failure
from tracekit.memory.labelled import Moment
from tracekit.memory.leaks import Growth
from tracekit.memory.model_state import expect
from tracekit.oom import search
from tracekit.oom.accounting import Account, failed_far_below_capacity, with_message
from tracekit.oom.cause import judge
from tracekit.oom.culprit import Culprit
from tracekit.oom.scene import Traceback
from tracekit.oom.search import culprit_in_traceback
from tracekit.oom.verdict import Verdict
from tracekit.vocabulary import categories, causes, culprits, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, WHEN, Activity
from tracekit.vocabulary.frames import Frame
from tracekit.vocabulary.note import Note, NoteKind

_WHEN_IN_TRAINING = {
    phases.FORWARD: "in a forward pass",
    phases.BACKWARD: "in a backward pass",
    phases.OPTIMIZER: "in the optimizer's step",
}
# After the output layer comes the loss's copy, and after scores their softmax. Each is twice a request of 16 bits.
_REQUESTS_TO_COME = 2
# Getting the cache back saves a job from these only if it also covers what follows.
_COPIED = (culprits.LOGITS, culprits.ATTENTION_SCORES)
_CAUSES_BY_FORM = {
    FailureForm.BUFFER_TOO_LARGE: causes.LARGE_ALLOCATION,
    FailureForm.VLLM_CACHE: causes.KV_CACHE,
}


_TRACEBACK = 1  # A message's traceback is this stack of its own table.
_PHASES = {
    Hint.SETUP: phases.SETUP,
    Hint.FORWARD: phases.FORWARD,
    Hint.BACKWARD: phases.BACKWARD,
    Hint.RECOMPUTE: phases.BACKWARD,
    Hint.OPTIMIZER: phases.OPTIMIZER,
}
_BY_PHASE: dict[str | None, Activity] = {
    phases.SETUP: Activity.SETUP,
    phases.BACKWARD: Activity.TRAINING,
    phases.OPTIMIZER: Activity.TRAINING,
}
_STEPPING = ("step", "_init_group")
_TRAINING_WORDS = re.compile(r"(?i)backward\(|(?<!pre)train(?!ed)|\bfit\(|fine_?tun")
# @torch.no_grad() and @torch.inference_mode() leave this frame.
_WITHOUT_AUTOGRAD = r"torch/(utils/_contextlib|autograd/grad_mode)\.py:decorate_context$"


# All of these are chosen. A bucket is the cause from this share of what was held and wanted.
_BUCKET_SHARE = 0.15
# A pass keeps dozens of tensors like the one that it asks for, so from this share they outweigh everything else.
_ACTIVATION_SHARE = 0.02
# Model state that the facts call for is the cause from this share of the device.
_MUCH_STATE = 0.9
# A job that has made so many steps has made all of its state, which therefore fits.
SETTLED_STEPS = 3

_ALL_RANKS_LOAD_HERE = NoteKind("probably every rank is loading the checkpoint onto this one GPU")
_SIZE_OF_A_BUCKET = NoteKind("the request is the size of reduce_bucket_size, {elements:elements} elements")
_MAKING_A_BUCKET = NoteKind("the line that failed makes DeepSpeed's reduction bucket")
_BEFORE_ANY_BATCH = NoteKind("it failed while the model's state was being made, before any batch")
_MAKING_OPTIMIZER_STATE = NoteKind("the optimizer was making its state, such as Adam's moments, for the first step")
_IN_THE_OPTIMIZER = NoteKind("backward has freed the activations by then, so what is held is the model's state")
_STATE_BY_THE_CONFIG = NoteKind("by the config and the parameter count, the model's state alone needs {size:bytes}")
_LARGE_ACTIVATION = NoteKind("this one tensor is {share:.0%} of the memory, and a pass makes many like it")
_STEPS_BEFORE = NoteKind("the log shows {count:plural step} before it: a longer batch came, or something is piling up")


def with_pinning_on_host(message: OomMessage) -> OomMessage:
    """Moves a failure to the host if it came from pinning, which the driver reports as it does a full GPU."""
    if message.form is not FailureForm.OUTSIDE_ALLOCATOR or message.request:
        return message
    innermost = frames_of(message)[:1]
    if any(map(call_test(registry.patterns().pinning_calls), innermost)) or "pin_memory" in "".join(message.code[:1]):
        return replace(message, form=FailureForm.PINNED_MEMORY, device="cpu")
    return message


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
        cause=cause or judge(account, None, growth),
        account=account,
        moment=_moment(message, traceback),
        growth=growth,
        message=message,
        survived=message.survived,
    )
    if message.device == "cpu" or message.form not in (None, FailureForm.BUFFER_TOO_LARGE):
        return verdict
    verdict = _explained(verdict, traceback)
    is_open = verdict.cause in (causes.UNDETERMINED, causes.ACTIVATIONS, causes.LARGE_ALLOCATION)
    if (message.steps_before or 0) >= SETTLED_STEPS and is_open and traceback.activity not in OUTSIDE_TRAINING:
        return replace(verdict, evidence=(*verdict.evidence, _STEPS_BEFORE(count=message.steps_before)))
    return verdict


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


def _explained(verdict: Verdict, traceback: Traceback) -> Verdict:
    """Adds the traceback's culprit or cause, unless torch's figures show that the job itself is not at fault."""
    culprit = culprit_in_traceback(traceback)
    is_crowded = verdict.cause == causes.OTHER_PROCESS or failed_far_below_capacity(verdict.account)
    if culprit and is_crowded and culprit.name == culprits.CHECKPOINT_COPY:
        # torch.load restores a tensor to the GPU that it was saved from, whichever rank calls it.
        culprit = replace(culprit, reason=_ALL_RANKS_LOAD_HERE(), wont_help=(), cause=causes.OTHER_PROCESS)
    elif is_crowded or _figures_decide(verdict, culprit, traceback):
        return verdict
    if culprit:
        return replace(verdict, culprit=culprit, cause=culprit.cause or verdict.cause)
    inference = cause_in(traceback)
    if inference is None or (verdict.cause == causes.LARGE_ALLOCATION and inference.cause == causes.ACTIVATIONS):
        return verdict
    return replace(verdict, cause=inference.cause, evidence=(inference.evidence, search.FROM_TRACEBACK()))


def _figures_decide(verdict: Verdict, culprit: Culprit | None, traceback: Traceback) -> bool:
    """Tells whether measured growth or idle cache explains the failure, whichever line it came at."""
    if verdict.cause == causes.LEAK:
        return culprit is None or culprit.cause != causes.LEAK
    if verdict.cause != causes.FRAGMENTATION or culprit is None:
        return verdict.cause == causes.FRAGMENTATION
    account = verdict.account
    spare = account.usable_cache + (account.headroom or 0) - account.request
    if culprit.name in _COPIED and not traceback.passes(registry.patterns().loss_calls):
        return spare >= _REQUESTS_TO_COME * account.request
    return culprit.name not in culprits.GROWING


def frames_of(message: OomMessage) -> list[Frame]:
    return message.traceback[_TRACEBACK] if message.traceback else []


def phase_in(message: OomMessage) -> str | None:
    """Returns the phase of a step that the traceback stands in. Recomputation counts as backward."""
    if message.traceback is None:
        return None
    # A traceback is never autograd's own thread, whatever frame it starts from.
    hint = read_hints(message.traceback, threads_known=True).hints[_TRACEBACK]
    patterns, frames = registry.patterns(), frames_of(message)
    # Under DeepSpeed, accelerate steps the optimizer from inside backward(), so the inner of the two calls decides.
    steps, goes_back = call_test(patterns.optimizer_calls), call_test(patterns.backward_calls)
    inner = next((frame for frame in frames if steps(frame) or goes_back(frame)), None)
    if hint is Hint.BACKWARD and inner and not goes_back(inner):
        return phases.OPTIMIZER
    if hint in (Hint.NONE, Hint.OPTIMIZER) and any(map(call_test(patterns.state_calls), frames)):
        return phases.OPTIMIZER if any(frame.name in _STEPPING for frame in frames) else phases.SETUP
    return _PHASES.get(hint)


def activity_in(message: OomMessage) -> Activity:
    """Goes by the libraries' calls, then by the phase, and for a bare forward pass by the words in the user's code."""
    if message.traceback is None:
        return Activity.UNKNOWN
    frames = frames_of(message)
    if named := activities.by_libraries(message.traceback).get(_TRACEBACK):
        return named
    phase = phase_in(message)
    if activity := _BY_PHASE.get(phase) or activities.by_own_names(frames):
        return activity
    if phase != phases.FORWARD:
        return Activity.UNKNOWN
    own = [f"{frame.name} {code}" for frame, code in zip(frames, message.code, strict=False) if is_user_code(frame)]
    if _TRAINING_WORDS.search(" ".join(own)):
        return Activity.TRAINING
    return Activity.EVALUATION if any(map(call_test(_WITHOUT_AUTOGRAD), frames)) else Activity.UNKNOWN


class Inference(NamedTuple):
    cause: str
    evidence: Note


def cause_in(traceback: Traceback) -> Inference | None:
    """Infers the cause from a traceback's phase and the request's size, where no culprit is found.

    The line that fails is often only the last straw. So a forward or backward pass proves nothing without more
    evidence.
    """
    return _bucket(traceback) or _model_state(traceback) or _in_a_pass(traceback)


def _bucket(traceback: Traceback) -> Inference | None:
    facts = traceback.facts
    if facts.strategy != DEEPSPEED or traceback.request_share < _BUCKET_SHARE or traceback.phase == phases.FORWARD:
        return None
    elements = facts.config.reduce_bucket_size if facts.config else None
    if elements and traceback.width_for(elements):
        return Inference(causes.COMM_BUFFERS, _SIZE_OF_A_BUCKET(elements=elements))
    if traceback.quotes("reduce_bucket_size|ipg_bu"):
        return Inference(causes.COMM_BUFFERS, _MAKING_A_BUCKET())
    return None


def _model_state(traceback: Traceback) -> Inference | None:
    patterns = registry.patterns()
    if traceback.phase == phases.OPTIMIZER and traceback.may_be_a_bucket:
        return None
    if traceback.phase == phases.SETUP and traceback.passes(patterns.state_calls):
        return Inference(causes.MODEL_STATE, _BEFORE_ANY_BATCH())
    if traceback.phase != phases.OPTIMIZER or (traceback.steps_before or 0) >= SETTLED_STEPS:
        return None
    if traceback.passes(patterns.state_calls) or traceback.quotes(r"\bstate\w*\[.*(zeros|empty|full)"):
        return Inference(causes.MODEL_STATE, _MAKING_OPTIMIZER_STATE())
    return Inference(causes.MODEL_STATE, _IN_THE_OPTIMIZER())


def _in_a_pass(traceback: Traceback) -> Inference | None:
    held = traceback.account.allocated
    if traceback.phase not in (phases.FORWARD, phases.BACKWARD) or not held:
        return None
    if traceback.activity is Activity.TRAINING and (expected := expect(traceback.facts, None)):
        state = sum(sizing.on_gpu(expected.plan).values())
        if traceback.facts.world_size and state > _MUCH_STATE * (traceback.account.capacity or held):
            return Inference(causes.MODEL_STATE, _STATE_BY_THE_CONFIG(size=state))
    moves_weights = traceback.passes(registry.patterns().weight_handling_calls)
    if traceback.phase == phases.FORWARD and traceback.request_share >= _ACTIVATION_SHARE and not moves_weights:
        return Inference(causes.ACTIVATIONS, _LARGE_ACTIVATION(share=traceback.request_share))
    return None
