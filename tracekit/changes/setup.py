"""What differs in how two runs were set up, and whether they can be compared at all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tracekit import ds_config as ds
from tracekit.device import Device
from tracekit.settings import DEEPSPEED, Settings

_SAME_OPERATORS = 0.25


class SettingChange(NamedTuple):
    key: str
    before: ds.Value | None  # None where it is not set
    after: ds.Value | None
    source: str  # "config", "allocator", "environment", or "capture" for what was inferred from it


def compare_settings(a: Device, b: Device) -> list[SettingChange]:
    changes = []
    if a.settings.config and b.settings.config:
        before, after = a.settings.config.effective(), b.settings.config.effective()
        changes += [
            SettingChange(key, before.get(key), after.get(key), "config")
            for key in sorted(before.keys() | after.keys())
            if before.get(key) != after.get(key)
        ]
    both_configured = bool(a.settings.config and b.settings.config)
    return [
        *changes,
        *_differing(_inferred(a, both_configured), _inferred(b, both_configured), "capture"),
        *_differing(a.allocator_settings, b.allocator_settings, "allocator"),
        *_differing(_environment(a), _environment(b), "environment"),
    ]


def _differing(a: Mapping[str, ds.Value | None], b: Mapping[str, ds.Value | None], source: str) -> list[SettingChange]:
    """Only what both sides know."""
    known = sorted(key for key in a.keys() & b.keys() if None not in (a[key], b[key]))
    return [SettingChange(key, a[key], b[key], source) for key in known if a[key] != b[key]]


def _inferred(device: Device, configured: bool) -> dict[str, ds.Value | None]:
    settings, buckets = device.settings, device.buckets
    found: dict[str, ds.Value | None] = {"world_size": settings.world_size}
    if device.footprint or device.time:
        found["checkpointing"] = settings.checkpointing
    if configured:
        return found
    # A trace without stacks or offload shows no sign of ZeRO-1/2, so its silence is no "none".
    has_stacks = device.footprint is not None and bool(device.footprint.model_files)
    return found | {
        "framework": settings.framework or ("none" if has_stacks else None),
        "zero_stage": settings.zero_stage,
        "offload_optimizer": offloads_optimizer(device),
        "offload_param": settings.offload_param if has_stacks or settings.config else None,
        "reduce_bucket_size": buckets.elements if buckets and buckets.measured else None,
    }


def offloads_optimizer(device: Device) -> bool:
    return device.is_gpu and (device.settings.offload_optimizer or bool(device.time and device.time.host_optimizer))


def _environment(device: Device) -> dict[str, ds.Value | None]:
    job = device.job
    return {**job.versions, "deepspeed": job.deepspeed, "gpu": device.gpu_model, "host_threads": job.threads}


def what_changed(a: Device, b: Device) -> str:
    """A name for the change, as the subject of a sentence."""
    switches = {
        "offload": [offloads_optimizer(one) or one.settings.offload_param for one in (a, b)],
        "parameter offload": [one.settings.offload_param for one in (a, b)],
        "checkpointing": [one.settings.checkpointing for one in (a, b)],
    }
    for name, (before, after) in switches.items():
        if before != after:
            return name if after else f"turning {name} off"
    return _stage_name(b.settings) if _stage_name(a.settings) != _stage_name(b.settings) else "the change"


def _stage_name(settings: Settings) -> str:
    return "ZeRO-3" if settings.framework == DEEPSPEED and settings.zero_stage == 3 else "the change"


def other_gpu(a: Device, b: Device) -> str | None:
    return f"{a.gpu_model} and {b.gpu_model}" if a.gpu_model and b.gpu_model and a.gpu_model != b.gpu_model else None


def other_model(a: Device, b: Device) -> str | None:
    """The evidence, if the runs trained different models."""
    return next(_model_differences(a, b), None)


def _model_differences(a: Device, b: Device) -> Iterator[str]:
    counts = [one.job.parameters for one in (a, b)]
    first, second = a.footprint, b.footprint
    if first and second and not (first.inferred or second.inferred):
        counts = [first.weights.trained_elements, second.weights.trained_elements] if None in counts else counts
        if first.model_files and second.model_files and first.model_files.isdisjoint(second.model_files):
            yield f"forward runs in {min(first.model_files)} in one, and in {min(second.model_files)} in the other"
        # The same weights in 16 and in 32 bits differ by two.
        sizes = sorted((first.weights.trained_bytes, second.weights.trained_bytes))
        if sizes[0] and not all(counts) and all(abs(sizes[1] / sizes[0] / ratio - 1) > 0.15 for ratio in (1, 2)):
            yield f"one trains {sizes[1] / sizes[0]:.1f} times the weights of the other"
    if counts[0] and counts[1] and abs(counts[0] - counts[1]) > 0.02 * max(counts[0], counts[1]):
        yield f"they train {counts[0]:,} and {counts[1]:,} parameters"
    if a.time and b.time and min(len(a.time.operator_names), len(b.time.operator_names)) >= 8:
        shared = a.time.operator_names & b.time.operator_names
        if len(shared) < _SAME_OPERATORS * min(len(a.time.operator_names), len(b.time.operator_names)):
            yield "they run hardly any of the same operators"
