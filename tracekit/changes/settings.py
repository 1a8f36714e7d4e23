"""What differs in how two runs were set up."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tracekit.device import Device
from tracekit.evidence.job import SETTINGS_AS_WRITTEN
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config_keys import ConfigValue
from tracekit.privacy import MASK
from tracekit.prose import plural


class SettingChange(NamedTuple):
    key: str
    before: ConfigValue | None  # None where it is not set
    after: ConfigValue | None
    source: str  # "config", "allocator", "environment", or "capture" for what was inferred from it


def compare_settings(a: Device, b: Device) -> list[SettingChange]:
    changes = []
    if a.facts.config and b.facts.config:
        before, after = a.facts.config.effective(), b.facts.config.effective()
        changes += [
            SettingChange(key, _shown(key, before.get(key)), _shown(key, after.get(key)), "config")
            for key in sorted(before.keys() | after.keys())
            if before.get(key) != after.get(key)
        ]
    both_configured = bool(a.facts.config and b.facts.config)
    inferred = _differing(_inferred(a, both_configured), _inferred(b, both_configured), "capture")
    if a.facts.certain.world_size and b.facts.certain.world_size:
        # The environment lists it.
        inferred = [change for change in inferred if change.key != "world_size"]
    return [
        *changes,
        *inferred,
        *(
            one
            for one in _differing(a.allocator_settings, b.allocator_settings, "allocator")
            if one.key != SETTINGS_AS_WRITTEN
        ),
        *_differing(_environment(a), _environment(b), "environment"),
    ]


def _shown(key: str, value: ConfigValue | None) -> ConfigValue | None:
    """Hides text outside DeepSpeed's own sections. Scripts keep their settings in the same file, and their keys."""
    is_private = isinstance(value, str) and not config_keys.TRAINING_SECTIONS.fullmatch(key.partition(".")[0])
    return MASK if is_private else value


def _differing(
    a: Mapping[str, ConfigValue | None], b: Mapping[str, ConfigValue | None], source: str
) -> list[SettingChange]:
    """Returns the differences among the settings that both sides know."""
    known = sorted(key for key in a.keys() & b.keys() if None not in (a[key], b[key]))
    return [SettingChange(key, a[key], b[key], source) for key in known if a[key] != b[key]]


def _inferred(device: Device, configured: bool) -> dict[str, ConfigValue | None]:
    """Returns the settings that the captures show. Where both runs have a config, most are left to that."""
    facts, footprint, buckets = device.facts, device.footprint, device.buckets
    found: dict[str, ConfigValue | None] = {"checkpointing": facts.checkpointing, "world_size": facts.world_size}
    if configured:
        return found
    # A trace without stacks or offload shows no sign of ZeRO-1/2, so its silence is no "none".
    has_stacks = footprint is not None and bool(footprint.model_files)
    # ZeRO-3 makes its bucket in set-up, so a trace has it only as a part of its opening total.
    is_guessed = facts.zero_stage == 3 and footprint and not footprint.holds.older_blocks
    return found | {
        "framework": facts.strategy or ("none" if has_stacks else None),
        "zero_stage": "1 or 2" if facts.zero_stage in (1, 2) else facts.zero_stage,
        "offload_optimizer": _steps_on_host(device),
        "offload_param": facts.certain.offload_param,
        "reduce_bucket_size": buckets.elements if buckets and buckets.measured and not is_guessed else None,
    }


def _steps_on_host(device: Device) -> bool:
    """Tells whether the optimizer runs on the host.

    An optimizer on the host announces itself in logs and in traces, so here silence counts as "no".
    """
    return device.is_gpu and bool(device.facts.optimizer_on_host)


def _environment(device: Device) -> dict[str, ConfigValue | None]:
    facts = device.facts.certain
    machine: dict[str, ConfigValue | None] = {"gpu": device.gpu_model, "host_threads": facts.threads}
    return {**(facts.versions or {}), **machine, "deepspeed": facts.deepspeed_version, "world_size": facts.world_size}


class NamedChange(NamedTuple):
    """A change of settings, as the subject of a sentence."""

    subject: str
    meant_to_save_memory: bool = False


def what_changed(a: Device, b: Device) -> NamedChange | None:
    """Names the one or two things that differ. More than that, or nothing, has no name."""
    found = list(_large_changes(a, b))
    if not found:
        stated = [change for change in compare_settings(a, b) if change.source != "capture"]
        keys = dict.fromkeys(_short_key(change) for change in stated if change.key != config_keys.GLOBAL_BATCH)
        found = [NamedChange(f"changing {key}") for key in keys]
    if len(found) == 2:
        return found[0]._replace(subject=f"{found[0].subject} and {found[1].subject} together")
    return found[0] if len(found) == 1 else None


def _short_key(change: SettingChange) -> str:
    return "pin_memory" if change.key.endswith(".pin_memory") else change.key.removeprefix(config_keys.ZERO)


def _large_changes(a: Device, b: Device) -> Iterator[NamedChange]:
    before, after = a.facts, b.facts
    if sharding := _sharding_change(a, b):
        yield sharding
    if checkpointing := _switched("checkpointing", before.checkpointing, after.checkpointing):
        yield checkpointing
    if before.world_size and after.world_size and before.world_size != after.world_size:
        yield NamedChange(f"going from {before.world_size} to {plural(after.world_size, 'rank')}")
    if _differ(before.deepspeed_version, after.deepspeed_version):
        yield NamedChange(f"DeepSpeed {after.deepspeed_version}")
    if _differ(before.micro_batch, after.micro_batch):
        yield NamedChange(f"a micro-batch of {after.micro_batch}")
    if _differ(before.gradient_accumulation_steps, after.gradient_accumulation_steps):
        yield NamedChange(f"an accumulation of {after.gradient_accumulation_steps}")


def _sharding_change(a: Device, b: Device) -> NamedChange | None:
    """Names a change of offload or stage. Offload needs ZeRO, so a stage that came with it is no second change."""
    before, after = a.facts.certain, b.facts.certain
    offloads = [_steps_on_host(device) or bool(device.facts.certain.offload_param) for device in (a, b)]
    switched = (
        _switched("offload", *offloads)
        or _switched("parameter offload", before.offload_param, after.offload_param)
        or _switched("ZeRO-3", before.zero_stage == 3, after.zero_stage == 3)
    )
    # Only a config tells stage 1 from stage 2.
    if not switched and before.config and after.config and _differ(before.config.stage, after.config.stage):
        return NamedChange(f"ZeRO-{after.zero_stage}")
    return switched


def _switched(name: str, was_on: bool | None, is_on: bool | None) -> NamedChange | None:
    if not _differ(was_on, is_on):
        return None
    return NamedChange(name, meant_to_save_memory=True) if is_on else NamedChange(f"turning {name} off")


def _differ(before: object, after: object) -> bool:
    """Tells whether two values differ. What one side does not know is no difference."""
    return before is not None and after is not None and before != after
