"""What the peak of a run without an OOM is made of."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracekit.device import Device
from tracekit.findings import needs, wording
from tracekit.findings.finding import Check, Claim
from tracekit.fix_catalogue import for_culprits, for_evidence, for_room
from tracekit.fix_catalogue.fix import Fix
from tracekit.fixes import candidates
from tracekit.measured_device import ROOMY_SHARE
from tracekit.memory.composition import Composition
from tracekit.memory.labelled import Moment
from tracekit.prose import listed, plural
from tracekit.units import format_bytes
from tracekit.vocabulary import categories, causes, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING
from tracekit.whatif.estimate import VERDICTS

_EXPLANATION = f"""\
The instant of most allocated bytes, where in the step it falls, and the largest kind of memory at that
instant, grouped as for an out-of-memory error. Nothing is wrong: the advice is what to try first if you
need room. A job that is known to use under {ROOMY_SHARE:.0%} of what its GPU, its memory cap and other processes
leave it gets none. After a change the peak may move to another part of the step."""

_NOUNS = {
    causes.ACTIVATIONS: "activations and their gradients",
    causes.MODEL_STATE: "weights, gradients and optimizer state",
    causes.KV_CACHE: "generation's keys and values",
    causes.COMM_BUFFERS: "communication buffers",
    causes.GATHERED_PARAMETERS: "gathered weights and their receive buffers",
}
# What no group accounts for is named after the largest of these.
_NOUNS_OF_THE_REST = {
    categories.UNKNOWN: "tensors that tracekit cannot name",
    categories.BEFORE_CAPTURE: "tensors older than the capture",
    categories.USER: "tensors that your own code keeps",
    categories.WORKSPACE: "library workspaces",
}
_NOUNS_WITHOUT_TRAINING = {causes.ACTIVATIONS: "activations", causes.MODEL_STATE: "weights"}
_CATEGORIES_OF_GROUP = {
    causes.ACTIVATIONS: (categories.ACTIVATION, categories.ACTIVATION_GRADIENT, categories.INPUT),
    causes.MODEL_STATE: categories.MODEL_STATE,
}
# Both shares of the peak are chosen. Scratch is mentioned from the first, and from the second there are only weights.
_MUCH_SCRATCH = 0.02
_ONLY_WEIGHTS = 0.9


def _across_devices(devices: Sequence[Device]) -> Iterator[tuple[Device, Claim]]:
    """Speaks only of the fullest device. The others' figures are in the table of ranks."""
    device = next((device for device in devices if device.peak and device.peak.size), None)
    if not (device and device.peak) or device.oom:
        return
    if device.footprint:
        yield device, _from_capture(device, device.peak, device.footprint.composition)
    else:
        yield device, _without_categories(device, device.peak)


def _without_categories(device: Device, peak: Moment) -> Claim:
    if device.has_only_setup_readings:
        title = f"The log does not show training's peak: it is at least the {format_bytes(peak.size)} of set-up"
        fixes = for_evidence.RECORD_THE_PEAK(), for_evidence.READ_IN_THE_LOOP()
        return Claim(
            "info", title, (f"every reading is from before the first step, and the highest is {peak.when}",), fixes
        )
    title = f"Peak of {format_bytes(peak.size)} {peak.when}"
    if not device.nodes:
        return Claim("info", title, (), (for_evidence.RECORD_THE_PEAK(),))
    category, size = max(peak.by_category.items(), key=lambda part: part[1])
    evidence = f"the graph's {plural(len(device.nodes), 'node')} start from {format_bytes(device.nodes[0].start)}"
    title += f", {size / peak.size:.0%} of it {categories.in_words(category)}"
    return Claim("info", title, (evidence,), (for_evidence.LOOK_AT_NODES(),))


def _from_capture(device: Device, peak: Moment, composition: Composition) -> Claim:
    group = max(composition.groups, key=composition.groups.__getitem__)
    # A few huge activations are a group of their own, and activations all the same.
    size = max(composition.groups[group], peak.of(*_CATEGORIES_OF_GROUP.get(group, ())))
    opening = f"{'Simulated peak' if device.facts.simulation else 'Peak'} of {format_bytes(peak.size)} {peak.place()}"
    if device.lacks_history:
        opening = f"{format_bytes(peak.size)} was allocated when the snapshot was taken"
    title = (
        f"{opening.strip()}: {_subject(group, size, peak, composition)} {size / max(composition.total, 1):.0%} of it"
    )
    evidence = [f"the peak is reached at {wording.site(peak.site)}"] if peak.site else []
    fixes = [] if device.name == "cpu" else _fixes(group, device, peak, composition)
    planned = device.ranked_fixes.need if device.ranked_fixes else None
    if planned:  # If it does not fit, `plan-does-not-fit` has the fixes.
        evidence.append(f"it {VERDICTS[planned.fits]} in the {planned.room} that PyTorch can have")
        fixes = []
    elif device.has_room:
        evidence.append(f"{_limits(device)}, so there is room")
        fixes = fixes if group == causes.UNDETERMINED else []
    elif device.capacity and (device.facts.memory_cap or device.held_by_others):
        evidence.append(_limits(device))
    if fixes and group != causes.UNDETERMINED:
        evidence.append("nothing failed, and the changes below are for when you need more room")
    return Claim("info", title, evidence, fixes)


def _subject(group: str, size: int, peak: Moment, composition: Composition) -> str:
    """Names the largest group of the peak, with the verb that follows it."""
    if group == causes.UNDETERMINED:
        return f"{_NOUNS_OF_THE_REST[max(_NOUNS_OF_THE_REST, key=peak.of)]} are"
    if group == causes.LARGE_ALLOCATION:
        if composition.huge_are_logits:
            return "the logits and the loss's copies of them are"
        count, largest = len(composition.huge), format_bytes(max(composition.huge))
        return f"one tensor of {largest} is" if count == 1 else f"{count} tensors of up to {largest} are"
    noun = _NOUNS[group]
    if not peak.of(categories.GRADIENT, categories.OPTIMIZER_STATE) and peak.activity in OUTSIDE_TRAINING:
        noun = _NOUNS_WITHOUT_TRAINING.get(group, noun)
    scratch = min(size - peak.of(*_CATEGORIES_OF_GROUP.get(group, ())), peak.of(categories.TEMPORARY))
    if group in _CATEGORIES_OF_GROUP and scratch > _MUCH_SCRATCH * peak.size:
        return f"{noun}, with their temporaries, are"
    return f"{noun} are"


def _fixes(group: str, device: Device, peak: Moment, composition: Composition) -> list[Fix]:
    is_only_weights = peak.of(categories.PARAMETER) > _ONLY_WEIGHTS * peak.size
    if peak.phase == phases.SETUP and device.facts.zero_stage in (1, 2) and is_only_weights:
        return [for_room.AVOID_FLATTENING()]
    if group == causes.UNDETERMINED:
        is_workspace = peak.of(categories.WORKSPACE) > composition.groups[group] / 2
        return [] if is_workspace else [for_evidence.RECORD_FROM_THE_START()]
    fixes = candidates.for_group(group, device, peak)
    if composition.huge_are_logits:
        return [for_culprits.CHUNK_LOSS() if fix.kind == for_room.CHUNK_LOSS_IF_LOGITS else fix for fix in fixes]
    return fixes


def _limits(device: Device) -> str:
    limits = [f"the GPU has {format_bytes(device.capacity or 0)}"]
    if device.held_by_others:
        limits.append(f"other processes hold {format_bytes(device.held_by_others)}")
    if device.facts.memory_cap:
        limits.append(f"the job's memory cap is {format_bytes(device.facts.memory_cap)}")
    return listed(limits)


CHECK = Check("peak-memory", "What the peak is made of", _EXPLANATION, across_devices=_across_devices, needs=needs.PEAK)
