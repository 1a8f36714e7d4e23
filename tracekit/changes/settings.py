"""What differs in how two runs were set up, and whether they are alike enough for a cause to be named."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple, TypeVar

from tracekit.device import Detail, Device
from tracekit.evidence.job import SETTINGS_AS_WRITTEN, JobFacts
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config_keys import ConfigValue
from tracekit.privacy import MASK
from tracekit.prose import plural
from tracekit.vocabulary.frameworks import FSDP

# All of these thresholds are chosen, not measured.
# Two runs of one model have at least this share of their operators in common.
_SAME_OPERATORS = 0.25
# A run with fewer kinds of operator than this says too little.
_MIN_OPERATORS = 8
# Stated counts of one model's parameters differ by at most this ratio, which leaves room for padding.
_SAME_COUNT = 1.02
# Sizes read from gradients count a tied or recomputed weight more than once.
_SAME_SIZE = 1.12

_Value = TypeVar("_Value", bound=ConfigValue | None)


class SettingChange(NamedTuple):
    key: str
    before: ConfigValue | None  # It is None where the key is not set.
    after: ConfigValue | None
    source: str  # This is "config", "allocator", "environment", or "capture" for what was inferred from one.


def compare_settings(a: Device, b: Device) -> list[SettingChange]:
    if _lack_settings(a, b):
        return []
    changes = []
    if a.facts.config and b.facts.config:
        before, after = a.facts.config.effective(), b.facts.config.effective()
        changes += [
            SettingChange(key, shown_value(key, before.get(key)), shown_value(key, after.get(key)), "config")
            for key in sorted(before.keys() | after.keys())
            if _is_known_to_differ(before.get(key), after.get(key))
        ]
    both_configured = bool(a.facts.config and b.facts.config)
    inferred = _differing(_inferred(a, both_configured), _inferred(b, both_configured), "capture")
    if a.facts.certain.world_size and b.facts.certain.world_size:
        # The world size is then listed with the environment.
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


def _lack_settings(a: Device, b: Device) -> bool:
    return Detail.TOTALS in (a.detail, b.detail)


def _is_known_to_differ(before: ConfigValue | None, after: ConfigValue | None) -> bool:
    """Tells whether two values of a config differ. A text that was stored masked may be any text."""
    if isinstance(before, str) and isinstance(after, str) and MASK in (before, after):
        return False
    return before != after


def shown_value(key: str, value: _Value) -> _Value | str:
    """Masks text outside DeepSpeed's own sections, where scripts keep their own settings and credentials."""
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
    if facts.simulation:
        found |= {key: value for key, value in facts.simulation.settings.items() if key not in found}
    if configured:
        return found
    # A trace without stacks or offload shows no sign of ZeRO-1/2, so no sign does not mean "none".
    has_stacks = footprint is not None and bool(footprint.model_files)
    # ZeRO-3 makes its bucket in set-up, so a trace has it only within the total that it starts from.
    is_guessed = facts.zero_stage == 3 and footprint and not footprint.contents.older_blocks
    return found | {
        "framework": facts.strategy or ("none" if has_stacks else None),
        "zero_stage": "1 or 2" if facts.zero_stage in (1, 2) else facts.zero_stage,
        "offload_optimizer": _steps_on_host(device),
        "offload_param": facts.certain.offload_param,
        "reduce_bucket_size": buckets.elements if buckets and buckets.measured and not is_guessed else None,
    }


def _steps_on_host(device: Device) -> bool:
    """Tells whether the optimizer runs on the host.

    An optimizer on the host announces itself in logs and in traces, so no sign of one counts as "no".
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
    """Names the one or two things that differ between the runs. Returns None if there are more, or none."""
    found = [] if _lack_settings(a, b) else list(_large_changes(a, b))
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
        or _another_strategy(before, after)
        or _switched("ZeRO-3", before.zero_stage == 3, after.zero_stage == 3)
    )
    # Only a config tells stage 1 from stage 2.
    if not switched and before.config and after.config and _differ(before.config.stage, after.config.stage):
        return NamedChange(f"ZeRO-{after.zero_stage}")
    return switched


def _another_strategy(before: JobFacts, after: JobFacts) -> NamedChange | None:
    if not _differ(before.strategy, after.strategy):
        return None
    was, now = (
        f"ZeRO-{facts.zero_stage}" if facts.zero_stage else facts.state_model.title for facts in (before, after)
    )
    return NamedChange(f"moving from {was} to {now}")


def _switched(name: str, was_on: bool | None, is_on: bool | None) -> NamedChange | None:
    if not _differ(was_on, is_on):
        return None
    return NamedChange(name, meant_to_save_memory=True) if is_on else NamedChange(f"turning {name} off")


def _differ(before: object, after: object) -> bool:
    """Tells whether two values differ. What one side does not know is no difference."""
    return before is not None and after is not None and before != after


def other_gpu(a: Device, b: Device) -> str | None:
    """Names both GPUs, if the runs used different models of GPU."""
    return f"{a.gpu_model} and {b.gpu_model}" if a.gpu_model and b.gpu_model and a.gpu_model != b.gpu_model else None


def other_model(a: Device, b: Device) -> str | None:
    """Returns the evidence that the runs trained different models, if there is any."""
    return next(_model_differences(a, b), None)


def _model_differences(a: Device, b: Device) -> Iterator[str]:
    files = [device.footprint.model_files if device.footprint else frozenset() for device in (a, b)]
    if all(files) and files[0].isdisjoint(files[1]):
        yield f"forward runs in {min(files[0])} in one, and in {min(files[1])} in the other"
    first, second = _possible_sizes(a), _possible_sizes(b)
    if first and second:
        size_a, size_b = min(product(first, second), key=lambda pair: max(pair) / min(pair))
        allowed = _SAME_COUNT if a.facts.certain.parameters and b.facts.certain.parameters else _SAME_SIZE
        if max(size_a, size_b) / min(size_a, size_b) > allowed:
            if len(first) == len(second) == 1:
                yield f"they train {size_a / 1e6:,.1f}M and {size_b / 1e6:,.1f}M parameters"
            else:
                yield "their gradients differ in size"
    elif a.time and b.time and FSDP not in (a.facts.strategy, b.facts.strategy):
        counts = a.time.gradients, b.time.gradients
        if min(counts) and max(counts) / min(counts) > _SAME_SIZE and not (a.failed or b.failed):
            yield f"they train {counts[0]:,} and {counts[1]:,} weight tensors"
    if a.time and b.time and min(len(a.time.operator_names), len(b.time.operator_names)) >= _MIN_OPERATORS:
        shared = a.time.operator_names & b.time.operator_names
        if len(shared) < _SAME_OPERATORS * min(len(a.time.operator_names), len(b.time.operator_names)):
            yield "they run hardly any of the same operators"


def _possible_sizes(device: Device) -> list[float]:
    """Returns the possible counts of trained parameters: two, if the gradients could be 16-bit or 32-bit."""
    footprint = device.footprint
    if device.facts.certain.parameters:
        return [device.facts.certain.parameters]
    # FSDP's gradients are flat buffers, and a trace without shapes can take other tensors for gradients.
    if not footprint or footprint.inferred or device.facts.strategy == FSDP:
        return []
    if not footprint.contents.requested_sizes:  # A failure may have cut its only backward pass short.
        return [footprint.weights.trained_elements] if footprint.weights.trained_elements and not device.oom else []
    widths = [device.facts.certain.weight_bytes] if device.facts.certain.weight_bytes else [2, 4]
    return [footprint.weights.trained_bytes / width for width in widths if footprint.weights.trained_bytes]
