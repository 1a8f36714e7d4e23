"""Copies to or from host memory that is not pinned."""

from __future__ import annotations

from tracekit.changes import TimeChange
from tracekit.changes.setup import offloads_optimizer
from tracekit.device import Device
from tracekit.rules.findings import wording
from tracekit.rules.findings.finding import Check, Claim
from tracekit.timing import model as m

_EXPLANATION = """\
A copy through pageable host memory is staged by the driver. It is several times slower than one
through pinned memory, and holds up the thread that asked for it. One run raises this when the GPU
waits on such copies for a tenth of a step.

DeepSpeed's pin_memory defaults to false before 0.19.5 and to true from then on, so one config can
behave both ways. The old cpu_offload_use_pin_memory has no effect. torch rounds pinned blocks up to
a power of two, so pinning takes more host memory."""

_SHARE = 0.1
_DIRECTIONS = (m.TO_HOST, m.TO_DEVICE)


def _fixes(device: Device) -> tuple[str, ...]:
    if offloads_optimizer(device) or device.settings.offload_param:
        config = device.settings.config
        blocks = [name for name in ("offload_optimizer", "offload_param") if not config or getattr(config, name)]
        unpinned = [n for n in blocks if not config or config.get(f"zero_optimization.{n}.pin_memory") is not True]
        if unpinned:
            return (f"set pin_memory: true under {' and '.join(unpinned)}", *wording.offload_upgrade(device))
    return (
        *wording.offload_upgrade(device),
        "pin the host tensors: DataLoader(pin_memory=True) or tensor.pin_memory(), and copy with non_blocking=True",
    )


def _subject(device: Device) -> str:
    return "Offload copies" if offloads_optimizer(device) or device.settings.offload_param else "Copies"


def _on_device(device: Device) -> Claim | None:
    time = device.steady_time
    if not time or (waiting := time.moved(*_DIRECTIONS, pinned=False).exposed) <= _SHARE * time.step:
        return None
    pageable = [traffic for part in _DIRECTIONS if (traffic := time.moved(part, pinned=False)).exposed > waiting / 20]
    return Claim(
        "warning",
        f"{_subject(device)} use pageable host memory: {wording.of_step(waiting, time)}",
        tuple(f"{one.part}: {wording.volume(one)} per step is pageable, at {wording.rate(one)}" for one in pageable),
        _fixes(device),
        ms=waiting,
    )


def _on_change(time: TimeChange) -> Claim | None:
    before, after = (one.moved(*_DIRECTIONS, pinned=False).exposed for one in (time.before, time.after))
    # The pinned copies that these replaced took time too.
    rise = min(after - before, time.rise(*_DIRECTIONS))
    if not time.matters(rise):
        return None
    evidence = []
    for part in _DIRECTIONS:
        was, now = time.before.moved(part), time.after.moved(part, pinned=False)
        if now.exposed > rise / 20:
            earlier = f", against {wording.rate(was)} before" * (was.size > now.size / 10)
            evidence.append(f"{part}: {wording.volume(now)} per step is pageable, at {wording.rate(now)}{earlier}")
    sizes = [one.moved(*_DIRECTIONS, pinned=False).size for one in (time.before, time.after)]
    what = "through pageable host memory take longer" if sizes[0] > sizes[1] / 2 else "now use pageable host memory"
    title = f"{_subject(time.b)} {what}"
    return Claim("warning", title, tuple(evidence), _fixes(time.b), ms=rise)


CHECK = Check(
    "pageable-copies", "Copies go through pageable host memory", _EXPLANATION, _on_device, on_time_change=_on_change
)
