"""A request that the allocator could not serve."""

from __future__ import annotations

from textwrap import shorten

from tracekit.changes.deltas import DevicePair
from tracekit.device import Device
from tracekit.findings import needs, wording
from tracekit.findings.finding import Check, Claim
from tracekit.findings.stored import claim_on
from tracekit.fixes import for_message
from tracekit.fixes.for_failure import LARGE_BATCH_RATIO, fixes_for
from tracekit.fixes.wont_help import wont_help
from tracekit.memory.composition import CAUSE_FACTORS, MAX_HUGE
from tracekit.memory.holders import LEAST_PASSES
from tracekit.oom.accounting import FRAGMENTATION_SHARE, failed_far_below_capacity
from tracekit.oom.from_figures.cause import SETTLED_STEPS
from tracekit.oom.from_holders.too_large import OUTSIZED_RATIO
from tracekit.oom.from_log import EARLY_OTHERS_SHARE
from tracekit.oom.from_stacks import caches
from tracekit.oom.request import Request, spelled_shape
from tracekit.oom.search import CLEARLY_LARGER, CULPRIT_SHARE
from tracekit.oom.verdict import (
    LEAK_SHARE,
    OTHER_PROCESS_SHARE,
    PROVEN_FRAGMENTATION_SHARE,
    SPARE_SHARE,
    SiteAge,
    Verdict,
)
from tracekit.prose import plural
from tracekit.units import MIB, format_bytes
from tracekit.vocabulary import causes, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, Activity
from tracekit.vocabulary.note import Importance, NoteKind

_EXPLANATION = f"""\
The allocator could not serve a request. The verdict comes from the memory that was alive at that
request, not from the peak and not from the dump, which may come after the stack has unwound.

It names what the job was doing and, where one thing explains {CULPRIT_SHARE:.0%} of the memory or more, that thing.
Of two, the earlier below wins unless the later explains over {CLEARLY_LARGER} times as much.

A recording says which variable holds each block and which statement failed. These kinds follow, and
their fixes name your variable and line:

  garbage               A reference cycle that no variable leads to.
  a caught error        Its traceback keeps the variables of the calls that it ended.
  a broadcast           Two tensors with the same elements in different shapes make every pair.
  a needless graph      No backward follows, or no optimizer steps the weights behind it.
  a variable that grows It gains tensors, views, graphs or models over {LEAST_PASSES} or more passes.
  idle checkpointing    It is switched on, and the model is in eval mode.
  an outsized batch     It is {OUTSIZED_RATIO} times the largest before it, or more.
  an unused variable    The source never reads it again.
  one tensor            A weight, a request or your own data is half of the memory.
  float64               Half of the memory is in it.

Any capture with stacks can show an outsized batch, and these culprits:

  graph_pools           Idle memory in the private pools of CUDA graphs.
  checkpoint_copy       Tensors read from a file, which neither the model nor the optimizer took over.
  whole_model_gathered  A sharded model made whole: to save it, or because it is one FSDP unit.
  kv_cache              Generation's keys and values.
  optimizer_scratch     The temporaries of an optimizer that steps all weights at once.
  attention_scores      Attention's matrix, written out in full.
  weights               The weights alone, while they are loaded.
  logits                The output layer's tensors and the loss's copies of them.

Without holders the next four are guesses from sizes and lifetimes, as is any culprit from a log's
traceback. The verdict then says so, and promises no fit.

  stale_model           The model and optimizer of an earlier trial, fold or notebook cell.
  unused_graph          Activations that no backward pass uses.
  kept_outputs          Results from {LEAST_PASSES} or more batches. Stacks prove it where cat joins them.
  frozen_model          A second model that gets no gradients: a reference, a teacher or an average.

The cause is the first of these that fits:

  other_process        Other processes hold {OTHER_PROCESS_SHARE:.0%} of the device or more, and more than was missing.
                       Only torch's message shows them, so give the log beside the capture. From a log
                       alone it takes {EARLY_OTHERS_SHARE:.0%}, unless the job had made {SETTLED_STEPS} steps.
  leak                 Earlier passes left behind {LEAK_SHARE:.0%} or more of the memory, and it was still growing.
  kv_cache             Generation's cache is the culprit.
  private_pools        CUDA graphs' pools are the culprit.
  fragmentation        Idle cache is {FRAGMENTATION_SHARE:.0%} of the reserved bytes, and would have covered the request
                       with {SPARE_SHARE:.0%} of them to spare. If an earlier step got through with as much
                       allocated, {PROVEN_FRAGMENTATION_SHARE:.0%} and no margin are enough. In a job's first forward
                       pass the spare bytes must also match its activations so far. It is never the cause
                       beside something that grows.

Otherwise it is the largest of these, with bytes that are cheaper to give up counted more heavily:

  comm_buffers         Reduction buckets and staging buffers (x {CAUSE_FACTORS[causes.COMM_BUFFERS]}).
  gathered_parameters  Full weights that ZeRO-3 or FSDP keeps (x {CAUSE_FACTORS[causes.GATHERED_PARAMETERS]}).
  large_allocation     Up to {MAX_HUGE} tensors that tower over the rest, such as
                       logits (x {CAUSE_FACTORS[causes.LARGE_ALLOCATION]}).
  activations          One step's activations and their gradients (x {CAUSE_FACTORS[causes.ACTIVATIONS]}).
  model_state          Weights, masters, gradients and optimizer state. Always the cause when they
                       alone, with what the first step has yet to allocate, cannot fit.
  undetermined         The cause is not proven. The finding shows where the memory was made, when, and
                       whether it grows, and promises no fit.

The fixes come in order of what they cost you: first removing what the job does not need, then changing
an argument, then trading speed, then a leaner optimizer or adapters, and last another framework or more
GPUs. Where the capture supports it, each has the peak after it, and one that is known not to fit is
never the first. A failure outside training gets no advice on training.

An error that the program caught and trained on from is a warning."""

_STATEMENT_CHARACTERS = 100  # This is chosen to fit one line.

_OTHERS_TOO = NoteKind("other processes hold {size:bytes}, which would cover this request, if not the rest of the step")
_CACHE_TOO = NoteKind("{size:bytes} is cached in pieces, which would cover this request, if not the rest of the step")
_TRAINING_FITS = NoteKind("training is not the problem: it peaks at {peak:bytes}")
_BROADCAST = NoteKind("{one} is {one_shape} and {other} {other_shape}, so they broadcast to every pair")
_CALLED_WITH = NoteKind("the model was called with {inputs}")


def _on_device(device: Device) -> Claim | None:
    verdict = device.oom
    if verdict is None:
        return None
    opening = " ".join(
        filter(None, ["Out of memory", verdict.moment.place(), "(caught)" if verdict.survived else None])
    )
    fixes = fixes_for(device, verdict, device.ranked_fixes)
    proof = for_message.proof(device, verdict)
    notes = (*(verdict.culprit.evidence if verdict.culprit else ()), *verdict.evidence, *proof)
    return Claim(
        severity="warning" if verdict.survived else "error",
        title=f"{opening}: {_reason(device, verdict)}",
        evidence=(
            *_evidence(verdict),
            *_memory_needed(device, verdict),
            *map(str, proof),
        ),
        fixes=fixes,
        doubts=tuple(str(note) for note in notes if note.importance is Importance.DECISIVE),
        wont_help=tuple(wont_help(device, verdict, device.ranked_fixes, fixes)) if device.is_gpu else (),
    )


def _reason(device: Device, verdict: Verdict) -> str:
    """Returns the cause in a few words, for the title."""
    account, composition, noun = verdict.account, verdict.composition, device.noun()
    if verdict.culprit:
        is_guess = verdict.culprit.is_inferred and composition is not None
        return f"{verdict.culprit.reason} (a guess)" if is_guess else str(verdict.culprit.reason)
    if by_the_message := for_message.reason(device, verdict) or verdict.reason:
        return str(by_the_message)
    if not device.is_gpu and verdict.cause == causes.UNDETERMINED:
        return "the host's memory is full"
    if verdict.cause == causes.LARGE_ALLOCATION:
        huge = composition.huge if composition else (account.request,)
        verb = "needs" if len(huge) == 1 else "need"
        return f"{plural(len(huge), 'huge tensor')} {verb} {format_bytes(sum(huge))}"
    if verdict.cause == causes.UNDETERMINED and failed_far_below_capacity(account):
        return f"PyTorch got only {format_bytes(account.reserved)} of {format_bytes(account.capacity or 0)}"
    return {
        causes.ACTIVATIONS: f"activations fill {noun}",
        causes.MODEL_STATE: f"weights, gradients and optimizer state fill {noun}",
        causes.FRAGMENTATION: f"{format_bytes(account.usable_cache)} is cached in pieces that cannot serve the request",
        causes.LEAK: "memory is kept from pass to pass, and grows",
        causes.COMM_BUFFERS: f"communication buffers fill {noun}",
        causes.GATHERED_PARAMETERS: f"gathered weights fill {noun}",
        causes.OTHER_PROCESS: f"other processes hold {format_bytes(account.other_processes or 0)} of {noun}",
        causes.UNDETERMINED: "the cause is not proven",
        causes.KV_CACHE: str(caches.KV_CACHE()),
    }[verdict.cause]


def _evidence(verdict: Verdict) -> list[str]:
    account, composition = verdict.account, verdict.composition
    wanted = f"wanted {format_bytes(account.request)}" if account.request else "the message gives no sizes"
    if verdict.request and verdict.request.tensor:
        wanted += f" for {verdict.request.tensor}"
    wanted = str(for_message.evidence(verdict) or wanted)
    if account.cap is not None:
        wanted += f", {format_bytes(account.headroom or 0)} left under a memory cap of {format_bytes(account.cap)}"
    elif account.capped:
        wanted += f", refused with {format_bytes(account.free or 0)} free"
        wanted += "" if for_message.is_not_the_gpu(verdict) else ", as under a memory cap"
    elif account.free is not None:
        wanted += f", {format_bytes(account.free)} free"
    site = wording.site(verdict.moment.site) if verdict.moment.site else None
    lines = _statement(verdict.request) if verdict.request else []
    if site and lines and lines[0].startswith(f"{site}: "):  # The user's own statement has the place already.
        lines[0] = f"at {lines[0]}"
    elif site:
        wanted += f", at {site}"
    lines.insert(0, wanted)
    lines += (
        [shorten(verdict.statement, _STATEMENT_CHARACTERS)]
        if verdict.statement and verdict.moment.phase != phases.BACKWARD
        else ()
    )
    lines += map(str, verdict.culprit.evidence if verdict.culprit else ())
    lines += map(str, verdict.evidence)
    if verdict.contributor == causes.OTHER_PROCESS:
        lines.append(str(_OTHERS_TOO(size=account.other_processes)))
    elif verdict.contributor:
        lines.append(str(_CACHE_TOO(size=account.usable_cache)))
    lines += map(_site_age, verdict.site_ages)
    if verdict.cause == causes.LEAK and verdict.growth and not (verdict.culprit and verdict.culprit.size):
        growth = verdict.growth
        lines.append(
            f"{plural(growth.passes, f'earlier {growth.unit}')} left {format_bytes(growth.kept)} behind, "
            f"{format_bytes(growth.per_pass)} each"
        )
    if verdict.cause == causes.LARGE_ALLOCATION and composition and not verdict.culprit and len(composition.huge) > 1:
        lines.append(f"held or wanted: {', '.join(map(format_bytes, composition.huge))}")
    if verdict.failures > 1:
        lines.append(
            f"before it, the job or a library caught {plural(verdict.failures - 1, 'failed request')} and went on"
        )
    return lines


def _statement(request: Request) -> list[str]:
    """Gives the user's own statement, and the shapes that say most about it."""
    lines = [str(request.own)] if request.own and request.own.text else []
    if request.broadcast:
        one, other = request.broadcast
        shapes = {"one_shape": spelled_shape(one.shape), "other_shape": spelled_shape(other.shape)}
        lines.append(str(_BROADCAST(one=one.name, other=other.name, **shapes)))
    elif request.inputs:
        inputs = ", ".join(f"{one.name} {spelled_shape(one.shape)}" for one in request.inputs)
        lines.append(str(_CALLED_WITH(inputs=inputs)))
    elif request.own and (named := [one for one in request.own.operands if one.shape and not one.is_new]):
        lines.append(", ".join(f"{one.name} is {spelled_shape(one.shape)}" for one in named))
    return lines


def _site_age(age: SiteAge) -> str:
    site = age.site
    line = f"{site.place} holds {format_bytes(site.size)} in {plural(site.blocks, 'block')}"
    if age.since:
        line += f", the oldest made {age.since}"
    return f"{line}, and keeps adding to them" if age.is_growing else line


def _memory_needed(device: Device, verdict: Verdict) -> list[str]:
    """Says how much the job would need as it is."""
    ranked, to_come = device.ranked_fixes, verdict.composition.state_to_come if verdict.composition else 0
    training_peak = device.footprint.activity_peaks.get(Activity.TRAINING) if device.footprint else None
    has_stepped = device.footprint is not None and device.footprint.optimizer_steps > 0
    if verdict.moment.activity in OUTSIDE_TRAINING and training_peak and has_stepped:
        return [str(_TRAINING_FITS(peak=training_peak))]
    if not ranked and verdict.cause == causes.MODEL_STATE and to_come > MIB and not verdict.culprit:
        return [f"an estimated {format_bytes(to_come)} more of model state, at the least, is due in the first step"]
    if not ranked or not ranked.need or verdict.cause in (causes.LEAK, causes.UNDETERMINED):
        return []
    if verdict.request and verdict.culprit and verdict.culprit.cause == causes.LARGE_ALLOCATION:
        return []  # The predictor would take one statement's request for a larger batch.
    line = f"the whole step needs an estimated {format_bytes(ranked.need.peak)} ({ranked.need.range()})"
    if ranked.largest_micro_batch and ranked.largest_micro_batch < (ranked.need.scenario.micro_batch or 0):
        line += f"; the largest micro-batch that fits is {ranked.largest_micro_batch}"
    if ranked.scale > LARGE_BATCH_RATIO and not verdict.culprit:
        return [line, f"this batch is {ranked.scale:.1f}x the size of the one before"]
    return [line]


def _on_change(change: DevicePair) -> Claim | None:
    return claim_on(change.b, CHECK.code, _on_device) if change.b.failed and not change.a.failed else None


CHECK: Check = Check(
    "out-of-memory",
    "The allocator could not serve a request",
    _EXPLANATION,
    on_device=_on_device,
    on_change=_on_change,
    needs=needs.HISTORY_OR_LOG,
)
