"""What the peak of a run without an OOM is made of."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracekit.device import Device
from tracekit.findings import needs
from tracekit.findings.finding import Check, Claim
from tracekit.fix_catalogue import for_evidence, for_room
from tracekit.fixes import candidates
from tracekit.memory.composition import Composition
from tracekit.memory.labelled import Moment
from tracekit.prose import listed, plural
from tracekit.units import format_bytes
from tracekit.vocabulary import categories, causes, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING
from tracekit.whatif.estimate import VERDICTS

_EXPLANATION = """\
The instant of most allocated bytes, where in the step it falls, and the largest kind of memory at
that instant, grouped as for an out-of-memory error. Nothing is wrong: the advice is what to try
first if you need room. A job that is known to use under 85% of what its GPU, its memory cap and other
processes leave it gets none. After a change the peak may move to another part of the step."""

_NOUNS = {
    causes.ACTIVATIONS: "activations and their gradients",
    causes.MODEL_STATE: "weights, gradients and optimizer state",
    causes.KV_CACHE: "generation's keys and values",
    causes.COMM_BUFFERS: "communication buffers",
    causes.GATHERED_PARAMETERS: "gathered weights and their receive buffers",
    causes.UNDETERMINED: "blocks that are no known part of training",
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
        return Claim("info", title, (f"the highest reading came {peak.when}",), fixes)
    title = f"Peak of {format_bytes(peak.size)} {peak.when}"
    if not device.nodes:
        return Claim("info", title, (), (for_evidence.RECORD_THE_PEAK(),))
    category, size = max(peak.by_category.items(), key=lambda part: part[1])
    evidence = f"the graph's {plural(len(device.nodes), 'node')} start from {format_bytes(device.nodes[0].start)}"
    title += f": {category} is {size / peak.size:.0%} of it"
    return Claim("info", title, (evidence,), (for_evidence.LOOK_AT_NODES(),))


def _from_capture(device: Device, peak: Moment, composition: Composition) -> Claim:
    group = max(composition.groups, key=composition.groups.__getitem__)
    # A few huge activations are a group of their own, and activations all the same.
    size = max(composition.groups[group], peak.of(*_CATEGORIES_OF_GROUP.get(group, ())))
    noun = _NOUNS.get(group) or plural(len(composition.huge), "large tensor")
    if not peak.of(categories.GRADIENT, categories.OPTIMIZER_STATE) and peak.activity in OUTSIDE_TRAINING:
        noun = _NOUNS_WITHOUT_TRAINING.get(group, noun)
    verb = "is" if group == causes.LARGE_ALLOCATION and len(composition.huge) == 1 else "are"
    opening = (
        f"{format_bytes(peak.size)} at the dump"
        if device.lacks_history
        else f"Peak of {format_bytes(peak.size)} {peak.place()}"
    )
    if device.facts.simulation:
        opening = f"Simulated peak of {format_bytes(peak.size)} {peak.place()}"
    evidence = f"{format_bytes(size)} of {format_bytes(peak.size)}"
    if peak.site:
        evidence += f"; the peak is at {peak.site}"
    fixes = [] if device.name == "cpu" else candidates.for_group(group, device, peak)
    if (
        peak.phase == phases.SETUP
        and device.facts.zero_stage in (1, 2)
        and peak.of(categories.PARAMETER) > _ONLY_WEIGHTS * peak.size
    ):
        fixes = [for_room.AVOID_FLATTENING()]
    elif group == causes.UNDETERMINED and peak.of(categories.WORKSPACE) > size / 2:
        noun, fixes = "library workspaces", []
    elif group == causes.UNDETERMINED:
        fixes = [for_evidence.RECORD_FROM_THE_START()]
    planned = device.ranked_fixes.need if device.ranked_fixes else None
    if planned:  # If it does not fit, `plan-does-not-fit` has the fixes.
        evidence, fixes = f"{evidence}; it {VERDICTS[planned.fits]} in the {planned.room} that PyTorch can have", []
    elif device.has_room:
        evidence += f"; {_limits(device)}, so there is room"
        fixes = fixes if group == causes.UNDETERMINED else []
    elif device.capacity and (device.facts.memory_cap or device.held_by_others):
        evidence += f"; {_limits(device)}"
    if group in _CATEGORIES_OF_GROUP:
        scratch = min(size - peak.of(*_CATEGORIES_OF_GROUP[group]), peak.of(categories.TEMPORARY))
        if scratch > _MUCH_SCRATCH * peak.size:
            noun += ", with their scratch,"
    return Claim(
        "info",
        f"{opening.strip()}: {noun} {verb} {size / max(composition.total, 1):.0%} of it",
        (evidence,),
        fixes,
    )


def _limits(device: Device) -> str:
    limits = [f"the GPU has {format_bytes(device.capacity or 0)}"]
    if device.held_by_others:
        limits.append(f"other processes hold {format_bytes(device.held_by_others)}")
    if device.facts.memory_cap:
        limits.append(f"the job's memory cap is {format_bytes(device.facts.memory_cap)}")
    return listed(limits)


CHECK = Check("peak-memory", "What the peak is made of", _EXPLANATION, across_devices=_across_devices, needs=needs.PEAK)
