"""The answer to one question about a run: its fullest GPU before and after a change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.run import Run
from tracekit.units import parse_bytes
from tracekit.whatif.config_file import IN_CONFIG, changed_config
from tracekit.whatif.estimate import Estimate, Remedy
from tracekit.whatif.keys import Times, Value, parse_changes
from tracekit.whatif.predictor import Predictor
from tracekit.whatif.remedies import find_remedies, largest_micro_batch
from tracekit.whatif.setup import Setup

_SMALLEST_GPU = 1 << 30


@dataclass(frozen=True, eq=False)
class Outlook:
    device: Device
    now: Setup
    before: Estimate
    after: Estimate
    largest_micro_batch: int | None
    remedies: tuple[Remedy, ...]  # only when no change was asked for
    notes: list[str]

    def config(self, name: str) -> tuple[dict[str, Any], list[str]]:
        """With the change asked for, or else with the best fix that a config can hold."""
        config = self.device.settings.config
        if not config or not config.document:
            raise TracekitError(
                name, "there is no DeepSpeed config to change", "Give the job's config beside the capture"
            )
        if self.after.changes:
            return changed_config(config, self.now, self.after)
        for remedy in self.remedies:
            if remedy.estimate.fits is not False and IN_CONFIG - {"world_size"} >= set(remedy.estimate.changes):
                document, notes = changed_config(config, self.now, remedy.estimate)
                return document, [f"The config has this change: {remedy.how}.", *notes]
        raise TracekitError(name, "no change was chosen, and no fix lies in the config alone", "Choose one with --set")


def capacity_of(given: int | str | None) -> int | None:
    try:
        size = None if given is None else parse_bytes(str(given))
    except ValueError as error:
        raise TracekitError("capacity", str(error), "Give the GPU's memory, such as 80GiB") from None
    if size is not None and not _SMALLEST_GPU <= size < 1 << 50:
        raise TracekitError("capacity", f"no GPU has {size:,} bytes", "Give it with its unit, such as 80GiB")
    return size


def look_ahead(run: Run, settings: Mapping[str, Value], capacity: int | None) -> Outlook:
    changes = parse_changes(settings)
    device = next((device for device in run.devices if device.footprint), run.devices[0])
    detail = run.detail_of(device)
    if detail is None or detail.memory is None:
        remedy = "Give a memory snapshot, or a trace made with profile_memory=True"
        raise TracekitError(run.name, "there is no history of allocations to predict from", remedy)
    predictor = Predictor(device, detail.memory.built_in, capacity)
    before, after = predictor.unchanged, predictor.predict(changes)
    others = {key: value for key, value in changes.items() if key != "micro_batch"}
    notes = [*predictor.notes, *after.notes, *predictor.allocator_notes()]
    notes += [
        f"{key} has that value already." for key in changes if after.changes and _same(key, predictor.now, after.setup)
    ]
    notes += [
        f"The present {key}, {getattr(predictor.now, key)}, is inferred from the sizes of blocks."
        + f" If it is wrong, give a multiple: {key}=2x." * (key != "world_size")
        for key, value in changes.items()
        if key in predictor.now.inferred and not isinstance(value, Times)
    ]
    if (lead := run.devices[0]) is not device and lead.failed:
        notes.append(
            f"The failure was on {lead.label()}, which has no capture. This is {device.label()}, which ran on."
        )
    elif sum(one.is_gpu for one in run.devices) > 1:
        notes.append(f"The prediction is for the fullest device, {device.label()}.")
    if after.room is None:
        notes.append("The GPU's size is not in the input. Give its capacity to learn whether the job fits.")
    remedies = find_remedies(predictor, device).ranked if not changes and after.fits is False else ()
    return Outlook(device, predictor.now, before, after, largest_micro_batch(predictor, others), remedies, notes)


def _same(key: str, now: Setup, after: Setup) -> bool:
    factor = {"micro_batch": after.batch_factor, "sequence_length": after.length_factor}.get(key, 1)
    return factor == 1 and getattr(now, key) == getattr(after, key) and (key != "world_size" or now.world_size_known)
