"""What the parsers hand on: format-neutral tables and facts.

No later stage asks which format a capture came from, only which evidence it has.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from tracekit.stacks import Stacks

ALLOC = "alloc"
FREE = "free"  # the program let go of the block
RELEASE = "release"  # the allocator may hand it out again: later than FREE if another stream used it
RESERVE = "reserve"
UNRESERVE = "unreserve"
OOM = "oom"
ACTIONS = (ALLOC, FREE, RELEASE, RESERVE, UNRESERVE, OOM)

# One row per allocator event, in order within each device.
EVENTS = pl.Schema(
    {
        "device": pl.Categorical(),
        "action": pl.Enum(ACTIONS),
        "address": pl.UInt64(),
        "size": pl.Int64(),
        "stream": pl.UInt64(),
        "time_ns": pl.Int64(),  # since the Unix epoch, where the file allows
        "thread": pl.UInt32(),
        "stack": pl.UInt32(),
        "total_allocated": pl.Int64(),  # the allocator's own counters after the event
        "total_reserved": pl.Int64(),
        "device_free": pl.Int64(),  # what the driver had left at an OOM
    }
)
OPERATOR = "operator"
ANNOTATION = "annotation"
MODULE = "module"
LAUNCH = "launch"  # a runtime call that put work on a GPU
RUNTIME = "runtime"  # any other

# What ran on host threads. Python calls other than modules survive only as stacks.
SPANS = pl.Schema(
    {
        "name": pl.Categorical(),
        "kind": pl.Enum([OPERATOR, ANNOTATION, MODULE, LAUNCH, RUNTIME]),
        "thread": pl.UInt32(),
        "start_ns": pl.Int64(),
        "end_ns": pl.Int64(),
        "sequence": pl.Int64(),  # shared by a forward operator and its backward node
        "shapes": pl.Categorical(),  # of an operator's inputs, as JSON
    }
)

KERNEL = "kernel"
COLLECTIVE = "collective"
TO_DEVICE = "host_to_device"
TO_HOST = "device_to_host"
ON_DEVICE = "on_device"  # a copy within the device, or a memset

# What ran on GPUs.
ACTIVITIES = pl.Schema(
    {
        "device": pl.Categorical(),
        "kind": pl.Enum([KERNEL, COLLECTIVE, TO_DEVICE, TO_HOST, ON_DEVICE]),
        "name": pl.Categorical(),
        "start_ns": pl.Int64(),
        "end_ns": pl.Int64(),
        "size": pl.Int64(),
        "pinned": pl.Boolean(),  # the host side of a copy, where the trace says
        "launch_ns": pl.Int64(),
        "thread": pl.UInt32(),  # that launched it
    }
)
# The allocator's memory when the capture ended.
SEGMENTS = pl.Schema(
    {
        "device": pl.Categorical(),
        "address": pl.UInt64(),
        "size": pl.Int64(),
        "private": pl.Boolean(),  # of a CUDA graph or a MemPool: its idle blocks serve nobody else
    }
)
# The blocks in use when the capture ended.
BLOCKS = pl.Schema(
    {
        "device": pl.Categorical(),
        "address": pl.UInt64(),
        "size": pl.Int64(),
        "stack": pl.UInt32(),
    }
)
# The blocks that the model, the optimizer and the engine were seen to hold at one instant.
OWNERS = pl.Schema(
    {
        "device": pl.Categorical(),
        "address": pl.UInt64(),
        "size": pl.Int64(),
        "category": pl.String(),
        "owner": pl.String(),
        "time_ns": pl.Int64(),
    }
)


def table(schema: pl.Schema, height: int = 0, **columns: Any) -> pl.DataFrame:
    """A table of `schema` from the columns that are known; the others are null."""
    return pl.DataFrame(
        [
            pl.Series(name, columns[name], dtype=dtype)
            if isinstance(columns.get(name), list)
            else columns[name].cast(dtype).alias(name)
            if name in columns
            else pl.repeat(None, height, dtype=dtype, eager=True).alias(name)
            for name, dtype in schema.items()
        ]
    )


@dataclass(frozen=True, eq=False)
class Capture:
    """One process's recording."""

    path: Path
    events: pl.DataFrame
    stacks: Stacks
    spans: pl.DataFrame = field(default_factory=lambda: table(SPANS))
    activities: pl.DataFrame = field(default_factory=lambda: table(ACTIVITIES))
    segments: pl.DataFrame = field(default_factory=lambda: table(SEGMENTS))
    blocks: pl.DataFrame = field(default_factory=lambda: table(BLOCKS))
    owners: pl.DataFrame = field(default_factory=lambda: table(OWNERS))
    rank: int | None = None
    world_size: int | None = None
    main_device: str = "cuda:0"  # the one to name if the capture holds no memory at all
    capacities: dict[str, int] = field(default_factory=dict)
    gpu_model: str | None = None
    expandable_segments: bool | None = None
    allocator_settings: dict[str, int | float | bool | str] = field(default_factory=dict)
    # Sizes are whole blocks, up to 1 MiB above what was asked for.
    rounded_sizes: bool = False
    # Whether operators were seen to work on 16-bit floats; None if no types were recorded.
    half_precision: bool | None = None
    # What to change in the recording, when it holds no memory events.
    missing_history: str | None = None
    notes: tuple[str, ...] = ()

    def devices(self) -> list[str]:
        """Those with memory in the capture, GPUs first."""
        names = {*self.events["device"].unique(), *self.segments["device"].unique()}
        return sorted(names, key=lambda name: (name == "cpu", name))
