"""The verdict on an out-of-memory error that only a log shows. All of it beyond torch's figures is inferred."""

from __future__ import annotations

from dataclasses import replace

from tracekit.evidence.job import JobFacts
from tracekit.evidence.log import FailureForm, OomMessage
from tracekit.evidence.stacks import call_test
from tracekit.frameworks import registry
from tracekit.memory.job_facts import facts_from_log
from tracekit.memory.labelled import Moment
from tracekit.memory.leaks import Growth
from tracekit.oom import search
from tracekit.oom.accounting import Account, failed_far_below_capacity, was_refused_with_room, with_message
from tracekit.oom.culprit import Culprit
from tracekit.oom.factors import REQUEST_IS, products_for
from tracekit.oom.from_figures.cause import InferredCause, has_settled, infer_cause, state_cannot_fit
from tracekit.oom.from_figures.state import StateBounds, state_bounds
from tracekit.oom.from_stacks import extra_models
from tracekit.oom.search import culprit_in_traceback
from tracekit.oom.tracebacks import Traceback, activity_in, frames_of, phase_in
from tracekit.oom.verdict import Verdict, judge_cause
from tracekit.vocabulary import categories, causes, culprits, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, WHEN, Activity
from tracekit.vocabulary.note import Note, NoteKind

_WHEN_IN_TRAINING = {
    phases.FORWARD: "in a forward pass",
    phases.BACKWARD: "in a backward pass",
    phases.OPTIMIZER: "in the optimizer's step",
}
_CAUSES_BY_FORM = {
    FailureForm.BUFFER_TOO_LARGE: causes.LARGE_ALLOCATION,
    FailureForm.WEIGHTS_NOT_PLACED: causes.MODEL_STATE,
    FailureForm.VLLM_CACHE: causes.KV_CACHE,
}
# The loss copies the logits, and softmax the scores. So these fail of fragmentation only if the copy would fit too.
_COPIED_NEXT = (culprits.LOGITS, culprits.ATTENTION_SCORES)
# A 32-bit copy is this many times a request of 16 bits.
_COPY_RATIO = 2

# After a job has settled, a request of this `Traceback.request_share` points to the batch. It is chosen.
_BATCH_SHARE = 0.02
# Before that, other processes are the cause only from this share of the device. It is chosen.
EARLY_OTHERS_SHARE = 0.25

_ALL_RANKS_LOAD_HERE = NoteKind("probably every rank is loading the checkpoint onto this one GPU")
_STEPS_BEFORE = NoteKind("the log shows {count:plural step} before it: a longer batch came, or something is piling up")
_FITTED_BEFORE = NoteKind("the same settings fitted for {count:plural step}, so the model's state is not the trouble")
LONGER_BATCH = NoteKind("probably a longer batch than those before it")
_OFFLOADED_STATE = NoteKind("the host has no room for the offloaded optimizer's state")
_OFFLOAD_COSTS = NoteKind("offload keeps 16 bytes or more of RAM for each parameter, over all ranks")


def verdict_from_message(message: OomMessage, facts: JobFacts, growth: Growth | None = None) -> Verdict:
    """Judges a failure from a library's message and the traceback above it, which name none of the memory."""
    account = with_message(Account(message.request), message)
    facts, activity, frames = facts_from_log(facts, message), activity_in(message), frames_of(message)
    # torch had no fused attention by default while it had the old wording.
    paths = " ".join(frame.file for frame in frames)
    products = products_for(message.request, facts, activity is Activity.EVALUATION, message.old_wording, paths)
    traceback = Traceback(
        frames=frames,
        code=message.code,
        account=account,
        activity=activity,
        facts=facts,
        phase=phase_in(message),
        rank=message.rank,
        steps_before=message.steps_before,
        products=tuple(products),
    )
    cause = (_CAUSES_BY_FORM.get(message.form) if message.form else None) or judge_cause(account, None, growth)
    contributor = cause if _is_only_the_last_straw(cause, traceback) else None
    if contributor:
        cause = judge_cause(_without_waste(account), None, growth)
    verdict = Verdict(
        cause=cause,
        contributor=contributor,
        account=account,
        moment=_moment(message, traceback),
        growth=growth,
        message=message,
        survived=message.survived,
    )
    if message.device == "cpu":
        is_offloaded = facts.offload_optimizer and traceback.phase in (phases.SETUP, phases.OPTIMIZER)
        if is_offloaded and message.form is None and traceback.has_call(registry.patterns().optimizer_files + "|zero/"):
            return replace(verdict, cause=causes.MODEL_STATE, reason=_OFFLOADED_STATE(), evidence=(_OFFLOAD_COSTS(),))
        return verdict
    if message.form not in (None, FailureForm.BUFFER_TOO_LARGE) or was_refused_with_room(account):
        return verdict
    verdict = _with_traceback(verdict, traceback, _state_bounds(traceback))
    verdict = replace(verdict, statement=traceback.statement)
    return _with_steps_before(verdict, traceback, message.is_mid_epoch)


def _is_only_the_last_straw(cause: str, traceback: Traceback) -> bool:
    """Tells whether other processes or idle cache would cover the request, and little more.

    Only a job that has settled is known to be near its peak. Any other may have far more to come.
    """
    account = traceback.account
    if has_settled(traceback):
        return False
    if cause == causes.OTHER_PROCESS:
        return (account.other_processes or 0) < EARLY_OTHERS_SHARE * (account.capacity or 0)
    # A step is fullest from its loss into backward.
    is_near_peak = traceback.phase in (None, phases.BACKWARD) or traceback.has_call(registry.patterns().loss_calls)
    return cause == causes.FRAGMENTATION and not is_near_peak and account.spare < account.request


def _without_waste(account: Account) -> Account:
    """Returns the account with other processes and idle cache counted as this job's own tensors."""
    held = account.reserved + (account.other_processes or 0)
    return replace(account, allocated=held, cached=0, other_processes=0)


def _state_bounds(traceback: Traceback) -> StateBounds:
    facts = traceback.facts
    is_spread = traceback.has_call(r"accelerate/hooks\.py:") or traceback.account.among_equals
    is_alone = traceback.rank is None and (facts.world_size or 1) == 1 and not is_spread
    # peft's wrapper would stand between the Trainer's frame and the model's.
    trains_whole_model = traceback.has_call(":compute_loss$") and traceback.has_call("transformers/models/")
    return state_bounds(facts, is_alone, trains_whole_model and traceback.activity is Activity.TRAINING)


def _with_steps_before(verdict: Verdict, traceback: Traceback, is_mid_epoch: bool) -> Verdict:
    """Adds what follows from steps that ran: the state fits, and so does an ordinary batch."""
    is_open = verdict.cause in (causes.UNDETERMINED, causes.ACTIVATIONS, causes.LARGE_ALLOCATION)
    if not has_settled(traceback) or not is_open or traceback.activity in OUTSIDE_TRAINING:
        return verdict
    is_in_a_step = traceback.activity is Activity.TRAINING or is_mid_epoch
    is_plain = not verdict.culprit and not failed_far_below_capacity(verdict.account)
    if is_in_a_step and is_plain and traceback.request_share >= _BATCH_SHARE and traceback.phase != phases.OPTIMIZER:
        cause = causes.ACTIVATIONS if verdict.cause == causes.UNDETERMINED else verdict.cause
        evidence = _FITTED_BEFORE(count=traceback.steps_before), *verdict.evidence
        return replace(verdict, cause=cause, reason=LONGER_BATCH(), evidence=evidence)
    return replace(verdict, evidence=(*verdict.evidence, _STEPS_BEFORE(count=traceback.steps_before)))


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


def _with_traceback(verdict: Verdict, traceback: Traceback, bounds: StateBounds) -> Verdict:
    """Adds the traceback's culprit or cause, unless torch's figures show that the job itself is not at fault."""
    culprit = extra_models.held_before_loading(traceback, bounds.most_weights) or culprit_in_traceback(traceback)
    others_hold_it = verdict.cause == causes.OTHER_PROCESS or failed_far_below_capacity(verdict.account)
    if culprit and others_hold_it and culprit.name == culprits.CHECKPOINT_COPY:
        # torch.load restores a tensor to the GPU that it was saved from, whichever rank calls it.
        culprit = replace(culprit, reason=_ALL_RANKS_LOAD_HERE(), wont_help=(), cause=causes.OTHER_PROCESS)
    elif others_hold_it:
        return verdict
    elif state := state_cannot_fit(traceback, bounds):
        if culprit is None or culprit.cause != causes.MODEL_STATE:
            return _with_inferred(verdict, state, traceback)
        culprit = replace(culprit, evidence=(*filter(None, [state.evidence]), *culprit.evidence))
    elif _figures_decide(verdict, culprit, traceback):
        return verdict
    if culprit:
        return replace(verdict, culprit=culprit, cause=culprit.cause or verdict.cause)
    inferred = infer_cause(traceback, bounds)
    if inferred is None or (verdict.cause == causes.LARGE_ALLOCATION and inferred.cause == causes.ACTIVATIONS):
        return replace(verdict, evidence=_size_of_request(traceback))
    return _with_inferred(verdict, inferred, traceback)


def _with_inferred(verdict: Verdict, inferred: InferredCause, traceback: Traceback) -> Verdict:
    evidence = *_size_of_request(traceback), *filter(None, [inferred.evidence]), search.FROM_TRACEBACK()
    return replace(verdict, cause=inferred.cause, reason=inferred.reason, evidence=evidence)


def _size_of_request(traceback: Traceback) -> tuple[Note, ...]:
    product = traceback.only_product
    return (REQUEST_IS(product=product, tensor=product.tensor.value),) if product and product.is_stated else ()


def _figures_decide(verdict: Verdict, culprit: Culprit | None, traceback: Traceback) -> bool:
    """Tells whether a measured leak or fragmentation should stand as the cause, whatever the traceback shows."""
    if verdict.cause == causes.LEAK:
        return culprit is None or culprit.cause != causes.LEAK
    if verdict.cause != causes.FRAGMENTATION or culprit is None:
        return verdict.cause == causes.FRAGMENTATION
    account = verdict.account
    if account.request > (account.allocated or 0):
        return False  # The cache is idle because such tensors came and went, and the next may be larger.
    if culprit.name in _COPIED_NEXT and not traceback.has_call(registry.patterns().loss_calls):
        return account.spare >= _COPY_RATIO * account.request
    return culprit.name not in culprits.GROWING
