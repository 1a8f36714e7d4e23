"""What differs in how two runs were set up, and whether they can be compared at all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import NamedTuple

from tracekit import ds_config as ds
from tracekit.device import Device
from tracekit.expected import BY_SHARDS
from tracekit.settings import FSDP
from tracekit.units import plural

UNNAMED = "the change"

_SAME_OPERATORS = 0.25
_SAME_COUNT = 1.02
# Sizes read from gradients count a tied or recomputed weight more than once.
_SAME_SIZE = 1.12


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
    inferred = _differing(_inferred(a, both_configured), _inferred(b, both_configured), "capture")
    return [
        *changes,
        *(one for one in inferred if one.key != "world_size" or not (a.settings.world_size and b.settings.world_size)),
        *_differing(a.allocator_settings, b.allocator_settings, "allocator"),
        *_differing(_environment(a), _environment(b), "environment"),
    ]


def _differing(a: Mapping[str, ds.Value | None], b: Mapping[str, ds.Value | None], source: str) -> list[SettingChange]:
    """Only what both sides know."""
    known = sorted(key for key in a.keys() & b.keys() if None not in (a[key], b[key]))
    return [SettingChange(key, a[key], b[key], source) for key in known if a[key] != b[key]]


def _inferred(device: Device, configured: bool) -> dict[str, ds.Value | None]:
    settings, buckets = device.settings, device.buckets
    found: dict[str, ds.Value | None] = {"checkpointing": _checkpoints(device), "world_size": ranks_of(device)}
    if configured:
        return found
    # A trace without stacks or offload shows no sign of ZeRO-1/2, so its silence is no "none".
    has_stacks = device.footprint is not None and bool(device.footprint.model_files)
    only_guessed = settings.zero_stage == 3 and device.footprint and device.footprint.rounded_sizes
    return found | {
        "framework": settings.framework or ("none" if has_stacks else None),
        "zero_stage": "1 or 2" if settings.zero_stage in (1, 2) else settings.zero_stage,  # they look alike
        "offload_optimizer": offloads_optimizer(device),
        "offload_param": _offloads_parameters(device),
        "reduce_bucket_size": buckets.elements if buckets and buckets.measured and not only_guessed else None,
    }


def _checkpoints(device: Device) -> bool | None:
    """A log does not say, nor does a history without stacks."""
    recorded = device.footprint and not device.footprint.inferred and not device.missing_history
    return device.settings.checkpointing if recorded or (device.time and not device.time.from_log) else None


def _offloads_parameters(device: Device) -> bool | None:
    """Without a config, only a snapshot shows whether ZeRO-3's shards stay on the GPU."""
    settings, footprint = device.settings, device.footprint
    known = settings.config or settings.zero_stage != 3 or (footprint and not footprint.rounded_sizes)
    return settings.offload_param if known else None


def offloads_optimizer(device: Device) -> bool:
    return device.is_gpu and (device.settings.offload_optimizer or bool(device.time and device.time.host_optimizer))


def _environment(device: Device) -> dict[str, ds.Value | None]:
    job = device.job
    machine: dict[str, ds.Value | None] = {"gpu": device.gpu_model, "host_threads": job.threads}
    return {**job.versions, **machine, "deepspeed": job.deepspeed, "world_size": device.settings.world_size}


def what_changed(a: Device, b: Device) -> str:
    """A name for the change, as the subject of a sentence."""
    names = list(_large_changes(a, b))
    if not names:
        changes = [one for one in compare_settings(a, b) if one.source != "capture" and one.key != ds.GLOBAL_BATCH]
        names = [f"changing {key}" for key in dict.fromkeys(map(_short_key, changes))]
    return " and ".join(names) + " together" * (len(names) == 2) if 0 < len(names) <= 2 else UNNAMED


def _short_key(change: SettingChange) -> str:
    return "pin_memory" if change.key.endswith(".pin_memory") else change.key.removeprefix(ds.ZERO)


def _large_changes(a: Device, b: Device) -> Iterator[str]:
    def switched(name: str, is_on: Callable[[Device], bool | None]) -> list[str]:
        before, after = is_on(a), is_on(b)
        return [] if None in (before, after) or before == after else [name if after else f"turning {name} off"]

    offload = switched("offload", lambda one: offloads_optimizer(one) or one.settings.offload_param)
    offload = offload or switched("parameter offload", _offloads_parameters)
    stages = [one.settings.config.stage if one.settings.config else None for one in (a, b)]
    stage = [f"ZeRO-{stages[1]}"] * (None not in stages and stages[0] != stages[1])
    # Offload needs ZeRO, so a stage that came with it is no second change.
    yield from offload or switched("ZeRO-3", lambda one: one.settings.zero_stage == 3) or stage
    yield from switched("checkpointing", _checkpoints)
    ranks, releases = (ranks_of(a), ranks_of(b)), (a.job.deepspeed, b.job.deepspeed)
    if ranks[0] and ranks[1] and ranks[0] != ranks[1]:
        yield f"going from {ranks[0]} to {plural(ranks[1], 'rank')}"
    if all(releases) and releases[0] != releases[1]:
        yield f"DeepSpeed {releases[1]}"
    batches = [one.settings.config.micro_batch if one.settings.config else None for one in (a, b)]
    if all(batches) and batches[0] != batches[1]:
        yield f"a micro-batch of {batches[1]}"
    passes = [one.settings.config.accumulation if one.settings.config else None for one in (a, b)]
    if passes[0] and passes[1] and passes[0] != passes[1]:
        yield f"an accumulation of {passes[1]}"


def ranks_of(device: Device) -> int | None:
    """As given, or as the shards imply."""
    found = device.expectation
    implied = found.plan.world_size if found and BY_SHARDS in found.assumptions else None
    return device.settings.world_size or implied


def other_gpu(a: Device, b: Device) -> str | None:
    return f"{a.gpu_model} and {b.gpu_model}" if a.gpu_model and b.gpu_model and a.gpu_model != b.gpu_model else None


def other_model(a: Device, b: Device) -> str | None:
    """The evidence, if the runs trained different models."""
    return next(_model_differences(a, b), None)


def _model_differences(a: Device, b: Device) -> Iterator[str]:
    files = [one.footprint.model_files if one.footprint else frozenset() for one in (a, b)]
    if all(files) and files[0].isdisjoint(files[1]):
        yield f"forward runs in {min(files[0])} in one, and in {min(files[1])} in the other"
    first, second = _possible_sizes(a), _possible_sizes(b)
    if first and second:
        x, y = min(product(first, second), key=lambda pair: max(pair) / min(pair))
        if max(x, y) / min(x, y) > (_SAME_COUNT if a.job.parameters and b.job.parameters else _SAME_SIZE):
            exact = len(first) == len(second) == 1
            yield (
                f"they train {x / 1e6:,.1f}M and {y / 1e6:,.1f}M parameters"
                if exact
                else "their gradients differ in size"
            )
    elif a.time and b.time and FSDP not in (a.settings.framework, b.settings.framework):
        counts = a.time.gradients, b.time.gradients
        if min(counts) and max(counts) / min(counts) > _SAME_SIZE and not (a.failed or b.failed):
            yield f"they train {counts[0]:,} and {counts[1]:,} weight tensors"
    if a.time and b.time and min(len(a.time.operator_names), len(b.time.operator_names)) >= 8:
        shared = a.time.operator_names & b.time.operator_names
        if len(shared) < _SAME_OPERATORS * min(len(a.time.operator_names), len(b.time.operator_names)):
            yield "they run hardly any of the same operators"


def _possible_sizes(device: Device) -> list[float]:
    """Of the model, in trained parameters. Gradients' bytes leave two answers unless their width is known."""
    footprint = device.footprint
    if device.job.parameters:
        return [device.job.parameters]
    # FSDP's gradients are flat buffers, and a trace without shapes can take other tensors for gradients.
    if not footprint or footprint.inferred or device.settings.framework == FSDP:
        return []
    if footprint.rounded_sizes:  # a failure may have cut its only backward pass short
        return [footprint.weights.trained_elements] if footprint.weights.trained_elements and not device.oom else []
    widths = [device.settings.weight_bytes] if device.settings.weight_bytes else [2, 4]
    return [footprint.weights.trained_bytes / width for width in widths if footprint.weights.trained_bytes]
