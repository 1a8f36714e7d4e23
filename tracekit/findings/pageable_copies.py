"""Copies to or from host memory that is not pinned."""

from __future__ import annotations

from tracekit.changes.deltas import TimeChange
from tracekit.device import Device
from tracekit.findings import wording
from tracekit.findings.finding import Check, Claim, with_gain
from tracekit.fix_catalogue import for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.fixes import candidates
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.timing.step_time import Timing, Traffic
from tracekit.vocabulary import step_parts
from tracekit.vocabulary.frameworks import DEEPSPEED

# The finding is raised from this share of a step. It is chosen.
_SHARE_OF_STEP = 0.1

_EXPLANATION = f"""\
A copy through pageable host memory is staged by the driver. It is several times slower than one through
pinned memory, and holds up the thread that asked for it. One run raises this when the GPU waits on such
copies for {_SHARE_OF_STEP:.0%} of a step. Offloaded activations, and weights that a device_map keeps on the host,
have findings of their own.

DeepSpeed's pin_memory defaults to false before 0.19.5 and to true from then on, so one config can
behave both ways. The old cpu_offload_use_pin_memory has no effect. torch rounds pinned blocks up to
a power of two, so pinning takes more host memory."""

# These are chosen too. A direction is named from this share of the waiting, and its earlier rate from the next share
# of the volume.
_NAMED_SHARE = 0.05
_COMPARABLE_SHARE = 0.1
_DIRECTIONS = (step_parts.TO_HOST, step_parts.TO_DEVICE)


def _fixes(device: Device, gain: float) -> list[Fix]:
    facts, upgrade = device.facts, candidates.for_old_offload(device.facts)
    unpinned = []
    if facts.strategy == DEEPSPEED and (facts.optimizer_on_host or facts.offload_param):
        unpinned = [block for block in ("offload_optimizer", "offload_param") if _may_be_unpinned(facts.config, block)]
    if unpinned:
        return [with_gain(for_speed.PIN_OFFLOAD(blocks=" and ".join(unpinned)), gain), *upgrade]
    return [*upgrade, with_gain(for_speed.PIN_TENSORS(), gain)]


def _may_be_unpinned(config: DeepSpeedConfig | None, block: str) -> bool:
    return not config or (getattr(config, block) and config.get(f"zero_optimization.{block}.pin_memory") is not True)


def _subject(device: Device) -> str:
    return "Offload copies" if device.facts.optimizer_on_host or device.facts.offload_param else "Copies"


def _pageable(traffic: Traffic, time: Timing) -> str:
    """Words the pageable copies of one direction. The report's tables give all its copies, so a part says of what."""
    part, whole = wording.volume(traffic), wording.volume(time.moved(traffic.part))
    amount = part if part == whole else f"{part} of {whole}"
    return f"{step_parts.in_words(traffic.part)}: {amount} per step is pageable, at {wording.rate(traffic)}"


def _earlier_rate(was: Traffic, pageable: Traffic, whole: Traffic) -> str:
    if not was.gb_per_second or was.size <= _COMPARABLE_SHARE * pageable.size:
        return ""
    if wording.volume(pageable) == wording.volume(whole):
        return f", against {wording.rate(was)} before"
    return f", which takes the whole from {was.gb_per_second:.1f} to {wording.rate(whole)}"


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or (waiting := time.plain_copies(*_DIRECTIONS, pinned=False).exposed) <= _SHARE_OF_STEP * time.step:
        return None
    pageable = [
        traffic
        for part in _DIRECTIONS
        if (traffic := time.plain_copies(part, pinned=False)).exposed > _NAMED_SHARE * waiting
    ]
    return Claim(
        "warning",
        f"{_subject(device)} use pageable host memory: {wording.of_step(waiting, time)}",
        tuple(_pageable(traffic, time) for traffic in pageable),
        _fixes(device, time.plain_copies(*_DIRECTIONS, pinned=False).critical),
        ms=waiting,
    )


def _on_time_change(time: TimeChange) -> Claim | None:
    before, after = (one.plain_copies(*_DIRECTIONS, pinned=False).exposed for one in (time.before, time.after))
    # The pinned copies that these replaced took time too.
    rise = min(after - before, time.rise(*_DIRECTIONS))
    if not time.matters(rise):
        return None
    evidence = []
    for part in _DIRECTIONS:
        was, now = time.before.moved(part), time.after.plain_copies(part, pinned=False)
        if now.exposed > _NAMED_SHARE * rise:
            evidence.append(_pageable(now, time.after) + _earlier_rate(was, now, time.after.moved(part)))
    sizes = [one.plain_copies(*_DIRECTIONS, pinned=False).size for one in (time.before, time.after)]
    what = "through pageable host memory take longer" if sizes[0] > sizes[1] / 2 else "now use pageable host memory"
    title = f"{_subject(time.b)} {what}"
    gain = min(rise, time.after.plain_copies(*_DIRECTIONS, pinned=False).critical)
    return Claim("warning", title, evidence, _fixes(time.b, gain), ms=rise)


CHECK = Check(
    "pageable-copies",
    "Copies go through pageable host memory",
    _EXPLANATION,
    on_device=_on_device,
    on_time_change=_on_time_change,
)
