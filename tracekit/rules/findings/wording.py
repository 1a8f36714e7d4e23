"""Phrases that several findings use."""

from __future__ import annotations

from collections.abc import Mapping

from tracekit import ds_config as ds
from tracekit.changes import MemoryChange, TimeChange
from tracekit.device import Device
from tracekit.settings import Settings
from tracekit.timing.model import Timing, Traffic
from tracekit.units import format_bytes, format_ms, scientific, signed


def of_step(length: float, time: Timing) -> str:
    return f"{format_ms(length)} of a {format_ms(time.step)} step"


def lengths(operators: Mapping[str, float], most: int = 4, change: bool = False) -> str:
    shown = {name: format_ms(length) for name, length in list(operators.items())[:most]}
    return ", ".join(f"{name} {signed(text) if change else text}" for name, text in shown.items())


def rate(traffic: Traffic) -> str:
    return f"{traffic.gb_per_second:.1f} GB/s" if traffic.gb_per_second else "an unknown rate"


def volume(traffic: Traffic) -> str:
    return f"{traffic.size / 1e9:.2f} GB" if traffic.size >= 1e8 else f"{traffic.size / 1e6:.1f} MB"


def grown_sites(memory: MemoryChange, *categories: str, most: int = 2) -> list[str]:
    grown = [site for site in memory.sites if site.category in categories and site.delta > memory.noise and site.site]
    return [f"{signed(format_bytes(site.delta))} of {site.category} from {site.site}" for site in grown[:most]]


def offload_upgrade(device: Device) -> list[str]:
    """DeepSpeed's offload copies were made asynchronous over 0.14.1, 0.15.4 and 0.16.3."""
    release = ds.release(device.job.deepspeed)
    if not (release and release < (0, 16, 3) and device.settings.offload_optimizer):
        return []
    return [f"upgrade DeepSpeed from {device.job.deepspeed} to 0.16.3 or later, whose offload copies block less"]


def gathering_limits(settings: Settings) -> str:
    reuse = settings.config.count(ds.MAX_REUSE) if settings.config else None
    return "kept by stage3_max_reuse_distance" + (f" = {scientific(reuse)} elements" if reuse is not None else "")


def more_stops(time: TimeChange) -> str | None:
    before, after = time.before.synchronisations, time.after.synchronisations
    return (
        f"the host stops for the GPU {after:.0f} times a step, against {before:.0f}"
        if after > 1.5 * before + 5
        else None
    )
