"""The verdict on an out-of-memory error that only a log shows. All of it beyond torch's figures is inferred."""

from __future__ import annotations

from dataclasses import replace

from tracekit.evidence.job import JobFacts
from tracekit.evidence.log import Form, OomMessage
from tracekit.evidence.stacks import call_test
from tracekit.frameworks import registry
from tracekit.memory.job_facts import facts_from_failure
from tracekit.memory.labelled import Moment
from tracekit.memory.leaks import Growth
from tracekit.oom.accounting import Account, is_unreached, with_message
from tracekit.oom.cause import judge
from tracekit.oom.culprit import Culprit
from tracekit.oom.scene import Traceback
from tracekit.oom.search import culprit_in_traceback
from tracekit.oom.traceback_activity import activity_in, frames_of, phase_in
from tracekit.oom.traceback_cause import SETTLED_STEPS, cause_in
from tracekit.oom.verdict import Verdict
from tracekit.vocabulary import categories, causes, culprits, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, WHEN, Activity
from tracekit.vocabulary.notes import on_culprits, on_logs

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
    Form.BUFFER_TOO_LARGE: causes.LARGE_ALLOCATION,
    Form.VLLM_CACHE: causes.KV_CACHE,
}


def placed(message: OomMessage) -> OomMessage:
    """Moves a failure to the host if it came from pinning, which the driver reports as it does a full GPU."""
    if message.form is not Form.OUTSIDE_ALLOCATOR or message.request:
        return message
    innermost = frames_of(message)[:1]
    if any(map(call_test(registry.patterns().pinning_calls), innermost)) or "pin_memory" in "".join(message.code[:1]):
        return replace(message, form=Form.PINNED_MEMORY, device="cpu")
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
    if message.device == "cpu" or message.form not in (None, Form.BUFFER_TOO_LARGE):
        return verdict
    verdict = _explained(verdict, traceback)
    is_open = verdict.cause in (causes.UNDETERMINED, causes.ACTIVATIONS, causes.LARGE_ALLOCATION)
    if (message.steps_before or 0) >= SETTLED_STEPS and is_open and traceback.activity not in OUTSIDE_TRAINING:
        return replace(verdict, evidence=(*verdict.evidence, on_logs.STEPS_BEFORE(count=message.steps_before)))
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
    is_crowded = verdict.cause == causes.OTHER_PROCESS or is_unreached(verdict.account)
    if culprit and is_crowded and culprit.name == culprits.CHECKPOINT_COPY:
        # torch.load restores a tensor to the GPU that it was saved from, whichever rank calls it.
        culprit = replace(culprit, reason=on_logs.ALL_RANKS_LOAD_HERE(), wont_help=(), cause=causes.OTHER_PROCESS)
    elif is_crowded or _figures_decide(verdict, culprit, traceback):
        return verdict
    if culprit:
        return replace(verdict, culprit=culprit, cause=culprit.cause or verdict.cause)
    inference = cause_in(traceback)
    if inference is None or (verdict.cause == causes.LARGE_ALLOCATION and inference.cause == causes.ACTIVATIONS):
        return verdict
    return replace(verdict, cause=inference.cause, evidence=(inference.evidence, on_culprits.FROM_TRACEBACK()))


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
