"""The evidence that gates need. A finding that is absent, or a figure under its limit, means nothing without it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tracekit.changes.deltas import DevicePair
from tracekit.device import Device
from tracekit.memory.holders import LEAST_PASSES
from tracekit.parsers.trace import reader
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.vocabulary.note import NoteKind


@dataclass(frozen=True)
class Need:
    """A kind of evidence that each rank must give before a gate can pass."""

    what: str  # It completes "does not show ...".
    remedy: str
    met_by: Callable[[Device], object]  # Its result is true if the device shows the evidence.
    # This is the part of a diff that must have been compared, for a check that looks at a change.
    compared: Callable[[DevicePair], object] = lambda change: True
    ruled_out_by: NoteKind | None = None  # A file with this note only seems to meet the need.
    least_ranks: int = 1
    one_rank_is_enough: bool = False
    log_is_enough: bool = False
    # Of several captures of one rank, only the one that failed or is the fullest is read. This says that it suffices.
    fullest_is_enough: bool = False


def _has_history(device: Device) -> bool:
    return device.footprint is not None and not device.lacks_history


def _has_peak(device: Device) -> bool:
    return device.peak is not None and not (device.lacks_history or device.has_only_setup_readings)


def _has_trace(device: Device) -> bool:
    """Tells whether the time can be divided, which takes both what the host did and what the GPU did."""
    time = device.steady_time
    return bool(time and time.is_traced and time.operator_names and (time.kernels or not device.is_gpu))


def _has_steps(device: Device) -> bool:
    return _has_trace(device) and device.time is not None and device.time.marked


def _shows_disk_use(device: Device) -> bool:
    """Tells whether a wait for the disk could be named. No operator marks one, so it takes a stack or the config."""
    time = device.steady_time
    return _has_trace(device) and bool(time and (time.with_stacks or device.facts.config or not time.host_optimizer))


def _shows_buckets(device: Device) -> bool:
    """Tells whether the buckets are known, or known to be absent. In a trace they may be part of the older memory."""
    shows_all = device.facts.strategy != DEEPSPEED or device.contents.older_blocks
    return device.buckets is not None or (_has_history(device) and shows_all)


def _shows_sharding(device: Device) -> bool:
    knows_plan = device.expected_state and device.facts.certain.world_size
    return _has_history(device) and bool(device.facts.strategy != DEEPSPEED or knows_plan)


_RECORD_MEMORY = "Record a snapshot with its history, or a trace with profile_memory=True"
_RECORD_TIME = "Record a trace with CPU and CUDA activities, and a schedule"

HISTORY = Need("allocations", _RECORD_MEMORY, _has_history, lambda change: change.memory)
PEAK = replace(HISTORY, what="a peak", met_by=_has_peak, fullest_is_enough=True)
RESERVED = replace(
    HISTORY,
    what="the highest reserved memory",
    met_by=lambda device: device.peak_reserved is not None and _has_peak(device),
)
SEVERAL_PASSES = replace(
    HISTORY,
    what=f"the allocations of {LEAST_PASSES} forward passes",
    remedy="Record more steps",
    met_by=lambda device: device.footprint and device.footprint.micro_steps >= LEAST_PASSES,
)
BUCKETS = replace(
    HISTORY, what="its reduction buckets", remedy="Give a snapshot, or the DeepSpeed config", met_by=_shows_buckets
)
SHARDING = replace(
    HISTORY,
    what="both its allocations and the model state to expect",
    remedy="Give a snapshot with the job's config and log",
    met_by=_shows_sharding,
)
HISTORY_OF_RANKS = replace(HISTORY, least_ranks=2)
HOST_PEAK = Need(
    "the host memory of its process",
    "Record with `tracekit record`, or give a log with the Trainer's memory metrics",
    lambda device: device.facts.host_resident,
    fullest_is_enough=True,
)

TRACE = Need(
    "a trace of operators, kernels and copies",
    _RECORD_TIME,
    _has_trace,
    lambda change: change.time,
    ruled_out_by=reader.OLD_PROFILER,
)
SEVERAL_STEPS = replace(
    TRACE,
    what="a trace of several steps",
    met_by=lambda device: _has_trace(device) and device.time and len(device.time.steps) > 1,
)
DISK_USE = replace(
    TRACE, what="what its steps wait for", remedy="Give a trace with the DeepSpeed config", met_by=_shows_disk_use
)
STEPS_OF_RANKS = replace(TRACE, what="a trace with steps", met_by=_has_steps, least_ranks=2)
STEPS_OR_LOG = replace(TRACE, what="a trace with steps, or a log", met_by=_has_steps, log_is_enough=True)
# Ranks wait for each other in every step, so one rank's step time is the job's.
STEP_TIME = replace(
    TRACE,
    what="step time",
    remedy="Record a trace that holds a whole step, use `tracekit record`, or give a log with DeepSpeed's timers",
    met_by=lambda device: device.steady_time,
    ruled_out_by=None,
    one_rank_is_enough=True,
)

HISTORY_OR_LOG = Need(
    "allocations, or a log of a job from its training to its end",
    "Give a snapshot or the whole log, or run the job under `tracekit record`. A plan's gate is plan-does-not-fit",
    lambda device: _has_history(device) and not device.facts.simulation,
    log_is_enough=True,
    fullest_is_enough=True,
)
LOG = Need(
    "a log of a job from its training to its end",
    "Give the whole log too, or run the job under `tracekit record`",
    lambda device: False,
    log_is_enough=True,
    fullest_is_enough=True,
)
CAPTURE = Need(
    "a capture",
    "Give a snapshot or a trace",
    lambda device: device.footprint or device.contents.operators or device.lacks_history,
)
MEMORY_OR_TIME = Need(
    "memory or step time",
    "Record a snapshot, or a trace with a schedule",
    lambda device: device.peak or device.steady_time,
    one_rank_is_enough=True,
)
