"""What the peak of a run without an OOM is made of."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracekit import advice
from tracekit import categories as cat
from tracekit.device import Device
from tracekit.memory import Moment
from tracekit.oom import cause as k
from tracekit.rules.findings.finding import Check, Claim
from tracekit.steps import SETUP
from tracekit.units import format_bytes, plural

_EXPLANATION = """\
The instant of most allocated bytes, where in the step it falls, and the largest kind of memory at
that instant, grouped as for an out-of-memory error. Nothing is wrong: the advice is what to try
first if you need room. After a change the peak may move to another part of the step."""

_NOUNS = {
    k.ACTIVATIONS: "activations and their gradients",
    k.MODEL_STATE: "weights, gradients and optimizer state",
    k.COMM_BUFFERS: "communication buffers",
    k.GATHERED_PARAMETERS: "gathered weights and their receive buffers",
    k.UNDETERMINED: "blocks that are no known part of training",
}
_NAMED = {k.ACTIVATIONS: (cat.ACTIVATION, cat.ACTIVATION_GRADIENT, cat.INPUT), k.MODEL_STATE: cat.MODEL_STATE}
_MUCH_SCRATCH = 0.02


def _across(devices: Sequence[Device]) -> Iterator[tuple[Device, Claim]]:
    """Only for the fullest device: the others' figures are in the table of ranks."""
    device = next((device for device in devices if device.peak and device.peak.size), None)
    if device and device.peak and not device.oom:
        yield (
            device,
            _from_capture(device, device.peak, device.footprint.composition)
            if device.footprint
            else _without_categories(device, device.peak),
        )


def _without_categories(device: Device, peak: Moment) -> Claim:
    fix = "to see what it is made of, run the job under tracekit record"
    if device.nodes:
        fix = "start with the nodes that add the most; tracekit export --table operators gives them all"
    return Claim("info", f"Peak of {format_bytes(peak.size)} {peak.when}", (), (fix,))


def _from_capture(device: Device, peak: Moment, composition: k.Composition) -> Claim:
    group = max(composition.groups, key=composition.groups.__getitem__)
    # A few huge activations are a group of their own, and activations all the same.
    size = max(composition.groups[group], peak.of(*_NAMED.get(group, ())))
    noun = _NOUNS.get(group) or plural(len(composition.huge), "large tensor")
    verb = "is" if group == k.LARGE_ALLOCATION and len(composition.huge) == 1 else "are"
    opening = (
        f"{format_bytes(peak.size)} at the dump"
        if device.missing_history
        else f"Peak of {format_bytes(peak.size)} {peak.place()}"
    )
    evidence = f"{format_bytes(size)} of {format_bytes(peak.size)}" + f"; the peak is at {peak.site}" * bool(peak.site)
    fixes = [] if device.name == "cpu" else advice.for_group(group, device.settings, peak, device.bucket_and_model)
    if peak.phase == SETUP and device.settings.zero_stage in (1, 2) and peak.of(cat.PARAMETER) > 0.9 * peak.size:
        fixes = ["ZeRO-1/2 holds the weights twice while it flattens them; only ZeRO-3 with zero.Init avoids that"]
    elif group == k.UNDETERMINED and peak.of(cat.WORKSPACE) > size / 2:
        noun, fixes = "library workspaces", []
    elif group == k.UNDETERMINED:
        fixes = ["to name all of it, record from before the model is built: torch.cuda.memory._record_memory_history()"]
    if group in _NAMED and size - peak.of(*_NAMED[group]) > _MUCH_SCRATCH * peak.size < peak.of(cat.TEMPORARY):
        noun += ", with their scratch,"
    return Claim(
        "info",
        f"{opening.strip()}: {noun} {verb} {size / max(composition.total, 1):.0%} of it",
        (evidence,),
        tuple(fixes),
    )


CHECK = Check("peak-memory", "What the peak is made of", _EXPLANATION, across_devices=_across)
