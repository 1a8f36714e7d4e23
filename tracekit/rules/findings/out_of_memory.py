"""A request that the allocator could not serve."""

from __future__ import annotations

from tracekit import advice
from tracekit import categories as cat
from tracekit.changes import Change
from tracekit.device import Device
from tracekit.logged import ABSURD_REQUEST, OUTSIDE_ALLOCATOR
from tracekit.oom import Verdict
from tracekit.oom import cause as k
from tracekit.rules.findings.finding import Check, Claim
from tracekit.units import format_bytes, plural

_EXPLANATION = """\
The allocator could not serve a request. The verdict comes from the memory that was alive at that
request, not from the peak and not from the dump, which may come after the stack has unwound.
The first cause that fits is given:

  other_process        Other processes hold a tenth of the device or more, and more than was missing.
                       Only torch's message shows them, so give the log beside the capture.
  leak                 Earlier passes left behind 15% or more of the memory, and it was still growing.
  fragmentation        Idle cache is 10% of the reserved bytes, and would have covered the request with
                       5% of them to spare. If an earlier step got through with as much allocated,
                       2% and no margin are enough. Less would not save the job.

Otherwise the largest of these, with bytes that are cheaper to give up counted more heavily:

  comm_buffers         Reduction buckets and staging buffers (x 2.5).
  gathered_parameters  Full weights that ZeRO-3 or FSDP keeps (x 2).
  large_allocation     Up to six tensors that tower over the rest, such as logits (x 2).
  activations          One step's activations and their gradients (x 2).
  model_state          Weights, masters, gradients and optimizer state. Always the cause when they
                       alone, with what the first step has yet to allocate, cannot fit.
  undetermined         The input does not say. The finding names what to record next time.

Where the capture supports it, the step is completed as by `tracekit whatif`, and the fixes are those
that fit, cheapest first, each with what it saves.

An error that the program caught and trained on from is a warning."""

_RECORD_MORE = (
    "record from the start with torch.cuda.memory._record_memory_history(), and call _dump_snapshot() "
    "when the error is raised"
)
_OUTSIZED = 1.25
_LIFT_CAP = "raise or remove the memory cap (set_per_process_memory_fraction)"
_WITHOUT_FIGURES = {
    ABSURD_REQUEST: (
        "a request for more than 1 EB, which is a corrupt size and not a full GPU",
        "check that all ranks call the same collectives in the same order: one has read another's data as a size",
    ),
    OUTSIDE_ALLOCATOR: (
        "CUDA, cuBLAS or NCCL found no room outside PyTorch's allocator",
        (
            "look in nvidia-smi for other users of the GPU, "
            "and lower the peak; with offload, pinning host memory fails so too"
        ),
    ),
}


def _check(device: Device) -> Claim | None:
    verdict = device.oom
    if verdict is None:
        return None
    opening = " ".join(filter(None, ["Out of memory", verdict.moment.place(), "(caught)" * verdict.survived]))
    return Claim(
        severity="warning" if verdict.survived else "error",
        title=f"{opening}: {_reason(device, verdict)}",
        evidence=(*_evidence(verdict), *_need(device, verdict)),
        fixes=tuple(_ranked_fixes(device, verdict) or _fixes(device, verdict)),
        wont_help=tuple(_wont_help(device, verdict)) if device.is_gpu else (),
    )


def _reason(device: Device, verdict: Verdict) -> str:
    account, composition, noun = verdict.account, verdict.composition, device.noun()
    if verdict.message and verdict.message.form:
        return _WITHOUT_FIGURES[verdict.message.form][0]
    if not device.is_gpu and verdict.cause == k.UNDETERMINED:
        return "the host's memory is full"
    if verdict.cause == k.LARGE_ALLOCATION:
        huge = composition.huge if composition else (account.request,)
        return f"{plural(len(huge), 'huge tensor')} need{'s' * (len(huge) == 1)} {format_bytes(sum(huge))}"
    if verdict.cause == k.UNDETERMINED and k.is_unreached(account):
        return f"PyTorch got only {format_bytes(account.reserved)} of {format_bytes(account.capacity or 0)}"
    return {
        k.ACTIVATIONS: f"activations fill {noun}",
        k.MODEL_STATE: f"weights, gradients and optimizer state fill {noun}",
        k.FRAGMENTATION: f"{format_bytes(account.usable_cache)} is cached in pieces that cannot serve the request",
        k.LEAK: "memory is kept from pass to pass, and grows",
        k.COMM_BUFFERS: f"communication buffers fill {noun}",
        k.GATHERED_PARAMETERS: f"gathered weights fill {noun}",
        k.OTHER_PROCESS: f"other processes hold {format_bytes(account.other_processes or 0)} of {noun}",
        k.UNDETERMINED: "the input does not show why",
    }[verdict.cause]


def _evidence(verdict: Verdict) -> list[str]:
    account, composition = verdict.account, verdict.composition
    wanted = f"wanted {format_bytes(account.request)}" if account.request else "the message gives no sizes"
    if account.cap is not None:
        wanted += f", {format_bytes(account.headroom or 0)} left under a memory cap of {format_bytes(account.cap)}"
    elif account.capped:
        wanted += f", refused with {format_bytes(account.free or 0)} free, as under a memory cap"
    elif account.free is not None:
        wanted += f", {format_bytes(account.free)} free"
    lines = [f"{wanted}, at {verdict.moment.site}" if verdict.moment.site else wanted]
    if verdict.cause == k.LEAK and verdict.growth:
        growth = verdict.growth
        lines.append(
            f"{plural(growth.passes, 'earlier pass')} left {format_bytes(growth.kept)} behind, "
            f"{format_bytes(growth.per_pass)} each"
        )
    if verdict.cause == k.LARGE_ALLOCATION and composition and len(composition.huge) > 1:
        lines.append(f"held or wanted: {', '.join(map(format_bytes, composition.huge))}")
    if verdict.failures > 1:
        lines.append(f"this is the last of {verdict.failures:,} failed requests")
    return lines


def _need(device: Device, verdict: Verdict) -> list[str]:
    remedies, to_come = device.remedies, verdict.composition.state_to_come if verdict.composition else 0
    if not remedies and verdict.cause == k.MODEL_STATE and to_come:
        return [f"an estimated {format_bytes(to_come)} more of model state, at the least, is due in the first step"]
    if not remedies or verdict.cause == k.LEAK:
        return []
    line = f"the whole step needs an estimated {format_bytes(remedies.need.peak)} ({remedies.need.range()})"
    if remedies.largest_micro_batch and remedies.largest_micro_batch < (remedies.need.setup.micro_batch or 0):
        line += f"; a micro-batch of up to {remedies.largest_micro_batch} fits"
    return [line, *[f"this batch is {remedies.scale:.1f}x the size of the one before"] * (remedies.scale > _OUTSIZED)]


def _ranked_fixes(device: Device, verdict: Verdict) -> list[str]:
    """Those with figures, and then those that no prediction covers."""
    if not device.remedies or not device.remedies.ranked or verdict.cause == k.UNDETERMINED:
        return []
    fixes = [str(remedy) for remedy in device.remedies.ranked]
    if verdict.cause == k.FRAGMENTATION and "expandable_segments" not in device.remedies.ranked[0].estimate.changes:
        fixes = [advice.for_fragmentation(device.settings)[0], *(fix for fix in fixes if "expandable" not in fix)]
    if verdict.cause == k.LARGE_ALLOCATION:
        fixes.append(advice.for_large_tensors(device.settings, verdict.moment)[-1])
    if device.remedies.scale > _OUTSIZED and verdict.cause != k.FRAGMENTATION:
        fixes.append("if only a few batches are this large, truncate the sequences or batch by tokens")
    return fixes + [_LIFT_CAP] * verdict.account.capped


def _fixes(device: Device, verdict: Verdict) -> list[str]:
    account, settings, moment = verdict.account, device.settings, verdict.moment
    if verdict.message and verdict.message.form:
        return [_WITHOUT_FIGURES[verdict.message.form][1]]
    if not device.is_gpu and verdict.cause != k.LARGE_ALLOCATION:
        return advice.for_host(settings)
    if verdict.cause == k.OTHER_PROCESS:
        pids = ", ".join(map(str, account.other_pids))
        who = f"process {pids}" if pids else "the other processes (see nvidia-smi on the host)"
        fixes = [
            f"stop {who}, or choose a free GPU with CUDA_VISIBLE_DEVICES",
            "if they are this job's own ranks, call torch.cuda.set_device(local_rank) before any CUDA work",
        ]
        return fixes[::-1] if account.among_equals else fixes
    if verdict.cause == k.LEAK and verdict.growth:
        return advice.for_growth(verdict.growth)
    if verdict.cause == k.FRAGMENTATION:
        return advice.for_fragmentation(settings, bool(verdict.message and verdict.message.old_wording))
    if verdict.cause == k.UNDETERMINED and k.is_unreached(account):
        log = (
            []
            if verdict.message
            else ["give the job's log too: torch's message names a memory cap and other processes"]
        )
        group = verdict.composition.heaviest() if verdict.composition else k.UNDETERMINED
        smaller = advice.for_group(group, settings, moment, device.bucket_and_model)[:1]
        return [*log, "look in nvidia-smi for what holds the rest", *(f"to need less, {fix}" for fix in smaller)]
    fixes = advice.for_group(verdict.cause, settings, moment, device.bucket_and_model) or [_RECORD_MORE]
    if verdict.cause == k.UNDETERMINED and moment.holders and moment.holders[0].size > moment.size / 4:
        fixes.insert(0, f"look at what is kept from {moment.holders[0].site}")
    if account.capped:
        fixes.append(_LIFT_CAP)
    return fixes


def _wont_help(device: Device, verdict: Verdict) -> list[str]:
    """Popular remedies, where the most they could free is less than what is missing."""
    account, moment, settings, cause = verdict.account, verdict.moment, device.settings, verdict.cause
    needed = k.shortfall_of(account, moment, verdict.composition)
    if device.remedies and device.remedies.need.room and cause != k.OTHER_PROCESS:
        needed = max(needed, device.remedies.need.low - device.remedies.need.room)
    if cause == k.LEAK:
        return ["a smaller batch, offload or allocator settings (they only delay the failure)"]
    if cause == k.FRAGMENTATION:
        return ["empty_cache() at the failure (the allocator had already released all that it could)"]
    useless = []
    if account.cached is not None and account.usable_cache < needed and not settings.expandable_segments:
        useless.append(f"expandable_segments ({format_bytes(account.usable_cache)} cached)")
    if verdict.composition is None or cause in (k.UNDETERMINED, k.OTHER_PROCESS):
        return useless
    whole = device.remedies.need.by_category if device.remedies else {}
    state = max(moment.of(*cat.MODEL_STATE, cat.BEFORE_CAPTURE), sum(whole.get(name, 0) for name in cat.MODEL_STATE))
    if state < needed and cause != k.MODEL_STATE and not settings.offload_optimizer:
        useless.append(f"offload ({format_bytes(state)} at most)")
    activations = verdict.composition.groups[k.ACTIVATIONS]
    if activations < needed and cause == k.LARGE_ALLOCATION and not settings.checkpointing and not moment.layer:
        useless.append(f"checkpointing ({format_bytes(activations)} at most)")
    elif activations < needed and cause not in (k.ACTIVATIONS, k.LARGE_ALLOCATION):
        useless.append(f"a smaller batch or checkpointing ({format_bytes(activations)} of activations)")
    return useless


def _on_change(change: Change) -> Claim | None:
    return _check(change.b) if change.b.failed and not change.a.failed else None


CHECK = Check("out-of-memory", "The allocator could not serve a request", _EXPLANATION, _check, on_change=_on_change)
